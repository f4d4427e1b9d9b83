"""The metric seam: what a trial records besides the scores that it is judged by."""

from typing import Any, ClassVar, Protocol, TypeVar

from faultscope.base.arrays import Flags, Floats
from faultscope.engine.client import Engine
from faultscope.engine.types import Measurement, Readings
from faultscope.faults import Intervention
from faultscope.stats.interval import Rate

T = TypeVar("T")

Column = str | Flags | Floats
"""An event or a value of a campaign's trials: its name, or an item for each trial."""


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


class MeasuredFaults(Protocol):
    """Some of a campaign's faults, as a summary sees them. `FaultSet` describes each method."""

    @property
    def has_one_rate(self) -> bool: ...

    @property
    def collapse_ratio(self) -> float: ...

    def column(self, name: Column) -> Flags | Floats: ...

    def reading(self, metric: str, name: str) -> Floats: ...

    def clean(self, metric: str, shape: type[T]) -> T | None: ...

    def rate(self, event: Column, among: Column | None = None) -> Rate: ...

    def histogram(self, bins: Floats, among: Column | None = None) -> dict[int, float]: ...


class SummarizingMetric(Metric, Protocol):
    """A metric that has more to say in a campaign's report than the rates and means of its readings."""

    field: ClassVar[str]
    """The field of the report that holds its summary."""

    def summarize(self, faults: MeasuredFaults) -> Any: ...
