"""The engine as callers see it: faults go in, measurements come out, and llama.cpp's deaths are values."""

import contextlib
import hashlib
import math
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, Concatenate, Self, TypeVar

import msgspec

from faultscope.base.errors import EngineError, OutputError
from faultscope.base.files import atomic_output, cache_dir
from faultscope.engine import server
from faultscope.engine.controls import FLOOR_METHOD_VERSION, Controls, control_faults, measure_floor
from faultscope.engine.lanes.plan import NoLanesError
from faultscope.engine.lanes.width import MAX_LANES, lane_width
from faultscope.engine.portable import portable_numpy
from faultscope.engine.resident import Resident, tensors_read
from faultscope.engine.runnable import require_runnable, start_timeout_s
from faultscope.engine.types import MAX_TOKENS, Baseline, Continuation, Measurement, NoiseFloor, Probe, Status
from faultscope.faults import AnyFault, Fault
from faultscope.layout.container import Model
from faultscope.llamacpp.process import Worker, WorkerDiedError
from faultscope.llamacpp.runtime import RefusedError
from faultscope.llamacpp.settings import Settings

T = TypeVar("T")

# A trial times out only when it is far slower than the clean start, which loads and decodes more than it.
_MIN_TIMEOUT_S = 30.0
_TIMEOUT_FACTOR = 10.0


