"""What flows through the graph in the clean pass. It runs in the worker, through `Engine.call`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from faultscope.engine.head import HeadTail, Values
from faultscope.engine.resident import Resident
from faultscope.llamacpp.bindings import ggml
from faultscope.llamacpp.codec import can_decode, decode
from faultscope.llamacpp.graph import DTYPES, VIEWS, Node, read_array, read_bytes

ATTENTION = "ATTENTION"


@dataclass(frozen=True)
class FlowStep:
    """One operation. A whole attention is one, whose sources are its queries, its keys and its values."""

    node: Node
    op: str
    sources: tuple[Node, ...]
    scale: float = 1.0
    """Of an attention's scores."""
    shares: Node | None = None
    """An attention's softmax. Flash attention has none."""
    n_kv_heads: int = 1


@dataclass(frozen=True)
class WatchedHead:
    """The clean pass at the head. The first axis of each array is the scored tokens, through all windows."""

    inputs: Values
    logits: Values
    log_total: NDArray[np.float64]
    targets: NDArray[np.int64]
    tail: HeadTail


def parameter(node: Node, index: int) -> float:
    """One of an operation's floating-point parameters."""
    return float(np.int32(node.struct.op_params[index]).view(np.float32))


def owner(node: Node) -> Node:
    """The operation or the leaf that a view shows."""
    while node.op in VIEWS:
        node = node.sources[0]
    return node


def is_index(node: Node) -> bool:
    return np.issubdtype(DTYPES.get(node.struct.type, np.float32), np.integer)


def n_items(node: Node) -> int:
    """How many items a tensor's memory spans, gaps included."""
    span: int = ggml().nbytes(node.address) // ggml().type_size(node.struct.type)
    return span


def laid_out(memory: NDArray[Any], node: Node) -> NDArray[Any]:
    """A tensor's part of its owner's memory (windows x items), as windows x ggml's dimensions reversed."""
    tensor, whole = node.struct, owner(node).struct
    item_bytes = ggml().type_size(whole.type)
    offset, *strides = (
        n // item_bytes * memory.itemsize for n in (tensor.data - whole.data, *tensor.nb[::-1])
    )
    shape = (len(memory), *node.shape[::-1])
    return np.ndarray(shape, memory.dtype, memory.data, offset, (memory.strides[0], *strides))


def can_lay_out(node: Node) -> bool:
    """Whether it holds plain numbers, all of them inside its owner."""
    tensor, whole = node.struct, owner(node).struct
    end = tensor.data + ggml().nbytes(node.address)
    whole_end = whole.data + ggml().nbytes(owner(node).address)
    return whole.type in DTYPES and whole.data <= tensor.data <= end <= whole_end


