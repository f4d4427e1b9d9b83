"""Runs of zero bytes, and whether a lost write or the model itself put them there.

A model's own zeros follow its shape: unused embedding rows, pruned neurons, padded columns, biases. Lost
data follows the disk's pages or a download's progress, and so starts or stops in the middle of a row.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.integrity.findings import Caution, Finding
from faultscope.integrity.rules.floats import magnitudes
from faultscope.layout.bitmap.roles import LOOKUP_TABLES, role_of
from faultscope.layout.container import Model, Tensor

MIN_RUN_BYTES = 1024
_PAGE_BYTES = 4096
# Unused rows of an embedding can fill small pages by chance, but hardly these.
_TABLE_PAGE_BYTES = 1 << 16
# Any run of the least length holds a whole one of these, even where it straddles two tiles.
_PROBE_BYTES = MIN_RUN_BYTES // 4
# Sound data beside a run can start or end with a few zero bytes of its own.
_SLACK_BYTES = 4
_BORDER_BYTES = 64
_BRANCH_OUTPUTS = ("attn_output", "ffn_down")


class Zeroed(Finding, frozen=True, kw_only=True):
    kind: str = "zeroed"
    whole_tensor: bool
    to_the_end: bool
    """Whether the run lasts to the end of the model."""


class IdleBranch(Caution, frozen=True, kw_only=True):
    """A matrix of zeros through which a layer adds nothing, as in a model that was deepened by a merge."""

    kind: str = "idle_branch"


class ByteRun(NamedTuple):
    start: int
    end: int


def probes_of(data: NDArray[np.uint8], n_bytes: int) -> NDArray[np.uint64]:
    """The whole stretches of that length, as rows of words."""
    return data[: len(data) - len(data) % n_bytes].view(np.uint64).reshape(-1, n_bytes // 8)


def zero_runs(model: Model, data: NDArray[np.uint8], start: int, *, after: int = 0) -> Iterator[ByteRun]:
    """The whole of each long run that shows in `data`, the bytes at `start`, and lies beyond `after`."""
    probes = probes_of(data, _PROBE_BYTES)
    maybe = np.flatnonzero(probes[:, 0] == 0)
    for index in maybe[~probes[maybe].any(axis=1)].tolist():
        at = start + index * _PROBE_BYTES
        if at >= after:
            run = ByteRun(at - _zeros_from(model, at, -1), after := at + _zeros_from(model, at, 1))
            if run.end - run.start >= MIN_RUN_BYTES:
                yield run


def _zeros_from(model: Model, at: int, direction: int) -> int:
    count, step = 0, _PAGE_BYTES
    while True:
        if direction > 0:
            data = model.read(at + count, step)
        else:
            data = model.read(max(at - count - step, 0), min(step, at - count))[::-1]
        if len(data) < step or data != bytes(step):
            return count + len(data) - len(data.lstrip(b"\0"))
        count, step = count + step, min(4 * step, 1 << 22)


def zero_findings(model: Model, run: ByteRun, tensors: list[Tensor]) -> Iterator[Finding]:
    """A finding for each of the tensors that a run touches, if it is out of place in any of them."""
    parts = [(t, ByteRun(max(run.start, t.byte_offset), min(run.end, t.end))) for t in tensors]
    if not any(_out_of_place(model, tensor, run, part) for tensor, part in parts):
        return
    filled = [tensor for tensor, part in parts if part.end - part.start > _SLACK_BYTES]
    if filled and all(is_idle_branch(model, tensor) for tensor in filled):
        yield from (IdleBranch(tensor=tensor.name) for tensor in filled if tensor.n_rows > 1)
        return
    for tensor, (start, end) in parts:
        block = (start - tensor.byte_offset) // tensor.type.layout.n_bytes if tensor.type.known else None
        yield Zeroed(
            tensor=tensor.name,
            block=block,
            byte_offset=start,
            n_bytes=end - start,
            whole_tensor=end - start == tensor.n_bytes,
            to_the_end=run.end == model.n_bytes,
        )


def is_idle_branch(model: Model, tensor: Tensor) -> bool:
    """Whether a tensor through which a layer adds to the residual stream was zeroed on purpose.

    Merges do that to several such matrices, each to the byte. No lost write has that aim.
    """
    if not (role_of(tensor.name).startswith(_BRANCH_OUTPUTS) and is_all_zero(model, tensor)):
        return False
    others = (each for each in model.tensors if each.n_rows > 1 and each != tensor)
    return any(role_of(each.name).startswith(_BRANCH_OUTPUTS) and is_all_zero(model, each) for each in others)


def is_all_zero(model: Model, tensor: Tensor) -> bool:
    return _zeros_from(model, tensor.byte_offset, 1) >= tensor.n_bytes


def _out_of_place(model: Model, tensor: Tensor, run: ByteRun, part: ByteRun) -> bool:
    if not tensor.type.known or not tensor.type.layout.floats or "lora" in tensor.name:
        return False
    is_matrix = tensor.n_rows > 1 and tensor.name.endswith("weight")
    is_norm = tensor.name.endswith("norm.weight") and model.hyperparameter("block_count") is not None
    if part.end - part.start == tensor.n_bytes and (is_matrix or is_norm):
        return True
    has_unused_rows = tensor.name in LOOKUP_TABLES or tensor is model.head
    page_bytes = _TABLE_PAGE_BYTES if has_unused_rows else _PAGE_BYTES
    if _fills_pages(model, run, page_bytes) and part.end - part.start < tensor.n_bytes:
        return True
    return (is_matrix or is_norm) and _tears_a_row(model, tensor, part)


def _fills_pages(model: Model, run: ByteRun, page_bytes: int) -> bool:
    origin = next(shard.start for shard in model.shards if run.start < shard.end)
    overhang = max((origin - run.start) % page_bytes, (run.end - origin) % page_bytes)
    return overhang <= _SLACK_BYTES


def _tears_a_row(model: Model, tensor: Tensor, part: ByteRun) -> bool:
    layout = tensor.type.layout
    row_blocks = max(tensor.shape[0] // layout.n_weights, 1)
    row_bytes = row_blocks * layout.n_bytes
    as_long_as_pages = (part.end - part.start) % _PAGE_BYTES <= _SLACK_BYTES

    def in_dead_row(at: int) -> bool:
        blocks = model.read_blocks(tensor, (at - tensor.byte_offset) // row_bytes * row_blocks, row_blocks)
        return not magnitudes(layout.floats[0], blocks).any()

    def is_ragged(overhang: int, edge: int) -> bool:
        # The quantizers of 256-weight blocks write plain zeros for any block of a dead row, or part of one.
        if layout.n_weights == 256 and not as_long_as_pages and in_dead_row(edge):
            return overhang % layout.n_bytes > layout.n_bytes // 8
        return overhang % row_bytes > _SLACK_BYTES

    def mostly_zero(at: int) -> bool:
        return model.read(max(at, 0), _BORDER_BYTES).count(0) > 0.6 * _BORDER_BYTES

    def torn(overhang: int, edge: int, inside: int, outside: int) -> bool:
        # An edge is the model's own where the tensor is sparse, or where the next row has the same zeros.
        rows = (
            at for at in (inside - row_bytes, inside + row_bytes) if tensor.byte_offset <= at < tensor.end
        )
        around = [outside, *(at for at in rows if not part.start - _BORDER_BYTES < at < part.end)]
        return is_ragged(overhang, edge) and not any(map(mostly_zero, around))

    start, end = part
    return torn(tensor.byte_offset - start, start, start, start - _BORDER_BYTES) or torn(
        end - tensor.byte_offset, end - 1, end - _BORDER_BYTES, end
    )
