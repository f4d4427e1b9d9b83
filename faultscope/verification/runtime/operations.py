"""Two runtimes, held together one operation at a time. This runs in their workers.

The leader notes the result of every operation. The follower compares each of its own with that, and then
takes the leader's. So every operation is judged alone, on the same input on both sides.

Builds name and order their nodes differently. An operation is therefore known by its lineage: the last of a
layer's weights that went into it, and the operations since. One that only one graph has is passed over. If it
is a product, so is the next one that both have, since the sides have rounded its input differently.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.layout.container import Model
from faultscope.layout.quants import type_by_id
from faultscope.llamacpp.bindings import GgmlTensor, ggml
from faultscope.llamacpp.graph import AcceleratorWatch, Node, Trace, read_array, write_bytes
from faultscope.llamacpp.machine import CPU_DEVICE, describe_device
from faultscope.llamacpp.runtime import batch_of
from faultscope.llamacpp.settings import Settings
from faultscope.llamacpp.watched import WatchedContext, Watcher
from faultscope.verification.gguf_pass import output_layer, watched_context, watched_pass
from faultscope.verification.records import Operand, Operation
from faultscope.verification.runtime.rounding import ATTENTION, PRODUCTS, allowances, judged, row_sizes
from faultscope.verification.sides import Activations, Stimulus

_FLOATS = ("F32", "F16")
_COPIES = ("CONT", "CPY", "DUP")


class OperationKey(NamedTuple):
    """What tells an operation from all others, in any build."""

    n_tokens: int
    lineage: str
    op: str
    result: str
    """Its type and shape."""
    occurrence: int


class Note(NamedTuple):
    byte_offset: int
    allowed: NDArray[np.float32]
    """For each row, the distance that rounding explains."""


class Lead(NamedTuple):
    activations: Activations
    notes: dict[OperationKey, Note]
    layer_tolerances: list[float]
    logit_tolerance: float


class Following(NamedTuple):
    passes: list[Activations]
    """The same pass several times, with only the layers' inputs fed, so that fused kernels stay fused."""
    operations: list[Operation]
    """In the order in which they ran."""
    n_passed_over: int


def lead(model: Model, settings: Settings, stimulus: Stimulus, notebook: Path) -> Lead:
    """Compute, and write every operation's result to `notebook`."""
    notes: dict[OperationKey, Note] = {}
    shares: defaultdict[int | None, list[float]] = defaultdict(list)
    last_allowed: list[NDArray[np.float32]] = []

    def note(place: OperationKey, node: Node, layer: int) -> None:
        values = read_array(node.address)
        allowed = allowances(model, node, values)
        notes[place] = Note(written.tell(), allowed)
        written.write(values.tobytes())
        if place.n_tokens > 1:
            shares[layer].append(float(np.mean(allowed / row_sizes(values))))
            last_allowed[:] = [allowed]

    with (
        notebook.open("wb") as written,
        watched_context(model, settings, len(stimulus.tokens) + 1) as context,
    ):
        activations = _walk(context, stimulus, note)
    with np.errstate(all="ignore"):
        spreads = activations.logits.std(axis=1) * math.sqrt(activations.logits.shape[1])
        of_the_head = float(np.median(last_allowed[0]) / np.median(spreads))
    *of_layers, before_logits = (math.hypot(*shares[layer]) for layer in range(len(activations.layers) + 1))
    return Lead(activations, notes, of_layers, max(before_logits, of_the_head))


