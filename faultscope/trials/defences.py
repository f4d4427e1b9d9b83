"""Users' defences, and the process beside the engine's in which defences see the bits that were struck."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from faultscope.base.errors import InputError
from faultscope.base.functions import UserFunction, name_of
from faultscope.engine.defence import HOOKS, Alarms, Defence
from faultscope.faults import Fault, Intervention
from faultscope.faults.rows import ValueRow
from faultscope.faults.running import CombinedFault, TimedFault, Upset
from faultscope.layout.container import Model
from faultscope.layout.model_file import ModelFile, with_fault
from faultscope.trials.process import SideProcess, opened_once
from faultscope.trials.striking import fault_from

if TYPE_CHECKING:
    from faultscope.integrity.defences import Defences

DefenceLike = Defence | Callable[[ModelFile, ModelFile, NDArray[np.int64]], Any]
"""A function stands for a defence that has only an `alarm`."""

Rows = Mapping[Upset, ValueRow]


@dataclass(frozen=True)
class FileChecks(Defence):
    """llama.cpp's `--check-tensors`, a stored maximum exponent, `check` and the seal, which share work."""

    name = "built-in"


@dataclass(frozen=True)
class UserDefence(Defence):
    """A user's defence, packed for other processes."""

    given_name: str
    hooks: tuple[tuple[str, UserFunction], ...] = field(repr=False)
    overhead_bytes: int = 0
    overhead_share: float = 0.0

    @property
    def name(self) -> str:
        return self.given_name

    def defines(self, hook: str) -> bool:
        return hook in dict(self.hooks)

    def alarm(self, clean: ModelFile, faulty: ModelFile, bits: NDArray[np.int64]) -> bool:
        return dict(self.hooks)["alarm"].call(clean, faulty, bits, convert=_verdict)

    def mend(self, clean: ModelFile, faulty: ModelFile, bits: NDArray[np.int64]) -> ArrayLike:
        convert = partial(fault_from, "`mend`", 8 * clean.n_bytes)
        return dict(self.hooks)["mend"].call(clean, faulty, bits, convert=convert).bits

    def correct(
        self, tensor: str, values: NDArray[np.float32], low: float, high: float
    ) -> NDArray[np.float32] | None:
        return dict(self.hooks)["correct"].call(tensor, values, low, high, convert=partial(_like, values))


def _verdict(answer: object) -> bool:
    if not isinstance(answer, bool | np.bool_):
        raise TypeError("A defence returns True for an alarm, and otherwise False.")
    return bool(answer)


def _like(values: NDArray[np.float32], answer: object) -> NDArray[np.float32] | None:
    if answer is None:
        return None
    if not isinstance(answer, np.ndarray) or answer.shape != values.shape or answer.dtype.kind not in "fiu":
        raise TypeError(f"`correct` returns None, or numbers in an array of shape {values.shape}.")
    with np.errstate(over="ignore"):
        return np.ascontiguousarray(answer, np.float32)


def hooks_of(given: DefenceLike) -> dict[str, Callable[..., Any]]:
    if isinstance(given, type) and issubclass(given, Defence):
        raise InputError(f"The defence {given.__name__} is a class. Pass {given.__name__}() instead.")
    if not isinstance(given, Defence):
        return {"alarm": given}
    hooks = {hook: getattr(given, hook) for hook in HOOKS if given.defines(hook)}
    if not hooks:
        raise InputError(f"The defence {given.name} does nothing. Define one of {', '.join(HOOKS)}.")
    return hooks


def own_defences(given: Sequence[DefenceLike], timeout_s: float) -> list[Defence]:
    """Pack a user's defences. A function gives its cost by the same attributes as a `Defence`."""
    defences: list[Defence] = []
    for each in given:
        hooks = hooks_of(each).items()
        name = str(each.name) if isinstance(each, Defence) else name_of(each)
        n_bytes, share = getattr(each, "overhead_bytes", 0), getattr(each, "overhead_share", 0)
        if not isinstance(n_bytes, int | np.integer) or n_bytes < 0:
            raise InputError(f"The overhead_bytes of the defence {name} is {n_bytes!r}, not a count.")
        if not isinstance(share, int | float) or not 0 <= share < math.inf:
            raise InputError(f"The overhead_share of the defence {name} is {share!r}, not a number from 0.")
        packed = tuple((hook, UserFunction.of("defence", run, timeout_s, name=name)) for hook, run in hooks)
        defences.append(UserDefence(name, packed, int(n_bytes), float(share)))
    return defences


class Response(NamedTuple):
    """What the defences make of one fault."""

    alarms: Alarms
    left: dict[str, Intervention]
    """For each defence that changed its bits, the fault that remains."""


def sees_bits(defence: Defence) -> bool:
    return defence.defines("alarm") or defence.defines("mend")


