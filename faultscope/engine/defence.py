"""The defence seam: something that is set against faults, to raise an alarm or to correct them."""

import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from faultscope.layout.model_file import ModelFile

HOOKS = ("alarm", "mend", "correct")

Alarms = dict[str, bool]


class Defence:
    """Something that is set against faults. A subclass defines `alarm`, `mend` or `correct`, or several.

    One with an `alarm` is scored by the failures that it catches. One that mends or corrects is scored by the
    failures that remain when each fault is run again under it, and by its cost.

    `clean` and `faulty` are the memory that was struck: the file, or one token's activations or cached
    values as a file of one tensor. `bits` are the addresses in which they differ, ascending.
    """

    overhead_bytes: int = 0
    """The memory that it needs, whatever it protects."""
    overhead_share: float = 0.0
    """The bytes that it adds to each byte that it protects."""

    @cached_property
    def name(self) -> str:
        """What results call it: by default its class's name."""
        return type(self).__name__

    def alarm(self, clean: ModelFile, faulty: ModelFile, bits: NDArray[np.int64]) -> bool:
        """Say whether it notices a fault."""
        return False

    def mend(self, clean: ModelFile, faulty: ModelFile, bits: NDArray[np.int64]) -> ArrayLike:
        """Repair the stored bits before the model reads them. Return the addresses that are then wrong."""
        return bits

    def correct(
        self, tensor: str, values: NDArray[np.float32], low: float, high: float
    ) -> NDArray[np.float32] | None:
        """Return better values for the product that reads `tensor`, or None to leave them.

        `values` is flat. `low` and `high` are the extremes that it reaches on a clean text, not the probe.
        """
        return None

    def defines(self, hook: str) -> bool:
        return getattr(type(self), hook) is not getattr(Defence, hook)

    @property
    def corrects(self) -> bool:
        """Whether faults are run again under it."""
        return self.defines("mend") or self.defines("correct")

    def bytes_for(self, n_protected_bytes: int) -> int:
        return self.overhead_bytes + math.ceil(self.overhead_share * n_protected_bytes)

    @property
    def parameters(self) -> dict[str, Any]:
        """What is stored with its cost."""
        return {}
