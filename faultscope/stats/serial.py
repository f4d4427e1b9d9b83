"""Errors of means over the tokens of a text, where neighbours are alike.

Tokens of one sentence or one topic drift together, so an error that takes them as independent is too small.
This is the method of batch means: the text is cut into a few long segments, whose means are nearly
independent, and the error comes from how those scatter.
"""

import math

import numpy as np

from faultscope.base.arrays import Floats
from faultscope.stats.interval import TAIL, Interval, clopper_pearson

# With more segments the error is hardly better known, and shorter segments would resemble each other again.
_MAX_SEGMENTS = 16
# Whole passages can favour one file, which only segments this long show.
_FEW_SEGMENTS = 4


def standard_error(values: Floats) -> float | None:
    """The error of the mean of values in the text's order. None for fewer than four."""
    return _segment_error(values, _n_segments(values)) if _n_segments(values) > 1 else None


def mean_interval(values: Floats) -> Interval:
    mean, margin = float(values.mean()), _margin(values)
    return Interval(mean, None, None) if margin is None else Interval(mean, mean - margin, mean + margin)


def positive_interval(values: Floats) -> Interval:
    """The mean of values such as KL, which have a long tail, with limits symmetric in the logarithm."""
    mean, margin = float(values.mean()), _margin(values)
    if margin is None:
        return Interval(mean, None, None)
    factor = math.exp(margin / mean) if mean else 1.0
    return Interval(mean, mean / factor, mean * factor)


def share_interval(hits: Floats) -> Interval:
    """The share of ones, with the exact limits for as many independent tokens as give the same error."""
    share, error = float(hits.mean()), standard_error(hits)
    n_effective = min(share * (1 - share) / error**2, len(hits)) if error else len(hits)
    return Interval(share, *clopper_pearson(share * n_effective, (1 - share) * n_effective))


def _n_segments(values: Floats) -> int:
    return min(math.isqrt(len(values)), _MAX_SEGMENTS)


def _segment_error(values: Floats, n_segments: int) -> float:
    scatter = sum(float(segment.sum()) ** 2 for segment in np.array_split(values - values.mean(), n_segments))
    return math.sqrt(scatter * n_segments / (n_segments - 1)) / len(values)


def _margin(values: Floats) -> float | None:
    """Half the width of the 95% interval by Student's t, from many segments or a few, whichever is wider."""
    from scipy.special import stdtrit

    n_segments = _n_segments(values)
    if n_segments < 2:
        return None
    counts = (n_segments, min(n_segments, _FEW_SEGMENTS))
    return max(_segment_error(values, count) * float(stdtrit(count - 1, 1 - TAIL)) for count in counts)
