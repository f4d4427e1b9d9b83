"""Errors of means over the tokens of a text, where neighbours are alike.

Tokens of one sentence or one topic drift together, so an error that takes them as independent is too small.
This is the method of batch means: the text is cut into a few long blocks, whose means are nearly independent,
and the error comes from how those scatter.
"""

import math

import msgspec
import numpy as np

from faultscope.engine.metrics.logits import Floats

# With more blocks the error is hardly better known, and shorter blocks would resemble each other again.
_MAX_BLOCKS = 16
# Whole passages can favour one file, which only blocks this long show.
_FEW_BLOCKS = 4
_TAIL = 0.025


class Interval(msgspec.Struct, frozen=True):
    """An estimate with its 95% interval, which is None when too few tokens were scored."""

    estimate: float
    low: float | None
    high: float | None


def standard_error(values: Floats) -> float | None:
    """Of the mean of values in the text's order. None for fewer than four."""
    return _block_error(values, _n_blocks(values)) if _n_blocks(values) > 1 else None


def mean_interval(values: Floats) -> Interval:
    mean, margin = float(values.mean()), _margin(values)
    return Interval(mean, None, None) if margin is None else Interval(mean, mean - margin, mean + margin)


def positive_interval(values: Floats) -> Interval:
    """For values such as KL, which are never negative and have a long tail: symmetric in the logarithm."""
    mean, margin = float(values.mean()), _margin(values)
    if margin is None:
        return Interval(mean, None, None)
    factor = math.exp(margin / mean) if mean else 1.0
    return Interval(mean, mean / factor, mean * factor)


def share_interval(hits: Floats) -> Interval:
    """For zeros and ones: Clopper and Pearson's, for as many independent tokens as give the same error."""
    from scipy.special import betaincinv

    share, error = float(hits.mean()), standard_error(hits)
    n_effective = min(share * (1 - share) / error**2, len(hits)) if error else len(hits)
    n_hits, n_misses = share * n_effective, (1 - share) * n_effective
    low = float(betaincinv(n_hits, n_misses + 1, _TAIL)) if n_hits else 0.0
    high = float(betaincinv(n_hits + 1, n_misses, 1 - _TAIL)) if n_misses else 1.0
    return Interval(share, low, high)


def _n_blocks(values: Floats) -> int:
    return min(math.isqrt(len(values)), _MAX_BLOCKS)


def _block_error(values: Floats, n_blocks: int) -> float:
    scatter = sum(float(block.sum()) ** 2 for block in np.array_split(values - values.mean(), n_blocks))
    return math.sqrt(scatter * n_blocks / (n_blocks - 1)) / len(values)


def _margin(values: Floats) -> float | None:
    """Half the width of the 95% interval by Student's t, from many blocks or a few, whichever is wider."""
    from scipy.special import stdtrit

    n_blocks = _n_blocks(values)
    if n_blocks < 2:
        return None
    counts = (n_blocks, min(n_blocks, _FEW_BLOCKS))
    return max(_block_error(values, count) * float(stdtrit(count - 1, 1 - _TAIL)) for count in counts)
