"""Population-weighted rates and their 95% intervals. docs/method/statistics.md derives the formulas."""

from dataclasses import dataclass
from functools import cached_property

import msgspec
import numpy as np

from faultscope.base.arrays import Flags, Floats, Ints
from faultscope.stats.interval import NOT_MEASURED, TAIL, Mean, Rate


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
    estimate, low, high = _interval(weight, drawn, counted, events, events, unseen)
    return Rate(estimate, low, high, round(counted.sum()), round(events.sum()))


def _interval(
    weight: Floats, drawn: Floats, counted: Floats, totals: Floats, squared: Floats, unseen: float
) -> tuple[float, float, float]:
    """The mean of values from 0 to 1, with limits, from each stratum's sum of them and of their squares."""
    population = (weight * counted).sum()
    estimate = float((weight * totals).sum() / population)
    weight = weight / population
    residuals = totals - estimate * counted
    squares = squared - 2 * estimate * totals + counted * estimate**2
    variance = float(weight**2 @ _spread(drawn, residuals, squares))
    weight, rates = np.append(weight, unseen / population), np.append(totals / counted, estimate)
    low = 1 - _upper_limit(1 - estimate, variance, weight, room=rates)
    high = _upper_limit(estimate, variance, weight, room=1 - rates)
    return estimate, min(low, estimate), max(high, estimate)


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
class StratifiedSample:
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
        """The rate of an event among some trials. `within` marks those whose strata may hold more such."""
        among = np.ones(len(event), np.bool_) if among is None else among
        possible = np.zeros(len(self.drawn), np.bool_) if within is None else self._tally(within) > 0
        return self.rate_in(among, event & among, possible)

    def rate_in(self, domain: Flags | Ints, with_event: Flags | Ints, possible: Flags) -> Rate:
        """The rate from a domain's trials. `possible` marks the strata that may reach into it unseen."""
        counted, events = self._tally(domain), self._tally(with_event)
        rate = stratified_rate(self.weights, self.drawn, counted, events, possible=possible)
        if rate.estimate is not None and self._is_census(possible | (counted > 0)):
            return msgspec.structs.replace(rate, low=rate.estimate, high=rate.estimate)
        return rate

    def influences(self, values: Floats | Flags, among: Flags) -> Floats:
        """Each trial's part in the error of a rate or a mean among some. A lone trial shows none."""

        def deviations(column: Floats | Flags) -> Floats:
            means = np.bincount(self.stratum, column, len(self.drawn)) / np.maximum(self.drawn, 1)
            return np.asarray(column - means[self.stratum], np.float64)

        values, weights = np.where(among, values, 0.0), self.weights[self.stratum]
        population = weights[among].sum() or 1
        residuals = deviations(values) - weights @ values / population * deviations(among)
        scale = self.weights * np.sqrt(self.drawn / np.maximum(self.drawn - 1, 1)) / population
        errors: Floats = scale[self.stratum] * residuals
        return errors

    def mean(self, values: Floats, among: Flags | None = None) -> Mean:
        """The weighted mean of the values that are not NaN. Its interval is a rate's, over the range seen."""
        among = np.ones(len(values), np.bool_) if among is None else among
        known = among & ~np.isnan(values)
        if not known.any():
            return Mean(None, None, None)
        counted = self._tally(known)
        trials, share = int(known.sum()), float(self.weights @ counted / (self.weights @ self._tally(among)))
        least, most = float(values[known].min()), float(values[known].max())
        is_census = self._is_census(self._tally(among) > 0)
        if least == most:
            bound = least if is_census else None
            return Mean(least, bound, bound, trials, share)
        # Halved, so that the range of huge values stays finite.
        scaled = (values[known] / 2 - least / 2) / (most / 2 - least / 2)
        sums = (np.bincount(self.stratum[known], each, len(counted)) for each in (scaled, scaled**2))
        weight, drawn, counted, totals, squared = (
            column[counted > 0].astype(np.float64) for column in [self.weights, self.drawn, counted, *sums]
        )
        places = _interval(weight, drawn, counted, totals, squared, 0.0)
        estimate, low, high = (least * (1 - place) + most * place for place in places)
        return Mean(estimate, *((estimate, estimate) if is_census else (low, high)), trials, share)

    def _is_census(self, strata: Flags) -> bool:
        return self.deterministic and bool((self.drawn >= self.populations)[strata].all())
