"""One worker's side of a campaign: a resident model, and the tasks that the coordinator sends to it."""

import hashlib
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from faultscope.bitmap import Selection, select
from faultscope.campaign.controls import run_controls
from faultscope.campaign.generation import compare
from faultscope.campaign.records import Batch, Calibration, Generated, Job, Result
from faultscope.campaign.stats.strata import Design, draw_up
from faultscope.container import Model, open_model
from faultscope.engine import Baseline, Continuation
from faultscope.engine.client import Engine
from faultscope.errors import EngineError
from faultscope.faults import Fault
from faultscope.llamacpp.process import Worker, WorkerDiedError

if TYPE_CHECKING:
    from faultscope.integrity.defences import Defences


@cache
def _defences(path: str) -> "Defences":
    from faultscope.integrity.defences import Defences

    return Defences(open_model(path))


def _overheads(path: str) -> dict[str, int]:
    return _defences(path).overhead_bytes


def _alarms(path: str, faults: Sequence[Fault]) -> list[dict[str, bool]]:
    return [_defences(path).alarms(fault) for fault in faults]


class _Watch:
    """Scores the defences in a process of its own, while the engine is busy with the same faults."""

    def __init__(self, model: Model) -> None:
        self._path = str(model.paths[0])
        self._thread = ThreadPoolExecutor(1)
        self._worker = Worker()
        self._stopped = False
        self.overheads: Future[dict[str, int]] = self._thread.submit(self._call, _overheads)

    def _call(self, function: Any, *arguments: Any) -> Any:
        try:
            return self._worker.call(function, self._path, *arguments)
        except WorkerDiedError:
            if self._stopped:
                raise
            self._worker.close()
            self._worker = Worker()
            return self._worker.call(function, self._path, *arguments)

    def alarms(self, faults: Sequence[Fault]) -> "Future[list[dict[str, bool]]]":
        return self._thread.submit(self._call, _alarms, faults)

    def abort(self) -> None:
        self._stopped = True
        self._worker.kill()

    def close(self) -> None:
        self.abort()
        self._thread.shutdown()
        self._worker.close()


class Station:
    """Its processes start when first needed. Only `abort` may be called while a task runs."""

    def __init__(self, job: Job, model: Model, env: Mapping[str, str]) -> None:
        self.job, self._model, self._env = job, model, env
        self._running: list[Engine | _Watch] = []
        self._aborted = False

    def _keep(self, started: Engine | _Watch) -> None:
        self._running.append(started)
        if self._aborted:
            raise EngineError("The campaign was stopped.")

    @cached_property
    def _engine(self) -> Engine:
        if self.job.defences:
            # Its process starts while the model loads.
            _ = self._watch
        engine = Engine(self._model, self.job.probe, self.job.settings, env=self._env)
        self._keep(engine)
        return engine

    @cached_property
    def _watch(self) -> _Watch:
        watch = _Watch(self._model)
        self._keep(watch)
        return watch

    @cached_property
    def _kind(self) -> str:
        """Workers of one kind give the same result for every fault."""
        clean = self._engine.baseline
        marks = (clean.logits_sha256, clean.backend, clean.device, clean.cpu_features)
        return f"{clean.backend.lower()}-{hashlib.sha256(repr(marks).encode()).hexdigest()[:8]}"

    @cached_property
    def _clean_continuations(self) -> list[Continuation]:
        asked = self.job.generation
        return self._engine.generate(Fault.of([]), asked.prompts, asked.tokens) if asked else []

    @cached_property
    def _calibration(self) -> Calibration:
        return Calibration(
            kind=self._kind,
            baseline=self._engine.baseline,
            ruinous_control=run_controls(self._engine),
            noise_floor=self._engine.noise_floor(),
            defence_bytes=self._watch.overheads.result() if self.job.defences else {},
            continuations=self._clean_continuations,
        )

    def baseline(self) -> Baseline:
        return self._engine.baseline

    def calibrate(self) -> Calibration:
        return self._calibration

    def design(self, selection: Selection, focused: bool, cheap_head: bool) -> Design:
        """The design with risk bands, which is made here because scoring needs the resident model."""
        from faultscope.risk import score_bits

        groups = select(self._model, selection)
        risk = score_bits(self._engine)
        return draw_up(self._model, groups, risk.probabilities, focused=focused, cheap_head=cheap_head)

    def measure(self, faults: Sequence[Fault], calibrated: bool) -> Batch:
        calibration = self._calibration if calibrated else None
        engine = self._engine
        started = time.perf_counter()
        watching = self._watch.alarms(faults) if self.job.defences else None
        measured = [engine.measure(fault) for fault in faults]
        generated = [
            self._generate(f) if m.status == "ran" else None for f, m in zip(faults, measured, strict=True)
        ]
        alarms = watching.result() if watching else [{} for _ in faults]
        results = list(map(Result, measured, alarms, generated))
        return Batch(self._kind, results, time.perf_counter() - started, calibration)

    def _generate(self, fault: Fault) -> Generated | None:
        asked = self.job.generation
        if asked is None:
            return None
        return compare(self._clean_continuations, self._engine.generate(fault, asked.prompts, asked.tokens))

    def abort(self) -> None:
        self._aborted = True
        for process in self._running:
            process.abort()

    def close(self) -> None:
        for process in self._running:
            process.close()
