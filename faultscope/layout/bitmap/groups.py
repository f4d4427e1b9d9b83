"""Bits in bulk: counted, selected and drawn by arithmetic, without ever being listed."""

import bisect
import dataclasses
import difflib
import fnmatch
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import InputError
from faultscope.layout.bitmap.regions import Region, regions
from faultscope.layout.bitmap.roles import layer_of, role_of
from faultscope.layout.bitmap.spelling import require_known_names
from faultscope.layout.container import Model, Tensor
from faultscope.layout.quants import BitClass, GgmlType


@dataclass(frozen=True)
class BitRun:
    """The addresses from `start` to `end` that lie at one of `positions` in each `period` from `origin`."""

    start: int
    end: int
    origin: int = 0
    period: int = 1
    positions: tuple[int, ...] = (0,)

    def _count_below(self, address: int) -> int:
        periods, rest = divmod(address - self.origin, self.period)
        return periods * len(self.positions) + bisect.bisect_left(self.positions, rest)

    @property
    def size(self) -> int:
        return self._count_below(self.end) - self._count_below(self.start)

    def address(self, index: int) -> int:
        periods, which = divmod(self._count_below(self.start) + index, len(self.positions))
        return self.origin + periods * self.period + self.positions[which]

    def addresses(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        periods, which = np.divmod(self._count_below(self.start) + indices, len(self.positions))
        found: NDArray[np.int64] = self.origin + periods * self.period + np.array(self.positions)[which]
        return found


class BitSet:
    """Disjoint runs, numbered through from 0."""

    def __init__(self, runs: Iterable[BitRun]) -> None:
        self.runs = tuple(runs)
        self._firsts = [0, *itertools.accumulate(run.size for run in self.runs)]
        self.size = self._firsts[-1]

    def address(self, index: int) -> int:
        which = bisect.bisect_right(self._firsts, index) - 1
        return self.runs[which].address(index - self._firsts[which])

    def addresses(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """The addresses at many ascending indices."""
        bounds = np.searchsorted(indices, self._firsts)
        found = [
            self.runs[which].addresses(indices[bounds[which] : bounds[which + 1]] - self._firsts[which])
            for which in np.flatnonzero(np.diff(bounds)).tolist()
        ]
        return np.concatenate([indices[:0], *found])

    def draw(self, *, n: int, rng: np.random.Generator) -> list[int]:
        """`n` different addresses, each as likely as any other."""
        if n > self.size:
            raise InputError(f"{n:,} different bits were asked for, but the selection holds {self.size:,}.")
        return [self.address(int(index)) for index in rng.choice(self.size, n, replace=False)]


@dataclass(frozen=True)
class BitGroup:
    """The bits of one region that have the same class, field and rank."""

    run: BitRun
    bit_class: BitClass
    role: str
    """The tensor's role; outside tensor data, the kind of region."""
    tensor: Tensor | None = None
    """Set only for tensor data."""
    layer: int | None = None
    field: str | None = None
    rank: int | None = None


@cache
def _positions(ggml_type: GgmlType, big_endian: bool) -> dict[tuple[BitClass, str, int], tuple[int, ...]]:
    found = defaultdict(list)
    layout = ggml_type.layout
    for position, bit in enumerate(layout.bits):
        found[bit.bit_class, bit.field, bit.rank].append(layout.position(position, big_endian=big_endian))
    return {kind: tuple(sorted(positions)) for kind, positions in found.items()}


def _groups_of(region: Region) -> Iterator[BitGroup]:
    start, end = 8 * region.start, 8 * region.end
    tensor = region.tensor if region.kind == "tensor" else None
    role, layer = (role_of(tensor.name), layer_of(tensor.name)) if tensor else (region.kind, None)
    if region.bit_class:
        yield BitGroup(BitRun(start, end), region.bit_class, role, tensor, layer)
    elif tensor:
        for (bit_class, field, rank), positions in _positions(tensor.type, tensor.big_endian).items():
            run = BitRun(start, end, 8 * tensor.byte_offset, 8 * tensor.type.layout.n_bytes, positions)
            if run.size:
                yield BitGroup(run, bit_class, role, tensor, layer, field, rank)


def bit_groups(model: Model) -> Iterator[BitGroup]:
    """Groups that hold every bit of the model exactly once."""
    for region in regions(model):
        yield from _groups_of(region)


def bits_by_class(model: Model) -> dict[str, int]:
    """How many bits each class has. The counts add up to the model's bits."""
    counts = {bit_class.value: 0 for bit_class in BitClass}
    for group in bit_groups(model):
        counts[group.bit_class] += group.run.size
    return counts


@dataclass(frozen=True)
class Selection:
    """Which bits to draw from. A bit must meet every condition that is given, by any of its values."""

    tensors: tuple[str, ...] = ()
    """Globs over tensor names."""
    roles: tuple[str, ...] = ()
    layers: tuple[int, ...] = ()
    classes: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()
    field_bits: tuple[int, ...] = ()
    """Bits of a field, counted from its lowest."""


def select(model: Model, selection: Selection) -> list[BitGroup]:
    """The groups that a selection names. One that names nothing is an error that says what there is."""
    groups = list(bit_groups(model))
    roles_and_types = {group.role for group in groups} | {tensor.type.name for tensor in model.tensors}
    if selection.tensors:
        names = {name for glob in selection.tensors for name in fnmatch.filter(model.by_name, glob)}
        groups = [group for group in groups if group.tensor and group.tensor.name in names]
        if not groups:
            globs = ", ".join(selection.tensors)
            close = difflib.get_close_matches(selection.tensors[0], model.by_name, 3, cutoff=0)
            raise InputError(
                f"No tensor of {model.name} matches {globs}. The closest are {', '.join(close) or 'none'}, "
                "and `inspect --tensors` lists them all."
            )
    conditions: list[tuple[str, Sequence[object], Callable[[BitGroup], object]]] = [
        ("role", selection.roles, lambda group: group.role),
        ("layer", selection.layers, lambda group: group.layer),
        ("type", [name.upper() for name in selection.types], lambda g: g.tensor and g.tensor.type.name),
        ("field", selection.fields, lambda group: group.field),
        ("class", selection.classes, lambda group: group.bit_class),
    ]
    for what, wanted, value_of in conditions:
        present, allowed = dict.fromkeys(map(value_of, groups)), set(wanted)
        groups = [group for group in groups if not wanted or value_of(group) in allowed]
        if not groups:
            choices = ", ".join(str(value) for value in present if value is not None) or "none"
            tied = " The head is tied, so it is token_embd." if "output" in wanted and model.head_tied else ""
            raise InputError(
                f"No selected bit of {model.name} has the {what} {' or '.join(map(str, wanted[:8]))}. "
                f"The choices are: {choices}.{tied}"
            )
    require_known_names(selection, model.by_name, roles_and_types | {group.field for group in groups})
    return _with_field_bits(model, groups, set(selection.field_bits)) if selection.field_bits else groups


def _with_field_bits(model: Model, groups: list[BitGroup], wanted: set[int]) -> list[BitGroup]:
    kept = []
    present: defaultdict[str, set[int]] = defaultdict(set)
    for group in groups:
        if group.tensor and group.field:
            field_bits = _field_bits(group.tensor.type, group.tensor.big_endian)
            present[group.field].update(field_bits[position] for position in group.run.positions)
            if positions := tuple(p for p in group.run.positions if field_bits[p] in wanted):
                kept.append(
                    dataclasses.replace(group, run=dataclasses.replace(group.run, positions=positions))
                )
    if not kept:
        choices = ", ".join(f"{min(bits)} to {max(bits)} of {field}" for field, bits in present.items())
        raise InputError(
            f"No selected bit of {model.name} is bit {' or '.join(map(str, sorted(wanted)[:8]))} of its "
            f"field. The choices are: {choices or 'none'}."
        )
    return kept


@cache
def _field_bits(ggml_type: GgmlType, big_endian: bool) -> dict[int, int]:
    """By the position at which a bit is stored in its block."""
    layout = ggml_type.layout
    return {layout.position(at, big_endian=big_endian): bit.field_bit for at, bit in enumerate(layout.bits)}
