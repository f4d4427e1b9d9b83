"""Every flip in some rows of the head, judged. It runs in the worker.

A flip moves a logit by `d` at a position where its token had probability `p`. Unless the token is a next one
in the probe, the loss there rises by log(1 - p + p exp(d)). Over the positions, the mean rise is

- at most the mean of max(d, 0),
- at most log(1 + mean(p) exp(max d)), and
- at least the mean of max(d, 0) + log(p) + log(1 - p), unless a cap holds the logit back.
"""

from typing import NamedTuple

import numpy as np

from faultscope.base.arrays import Bytes, Flags, Ints
from faultscope.campaign.run.census.logits import ProvenHead
from faultscope.campaign.run.census.moves import Arithmetic, Extent
from faultscope.campaign.run.census.numbers import Family, families
from faultscope.engine.head import Values
from faultscope.engine.types import collapse_nats
from faultscope.llamacpp.codec import decode

_COLLAPSE_NATS = collapse_nats()
# A bound settles a flip only if it holds with this much to spare, beyond the kernel's measured rounding.
_SPARE_NATS = 0.02
_NEAR_OVERFLOW = 1e37
# A rarer token counts as this likely, which keeps the bound valid and its arithmetic clear of denormals.
_LEAST_LOG_SHARE = -60


class Verdicts(NamedTuple):
    """Addresses. Any other flip was cleared by a bound."""

    hard: Ints
    survived: Ints
    """Its loss was computed, and is under the threshold."""
    doubtful: Ints
    """Within rounding of the threshold."""


class _Open(NamedTuple):
    """Flips that no bound clears."""

    addresses: Ints
    slots: Ints
    rows: Ints
    steps: Values
    fatal: Flags
    """A bound shows it to be a hard failure."""


class RowJudge:
    """Judges every flip of some rows.

    `blocks` are those of the rows, and `selected` marks the positions in a block that count.
    """

    def __init__(
        self, head: ProvenHead, arithmetic: Arithmetic, rows: Ints, blocks: Bytes, selected: Flags
    ) -> None:
        self._head, self._arithmetic, self._blocks, self._selected = head, arithmetic, blocks, selected
        self._columns = columns = head.columns(rows, decode(head.tensor.type, blocks).reshape(len(rows), -1))
        # For each row, the moves within which a flip's verdict is known, in units of the product. No bound
        # holds for a token that the probe has as a next one.
        is_target = np.isin(columns.rows, head.targets)
        mean_share = np.exp(np.maximum(columns.log_share, _LEAST_LOG_SHARE)) @ head.mean
        headroom = -np.log(mean_share)
        headroom -= 2 * _SPARE_NATS + columns.doubt(headroom)
        handicap = -((columns.log_share + columns.log_rest) @ head.mean)
        gain = np.float32(head.tail.gain)
        safe = _COLLAPSE_NATS - _SPARE_NATS - columns.doubt(_COLLAPSE_NATS)
        self._safe_mean = np.where(is_target, 0, safe) / gain
        self._safe_peak = np.where(is_target, 0, headroom) / gain
        fatal = np.float32(_COLLAPSE_NATS + _SPARE_NATS) + handicap.astype(np.float32)
        fatal += columns.doubt(fatal)
        self._fatal_mean = np.where(is_target | head.tail.saturates, np.inf, fatal / gain).astype(np.float32)

    def _safe_below(self, rows: Ints | slice, mean: Values, peak: Values) -> Values:
        """The size of a step, given the mean and the peak of the rise that a step of 1 makes."""
        return np.maximum(self._safe_mean[rows] / mean, self._safe_peak[rows] / peak)

    def verdicts(self) -> Verdicts:
        counted = (each for each in families(self._head.tensor.type) if self._selected[each.positions].any())
        return Verdicts(*map(np.concatenate, zip(*map(self._judge, counted), strict=True)))

    def _judge(self, family: Family) -> Verdicts:
        directions = family.directions(self._blocks).reshape(
            len(self._columns.rows), -1, family.reach.shape[1]
        )
        if family.reach.shape[1] == 1:
            extent, factor = self._arithmetic.load(self._columns, family, None), directions[:, :, 0].T
        else:
            extent = self._arithmetic.load(self._columns, family, directions)
            factor = np.ones_like(extent.highest)
        flips = self._open_flips(family, extent, factor)

        hard, doubtful = flips.fatal.copy(), np.zeros_like(flips.fatal)
        unsettled = np.flatnonzero(~hard)
        losses = self._arithmetic.losses(
            flips.slots[unsettled], flips.rows[unsettled], flips.steps[unsettled]
        )
        finite, excess = np.isfinite(losses.rise), losses.rise - _COLLAPSE_NATS
        hard[unsettled] = ~finite | (excess >= 0)
        doubtful[unsettled] = finite & (np.abs(excess) <= self._columns.doubt(losses.mean_up))
        # Whether an infinite weight makes a NaN, which no cap holds back, depends on the kernel.
        doubtful |= np.isinf(flips.steps) & self._head.tail.saturates
        return Verdicts(*(flips.addresses[each] for each in (hard & ~doubtful, ~hard & ~doubtful, doubtful)))

    def _open_flips(self, family: Family, extent: Extent, factor: Values) -> _Open:
        """The product moves by a level's change, times `factor`, times what the extent describes."""
        columns, blocks, selected = self._columns, self._blocks, self._selected
        peak, mean = np.maximum(extent.highest, extent.deepest), np.maximum(extent.mean_up, extent.mean_down)
        all_safe = np.abs(factor) * family.largest_step < self._safe_below(slice(None), mean, peak)
        slots, rows = np.nonzero(~all_safe)

        factor, highest, deepest, mean_up, mean_down = (
            np.broadcast_to(values, all_safe.shape)[slots, rows] for values in (factor, *extent)
        )
        fits = _NEAR_OVERFLOW / np.maximum(np.maximum(highest, deepest), 1)
        safe_up = np.minimum(self._safe_below(rows, mean_up, highest), fits)
        safe_down = -np.minimum(self._safe_below(rows, mean_down, deepest), fits)
        fatal_up, fatal_down = self._fatal_mean[rows] / mean_up, -self._fatal_mean[rows] / mean_down

        blocks_a_row, block_bits = len(blocks) // len(columns.rows), 8 * blocks.shape[1]
        block_in_row, number = np.divmod(slots, len(family.positions))
        codes = family.codes(blocks, rows * blocks_a_row + block_in_row, number)
        levels = family.levels(codes)
        block_in_head = columns.rows[rows] * blocks_a_row + block_in_row
        block_starts = 8 * self._head.tensor.byte_offset + block_in_head * block_bits
        by_rank = []
        for rank in np.flatnonzero(selected[family.positions].any(axis=0)).tolist():
            steps = (family.levels(codes ^ np.uint32(1 << rank)) - levels) * factor
            left = np.flatnonzero(~((safe_down < steps) & (steps < safe_up)))
            left = left[selected[family.positions[number[left], rank]]]
            steps, addresses = steps[left], block_starts[left] + family.positions[number[left], rank]
            fatal = (steps > fatal_up[left]) | (steps < fatal_down[left]) | np.isnan(steps)
            by_rank.append(_Open(addresses, slots[left], rows[left], steps, fatal))
        return _Open(*map(np.concatenate, zip(*by_rank, strict=True)))
