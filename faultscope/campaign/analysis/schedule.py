"""What a run does next, and when it stops.

Each step follows from the stored evidence alone, so no restart and no number of workers can change a run.
Without screens the only step is to run single trials. Once every screen has pools and planted faults, the
next step is the one that should narrow the interval most for its cost.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from faultscope.campaign.analysis.estimator import SINGLE_TRIALS, Estimator
from faultscope.campaign.analysis.interval import HardCount, sampled_count, screened_count, total
from faultscope.campaign.analysis.screens import MAX_POOL, BitPool, Screen, planting_sizes
from faultscope.campaign.design.populations import population_of
from faultscope.campaign.spec import PRECISION_TRIALS
from faultscope.campaign.store.evidence import SCREENS, Abandonment, Goal
from faultscope.stats.interval import exact_rate

FIRST_TRIALS = 64
FIRST_POOLS = 3
FIRST_PLANTINGS = 6
BORDERLINE_NATS = math.log(4)
"""A hard failure under this is borderline."""

_BORDERLINE_WANTED = 3
_SCOUTS_A_STEP, _SCOUTS_FOR_BORDERLINE = 6, 18
# If no suspect is a hard failure, this many single trials may still find one to plant.
_TRIALS_TO_FIND_A_FAILURE = 512
# A step is stored whole or not at all, so this is the most that a kill can lose.
_MAX_STEP_PASSES = 256
_LEAST_GROWTH, _MOST_GROWTH = 1.1, 2.0
# A single trial replays about this much of a pass.
_TRIAL_COST = 0.6


class RunTrials(NamedTuple):
    limit: int
    precision: float | None = None
    """They stop early once they alone give the rates to this."""


class RunPools(NamedTuple):
    pools: list[tuple[Screen, BitPool]]


class Plant(NamedTuple):
    screen: Screen
    sites: list[int]


class Scout(NamedTuple):
    sites: list[int]


NextStep = Goal | Abandonment | RunTrials | RunPools | Plant | Scout


class _Candidate(NamedTuple):
    """A step, and the count that one kind of evidence should give after it."""

    step: NextStep
    kind: str
    after: HardCount
    cost: float


def pass_limit(estimator: Estimator) -> int:
    """The most passes that a model gets. Single trials alone also end when every place has had one."""
    spec = estimator.table.spec
    return spec.budget if estimator.survey else population_of(spec).trial_limit(estimator.cells)


def next_step(estimator: Estimator) -> NextStep | None:
    """Choose a step, unless the precision is reached, the passes are spent, or every bit is accounted for.

    The cap only cuts a run short, so with a higher one it goes on as if it had never stopped.
    """
    precision, max_passes = estimator.table.spec.precision, pass_limit(estimator)
    room = max_passes - estimator.n_passes
    if room <= 0:
        return None
    if not (estimator.survey and precision):
        suffice = precision and estimator.stopping_rule(max_passes, precision).done
        return None if suffice else RunTrials(max_passes, precision)
    if estimator.n_trials < estimator.goal:
        return RunTrials(min(estimator.goal, estimator.n_trials + room))
    if waiting := [
        (screen, pool) for screen in estimator.screens.values() for pool in sorted(screen.waiting)
    ]:
        return RunPools(waiting[: min(room, _MAX_STEP_PASSES)])
    step = _new_step(estimator, precision)
    return step if step and _n_passes(step) <= room else None


def _n_passes(step: NextStep) -> int:
    match step:
        case RunPools(pools):
            return len(pools)
        case Plant(screen, sites):
            return len(sites) * len(planting_sizes(screen.largest_pool))
        case Scout(sites):
            return len(sites)
    return 0


def _new_step(estimator: Estimator, precision: float) -> NextStep | None:
    if not estimator.goal or not estimator.combines:
        return Goal(min(estimator.n_trials + FIRST_TRIALS, estimator.population))
    rate = estimator.hard_rate()
    if rate.has_precision(precision):
        return None
    allowed_width = 2 * precision * (rate.estimate or 0) * estimator.population
    for screen in estimator.screens.values():
        if _is_hopeless(estimator, screen, allowed_width):
            return Abandonment(screen.name)
    return _setting_up(estimator) or _most_narrowing(estimator, allowed_width)


def _is_hopeless(estimator: Estimator, screen: Screen, allowed_width: float) -> bool:
    if screen.unpooled:
        return False
    if not screen.plantings:
        searched = estimator.n_trials >= _TRIALS_TO_FIND_A_FAILURE and not _suspects(estimator)
        return searched and not plantable(estimator, screen)
    if screen.n_missed > len(screen.plantings) / 2:
        return True
    # Two misses among the first few can be bad luck, and single bits may cost far more than more plantings.
    count, missed = estimator.screen_count(screen), screen.miss_rate.low
    hides_too_much = count.estimate * missed / (1 - missed) > allowed_width / 3
    # Only single bits can make a small population exact.
    spent = screen.n_screened == screen.population <= PRECISION_TRIALS and count.width > allowed_width / 2
    return hides_too_much or spent


def _setting_up(estimator: Estimator) -> NextStep | None:
    """The first pools, which grow to the size that suits the model, and then the first plantings."""
    screens = list(estimator.screens.values())
    young = (screen for screen in screens if screen.n_pools < FIRST_POOLS)
    if pools := [(screen, pool) for screen in young for pool in screen.new_pools(1, at_most=1)]:
        return RunPools(pools)
    for screen in screens:
        if screen.unpooled or (n_lacking := FIRST_PLANTINGS - len(screen.plantings)) <= 0:
            continue
        n_borderline = sum(rise < BORDERLINE_NATS for rise in _known_failures(estimator).values())
        lacks_borderline = (
            n_borderline < _BORDERLINE_WANTED and len(estimator.scouted) < _SCOUTS_FOR_BORDERLINE
        )
        if _suspects(estimator) and (lacks_borderline or len(plantable(estimator, screen)) < n_lacking):
            return Scout(_suspects(estimator)[:_SCOUTS_A_STEP])
        if sites := plantable(estimator, screen)[:n_lacking]:
            return Plant(screen, sites)
    return None


def _suspects(estimator: Estimator) -> list[int]:
    return estimator.survey.suspects[len(estimator.scouted) :] if estimator.survey else []


def _known_failures(estimator: Estimator) -> dict[int, float]:
    """Hard failures in the layers that were found alone, with the rise in log-loss of each."""
    trials = estimator.table
    in_layers = np.array([cell.type is not None and not cell.in_head for cell in estimator.cells])
    picked = trials.hard & in_layers[trials.cell]
    rises = np.nan_to_num(trials.log_ppl_ratio[picked], nan=np.inf)
    scouted = (flip for flip in estimator.scouted if flip.effect.is_hard())
    known = dict(zip(trials.site[picked].astype(np.int64).tolist(), rises.tolist(), strict=True))
    return known | {flip.site: flip.effect.log_ppl_ratio or math.inf for flip in scouted}


def plantable(estimator: Estimator, screen: Screen) -> list[int]:
    """Hard failures that a screen has not had yet: in turn one among screened bits, and the mildest other."""
    trials, known = estimator.table, _known_failures(estimator)
    screened = np.isin(estimator.stratum_evidence, SCREENS)[estimator.sample.stratum]
    natives = trials.site[trials.hard & screened].astype(np.int64).tolist()
    for each in (screen, *estimator.pooled.values()):
        natives += [flip.site for flip in each.failures]
    in_turn = itertools.chain(*itertools.zip_longest(natives, sorted(known, key=known.__getitem__)))
    planted = {planting.site for planting in screen.plantings}
    return [site for site in dict.fromkeys(in_turn) if site is not None and site not in planted]


def _most_narrowing(estimator: Estimator, allowed_width: float) -> NextStep | None:
    usable = {name: s for name, s in estimator.screens.items() if s.n_screened and s.miss_rate.high < 1}
    counts = estimator.counts(usable)
    width = total(list(counts.values())).width
    # No part narrows faster than in proportion to its evidence, so growing one by this much never overshoots.
    growth = min(max(width / allowed_width, _LEAST_GROWTH), _MOST_GROWTH) if allowed_width else _MOST_GROWTH

    def narrowing(option: _Candidate) -> float:
        return (width - total(list((counts | {option.kind: option.after}).values())).width) / option.cost

    options = [option for screen in usable.values() for option in _screen_options(estimator, screen, growth)]
    goal = min(math.ceil(estimator.n_trials * growth), estimator.population)
    strata = estimator.strata.only(estimator.left_to_trials(usable))
    if goal > estimator.n_trials and (strata.drawn < strata.population).any():
        cost = _TRIAL_COST * (goal - estimator.n_trials)
        options.append(_Candidate(Goal(goal), SINGLE_TRIALS, sampled_count(strata.grown(growth)), cost))
    return max(options, key=narrowing).step if options else None


def _screen_options(estimator: Estimator, screen: Screen, growth: float) -> Iterator[_Candidate]:
    # A step that doesn't fit under the cap is not taken, so it is kept small beside the passes so far.
    room = min(estimator.n_passes // 8, _MAX_STEP_PASSES)
    n_screened, n_found = screen.n_screened, len(screen.failures)
    if pools := screen.new_pools((growth - 1) * n_screened, at_most=room):
        n_bits = sum(pool.size for pool in pools)
        grown = 1 + n_bits / n_screened
        count = screened_count(screen.population, grown * n_screened, grown * n_found, screen.miss_rate.high)
        cost = max(n_bits / screen.bits_a_pass, len(pools))
        yield _Candidate(RunPools([(screen, pool) for pool in pools]), screen.name, count, cost)
    n_planted = len(screen.plantings)
    n_wanted = min(math.ceil((growth - 1) * n_planted), room // len(planting_sizes(MAX_POOL)))
    if n_wanted and (sites := plantable(estimator, screen)[:n_wanted]):
        step, grown = Plant(screen, sites), 1 + len(sites) / n_planted
        highest = exact_rate(grown * screen.n_missed, grown * n_planted).high
        count = screened_count(screen.population, n_screened, n_found, highest)
        yield _Candidate(step, screen.name, count, _n_passes(step))
