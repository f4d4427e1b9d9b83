"""A defence that faultscope doesn't ship, written against its seam alone."""

from dataclasses import dataclass

import numpy as np

from faultscope.engine.defence import Defence


class _AnyChange:
    def __init__(self):
        self.overhead_bytes = {"zeroing": 3}

    def alarms(self, fault):
        return {"zeroing": len(fault) > 0}


@dataclass(frozen=True)
class Zeroing(Defence):
    """It notices any change to the file, and zeroes every product's values that are huge or not finite."""

    name = "zeroing"
    detects = corrects = True

    def guard(self, model):
        return _AnyChange()

    def corrector(self, resident):
        return lambda _, values: np.where(np.abs(values) < 50, values, np.float32(0))
