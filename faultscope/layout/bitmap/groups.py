"""Bits in bulk: counted and drawn by arithmetic, without ever being listed."""

import bisect
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import InputError
from faultscope.layout.bitmap.regions import Region, regions
from faultscope.layout.bitmap.roles import layer_of, role_of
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
