"""The order in which a model's bits are tried. It follows from the cells and the seed, never from outcomes.

A campaign starts with one stratum that holds every cell, and cuts a stratum in two once it has enough trials
for both halves. So the first n trials are a stratified sample, with no stratum empty, for every n.
"""

import bisect
import hashlib
import heapq
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from faultscope.campaign.design.strata import DesignCell, group_spans
from faultscope.stats.estimate import StratifiedSample

# A stratum is cut when its lighter half is due this many trials: enough to show a spread.
_TRIALS_PER_HALF = 4
_FIRST_CHECK = 50


class Draw(NamedTuple):
    cell: int
    place: int
    """Among the bits of all the cells, in order."""
    cut: int | None = None
    """From this trial on, a new stratum starts at this cell."""


def _chance(limit: int, *key: object) -> int:
    """A number under `limit` that follows from the key.

    A hash rather than a library's generator, so that no upgrade can change a campaign's draws.
    """
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=16).digest()) % limit


def _shuffled(size: int, *key: object) -> Iterator[int]:
    """Fisher and Yates's shuffle, storing only the places that it has touched."""
    moved: dict[int, int] = {}
    for index in range(size):
        other = index + _chance(size - index, *key, index)
        yield moved.get(other, other)
        moved[other] = moved.pop(index, index)


class _CellSpan:
    """Neighbouring cells, and how many trials fell in them."""

    def __init__(self, cells: Sequence[DesignCell], first: int, first_place: int, seed: int) -> None:
        self.first, self.first_place, self.n = first, first_place, 0
        self.population = sum(cell.population for cell in cells)
        self.share = sum(cell.share for cell in cells)
        self.mixes_classes = (cells[0].bit_class, cells[0].evidence) != (
            cells[-1].bit_class,
            cells[-1].evidence,
        )
        self.halves: tuple[_CellSpan, _CellSpan] | None = None
        self.ripe_at = math.inf
        if len(cells) == 1:
            self._order = _shuffled(self.population, seed, first)
            return
        middle = _middle(cells)
        left = _CellSpan(cells[:middle], first, first_place, seed)
        right = _CellSpan(cells[middle:], first + middle, first_place + left.population, seed)
        self.halves = left, right
        self._phase = _chance(self.population, seed, "phase", right.first)
        lighter = min(left.share, right.share)
        self.ripe_at = 1 if self.mixes_classes else _TRIALS_PER_HALF * self.share / lighter

    def draw(self) -> tuple[int, int]:
        """A new bit, each as likely as any other. Halves take turns in proportion, from a random start."""
        self.n += 1
        if not self.halves:
            return self.first, self.first_place + next(self._order)
        left, right = self.halves
        lefts_turn = (self._phase + self.n * left.population) % self.population < left.population
        return (left if lefts_turn else right).draw()

    @property
    def turn(self) -> tuple[bool, float, int]:
        """Its place in the queue for the next trial.

        Every class gets a trial first. Then the stratum that is furthest behind its share is next.
        """
        return not self.mixes_classes, self.n / self.share, self.first


def _middle(cells: Sequence[DesignCell]) -> int:
    """Of the cuts between values of the first thing that the cells differ in, the most even one."""
    keys = [cell.key for cell in cells]
    depth = next(i for i, (a, b) in enumerate(zip(keys[0], keys[-1], strict=True)) if a != b)
    before = [0.0, *itertools.accumulate(cell.share for cell in cells)]
    cuts = (cut for cut in range(1, len(cells)) if keys[cut][depth] != keys[cut - 1][depth])
    return min(cuts, key=lambda cut: abs(2 * before[cut] - before[-1]))


def stratified_draws(cells: Sequence[DesignCell], seed: int, group: range | None = None) -> Iterator[Draw]:
    """Every bit once, of all cells or of one group's. Stopping after any draw leaves an unbiased sample."""
    group = range(len(cells)) if group is None else group
    first_place = sum(cell.population for cell in cells[: group.start])
    root = _CellSpan(cells[group.start : group.stop], group.start, first_place, seed)
    waiting = [(root.turn, root)]
    while waiting:
        span = heapq.heappop(waiting)[1]
        strata, cut = [span], None
        if span.halves and span.n >= span.ripe_at:
            # This very trial goes to the half that is behind, so that neither is ever without one.
            strata, cut = list(span.halves), span.halves[1].first
            span = min((half for half in strata if half.n < half.population), key=lambda s: s.n / s.share)
        yield Draw(*span.draw(), cut)
        for stratum in strata:
            if stratum.n < stratum.population:
                heapq.heappush(waiting, (stratum.turn, stratum))


def uniform_draws(cells: Sequence[DesignCell], seed: int) -> Iterator[Draw]:
    """A simple random sample: one stratum that is never cut."""
    ends = list(itertools.accumulate(cell.population for cell in cells))
    return (Draw(bisect.bisect_right(ends, place), place) for place in _shuffled(ends[-1], seed, "uniform"))


def draws_in_turn(cells: Sequence[DesignCell]) -> Iterator[Draw]:
    """Each cell in turn, as a stratum of its own."""
    return (Draw(n % len(cells), 0, n if 0 < n < len(cells) else None) for n in itertools.count())


def draws(cells: Sequence[DesignCell], *, seed: int, stratified: bool) -> Iterator[Draw]:
    return stratified_draws(cells, seed) if stratified else uniform_draws(cells, seed)


def stratum_starts(cuts: Iterable[int | None], cells: Sequence[DesignCell] = ()) -> list[int]:
    """The first cell of each stratum, after the trials that made these cuts. No stratum spans two groups."""
    return sorted({0, *filter(None, cuts), *(span.start for span in group_spans(cells).values())})


def sample_of(cells: Sequence[DesignCell], starts: Sequence[int], trial_cells: ArrayLike) -> StratifiedSample:
    populations = np.add.reduceat(np.array([cell.population for cell in cells], np.float64), starts)
    return StratifiedSample(np.searchsorted(starts, np.asarray(trial_cells), side="right") - 1, populations)


def checkpoints() -> Iterator[int]:
    """The trial counts at which a campaign may stop for having reached its precision."""
    count = _FIRST_CHECK
    while True:
        yield count
        count += max(10, count // 25)
