"""The engine as callers see it: faults go in, measurements come out, and llama.cpp's deaths are values."""

import contextlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Concatenate, TypeVar

import msgspec

from faultscope.base.errors import EngineError, option
from faultscope.base.progress import waiting
from faultscope.engine import server
from faultscope.engine.controls import Controls, FloorGauge, control_faults
from faultscope.engine.defence import Defence
from faultscope.engine.lanes.plan import NoLanesError
from faultscope.engine.lanes.width import MAX_LANES, lane_width
from faultscope.engine.memory import can_share, require_memory
from faultscope.engine.methods.early_drift import drift_past
from faultscope.engine.portable import portable_numpy
from faultscope.engine.resident import Resident
from faultscope.engine.runnable import expected_start_s, require_runnable, start_timeout_s
from faultscope.engine.types import (
    COLLAPSE_RATIO,
    MAX_TOKENS,
    Baseline,
    Continuation,
    Measurement,
    NoiseFloor,
    Outcome,
    Probe,
    Sharing,
    Status,
    judge,
)
from faultscope.faults import Fault, Intervention
from faultscope.faults.rows import ValueRow
from faultscope.faults.running import Upset
from faultscope.layout.container import Model
from faultscope.llamacpp.hosted import Hosted
from faultscope.llamacpp.process import WorkerDiedError
from faultscope.llamacpp.runtime import RefusedError
from faultscope.llamacpp.settings import Settings

T = TypeVar("T")

# A trial times out only when it is far slower than the clean start, which loads and decodes more than it.
_MIN_TIMEOUT_S = 30.0
_TIMEOUT_FACTOR = 10.0
# A worker's first fault outside the weights also writes a scratch copy, and others may be writing theirs.
_SLOWEST_COPY_BYTES_PER_S = 20e6


