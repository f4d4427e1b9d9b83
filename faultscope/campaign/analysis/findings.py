"""All the evidence on one model, and the rates that follow from it."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from faultscope.campaign.analysis.interval import Count, Strata, sampled_count, screened_count, total
from faultscope.campaign.analysis.screens import Screen
from faultscope.campaign.design.sampler import sample_of
from faultscope.campaign.design.strata import DesignCell
from faultscope.campaign.store import evidence as records
from faultscope.campaign.store.evidence import CENSUS, CONSTRUCTION, SCREENS, LoneFlip, ModelSurvey, Record
from faultscope.engine.types import COLLAPSE_RATIO
from faultscope.layout.quants import BitClass
from faultscope.stats.estimate import Flags, Floats, Ints
from faultscope.stats.interval import Rate

SINGLE_TRIALS = "single_trials"


class Trials(NamedTuple):
    """The single trials. Each array has an item for each."""

    starts: Sequence[int]
    """The first cell of each stratum."""
    cell: Ints
    site: Ints
    hard: Flags
    log_ppl_ratio: Floats
    """NaN where there is no number."""


class Findings:
    """`trials` must have been judged at `collapse_ratio`."""

    def __init__(
        self,
        cells: Sequence[DesignCell],
        survey: ModelSurvey,
        trials: Trials,
        collapse_ratio: float = COLLAPSE_RATIO,
    ) -> None:
        self.cells, self.survey, self.collapse_ratio = cells, survey, collapse_ratio
        self.population = sum(cell.population for cell in cells)
        self.bits_of = dict.fromkeys((CONSTRUCTION, CENSUS, *SCREENS, SINGLE_TRIALS), 0)
        """By the evidence that the design meant for them."""
        for cell in cells:
            self.bits_of[cell.evidence or SINGLE_TRIALS] += cell.population
        screened = {name: self.bits_of[name] for name in SCREENS if self.bits_of[name]}
        self.pooled = {name: Screen(name, size) for name, size in screened.items()}
        self.unpooled = {name: Screen(name, size, unpooled=True) for name, size in screened.items()}
        self.abandoned: set[str] = set()
        self.scouted: list[LoneFlip] = []
        self.goal = 0
        self.set_trials(trials)

    def set_trials(self, trials: Trials) -> None:
        self.trials, self.n_trials = trials, len(trials.cell)
        self.sample = dataclasses.replace(
            sample_of(self.cells, trials.starts, trials.cell), deterministic=True
        )
        n_hard = np.bincount(self.sample.stratum, trials.hard, minlength=len(trials.starts))
        self.strata = Strata(self.sample.populations, self.sample.drawn, n_hard.astype(np.float64))
        ends = [*trials.starts, len(self.cells)]
        bounds = [(self.cells[first], self.cells[end - 1]) for first, end in itertools.pairwise(ends)]
        self._stratum_class = [first.bit_class for first, _ in bounds]
        self.stratum_evidence = np.array([first.evidence or SINGLE_TRIALS for first, _ in bounds])
        self.separable = self.n_trials > 0 and all(
            (first.bit_class, first.evidence) == (last.bit_class, last.evidence) for first, last in bounds
        )
        """False for the first few trials, while a stratum spans several classes or kinds of evidence."""

    def add(self, record: Record) -> None:
        match record:
            case records.PoolPass():
                (self.unpooled if record.unpooled else self.pooled)[record.screen].add(record)
            case records.Planting():
                self.pooled[record.screen].add_planting(record)
            case records.Scouting():
                self.scouted.append(record.flip)
            case records.Abandonment():
                self.abandoned.add(record.screen)
            case records.Goal():
                self.goal = record.trials

    @property
    def screens(self) -> dict[str, Screen]:
        """Those that a run goes on with."""
        return {
            name: (self.unpooled if name in self.abandoned else self.pooled)[name] for name in self.pooled
        }

    @property
    def n_passes(self) -> int:
        screens = [*self.pooled.values(), *self.unpooled.values()]
        n_planting = sum(len(planting.effects) for screen in screens for planting in screen.plantings)
        return self.n_trials + sum(screen.n_passes for screen in screens) + n_planting + len(self.scouted)

    @property
    def construction_holds(self) -> bool:
        """The single trials in its bits audit it."""
        proven = np.array([cell.evidence == CONSTRUCTION for cell in self.cells])
        return not (self.trials.hard & proven[self.trials.cell]).any()

    @property
    def census(self) -> records.Census | None:
        """Like a screen, it kept no flip under the usual threshold, so it can't serve a lower one."""
        return self.survey.census if self.separable and self.collapse_ratio >= COLLAPSE_RATIO else None

    def screens_relied_on(self) -> dict[str, Screen]:
        """Those that say more than the single trials in their bits do."""
        if not self.separable or self.collapse_ratio < COLLAPSE_RATIO:
            return {}
        relied_on = {}
        for name in self.pooled:
            n_trials = self.strata.drawn[self.stratum_evidence == name].sum()
            both = (self.pooled[name], self.unpooled[name])
            if better := [each for each in both if each.n_screened * (1 - each.miss_rate.high) > n_trials]:
                relied_on[name] = min(better, key=lambda screen: self.screen_count(screen).width)
        return relied_on

    def failures_found(self, screen: Screen, bit_class: BitClass | None = None) -> list[LoneFlip]:
        hard = (flip for flip in screen.failures if flip.effect.is_hard(self.collapse_ratio))
        return [flip for flip in hard if bit_class in (None, flip.bit_class)]

    def screen_count(self, screen: Screen, bit_class: BitClass | None = None) -> Count:
        n_found = len(self.failures_found(screen, bit_class))
        return screened_count(screen.population, screen.n_screened, n_found, screen.miss_rate.high)

    def census_samples(self, bit_class: BitClass | None = None) -> list[tuple[int, list[LoneFlip]]]:
        """For each class of the head that has hard failures: how many, and those that the engine ran."""
        census, samples = self.census, []
        for each in BitClass if bit_class is None else [bit_class]:
            if census and (n_hard := sum(count.hard for count in census.counts if count.bit_class is each)):
                samples.append((n_hard, [flip for flip in census.failures if flip.bit_class is each]))
        return samples

    def _census_count(self, bit_class: BitClass | None) -> Count:
        samples = self.census_samples(bit_class)
        if self.collapse_ratio == COLLAPSE_RATIO:
            return Count(float(sum(n_hard for n_hard, _ in samples)))
        rows = [
            (n_hard, len(flips), sum(flip.effect.is_hard(self.collapse_ratio) for flip in flips))
            for n_hard, flips in samples
        ]
        return sampled_count(Strata(*np.array(rows, np.float64).reshape(-1, 3).T))

    def strata_of(self, bit_class: BitClass | None) -> Flags:
        return np.array([bit_class in (None, each) for each in self._stratum_class])

    def left_to_trials(self, screens: Mapping[str, Screen], bit_class: BitClass | None = None) -> Flags:
        """The strata for which no other evidence stands in."""
        covered = list(screens)
        if self.census:
            covered.append(CENSUS)
        if self.separable and self.construction_holds:
            covered.append(CONSTRUCTION)
        return ~np.isin(self.stratum_evidence, covered) & self.strata_of(bit_class)

    def counts(self, screens: Mapping[str, Screen], bit_class: BitClass | None = None) -> dict[str, Count]:
        """The hard failures by kind of evidence."""
        present = set(self.stratum_evidence[self.strata_of(bit_class)].tolist())
        tried = self.strata.only(self.left_to_trials(screens, bit_class) & (self.strata.drawn > 0))
        counts = {CENSUS: self._census_count(bit_class), SINGLE_TRIALS: sampled_count(tried)}
        return counts | {
            name: self.screen_count(screens[name], bit_class) for name in screens if name in present
        }

    def trials_of(self, bit_class: BitClass | None) -> Flags:
        return np.array([bit_class in (None, cell.bit_class) for cell in self.cells])[self.trials.cell]

    def hard_rate(self, bit_class: BitClass | None = None) -> Rate:
        """Its `trials` and `events` count the single trials alone, as an export has them."""
        from_trials = self.sample.rate(self.trials.hard, self.trials_of(bit_class))
        if not self.separable:
            return from_trials
        count = total(list(self.counts(self.screens_relied_on(), bit_class).values()))
        population = float(self.strata.population[self.strata_of(bit_class)].sum())
        estimate, low, high = (
            min(max(n / population, 0.0), 1.0) for n in (count.estimate, count.low, count.high)
        )
        return msgspec.structs.replace(from_trials, estimate=estimate, low=low, high=high)
