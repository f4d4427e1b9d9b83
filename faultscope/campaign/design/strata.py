"""A model's selected bits sorted into cells, and the share of the trials that each cell is due."""

import bisect
import itertools
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from faultscope.layout.bitmap import BitGroup, BitRun
from faultscope.layout.container import Model
from faultscope.layout.quants import BitClass
from faultscope.risk.threads import tensorwise

GroupScorer = Callable[[BitGroup], NDArray[np.float32] | float]

BAND_EDGES = (0.005, 0.05, 0.3, 0.7, 0.95)

# Finding a bit in a band unpacks one chunk's mask.
_CHUNK_BITS = 1 << 17
# Without risk scores, these guesses steer the trials. A wrong guess costs time and never biases an estimate.
_TOP_EXPONENT_GUESSES = (0.6, 0.2)
_GUESSES = {
    BitClass.SCALE_EXPONENT: 0.03,
    BitClass.FLOAT_EXPONENT: 0.01,
    BitClass.SCALE_SIGN: 0.03,
    BitClass.SCALE_MANTISSA: 0.002,
    BitClass.SUBSCALE: 0.002,
}
_CLASS_ORDER = {bit_class: place for place, bit_class in enumerate(BitClass)}
# On a CPU a trial in the head is hundreds of times cheaper. This much more of them removes most of its error.
_HEAD_BOOST = 4.0


