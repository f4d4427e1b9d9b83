"""Features of flips outside the head: how far each moves the residual stream."""

from collections.abc import Sequence

import numpy as np

from faultscope.container import Tensor
from faultscope.engine.activations import Values
from faultscope.quants import Number
from faultscope.risk.changes import (
    Blocks,
    Indices,
    output_changes,
    pieces,
    scale_steps,
    unit_outputs,
    weight_changes,
)
from faultscope.risk.routes import Kind, Sheet

FEATURES = (
    "constant",
    "log_move_next",
    "log_move_last",
    "attention_scores",
    "generic_route",
    "overflows",
    "overflow_hidden",
)
# Past this move the stream holds nothing but the fault, so a larger one is no worse.
_FULL_MOVE = 300.0
_NO_MOVE = 1e-12


class BodyRisk:
    """Features come as one row for each of FEATURES. Those of a weight that is never read are all zero."""

    def __init__(self, tensor: Tensor, sheets: Sequence[Sheet]) -> None:
        self._type, self._sheets = tensor.type, sheets
        layout = tensor.type.layout
        one_by_one = any(sheet.n_rows == tensor.n_weights for sheet in sheets)
        self._per_row = 1 if one_by_one else tensor.shape[0] // layout.n_weights

    def of_bits(self, blocks: Blocks, indices: Indices, positions: Indices) -> Values:
        features = np.zeros((len(FEATURES), len(indices)), np.float32)
        all_rows, columns = np.divmod(indices, self._per_row)
        for sheet in self._sheets:
            inside = np.flatnonzero(
                (all_rows >= sheet.first_row) & (all_rows < sheet.first_row + sheet.n_rows)
            )
            for part in pieces(len(inside), max(sheet.gain2.shape[2], self._type.layout.n_weights)):
                chosen = inside[part]
                changes = weight_changes(self._type, blocks[indices[chosen]], positions[chosen])
                # Squares of huge changes would overflow, so their size is taken out first.
                size = np.abs(changes).max(axis=1)
                changes /= np.where(size > 0, size, 1)[:, None]
                if sheet.inputs is None:
                    outputs = _lengths(changes).repeat(sheet.gain2.shape[2], axis=1)
                else:
                    outputs = output_changes(changes, columns[chosen], sheet.inputs)
                rows = all_rows[chosen] - sheet.first_row
                features[:, chosen] = _features(sheet, rows, outputs[:, None], size[None, :, None])[
                    :, 0, :, 0
                ]
        return features

    def of_scale(self, blocks: Blocks, scale: Number, positions: list[int], weights: Values) -> Values:
        """Positions x blocks: the features of every flip, times `weights`. -inf for a block never read."""
        scores = np.full((len(positions), len(blocks)), -np.inf, np.float32)
        for sheet in self._sheets:
            for rows in pieces(sheet.n_rows, self._per_row * sheet.gain2.shape[2]):
                own = slice(*((sheet.first_row + row) * self._per_row for row in (rows.start, rows.stop)))
                if sheet.inputs is None:
                    indices = np.r_[own]
                    for which, position in enumerate(positions):
                        scores[which, own] = weights @ self.of_bits(
                            blocks, indices, np.full_like(indices, position)
                        )
                    continue
                unit = unit_outputs(self._type, blocks[own], scale, sheet.inputs)
                steps = scale_steps(blocks[own], scale, positions).reshape(-1, *unit.shape[:2])
                features = _features(sheet, np.r_[rows], unit, steps)
                scores[:, own] = np.tensordot(weights, features, 1).reshape(len(positions), -1)
        return scores


def _lengths(changes: Values) -> Values:
    """A lone weight's change keeps its sign."""
    return changes if changes.shape[1] == 1 else np.linalg.norm(changes, axis=1, keepdims=True)


def _features(sheet: Sheet, rows: Indices, outputs: Values, sizes: Values) -> Values:
    """For changes of `sizes` (n x rows x columns) times `outputs` (rows x columns x tokens)."""
    kind = sheet.kind[rows, None]
    rectified = kind == Kind.RECTIFIED
    gains = sheet.gain2[:, rows, None]
    squares = np.square(outputs)
    totals = np.vecdot(squares, gains)[:, None]
    if rectified.any():
        rises = np.vecdot(squares * (outputs > 0), gains)[:, None]
        totals = np.where(rectified, np.where(sizes > 0, rises, np.maximum(totals - rises, 0)), totals)
    moves = np.sqrt(totals / squares.shape[2]) * np.abs(sizes)
    features = np.empty((len(FEATURES), *sizes.shape), np.float32)
    features[0] = 1
    # fmin reads the NaN of a weight that is no longer finite as the largest move.
    features[1:3] = np.log(np.fmin(moves, np.minimum(sheet.cap[:, None, rows, None], _FULL_MOVE)) + _NO_MOVE)
    features[3], features[4] = kind == Kind.SCORES, kind == Kind.GENERIC
    fits = np.sqrt(squares.max(axis=2)) * np.abs(sizes) < sheet.limit[rows, None]
    overflows = ~fits & ~(rectified & (moves[0] == 0))
    features[5], features[6] = overflows, overflows & sheet.hides_nan
    # An overflow decides alone.
    features[1:5, overflows] = 0
    return features
