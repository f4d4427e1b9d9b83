"""For each of ggml's operations, the routes of its sources, given the route of its result.

All of it is first-order physics from the clean pass, with no fitted number. Tensors' names play no part.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from faultscope.engine.activations import ATTENTION, Dataflow, FlowStep, parameter
from faultscope.llamacpp.bindings import GgmlTensor
from faultscope.llamacpp.graph import Node
from faultscope.risk.route import FLOAT_LIMIT, TINY, WHOLE_STREAM_MOVE2, AnyArray, Kind, Route, uniform

Routes = Iterator[tuple[Node, Route]]
FlowRule = Callable[[Dataflow, FlowStep, Route], Routes]

_HALF_MAX = 65504.0
# A change of this much in its scores is enough for a head to attend elsewhere.
_DECISIVE_SCORE = 3.0
# SiLU and GELU dip about this far below zero.
_DIP = 0.3


def _unbroadcast(flow: Dataflow, step: FlowStep, source: Node, route: Route) -> Routes:
    """Reduce a route to a smaller operand, which ggml repeats along each axis, perhaps in tiles."""
    shape, own = flow.shape(step.node), flow.shape(source)
    if any(1 < n < whole for n, whole in zip(own, shape, strict=True)):
        return
    axes = tuple(axis for axis in range(1, 5) if own[axis] < shape[axis])
    yield source, route.reduced(shape, axes) if axes else route


def _same(flow: Dataflow, step: FlowStep, route: Route) -> Routes:
    """A copy, a fetch of every row, or a rotation of pairs of channels."""
    source = step.sources[0]
    if source.shape == step.node.shape:
        yield source, route
    elif math.prod(source.shape) == math.prod(step.node.shape):
        yield source, route.reshaped(flow.shape(step.node), flow.shape(source))


def _add(flow: Dataflow, step: FlowStep, route: Route) -> Routes:
    for source in step.sources:
        yield from _unbroadcast(flow, step, source, route)


def _add_by_expert(flow: Dataflow, step: FlowStep, route: Route) -> Routes:
    source, biases, ids = step.sources
    yield source, route
    shape = flow.shape(step.node)
    uses = np.bincount(flow.values(ids).ravel(), minlength=biases.shape[1]).astype(np.float32)
    yield biases, route.reduced(shape, (2, 3)).scaled(uses[:, None] / uses.sum())


def _multiply(flow: Dataflow, step: FlowStep, route: Route) -> Routes:
    shape = flow.shape(step.node)
    for source, other in (step.sources, step.sources[::-1]):
        factor = flow.values(other)
        if all(n in (1, whole) for n, whole in zip(factor.shape, shape, strict=True)):
            yield from _unbroadcast(flow, step, source, route.capped(route.cap2).scaled(np.square(factor)))


def _scale(flow: Dataflow, step: FlowStep, route: Route) -> Routes:
    yield step.sources[0], route.scaled(parameter(step.node, 0) ** 2)


def _parts(flow: Dataflow, step: FlowStep, route: Route) -> Routes:
    """A concatenation, or padding at the end."""
    shape, start = flow.shape(step.node), np.zeros(5, int)
    for source in step.sources:
        own = np.array(flow.shape(source))
        part = tuple(map(slice, start, start + own))
        yield source, _sliced(route, shape, part)
        start += own * (own < shape)


def _sliced(route: Route, shape: tuple[int, ...], part: tuple[slice, ...]) -> Route:
    return route.mapped(lambda array, _: array if array.size == 1 else np.broadcast_to(array, shape)[part])


def _norm(flow: Dataflow, step: FlowStep, route: Route) -> Routes:
    """A norm bounds the move: what it was given is lost, and one direction takes its place."""
    inputs = flow.values(step.sources[0])
    squares = np.square(inputs - inputs.mean(axis=-1, keepdims=True) if step.op == "NORM" else inputs)
    size2 = squares.sum(axis=-1, keepdims=True) + TINY
    width = 1 if step.op == "L2_NORM" else inputs.shape[-1]
    lost2 = (route.gain2 * squares).sum(axis=-1, keepdims=True) / size2
    cap2 = np.minimum(route.cap2, width * (route.gain2 + lost2))
    yield step.sources[0], route.scaled(width / size2).capped(cap2).limited(FLOAT_LIMIT)


def _rectify(flow: Dataflow, step: FlowStep, route: Route) -> Routes:
    """An activation function passes a rise, and can fall only to zero."""
    yield step.sources[0], route.bounded(None, np.maximum(flow.values(step.sources[0]), _DIP))


def _square(flow: Dataflow, step: FlowStep, route: Route) -> Routes:
    """The route through a square.

    The slope is taken no closer to zero than a typical input, since the changes that matter are large.
    """
    squares = np.square(flow.values(step.sources[0]))
    slope2 = 4 * np.maximum(squares, squares.mean(axis=-1, keepdims=True))
    yield step.sources[0], replace(route.capped(route.cap2).scaled(slope2), limit=np.sqrt(route.limit))


def _squash(flow: Dataflow, step: FlowStep, route: Route) -> Routes:
    """Tanh, a sigmoid or a softmax."""
    slope2 = 1.0 if step.op == "TANH" else 1 / 16
    yield step.sources[0], route.bounded(1.0, 1.0).scaled(slope2).limited(FLOAT_LIMIT)


def _clamp(flow: Dataflow, step: FlowStep, route: Route) -> Routes:
    inputs = flow.values(step.sources[0])
    low, high = np.clip([parameter(step.node, 0), parameter(step.node, 1)], -1e9, 1e9).tolist()
    inside = np.clip(inputs, low, high)
    yield step.sources[0], route.bounded(high - inside, inside - low).limited(np.inf)


def _gated(flow: Dataflow, step: FlowStep, route: Route) -> Routes:
    """An activation function of the gate, times the other half. One source may hold both halves."""
    halves = [flow.values(source) for source in step.sources]
    order = -1 if GgmlTensor.from_address(step.node.address).op_params[1] else 1
    gate, up = halves if len(halves) == 2 else np.split(halves[0], 2, axis=-1)[::order]
    clamped = step.op in ("SWIGLU_OAI", "SWIGLU_CLAMP")
    if clamped:
        bound = parameter(step.node, 3)
        gate, up = np.minimum(gate, bound), np.clip(up, -bound, bound)
    # SiLU. GELU differs too little to matter here.
    opened = gate * (1 + np.tanh(gate / 2)) / 2
    route = route.capped(route.cap2)
    to_gate = route.scaled(np.square(up + 1 if step.op == "SWIGLU_OAI" else up))
    to_up = route.scaled(np.square(opened))
    to_gate = to_gate.bounded(bound - opened if clamped else None, np.maximum(opened, _DIP))
    if clamped:
        to_gate, to_up = to_gate.limited(np.inf), to_up.bounded(bound, bound).limited(np.inf)
    if len(halves) == 2:
        yield from zip(step.sources, (to_gate, to_up), strict=True)
        return
    first, second = (to_gate, to_up)[::order]
    width = gate.shape[-1]
    whole = flow.shape(step.sources[0])
    yield step.sources[0], _placed(first, whole, 0, width).merged(_placed(second, whole, width, width))


def _placed(route: Route, shape: tuple[int, ...], start: int, width: int) -> Route:
    """A route for some consecutive channels, as one for all of a wider tensor."""

    def place(array: AnyArray, none: float) -> AnyArray:
        wide = np.full(shape, none, array.dtype)
        wide[..., start : start + width] = array
        return wide

    return route if width == shape[-1] else route.mapped(place)


def _attend(flow: Dataflow, step: FlowStep, route: Route) -> Routes:
    """The routes through an attention.

    Here arrays are windows x tokens x heads of keys x the query heads that share one x channels.
    """
    queries, keys, values = step.sources
    n_windows, n_tokens, n_kv = flow.n_windows, flow.n_tokens, step.n_kv_heads
    n_heads, shape = queries.shape[2], flow.shape(step.node)

    def by_head(array: AnyArray, tokens_first: bool) -> AnyArray:
        array = array if tokens_first else array.swapaxes(2, 3)
        return array.reshape(n_windows, n_tokens, n_kv, n_heads // n_kv, -1)

    def cached(node: Node, width: int) -> AnyArray:
        written = flow.values(node).reshape(n_windows, n_tokens, -1)
        return written[..., : n_kv * width].reshape(n_windows, n_tokens, n_kv, 1, width)

    def to_cache(node: Node, own: Route, width: int) -> tuple[Node, Route]:
        own = own.reshaped((n_windows, n_tokens, n_kv, 1, width), (n_windows, 1, 1, n_tokens, -1))
        written = (n_windows, 1, 1, n_tokens, math.prod(node.shape) // n_tokens)
        own = _placed(own.limited(_HALF_MAX), written, 0, n_kv * width)
        return node, own.reshaped(written, flow.shape(node))

    out = route.mapped(
        lambda array, _: array if array.size == 1 else by_head(np.broadcast_to(array, shape), not step.shares)
    )
    q, k, v = by_head(flow.values(queries), False), cached(keys, queries.shape[0]), cached(values, shape[-1])
    grouped = (*q.shape[:-1], shape[-1])
    # Without a softmax to watch, every token is taken to be given the same attention.
    attended: AnyArray = np.ones(q.shape[:-1], np.float32)
    if step.shares:
        attended = flow.attended[step.shares].swapaxes(1, 2).reshape(q.shape[:-1])

    # A value reaches the tokens that attend to it, through each query head that shares it.
    typical = out.capped(out.cap2).reduced(grouped, (1,))
    yield to_cache(values, typical.scaled(attended[..., None] / n_tokens).reduced(grouped, (3,)), v.shape[-1])

    # At worst, a query or a key makes its head fetch the values of other tokens.
    swapped = out.capped(out.cap2).scaled(2 * v.var(axis=1, keepdims=True)).reduced(grouped, (4,))
    swapped = replace(swapped.capped(np.minimum(swapped.cap2, swapped.gain2)), kind=uniform(Kind.SCORES))
    scores = swapped.scaled((step.scale / _DECISIVE_SCORE) ** 2).limited(FLOAT_LIMIT)
    to_queries = scores.scaled(k.var(axis=1, keepdims=True))
    heads_last = (n_windows, 1, n_tokens, n_heads, -1)
    yield queries, to_queries.reshaped(q.shape, heads_last).mapped(lambda array, _: array.swapaxes(2, 3))
    to_keys = scores.scaled(np.square(q) / n_tokens).reduced(q.shape, (1, 3))
    yield to_cache(keys, to_keys.capped(to_keys.cap2 * (n_heads // n_kv)), q.shape[-1])


def fallback(flow: Dataflow, step: FlowStep, route: Route, source: Node) -> Route:
    """The route through an unknown operation: a change by some fraction moves the result by the same."""
    shape, whole = flow.shape(step.node), (1, 2, 3, 4)
    inputs = flow.weights(source.base)[None] if source.base.is_weight else flow.values(source)
    size2 = np.square(inputs).reshape(len(inputs), 1, 1, 1, -1).sum(axis=4, keepdims=True) + TINY
    moved = route.scaled(np.square(flow.values(step.node))).reduced(shape, whole)
    # Every source is given the whole result, so without a bound a chain of fallbacks would grow without end.
    most = np.float32(WHOLE_STREAM_MOVE2 * flow.n_tokens)
    moved = replace(moved, gain2=np.minimum(moved.gain2, most), last_gain2=np.minimum(moved.last_gain2, most))
    moved = moved.scaled(1 / size2)
    reached = np.broadcast_to(route.kind != Kind.NONE, shape).mean(whole, np.float32, keepdims=True)
    kind = np.maximum(moved.kind, np.int8(Kind.FALLBACK))
    return replace(moved.capped(moved.cap2 / (reached + TINY)).limited(FLOAT_LIMIT), kind=kind)


BLIND_RULES: dict[str, FlowRule] = {
    **dict.fromkeys(("CONT", "DUP", "CPY", "ROPE"), _same),
    **dict.fromkeys(("ADD", "SUB"), _add),
    **dict.fromkeys(("CONCAT", "PAD"), _parts),
    "SCALE": _scale,
}
"""These need no values."""
RULES: dict[str, FlowRule] = {
    **BLIND_RULES,
    **dict.fromkeys(("NORM", "RMS_NORM", "L2_NORM"), _norm),
    **dict.fromkeys(("RELU", "LEAKY_RELU", "SILU", "GELU", "GELU_ERF", "GELU_QUICK", "SOFTPLUS"), _rectify),
    **dict.fromkeys(("TANH", "SIGMOID", "SOFT_MAX"), _squash),
    **dict.fromkeys(("REGLU", "GEGLU", "GEGLU_ERF", "GEGLU_QUICK"), _gated),
    **dict.fromkeys(("SWIGLU", "SWIGLU_OAI", "SWIGLU_CLAMP"), _gated),
    "GET_ROWS": _same,
    "REPEAT": _add,
    "ADD_ID": _add_by_expert,
    "MUL": _multiply,
    "SQR": _square,
    "CLAMP": _clamp,
    ATTENTION: _attend,
}
PARTIAL_RULES = frozenset({"GET_ROWS", "REPEAT", "ROPE"})
"""These may leave a source to the fallback."""