class DesignCell(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The finest stratum: bits alike in all these ways. In a sweep, one error rate instead."""

    group: str | None = None
    """In a design that shares its trials equally among layers, say, which one it belongs to."""
    bit_class: BitClass | None = None
    evidence: str | None = None
    """What speaks for its bits besides single trials."""
    in_head: bool = False
    looked_up: bool = False
    """Rows of a tied head that the probe reads as embeddings, where a census counts the others."""
    band: int | None = None
    """How many of `BAND_EDGES` lie at or below the bits' risk score."""
    rank: int | None = None
    role: str | None = None
    type: str | None = None
    field: str | None = None
    layer: int | None = None
    tensor: str | None = None
    error_rate: float | None = None
    exposed_bits: int | None = None
    """How many bits the error rate applies to."""
    population: int = 1
    expected: float = 0.0
    """The hard-failure rate that was assumed when sharing out the trials."""
    share: float = 1.0

    @property
    def only_in_head(self) -> bool:
        """Whether only the head reads it. Kept apart, the few looked-up rows would stop a split."""
        return self.in_head and not self.looked_up

    @property
    def key(self) -> tuple[Any, ...]:
        """What cells are sorted by.

        A group's cells lie in this order, and strata are split by its items from first to last.
        """
        place = _CLASS_ORDER[self.bit_class] if self.bit_class else 0
        names = (self.role or "", self.type or "", self.field or "")
        where = (self.layer or 0, self.tensor or "")
        return (
            place,
            self.evidence or "",
            self.only_in_head,
            self.band or 0,
            -(self.rank or 0),
            *names,
            *where,
        )


class CellPart(msgspec.Struct, frozen=True, array_like=True):
    """`size` bits of a run: all from index `first` on, or those that a compressed bit mask picks."""

    run: BitRun
    size: int
    first: int = 0
    mask: bytes | None = None

    def address(self, index: int) -> int:
        if self.mask is not None:
            picked = np.unpackbits(np.frombuffer(zlib.decompress(self.mask), np.uint8)).view(np.bool_)
            index = int(np.flatnonzero(picked)[index])
        return self.run.address(self.first + index)


class Design(NamedTuple):
    cells: list[DesignCell]
    parts: list[CellPart]
    """The cells' bits, one cell after another."""
    facts: bytes = b""
    """Whatever else its population needs to find the fault at a place."""

    def addresses(self) -> Callable[[int], int]:
        """A function from a bit's place among all the cells' bits to its address."""
        firsts = [0, *itertools.accumulate(part.size for part in self.parts)]

        def address(place: int) -> int:
            which = bisect.bisect_right(firsts, place) - 1
            return self.parts[which].address(place - firsts[which])

        return address


class CellPiece(NamedTuple):
    """Some bits of a kind of cell, and the hard-failure rate that is expected of them."""

    kind: DesignCell
    part: CellPart
    expected: float


def draw_up(
    model: Model,
    groups: Sequence[BitGroup],
    scores: GroupScorer | None,
    *,
    focused: bool,
    cheap_head: bool,
    threads: int = 1,
) -> Design:
    """Sort groups of bits into cells, with their shares of the trials.

    `focused` spends nearly everything on the overall rate; otherwise half goes to the tables.
    """

    def pieces_of(group: BitGroup) -> Iterator[CellPiece]:
        for band, part, expected in banded(group, scores):
            yield CellPiece(cell_of(model, group, band), part, expected)

    design = gathered(tensorwise(pieces_of, groups, lambda group: group.tensor, threads))
    return design._replace(cells=with_shares(design.cells, focused=focused, cheap_head=cheap_head))


def cell_of(model: Model, group: BitGroup, band: int | None) -> DesignCell:
    return DesignCell(
        bit_class=group.bit_class,
        in_head=group.tensor is not None and group.tensor is model.head,
        band=band,
        rank=group.rank,
        role=group.role,
        type=group.tensor.type.name if group.tensor else None,
        field=group.field,
    )


def gathered(pieces: Iterable[CellPiece]) -> Design:
    """One cell for each kind, in order, with no shares yet."""
    parts: defaultdict[DesignCell, list[CellPart]] = defaultdict(list)
    failures: defaultdict[DesignCell, float] = defaultdict(float)
    for kind, part, expected in pieces:
        parts[kind].append(part)
        failures[kind] += expected * part.size
    kinds = sorted(parts, key=lambda kind: kind.key)
    sizes = [sum(part.size for part in parts[kind]) for kind in kinds]
    cells = [
        msgspec.structs.replace(kind, population=size, expected=failures[kind] / size)
        for kind, size in zip(kinds, sizes, strict=True)
    ]
    return Design(cells, [part for kind in kinds for part in parts[kind]])


def group_name(
    by: str, layer: int | None, role: str, tensor: str | None, bit_class: BitClass, rank: int | None
) -> str:
    """The group of some bits, where the trials are shared equally `by` layer, role, tensor or bit."""
    names = {
        "layer": "no layer" if layer is None else str(layer),
        "role": role,
        "tensor": tensor or "no tensor",
        "bit": bit_class if rank is None else f"{bit_class} {rank}",
    }
    return names[by]


def joined(designs: Mapping[str, Design]) -> Design:
    """One design in which each of these is a group, with numbers in their names in order."""

    def order(name: str) -> list[str]:
        return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]

    names = sorted(designs, key=order)
    return Design(
        [msgspec.structs.replace(cell, group=name) for name in names for cell in designs[name].cells],
        [part for name in names for part in designs[name].parts],
        designs[names[0]].facts,
    )


def group_spans(cells: Sequence[DesignCell]) -> dict[str | None, range]:
    """The indices of each group's cells. A design without groups has the one group None."""
    spans: dict[str | None, range] = {}
    for index, cell in enumerate(cells):
        spans[cell.group] = range(spans[cell.group].start if cell.group in spans else index, index + 1)
    return spans


