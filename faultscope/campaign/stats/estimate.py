"""Population-weighted rates and their 95% intervals. docs/statistics.md derives the formulas."""

from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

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


def stratified_rate(
    weight: Floats, drawn: Floats, counted: Floats, events: Floats, *, possible: Flags | None = None
) -> Rate:
    """The rate in a domain, from four numbers for each stratum.

    They are the weight of one trial, how many trials were drawn, how many of those lie in the domain, and
    how many of those were events. `possible` marks strata that may reach into the domain unseen.
    """
    unseen = 0.0 if possible is None else float(weight[possible & (counted == 0)].max(initial=0))
    weight, drawn, counted, events = (column[counted > 0] for column in (weight, drawn, counted, events))
    if not len(weight):
        return NOT_MEASURED
    population = (weight * counted).sum()
    estimate = float((weight * events).sum() / population)
    weight = weight / population
    sums = events - estimate * counted
    squares = events * (1 - estimate) ** 2 + (counted - events) * estimate**2
    # A lone trial shows no spread. Its distance from the overall rate stands in, and errs on the wide side.
    spread = np.where(drawn > 1, (drawn * squares - sums**2) / np.maximum(drawn - 1, 1), squares)
    variance = max(float(weight**2 @ spread), 0.0)
    weight, rates = np.append(weight, unseen / population), np.append(events / counted, estimate)
    low = 1 - _upper_limit(1 - estimate, variance, weight, room=rates)
    high = _upper_limit(estimate, variance, weight, room=1 - rates)
    return Rate(estimate, min(low, estimate), max(high, estimate), round(counted.sum()), round(events.sum()))


def _upper_limit(estimate: float, variance: float, weight: Floats, *, room: Floats) -> float:
    """A beta quantile, after one more event is imagined in the stratum where it would count for most."""
    from scipy.special import betaincinv

    shifts = weight * room / (1 + weight)
    worst, shift = np.argmax(shifts), shifts.max()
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

    def rate(self, event: Flags, among: Flags | None = None, *, within: Flags | None = None) -> Rate:
        """`within` marks trials whose strata may hold some of the domain even where no trial shows it."""
        counted = self.drawn if among is None else self._tally(among)
        events = self._tally(event if among is None else event & among)
        possible = None if within is None else self._tally(within) > 0
        return stratified_rate(self.weights, self.drawn, counted, events, possible=possible)

    def rates_by(
        self, key: Ints, event: Flags, among: Flags, *, crosses_strata: bool = False
    ) -> dict[int, Rate]:
        """The rate for each value of a key. With `crosses_strata`, any stratum may hold any value."""
        trials = np.flatnonzero(among)
        trials = trials[np.argsort(key[trials], kind="stable")]
        values, starts = np.unique(key[trials], return_index=True)
        possible = self._tally(trials) > 0 if crosses_strata else None
        return {
            int(value): stratified_rate(
                self.weights, self.drawn, self._tally(own), self._tally(own[event[own]]), possible=possible
            )
            for value, own in zip(values, np.split(trials, starts[1:]), strict=False)
        }
