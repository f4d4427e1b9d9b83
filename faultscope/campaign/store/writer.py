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
        self._engine = store.info().engine
        self.calibrations = store.calibrations(target)
        self.rule = StoppingRule(store.cells(target))
        self._unsaved: list[StoredTrial] = []
        self._saved_at = time.monotonic()
        for trial in store.trials(target):
            self._tally(trial)

    def _tally(self, trial: StoredTrial) -> None:
        self.rule.add(trial.cell, trial.cut, hard=self.calibrations[trial.kind].judge(trial.measured).hard)

    def admit(self, calibration: WorkerCalibration, *, alike: bool) -> None:
        """Accept a kind of worker, unless its results would differ from those of the run's other trials.

        Workers that are known to be `alike` may carry a run on, on a machine that rounds differently.
        """
        new, name = calibration.baseline, self._target.name
        if new.llama_cpp and str(new.llama_cpp) != self._engine:
            raise OutputError(
                f"A worker runs {new.llama_cpp}, but this run is on {self._engine}. Give all the same build."
            )
        if calibration.kind in self.calibrations:
            return
        known = [each.baseline for each in self.calibrations.values()]
        hardware = (new.backend, new.device, new.cpu_features)
        if any((old.backend, old.device, old.cpu_features) == hardware for old in known):
            raise OutputError(
                f"{self._store.path} was run with another engine: {name} now gives other clean logits on "
                f"the same {new.device}. Name a new results file, or pass {option('force')} to start this "
                "one again."
            )
        if known and not alike and all(old.logits_sha256 != new.logits_sha256 for old in known):
            raise OutputError(
                f"A worker on {new.device} ({new.backend}) gives other clean logits for {name} than one on "
                f"{known[0].device} ({known[0].backend}), so their results would differ. The trials so far "
                "are kept. Go on with workers of one kind. CUDA_VISIBLE_DEVICES chooses among GPUs."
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
