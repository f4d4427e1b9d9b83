"""The output head in numpy, and the proof that it gives the engine's own logits. It runs in the worker."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from faultscope.campaign.store.evidence import Obstacle
from faultscope.engine.activations import Values
from faultscope.engine.methods.head import Slab
from faultscope.engine.metrics.logits import Reference
from faultscope.engine.resident import Resident
from faultscope.layout.container import Model, Tensor
from faultscope.llamacpp.bindings import GgmlTensor
from faultscope.llamacpp.codec import can_decode, decode, encode
from faultscope.llamacpp.graph import Node
from faultscope.stats.estimate import Ints

# How far the logits may be from the engine's, as a share of the largest, and how far they always count as.
# CUDA's kernels for types with a minimum round scales and sums to half precision, and are off by about 1e-3.
_MAX_ERROR = 5e-3
_LEAST_ERROR = 5e-7
# With a larger error, so many flips would be in doubt that single trials are quicker.
_MAX_ERROR_NATS = 0.1
# Half precision ends at 65,504.
_BEYOND_HALF, _LARGEST_WEIGHT = 2e5, 3e4
# A result this many errors from a threshold, or nearer, is in doubt.
_DOUBT_ERRORS = 2
# exp() of anything lower adds nothing to 1 in float32, and would only slow the processor with denormals.
_NEGLIGIBLE_LOG = 30.0


class UnprovenError(Exception):
    """The census's arithmetic is not this head's."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


class Tail:
    """What the graph does to the head's product: any order of scaling, a bias, a soft cap and a clamp."""

    def __init__(self, model: Model, nodes: Sequence[Node]) -> None:
        self.steps: list[tuple[str, Values]] = []
        for before, node in itertools.pairwise(nodes):
            bias = model.by_name.get(node.sources[-1].name) if node.op == "ADD" else None
            if bias and node.sources[0] is before and bias.shape == before.shape[:1]:
                self.steps.append((node.op, decode(bias.type, model.read_blocks(bias)).reshape(-1, 1)))
            elif node.op in ("SCALE", "TANH", "CLAMP") and node.sources == (before,):
                parameters = np.array(GgmlTensor.from_address(node.address).op_params[:2], np.int32)
                self.steps.append((node.op, parameters.view(np.float32)))
            else:
                raise UnprovenError("head_graph")
        self.gain = math.prod(float(values[0]) for op, values in self.steps if op == "SCALE")
        """The most that a logit moves when the product moves by 1."""
        self.saturates = any(op in ("TANH", "CLAMP") for op, _ in self.steps)
        if self.gain <= 0:
            raise UnprovenError("head_graph")

    def logits(self, products: Values, rows: Ints) -> Values:
        for op, values in self.steps:
            if op == "ADD":
                products = products + values[rows]
            elif op == "SCALE":
                products = products * values[0] + values[1]
            elif op == "CLAMP":
                products = np.clip(products, values[0], values[1])
            else:
                products = np.tanh(products)
        return products


@dataclass(frozen=True)
class Columns:
    """The clean pass's logits for some rows of the head. Arrays are rows x positions."""

    rows: Ints
    products: Values
    logits: Values
    log_share: Values
    """The log of the token's probability."""
    log_rest: Values
    """The log of all other tokens' probability."""
    error: float
    """The furthest that numpy's logits are from the engine's."""
    largest: float

    def doubt(self, move: Values | float) -> Values:
        """How far the engine may be from numpy, in a logit that a flip has moved by this much."""
        return np.asarray(_DOUBT_ERRORS * self.error * (1 + move / self.largest), np.float32)


