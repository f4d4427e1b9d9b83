"""Places where two tensors are no roundings of the same weights. Every weight is looked at.

A sample tells another model from another rounding, but one damaged block in a million can ruin a model too.
So each group of adjacent weights is held to two things that rounding keeps:

- Order. Two weights that share a scale never swap. That finds garbled codes, edits and flipped signs.
- Size. The misfit of groups x and y is 1 - x.y / max(x.x, y.y). It is near 0 for a rounding, 0.5 for a scale
  that doubled or halved, and 1 for zeros.

An importance matrix loosens the second. It fits a scale to the one weight that matters, which can halve the
others or clip an outlier. So the misfits that it could have caused are counted apart. No type and no fit
keeps a group's pattern and changes its size more than threefold, so that always counts.
"""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Flags, Singles
from faultscope.compare.sample import GROUP, on_grid, rounding_limit, rounding_noise
from faultscope.layout.container import Tensor
from faultscope.layout.quants import GgmlType

_GROUP_WEIGHTS = 32
_WIDEST_BLOCK = 256
# The limit lies between these. The last is what a binary type may lose of a block with one giant weight.
_LIMITS = (0.15, 0.995)
# How many times its usual error a tensor may be off in one group, if it came through a coarser type.
_SPREAD = 3
# What an importance matrix stays under: for a whole group, and where it only clips a few weights.
_FITTED_MISFIT, _CLIPPED_MISFIT = 0.85, 0.98
# A fitted scale is a half to three halves of the plain one, so two of them lie at most threefold apart.
_MULTIPLE_FACTOR = 3.3
# The cosine of a kept pattern. A fit can shift a small group, while a coarse type that shrinks a whole block
# keeps a cosine of only 1 over that factor.
_GROUP_COSINE, _BLOCK_COSINE = 0.9, 0.45
# Sub-scales have few bits, so a group is also off by this share of the limit times the largest in its block.
_SUB_SCALE_SHARE = 0.5
# Smaller weights may round to anything, since their scale underflows: in Q6_K, and much sooner in NVFP4.
_LEAST_ERROR, _LEAST_NVFP4_ERROR = 2.0**-12, 2.0**-6


@dataclass
class Strays:
    """The groups of a pair of tensors that are no roundings of each other."""

    share: float = 0.0
    """Of all groups."""
    first_row: int | None = None
    resized: bool = False
    """Whether any is of another size, which light training doesn't cause."""
    zeroed: set[str] = field(default_factory=set)
    """The sides, A or B, on which some are all zero."""


