"""Features of flips outside the head: how far each moves the residual stream."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from faultscope.base.arrays import Bytes, Ints
from faultscope.engine.head import Values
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
from faultscope.risk.route import Kind
from faultscope.risk.sheets import Sheet

FEATURES = (
    "constant",
    "log_move_next",
    "log_move_last",
    "attention_scores",
    "generic_route",
    "overflows",
    "overflow_hidden",
    "log_spread",
)
_LARGE_TENSOR_WEIGHTS = 1 << 22
_NO_MOVE = 1e-12
# A token whose stream moves this far is lost, however much further it goes. `log_spread` stops there.
_RUINOUS_MOVE = 3.0


class BodyRisk:
    """Computes flips' features, one row for each of FEATURES. Those of an unread weight are all zero."""

    def __init__(self, tensor: Tensor, sheets: Sequence[Sheet]) -> None:
        self._type, self._sheets = tensor.type, sheets
        # Threads that work on small pieces would mostly wait for the interpreter.
        self._coarseness = 8 if tensor.n_weights >= _LARGE_TENSOR_WEIGHTS else 1

    def _inputs(self, sheet: Sheet) -> Values | None:
        return None if sheet.inputs is None else by_columns(sheet.inputs[sheet.reads], self._type)

    def of_bits(self, blocks: Bytes, indices: Ints, positions: Ints) -> Values:
        features = np.zeros((len(FEATURES), len(indices)), np.float32)
        for sheet in self._sheets:
            inside = np.flatnonzero(
                (indices >= sheet.first_block) & (indices < sheet.first_block + sheet.n_blocks)
            )
            inputs = self._inputs(sheet) if len(inside) else None
            for part in pieces(len(inside), max(len(sheet.reads), self._type.layout.n_weights)):
                chosen = inside[part]
                rows, columns = np.divmod(indices[chosen] - sheet.first_block, sheet.n_blocks // sheet.n_rows)
                changes = weight_changes(self._type, blocks[indices[chosen]], positions[chosen])
                # Squares of huge changes would overflow, so their size is taken out first.
                size = np.abs(changes).max(axis=1)
                changes /= np.where(size > 0, size, 1)[:, None]
                if inputs is None:
                    outputs = _lengths(changes).repeat(len(sheet.reads), axis=1)
                else:
                    outputs = output_changes(changes, columns, inputs)
                found = _features(sheet, rows, outputs[:, None], size[None, :, None])
                features[:, chosen] = found[:, 0, :, 0]
        return features

    def of_scale(self, blocks: Bytes, scale: Number, positions: list[int], weights: Values) -> Values:
        """Positions x blocks: the features of every flip, times `weights`. -inf for a block never read."""
        scores = np.full((len(positions), len(blocks)), -np.inf, np.float32)
        for sheet in self._sheets:
            per_row = sheet.n_blocks // sheet.n_rows
            inputs = self._inputs(sheet)
            row_values = per_row * max(len(sheet.reads), self._type.layout.n_weights)
            for rows in pieces(sheet.n_rows, max(row_values // self._coarseness, 1)):
                own = slice(sheet.first_block + rows.start * per_row, sheet.first_block + rows.stop * per_row)
                if inputs is None:
                    indices, flips = np.meshgrid(np.r_[own], positions)
                    features = self.of_bits(blocks, indices.ravel(), flips.ravel())
                else:
                    unit = unit_outputs(self._type, blocks[own], scale, inputs)
                    steps = scale_steps(blocks[own], scale, positions).reshape(-1, *unit.shape[:2])
                    features = _features(sheet, np.r_[rows], unit, steps)
                scores[:, own] = (weights @ features.reshape(len(FEATURES), -1)).reshape(len(positions), -1)
        return scores


def _lengths(changes: Values) -> Values:
    """The length of each change. That of a lone weight keeps its sign."""
    return changes if changes.shape[1] == 1 else np.linalg.norm(changes, axis=1, keepdims=True)


def _features(sheet: Sheet, rows: Ints, outputs: Values, sizes: Values) -> Values:
    """The features of `sizes` (n x rows x columns) times `outputs` (rows x columns x reads; used up)."""
    overflows = _overflows(sheet, rows, outputs, sizes)
    unit_moves = np.multiply(outputs, np.sqrt(sheet.gain2[rows, None]), out=outputs)
    total2 = _total_move2(sheet, rows, unit_moves, sizes)
    move = np.sqrt(total2 * sheet.read_share)
    spread, large = move.copy(), (total2 > _RUINOUS_MOVE**2) & ~overflows
    spread[large] = _spread(sheet, rows, unit_moves, sizes, large)
    last_move, kind = move * np.sqrt(sheet.last_ratio2[rows, None]), sheet.kind[rows, None]
    values: dict[str, ArrayLike] = {
        "log_move_next": np.log(np.minimum(move, sheet.sparse_cap) + _NO_MOVE),
        "log_move_last": np.log(np.minimum(last_move, sheet.sparse_cap) + _NO_MOVE),
        "log_spread": np.log(spread + _NO_MOVE),
        "attention_scores": kind == Kind.SCORES,
        "generic_route": kind == Kind.FALLBACK,
    }
    if overflows.any():
        # An overflow decides alone.
        values = {name: np.where(overflows, 0, value) for name, value in values.items()}
    values |= {"constant": 1, "overflows": overflows, "overflow_hidden": overflows & sheet.hides_nan}
    features = np.empty((len(FEATURES), *sizes.shape), np.float32)
    for index, name in enumerate(FEATURES):
        features[index] = values[name]
    return features


def _total_move2(sheet: Sheet, rows: Ints, unit_moves: Values, sizes: Values) -> Values:
    """The squared moves of all the reads together. A unit move has the sign of its change."""
    rise_cap2, fall_cap2 = sheet.rise_cap2[rows, None], sheet.fall_cap2[rows, None]

    def capped(unit2: Values, cap2: Values) -> Values:
        return np.minimum(np.square(np.sqrt(unit2) * sizes), len(sheet.reads) * cap2)

    both2 = np.vecdot(unit_moves, unit_moves)
    if np.array_equal(rise_cap2, fall_cap2):
        return capped(both2, rise_cap2)
    rises2 = np.maximum(both2 + np.sign(sizes) * np.vecdot(unit_moves, np.abs(unit_moves)), 0) / 2
    return capped(rises2, rise_cap2) + capped(np.maximum(both2 - rises2, 0), fall_cap2)


def _spread(sheet: Sheet, rows: Ints, unit_moves: Values, sizes: Values, chosen: NDArray[np.bool_]) -> Values:
    """The move of some changes when no token counts for more than a ruinous one."""
    which, row, column = np.nonzero(chosen)
    moves = unit_moves[row, column]
    moves *= sizes[which, row, column, None]
    highest, lowest = (
        np.minimum(np.sqrt(cap2[rows]), _RUINOUS_MOVE)[row, None]
        for cap2 in (sheet.rise_cap2, sheet.fall_cap2)
    )
    np.maximum(np.minimum(moves, highest, out=moves), -lowest, out=moves)
    spread: Values = np.sqrt(np.vecdot(moves, moves) * sheet.read_share)
    return spread


def _overflows(sheet: Sheet, rows: Ints, outputs: Values, sizes: Values) -> NDArray[np.bool_]:
    limits = sheet.limit[rows, None]
    # Finding each block's own peak is slow, and few pieces come near a limit.
    if max(outputs.max(), -outputs.min()) * np.abs(sizes).max() < limits.min():
        return np.zeros(sizes.shape, bool)
    ends = [end.astype(np.float64) * sizes for end in (outputs.max(axis=2), outputs.min(axis=2))]
    # An activation function stops a fall, unless it is infinite.
    passes_falls = (sheet.fall_cap2[rows] >= sheet.rise_cap2[rows])[:, None]
    fall_limits = np.where(passes_falls, limits, np.finfo(np.float32).max)
    fits: NDArray[np.bool_] = (np.maximum(ends[0], ends[1]) < limits) & (
        -np.minimum(ends[0], ends[1]) < fall_limits
    )
    return ~fits
