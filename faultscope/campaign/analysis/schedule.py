"""What a run does next, and when it stops.

Each step follows from the stored evidence alone, so no restart and no number of workers can change a run.
Once every screen has pools and planted faults, the next step is the one that should narrow the interval most
for its cost.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from faultscope.campaign.analysis.findings import SINGLE_TRIALS, Findings
from faultscope.campaign.analysis.interval import Count, sampled_count, screened_count, total
from faultscope.campaign.analysis.screens import MAX_POOL, BitPool, Screen, planting_sizes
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
    after: Count
    cost: float


def next_step(findings: Findings, precision: float, max_passes: int) -> NextStep | None:
    """None when the precision is reached, the passes are spent, or every bit is accounted for.

    The cap only cuts a run short, so with a higher one it goes on as if it had never stopped.
    """
    room = max_passes - findings.n_passes
    if room <= 0:
        return None
    if findings.n_trials < findings.goal:
        return RunTrials(min(findings.goal, findings.n_trials + room))
    if waiting := [(screen, pool) for screen in findings.screens.values() for pool in sorted(screen.waiting)]:
        return RunPools(waiting[: min(room, _MAX_STEP_PASSES)])
    step = _new_step(findings, precision)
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


def _new_step(findings: Findings, precision: float) -> NextStep | None:
    if not findings.goal or not findings.separable:
        return Goal(min(findings.n_trials + FIRST_TRIALS, findings.population))
    rate = findings.hard_rate()
    if rate.has_precision(precision):
        return None
    allowed_width = 2 * precision * (rate.estimate or 0) * findings.population
    for screen in findings.screens.values():
        if _is_hopeless(findings, screen, allowed_width):
            return Abandonment(screen.name)
    return _setting_up(findings) or _most_narrowing(findings, allowed_width)


def _is_hopeless(findings: Findings, screen: Screen, allowed_width: float) -> bool:
    if screen.unpooled:
        return False
    if not screen.plantings:
        searched = findings.n_trials >= _TRIALS_TO_FIND_A_FAILURE and not _suspects(findings)
        return searched and not plantable(findings, screen)
    if screen.n_missed > len(screen.plantings) / 2:
        return True
    # Two misses among the first few can be bad luck, and single bits may cost far more than more plantings.
    count, missed = findings.screen_count(screen), screen.miss_rate.low
    hides_too_much = count.estimate * missed / (1 - missed) > allowed_width / 3
    # Only single bits can make a small population exact.
    spent = screen.n_screened == screen.population <= PRECISION_TRIALS and count.width > allowed_width / 2
    return hides_too_much or spent


def _setting_up(findings: Findings) -> NextStep | None:
    """The first pools, which grow to the size that suits the model, and then the first plantings."""
    screens = list(findings.screens.values())
    young = (screen for screen in screens if screen.n_pools < FIRST_POOLS)
    if pools := [(screen, pool) for screen in young for pool in screen.new_pools(1, at_most=1)]:
        return RunPools(pools)
    for screen in screens:
        if screen.unpooled or (n_lacking := FIRST_PLANTINGS - len(screen.plantings)) <= 0:
            continue
        n_borderline = sum(rise < BORDERLINE_NATS for rise in _known_failures(findings).values())
        lacks_borderline = (
            n_borderline < _BORDERLINE_WANTED and len(findings.scouted) < _SCOUTS_FOR_BORDERLINE
        )
        if _suspects(findings) and (lacks_borderline or len(plantable(findings, screen)) < n_lacking):
            return Scout(_suspects(findings)[:_SCOUTS_A_STEP])
        if sites := plantable(findings, screen)[:n_lacking]:
            return Plant(screen, sites)
    return None


def _suspects(findings: Findings) -> list[int]:
    return findings.survey.suspects[len(findings.scouted) :]


def _known_failures(findings: Findings) -> dict[int, float]:
    """Hard failures in the layers that were found alone, with the rise in log-loss of each."""
    trials = findings.trials
    in_layers = np.array([cell.type is not None and not cell.in_head for cell in findings.cells])
    picked = trials.hard & in_layers[trials.cell]
    rises = np.nan_to_num(trials.log_ppl_ratio[picked], nan=np.inf)
    scouted = (flip for flip in findings.scouted if flip.effect.is_hard())
    known = dict(zip(trials.site[picked].tolist(), rises.tolist(), strict=True))
    return known | {flip.site: flip.effect.log_ppl_ratio or math.inf for flip in scouted}


def plantable(findings: Findings, screen: Screen) -> list[int]:
    """Hard failures that a screen has not had yet: in turn one among screened bits, and the mildest other."""
    trials, known = findings.trials, _known_failures(findings)
    screened = np.isin(findings.stratum_evidence, SCREENS)[findings.sample.stratum]
    natives = trials.site[trials.hard & screened].tolist()
    for each in (screen, *findings.pooled.values()):
        natives += [flip.site for flip in each.failures]
    in_turn = itertools.chain(*itertools.zip_longest(natives, sorted(known, key=known.__getitem__)))
    planted = {planting.site for planting in screen.plantings}
    return [site for site in dict.fromkeys(in_turn) if site is not None and site not in planted]


def _most_narrowing(findings: Findings, allowed_width: float) -> NextStep | None:
    usable = {name: s for name, s in findings.screens.items() if s.n_screened and s.miss_rate.high < 1}
    counts = findings.counts(usable)
    width = total(list(counts.values())).width
    # No part narrows faster than in proportion to its evidence, so growing one by this much never overshoots.
    growth = min(max(width / allowed_width, _LEAST_GROWTH), _MOST_GROWTH) if allowed_width else _MOST_GROWTH

    def narrowing(option: _Candidate) -> float:
        return (width - total(list((counts | {option.kind: option.after}).values())).width) / option.cost

    options = [option for screen in usable.values() for option in _screen_options(findings, screen, growth)]
    goal = min(math.ceil(findings.n_trials * growth), findings.population)
    strata = findings.strata.only(findings.left_to_trials(usable))
    if goal > findings.n_trials and (strata.drawn < strata.population).any():
        cost = _TRIAL_COST * (goal - findings.n_trials)
        options.append(_Candidate(Goal(goal), SINGLE_TRIALS, sampled_count(strata.grown(growth)), cost))
    return max(options, key=narrowing).step if options else None


def _screen_options(findings: Findings, screen: Screen, growth: float) -> Iterator[_Candidate]:
    # A step that doesn't fit under the cap is not taken, so it is kept small beside the passes so far.
    room = min(findings.n_passes // 8, _MAX_STEP_PASSES)
    n_screened, n_found = screen.n_screened, len(screen.failures)
    if pools := screen.new_pools((growth - 1) * n_screened, at_most=room):
        n_bits = sum(pool.size for pool in pools)
        grown = 1 + n_bits / n_screened
        count = screened_count(screen.population, grown * n_screened, grown * n_found, screen.miss_rate.high)
        cost = max(n_bits / screen.bits_a_pass, len(pools))
        yield _Candidate(RunPools([(screen, pool) for pool in pools]), screen.name, count, cost)
    n_planted = len(screen.plantings)
    n_wanted = min(math.ceil((growth - 1) * n_planted), room // len(planting_sizes(MAX_POOL)))
    if n_wanted and (sites := plantable(findings, screen)[:n_wanted]):
        step, grown = Plant(screen, sites), 1 + len(sites) / n_planted
        highest = exact_rate(grown * screen.n_missed, grown * n_planted).high
        count = screened_count(screen.population, n_screened, n_found, highest)
        yield _Candidate(step, screen.name, count, _n_passes(step))
