"""Some of one model's faults, and the rates and means among them. Every figure of a report is one of these.

A rate is that of an event, such as `hard`, and a mean that of a value, such as `kl_mean`. Both are columns
of the trials' table, and both are weighted, so that they hold for the faults that the trials were drawn from.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import msgspec
import numpy as np

from faultscope.base.arrays import Flags, Floats, Ints
from faultscope.base.errors import InputError
from faultscope.campaign.analysis.estimator import Estimator
from faultscope.campaign.analysis.splits import STRATIFIED_KEYS, TrialSplit, split_by
from faultscope.campaign.spec import MAX_TRIALS
from faultscope.campaign.store.table import TrialTable
from faultscope.engine.metrics.base import Column
from faultscope.layout.quants import BitClass
from faultscope.stats.interval import NOT_MEASURED, Interval, Mean, Rate, Ratio
from faultscope.stats.ratio import Influences, difference_of, ratio_of

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class FaultSet:
    """One model's faults, or a part of them, as far as a campaign's trials tell of them."""

    _estimator: Estimator
    _split_by: Callable[[str], TrialSplit]
    _trials: Ints
    _cells: Flags
    """Those that may hold some of these faults."""
    _conditions: Mapping[str, list[Any]]
    _pooled: bool = False
    _defended: TrialTable | None = None
    """The trials as they came out under a defence, of which no census or screen tells."""

    @staticmethod
    def of(estimator: Estimator) -> "FaultSet":
        """All the faults of a model."""
        table = estimator.table
        trials, cells = np.arange(len(table)), np.ones(len(table.cells), np.bool_)
        return FaultSet(estimator, functools.cache(functools.partial(split_by, table)), trials, cells, {})

    def __len__(self) -> int:
        return len(self._trials)

    def __repr__(self) -> str:
        conditions = "".join(f", {key} in {values}" for key, values in self._conditions.items())
        return f"<FaultSet of {len(self):,} trials{conditions}>"

    @property
    def _table(self) -> TrialTable:
        return self._estimator.table if self._defended is None else self._defended

    @property
    def defences(self) -> list[str]:
        """The defences that `under` takes."""
        return self._estimator.table.correcting

    @property
    def events(self) -> list[str]:
        """The names that have a `rate`."""
        return list(self._table.event_names)

    @property
    def values(self) -> list[str]:
        """The names that have a `mean` and no rate."""
        return [name for name in self._table.columns if name not in self._table.event_names]

    def under(self, defence: str | None) -> "FaultSet":
        """The same faults as they came out under a defence that corrects, or with None undefended."""
        defended = None if defence is None else self._estimator.table.under(defence)
        return dataclasses.replace(self, _defended=defended)

    def where(self, **conditions: Any) -> "FaultSet":
        """Keep the faults that have a value, or one of several, such as `layer=3` or `role=["attn_k"]`."""
        narrowed = self
        for key, wanted in conditions.items():
            split = self._split_by(key)
            values = wanted if isinstance(wanted, Collection) and not isinstance(wanted, str) else [wanted]
            codes = [split.code_of(value) for value in values]
            if not codes:
                raise InputError(f"`{key}` names no value. Give one, or leave it out.")
            trials = narrowed._trials[np.isin(split.codes[narrowed._trials], codes)]
            narrowed = narrowed._part(split, codes, trials)
        return narrowed

    def by(self, key: str | TrialSplit) -> dict[Any, "FaultSet"]:
        """Split the faults by a key, such as `layer`, into a part for each value that some trial has."""
        split = self._split_by(key) if isinstance(key, str) else key
        trials = self._trials[~np.isnan(split.codes[self._trials])]
        trials = trials[np.argsort(split.codes[trials], kind="stable")]
        codes, starts = np.unique(split.codes[trials].astype(np.int64), return_index=True)
        return {
            split.labels[code]: self._part(split, [code], own)
            for code, own in zip(codes.tolist(), np.split(trials, starts[1:]), strict=False)
        }

    def _part(self, split: TrialSplit, codes: list[int], trials: Ints) -> "FaultSet":
        labels = [split.labels[code] for code in codes]
        kept = [label for label in labels if label in self._conditions.get(split.key, labels)]
        cells = self._cells & np.any([split.cells_with(code) for code in codes], axis=0)
        conditions = {**self._conditions, split.key: kept}
        return dataclasses.replace(self, _trials=trials, _cells=cells, _conditions=conditions, _pooled=False)

    def pooled(self) -> "FaultSet":
        """The same faults, with figures even where those mix error rates or leave out groups yet to come."""
        return dataclasses.replace(self, _pooled=True)

    @property
    def has_one_rate(self) -> bool:
        """Whether they share one error rate. Over several, a rate would only tell which were chosen."""
        return len(self._table.spec.faults.error_rates) <= 1 or bool(self._cells.sum() == 1)

    @property
    def collapse_ratio(self) -> float:
        """The ratio of perplexities from which a fault is a hard failure."""
        return self._table.collapse_ratio

    @property
    def _is_measured(self) -> bool:
        # A run that was cut short may not have come to every group.
        reached = bool(self._conditions) or bool(self._table.sample.drawn.all())
        return self._pooled or (self.has_one_rate and reached)

    def column(self, name: Column) -> Flags | Floats:
        """An event or a value for each of the model's trials. An event is 1 or 0, and what is missing NaN."""
        return self._table.column(name) if isinstance(name, str) else name

    def reading(self, metric: str, name: str) -> Floats:
        """A metric's column, which is all NaN if no trial recorded it."""
        column = self._table.columns.get(f"metrics.{metric}.{name}", np.full(len(self._table), np.nan))
        return np.asarray(column, np.float64)

    def clean(self, metric: str, shape: type[T]) -> T | None:
        """What a metric measured of the clean model, on the first kind of worker."""
        for calibration in self._table.calibrations.values():
            if calibration.metrics.get(metric) is not None:
                return msgspec.convert(msgspec.to_builtins(calibration.metrics[metric]), shape)
        return None

    def _with(self, event: Column | None) -> Ints:
        return self._trials if event is None else self._trials[self._event(event)[self._trials] == 1]

    def _event(self, name: Column) -> Flags | Floats:
        column = self.column(name)
        if isinstance(name, str) and name not in self._table.event_names:
            raise InputError(f"{name} is a value and no event, so it has a `mean` and no rate.")
        return column

    def _only_class(self) -> tuple[bool, BitClass | None]:
        """Whether these are a whole model's faults or a whole class's, of which other evidence tells too."""
        classes = self._conditions.get("bit_class", [None])
        is_whole = self._conditions.keys() <= {"bit_class"} and len(classes) == 1 and self._defended is None
        return is_whole, classes[0] if is_whole else None

    def rate(self, event: Column = "hard", among: Column | None = None) -> Rate:
        """The share of these faults that have an event, or of those that have the event `among`."""
        table, estimator = self._table, self._estimator
        happened, trials = self._event(event), self._with(among)
        if not self._is_measured:
            return NOT_MEASURED
        is_whole, bit_class = self._only_class()
        if estimator.combines and is_whole and isinstance(event, str):
            if event == "hard" and among is None:
                return estimator.hard_rate(bit_class)
            if event.startswith("alarms.") and isinstance(among, str) and among == "hard":
                return estimator.recall(event.removeprefix("alarms."), bit_class)
        # A stratum that may hold some of the domain widens the interval, even if none of its trials met it.
        possible = np.zeros(len(table.starts), np.bool_)
        if among is not None:
            possible[table.sample.stratum[self._trials]] = True
        if not self._conditions.keys() <= STRATIFIED_KEYS:
            possible |= np.logical_or.reduceat(self._cells, table.starts)
        recorded = trials[~np.isnan(happened[trials])]
        return table.sample.rate_in(recorded, recorded[happened[recorded] == 1], possible)

    def mean(self, value: Column, among: Column | None = None) -> Mean:
        """The mean of a value over those of these faults that have one, and have the event `among`."""
        values, picked = np.asarray(self.column(value), np.float64), np.zeros(len(self._table), np.bool_)
        picked[self._with(among)] = True
        return self._table.sample.mean(values, picked) if self._is_measured else Mean(None, None, None)

    def histogram(self, bins: Floats, among: Column | None = None) -> dict[int, float]:
        """The share of these faults in each bin. `bins` has each trial's number, or NaN for none."""
        sample, trials = self._table.sample, self._with(among)
        weights, binned = sample.weights[sample.stratum[trials]], ~np.isnan(bins[trials])
        numbers, places = np.unique(bins[trials][binned].astype(np.int64), return_inverse=True)
        shares = np.bincount(places, weights[binned]) / (weights.sum() or 1)
        return dict(zip(numbers.tolist(), shares.tolist(), strict=True))

    def quantiles(self, value: Column, shares: Collection[float], among: Column | None = None) -> list[float]:
        """The values under which these shares of the faults lie. A missing value counts as the highest."""
        sample, trials = self._table.sample, self._with(among)
        if not len(trials):
            return []
        values = self.column(value)[trials]
        order = np.argsort(values, kind="stable")
        weights = sample.weights[sample.stratum[trials[order]]]
        below = np.cumsum(weights / weights.min())
        found = values[order[np.searchsorted(below, below[-1] * np.array(shares))]]
        return [float(each) for each in np.where(np.isnan(found), np.inf, found)]

    def estimate(self, name: str) -> Rate | Mean:
        """The rate of an event, or the mean of a value."""
        return self.rate(name) if name in self._table.event_names else self.mean(name)

    def ratio_to(self, other: "FaultSet", on: str = "hard") -> Ratio:
        """Divide a rate or a mean of these faults by that of others, of this run or of another.

        Trials that struck the same places are compared in pairs.
        """
        if self.has_negative(on) or other.has_negative(on):
            raise InputError(f"{on} is negative for some faults, so a ratio of its means tells nothing.")
        covariance = self.covariance(other, on)
        return ratio_of(self.estimate(on), other.estimate(on), covariance=covariance)

    def has_negative(self, name: str) -> bool:
        return bool((self.column(name)[self._trials] < 0).any())

    def difference_from(self, other: "FaultSet", on: str = "hard") -> Interval:
        """Subtract a rate or a mean of other faults from that of these, in pairs as `ratio_to` does."""
        return difference_of(self.estimate(on), other.estimate(on), covariance=self.covariance(other, on))

    def covariance(self, other: "FaultSet", on: str = "hard") -> float:
        """How the errors of the two estimates go together, which they do at the places that both struck."""
        return self._influences(on).covariance(other._influences(on))

    def _influences(self, name: str) -> Influences:
        table, (is_whole, bit_class) = self._table, self._only_class()
        if self._estimator.survey and is_whole and name == "hard":
            return self._estimator.influences(bit_class)
        values, among = self.column(name), np.zeros(len(table), np.bool_)
        among[self._trials] = ~np.isnan(values[self._trials])
        errors = table.sample.influences(values, among)
        # Faults that have no site share a place when they share a seed and a number. It is negative, so that
        # it is not also the address of a bit.
        series = hash((table.spec.seed, *table.sample.populations.tolist())) % (1 << 30)
        unsited = -1 - (series * MAX_TRIALS + np.arange(len(table)))
        places = np.where(np.isnan(table.site), unsited, np.nan_to_num(table.site).astype(np.int64))
        return Influences(places[errors != 0], errors[errors != 0])
