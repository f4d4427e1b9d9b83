"""The metrics that can be asked for by name, and how a list of names and functions becomes metrics."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from faultscope.base.errors import InputError
from faultscope.base.functions import UserFunction
from faultscope.engine.metrics.base import Metric
from faultscope.engine.metrics.from_passes import PassMetric
from faultscope.engine.metrics.logits import Pass

MetricFunction = Callable[[Pass, Pass], Any]

_SPIKE_NATS = math.log(100)


def worst_token(clean: Pass, faulty: Pass) -> dict[str, float | bool]:
    """The largest rise in a token's log-loss, and whether some token became 100 times less likely."""
    rise = float((faulty.losses - clean.losses).max())
    return {"loss_rise": rise, "spike": math.isnan(rise) or rise >= _SPIKE_NATS}


BUILT_IN: dict[str, MetricFunction] = {"worst_token": worst_token}


def require_built_in(name: str) -> MetricFunction:
    if name not in BUILT_IN:
        raise InputError(f"{name!r} is no built-in metric. They are: {', '.join(BUILT_IN)}.")
    return BUILT_IN[name]


def metrics_of(given: Iterable[str | MetricFunction], timeout_s: float) -> list[Metric]:
    functions = [require_built_in(item) if isinstance(item, str) else item for item in given]
    return [PassMetric(UserFunction.of("metric", function, timeout_s)) for function in functions]
