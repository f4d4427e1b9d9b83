"""Choosing a type for each tensor, so that the sum of their KLs is least within a size.

A tensor's KL grows about as the squared error of its products, so one measurement predicts it for every type.
The choices on which much depends, or which lie far from any measurement, are measured, and the choice is made
again. The harm at the first token can't be predicted. So a type is taken to do none until it has been tried,
which tries the types of a tensor that has such harm from the cheapest up.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from faultscope.attribution.harm import Harm
from faultscope.attribution.search import Group
from faultscope.base.errors import EngineError
from faultscope.base.progress import progress_bar
from faultscope.layout.quants import GgmlType
from faultscope.llamacpp.process import Worker

_ROUNDS = 16
# A choice that is predicted to cause less of the recipe's KL than this isn't worth a run.
_NEGLIGIBLE_SHARE = 0.001
# Above that, it is if its error is this many times the one that was observed, or a large share is at stake.
_FAR_RATIO = 8
# That is a few times the average unit's share, within these limits.
_LARGE_MULTIPLE, _LARGE_SHARE_LIMITS = 3, (0.03, 0.1)
# The harm at the first token is hard to predict, so a far smaller share of that is worth a run.
_LARGE_SHARE_AT_FIRST = 0.003
# The KL that stands for logits that are not finite. No model that works comes near it.
_RUINOUS_KL = 100.0
# The solver's tolerance could overstep its limit by this share.
_SIZE_TOLERANCE = 2e-6


class Observation(NamedTuple):
    type: GgmlType
    error: float
    harm: Harm


@dataclass
class Unit:
    """Tensors that get one type: usually one tensor, or several of a role if the budget is short."""

    names: Group
    n_bytes: dict[GgmlType, int]
    errors: dict[GgmlType, float]
    """The squared error of the products, for each type that it may take."""
    in_model: Observation | None = None
    """Of the model's own tensors, which may have been made in another way."""
    measured: dict[GgmlType, Harm] = field(default_factory=dict)

    @property
    def observations(self) -> list[Observation]:
        tried = [Observation(kind, self.errors[kind], harm) for kind, harm in self.measured.items()]
        return [*tried, self.in_model] if self.in_model else tried

    def nearest(self, ggml_type: GgmlType) -> Observation | None:
        """The observation that is most like a type. One without error needs none."""
        error = self.errors[ggml_type]

        def distance(seen: Observation) -> tuple[bool, float]:
            # ggml rounds activations in blocks as long as the weights' own.
            other_blocks = seen.type.layout.n_weights != ggml_type.layout.n_weights
            return other_blocks, abs(math.log(seen.error / error))

        return min(self.observations, key=distance, default=None) if error else None

    def predicted(self, ggml_type: GgmlType, *, hopeful: bool) -> float:
        """A type's KL. If `hopeful`, one that has not been tried does no harm at the first token."""
        seen = self.nearest(ggml_type)
        if not seen:
            return 0.0
        harm = self.measured.get(ggml_type) or seen.harm.times(self.errors[ggml_type] / seen.error)
        return min(harm.later if hopeful and ggml_type not in self.measured else harm.kl, _RUINOUS_KL)

    def is_doubtful(self, ggml_type: GgmlType, total_kl: float, n_units: int) -> bool:
        """Whether a type is worth a run, as part of a recipe with that KL and that many units."""
        nearest, error = self.nearest(ggml_type), self.errors[ggml_type]
        if ggml_type in self.measured or not nearest:
            return False
        feared = max(seen.harm.at_first * max(error / seen.error, 1) for seen in self.observations)
        if feared > _LARGE_SHARE_AT_FIRST * total_kl:
            return True
        kl = self.predicted(ggml_type, hopeful=True)
        if kl <= _NEGLIGIBLE_SHARE * total_kl:
            return False
        large_share = float(np.clip(_LARGE_MULTIPLE / n_units, *_LARGE_SHARE_LIMITS))
        return max(kl, nearest.harm.later) > large_share * total_kl or error > _FAR_RATIO * nearest.error


