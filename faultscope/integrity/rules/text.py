"""Text among the weights, as a download leaves that saved a server's error page in place of one chunk."""

import re
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from faultscope.integrity.findings import Finding
from faultscope.integrity.rules.zeros import ByteRun, probes_of
from faultscope.layout.container import Model, Tensor

# Any run of the least length holds a whole probe. nginx's error pages have about 150 bytes.
_MIN_RUN_BYTES = 128
_PROBE_BYTES = _MIN_RUN_BYTES // 2
_STEP_BYTES = 1 << 16
_EXCERPT_BYTES = 60
_HIGH_BITS = np.uint64(0x8080808080808080)
_IS_ASCII_TEXT = np.isin(np.arange(256), [*b"\t\n\r", *range(0x20, 0x7F)])
# Both match ASCII text and UTF-8's longer characters, the second in bytes that are reversed.
_FORWARDS = re.compile(rb"(?:[\t\n\r -~]+|[\xc2-\xf4][\x80-\xbf]{1,3})*+")
_BACKWARDS = re.compile(rb"(?:[\t\n\r -~]+|[\x80-\xbf]{1,3}[\xc2-\xf4])*+")
_FEWEST_LETTERS = 10


class ForeignText(Finding, frozen=True, kw_only=True):
    kind: str = "foreign_text"
    tensors: tuple[str, ...]
    """All that it reaches into."""
    excerpt: str


def text_runs(model: Model, data: NDArray[np.uint8], start: int, *, after: int = 0) -> Iterator[ByteRun]:
    """The whole of each run of text that shows in `data`, the bytes at `start`, and lies beyond `after`."""
    probes = probes_of(data, _PROBE_BYTES)
    maybe = np.flatnonzero((probes[:, 0] & _HIGH_BITS) == 0)
    for index in maybe[_IS_ASCII_TEXT[probes[maybe].view(np.uint8)].all(axis=1)].tolist():
        at = start + index * _PROBE_BYTES
        if at >= after:
            run = ByteRun(_start_of_text(model, at), after := _end_of_text(model, at))
            if _reads_as_text(model.read(run.start, min(run.end - run.start, _STEP_BYTES))):
                yield run


def _end_of_text(model: Model, at: int) -> int:
    while (match := _FORWARDS.match(model.read(at, _STEP_BYTES))) and match.end():
        at += match.end()
    return at


def _start_of_text(model: Model, at: int) -> int:
    def before(end: int) -> bytes:
        return model.read(max(end - _STEP_BYTES, 0), min(end, _STEP_BYTES))[::-1]

    while (match := _BACKWARDS.match(before(at))) and match.end():
        at -= match.end()
    return at


def _reads_as_text(data: bytes) -> bool:
    """Whether printable bytes are text. Nearly equal numbers print too, but their high bytes hardly vary."""
    varied = all(len(set(data[lane::4])) >= _FEWEST_LETTERS for lane in range(4))
    return len(data) >= _MIN_RUN_BYTES and varied and any(mark in data for mark in b' \n"')


def text_finding(model: Model, run: ByteRun, tensors: list[Tensor]) -> Finding:
    """One for the whole run, at the first of the tensors that it touches."""
    first = tensors[0]
    start = max(run.start, first.byte_offset)
    excerpt = model.read(start, min(run.end - start, _EXCERPT_BYTES)).decode(errors="ignore")
    return ForeignText(
        tensor=first.name,
        block=(start - first.byte_offset) // first.type.layout.n_bytes if first.type.known else None,
        byte_offset=start,
        n_bytes=run.end - start,
        tensors=tuple(tensor.name for tensor in tensors),
        excerpt=" ".join(excerpt.split()),
    )
