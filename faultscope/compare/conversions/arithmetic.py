"""Steps that change every weight by one rule: adding a constant, multiplying by one, or overflowing."""

import math

import numpy as np

from faultscope.compare.conversions.records import Overflowed, Rescaled, Shifted
from faultscope.compare.records import Which
from faultscope.compare.sample import BF16_ERROR, GROUP, TensorPair, relative_gap, rounding_noise, same_origin
from faultscope.compare.values import Gap, Samples, decoded_pieces

_F16_MAX = float(np.finfo(np.float16).max)
_LARGEST_F16_ROUNDING = 16
# An offset must be this many times the spread that is left without it.
_CLEAR_OFFSET = 5


def shifted(pair: TensorPair, samples: Samples) -> Shifted | None:
    ours, theirs = samples
    with np.errstate(all="ignore"):
        differences = theirs - ours
        offset, spread = float(differences.mean()), float(differences.std())
        variation = min(float(ours.std()), float(theirs.std()))
    if len(ours) < GROUP or not abs(offset) > _CLEAR_OFFSET * spread:
        return None
    # A tensor filled with one large value also lies nearly a constant away, but has lost its variation.
    if spread > variation / 2:
        return None
    size = float(max(np.linalg.norm(ours), np.linalg.norm(theirs))) / math.sqrt(len(ours))
    # A vector of one value keeps one value when it is rounded, too.
    if spread > rounding_noise(pair.types) * size or (not spread and abs(offset) <= BF16_ERROR * size):
        return None
    return Shifted(pair.ours.name, offset)


def rescaled(pair: TensorPair, samples: Samples) -> Rescaled | None:
    ours, theirs = samples
    with np.errstate(all="ignore"):
        factor = float(np.sign(ours @ theirs) * np.linalg.norm(theirs) / np.linalg.norm(ours))
        scaled = ours * np.float32(factor)
    left_over = relative_gap(scaled, theirs)
    if len(ours) < GROUP or not left_over <= rounding_noise(pair.types):
        return None
    # Rounding changes the norm too, though by much less than half of its own error.
    if factor > 0 and abs(math.log(factor)) <= max(left_over / 2, BF16_ERROR):
        return None
    return Rescaled(pair.ours.name, factor) if same_origin(scaled, theirs, pair.types) else None


def overflowed(pair: TensorPair, gap: Gap) -> Overflowed | None:
    if gap.max_error <= _LARGEST_F16_ROUNDING:
        return None
    return _lost_in(pair, "b") or _lost_in(pair, "a")


def _lost_in(pair: TensorPair, side: Which) -> Overflowed | None:
    n_infinite, n_clamped, largest = 0, 0, 0.0
    for ours, theirs in decoded_pieces(pair):
        narrow, wide = (ours, theirs) if side == "a" else (theirs, ours)
        narrow, wide = np.abs(narrow.ravel()), np.abs(wide.ravel())
        too_large = np.isfinite(wide) & (wide > _F16_MAX)
        n_infinite += int(np.count_nonzero(too_large & ~np.isfinite(narrow)))
        n_clamped += int(np.count_nonzero(too_large & (narrow == _F16_MAX)))
        largest = max(largest, float(wide[too_large].max(initial=0)))
    if not n_infinite and not n_clamped:
        return None
    return Overflowed(pair.ours.name, side, n_infinite, n_clamped, largest)
