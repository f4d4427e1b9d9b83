"""Defences that raise alarms, and the process beside the engine's in which they see the same faults."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import InputError
from faultscope.base.functions import UserFunction
from faultscope.engine.defence import Alarms, Defence, Guard
from faultscope.faults import Fault
from faultscope.layout.container import Model
from faultscope.layout.model_file import ModelFile, with_fault
from faultscope.trials.process import SideProcess

DefenceFunction = Callable[[ModelFile, ModelFile, NDArray[np.int64]], Any]


@dataclass(frozen=True)
class BuiltInDefences(Defence):
    """llama.cpp's `--check-tensors`, a stored maximum exponent, `check` and the seal."""

    detects = True

    @property
    def name(self) -> str:
        return "built-in"

    def guard(self, model: Model) -> Guard:
        from faultscope.integrity.defences import Defences

        return Defences(model)


@dataclass(frozen=True)
class UserDefence(Defence):
    function: UserFunction
    overhead_bytes: int

    detects = True

    @property
    def name(self) -> str:
        return self.function.name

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
    """The defences that were asked for. A function's `overhead_bytes` attribute, if any, is its cost."""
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
            own = self._process.run(_overhead_bytes, defence, blaming=_function_of(defence))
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
            found = self._process.run(_alarms, defence, faults, blaming=_function_of(defence))
            verdicts = [known | new for known, new in zip(verdicts, found, strict=True)]
        return verdicts

    def abort(self) -> None:
        self._process.abort()

    def close(self) -> None:
        self.abort()
        self._thread.shutdown()
        self._process.close()


def _function_of(defence: Defence) -> UserFunction | None:
    return defence.function if isinstance(defence, UserDefence) else None


@cache
def _guard(model: Model, defence: Defence) -> Guard:
    return defence.guard(model)


def _overhead_bytes(model: Model, defence: Defence) -> dict[str, int]:
    return _guard(model, defence).overhead_bytes


def _alarms(model: Model, defence: Defence, faults: Sequence[Fault]) -> list[Alarms]:
    return [_guard(model, defence).alarms(fault) for fault in faults]