class Engine:
    """One model, resident in a worker process, with its clean pass over one probe recorded.

    Use it from one thread at a time; only `abort` may come from another. `env` is added to the worker's
    environment, for example to give it one GPU.
    """

    def __init__(
        self, model: Model, probe: Probe, settings: Settings, *, env: Mapping[str, str] | None = None
    ) -> None:
        require_runnable(model, probe.tokens)
        self.model, self.probe, self.settings = model, probe, settings
        # On a GPU the logits are the same whatever the host, so all that follows from them must be too.
        self._env = {**portable_numpy(), **(env or {})} if settings.gpu_layers else env
        self._worker: Worker | None = None
        self._aborted = False
        self._without_lanes: str | None = None
        """Why the graph can't take lanes, once that is known."""
        started = time.perf_counter()
        self.baseline = self._first_start()
        n_tokens = self.baseline.tokens_scored // probe.windows + 1
        self.probe = msgspec.structs.replace(probe, tokens=n_tokens, allow_short=False)
        self._timeout_s = _MIN_TIMEOUT_S + _TIMEOUT_FACTOR * (time.perf_counter() - started)

    @property
    def pid(self) -> int | None:
        return self._worker.pid if self._worker else None

    def measure(self, fault: AnyFault, *, keep_logits: bool = False) -> Measurement:
        """Run the probe with a fault, which is undone afterwards. Metrics may follow if `keep_logits`."""
        started = time.perf_counter()
        timeout_s = self._timeout_s
        if not isinstance(fault, Fault) and fault.item is not None:
            # An item can be far longer than the probe.
            timeout_s += start_timeout_s(self.model, MAX_TOKENS)
        measured = self._confirmed(
            lambda status, detail: Measurement(status=status, detail=detail),
            timeout_s,
            server.measure,
            fault,
            keep_logits,
        )
        return msgspec.structs.replace(measured, seconds=time.perf_counter() - started)

    def measure_all(self, faults: Sequence[AnyFault]) -> list[Measurement]:
        """Each fault alone: in a lane where the engine has lanes and the fault can take one."""
        in_lanes = self.measure_in_lanes(faults)
        return [measured or self.measure(fault) for fault, measured in zip(faults, in_lanes, strict=True)]

    def measure_in_lanes(self, faults: Sequence[AnyFault]) -> list[Measurement | None]:
        """None for each fault that needs a single trial."""
        if self.baseline.lanes == 1 or not faults:
            return [None] * len(faults)
        started = time.perf_counter()
        in_lanes = self._traced(faults)
        seconds = (time.perf_counter() - started) / max(len(faults) - in_lanes.count(None), 1)
        return [measured and msgspec.structs.replace(measured, seconds=seconds) for measured in in_lanes]

    def _traced(self, faults: Sequence[AnyFault]) -> list[Measurement | None]:
        """A death is traced to its fault by halves. No lane's result depends on the others in its pass."""
        timeout_s = self._timeout_s * math.ceil(len(faults) / self.baseline.lanes)
        if len(faults) == 1:
            return self._confirmed(
                lambda status, detail: [Measurement(status=status, detail=detail)],
                timeout_s,
                server.measure_in_lanes,
                faults,
            )
        worker = self._running()
        try:
            return worker.call(server.measure_in_lanes, faults, timeout_s=timeout_s)
        except WorkerDiedError:
            self.close()
        half = len(faults) // 2
        return self._traced(faults[:half]) + self._traced(faults[half:])

    def generate(
        self, fault: AnyFault, prompts: Sequence[str], n_tokens: int, *, struck: bool = True
    ) -> list[Continuation]:
        """Greedy continuations with a fault. Unless `struck` they are clean, but in the fault's batches."""
        return self._confirmed(
            lambda status, _: [Continuation(status=status)] * len(prompts),
            self._timeout_s * (1 + len(prompts) * (1 + n_tokens / 32)),
            server.generate,
            fault,
            tuple(prompts),
            n_tokens,
            struck,
        )

    def output(self, function: Callable[[AnyFault], T], fault: AnyFault) -> T:
        """The server's `logits` or `losses`. A fault that stops the model leaves none, which is an error."""

        def stopped(_status: Status, detail: str) -> T:
            raise EngineError(f"With this fault the model doesn't run, so it has no output. {detail}")

        try:
            return self._confirmed(stopped, self._timeout_s, function, fault)
        except RefusedError as error:
            return stopped("rejected", str(error))

    def tokens(self) -> list[list[int]]:
        """Each window's."""
        return self._running().call(server.tokens)

    @cached_property
    def tensors_read(self) -> frozenset[str]:
        return self.call(tensors_read)

    @cached_property
    def controls(self) -> Controls:
        """Harmless flips at several depths."""
        return control_faults(self.model, self.tensors_read)

    def noise_floor(self) -> NoiseFloor:
        """Measured with the control flips, once for each model, probe and engine."""
        bits = [fault.bits.tolist() for faults in self.controls.values() for fault in faults]
        # The clean logits stand for all three: they change whenever one of them does.
        key = f"{FLOOR_METHOD_VERSION} {self.baseline.logits_sha256} {bits}"
        path = cache_dir() / "noise-floors" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
        with contextlib.suppress(OSError, msgspec.DecodeError):
            return msgspec.json.decode(path.read_bytes(), type=NoiseFloor)
        floor = measure_floor(self.controls, self.measure_all, self.baseline)
        with contextlib.suppress(OutputError), atomic_output(path, force=True) as draft:
            draft.write_bytes(msgspec.json.encode(floor))
        return floor

    def call(self, function: Callable[Concatenate[Resident, ...], T], *arguments: Any) -> T:
        """Run a module-level function in the worker, on the clean resident model."""
        result: T = self._running().call(server.with_resident, function, *arguments)
        return result

    def survived(
        self,
        loud: Callable[[Status, str], T],
        function: Callable[Concatenate[Resident, ...], T],
        *arguments: Any,
        extra_s: float = 0.0,
    ) -> T:
        """Like `call`, but a crash or a hang that repeats gives what `loud` makes of it."""
        serve: Callable[..., T] = server.with_resident
        return self._confirmed(loud, self._timeout_s + extra_s, serve, function, *arguments)

    def _confirmed(
        self, loud: Callable[[Status, str], T], timeout_s: float, function: Callable[..., T], *arguments: Any
    ) -> T:
        """A death counts against the fault only if it repeats on a fresh worker."""
        for _ in range(2):
            worker = self._running()
            try:
                return worker.call(function, *arguments, timeout_s=timeout_s)
            except WorkerDiedError as error:
                death = error
                self.close()
        self._stop_if_aborted()
        return loud("timeout" if death.timed_out else "crashed", str(death))

    def _running(self) -> Worker:
        if self._worker and not self._worker.alive:
            self.close()
        if self._worker is None and self._start().logits_sha256 != self.baseline.logits_sha256:
            self.close()
            raise EngineError(f"{self.model.name} gives other logits after a restart. Did the file change?")
        assert self._worker is not None
        return self._worker

    def _first_start(self) -> Baseline:
        """Only now may lanes be given up. Later, that would change what the trials mean."""
        try:
            return self._start()
        except NoLanesError as error:
            self._without_lanes = str(error)
            return self._start()

    def _start(self, attempts: int = 2) -> Baseline:
        self._stop_if_aborted()
        self._worker = Worker(env=self._env)
        timeout_s = start_timeout_s(self.model, self.probe.tokens * self.probe.windows)
        try:
            single = self._worker.call(
                server.start, self.model, self.probe, self.settings, timeout_s=timeout_s
            )
            return self._with_lanes(self._worker, single, timeout_s, last_attempt=attempts == 1)
        except BaseException as error:
            self.close()
            if attempts > 1 and isinstance(error, WorkerDiedError) and not error.timed_out:
                return self._start(attempts - 1)
            if isinstance(error, EngineError) and not isinstance(error, NoLanesError):
                raise EngineError(f"{self.model.name} can't be run: {error}") from None
            raise

    def _with_lanes(
        self, worker: Worker, single: Baseline, timeout_s: float, *, last_attempt: bool
    ) -> Baseline:
        width = lane_width(self.model, single.tokens_scored // self.probe.windows + 1, self.settings)
        if width == 1:
            return single
        if self._without_lanes:
            note = f"{self._without_lanes} Its trials run one at a time."
            return msgspec.structs.replace(single, notes=[*single.notes, note])
        try:
            return worker.call(server.start_lanes, single, width, timeout_s=timeout_s * min(width, MAX_LANES))
        except WorkerDiedError as error:
            if last_attempt and not error.timed_out:
                raise NoLanesError.since(f"with them {error}") from None
            raise

    def _stop_if_aborted(self) -> None:
        if self._aborted:
            raise EngineError("The engine was stopped.")

    def abort(self) -> None:
        """Make the call in progress, and every later one, raise EngineError."""
        self._aborted = True
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        if worker := self._worker:
            self._worker = None
            worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
