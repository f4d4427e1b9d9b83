"""The check, before any lane is trusted, that our copies of the graph compute what llama.cpp's own does."""

import numpy as np
from numpy.typing import NDArray

from faultscope.engine.lanes.graph import LaneGraph
from faultscope.engine.lanes.passes import LanePasses, holds_floats
from faultscope.engine.lanes.plan import LanePlan, NoLanesError
from faultscope.engine.resident import Window
from faultscope.llamacpp.spans import Span, allocate, free

# A wrong stride moves a stretch's result by all of its norm. Another kernel's rounding moves it far less,
# though more on a GPU, which sums some products in half precision.
_HOST_TOLERANCE, _DEVICE_TOLERANCE = 0.01, 0.1


def prove(passes: LanePasses, window: Window) -> None:
    """Raise NoLanesError unless lanes reproduce llama.cpp and keep apart.

    Each stretch runs from llama.cpp's own values, with NaN in every second lane. `window` is recorded.
    """
    plan, recording = passes.plan, window.recording
    assert recording is not None
    spoiled = allocate(plan.backend, max(plan.sizes[tensor] for each in plan.carried for tensor in each))
    spoiled.write(np.full(spoiled.n_bytes, 0xFF, np.uint8))
    try:
        for stretch in plan.before_tail:
            for graph in (passes.alone, passes.wide):
                _run(plan, graph, stretch, recording[stretch], spoiled)
                _require_right(plan, graph, stretch + 1, recording[stretch + 1])
        _run(plan, passes.tail, plan.tail, recording[plan.tail], spoiled)
        _require_close(plan, passes.tail.span(plan.logits.base, 0), window.reference.logits.view(np.uint8))
    finally:
        free(spoiled)


def _run(
    plan: LanePlan, graph: LaneGraph, stretch: int, values: dict[int, NDArray[np.uint8]], spoiled: Span
) -> None:
    for tensor in plan.carried[stretch]:
        first = graph.span(tensor, 0)
        first.write(values[tensor.address])
        odd = spoiled.part(0, first.n_bytes) if holds_floats(tensor) else first
        for lane in range(1, graph.width):
            (odd if lane % 2 else first).copy_to(graph.span(tensor, lane), graph.backend)
    graph.queue(stretch)
    graph.backend.wait()


def _require_right(plan: LanePlan, graph: LaneGraph, cut: int, values: dict[int, NDArray[np.uint8]]) -> None:
    last_even = (graph.width - 1) // 2 * 2
    odd_differs = graph.width == 1 or not any(map(holds_floats, plan.carried[cut - 1]))
    for tensor in filter(holds_floats, plan.carried[cut]):
        for lane in {0, last_even}:
            _require_close(plan, graph.span(tensor, lane), values[tensor.address])
        if not odd_differs:
            odd_differs = not np.array_equal(graph.span(tensor, 0).read(), graph.span(tensor, 1).read())
    if not odd_differs:
        raise NoLanesError.since("this back end doesn't keep them apart")


def _require_close(plan: LanePlan, span: Span, expected: NDArray[np.uint8]) -> None:
    own, theirs = span.part(0, expected.nbytes).read().view(np.float32), expected.view(np.float32).ravel()
    tolerance = _HOST_TOLERANCE if plan.backend.on_host else _DEVICE_TOLERANCE
    with np.errstate(all="ignore"):
        close = np.linalg.norm(own - theirs) <= tolerance * np.linalg.norm(theirs)
    if not close:
        raise NoLanesError.since("they don't reproduce this model's clean pass")
