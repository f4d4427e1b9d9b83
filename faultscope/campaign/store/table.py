"""A model's stored trials as columns, judged as they are read."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from faultscope.base.arrays import Flags, Floats, Ints
from faultscope.base.errors import InputError
from faultscope.campaign.design.sampler import sample_of, stratum_starts
from faultscope.campaign.design.strata import DesignCell
from faultscope.campaign.spec import Spec
from faultscope.campaign.store.records import StoredTrial, Target, WorkerCalibration
from faultscope.campaign.store.store import PAGE_ROWS, Store
from faultscope.engine import Outcome, judge
from faultscope.engine.built_in_defences import parse_defences
from faultscope.engine.metrics import tasks
from faultscope.engine.types import COLLAPSE_RATIO, collapse_nats, log_ppl_ratio
from faultscope.stats.estimate import StratifiedSample

OUTCOMES = tuple(Outcome)

_CODES = {outcome: code for code, outcome in enumerate(OUTCOMES)}

ByMetric = dict[str, dict[str, Floats]]
"""By a metric's name, and then by that of its reading."""


@dataclass(frozen=True, eq=False)
class TrialTable:
    """A model's judged trials, as arrays. What a trial lacks is NaN, so some whole numbers are floats."""

    cells: list[DesignCell]
    starts: list[int]
    calibrations: dict[str, WorkerCalibration]
    collapse_ratio: float
    spec: Spec
    cell: Ints
    kind: Ints
    """An index into `calibrations`."""
    outcome: Ints
    """An index into `OUTCOMES`."""
    site: Floats
    layer: Floats
    position: Floats
    log_ppl_ratio: Floats
    kl_mean: Floats
    seconds: Floats
    alarms: dict[str, Flags]
    values: ByMetric
    events: ByMetric
    """1 where it happened, and 0 where it didn't."""
    defended: dict[str, Floats] = dataclasses.field(default_factory=dict)
    """The outcome under each defence that corrects, as it was stored."""

    def __len__(self) -> int:
        return len(self.cell)

    @cached_property
    def sample(self) -> StratifiedSample:
        sample = sample_of(self.cells, self.starts, self.cell)
        return dataclasses.replace(sample, deterministic=self.spec.is_deterministic)

    @cached_property
    def correcting(self) -> list[str]:
        """The names of the defences under which each fault was run again."""
        calibrated = {name for clean in self.calibrations.values() for name in clean.metrics}
        own = [name for name in self.spec.functions.defences if name in calibrated]
        # An alarm can share its name with a metric.
        own = [name for name in own if name not in self.spec.functions.metrics]
        return [*(defence.name for defence in parse_defences(self.spec.defend)), *own]

    def under(self, defence: str) -> "TrialTable":
        """The same trials as they came out under a defence. One that it could not help stays as it was."""
        if defence not in self.correcting:
            known = ", ".join(self.correcting) or "none"
            raise InputError(f"No defence {defence!r} corrected these faults. They were run under: {known}.")
        missing = np.full(len(self), np.nan)
        stored, values = self.defended.get(defence, missing), self.values.get(defence, {})
        outcome = np.where(np.isnan(stored), self.outcome, stored).astype(np.int64)
        # A trial stores its verdict at the usual threshold. What collapsed below that is flat, at any.
        rise = values.get("log_ppl_ratio", missing)
        outcome[rise >= collapse_nats()] = _CODES[Outcome.DEGRADED]
        outcome[rise >= collapse_nats(self.collapse_ratio)] = _CODES[Outcome.COLLAPSED]
        return dataclasses.replace(
            self,
            outcome=outcome,
            log_ppl_ratio=rise,
            kl_mean=values.get("kl_mean", missing),
            alarms={name: alarms for name, alarms in self.alarms.items() if name == defence},
            values=_taken_under(values, self.values),
            events=_taken_under(self.events.get(defence, {}), self.events),
            defended={},
        )

    def having(self, *outcomes: Outcome) -> Flags:
        return np.array([outcome in outcomes for outcome in OUTCOMES])[self.outcome]

    @cached_property
    def hard(self) -> Flags:
        return self.having(*(outcome for outcome in Outcome if outcome.hard))

    @cached_property
    def loud(self) -> Flags:
        return self.having(*(outcome for outcome in Outcome if outcome.loud))

    @cached_property
    def _event_columns(self) -> dict[str, Flags | Floats]:
        return {
            "hard": self.hard,
            "loud": self.loud,
            "failed": self.hard | self.loud,
            "harmless": self.having(Outcome.MASKED, Outcome.BENIGN),
            **{outcome.value: self.having(outcome) for outcome in Outcome},
            **{f"alarms.{name}": alarms for name, alarms in self.alarms.items()},
            **_named(self.events),
        }

    @property
    def event_names(self) -> Collection[str]:
        return self._event_columns.keys()

    @cached_property
    def columns(self) -> dict[str, Flags | Floats]:
        """The events and the values, by the names that they have in a data frame."""
        values = {"kl_mean": self.kl_mean, "log_ppl_ratio": self.log_ppl_ratio, **_named(self.values)}
        return self._event_columns | values

    def column(self, name: str) -> Flags | Floats:
        if name not in self.columns:
            raise InputError(f"These trials have no {name!r}. They have {', '.join(self.columns)}.")
        return self.columns[name]