class Head:
    """Positions run through all the probe's windows."""

    def __init__(self, resident: Resident) -> None:
        tensor, index = resident.model.head, resident.head_index
        if tensor is None or index is None or not can_decode(tensor.type):
            raise UnprovenError("head_graph")
        nodes = resident.nodes[index:]
        weight = nodes[0].sources[0]
        if weight.view_of or weight.shape[:2] != tensor.shape:
            raise UnprovenError("head_graph")
        self.tensor, self.tail = tensor, Tail(resident.model, nodes)
        recorded = [resident.head_input(window) for window in resident.windows]
        activations = [each for each in recorded if each is not None]
        if len(activations) < len(recorded):
            raise UnprovenError("no_replay")
        slab = Slab(tensor, nodes[:1], resident.backend)
        self.inputs = np.concatenate([_as_the_kernel_rounds(tensor, slab, each) for each in activations])
        if _overflows_early(tensor, slab, activations[0], self.inputs[0]):
            raise UnprovenError("head_logits")
        self._references = [window.reference for window in resident.windows]
        scored = np.arange(len(self.inputs)) % resident.probe.tokens < resident.probe.tokens - 1
        self.mean: Values = (scored / scored.sum()).astype(np.float32)
        """A product with this averages over the positions whose next token is known."""
        self.next_tokens = np.concatenate([np.roll(window.tokens, -1) for window in resident.windows])
        self.targets: Ints = np.unique(self.next_tokens[scored])
        self._log_total = np.concatenate([reference.log_total for reference in self._references])
        self._top = np.concatenate([reference.top for reference in self._references])
        self._log_rest_of_top = np.concatenate([_log_rest_of_top(each) for each in self._references])

    def columns(self, rows: Ints, weights: Values) -> Columns:
        """For rows with these decoded weights, whose logits must come out as the engine's did."""
        products = weights @ self.inputs.T
        logits = self.tail.logits(products, rows)
        engines = np.concatenate([reference.logits[:, rows] for reference in self._references]).T
        largest = max(float(np.abs(engines).max()), 1.0)
        error = float(np.abs(logits - engines).max())
        if not error <= min(_MAX_ERROR * largest, _MAX_ERROR_NATS):
            raise UnprovenError("head_logits")
        log_share = np.ascontiguousarray(engines - self._log_total, np.float32)
        log_rest = np.log1p(-np.minimum(np.exp(log_share), 0.5))
        log_rest = np.where(rows[:, None] == self._top, self._log_rest_of_top, log_rest)
        return Columns(
            rows, products, logits, log_share, log_rest, max(error, _LEAST_ERROR * largest), largest
        )

    def logit_moves(self, columns: Columns, which: Ints, product_moves: Values) -> Values:
        """Flips x positions, for flips in the rows `columns.rows[which]`."""
        if not self.tail.saturates:
            return product_moves * np.float32(self.tail.gain)
        moved = self.tail.logits(columns.products[which] + product_moves, columns.rows[which])
        return moved - columns.logits[which]

    def loss_rises(self, columns: Columns, which: Ints, logit_moves: Values) -> Values:
        """The mean of log(rest + share * exp(move)), less the move where the token is the next one."""
        log_rest = columns.log_rest[which]
        log_odds = columns.log_share[which] - log_rest + logit_moves
        softplus = np.exp(np.clip(log_odds, -_NEGLIGIBLE_LOG, _NEGLIGIBLE_LOG))
        softplus += 1
        rises = np.maximum(np.log(softplus, out=softplus), log_odds, out=softplus)
        rises += log_rest
        np.subtract(rises, logit_moves, out=rises, where=columns.rows[which, None] == self.next_tokens)
        means: Values = rises @ self.mean
        return means


def _log_rest_of_top(reference: Reference) -> Values:
    """Summed afresh, since 1 minus the likeliest token's probability can be all rounding error."""
    rests = [
        np.delete(row, top).sum() for row, top in zip(reference.probabilities, reference.top, strict=True)
    ]
    return np.log(np.maximum(rests, np.finfo(np.float32).tiny))


def _overflows_early(tensor: Tensor, slab: Slab, activations: NDArray[np.uint8], inputs: Values) -> bool:
    """Whether the kernel sums in half precision, as CUDA's does for an F16 head and more than 16 tokens.

    A flip that only lowers a logit is then a hard failure if it lowers it to minus infinity, and the clean
    logits give no sign of that. `inputs` are those of the first position.
    """
    size = min(_BEYOND_HALF / max(float(np.abs(inputs).sum()), 1.0), _LARGEST_WEIGHT)
    rows = np.tile(np.float32(size) * np.sign(inputs), (slab.n_rows, 1))
    return not np.isfinite(
        slab.outputs(encode(tensor.type, rows, np.ones_like(inputs)), activations)[0]
    ).all()


def _as_the_kernel_rounds(tensor: Tensor, slab: Slab, activations: NDArray[np.uint8]) -> Values:
    """Positions x width: the head's inputs as its product sees them.

    Kernels round them in ways that differ by type, processor and GPU. So the real kernel multiplies them by
    an identity matrix, or by what quantization leaves of one.
    """
    size = tensor.type.layout.n_weights
    width = tensor.shape[0]
    one_hot = np.eye(size + 1, size, dtype=np.float32)
    blocks = encode(tensor.type, one_hot, np.ones(size, np.float32))
    outputs = []
    for first in range(0, width, slab.n_rows):
        columns = np.minimum(np.arange(first, first + slab.n_rows), width - 1)
        rows = np.tile(blocks[size], (slab.n_rows, width // size, 1))
        rows[np.arange(slab.n_rows), columns // size] = blocks[columns % size]
        outputs.append(slab.outputs(rows, activations))
    by_block = np.hstack(outputs)[:, :width].reshape(-1, size)
    undo = np.linalg.pinv(decode(tensor.type, blocks[:size]).astype(np.float64))
    inputs: Values = (by_block @ undo.T).astype(np.float32).reshape(-1, width)
    return inputs