def fit_types(
    units: Sequence[Unit], sizes: Sequence[int], budget: int, measure: Callable[[Group, GgmlType], Harm]
) -> tuple[list[list[GgmlType]], int]:
    """For each size in bytes, each unit's type; and the runs taken, which all the sizes share.

    The units' smallest types must fit every size.
    """
    n_runs = 0
    # The solver prints on standard output whatever it is told, which in a worker reaches nobody.
    with Worker() as solver, progress_bar("trying types", total=budget, unit="run") as bar:

        def solve(options: Sequence[Sequence[GgmlType]], n_bytes: int, *, hopeful: bool) -> list[GgmlType]:
            return solver.call(_cheapest, units, options, n_bytes, hopeful)

        def try_out(choices: Sequence[tuple[Unit, GgmlType]]) -> None:
            nonlocal n_runs
            for unit, ggml_type in choices:
                unit.measured[ggml_type] = measure(unit.names, ggml_type)
                n_runs += 1
                bar.update()

        unknown = [unit for unit in units if unit.in_model is None and any(unit.errors.values())]
        try_out([(unit, _middle_type(unit)) for unit in unknown])
        for _ in range(_ROUNDS):
            all_types = [list(unit.errors) for unit in units]
            ladder = [solve(all_types, n_bytes, hopeful=n_runs < budget) for n_bytes in sizes]
            doubtful = _doubtful(units, ladder)[: max(budget - n_runs + 1, 0) // 2]
            if not doubtful:
                return ladder, n_runs
            try_out(doubtful)
        # A fresh guess could no longer be checked, so the last choice is among those that have been made.
        known = [
            [kind for kind in unit.errors if kind in own or kind in unit.measured]
            for unit, *own in zip(units, *ladder, strict=True)
        ]
        return [solve(known, n_bytes, hopeful=False) for n_bytes in sizes], n_runs


def _middle_type(unit: Unit) -> GgmlType:
    lossy = sorted((kind for kind, error in unit.errors.items() if error), key=unit.n_bytes.__getitem__)
    return lossy[len(lossy) // 2]


def _doubtful(units: Sequence[Unit], ladder: Sequence[Sequence[GgmlType]]) -> list[tuple[Unit, GgmlType]]:
    """The guesses that are worth a run. First come those with the largest shares of their recipes' KLs."""
    shares: dict[tuple[int, GgmlType], float] = defaultdict(float)
    for chosen in ladder:
        kls = [unit.predicted(kind, hopeful=True) for unit, kind in zip(units, chosen, strict=True)]
        total = sum(kls)
        for index, (unit, kind) in enumerate(zip(units, chosen, strict=True)):
            if total and unit.is_doubtful(kind, total, len(units)):
                shares[index, kind] += unit.predicted(kind, hopeful=False) / total
    return [(units[index], kind) for index, kind in sorted(shares, key=shares.__getitem__, reverse=True)]


def _cheapest(
    units: Sequence[Unit], options: Sequence[Sequence[GgmlType]], n_bytes: int, hopeful: bool
) -> list[GgmlType]:
    """A multiple-choice knapsack: one option for each unit, with the least predicted KL."""
    from scipy.optimize import Bounds, LinearConstraint, milp
    from scipy.sparse import csr_array

    smallest = [min(kinds, key=unit.n_bytes.__getitem__) for unit, kinds in zip(units, options, strict=True)]
    spare_bytes = n_bytes - sum(unit.n_bytes[kind] for unit, kind in zip(units, smallest, strict=True))
    if not units or spare_bytes <= 0:
        return smallest
    choices = [(index, kind) for index, kinds in enumerate(options) for kind in kinds]
    kls = np.array([units[index].predicted(kind, hopeful=hopeful) for index, kind in choices])
    added = np.array(
        [units[index].n_bytes[kind] - units[index].n_bytes[smallest[index]] for index, kind in choices]
    )
    one_each = csr_array((np.ones(len(choices)), ([index for index, _ in choices], np.arange(len(choices)))))
    solution = milp(
        kls / (np.median(kls[kls > 0]) if kls.any() else 1.0),
        integrality=1,
        bounds=Bounds(0, 1),
        constraints=[
            LinearConstraint(one_each, 1, 1),
            LinearConstraint(added / float(spare_bytes), ub=1 - _SIZE_TOLERANCE),
        ],
        options={"mip_rel_gap": 0.002, "node_limit": 2000},
    )
    if solution.x is None:
        raise EngineError(f"No recipe was found: {solution.message}")
    return [kind for (_, kind), taken in zip(choices, solution.x, strict=True) if taken > 0.5]