class Engine(Hosted[Resident]):
    """One model, resident in a worker process, with its clean pass over one probe recorded.

    `call` runs a function on the clean resident model. `env` can give the worker one GPU, for example.
    With `few_faults`, replay is proved only once that repays its pass. The measurements are the same.
    `before_loading` gets the engine in time for another thread to `abort` its first load.
    """

    def __init__(
        self,
        model: Model,
        probe: Probe,
        settings: Settings,
        *,
        env: Mapping[str, str] | None = None,
        few_faults: bool = False,
        sharing: Sharing | None = None,
        before_loading: Callable[["Engine"], None] | None = None,
    ) -> None:
        require_runnable(model, probe.tokens)
        if sharing is None:
            require_memory(model, probe, settings)
        self.model, self.probe, self.settings = model, probe, settings
        # On a GPU the logits are the same whatever the host, so all that follows from them must be too.
        if settings.gpu_layers:
            env = {**portable_numpy(), **(env or {})}
        self._load_timeout_s = start_timeout_s(model, probe.tokens * probe.windows)
        # Lanes and a GPU's scorer are built on replay, and they round in their own way.
        self._few_faults = few_faults = few_faults and not settings.gpu_layers and settings.lanes in (1, None)
        super().__init__(
            Resident,
            model,
            probe,
            settings,
            few_faults,
            sharing if can_share(settings) else None,
            env=env,
            start_timeout_s=self._load_timeout_s,
        )
        self._without_lanes: str | None = None
        """Why the graph can't take lanes, once that is known."""
        if before_loading:
            before_loading(self)
        started = time.perf_counter()
        with waiting("loading", expected_start_s(model, probe, settings, n_passes=1 if few_faults else 2)):
            self.baseline = self._first_start()
        n_tokens = self.baseline.tokens_scored // probe.windows + 1
        self.probe = msgspec.structs.replace(probe, tokens=n_tokens, allow_short=False)
        self.start_s = time.perf_counter() - started
        copy_s = model.n_bytes / _SLOWEST_COPY_BYTES_PER_S
        self._timeout_s = _MIN_TIMEOUT_S + _TIMEOUT_FACTOR * self.start_s + copy_s

    def proved_baseline(self) -> Baseline:
        """The baseline once it is known whether replay works, which with `few_faults` may take a pass."""
        return self.call(server.proved_baseline) if self._few_faults else self.baseline

    def measure(
        self, fault: Intervention, *, defence: Defence | None = None, keep_logits: bool = False
    ) -> Measurement:
        """Run the probe with a fault, which is undone afterwards. Metrics may follow if `keep_logits`."""
        started = time.perf_counter()
        # An item can be far longer than the probe, and after a restart a defence is set up anew.
        extra_s = start_timeout_s(self.model, MAX_TOKENS) if defence or fault.item is not None else 0.0
        measured = self.survived(_stopped, server.measure, fault, defence, keep_logits, extra_s=extra_s)
        return msgspec.structs.replace(measured, seconds=time.perf_counter() - started)

    def drift_past(self, fault: Fault, enough_kl: float) -> float | None:
        """A lower bound on a fault's drift, as soon as that is so high. None if the tokens don't show it."""
        with contextlib.suppress(WorkerDiedError):
            return self.call(drift_past, fault, enough_kl, timeout_s=self._timeout_s)
        return None

    def measure_all(self, faults: Sequence[Intervention]) -> list[Measurement]:
        """Each fault alone: in a lane where the engine has lanes and the fault can take one."""
        in_lanes = self.measure_in_lanes(faults)
        return [measured or self.measure(fault) for fault, measured in zip(faults, in_lanes, strict=True)]

    def measure_in_lanes(self, faults: Sequence[Intervention]) -> list[Measurement | None]:
        """Measure the faults that can take a lane. Each that needs a single trial gives None."""
        if self.baseline.lanes == 1 or not faults:
            return [None] * len(faults)
        started = time.perf_counter()
        in_lanes = self._traced(faults)
        seconds = (time.perf_counter() - started) / max(len(faults) - in_lanes.count(None), 1)
        return [measured and msgspec.structs.replace(measured, seconds=seconds) for measured in in_lanes]

    def _traced(self, faults: Sequence[Intervention]) -> list[Measurement | None]:
        """Measure in lanes, and trace a death to its fault by halves. No lane depends on the others."""
        width = self.baseline.lanes
        if len(faults) == 1:
            return self.survived(lambda *death: [_stopped(*death)], server.measure_in_lanes, width, faults)
        with contextlib.suppress(WorkerDiedError):
            timeout_s = self._timeout_s * math.ceil(len(faults) / width)
            return self.call(server.measure_in_lanes, width, faults, timeout_s=timeout_s)
        half = len(faults) // 2
        return self._traced(faults[:half]) + self._traced(faults[half:])

    def rows_met(self, faults: Sequence[Intervention]) -> dict[Upset, ValueRow]:
        """The clean values that each upset in an activation or the cache would strike."""
        running = [fault for fault in faults if fault.upsets]
        if not running:
            return {}
        timeout_s = len(running) * (self._timeout_s + start_timeout_s(self.model, MAX_TOKENS))
        return self.call_twice(server.rows_met, self.baseline.lanes, running, timeout_s=timeout_s)

    def generate(
        self, fault: Intervention, prompts: Sequence[str], n_tokens: int, *, struck: bool = True
    ) -> list[Continuation]:
        """Greedy continuations with a fault. Unless `struck` they are clean, but in the fault's batches."""
        return self.survived(
            lambda status, _: [Continuation(status=status)] * len(prompts),
            server.generate,
            fault,
            tuple(prompts),
            n_tokens,
            struck,
            extra_s=self._timeout_s * len(prompts) * (1 + n_tokens / 32),
        )

    def output(self, function: Callable[[Resident, Intervention], T], fault: Intervention) -> T:
        """The server's `logits` or `losses`. A fault that stops the model leaves none, which is an error."""

        def stopped(_status: Status, detail: str) -> T:
            raise EngineError(f"With this fault the model doesn't run, so it has no output. {detail}")

        try:
            return self.survived(stopped, function, fault)
        except RefusedError as error:
            return stopped("rejected", str(error))

    def tokens(self) -> list[list[int]]:
        """Each window's tokens."""
        return self.call(Resident.tokens)

    @cached_property
    def tensors_read(self) -> frozenset[str]:
        return self.call(Resident.tensors_read)

    @cached_property
    def controls(self) -> Controls:
        """Harmless flips at several depths."""
        return control_faults(self.model, self.tensors_read)

    @cached_property
    def _gauge(self) -> FloorGauge:
        return FloorGauge(self.controls, self.measure_all, self.baseline)

    def noise_floor(self) -> NoiseFloor:
        """Measure how far harmless flips move the output, once for each model, probe and engine."""
        return self._gauge.whole()

    def floor_for(self, measured: Measurement, collapse_ratio: float = COLLAPSE_RATIO) -> NoiseFloor | None:
        """Measure as much of the noise floor as a trial's outcome depends on, which is often none."""
        outcome = judge(measured, clean_nll=self.baseline.nll, floor_kl=0, collapse_ratio=collapse_ratio)
        if outcome is not Outcome.DEGRADED or measured.retokenized:
            return None
        return self._gauge.deciding(measured)

    def survived(
        self,
        loud: Callable[[Status, str], T],
        function: Callable[Concatenate[Resident, ...], T],
        *arguments: Any,
        extra_s: float = 0.0,
    ) -> T:
        """Like `call`, but a crash or a hang that repeats gives what `loud` makes of it."""
        try:
            return self.call_twice(function, *arguments, timeout_s=self._timeout_s + extra_s)
        except WorkerDiedError as death:
            if death.killed:
                self._require_room_to_reload()
            return loud("timeout" if death.timed_out else "crashed", str(death))

    def _require_room_to_reload(self) -> None:
        """Raise unless a clean copy has room. Only then is a kill for lack of memory a fault's doing."""
        try:
            self.call(server.prove_reloading, timeout_s=self._load_timeout_s)
        except WorkerDiedError as death:
            raise EngineError(
                f"Even a clean copy can't be loaded beside the resident model: {death}. Close other "
                f"programs, use fewer workers, or keep to the weights with {option('tensor')} '*'."
            ) from None

    def _require_worker(self) -> None:
        """Start again if the worker is gone, even unnoticed, and prove that it computes what it did."""
        self._stop_if_aborted()
        if self._worker and self._worker.alive:
            return
        if self._start().logits_sha256 != self.baseline.logits_sha256:
            self.close()
            raise EngineError(f"{self.model.name} gives other logits after a restart. Did the file change?")

    def _first_start(self) -> Baseline:
        """Start, without lanes if need be. Giving them up later would change what the trials mean."""
        try:
            return self._start()
        except NoLanesError as error:
            self._without_lanes = str(error)
            return self._start()

    def _start(self, attempts: int = 2) -> Baseline:
        try:
            self.start()
            single = self._send(Resident.baseline, timeout_s=self._load_timeout_s)
            return self._with_lanes(single, last_attempt=attempts == 1)
        except BaseException as error:
            self.close()
            if attempts > 1 and isinstance(error, WorkerDiedError) and not error.timed_out:
                return self._start(attempts - 1)
            if isinstance(error, EngineError) and not isinstance(error, NoLanesError):
                raise EngineError(f"{self.model.name} can't be run: {error}") from None
            raise

    def _with_lanes(self, single: Baseline, *, last_attempt: bool) -> Baseline:
        width = lane_width(self.model, single.tokens_scored // self.probe.windows + 1, self.settings)
        if width == 1:
            return single
        if self._without_lanes:
            note = f"{self._without_lanes} Its trials run one at a time."
            return msgspec.structs.replace(single, notes=[*single.notes, note])
        try:
            timeout_s = self._load_timeout_s * min(width, MAX_LANES)
            return self._send(server.start_lanes, single, width, timeout_s=timeout_s)
        except WorkerDiedError as error:
            if last_attempt and not error.timed_out:
                raise NoLanesError.since(f"with them {error}") from None
            raise


def _stopped(status: Status, detail: str) -> Measurement:
    return Measurement(status=status, detail=detail)
