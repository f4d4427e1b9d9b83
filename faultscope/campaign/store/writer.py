"""One model's trials as they accumulate: judged, stored in order, and checked against the stopping rule."""

import time
from array import array

import numpy as np

from faultscope.campaign.records import Calibration, Target
from faultscope.campaign.spec import Spec
from faultscope.campaign.stats.estimate import Rate
from faultscope.campaign.stats.sampler import checkpoints, sample_of, stratum_starts
from faultscope.campaign.stats.strata import Cell
from faultscope.campaign.store.database import Store, StoredTrial, first_trial_id
from faultscope.campaign.store.table import measurement_of, outcome_of
from faultscope.errors import OutputError

_COMMIT_EVERY_S = 0.5


def trial_limit(spec: Spec, cells: list[Cell]) -> int:
    """The budget, or every selected bit once if that is less."""
    return spec.budget if spec.faults.error_rates else min(spec.budget, sum(c.population for c in cells))


class Ledger:
    def __init__(self, store: Store, target: Target, spec: Spec) -> None:
        self._store, self._target, self._precision = store, target, spec.precision
        self._cells = store.cells(target)
        self.limit = trial_limit(spec, self._cells)
        self.calibrations = store.calibrations(target)
        self._trial_cells, self._hard = array("q"), array("b")
        self._cuts: set[int | None] = set()
        self._unsaved: list[StoredTrial] = []
        self._saved_at = time.monotonic()
        for trial in store.trials(target, store.count(target)):
            self._tally(trial)
        self._checkpoints = checkpoints()
        self._next_check = 0
        self.forecast = self.limit
        """A guess at where it will stop, for the progress bar."""
        self.done = self._should_stop()

    def __len__(self) -> int:
        return len(self._hard)

    def _tally(self, trial: StoredTrial) -> None:
        self._trial_cells.append(trial.cell)
        self._cuts.add(trial.cut)
        self._hard.append(outcome_of(measurement_of(trial), self.calibrations[trial.kind]).hard)

    def _hard_rate(self) -> Rate:
        sample = sample_of(self._cells, stratum_starts(self._cuts), np.array(self._trial_cells))
        return sample.rate(np.array(self._hard, np.bool_))

    def _should_stop(self) -> bool:
        """Precision is looked at only at fixed counts, so a restart can't change where a run ends."""
        while self._next_check < max(len(self), 1):
            self._next_check = next(self._checkpoints)
        if self._precision and len(self) == self._next_check:
            rate = self._hard_rate()
            if rate.has_precision(self._precision):
                return True
            if rate.estimate:
                shortfall = (rate.high - rate.low) / (2 * self._precision * rate.estimate)
                self.forecast = min(self.limit, int(len(self) * shortfall**1.5) + 10)
        return len(self) >= self.limit

    def admit(self, calibration: Calibration) -> None:
        """Accept a kind of worker, unless it shows that the engine changed since the run's earlier trials."""
        if calibration.kind in self.calibrations:
            return
        new = calibration.baseline
        for old in (known.baseline for known in self.calibrations.values()):
            changes = [
                f"{name} was {version} and is now {new.versions.get(name)}"
                for name, version in old.versions.items()
                if "llama" in name and new.versions.get(name) != version
            ]
            if (old.backend, old.device, old.cpu_features) == (new.backend, new.device, new.cpu_features):
                changes.append(f"{self._target.name} now gives other clean logits on the same {new.device}")
            if changes:
                raise OutputError(
                    f"{self._store.path} was run with another engine: {changes[0]}. "
                    "Name a new results file, or pass --force to start this one again."
                )
        self._store.put_calibration(self._target, calibration)
        self.calibrations[calibration.kind] = calibration

    def add(self, trial: StoredTrial) -> None:
        """Take the next trial in the order of draws. Those beyond the stop are dropped."""
        if not self.done:
            self._unsaved.append(trial)
            self._tally(trial)
            self.done = self._should_stop()

    def save(self, *, now: bool = False) -> None:
        if self._unsaved and (now or time.monotonic() > self._saved_at + _COMMIT_EVERY_S):
            # Ctrl-C can come between a commit and the line after it.
            next_id = first_trial_id(self._target) + self._store.count(self._target)
            self._store.append([trial for trial in self._unsaved if trial.trial_id >= next_id])
            self._unsaved, self._saved_at = [], time.monotonic()
