"""The order in which parity restores a strand's damaged sectors. It follows from their places alone.

A fold's parity restores its damaged rows if they are few enough, and a row restores the one damaged sector in
it. Each sector that is restored may leave another alone in its row of the other fold.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from faultscope.integrity.seal.crc import double_flip, syndromes_of
from faultscope.integrity.seal.geometry import FOLDS, MAX_PARITY, Geometry
from faultscope.layout.container.overlay import Changes

# Past this, even sectors that hold only two flips each would take long to try, for little hope.
_MAX_DAMAGED = 4 * MAX_PARITY


class Step(NamedTuple):
    fold_rows: int
    """Names the fold, by its number of rows."""
    damaged_rows: list[int]
    places: list[int]
    """The sectors that are alone in their rows, counted within the strand."""


class PeelingPlan(NamedTuple):
    pairs: dict[int, list[int]]
    """Sectors that are first taken to hold just these two flips."""
    steps: list[Step]


def plan_for(places: Collection[int], parity: int, pair_at: Callable[[int], list[int]]) -> PeelingPlan | None:
    """None if parity is not enough. `pair_at` gives the two flips that would explain a sector, or none."""
    if len(places) > _MAX_DAMAGED:
        return None
    left, plan = set(places), PeelingPlan({}, [])
    pairs = ((place, bits) for place in sorted(places) if place in left and (bits := pair_at(place)))
    while left:
        if step := _next_step(left, parity):
            plan.steps.append(step)
            left.difference_update(step.places)
        # Heavier damage can pass for a pair, so one is believed only when parity is stuck.
        elif pair := next(pairs, None):
            plan.pairs.update([pair])
            left.remove(pair[0])
        else:
            return None
    return plan


def _next_step(left: set[int], parity: int) -> Step | None:
    for n_rows in FOLDS:
        members = Counter(place % n_rows for place in left)
        alone = [place for place in left if members[place % n_rows] == 1]
        if alone and len(members) <= parity:
            return Step(n_rows, list(members), alone)
    return None


def mends(geometry: Geometry, changes: Changes) -> bool:
    """Whether a seal of this geometry would undo these changes, barring a misleading checksum."""
    size = geometry.sector_bytes
    if not len(changes.offsets) or changes.offsets[-1] - changes.offsets[0] < geometry.burst_bytes:
        return True
    sectors, which = np.unique(changes.offsets // size, return_inverse=True)
    n_flips = np.bincount(which, np.bitwise_count(changes.masks))
    strands: dict[tuple[int, int], dict[int, int]] = defaultdict(dict)
    for sector in sectors[n_flips > 1].tolist():
        stripe, index = divmod(sector, geometry.stripe_sectors)
        strands[stripe, index % geometry.strands][index // geometry.strands] = sector

    def mends_strand(sector_at: dict[int, int]) -> bool:
        def pair_at(place: int) -> list[int]:
            error = changes.patched(bytes(size), sector_at[place] * size)
            is_pair = np.bitwise_count(error).sum() == 2
            return double_flip(int(syndromes_of(error[None])[0]), size) if is_pair else []

        return plan_for(sector_at, geometry.parity, pair_at) is not None

    return all(map(mends_strand, strands.values()))
