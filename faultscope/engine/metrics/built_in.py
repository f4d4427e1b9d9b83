"""The metrics that can be asked for by name, and how a list of names and functions becomes metrics."""

import pkgutil
from collections.abc import Callable, Iterable
from typing import Any

from faultscope.base.errors import InputError
from faultscope.base.functions import UserFunction
from faultscope.engine.metrics.base import Metric
from faultscope.engine.metrics.from_passes import PassMetric
from faultscope.engine.passes import Pass

MetricFunction = Callable[[Pass, Pass], Any]

# Each is the function of that name, in the module of that name beside this one.
BUILT_IN = ("worst_token",)


def require_built_in(name: str) -> None:
    if name not in BUILT_IN:
        raise InputError(f"{name!r} is no built-in metric. They are: {', '.join(BUILT_IN)}.")


def metrics_of(given: Iterable[str | MetricFunction], timeout_s: float) -> list[Metric]:
    functions = [_built_in(item) if isinstance(item, str) else item for item in given]
    return [PassMetric(UserFunction.of("metric", function, timeout_s)) for function in functions]


def _built_in(name: str) -> MetricFunction:
    require_built_in(name)
    function: MetricFunction = pkgutil.resolve_name(f"faultscope.engine.metrics.{name}:{name}")
    return function
