"""The defence seam: a verdict on a fault, and a cost. Defences run beside the engine, on the same faults."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import InputError
from faultscope.base.functions import UserFunction
from faultscope.faults import Fault
from faultscope.layout.container import Model
from faultscope.layout.model_file import ModelFile, with_fault
from faultscope.trials.process import SideProcess

DefenceFunction = Callable[[ModelFile, ModelFile, NDArray[np.int64]], Any]
Alarms = dict[str, bool]


class Guard(Protocol):
    """One or more named defences, set up on a clean model. Several share a guard when they share work."""

    overhead_bytes: dict[str, int]

    def alarms(self, fault: Fault) -> Alarms: ...


class Defence(Protocol):
    """It is sent to the process that runs it, so it holds nothing of a model."""

    @property
    def function(self) -> UserFunction | None:
        """The user's function that it runs, if any."""

    def guard(self, model: Model) -> Guard: ...


@dataclass(frozen=True)
class BuiltInDefences:
    """llama.cpp's `--check-tensors`, a stored maximum exponent, `check` and the seal."""

    function: None = None

    def guard(self, model: Model) -> Guard:
        from faultscope.integrity.defences import Defences

        return Defences(model)


@dataclass(frozen=True)
class UserDefence:
    function: UserFunction
    overhead_bytes: int

    def guard(self, model: Model) -> Guard:
        return _UserGuard(self, model)


class _UserGuard:
    def __init__(self, defence: UserDefence, model: Model) -> None:
        self._function, self._model, self._clean = defence.function, model, ModelFile(model)
        self.overhead_bytes = {defence.function.name: defence.overhead_bytes}

    def alarms(self, fault: Fault) -> Alarms:
        faulty = ModelFile(with_fault(self._model, fault))
        return {self._function.name: self._function.call(self._clean, faulty, fault.bits, convert=_verdict)}


def _verdict(answer: object) -> bool:
    if not isinstance(answer, bool | np.bool_):
        raise TypeError("A defence returns True for an alarm, and otherwise False.")
    return bool(answer)


def defences_of(built_in: bool, functions: Sequence[DefenceFunction], timeout_s: float) -> list[Defence]:
    """A function's `overhead_bytes` attribute, if it has one, is its cost."""
    defences: list[Defence] = [BuiltInDefences()] if built_in else []
    for function in functions:
        packed, cost = UserFunction.of("defence", function, timeout_s), getattr(function, "overhead_bytes", 0)
        if not isinstance(cost, int | np.integer) or cost < 0:
            raise InputError(f"The overhead_bytes of the defence {packed.name} is {cost!r}, not a count.")
        defences.append(UserDefence(packed, int(cost)))
    return defences


class DefenceWatch:
    """Runs defences in a process of its own, in the background."""

    def __init__(self, model: Model, defences: Sequence[Defence]) -> None:
        self._defences = defences
        self._process = SideProcess(model)
        self._thread = ThreadPoolExecutor(1)
        self.overhead_bytes: Future[dict[str, int]] = self._thread.submit(self._costs)

    def _costs(self) -> dict[str, int]:
        costs: dict[str, int] = {}
        for defence in self._defences:
            own = self._process.call(_overhead_bytes, defence, runs=defence.function)
            if twice := own.keys() & costs.keys():
                raise InputError(f"Two defences are named {min(twice)}. Give the function another name.")
            costs |= own
        return costs

    def alarms(self, faults: Sequence[Fault]) -> Future[list[Alarms]]:
        return self._thread.submit(self._alarms, faults)

    def _alarms(self, faults: Sequence[Fault]) -> list[Alarms]:
        self.overhead_bytes.result()
        verdicts: list[Alarms] = [{} for _ in faults]
        for defence in self._defences:
            found = self._process.call(_alarms, defence, faults, runs=defence.function)
            verdicts = [known | new for known, new in zip(verdicts, found, strict=True)]
        return verdicts

    def abort(self) -> None:
        self._process.abort()

    def close(self) -> None:
        self.abort()
        self._thread.shutdown()
        self._process.close()


_guards: dict[Defence, Guard] = {}


def _guard(model: Model, defence: Defence) -> Guard:
    if defence not in _guards:
        _guards[defence] = defence.guard(model)
    return _guards[defence]


def _overhead_bytes(model: Model, defence: Defence) -> dict[str, int]:
    return _guard(model, defence).overhead_bytes


def _alarms(model: Model, defence: Defence, faults: Sequence[Fault]) -> list[Alarms]:
    return [_guard(model, defence).alarms(fault) for fault in faults]
