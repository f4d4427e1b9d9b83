"""One fault in full: what it hit, and how it moved the model beside the noise floor."""

import itertools
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np
from numpy.typing import NDArray

from faultscope.engine.types import Continuation, NoiseFloor, Outcome, Readings, TextUse
from faultscope.faults import Fault, RunningFault
from faultscope.faults.running import Strike
from faultscope.faults.values import StoredValue
from faultscope.layout.bitmap import BitMap, Site
from faultscope.layout.container import Model, Tensor
from faultscope.llamacpp.builds import Build

# The values of flipped bits are read this many blocks at a time.
_STRETCH_BLOCKS = 1 << 15


class Hit(Site, frozen=True, kw_only=True):
    """A flipped bit. `value` is its number before the fault."""

    value_after: StoredValue = None
    """None outside blocks. In JSON, a value that is not finite is null too."""


class Generated(msgspec.Struct, frozen=True):
    prompt: str
    clean: Continuation
    faulty: Continuation


class Answered(msgspec.Struct, frozen=True, kw_only=True):
    """An item of a task set that the fault met. An answer is None if the logits were not finite."""

    item: int
    prompt: str
    expected: str
    clean: str | None
    faulty: str | None
    clean_correct: bool
    faulty_correct: bool


class Injection(msgspec.Struct, frozen=True, kw_only=True):
    """What was flipped and, unless evaluation was left out, what came of it."""

    model: str
    bits: list[int]
    """The bits of the file that flipped."""
    sites: list[Hit]
    """What they are. Of very many, the first."""
    files: list[str] = []
    outcome: Outcome | None = None
    ppl_clean: float | None = None
    ppl: float | None = None
    ppl_ratio: float | None = None
    kl_mean: float | None = None
    top1_changed: int | None = None
    tokens_scored: int | None = None
    text_used: TextUse | None = None
    noise_floor: NoiseFloor | None = None
    """Of the control flips that were needed. None if the outcome depends on none."""
    floor_kl: float | None = None
    """The drift up to which a fault at this depth is benign. For one that is, it may be a lower bound."""
    retokenized: bool = False
    method: str | None = None
    backend: str | None = None
    notes: list[str] = []
    generated: Generated | None = None
    running_fault: RunningFault | None = None
    """For a fault that strikes while the model runs."""
    strikes: list[Strike] = []
    """What it hit in the activations or the cache."""
    answers: list[Answered] = []
    defended: Readings | None = None
    """What came of the same fault with the defence on."""
    lanes: int = 1
    """The width that it was run at."""
    llama_cpp: Build | None = None


def describe_bits(model: Model, fault: Fault, max_sites: int) -> list[Hit]:
    """The first of a fault's bits, each with its number before and after the whole fault."""
    bitmap = BitMap(model)
    sites = [bitmap.locate(bit) for bit in fault.bits[:max_sites].tolist()]
    hits = []
    for tensor, stretch in _stretches(bitmap, sites):
        before, after = _values(model, tensor, stretch, fault) if tensor else [[None] * len(stretch)] * 2
        for site, old, new in zip(stretch, before, after, strict=True):
            facts = msgspec.structs.asdict(site)
            facts.update(value=old, value_after=new)
            hits.append(Hit(**facts))
    return hits


def _stretches(bitmap: BitMap, sites: Sequence[Site]) -> Iterator[tuple[Tensor | None, list[Site]]]:
    """Runs of sites that lie near each other in one tensor's blocks, or else outside any block."""

    def place(site: Site) -> tuple[Tensor | None, int]:
        tensor = bitmap.region_at(site.bit).tensor
        if tensor is None or site.block is None or site.block >= tensor.n_blocks:
            return None, 0
        return tensor, site.block // _STRETCH_BLOCKS

    return ((tensor, list(stretch)) for (tensor, _), stretch in itertools.groupby(sites, place))


def _values(model: Model, tensor: Tensor, sites: Sequence[Site], fault: Fault) -> list[list[StoredValue]]:
    """The sites' numbers in the clean blocks, and in the faulty ones."""
    layout = tensor.type.layout
    blocks, stored = np.divmod([site.bit - 8 * tensor.byte_offset for site in sites], 8 * layout.n_bytes)
    start = tensor.byte_offset + int(blocks[0]) * layout.n_bytes
    clean = model.read(start, int(blocks[-1] - blocks[0] + 1) * layout.n_bytes)
    both: NDArray[np.uint8] = np.stack([np.frombuffer(clean, np.uint8), fault.patched(clean, start)])
    both = both.reshape(2, -1, layout.n_bytes)[:, blocks - blocks[0]]
    if tensor.big_endian:
        both = np.ascontiguousarray(both[..., list(layout.byte_swap)])
    values = np.empty((2, len(sites)), object)
    for position in np.unique(stored).tolist():
        number = layout.bits[layout.position(position, big_endian=tensor.big_endian)].number
        raw = number.raw(np.ascontiguousarray(both[:, stored == position]))
        values[:, stored == position] = number.float_format.decode(raw) if number.float_format else raw
    listed: list[list[StoredValue]] = values.tolist()
    return listed
