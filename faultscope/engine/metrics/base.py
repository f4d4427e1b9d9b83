"""The metric seam: what a trial records besides the scores that it is judged by."""

from typing import Any, Protocol

from faultscope.engine.client import Engine
from faultscope.engine.types import Measurement, Readings
from faultscope.faults import Intervention


class Metric(Protocol):
    """Something more that each trial records.

    Its readings are stored under its name. Reports give each event a rate, and each number a mean.
    """

    @property
    def name(self) -> str: ...

    def calibrate(self, engine: Engine) -> Any:
        """Measure the clean model, once for each worker. The answer is stored as JSON."""

    def measure(self, engine: Engine, fault: Intervention, measured: Measurement, clean: Any) -> Readings:
        """Take the readings of a fault with which the model ran. `clean` is what `calibrate` returned."""
