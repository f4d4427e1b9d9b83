"""Population-weighted rates and their 95% intervals. docs/statistics.md derives the formulas."""

from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Ints = NDArray[np.int64]

_TAIL = 0.025


class Rate(msgspec.Struct, frozen=True):
    """A share of a population of faults, with its 95% interval."""

    estimate: float | None
    """None when it was not measured. The interval is then 0 to 1."""
    low: float
    high: float
    trials: int = 0
    events: int = 0
    """With `trials`, the sample's raw counts. Their quotient is not the estimate."""

    def has_precision(self, precision: float) -> bool:
        """Whether the interval's half-width is at most `precision` times the estimate."""
        return self.estimate is not None and (self.high - self.low) / 2 <= precision * self.estimate


NOT_MEASURED = Rate(None, 0.0, 1.0)


def stratified_rate(weight: Floats, drawn: Floats, counted: Floats, events: Floats) -> Rate:
    """The rate in a domain, from four numbers for each stratum.

    They are the weight of one trial, how many trials were drawn, how many of those lie in the domain, and
    how many of those were events.
    """
    weight, drawn, counted, events = (column[counted > 0] for column in (weight, drawn, counted, events))
    if not len(weight):
        return NOT_MEASURED
    estimate = float((weight * events).sum() / (weight * counted).sum())
    weight = weight / (weight * counted).sum()
    sums = events - estimate * counted
    squares = events * (1 - estimate) ** 2 + (counted - events) * estimate**2
    # A lone trial shows no spread. Its distance from the overall rate stands in, and errs on the wide side.
    spread = np.where(drawn > 1, (drawn * squares - sums**2) / np.maximum(drawn - 1, 1), squares)
    variance = max(float(weight**2 @ spread), 0.0)
    low = 1 - _upper_limit(1 - estimate, variance, weight, room=events / counted)
    high = _upper_limit(estimate, variance, weight, room=1 - events / counted)
    return Rate(estimate, min(low, estimate), max(high, estimate), round(counted.sum()), round(events.sum()))


def _upper_limit(estimate: float, variance: float, weight: Floats, *, room: Floats) -> float:
    """A beta quantile, after one more event is imagined in the stratum where it would count for most."""
    from scipy.special import betaincinv

    worst = int(np.argmax(weight * room))
    shift = weight[worst] * room[worst] / (1 + weight[worst])
    if not shift:
        return 1.0
    mean = estimate + shift
    size = mean * (1 - mean) * (1 + 2 * weight[worst]) / (variance + shift**2) - 1
    return float(betaincinv(mean * size, (1 - mean) * size, 1 - _TAIL)) if mean < 1 and size > 0 else 1.0


@dataclass(frozen=True, eq=False)
class Sample:
    """All the trials of one model: which stratum each was drawn in, and each stratum's population."""

    stratum: Ints
    populations: Floats

    @cached_property
    def drawn(self) -> Floats:
        return self._tally(slice(None))

    @cached_property
    def weights(self) -> Floats:
        """For each stratum, how many bits one of its trials stands for."""
        return self.populations / np.maximum(self.drawn, 1)

    def _tally(self, trials: Flags | Ints | slice) -> Floats:
        return np.bincount(self.stratum[trials], minlength=len(self.populations)).astype(np.float64)

    def rate(self, event: Flags, among: Flags | None = None) -> Rate:
        counted = self.drawn if among is None else self._tally(among)
        events = self._tally(event if among is None else event & among)
        return stratified_rate(self.weights, self.drawn, counted, events)

    def rates_by(self, key: ArrayLike, event: Flags, among: Flags) -> dict[int, Rate]:
        """The rate for each value of an integer key that occurs, in ascending order."""
        trials = np.flatnonzero(among)
        keys = np.asarray(key)[trials]
        order = np.argsort(keys, kind="stable")
        values, starts = np.unique(keys[order], return_index=True)
        return {
            int(value): stratified_rate(
                self.weights, self.drawn, self._tally(own), self._tally(own[event[own]])
            )
            for value, own in zip(values, np.split(trials[order], starts[1:]), strict=False)
        }