def follow(model: Model, settings: Settings, stimulus: Stimulus, led: Lead, notebook: Path) -> Following:
    """Compute each layer twice on the leader's input, and then each operation."""
    operations: list[Operation] = []
    passed_over: list[OperationKey] = []
    rounded_apart: set[Node] = set()

    def compare(place: OperationKey, node: Node, layer: int) -> None:
        input_differs = any(source.base in rounded_apart for source in node.sources)
        if place not in led.notes:
            passed_over.append(place)
            if input_differs or node.op in (*PRODUCTS, ATTENTION):
                rounded_apart.add(node.base)
            return
        ours = read_array(node.address)
        theirs = _noted(noted, led.notes[place], ours)
        write_bytes(node.address, theirs)
        if input_differs:
            passed_over.append(place)
            return
        error, tolerance = judged(ours, theirs, led.notes[place].allowed)
        operations.append(
            Operation(
                op=node.op,
                layer=layer if layer < len(led.activations.layers) else None,
                n_tokens=place.n_tokens,
                backend=_backend(node),
                result=_operand(node),
                sources=[_operand(source) for source in node.sources],
                error=error,
                tolerance=tolerance,
            )
        )

    with notebook.open("rb") as noted, watched_context(model, settings, len(stimulus.tokens) + 1) as context:
        passes = [watched_pass(context, stimulus, led.activations) for _ in range(2)]
        _walk(context, stimulus, compare)
    return Following(passes, operations, len(passed_over))


def _noted(notebook: BinaryIO, note: Note, like: NDArray[Any]) -> NDArray[Any]:
    notebook.seek(note.byte_offset)
    return np.frombuffer(notebook.read(like.nbytes), like.dtype).reshape(like.shape)


def _walk(
    context: WatchedContext, stimulus: Stimulus, visit: Callable[[OperationKey, Node, int], None]
) -> Activations:
    """Visit each operation of the batch, and then of one more token: generation has kernels of its own."""
    n_tokens = len(stimulus.tokens)
    activations = watched_pass(context, stimulus, None, [_Walk(n_tokens, visit).watcher])
    context.decode_watched(batch_of(stimulus.tokens[1:2], n_tokens), [_Walk(1, visit).watcher])
    return activations


class _Walk:
    """Shows `visit` the operations of one decode that yield floats, each with its place and its layer."""

    def __init__(self, n_tokens: int, visit: Callable[[OperationKey, Node, int], None]) -> None:
        self._n_tokens, self._visit = n_tokens, visit
        self._trace, self._layer, self._latest = Trace(), 0, "input"
        self._lineages: dict[int, str] = {}
        self._seen: Counter[tuple[str, str, str]] = Counter()
        self.watcher = Watcher(self._wants, self._see)

    def _wants(self, _: int, address: int) -> bool:
        self._trace.add(address)
        node = self._trace.nodes[-1]
        self._lineages[address] = self._lineage(node)
        if not node.computed:
            return False
        self._latest = self._lineages[address]
        return _operand(node).type in _FLOATS and bool(ggml().is_contiguous(address))

    def _lineage(self, node: Node) -> str:
        if output_layer(node.address) is not None:
            return node.name
        inherited = next(filter(None, (self._lineages.get(each.address) for each in node.sources)), "")
        if not node.computed:
            # Queries and keys may be views of one product.
            byte_offset = GgmlTensor.from_address(node.address).view_offs if node.op == "VIEW" else 0
            return f"{inherited}+{byte_offset}" if inherited and byte_offset else inherited
        weights = " ".join(each.base.name for each in node.sources if each.base.is_weight)
        if weights.startswith("blk.") or (weights and node.op in PRODUCTS):
            return f"{node.op}({weights})"
        # What comes from another device is a copy with no past, and nearly always of the latest result.
        inherited = inherited or self._latest
        return inherited if node.op in _COPIES else f"{inherited} {node.op}({weights})"

    def _see(self, _: int, address: int) -> None:
        node = self._trace.nodes[-1]
        identity = self._lineages[address], node.op, f"{_operand(node).type} {node.shape}"
        self._seen[identity] += 1
        with np.errstate(all="ignore"):
            self._visit(OperationKey(self._n_tokens, *identity, self._seen[identity]), node, self._layer)
        if (finished := output_layer(address)) is not None:
            self._layer = finished + 1


def _operand(node: Node) -> Operand:
    type_name = type_by_id(GgmlTensor.from_address(node.address).type).name
    return Operand(name=node.name, type=type_name, shape=node.shape, is_weight=node.is_weight)


def _backend(node: Node) -> str:
    """Such as `CPU+BLAS`, with the device's product name."""
    device = node.device or ggml().backend_dev_by_type(CPU_DEVICE)
    watch = AcceleratorWatch()
    watch.on_node(node.address)
    return f"{watch.backend(device)} ({describe_device(device)[1]})"
