"""Block scales that are implausible among their neighbours.

A quantizer sets a scale from the block's largest weight. So a real outlier gives a large scale with small
codes, and leaves the block's *body* (the mean size of its smaller three quarters) as it was, while a flipped
scale lifts the body too. Scales are cheap to read, so they pick the suspects, and only those are decoded.
All sizes here are base-2 logarithms.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.integrity.rules.floats import form_of, log_sizes
from faultscope.integrity.rules.tiles import Tile
from faultscope.layout.bitmap import role_of
from faultscope.layout.container import Tensor
from faultscope.layout.quants import Number
from faultscope.llamacpp.codec import decode

_HEAD_ROLES = ("token_embd", "output")
# The rows of these matrices run along the residual stream or the feed-forward neurons. Training gives those
# no order, so nothing makes a run of adjacent weights large together. Elsewhere it can: a row of attn_output
# runs along attention heads, and one head may write far more strongly to one channel than the others do.
_UNORDERED_ROLES = frozenset(
    {*_HEAD_ROLES, "attn_q", "attn_k", "attn_v", "attn_qkv"}
    | {f"ffn_{part}{kind}" for part in ("up", "gate", "gate_up", "down") for kind in ("", "_exps", "_shexp")}
)
# Exponent bits multiply by 2, 4, 16, 256 and 65,536. Each limit lies below one of those steps.
_MILD_LIFT = 3.0
_GROSS_LIFT = 6.5
_ABSURD_PEAK = 13.5
_ABSURD_BODY = 14.0
_GROSS_DROP = 6.0
# Dead rows hold only rounding noise, against which any live weight would look enormous.
_SMALLEST_BODY = -10.0
# A format with no code for zero raises the small weights beside an outlier by up to this share of it.
_ROUNDING_SHARE = 1 / 32
_TERNARY = ("Q2_0", "TQ1_0", "TQ2_0")
_MIN_BLOCKS = 8
_SAMPLE_ROWS = 24

Sizes = NDArray[np.float32]


class Suspect(NamedTuple):
    block: int
    """Counted within its tile."""
    number: Number
    lift: float
    """The base-2 logarithm of how much larger it is than expected."""


def is_unordered(tensor: Tensor) -> bool:
    """Whether it is a matrix in which nothing makes adjacent weights large together."""
    return role_of(tensor.name) in _UNORDERED_ROLES


def _lift_limit(tile: Tile, number: Number) -> float:
    """How far a sound block's body can rise. Chance moves the mean of n weights by about 1 / sqrt(n)."""
    # A Q1_0 scale is the mean weight, so there a real outlier does lift the body.
    if not is_unordered(tile.tensor) or tile.tensor.type.name == "Q1_0":
        return _GROSS_LIFT
    by_chance = 1 + 11 / math.sqrt(len(number.weights))
    # Only in the head, where a row is one token's logit, is a lift below 16 worth the narrower margin.
    return by_chance if role_of(tile.tensor.name) in _HEAD_ROLES else max(by_chance, _MILD_LIFT)


def implausible_scales(
    tile: Tile, blocks: NDArray[np.uint8], number: Number, patterns: NDArray[Any]
) -> Iterator[Suspect]:
    """The blocks of a tile whose scale `number`, with these magnitude patterns, doesn't fit."""
    if tile.n_blocks < _MIN_BLOCKS:
        return
    scales = log_sizes(form_of(number)).take(patterns).reshape(-1, tile.n_columns)
    residuals = _residuals(scales).ravel()
    limit = _lift_limit(tile, number)
    absurd = scales.ravel() > scales.mean() + 0.75 * _ABSURD_BODY
    raised = np.flatnonzero((residuals > 0.75 * limit) | absurd)
    if len(raised):
        yield from _confirmed(tile, blocks, number, raised, limit)
    if limit < _GROSS_LIFT and number.field in ("d", "e") and min(scales.shape) > 2:
        low = np.flatnonzero(residuals < -_GROSS_DROP)
        if len(low := low[patterns[low] > 0]):
            yield from _dropped(tile, blocks, number, scales, low)


def _residuals(scales: Sizes) -> Sizes:
    """How far each scale is from what the rest of its row and column predict."""
    residuals = scales
    if (n_rows := len(scales)) > 1:
        residuals = residuals - np.full(n_rows, 1 / n_rows, np.float32) @ residuals
    if (n_columns := scales.shape[1]) > 1:
        residuals = residuals - np.einsum("rc->r", residuals)[:, None] / np.float32(n_columns)
    # A scale pulls the means that it is part of towards itself.
    residuals *= n_rows / max(n_rows - 1, 1) * n_columns / max(n_columns - 1, 1)
    return residuals


