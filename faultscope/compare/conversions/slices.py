"""Changes that are confined to whole experts, or to the rows of some tokens."""

import math
from collections import defaultdict

import numpy as np

from faultscope.base.arrays import Flags, Indices, Singles
from faultscope.compare.conversions.ends import Ends, ends_of, squared_distances
from faultscope.compare.conversions.records import ChangedExperts, ChangedSlices, ChangedTokenRows, SliceState
from faultscope.compare.records import Which
from faultscope.compare.sample import GROUP, TensorPair, rounding_limit, rounding_noise, same_origin
from faultscope.compare.values import Gap
from faultscope.layout.bitmap.roles import holds_experts
from faultscope.layout.container.model import EMBEDDING, HEAD

MAX_SLICES = 1024
_SLICES_SAMPLED = 32
# Rows this much smaller than the usual one, as untrained ones are, may round to anything.
_NEGLIGIBLE_SIZE = 0.05

State = tuple[SliceState, Which | None, int | None]
"""With the side that it describes, and the slice that is copied."""


def changed_slices(pair: TensorPair, gap: Gap, *, widespread: bool) -> list[ChangedSlices]:
    """The experts or token rows that changed, if they account for the whole difference."""
    tensor, of_experts = pair.ours, holds_experts(pair.ours)
    n_slices = tensor.shape[-1] if of_experts else tensor.n_rows
    sliced = n_slices <= MAX_SLICES if of_experts else tensor.name in (EMBEDDING, HEAD)
    if not sliced or n_slices < 2 or tensor.n_weights < GROUP * n_slices:
        return []
    ours, theirs = ends_of(pair, n_slices)
    distances, sizes = _distances_and_sizes(ours, theirs)
    if not np.isfinite(distances).all():
        return []
    changed = _rewritten(pair, gap, distances)
    if changed is None and widespread:
        changed = _beyond_rounding(pair, ours, theirs, distances, sizes)
    if changed is None or (not of_experts and len(changed) > min(MAX_SLICES, n_slices / 2)):
        return []
    groups = _by_state(pair, ours, theirs, changed, np.arange(n_slices) if of_experts else changed)
    if len(changed) == n_slices and ("moved", None, None) not in groups:
        return []
    # A hole in a download leaves slices that are partly zero beside those that are wholly so.
    zeros = {index for (state, _, _), indices in groups.items() if state == "zero" for index in indices}
    if any(index - 1 in zeros or index + 1 in zeros for index in groups.get(("other", None, None), ())):
        return []
    record = ChangedExperts if of_experts else ChangedTokenRows
    return [record(tensor.name, indices, *state) for state, indices in groups.items()]


def _distances_and_sizes(ours: Ends, theirs: Ends) -> tuple[Singles, Singles]:
    """For each end of each slice: the norm of the difference, and the larger of the two norms."""

    def norms(ends: Singles) -> Singles:
        squares: Singles = np.einsum("ijk,ijk->ij", ends, ends)
        return np.sqrt(squares)

    distances, sizes = [], []
    with np.errstate(all="ignore"):
        for left, right in zip(ours.pieces(), theirs.pieces(), strict=True):
            distances.append(norms(left - right))
            sizes.append(np.maximum(norms(left), norms(right)))
    return np.concatenate(distances), np.concatenate(sizes)


def _whole_slices(flagged_ends: Flags) -> Indices | None:
    """The slices flagged at both ends. None if a change starts or stops inside one, as damage does."""
    first, last = flagged_ends.T
    return np.flatnonzero(first) if first.any() and np.array_equal(first, last) else None


def _rewritten(pair: TensorPair, gap: Gap, distances: Singles) -> Indices | None:
    """The slices that hold every differing block, if all others are the same bytes."""
    changed = _whole_slices(distances > 0)
    if (
        changed is None
        or pair.ours.type != pair.theirs.type
        or gap.same_origin
        or len(changed) == len(distances)
    ):
        return None
    share = len(changed) / len(distances)
    most_blocks = 0.95 <= gap.n_blocks / round(share * pair.ours.n_blocks) <= 1
    return changed if most_blocks and gap.n_bytes >= share * pair.ours.n_bytes / 4 else None


def _beyond_rounding(
    pair: TensorPair, ours: Ends, theirs: Ends, distances: Singles, sizes: Singles
) -> Indices | None:
    """The slices that are far apart, if the others are roundings of the same weights."""
    floor = _NEGLIGIBLE_SIZE * np.median(sizes)
    limit = min(2 * rounding_noise(pair.types), rounding_limit(pair.types))
    far = (distances > np.maximum(limit * sizes, floor)).all(axis=1)

    def rounded(chosen: Flags) -> bool:
        indices = np.flatnonzero(chosen)
        sampled = indices[:: math.ceil(len(indices) / _SLICES_SAMPLED)]
        return same_origin(ours.at(sampled), theirs.at(sampled), pair.types)

    # A pass through fewer bits also leaves some slices further apart than their types would.
    if not far.any() or rounded(far):
        return None
    return np.flatnonzero(far) if far.all() or rounded(~far) else None


def _by_state(
    pair: TensorPair, ours: Ends, theirs: Ends, changed: Indices, candidates: Indices
) -> dict[State, list[int]]:
    """Group the changed slices by what became of them.

    `candidates` are all that one may copy or stand for.
    """
    in_a, in_b = ours.at(candidates), theirs.at(candidates)
    noise = rounding_noise(pair.types)

    def alike(left: Singles, right: Singles) -> Flags:
        squared_sizes: Singles = np.einsum("ijk,ijk->i", left, left)
        return squared_distances(left, right) <= noise**2 * squared_sizes[:, None]

    within_a, within_b, b_to_a = alike(in_a, in_a), alike(in_b, in_b), alike(in_b, in_a)
    is_changed = np.isin(candidates, changed)

    def original(twins: Flags) -> int:
        unchanged = twins & ~is_changed
        return int(candidates[np.argmax(unchanged if unchanged.any() else twins)])

    def state(place: int) -> State:
        if not in_b[place].any():
            return "zero", "b", None
        if not in_a[place].any():
            return "zero", "a", None
        if (within_b[place] & ~within_a[place]).any():
            return "copy", "b", original(within_b[place])
        if (within_a[place] & ~within_b[place]).any():
            return "copy", "a", original(within_a[place])
        if b_to_a[place].any() and not b_to_a[place, place]:
            return "moved", None, None
        return "other", None, None

    groups = defaultdict(list)
    for place in np.flatnonzero(is_changed).tolist():
        groups[state(place)].append(int(candidates[place]))
    return groups
