"""The interval of a count of hard failures that is a sum over different kinds of evidence.

Each part has an interval of its own, and their distances from the estimate add in squares (Zou and Donner's
method of variance estimates recovery). What a screen may have missed is a bias, and is added whole.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faultscope.base.arrays import Flags, Floats
from faultscope.stats.estimate import stratified_rate


class HardCount(NamedTuple):
    """Hard failures among some bits, and how far the 95% limits lie from the estimate."""

    estimate: float
    below: float = 0.0
    above: float = 0.0
    hidden: float = 0.0
    """How many more the screens may have missed."""

    @property
    def low(self) -> float:
        return self.estimate - self.below

    @property
    def high(self) -> float:
        return self.estimate + self.above + self.hidden

    @property
    def width(self) -> float:
        return self.high - self.low


def total(counts: Sequence[HardCount]) -> HardCount:
    """Add up the counts of independent parts."""
    return HardCount(
        sum(count.estimate for count in counts),
        math.hypot(*(count.below for count in counts)),
        math.hypot(*(count.above for count in counts)),
        sum(count.hidden for count in counts),
    )


class Strata(NamedTuple):
    """Simple random samples, each of its own population."""

    population: Floats
    drawn: Floats
    hard: Floats

    def only(self, which: Flags) -> "Strata":
        return Strata(self.population[which], self.drawn[which], self.hard[which])

    def grown(self, factor: float) -> "Strata":
        """What more trials would show if the rates stayed as they are."""
        drawn = np.minimum(self.drawn * factor, self.population)
        return Strata(self.population, drawn, self.hard * drawn / self.drawn)


def sampled_count(strata: Strata) -> HardCount:
    """Estimate a count from samples of strata.

    Where nearly all bits fail, the rare event is survival, and its error is skewed the other way.
    """
    whole = strata.drawn >= strata.population
    mostly_hard = (2 * strata.hard > strata.drawn) & (strata.drawn > 1)
    parts = [strata.only(~whole & mostly_hard), strata.only(~whole & ~mostly_hard)]
    return total(
        [HardCount(float(strata.hard[whole].sum())), *(_count(part) for part in parts if len(part.drawn))]
    )


def screened_count(population: int, n_screened: float, n_found: float, highest_miss_rate: float) -> HardCount:
    """Estimate a count from a screen's sample.

    A screen finds each failure in its sample with a chance of at least 1 - `highest_miss_rate`.
    """
    if not highest_miss_rate:
        return sampled_count(Strata(*np.array([[population], [n_screened], [n_found]], np.float64)))
    # Even a screen of every bit finds only a sample of the failures, so it is never exact.
    found = _count(Strata(*np.array([[population], [n_screened], [n_found]], np.float64)))
    inflation = 1 / (1 - highest_miss_rate)
    return found._replace(above=found.above * inflation, hidden=found.estimate * (inflation - 1))


def _count(strata: Strata) -> HardCount:
    rate = stratified_rate(strata.population / strata.drawn, strata.drawn, strata.drawn, strata.hard)
    assert rate.estimate is not None
    size = float(strata.population.sum())
    return HardCount(
        size * rate.estimate, size * (rate.estimate - rate.low), size * (rate.high - rate.estimate)
    )
