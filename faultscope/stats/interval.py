"""An estimate with its 95% interval. A rate, a mean and a ratio are each one, and say more of it."""

from typing import Self

import msgspec

TAIL = 0.025
"""The chance that the truth lies beyond one end of an interval."""


class Interval(msgspec.Struct, frozen=True):
    """An estimate with its 95% interval."""

    estimate: float | None
    """None when it was not measured."""
    low: float | None
    high: float | None
    """An end is None when the data set no bound there, as when too few tokens were scored."""

    def times(self, factor: float) -> Self:
        """The same in another unit. The factor is positive."""
        estimate, low, high = (x if x is None else factor * x for x in (self.estimate, self.low, self.high))
        return msgspec.structs.replace(self, estimate=estimate, low=low, high=high)

    def has_precision(self, precision: float) -> bool:
        """Whether the interval's half-width is at most `precision` times the estimate."""
        if self.estimate is None or self.low is None or self.high is None:
            return False
        return (self.high - self.low) / 2 <= precision * self.estimate


class Rate(Interval, frozen=True):
    """A share of a population of faults, with its 95% interval. One that was not measured spans 0 to 1."""

    low: float
    high: float
    trials: int = 0
    events: int = 0
    """With `trials`, the sample's raw counts. Their quotient is not the estimate."""


class Mean(Interval, frozen=True):
    """A value's mean over a population of faults. It has no interval if all the values are equal."""

    trials: int = 0
    share: float = 0.0
    """Of the faults, those that have a value. Ruinous ones may have none."""


class Ratio(Interval, frozen=True):
    """One estimate over another, with its 95% interval. It has no estimate if the divisor is 0."""

    low: float


NOT_MEASURED = Rate(None, 0.0, 1.0)


def exact_rate(n_events: float, n_trials: float) -> Rate:
    """The share of events among independent trials, with Clopper and Pearson's interval."""
    if not n_trials:
        return NOT_MEASURED
    low, high = clopper_pearson(n_events, n_trials - n_events)
    return Rate(n_events / n_trials, low, high, round(n_trials), round(n_events))


def clopper_pearson(n_events: float, n_others: float) -> tuple[float, float]:
    """The 95% limits of the events' share."""
    from scipy.special import betaincinv

    low = float(betaincinv(n_events, n_others + 1, TAIL)) if n_events else 0.0
    high = float(betaincinv(n_events + 1, n_others, 1 - TAIL)) if n_others else 1.0
    return low, high
