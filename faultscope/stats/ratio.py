"""The ratio of two rates or means, with an interval recovered from the intervals of the two.

This is the method of variance estimates recovery (Donner and Zou's MOVER). It keeps each rate's lopsided
interval, so a rate with no failures still bounds the ratio on one side.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from faultscope.base.arrays import Floats, Ints
from faultscope.stats.interval import TAIL, Interval, Ratio

# Two files that failed alike on every shared draw may still differ on a few that were not drawn.
_MAX_CORRELATION = 0.9


class Influences(NamedTuple):
    """Each trial's part in an estimate's error. Their squares add up to its variance."""

    places: Ints
    """A number that two trials have in common if they struck the same place."""
    errors: Floats

    @staticmethod
    def of(by_place: Mapping[int, float]) -> "Influences":
        return Influences(np.array(list(by_place), np.int64), np.array(list(by_place.values()), np.float64))

    def covariance(self, other: "Influences") -> float:
        _, ours, theirs = np.intersect1d(self.places, other.places, return_indices=True)
        return float(self.errors[ours] @ other.errors[theirs])


def ratio_of(above: Interval, below: Interval, *, covariance: float = 0.0, tail: float = TAIL) -> Ratio:
    """Divide two estimates that can't be negative. A smaller `tail` widens it, for one pair among many."""
    if above.estimate is None or below.estimate is None:
        return Ratio(None, 0.0, None)
    low = _lower_limit(above, below, covariance, tail)
    inverse_low = _lower_limit(below, above, covariance, tail)
    estimate = above.estimate / below.estimate if below.estimate else None
    return Ratio(estimate, low, 1 / inverse_low if inverse_low else None)


def difference_of(a: Interval, b: Interval, *, covariance: float = 0.0, tail: float = TAIL) -> Interval:
    """Subtract `b` from `a`, by the same method. They may be negative."""
    from scipy.special import ndtri

    if a.estimate is None or b.estimate is None:
        return Interval(None, None, None)
    difference = a.estimate - b.estimate
    if a.low is None or a.high is None or b.low is None or b.high is None:
        return Interval(difference, None, None)

    z, stretch = -float(ndtri(tail)), float(ndtri(tail) / ndtri(TAIL))

    def distances(estimate: float, low: float, high: float) -> tuple[float, float]:
        if low < 0:
            return stretch * (estimate - low), stretch * (high - estimate)
        return estimate - _stretched(estimate, low, stretch), _stretched(estimate, high, stretch) - estimate

    def reach(own: float, other: float) -> float:
        shared = min(max(z**2 * covariance, -own * other), _MAX_CORRELATION * own * other)
        return math.sqrt(max(own * own + other * other - 2 * shared, 0.0))

    (a_fall, a_rise), (b_fall, b_rise) = (
        distances(a.estimate, a.low, a.high),
        distances(b.estimate, b.low, b.high),
    )
    return Interval(difference, difference - reach(a_fall, b_rise), difference + reach(a_rise, b_fall))


def _lower_limit(above: Interval, below: Interval, covariance: float, tail: float) -> float:
    """The ratio R at which the lower limit of `above - R * below` is 0."""
    from scipy.special import ndtri

    assert above.estimate is not None and below.estimate is not None
    if above.low is None or below.high is None:
        return 0.0
    z, stretch = -float(ndtri(tail)), float(ndtri(tail) / ndtri(TAIL))
    fall = above.estimate - _stretched(above.estimate, above.low, stretch)
    rise = _stretched(below.estimate, below.high, stretch) - below.estimate
    if fall >= above.estimate:
        return 0.0
    shared = min(max(z**2 * covariance, -fall * rise), _MAX_CORRELATION * fall * rise)
    square, middle = below.estimate**2 - rise**2, above.estimate * below.estimate - shared
    constant = above.estimate**2 - fall**2
    divisor = middle + math.sqrt(max(middle**2 - square * constant, 0.0))
    return constant / divisor if divisor > 0 else math.inf


def _stretched(estimate: float, limit: float, stretch: float) -> float:
    """A limit moved further out, on the scale of cube roots, where a rare event's rate is near normal."""
    return max(math.cbrt(estimate) + stretch * (math.cbrt(limit) - math.cbrt(estimate)), 0.0) ** 3