class StraySearch:
    """Finds the stray groups of two tensors, which it takes piece by piece, in order."""

    def __init__(self, tensor: Tensor, other_type: GgmlType, samples: tuple[Singles, Singles]) -> None:
        self._tensor, self._n_weights_seen = tensor, 0
        types = tensor.type, other_type
        self._ordered = not any(map(on_grid, types))
        has_nvfp4 = any(kind.name == "NVFP4" for kind in types)
        self._least_error = _LEAST_NVFP4_ERROR if has_nvfp4 else _LEAST_ERROR
        usual_error, noise = _usual_error(*samples), rounding_noise(types)
        self._requantized = usual_error > noise
        if self._ordered and rounding_limit(types) <= 0.5:
            self._group_weights, self._cosine = _GROUP_WEIGHTS, _GROUP_COSINE
            limit = max(noise, _SPREAD * usual_error)
        else:
            self._group_weights, self._cosine = _WIDEST_BLOCK, _BLOCK_COSINE
            limit = 2 * rounding_limit(types)
        self._limit = float(np.clip(limit, *_LIMITS))
        self._sure, self._all = Strays(), Strays()
        self._looks_fitted = False

    def add(self, piece_a: Singles, piece_b: Singles) -> None:
        ours, theirs = _grouped(piece_a, self._group_weights), _grouped(piece_b, self._group_weights)
        with np.errstate(all="ignore"):
            resized, fitted = self._resized(ours, theirs)
            swapped = _swapped(ours, theirs) if self._ordered else resized[:0]
        for strays, groups in ((self._all, resized), (self._sure, resized[~fitted])):
            if len(found := np.union1d(groups, swapped)):
                strays.share += len(found) * self._group_weights / self._tensor.n_weights
                strays.resized |= bool(len(groups))
                sides = {"A": ours[groups], "B": theirs[groups]}
                strays.zeroed |= {name for name, side in sides.items() if not side.any(axis=1).all()}
                if strays.first_row is None:
                    first_weight = self._n_weights_seen + int(found[0]) * self._group_weights
                    strays.first_row = first_weight // self._tensor.shape[0]
        self._n_weights_seen += piece_a.size

    def result(self, may_be_weighted: Callable[[], bool]) -> Strays:
        # Requantizing erases the marks of an importance matrix.
        if self._looks_fitted and (self._requantized or may_be_weighted()):
            return self._sure
        return self._all

    def _resized(self, ours: Singles, theirs: Singles) -> tuple[NDArray[np.intp], Flags]:
        """The groups whose misfit is past the limit, and for each whether fitting could explain it."""
        in_a, in_b = _dots(ours, ours), _dots(theirs, theirs)
        shared, larger, smaller = _dots(ours, theirs), np.maximum(in_a, in_b), np.minimum(in_a, in_b)
        misfits = np.where(np.isfinite(in_a + in_b), 1 - shared / larger, 1)
        multiples = (larger > _MULTIPLE_FACTOR**2 * smaller) & (shared > self._cosine * np.sqrt(in_a * in_b))
        groups = np.flatnonzero((misfits > self._limit) | multiples)
        if not len(groups):
            return groups, np.zeros(0, bool)
        x, y, misfits = ours[groups], theirs[groups], misfits[groups]
        errors = np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, np.abs(x - y))
        slight = errors.max(axis=1) <= self._least_error
        if self._group_weights < _WIDEST_BLOCK:
            per_block = _WIDEST_BLOCK // self._group_weights
            sizes = np.nan_to_num(np.sqrt(np.fmin(in_a, in_b)), posinf=0).reshape(-1, per_block)
            largest = sizes[groups // per_block].max(axis=1)
            slight |= np.sqrt(_dots(errors, errors)) <= _SUB_SCALE_SHARE * self._limit * largest
        clipped = (errors > errors.max(axis=1, keepdims=True) / 8).sum(axis=1) <= self._group_weights // 8
        slight |= clipped & (misfits <= self._limit)
        fitted = np.where(clipped, misfits < _CLIPPED_MISFIT, (misfits < _FITTED_MISFIT) & ~multiples[groups])
        # Fitting works on whole columns, so where it rescales one group far it rescales others a little.
        self._looks_fitted |= bool((~slight & fitted & (clipped | (misfits < _SPREAD * self._limit))).any())
        return groups[~slight], fitted[~slight]


def _usual_error(sample_a: Singles, sample_b: Singles) -> float:
    ours, theirs = _grouped(sample_a, _GROUP_WEIGHTS), _grouped(sample_b, _GROUP_WEIGHTS)
    with np.errstate(all="ignore"):
        errors = np.sqrt(_dots(ours - theirs, ours - theirs) / _dots(ours, ours))
    errors = errors[np.isfinite(errors)]
    return float(np.median(errors)) if len(errors) else 0.0


def _swapped(ours: Singles, theirs: Singles) -> NDArray[np.intp]:
    """The groups in which neighbours changed their order. All pairs would take eight times as long."""
    steps = np.diff(ours.ravel())
    steps *= np.diff(theirs.ravel())
    steps[GROUP - 1 :: GROUP] = 0
    return np.flatnonzero(steps < 0) // len(ours[0])


def _grouped(weights: Singles, n_weights: int) -> Singles:
    """The weights in groups of `n_weights`. Zeros fill the last block."""
    flat = weights.ravel()
    if n_missing := -flat.size % _WIDEST_BLOCK:
        flat = np.pad(flat, (0, n_missing))
    return flat.reshape(-1, n_weights)


def _dots(left: Singles, right: Singles) -> Singles:
    dots: Singles = np.einsum("ij,ij->i", left, right)
    return dots
