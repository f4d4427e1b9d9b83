"""The defence seam: something that is set against faults, to raise an alarm or to correct them."""

from collections.abc import Callable
from typing import ClassVar, Protocol

import numpy as np
from numpy.typing import NDArray

from faultscope.engine.resident import Resident
from faultscope.faults import Fault
from faultscope.layout.container import Model

Alarms = dict[str, bool]
Corrector = Callable[[str, NDArray[np.float32]], NDArray[np.float32] | None]
"""From the name of a product's weight and the product's values to better values, or None to leave them."""


class Guard(Protocol):
    """One or more named alarms, set up on a clean model. Several share a guard when they share work."""

    overhead_bytes: dict[str, int]

    def alarms(self, fault: Fault) -> Alarms: ...


class Defence:
    """Something that is set against faults.

    A subclass is a frozen dataclass, which is sent to workers and so holds nothing of a model.

    One that `detects` gives a `guard`, and is scored by its alarms. One that `corrects` gives a `corrector`,
    and is scored by running each fault again under it. It may do both.
    """

    detects: ClassVar[bool] = False
    corrects: ClassVar[bool] = False

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def parameters(self) -> dict[str, float]:
        """What is stored with its cost."""
        return {}

    def guard(self, model: Model) -> Guard:
        """Set up its alarms on the clean model, once, in a process beside the engine's."""
        raise NotImplementedError

    def corrector(self, resident: Resident) -> Corrector:
        """Set up its correction on the clean model, once in each of the engine's workers."""
        raise NotImplementedError