def _dropped(
    tile: Tile, blocks: NDArray[np.uint8], number: Number, scales: Sizes, low: NDArray[np.intp]
) -> Iterator[Suspect]:
    """Of the low scales, those far below most of their column and all the others of a row that is dense."""
    rows, columns = np.divmod(low, tile.n_columns)
    floors = np.minimum(np.partition(scales, 1, axis=1)[rows, 1], np.quantile(scales, 0.1, axis=0)[columns])
    for block in low[scales[rows, columns] < floors - _GROSS_DROP].tolist():
        row, column = divmod(block, tile.n_columns)
        bodies = _log(_shape(tile, blocks[block - column : block - column + tile.n_columns], number)[0])
        if np.median(bodies) > _SMALLEST_BODY:
            yield Suspect(block, number, float(scales[row, column] - np.median(scales[row])))


def _shape(tile: Tile, blocks: NDArray[np.uint8], number: Number) -> tuple[Sizes, Sizes]:
    """The body and the peak of the weights that a scale reaches, in each block. Not yet logarithms."""
    weights = decode(tile.tensor.type, blocks)[:, number.weights[0] : number.weights[-1] + 1]
    sizes = np.fmin(np.abs(weights), np.float32(1e30))
    sizes.sort(axis=1)
    return sizes[:, : 3 * sizes.shape[1] // 4].mean(axis=1), sizes[:, -1]


def _log(sizes: Sizes) -> Sizes:
    logs: Sizes = np.log2(np.maximum(sizes, np.float32(2.0**_SMALLEST_BODY)))
    return logs


def _level(tile: Tile, body: Sizes, peak: Sizes) -> Sizes:
    """What a block says of its surroundings. Three levels round most weights to zero, and leave no body."""
    return _log(peak / np.float32(4) if tile.tensor.type.name in _TERNARY else body)


def _confirmed(
    tile: Tile, blocks: NDArray[np.uint8], number: Number, raised: NDArray[np.intp], limit: float
) -> Iterator[Suspect]:
    column, n = raised % tile.n_columns, len(raised)
    steps = np.where(column == 0, 1, -1), np.where(column == tile.n_columns - 1, -1, 1)
    near = np.concatenate([raised, *(raised + step for step in steps)])
    bodies, peaks = _shape(tile, blocks.take(near, axis=0, mode="wrap"), number)
    body, peak = _log(bodies[:n]), _log(peaks[:n])
    beside = _level(tile, bodies[n:], peaks[n:]).reshape(2, n)
    sure_body = _log(bodies[:n] - _ROUNDING_SHARE * peaks[:n])
    # A block is implausible if its surroundings are below this.
    bar = np.maximum.reduce([sure_body - limit, body - _GROSS_LIFT, peak - _ABSURD_PEAK])
    # The two nearest blocks of the row clear nearly every sound suspect, at little cost.
    kept = (bar - beside.min(axis=0) > -0.25 * limit) | (body - _ABSURD_BODY > _SMALLEST_BODY)
    if not kept.any():
        return
    raised, body, peak, bar, beside = raised[kept], body[kept], peak[kept], bar[kept], beside[:, kept]
    expected, typical = _expected_bodies(tile, blocks, number, raised)
    # Structure that spans several blocks, as an attention head does, lifts a neighbour too.
    alone = body - beside.max(axis=0) > 0.5 * limit
    stands_out = (bar > expected) & (alone | (peak - expected > _ABSURD_PEAK))
    # Where most of a short row is damaged, only the tile as a whole is left to compare with.
    found = stands_out | (body - typical > _ABSURD_BODY)
    lifts = np.maximum(body, peak - 4) - np.where(stands_out, expected, typical)
    for block, lift in zip(raised[found].tolist(), lifts[found].tolist(), strict=True):
        yield Suspect(block, number, lift)


def _expected_bodies(
    tile: Tile, blocks: NDArray[np.uint8], number: Number, at: NDArray[np.intp]
) -> tuple[Sizes, float]:
    """The largest body that a block's row, its column or both would explain, and the tile's typical one."""
    grid = blocks.reshape(-1, tile.n_columns, blocks.shape[1])
    rows, columns = np.divmod(at, tile.n_columns)

    def bodies(chosen: NDArray[np.uint8]) -> Sizes:
        return _level(tile, *_shape(tile, chosen, number)).reshape(-1, tile.n_columns)

    sample = bodies(grid[:: max(len(grid) // _SAMPLE_ROWS, 1)])
    typical = float(np.median(sample))
    by_column = np.median(sample, axis=0)[columns] if len(sample) > 2 else typical
    distinct, which = np.unique(rows, return_inverse=True)
    # The block itself is among the largest of its row, so the lower median is that of the others.
    own_rows = np.quantile(bodies(grid[distinct]), 0.5, axis=1, method="lower")
    by_row = own_rows[which] if tile.n_columns > 1 else np.full(len(at), typical)
    return np.maximum(np.maximum(by_row, by_column), by_row + by_column - typical), typical
