"""The output head needs no fitted model: a flip moves one column of logits, and the loss follows exactly."""

import math

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Bytes, Ints
from faultscope.engine.activations import WatchedHead
from faultscope.engine.head import Values, loss_rises
from faultscope.engine.types import collapse_nats
from faultscope.layout.container import Tensor
from faultscope.layout.quants import Number
from faultscope.risk.changes import (
    by_columns,
    output_changes,
    pieces,
    scale_steps,
    unit_outputs,
    weight_changes,
)

_COLLAPSE_NATS = collapse_nats()
# The bounds below neglect the probability that a token had before the fault, so it must be small.
_RARE_LOG_SHARE = math.log(0.01)


class HeadRisk:
    def __init__(self, tensor: Tensor, head: WatchedHead) -> None:
        self._type, self._head = tensor.type, head
        self._per_row = tensor.shape[0] // tensor.type.layout.n_weights
        self._inputs = by_columns(head.tail.gain * _as_ggml_rounds(head.inputs, tensor), tensor.type)
        self._log_total = head.log_total.astype(np.float32)
        self._mean = np.full(len(head.targets), 1 / len(head.targets), np.float32)
        self._is_target = np.zeros(head.logits.shape[1], bool)
        self._is_target[head.targets] = True

    def of_bits(self, blocks: Bytes, indices: Ints, positions: Ints) -> NDArray[np.bool_]:
        """Whether each flip is a hard failure."""
        hard = np.zeros(len(indices), bool)
        for part in pieces(len(indices), max(len(self._mean), self._type.layout.n_weights)):
            rows, columns = np.divmod(indices[part], self._per_row)
            changes = weight_changes(self._type, blocks[indices[part]], positions[part])
            moves = output_changes(changes, columns, self._inputs)
            # A token's loss changes by no more than the logit does.
            large = np.flatnonzero(~(np.abs(moves).mean(axis=1) < _COLLAPSE_NATS))
            hard[part.start + large] = self._collapses(
                rows[large], self._head.logits[:, rows[large]].T, moves[large]
            )
        return hard

    def of_scale(self, blocks: Bytes, scale: Number, positions: list[int]) -> NDArray[np.bool_]:
        """Whether each flip of a scale is a hard failure.

        Positions x blocks. Two bounds settle most flips, and the loss is computed for the rest.
        """
        n_tokens, n_rows = self._head.logits.shape
        hard = np.empty((len(positions), n_rows, self._per_row), bool)
        for rows in pieces(n_rows, self._per_row * n_tokens):
            own = blocks[rows.start * self._per_row : rows.stop * self._per_row]
            unit = unit_outputs(self._type, own, scale, self._inputs)
            steps = scale_steps(own, scale, positions).reshape(len(positions), *unit.shape[:2])
            logits = np.ascontiguousarray(self._head.logits[:, rows].T)
            log_shares = logits - self._log_total
            likeliest = log_shares.max(axis=1, keepdims=True)
            rare = (likeliest < _RARE_LOG_SHARE) & ~self._is_target[rows, None]
            sizes = np.abs(unit)
            mean_rise = (np.abs(steps) * (sizes @ self._mean) + steps * (unit @ self._mean)) / 2
            # The loss rises by at most the logit's mean rise, and by at least that less the token's handicap.
            safe = rare & (mean_rise < _COLLAPSE_NATS)
            safe |= rare & (likeliest + np.abs(steps) * sizes.max(axis=2) < 0)
            sure = rare & (mean_rise + log_shares.mean(axis=1, keepdims=True) > _COLLAPSE_NATS + 0.02)
            hard[:, rows] = sure = sure & (self._head.tail.cap is None)
            which, row, column = np.nonzero(~(safe | sure))
            moves = steps[which, row, column, None] * unit[row, column]
            hard[which, rows.start + row, column] = self._collapses(rows.start + row, logits[row], moves)
        return hard.reshape(len(positions), -1)

    def _collapses(self, rows: Ints, logits: Values, moves: Values) -> NDArray[np.bool_]:
        cap = self._head.tail.cap
        if cap is not None:
            moves = (
                cap * np.tanh(np.arctanh(np.clip(logits / cap, -0.999999, 0.999999)) + moves / cap) - logits
            )
        log_shares = logits - self._log_total
        rests = np.maximum(1 - np.exp(log_shares), 1e-7)
        rise = loss_rises(rows, log_shares, rests, moves, self._head.targets, self._mean)
        harmless: NDArray[np.bool_] = (rise < _COLLAPSE_NATS) & np.isfinite(moves @ self._mean)
        return ~harmless


def _as_ggml_rounds(inputs: Values, tensor: Tensor) -> Values:
    """Round inputs as a quantized product does: to 8 bits, in blocks of 256 for K and IQ types, else 32."""
    if not tensor.type.quantized:
        return inputs
    blocks = inputs.reshape(len(inputs), -1, 256 if tensor.type.layout.n_weights == 256 else 32)
    step = np.abs(blocks).max(axis=2, keepdims=True) / 127 + 1e-30
    rounded: Values = (np.round(blocks / step) * step).reshape(inputs.shape)
    return rounded
