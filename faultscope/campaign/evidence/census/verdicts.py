"""Every flip in some rows of the head, judged. It runs in the worker.

A flip moves a logit by `d` at a position where its token had probability `p`. Unless the token is a next one
in the probe, the loss there rises by log(1 - p + p exp(d)). Over the positions, the mean rise is

- at most the mean of max(d, 0),
- at most log(1 + mean(p) exp(max d)), and
- at least the mean of max(d, 0) + log(p) + log(1 - p), unless a cap holds the logit back.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from faultscope.campaign.evidence.census.logits import Columns, Head
from faultscope.campaign.evidence.census.numbers import Blocks, Family, families
from faultscope.campaign.stats.estimate import Flags, Ints
from faultscope.engine.activations import Values
from faultscope.engine.types import COLLAPSE_RATIO
from faultscope.llamacpp.codec import decode

_COLLAPSE_NATS = math.log(COLLAPSE_RATIO)
# A bound settles a flip only if it holds with this much to spare, which is far more than rounding takes.
_SPARE_NATS = 0.02
# A computed loss this many errors from the threshold, or nearer, is left to the engine.
_DOUBT_ERRORS = 2
_NEAR_OVERFLOW = 1e37
_PIECE_VALUES = 1 << 16


class Verdicts(NamedTuple):
    """Addresses. Any other flip was cleared by a bound."""

    hard: Ints
    survived: Ints
    """Its loss was computed, and is under the threshold."""
    doubtful: Ints
    """Within rounding of the threshold."""


class _Outputs:
    """How far the product moves when a number's level rises by 1: `factor` times `by_position`.

    Arrays are slots x rows, where a slot is one number of one block of a row. A number that reaches a single
    weight moves the product along that weight's inputs, which all rows share.
    """

    def __init__(self, head: Head, family: Family, blocks: Blocks, n_rows: int) -> None:
        n_positions, n_reached = len(head.inputs), family.reach.shape[1]
        by_block = head.inputs.reshape(n_positions, -1, head.tensor.type.layout.n_weights)
        inputs = by_block[:, :, family.reach].reshape(n_positions, -1, n_reached).swapaxes(0, 1)
        directions = family.directions(blocks).reshape(n_rows, -1, n_reached).transpose(1, 2, 0)
        self.shape = (len(directions), n_rows)
        if n_reached == 1:
            self.factor, self.by_position = directions[:, 0], inputs
        else:
            self.factor, self.by_position = np.ones(self.shape, np.float32), inputs @ directions
        # These are divisors, so none may be a negative zero.
        self.highest = np.abs(self.by_position.max(axis=1, initial=0))
        self.deepest = np.abs(self.by_position.min(axis=1, initial=0))
        self.mean_up = np.abs(head.mean @ np.maximum(self.by_position, 0))
        self.mean_down = np.abs(head.mean @ np.minimum(self.by_position, 0))

    def at(self, values: Values, slots: Ints, rows: Ints) -> Values:
        return np.broadcast_to(values, self.shape)[slots, rows]

    def along_positions(self, slots: Ints, rows: Ints) -> Values:
        return np.broadcast_to(self.by_position.swapaxes(1, 2), (*self.shape, self.by_position.shape[1]))[
            slots, rows
        ]


class _Bounds:
    """For each row, in units of the product. No bound holds for a token that the probe has as a next one."""

    def __init__(self, head: Head, columns: Columns) -> None:
        is_target = np.isin(columns.rows, head.targets)
        mean_share = np.exp(np.maximum(columns.log_share, -60)) @ head.mean
        headroom = -np.log(mean_share) - 2 * _SPARE_NATS - columns.error
        handicap = -((columns.log_share + columns.log_rest) @ head.mean)
        gain = np.float32(head.tail.gain)
        self._safe_mean = np.where(is_target, 0, np.float32(_COLLAPSE_NATS - _SPARE_NATS)) / gain
        self._safe_peak = np.where(is_target, 0, headroom) / gain
        fatal = _COLLAPSE_NATS + _SPARE_NATS + handicap
        self._fatal_mean = np.where(is_target | head.tail.saturates, np.inf, fatal / gain).astype(np.float32)

    def safe_below(self, rows: Ints | slice, mean: Values, peak: Values) -> Values:
        """The size of a step, given the mean and the peak of the rise that a step of 1 makes."""
        return np.maximum(self._safe_mean[rows] / mean, self._safe_peak[rows] / peak)

    def fatal_above(self, rows: Ints, mean: Values) -> Values:
        return self._fatal_mean[rows] / mean


def judge_rows(head: Head, rows: Ints, blocks: Blocks, selected: Flags) -> Verdicts:
    """`blocks` are those of the rows, and `selected` marks the positions in a block that count."""
    ggml_type = head.tensor.type
    with np.errstate(all="ignore"):
        columns = head.columns(rows, decode(ggml_type, blocks).reshape(len(rows), -1))
        bounds = _Bounds(head, columns)
        found = [
            verdicts
            for family in families(ggml_type)
            if selected[family.positions].any()
            for verdicts in _judge_family(head, columns, bounds, family, blocks, selected)
        ]
    return Verdicts(*map(np.concatenate, zip(*found, strict=True)))


def _judge_family(
    head: Head, columns: Columns, bounds: _Bounds, family: Family, blocks: Blocks, selected: Flags
) -> Iterator[Verdicts]:
    outputs = _Outputs(head, family, blocks, len(columns.rows))
    peak, mean = np.maximum(outputs.highest, outputs.deepest), np.maximum(outputs.mean_up, outputs.mean_down)
    all_safe = np.abs(outputs.factor) * family.largest_step < bounds.safe_below(slice(None), mean, peak)
    slots, rows = np.nonzero(~all_safe)

    factor, mean_up, mean_down, highest, deepest = (
        outputs.at(values, slots, rows)
        for values in (outputs.factor, outputs.mean_up, outputs.mean_down, outputs.highest, outputs.deepest)
    )
    fits = _NEAR_OVERFLOW / np.maximum(np.maximum(highest, deepest), 1)
    safe_up = np.minimum(bounds.safe_below(rows, mean_up, highest), fits)
    safe_down = -np.minimum(bounds.safe_below(rows, mean_down, deepest), fits)
    fatal_up, fatal_down = bounds.fatal_above(rows, mean_up), -bounds.fatal_above(rows, mean_down)

    blocks_a_row, block_bits = len(blocks) // len(columns.rows), 8 * blocks.shape[1]
    block_in_row, number = np.divmod(slots, len(family.positions))
    codes = family.codes(blocks, rows * blocks_a_row + block_in_row, number)
    levels = family.levels(codes)
    block_starts = (
        8 * head.tensor.byte_offset + (columns.rows[rows] * blocks_a_row + block_in_row) * block_bits
    )
    for rank in np.flatnonzero(selected[family.positions].any(axis=0)).tolist():
        steps = (family.levels(codes ^ np.uint32(1 << rank)) - levels) * factor
        left = np.flatnonzero(~((safe_down < steps) & (steps < safe_up)))
        left = left[selected[family.positions[number[left], rank]]]
        steps, addresses = steps[left], block_starts[left] + family.positions[number[left], rank]
        hard = (steps > fatal_up[left]) | (steps < fatal_down[left]) | np.isnan(steps)
        doubtful = np.zeros_like(hard)
        unsettled = np.flatnonzero(~hard)
        piece_size = max(_PIECE_VALUES // len(head.inputs), 1)
        for first in range(0, len(unsettled), piece_size):
            piece = unsettled[first : first + piece_size]
            moves = steps[piece, None] * outputs.along_positions(slots[left[piece]], rows[left[piece]])
            hard[piece], doubtful[piece] = _score(head, columns, rows[left[piece]], moves)
        # Whether an infinite weight makes a NaN, which no cap holds back, depends on the kernel.
        doubtful |= np.isinf(steps) & head.tail.saturates
        yield Verdicts(addresses[hard & ~doubtful], addresses[~hard & ~doubtful], addresses[doubtful])


def _score(head: Head, columns: Columns, rows: Ints, product_moves: Values) -> tuple[Flags, Flags]:
    """Whether each flip is a hard failure, and whether that is in doubt."""
    moves = head.logit_moves(columns, rows, product_moves)
    finite = np.isfinite(moves).all(axis=1)
    excess = head.loss_rises(columns, rows, moves) - _COLLAPSE_NATS
    error = columns.error * (1 + np.maximum(moves, 0) @ head.mean / columns.largest)
    return ~finite | (excess >= 0), finite & (np.abs(excess) <= _DOUBT_ERRORS * error)
