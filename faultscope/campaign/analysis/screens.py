"""Screens: bits that are predicted harmless, flipped many at a time.

A screen goes through its bits in a random order. A quiet pool clears all its bits, and any other is split
until single bits remain, which are judged as any trial is. Up to the first pool that is still to be run, the
order is a simple random sample whose failures are known, but for those that a quiet pool hid.
"""

import math
from typing import NamedTuple

from faultscope.campaign.store.evidence import LoneFlip, Planting, PoolPass
from faultscope.stats.interval import Rate, exact_rate

PARTS = 8
"""How many a pool is split into. Against halving, a fault meets a third as many pools that could hide it."""
FIRST_POOL = PARTS**2
MAX_POOL = PARTS**4
# A new pool is as large as should take this many passes to settle, so that no single one overshoots by much.
_PASSES_A_POOL = 16


class BitPool(NamedTuple):
    """Consecutive places in a screen's order."""

    first: int
    size: int

    def parts(self) -> list["BitPool"]:
        end, size = self.first + self.size, math.ceil(self.size / PARTS)
        return [BitPool(first, min(size, end - first)) for first in range(self.first, end, size)]


def planting_sizes(size: int) -> list[int]:
    """The pools that a screen runs on its way from one of `size` down to one of its bits."""
    return [size, *planting_sizes(BitPool(0, size).parts()[0].size)] if size > 1 else []


class Screen:
    """A screen's state, built up from its records. An `unpooled` one tries bits alone, hiding none."""

    def __init__(self, name: str, population: int, *, unpooled: bool = False) -> None:
        self.name, self.population, self.unpooled = name, population, unpooled
        self.waiting: set[BitPool] = set()
        self.plantings: list[Planting] = []
        self.n_missed = 0
        self.n_pools = self.n_passes = self.largest_pool = self._n_drawn = 0
        self._failures: dict[int, LoneFlip] = {}

    def add(self, ran: PoolPass) -> None:
        pool = BitPool(ran.first, ran.size)
        self.n_passes += 1
        if pool in self.waiting:
            self.waiting.remove(pool)
        else:
            self._n_drawn = pool.first + pool.size
            self.n_pools, self.largest_pool = self.n_pools + 1, max(self.largest_pool, pool.size)
        if ran.flip and ran.effect.is_hard():
            self._failures[pool.first] = ran.flip
        elif pool.size > 1 and not ran.effect.is_quiet:
            self.waiting.update(pool.parts())

    def add_planting(self, planting: Planting) -> None:
        self.plantings.append(planting)
        self.n_missed += planting.missed

    @property
    def n_screened(self) -> int:
        return min((pool.first for pool in self.waiting), default=self._n_drawn)

    @property
    def failures(self) -> list[LoneFlip]:
        n_screened = self.n_screened
        return [flip for place, flip in sorted(self._failures.items()) if place < n_screened]

    @property
    def miss_rate(self) -> Rate:
        return Rate(0.0, 0.0, 0.0) if self.unpooled else exact_rate(self.n_missed, len(self.plantings))

    @property
    def bits_a_pass(self) -> float:
        return self.n_screened / self.n_passes

    def new_pools(self, n_bits: float, *, at_most: int) -> list[BitPool]:
        """The next pools, enough for that many bits."""
        size = self._pool_size()
        end = min(self._n_drawn + size * min(math.ceil(n_bits / size), at_most), self.population)
        return [BitPool(first, min(size, end - first)) for first in range(self._n_drawn, end, size)]

    def _pool_size(self) -> int:
        if self.unpooled:
            return 1
        if not self.n_passes:
            return FIRST_POOL
        # The miss rate holds for pools up to the size that was planted.
        largest = min(self.largest_pool if self.plantings else MAX_POOL, _PASSES_A_POOL * self.bits_a_pass)
        size = PARTS
        while size * PARTS <= largest:
            size *= PARTS
        return size
