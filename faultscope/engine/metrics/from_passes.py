"""A metric that is a plain function of the clean and the faulty pass, whether built in or a user's."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from faultscope.base.functions import UserFunction
from faultscope.engine import server
from faultscope.engine.client import Engine
from faultscope.engine.defence import Defence
from faultscope.engine.resident import Resident
from faultscope.engine.types import Measurement, Reading, Readings, Status
from faultscope.faults import Intervention

MAX_READINGS = 1 << 10

_EXPECTED = (
    "A metric returns a number, True or False, or a dict of those by name. The dict may also hold strings, "
    f"lists of strings and None, {MAX_READINGS:,} things in all."
)


@dataclass(frozen=True)
class PassMetric:
    function: UserFunction

    @property
    def name(self) -> str:
        return self.function.name

    def calibrate(self, engine: Engine) -> None:
        return None

    def measure(self, engine: Engine, fault: Intervention, measured: Measurement, clean: None) -> Readings:
        return self.under(None, engine, fault)

    def under(self, defence: Defence | None, engine: Engine, fault: Intervention) -> Readings:
        """Take the readings with a defence's `correct` on in both passes."""

        def died(_status: Status, detail: str) -> Readings:
            # llama.cpp has just run this fault and lived, so the function is to blame.
            raise self.function.failure(f"hung or ended its process: {detail}")

        extra_s = 2 * self.function.timeout_s
        return self.function.sent(
            lambda function: engine.survived(died, _apply, fault, defence, function, extra_s=extra_s)
        )


def _apply(
    resident: Resident, fault: Intervention, defence: Defence | None, function: UserFunction
) -> Readings:
    return function.call(*server.passes(resident, fault, defence), convert=_readings)


def _readings(answer: Any) -> Readings:
    named = answer if isinstance(answer, Mapping) else {"value": answer}
    if answer is None or len(named) > MAX_READINGS or not all(isinstance(name, str) for name in named):
        raise TypeError(_EXPECTED)
    return {str(name): _reading(value) for name, value in named.items()}


def _reading(value: Any) -> Reading:
    if isinstance(value, np.generic | np.ndarray) and not value.shape:
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return [_storable(item) for item in value]
    if isinstance(value, str):
        return _storable(value)
    if value is None or (isinstance(value, int) and abs(value) < 1 << 63):
        return value
    raise TypeError(_EXPECTED)


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
