"""How many passes a run should take if the predictions are right."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faultscope.campaign.analysis.interval import Strata, sampled_count
from faultscope.campaign.analysis.schedule import FIRST_PLANTINGS, FIRST_POOLS, FIRST_TRIALS
from faultscope.campaign.analysis.screens import FIRST_POOL, MAX_POOL, PARTS, planting_sizes
from faultscope.campaign.design.allocation import bits_a_trial
from faultscope.campaign.design.sampler import stratified_draws, stratum_starts
from faultscope.campaign.design.strata import DesignCell
from faultscope.campaign.spec import Spec
from faultscope.campaign.store.evidence import SCREENS

# The single trials' part of the interval's width. The screens have the rest.
_TRIALS_WIDTH = 0.85
# For each screen: the pools that it is likely to settle on, and the bits that it then clears with a pass.
_POOL_SIZES = dict(zip(SCREENS, (MAX_POOL, FIRST_POOL), strict=True))
_BITS_A_PASS = dict(zip(SCREENS, (MAX_POOL, PARTS), strict=True))
_SCOUTS = 12


class Forecast(NamedTuple):
    trials: int
    other_passes: int
    plantings: int
    """How many of those hold a planted fault."""


def forecast_passes(cells: Sequence[DesignCell], spec: Spec) -> Forecast:
    precision, max_passes = spec.precision, spec.budget
    assert precision
    population = np.array([cell.population for cell in cells], np.float64)
    failures = population * [cell.expected for cell in cells]
    weight = bits_a_trial(float(failures.sum()), precision)
    other_passes = plantings = 0
    for name in SCREENS:
        if n_bits := sum(cell.population for cell in cells if cell.evidence == name):
            # The miss rate's bound about doubles the bits that a screen must clear.
            n_pools = FIRST_POOLS + math.ceil(min(2 * n_bits / weight, n_bits) / _BITS_A_PASS[name])
            other_passes += n_pools + _SCOUTS // 2
            plantings += FIRST_PLANTINGS * len(planting_sizes(_POOL_SIZES[name]))
    other_passes = min(other_passes + plantings, max(max_passes - FIRST_TRIALS, 0))

    limit = min(max_passes - other_passes, int(population.sum()))
    order, drawn, cuts = stratified_draws(cells, spec.seed), np.zeros(len(cells)), set()
    n_trials = 0
    while n_trials < limit:
        n_more = min(max(n_trials // 10, 1) if n_trials else FIRST_TRIALS, limit - n_trials)
        for draw in itertools.islice(order, n_more):
            drawn[draw.cell] += 1
            cuts.add(draw.cut)
        n_trials += n_more
        starts = stratum_starts(cuts)
        size, n_drawn, n_hard = (np.add.reduceat(each, starts) for each in (population, drawn, failures))
        uncovered = np.array([cells[first].evidence is None for first in starts])
        count = sampled_count(Strata(size, n_drawn, n_drawn * n_hard / size).only(uncovered))
        if count.width <= _TRIALS_WIDTH * 2 * precision * failures.sum():
            break
    return Forecast(n_trials, other_passes, min(plantings, other_passes))
