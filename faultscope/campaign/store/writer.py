"""One model's trials as they arrive: stored in order, and told to the stopping rule."""

import time

from faultscope.base.errors import OutputError, option
from faultscope.campaign.design.stopping import StoppingRule
from faultscope.campaign.store.records import StoredTrial, Target, WorkerCalibration
from faultscope.campaign.store.store import Store

_COMMIT_EVERY_S = 0.5


class Writer:
    def __init__(self, store: Store, target: Target) -> None:
        self._store, self._target = store, target
        self.calibrations = store.calibrations(target)
        self.rule = StoppingRule(store.cells(target))
        self._unsaved: list[StoredTrial] = []
        self._saved_at = time.monotonic()
        for trial in store.trials(target):
            self._tally(trial)

    def _tally(self, trial: StoredTrial) -> None:
        self.rule.add(trial.cell, trial.cut, hard=self.calibrations[trial.kind].judge(trial.measured).hard)

    def admit(self, calibration: WorkerCalibration) -> None:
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
                    f"Name a new results file, or pass {option('force')} to start this one again."
                )
        self._store.put_calibration(self._target, calibration)
        self.calibrations[calibration.kind] = calibration

    def add(self, trial: StoredTrial) -> None:
        """Take the next trial in the order of draws. Those beyond the stop are dropped."""
        if not self.rule.done:
            self._unsaved.append(trial)
            self._tally(trial)

    def save(self, *, now: bool = False) -> None:
        if now or time.monotonic() > self._saved_at + _COMMIT_EVERY_S:
            self._store.append(self._target, self._unsaved)
            self._unsaved, self._saved_at = [], time.monotonic()