def banded(
    group: BitGroup, scores: GroupScorer | None, edges: Sequence[float] = BAND_EDGES
) -> Iterator[tuple[int | None, CellPart, float]]:
    """A group's bits in parts, each with its risk band and its mean score.

    From the scores of a sample come parts of about the right sizes, which are good only for counting.
    """
    if scores is None:
        yield None, CellPart(group.run, group.run.size), _guess(group)
        return
    predicted = np.clip(np.nan_to_num(scores(group), nan=0.5), 0, 1)
    if not predicted.ndim:
        yield bisect.bisect_right(edges, predicted), CellPart(group.run, group.run.size), float(predicted)
        return
    if len(predicted) != group.run.size:
        sampled = np.digitize(predicted, edges)
        ends = np.cumsum(np.bincount(sampled)) * group.run.size // len(predicted)
        for band, size in enumerate(np.diff(ends, prepend=0).tolist()):
            if size:
                yield band, CellPart(group.run, size), float(predicted[sampled == band].mean())
        return
    for first in range(0, group.run.size, _CHUNK_BITS):
        chunk = predicted[first : first + _CHUNK_BITS]
        lowest, highest = (bisect.bisect_right(edges, float(end)) for end in (chunk.min(), chunk.max()))
        if lowest == highest:
            yield lowest, CellPart(group.run, len(chunk), first), float(chunk.mean())
            continue
        bands = np.zeros(len(chunk), np.uint8)
        for edge in edges:
            bands += chunk >= edge
        for band in range(int(bands.min()), int(bands.max()) + 1):
            picked = bands == band
            if size := int(np.count_nonzero(picked)):
                mask = zlib.compress(np.packbits(picked).tobytes(), 1)
                yield band, CellPart(group.run, size, first, mask), float(chunk.sum(where=picked)) / size


def _guess(group: BitGroup) -> float:
    if group.tensor and group.bit_class in (BitClass.SCALE_EXPONENT, BitClass.FLOAT_EXPONENT):
        forms = (number.float_format for number in group.tensor.type.layout.floats)
        from_top = max(form.exponent_bits for form in forms if form) - 1 - (group.rank or 0)
        if from_top < len(_TOP_EXPONENT_GUESSES):
            return _TOP_EXPONENT_GUESSES[from_top]
    return _GUESSES.get(group.bit_class, 0.0)


def with_shares(cells: Sequence[DesignCell], *, focused: bool, cheap_head: bool = False) -> list[DesignCell]:
    """Share out the trials by Neyman's allocation, blended with even shares for classes and cells."""
    population = np.array([cell.population for cell in cells], np.float64)
    expected = np.array([cell.expected for cell in cells])
    # Bits that are thought safe, or sure to fail, need trials too: their bound shrinks in no other way.
    least = max(0.1 * float((population * expected).sum() / population.sum()), 1e-4)
    doubt = population * np.sqrt(np.maximum(expected * (1 - expected), 0.05 * expected) + least)
    if cheap_head:
        doubt *= np.where([cell.in_head for cell in cells], _HEAD_BOOST, 1.0)
    classes = np.unique([cell.key[0] for cell in cells], return_inverse=True)[1]
    in_class = doubt / np.bincount(classes, doubt)[classes]
    if not focused:
        in_class = (in_class + 1 / np.bincount(classes)[classes]) / 2
    even = 0.1 if focused else 0.5
    shares = (1 - even) * doubt / doubt.sum() + even * in_class / (classes.max() + 1)
    return [msgspec.structs.replace(c, share=float(s)) for c, s in zip(cells, shares, strict=True)]


def class_populations(cells: Sequence[DesignCell]) -> dict[BitClass, int]:
    counts: Counter[BitClass] = Counter()
    for cell in cells:
        if cell.bit_class:
            counts[cell.bit_class] += cell.population
    return dict(counts)


def describe(cells: Sequence[DesignCell]) -> str:
    """What neighbouring cells have in common, and the values of the first thing in which they differ."""
    words = []
    for values in zip(*map(_labels, cells), strict=True):
        distinct = list(dict.fromkeys(values))
        words.append("|".join(filter(None, distinct)))
        if len(distinct) > 1:
            break
    return " ".join(filter(None, words))


def _labels(cell: DesignCell) -> tuple[str | None, ...]:
    if cell.error_rate:
        return (f"ber:{cell.error_rate:g}",)
    edges = (0, *BAND_EDGES, 1)
    return (
        cell.group,
        cell.bit_class,
        cell.evidence,
        ("head" if cell.only_in_head else "body") if cell.type else None,
        None if cell.band is None else f"risk:{edges[cell.band]:g}-{edges[cell.band + 1]:g}",
        None if cell.rank is None else f"bit:{cell.rank}",
        cell.role,
        cell.type,
        cell.field,
        None if cell.layer is None else f"layer:{cell.layer}",
        cell.tensor,
    )
