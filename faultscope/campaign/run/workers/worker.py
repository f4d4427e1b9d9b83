"""One worker's side of a campaign: a resident model, and the tasks that the coordinator sends to it."""

import bisect
import hashlib
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, Concatenate, TypeVar

import msgspec

from faultscope.base.errors import EngineError, option
from faultscope.base.files import require_room
from faultscope.campaign.run.workers.controls import run_controls
from faultscope.campaign.store.evidence import QUIET_NATS, Effect, LoneFlip
from faultscope.campaign.store.records import TrialBatch, WorkerCalibration, WorkerJob
from faultscope.engine import Baseline
from faultscope.engine.client import Engine
from faultscope.engine.defence import Alarms
from faultscope.engine.resident import Resident
from faultscope.engine.types import Sharing
from faultscope.engine.windows import probe_tokens
from faultscope.faults import Fault, Intervention
from faultscope.layout.bitmap import BitMap
from faultscope.layout.container import Model
from faultscope.trials.runner import TrialRunner

T = TypeVar("T")


class CampaignWorker:
    """Runs a campaign's tasks on one resident model.

    Its processes start when first needed. Only `abort` may be called while a task runs. One that is
    `rough` serves a plan that isn't kept: it sets up neither replay nor defences, and scores only a sample.
    """

    def __init__(
        self,
        job: WorkerJob,
        model: Model,
        env: Mapping[str, str],
        *,
        rough: bool = False,
        sharing: Sharing | None = None,
    ) -> None:
        self.job, self.model, self._env, self.rough = job, model, env, rough
        self._sharing = sharing
        self._started: TrialRunner | None = None
        self._loading: Engine | None = None
        self._aborted = False

    @property
    def _runner(self) -> TrialRunner:
        job = self.job
        if self._started is None and not self._aborted:
            self._started = TrialRunner(
                self.model,
                job.probe,
                job.settings,
                metrics=job.metrics,
                defences=() if self.rough else job.defences,
                env=self._env,
                timed=True,
                few_faults=self.rough,
                sharing=self._sharing,
                before_loading=self._note_loading,
            )
        if self._started is None or self._aborted:
            raise EngineError("The campaign was stopped.")
        return self._started

    def _note_loading(self, engine: Engine) -> None:
        """A large model's load takes a minute, or waits for another worker's, and `abort` ends it too."""
        self._loading = engine
        if self._aborted:
            engine.abort()

    @property
    def engine(self) -> Engine:
        return self._runner.engine

    @cached_property
    def kind(self) -> str:
        """A name that workers share if they give the same result for every fault."""
        clean = self.engine.baseline
        marks = (clean.logits_sha256, clean.backend, clean.device, clean.cpu_features)
        return f"{clean.backend.lower()}-{hashlib.sha256(repr(marks).encode()).hexdigest()[:8]}"

    @cached_property
    def _calibration(self) -> WorkerCalibration:
        return WorkerCalibration(
            kind=self.kind,
            baseline=self.engine.baseline,
            ruinous_control=run_controls(self.engine),
            noise_floor=self.engine.noise_floor(),
            defence_bytes=self._runner.defence_bytes,
            defence_overheads={
                each.name: (each.overhead_bytes, each.overhead_share) for each in self.job.defences
            },
            metrics=msgspec.to_builtins(self._runner.clean_readings),
        )

    def baseline(self) -> Baseline:
        return self.engine.baseline

    def call(self, function: Callable[Concatenate[Resident, ...], T], *arguments: Any) -> T:
        """Run a module-level function on the resident model, in the engine's process."""
        return self.engine.call(function, *arguments)

    def calibrate(self) -> WorkerCalibration:
        return self._calibration

    def alarms(self, faults: Sequence[Fault]) -> list[Alarms]:
        return self._runner.alarms(faults)

    def measure(
        self,
        faults: Sequence[Intervention],
        sites: Sequence[int | None] | None = None,
        calibrated: bool = False,
    ) -> TrialBatch:
        """Run a batch of faults. `calibrated` sends the worker's calibration along."""
        calibration = self._calibration if calibrated else None
        runner = self._runner
        started = time.perf_counter()
        results = runner.run(faults, sites, self.job.fault_model)
        return TrialBatch(self.kind, results, time.perf_counter() - started, calibration)

    def effect_of(self, fault: Fault) -> Effect:
        """Measure a fault against this worker's own clean pass: a cluster's workers may round differently."""
        return Effect.of(self.engine.measure(fault), self.engine.baseline.nll)

    def planted_effect(self, fault: Fault) -> Effect:
        """Run a pool that holds a known failure only until it can't be quiet."""
        drift = self.engine.drift_past(fault, QUIET_NATS)
        return self.effect_of(fault) if drift is None else Effect(None, drift)

    def try_alone(self, sites: Sequence[int]) -> list[LoneFlip]:
        bitmap, flips = BitMap(self.model), []
        for site in sites:
            effect = self.effect_of(Fault.of([site]))
            alarms = self.alarms([Fault.of([site])])[0] if effect.is_hard() else {}
            flips.append(LoneFlip(site, bitmap.locate(site).bit_class, effect, alarms))
        return flips

    def abort(self) -> None:
        self._aborted = True
        if self._loading:
            self._loading.abort()
        if self._started:
            self._started.abort()

    def close(self) -> None:
        if self._started:
            self._started.close()


def require_scratch_room(worker: CampaignWorker) -> None:
    """Refuse now what would otherwise end the campaign at its first fault in the header."""
    advice = f"Point TMPDIR at a folder with room, or strike only weights, with {option('tensor')} '*'."
    what = "Faults in the header need a scratch copy of the model, which"
    require_room(Path(tempfile.gettempdir()), worker.model.n_bytes, what, advice)


def text_read(resident: Resident) -> str:
    """The start of the probe's text that gives the same tokens as all of it."""
    probe = resident.probe
    tokens = probe_tokens(resident.loaded, probe)

    def is_enough(length: int) -> bool:
        return (
            probe_tokens(resident.loaded, msgspec.structs.replace(probe, text=probe.text[:length])) == tokens
        )

    return probe.text[: bisect.bisect_left(range(len(probe.text)), True, key=is_enough)]
