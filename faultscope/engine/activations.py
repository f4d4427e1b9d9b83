"""What flows into and out of each weight in the clean pass. It runs in the worker, through `Engine.call`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from faultscope.engine.resident import Resident
from faultscope.llamacpp.bindings import GgmlTensor
from faultscope.llamacpp.graph import Node, as_array, read_array

Values = NDArray[np.float32]
"""The first axis is the probe's tokens, through all its windows."""


@dataclass(frozen=True)
class Use:
    """The first operation that reads a weight."""

    op: str
    index: int
    """Its place in the graph."""
    inputs: Values | None
    ids: NDArray[np.int32] | None
    """The rows that a lookup fetches, or the experts that a product is routed to."""
    output_size: Values
    outputs: Values | None
    """Kept only where a gate multiplies them."""


@dataclass(frozen=True)
class Norm:
    index: int
    inputs: Values
    gain: str | None
    """The weight that multiplies its result."""
    reads_residual: bool
    """Else it normalizes one branch's output before that joins the residual stream."""


@dataclass(frozen=True)
class Head:
    """Logits are `cap * tanh(slope * product / cap)`, or `slope * product` without a cap."""

    inputs: Values
    logits: Values
    log_total: NDArray[np.float64]
    targets: NDArray[np.int64]
    slope: float
    cap: float | None


@dataclass(frozen=True)
class Activations:
    uses: dict[str, Use]
    norms: list[Norm]
    """Those as wide as the residual stream, in order."""
    attention: dict[int, Values]
    """By place in the graph: what share of its attention each token gives to each position of its window."""
    head: Head | None


def capture(resident: Resident) -> Activations:
    nodes, n_tokens = resident.nodes, resident.probe.tokens
    consumers: dict[Node, list[Node]] = defaultdict(list)
    for node in nodes:
        for source in node.sources if node.computed else ():
            consumers[source].append(node)
    width = resident.model.hyperparameter("embedding_length")
    norms = {
        i: n
        for i, n in enumerate(nodes)
        if n.op in ("NORM", "RMS_NORM") and n.shape == (width, n_tokens, 1, 1)
    }
    softmaxes = {i: n for i, n in enumerate(nodes) if n.op == "SOFT_MAX" and len(n.sources) > 1}
    readers = {
        weight.tensor.name: weight.readers[0]
        for weight in resident.weights.all
        if weight.readers[0] != resident.head_index and n_tokens in nodes[weight.readers[0]].shape
    }
    operands = {name: [s for s in nodes[i].sources if not s.base.is_weight] for name, i in readers.items()}
    head_input = [] if resident.head_index is None else [nodes[resident.head_index].sources[1]]
    whole = [*head_input, *(n.sources[0] for n in norms.values()), *(s for o in operands.values() for s in o)]
    whole += [nodes[i] for name, i in readers.items() if "ffn_up" in name or "ffn_gate" in name]
    seen = _watch(
        resident,
        {
            "values": (whole, lambda values: _by_token(values, n_tokens)),
            "size": ([nodes[i] for i in readers.values()], lambda values: _size(_by_token(values, n_tokens))),
            "attention": (list(softmaxes.values()), lambda values: values.mean(axis=(0, 1))[:, :n_tokens]),
        },
    )
    values = seen["values"]
    uses = {}
    for name, index in readers.items():
        given = [values[source] for source in operands[name] if source in values]
        ids = next((each for each in given if each.dtype == np.int32), None)
        inputs = next((each for each in given if each.dtype == np.float32), None)
        node = nodes[index]
        uses[name] = Use(node.op, index, inputs, ids, seen["size"][node], values.get(node))

    def norm(index: int, node: Node) -> Norm:
        gains = (s.base.name for user in consumers[node] for s in user.sources if s.base.is_weight)
        joins = any(user.op in ("ADD", "GET_ROWS", "SCALE") for user in consumers[node.sources[0]])
        inputs = values[node.sources[0]][:, 0]
        centred = inputs - inputs.mean(axis=1, keepdims=True) if node.op == "NORM" else inputs
        return Norm(index, centred, next(gains, None), joins or index == max(norms))

    return Activations(
        uses,
        [norm(index, node) for index, node in norms.items()],
        {index: seen["attention"][node] for index, node in softmaxes.items()},
        _head(resident, values[head_input[0]][:, 0]) if head_input else None,
    )


def _by_token(values: NDArray[Any], n_tokens: int) -> NDArray[Any] | None:
    """As tokens x heads or experts x channels. None for a tensor that has no axis of tokens."""
    if n_tokens not in values.shape:
        return None
    moved = np.moveaxis(values, values.shape.index(n_tokens), 0)
    return np.ascontiguousarray(moved).reshape(n_tokens, -1, moved.shape[-1])


def _size(values: NDArray[Any] | None) -> Values | None:
    return None if values is None else np.linalg.norm(values.reshape(len(values), -1), axis=1)


def _watch(
    resident: Resident,
    wanted: dict[str, tuple[Sequence[Node], Callable[[NDArray[Any]], NDArray[Any] | None]]],
) -> dict[str, dict[Node, NDArray[Any]]]:
    """Each node is read as soon as it is computed, because later ones may overwrite it in place."""
    jobs: dict[Node, set[str]] = defaultdict(set)
    for kind, (nodes, _) in wanted.items():
        for node in nodes:
            jobs[node].add(kind)
    parts: dict[str, dict[Node, list[NDArray[Any]]]] = {kind: defaultdict(list) for kind in wanted}

    def keep(node: Node, values: NDArray[Any]) -> None:
        for kind in jobs[node]:
            if (reduced := wanted[kind][1](values)) is not None:
                parts[kind][node].append(reduced)

    for window in resident.windows:
        for node in jobs:
            if node.address in window.inputs:
                keep(node, as_array(node.address, window.inputs[node.address]))
        resident.context.observe(window.tokens, list(jobs), lambda node: keep(node, read_array(node.address)))
    return {
        kind: {node: np.concatenate(found.pop(node)) for node in list(found)} for kind, found in parts.items()
    }


def _head(resident: Resident, inputs: Values) -> Head:
    slope, cap = 1.0, None
    for node in resident.nodes[resident.head_index :]:
        if node.op == "TANH":
            cap = 1.0
        elif node.op == "SCALE":
            factor = float(np.int32(GgmlTensor.from_address(node.address).op_params[0]).view(np.float32))
            slope, cap = slope * factor, cap and cap * factor
    references = [window.reference for window in resident.windows]
    scored = np.arange(len(inputs)) % resident.probe.tokens < resident.probe.tokens - 1
    return Head(
        inputs[scored],
        np.concatenate([reference.logits[:-1] for reference in references]),
        np.concatenate([reference.log_total[:-1] for reference in references]),
        np.concatenate([reference.targets for reference in references]),
        slope,
        cap,
    )