def _named(by_metric: ByMetric) -> dict[str, Floats]:
    return {
        f"metrics.{metric}.{name}": column
        for metric, columns in by_metric.items()
        for name, column in columns.items()
    }


def _taken_under(readings: dict[str, Floats], undefended: ByMetric) -> ByMetric:
    """Sort a defence's readings back into the metrics that it took again."""
    found: ByMetric = {}
    for metric, columns in undefended.items():
        for name in columns:
            key = name if metric == tasks.NAME else f"{metric}.{name}"
            if key in readings:
                found.setdefault(metric, {})[name] = readings[key]
    return found


def read_table(store: Store, target: Target, collapse_ratio: float = COLLAPSE_RATIO) -> TrialTable:
    count, cells, calibrations = store.count(target), store.cells(target), store.calibrations(target)
    kinds = {kind: index for index, kind in enumerate(calibrations)}
    defences = dict.fromkeys(name for clean in calibrations.values() for name in clean.defence_bytes)
    columns: defaultdict[str, Floats] = defaultdict(lambda: np.full(count, np.nan))
    # Each combination of alarms gets a number as it first appears.
    alarm_sets: dict[tuple[str, ...], int] = {}
    readings = _Readings(count)
    cuts: set[int | None] = set()
    clean_nll = {kind: clean.baseline.nll for kind, clean in calibrations.items()}
    # Looking up the floor for each trial would cost as much as judging it.
    floor_kl = {kind: cache(clean.noise_floor.kl_at) for kind, clean in calibrations.items()}
    trials = store.trials(target)
    for first in range(0, count, PAGE_ROWS):
        page = list(itertools.islice(trials, PAGE_ROWS))
        rows = slice(first, first + len(page))
        columns["cell"][rows] = [trial.cell for trial in page]
        columns["kind"][rows] = [kinds[trial.kind] for trial in page]
        columns["outcome"][rows] = [
            _CODES[
                judge(
                    trial.measured,
                    clean_nll=clean_nll[trial.kind],
                    floor_kl=floor_kl[trial.kind](trial.measured.depth),
                    collapse_ratio=collapse_ratio,
                )
            ]
            for trial in page
        ]
        columns["site"][rows] = [trial.place.site for trial in page]
        columns["layer"][rows] = [trial.place.layer for trial in page]
        columns["position"][rows] = [trial.place.position for trial in page]
        columns["rise"][rows] = [log_ppl_ratio(trial.measured, clean_nll[trial.kind]) for trial in page]
        columns["kl_mean"][rows] = [trial.measured.kl_mean for trial in page]
        columns["seconds"][rows] = [trial.measured.seconds for trial in page]
        columns["alarms"][rows] = [alarm_sets.setdefault(trial.alarms, len(alarm_sets)) for trial in page]
        cuts.update(trial.cut for trial in page)
        if any(trial.metrics for trial in page):
            readings.add(first, page)
    if count and not 0 <= columns["cell"].min() <= columns["cell"].max() < len(cells):
        raise store.database.damaged("it has trials of a cell that it doesn't list")
    alarm_set = columns["alarms"].astype(np.int64)
    alarms = {
        name: np.array([name in fired for fired in alarm_sets], np.bool_)[alarm_set] for name in defences
    }
    return TrialTable(
        cells=cells,
        starts=stratum_starts(cuts, cells),
        calibrations=calibrations,
        collapse_ratio=collapse_ratio,
        spec=store.info().spec.under(target.fault),
        cell=columns["cell"].astype(np.int64),
        kind=columns["kind"].astype(np.int64),
        outcome=columns["outcome"].astype(np.int64),
        site=columns["site"],
        layer=columns["layer"],
        position=columns["position"],
        log_ppl_ratio=columns["rise"],
        kl_mean=columns["kl_mean"],
        seconds=columns["seconds"],
        alarms=alarms,
        values=readings.by_metric(numbers=True),
        events=readings.by_metric(numbers=False),
        defended=dict(readings.outcomes),
    )


class _Readings:
    """The metrics' readings. One that is ever a number is a value, in which True counts as 1."""

    def __init__(self, count: int) -> None:
        self._columns: defaultdict[tuple[str, str], Floats] = defaultdict(lambda: np.full(count, np.nan))
        self._numbers: set[tuple[str, str]] = set()
        self.outcomes: defaultdict[str, Floats] = defaultdict(lambda: np.full(count, np.nan))

    def add(self, first: int, trials: list[StoredTrial]) -> None:
        for index, trial in enumerate(trials, first):
            for metric, readings in trial.metrics.items():
                for name, reading in readings.items():
                    if isinstance(reading, int | float):
                        self._columns[metric, name][index] = reading
                        if not isinstance(reading, bool):
                            self._numbers.add((metric, name))
                    elif name == "outcome" and isinstance(reading, str) and reading in _CODES:
                        self.outcomes[metric][index] = _CODES[Outcome(reading)]

    def by_metric(self, *, numbers: bool) -> ByMetric:
        found: ByMetric = {}
        for (metric, name), column in self._columns.items():
            if ((metric, name) in self._numbers) == numbers:
                found.setdefault(metric, {})[name] = column
        return found