class Dataflow:
    """The graph up to the head as steps, and the values of the tensors that are asked for."""

    def __init__(self, resident: Resident) -> None:
        self._resident, self.model = resident, resident.model
        self.n_tokens, self.n_windows = resident.probe.tokens, len(resident.windows)
        self._originals = _originals(resident.nodes)
        self._cached = {
            node.base: self._original(node.sources[0]) for node in resident.nodes if node.op == "SET_ROWS"
        }
        self.steps = [self._step(node) for node in resident.nodes[: resident.head_index] if node.computed]
        self.head_input: Node | None = None
        if resident.head_index is not None:
            self.head_input = self._original(resident.nodes[resident.head_index].sources[1])
        self._memory: dict[Node, NDArray[Any]] = {}
        self._rows: dict[Node, Values] = {}
        self.attended: dict[Node, Values] = {}
        """For each softmax, as windows x heads x tokens: all the attention that a token is given."""

    def _original(self, node: Node) -> Node:
        return self._originals.get(node, node)

    def _step(self, node: Node) -> FlowStep:
        step = FlowStep(node, node.op, tuple(map(self._original, node.sources)))
        if node.op == "FLASH_ATTN_EXT":
            queries, keys, values = step.sources[:3]
            return self._attention(replace(step, scale=parameter(node, 0)), queries, keys, values) or step
        if node.op != "MUL_MAT" or node.sources[1].op != "SOFT_MAX":
            return step
        values, shares = node.sources
        scale, scores = parameter(shares, 0), shares.sources[0]
        while scores.op in ("SCALE", "TANH", "ADD"):
            scale *= parameter(scores, 0) if scores.op == "SCALE" else 1
            scores = scores.sources[0]
        if scores.op != "MUL_MAT":
            return step
        keys, queries = scores.sources
        return self._attention(replace(step, scale=scale, shares=shares), queries, keys, values) or step

    def _attention(self, step: FlowStep, queries: Node, keys: Node, values: Node) -> FlowStep | None:
        """Make one step of a whole attention.

        Keys and values are read from the cache, so they are traded for what was written there.
        """
        written = [self._cached.get(_cache_behind(part)) for part in (keys, values)]
        if written[0] is None or written[1] is None or queries.shape[1] != self.n_tokens:
            return None
        return replace(
            step, op=ATTENTION, sources=(queries, written[0], written[1]), n_kv_heads=keys.shape[2]
        )

    def watch(self, nodes: Iterable[Node]) -> None:
        """Run the probe, and keep these tensors. Each is read at once, since a later one may overwrite it."""
        wanted = {owner(node) for node in nodes if can_lay_out(node) and not node.base.is_weight}
        softmaxes = {step.shares for step in self.steps if step.op == ATTENTION and step.shares}
        for index, window in enumerate(self._resident.windows):

            def see(node: Node, index: int = index) -> None:
                if node in softmaxes:
                    self._keep_attended(node, index)
                else:
                    self._keep(node, index, read_bytes(node.address))

            for node in wanted:
                if node.address in window.inputs:
                    self._keep(node, index, window.inputs[node.address])
            computed = [node for node in wanted | softmaxes if node.computed]
            self._resident.context.observe(window.tokens, computed, see)

    def _keep(self, node: Node, window: int, data: NDArray[np.uint8]) -> None:
        items = data.view(DTYPES[node.struct.type])
        if node not in self._memory:
            dtype = np.float32 if items.dtype == np.float16 else items.dtype
            self._memory[node] = np.empty((self.n_windows, len(items)), dtype)
        self._memory[node][window] = items

    def _keep_attended(self, softmax: Node, window: int) -> None:
        shape = (self.n_windows, softmax.shape[2], self.n_tokens)
        kept = self.attended.setdefault(softmax, np.empty(shape, np.float32))
        kept[window] = read_array(softmax.address)[0, :, :, : self.n_tokens].sum(axis=1)

    def shape(self, node: Node) -> tuple[int, ...]:
        return (self.n_windows, *node.shape[::-1])

    def values(self, node: Node) -> NDArray[Any]:
        """A node's values, laid out. What can't be seen, such as a recurrent state, counts as ones."""
        memory = self._memory.get(owner(node))
        if node.base.is_weight:
            memory = self.weights(node.base).reshape(1, -1)
        if memory is None or not can_lay_out(node):
            return np.broadcast_to(np.float32(1), self.shape(node))
        return laid_out(memory, node)

    def rows(self, node: Node) -> Values:
        """Its values as one matrix, which all the products that read it share."""
        if node not in self._rows:
            self._rows[node] = self.values(node).reshape(-1, node.shape[0])
        return self._rows[node]

    def weights(self, leaf: Node) -> Values:
        """A weight's values from the file, since llama.cpp may hold them rearranged."""
        tensor = self.model.by_name.get(leaf.name)
        if tensor is None or not can_decode(tensor.type):
            return np.ones(math.prod(leaf.shape), np.float32)
        return decode(tensor.type, self.model.read_blocks(tensor)).ravel()

    def forget(self, node: Node) -> None:
        self._memory.pop(node, None)

    def head(self) -> WatchedHead | None:
        """The clean pass at the head, once `head_input` has been watched."""
        if self.head_input is None:
            return None
        references = [window.reference for window in self._resident.windows]
        return WatchedHead(
            np.concatenate(list(self.values(self.head_input)[:, 0, 0, :-1])),
            np.concatenate([reference.logits[:-1] for reference in references]),
            np.concatenate([reference.log_total[:-1] for reference in references]),
            np.concatenate([reference.targets for reference in references]),
            HeadTail(self.model, self._resident.nodes[self._resident.head_index :]),
        )


def _originals(nodes: Iterable[Node]) -> dict[Node, Node]:
    """Map each copy of a tensor to its original.

    Between two devices, ggml's scheduler puts a copy of a tensor that is named `BACKEND#NAME#0`.
    """
    latest: dict[str, Node] = {}
    originals: dict[Node, Node] = {}
    for node in nodes:
        for source in node.sources:
            original = latest.get(source.name.partition("#")[2].rpartition("#")[0])
            if source.op == "NONE" and original and original.shape == source.shape:
                originals.setdefault(source, original)
        if node.name and (node.computed or node.op in VIEWS):
            latest[node.name] = node
    return originals


def _cache_behind(node: Node) -> Node:
    while node.op in VIEWS or node.op == "CONT":
        node = node.sources[0]
    return node
