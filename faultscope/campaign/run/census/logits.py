"""The output head in numpy, and the proof that it gives the engine's own logits. It runs in the worker."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Ints
from faultscope.base.errors import FaultscopeError
from faultscope.campaign.store.evidence import Obstacle
from faultscope.engine.head import HeadTail, Values, loss_rises
from faultscope.engine.methods.head import Slab
from faultscope.engine.metrics.logits import Reference
from faultscope.engine.resident import Resident
from faultscope.layout.container import Tensor
from faultscope.llamacpp.codec import can_decode, decode, encode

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


class UnprovenError(FaultscopeError):
    """The census's arithmetic is not this head's."""

    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle)
        self.obstacle = obstacle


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

    @cached_property
    def rest(self) -> Values:
        rest: Values = np.exp(self.log_rest)
        return rest

    def doubt(self, move: Values | float) -> Values:
        """How far the engine may be from numpy, in a logit that a flip has moved by this much."""
        return np.asarray(_DOUBT_ERRORS * self.error * (1 + move / self.largest), np.float32)


class ProvenHead:
    """The head of a resident model, with the inputs that its kernel sees at every window's positions."""

    def __init__(self, resident: Resident) -> None:
        tensor, index = resident.model.head, resident.head_index
        if tensor is None or index is None or not can_decode(tensor.type):
            raise UnprovenError("head_graph")
        nodes = resident.nodes[index:]
        weight = nodes[0].sources[0]
        if weight.view_of or weight.shape[:2] != tensor.shape:
            raise UnprovenError("head_graph")
        self.tensor, self.tail = tensor, HeadTail(resident.model, nodes)
        if not self.tail.is_whole or self.tail.gain <= 0:
            raise UnprovenError("head_graph")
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
        """The logits' columns for rows with these decoded weights, which must come out as the engine's
        did."""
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
        """The rise in the mean log-loss, for flips in the rows `columns.rows[which]`."""
        shares = columns.log_share[which], columns.rest[which]
        return loss_rises(columns.rows[which], *shares, logit_moves, self.next_tokens, self.mean)


def _log_rest_of_top(reference: Reference) -> Values:
    """Sum all but the likeliest token's probability, since 1 minus that can be all rounding error."""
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
