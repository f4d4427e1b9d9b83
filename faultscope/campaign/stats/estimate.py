"""Population-weighted rates and their 95% intervals. docs/statistics.md derives the formulas."""

from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Ints = NDArray[np.int64]

TAIL = 0.025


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


class Mean(msgspec.Struct, frozen=True):
    """A metric's mean over a population of faults, with its 95% interval."""

    estimate: float | None
    """None when no trial has a finite value."""
    low: float | None = None
    high: float | None = None
    """None with too few trials to show a spread."""
    trials: int = 0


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
    variance = float(weight**2 @ _spread(drawn, sums, squares))
    weight, rates = np.append(weight, unseen / population), np.append(events / counted, estimate)
    low = 1 - _upper_limit(1 - estimate, variance, weight, room=rates)
    high = _upper_limit(estimate, variance, weight, room=1 - rates)
    return Rate(estimate, min(low, estimate), max(high, estimate), round(counted.sum()), round(events.sum()))


def _spread(drawn: Floats, sums: Floats, squares: Floats) -> Floats:
    """The variance of each stratum's sum, from the sums of its trials' residuals and of their squares."""
    # A lone trial shows no spread. Its distance from the overall estimate stands in, and errs wide.
    spread = np.where(drawn > 1, (drawn * squares - sums**2) / np.maximum(drawn - 1, 1), squares)
    return np.maximum(spread, 0.0)


def _upper_limit(estimate: float, variance: float, weight: Floats, *, room: Floats) -> float:
    """A beta quantile, after one more event is imagined in the stratum where it would count for most."""
    from scipy.special import betaincinv

    shifts = weight * room / (1 + weight)
    worst, shift = np.argmax(shifts), shifts.max()
    if not shift:
        return 1.0
    mean = estimate + shift
    size = mean * (1 - mean) * (1 + 2 * weight[worst]) / (variance + shift**2) - 1
    return float(betaincinv(mean * size, (1 - mean) * size, 1 - TAIL)) if mean < 1 and size > 0 else 1.0


@dataclass(frozen=True, eq=False)
class Sample:
    """All the trials of one model: which stratum each was drawn in, and each stratum's population."""

    stratum: Ints
    populations: Floats
    deterministic: bool = False
    """Whether a place fixes its fault, so that trying every place leaves no doubt."""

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
        return self._rate(counted, events, possible)

    def _rate(self, counted: Floats, events: Floats, possible: Flags | None) -> Rate:
        rate = stratified_rate(self.weights, self.drawn, counted, events, possible=possible)
        reached = counted > 0 if possible is None else possible | (counted > 0)
        if (
            self.deterministic
            and rate.estimate is not None
            and (self.drawn >= self.populations)[reached].all()
        ):
            return msgspec.structs.replace(rate, low=rate.estimate, high=rate.estimate)
        return rate

    def influences(self, event: Flags) -> Floats:
        """Each trial's part in the error of `rate(event)`. A lone trial of a stratum shows none."""
        rates = self._tally(event) / np.maximum(self.drawn, 1)
        scale = self.weights * np.sqrt(self.drawn / np.maximum(self.drawn - 1, 1)) / self.populations.sum()
        errors: Floats = scale[self.stratum] * (event - rates[self.stratum])
        return errors

    def mean(self, values: Floats, among: Flags | None = None) -> Mean:
        """The weighted mean of the values that are not NaN, with Student's interval for a ratio estimate."""
        from scipy.special import stdtrit

        known = ~np.isnan(values) if among is None else among & ~np.isnan(values)
        if not known.any():
            return Mean(None)
        stratum, n_strata = self.stratum[known], len(self.populations)
        # Scaled, so that the squares of huge values stay finite.
        scale = float(np.abs(values[known]).max()) or 1.0
        weights = self.weights / self.weights[stratum].sum()
        estimate = float(weights[stratum] @ (values[known] / scale))
        residuals = values[known] / scale - estimate
        sums, squares = (
            np.bincount(stratum, each, n_strata).astype(np.float64) for each in (residuals, residuals**2)
        )
        parts = weights**2 * _spread(self.drawn, sums, squares)
        if self.deterministic:
            parts[self.drawn >= self.populations] = 0
        if len(stratum) < 2:
            return Mean(scale * estimate, trials=len(stratum))
        half_width = 0.0
        if variance := float(parts.sum()):
            # Satterthwaite's degrees of freedom: few, when a few heavy trials make up the variance.
            freedom = 1 / ((parts / variance) ** 2 / np.maximum(self._tally(known) - 1, 1)).sum()
            half_width = float(stdtrit(freedom, 1 - TAIL)) * variance**0.5
        low, high = (scale * end for end in (estimate - half_width, estimate + half_width))
        return Mean(scale * estimate, low, high, len(stratum))

    def rates_by(
        self, key: Ints, event: Flags, among: Flags, *, crosses_strata: bool = False
    ) -> dict[int, Rate]:
        """The rate for each value of a key. With `crosses_strata`, any stratum may hold any value."""
        trials = np.flatnonzero(among)
        trials = trials[np.argsort(key[trials], kind="stable")]
        values, starts = np.unique(key[trials], return_index=True)
        possible = self._tally(trials) > 0 if crosses_strata else None
        return {
            int(value): self._rate(self._tally(own), self._tally(own[event[own]]), possible)
            for value, own in zip(values, np.split(trials, starts[1:]), strict=False)
        }