class DefenceWatch:
    """Runs the defences' `alarm` and `mend` in the background, in a process of their own.

    The built-in checks keep nothing from one fault to the next, so they are dealt among `n_processes`.
    """

    def __init__(self, model: Model, defences: Sequence[Defence], n_processes: int = 1) -> None:
        self._defences = defences
        self._processes = [SideProcess(model) for _ in range(n_processes if FileChecks() in defences else 1)]
        self._thread, self._dealer = ThreadPoolExecutor(1), ThreadPoolExecutor(n_processes)
        self.overhead_bytes: Future[dict[str, int]] = self._thread.submit(self._costs)
        """Of each alarm."""

    def _costs(self) -> dict[str, int]:
        costs: dict[str, int] = {}
        for defence in self._defences:
            asked = [
                self._dealer.submit(process.run, _overhead_bytes, defence, blaming=None)
                for process in self._processes_of(defence)
            ]
            own, *_ = (each.result() for each in asked)
            if twice := own.keys() & costs.keys():
                raise InputError(f"Two defences are named {min(twice)}. Give the function another name.")
            costs |= own
        return costs

    def _processes_of(self, defence: Defence) -> list[SideProcess]:
        return self._processes if isinstance(defence, FileChecks) else self._processes[:1]

    def verdicts(self, faults: Sequence[Intervention], rows: Rows) -> Future[list[Response]]:
        """Start on some faults. `rows` has what each upset in an activation or the cache strikes."""
        return self._thread.submit(self._verdicts, faults, rows)

    def _verdicts(self, faults: Sequence[Intervention], rows: Rows) -> list[Response]:
        self.overhead_bytes.result()
        verdicts = [Response({}, {}) for _ in faults]
        for defence in self._defences:
            blamed = defence.hooks[0][1] if isinstance(defence, UserDefence) else None
            processes = self._processes_of(defence)[: len(faults)]
            hands = [slice(first, None, len(processes)) for first in range(len(processes))]
            asked = [
                self._dealer.submit(process.run, _verdicts, defence, faults[hand], rows, blaming=blamed)
                for process, hand in zip(processes, hands, strict=True)
            ]
            for hand, found in zip(hands, asked, strict=True):
                for known, new in zip(verdicts[hand], found.result(), strict=True):
                    known.alarms.update(new.alarms)
                    known.left.update(new.left)
        return verdicts

    def abort(self) -> None:
        for process in self._processes:
            process.abort()

    def close(self) -> None:
        self.abort()
        self._thread.shutdown()
        self._dealer.shutdown()
        for process in self._processes:
            process.close()


@cache
def _file_checks(model: Model) -> "Defences":
    from faultscope.integrity.defences import Defences

    return Defences(model)


def _overhead_bytes(model: Model, defence: Defence) -> dict[str, int]:
    if isinstance(defence, FileChecks):
        return _file_checks(model).overhead_bytes
    return {defence.name: defence.bytes_for(model.n_bytes)} if defence.defines("alarm") else {}


def _verdicts(model: Model, defence: Defence, faults: Sequence[Intervention], rows: Rows) -> list[Response]:
    if isinstance(defence, FileChecks):
        checks = _file_checks(model)
        return [Response({} if fault.upsets else checks.alarms(fault.in_file), {}) for fault in faults]
    return [_verdict_on(model, defence, fault, rows) for fault in faults]


def _verdict_on(model: Model, defence: Defence, fault: Intervention, rows: Rows) -> Response:
    alarms: list[bool] = []
    changes: list[bool] = []

    def left_of(memory: Model, flips: Fault) -> tuple[int, ...]:
        clean = opened_once(model) if memory is model else ModelFile(memory)
        faulty, bits = ModelFile(with_fault(memory, flips)), flips.bits
        if defence.defines("alarm"):
            alarms.append(defence.alarm(clean, faulty, bits.copy()))
        left = Fault.of(defence.mend(clean, faulty, bits.copy())).bits if defence.defines("mend") else bits
        changes.append(not np.array_equal(left, bits))
        return tuple(left.tolist())

    def mended(upset: Upset) -> Upset:
        if isinstance(upset, TimedFault):
            return msgspec.structs.replace(upset, bits=left_of(model, Fault.of(upset.bits)))
        # An answer can end before its fault strikes.
        if (row := rows.get(upset)) is None:
            return upset
        return msgspec.structs.replace(upset, flips=left_of(row.as_model(), row.flips_of(upset)))

    upsets = tuple(map(mended, fault.upsets))
    left: Intervention
    if upsets:
        left = CombinedFault(upsets) if len(upsets) > 1 else upsets[0]
    else:
        left = Fault.of(left_of(model, fault.in_file))
    return Response(
        {defence.name: any(alarms)} if defence.defines("alarm") else {},
        {defence.name: left} if any(changes) else {},
    )
