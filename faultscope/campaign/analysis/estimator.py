"""All the evidence on one model, and the hard-failure rates and recalls that follow from it.

Single trials are always at hand. A run to a precision has more: some bits can't be a hard failure by
construction, the output head is counted bit by bit, and bits that are predicted harmless are screened in
pools, after Dorfman's group testing. Each part of the file rests on the best evidence that it has.
Predictions only choose among these, and never enter an estimate. See docs/method/statistics.md.
"""

import itertools
from collections.abc import Mapping, Sequence

import msgspec
import numpy as np

from faultscope.base.arrays import Flags
from faultscope.campaign.analysis.interval import HardCount, Strata, sampled_count, screened_count, total
from faultscope.campaign.analysis.screens import Screen
from faultscope.campaign.design.stopping import StoppingRule
from faultscope.campaign.store import evidence as records
from faultscope.campaign.store.evidence import CENSUS, CONSTRUCTION, SCREENS, LoneFlip, ModelSurvey
from faultscope.campaign.store.records import Target
from faultscope.campaign.store.store import Store
from faultscope.campaign.store.table import TrialTable, read_table
from faultscope.engine.types import COLLAPSE_RATIO
from faultscope.layout.quants import BitClass
from faultscope.stats.estimate import stratified_rate
from faultscope.stats.interval import Rate
from faultscope.stats.ratio import Influences

SINGLE_TRIALS = "single_trials"


class Estimator:
    """A model's single trials, and whatever a survey and its screens add to them."""

    def __init__(self, table: TrialTable, survey: ModelSurvey | None = None) -> None:
        cells = table.cells
        self.cells, self.survey, self.collapse_ratio = cells, survey, table.collapse_ratio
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
        self.set_trials(table)

    def set_trials(self, table: TrialTable) -> None:
        self.table, self.sample, self.n_trials = table, table.sample, len(table)
        n_hard = np.bincount(self.sample.stratum, table.hard, minlength=len(table.starts))
        self.strata = Strata(self.sample.populations, self.sample.drawn, n_hard.astype(np.float64))
        ends = [*table.starts, len(self.cells)]
        bounds = [(self.cells[first], self.cells[end - 1]) for first, end in itertools.pairwise(ends)]
        self._stratum_class = [first.bit_class for first, _ in bounds]
        self.stratum_evidence = np.array([first.evidence or SINGLE_TRIALS for first, _ in bounds])
        separable = self.n_trials > 0 and all(
            (first.bit_class, first.evidence) == (last.bit_class, last.evidence) for first, last in bounds
        )
        self.combines = separable and self.survey is not None
        """Whether other evidence counts. It can't while a stratum spans several classes or kinds of it."""

    def add(self, record: records.EvidenceRecord) -> None:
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

    def stopping_rule(self, limit: int, precision: float | None) -> StoppingRule:
        """A rule that has been told the single trials so far."""
        rule = StoppingRule(self.cells)
        rule.recall(self.table.starts, self.table.cell.tolist(), self.table.hard.tolist())
        rule.aim(limit=limit, precision=precision)
        return rule

    @property
    def screens(self) -> dict[str, Screen]:
        """The screens that a run goes on with."""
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
        """Whether no single trial has failed among the bits that are harmless by construction."""
        proven = np.array([cell.evidence == CONSTRUCTION for cell in self.cells])
        return not (self.table.hard & proven[self.table.cell]).any()

    @property
    def census(self) -> records.Census | None:
        """The head's census, if it counts. Like a screen, it can't serve a threshold under the usual one."""
        counts = self.combines and self.collapse_ratio >= COLLAPSE_RATIO
        return self.survey.census if self.survey and counts else None

    def screens_relied_on(self) -> dict[str, Screen]:
        """The screens that say more than the single trials in their bits do."""
        if not self.combines or self.collapse_ratio < COLLAPSE_RATIO:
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

    def screen_count(self, screen: Screen, bit_class: BitClass | None = None) -> HardCount:
        n_found = len(self.failures_found(screen, bit_class))
        return screened_count(screen.population, screen.n_screened, n_found, screen.miss_rate.high)

    def census_samples(self, bit_class: BitClass | None = None) -> list[tuple[int, list[LoneFlip]]]:
        """For each class of the head that has hard failures: how many, and those that the engine ran."""
        census, samples = self.census, []
        for each in BitClass if bit_class is None else [bit_class]:
            if census and (n_hard := sum(count.hard for count in census.counts if count.bit_class is each)):
                samples.append((n_hard, [flip for flip in census.failures if flip.bit_class is each]))
        return samples

    def _census_count(self, bit_class: BitClass | None) -> HardCount:
        samples = self.census_samples(bit_class)
        if self.collapse_ratio == COLLAPSE_RATIO:
            return HardCount(float(sum(n_hard for n_hard, _ in samples)))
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
        if self.combines and self.construction_holds:
            covered.append(CONSTRUCTION)
        return ~np.isin(self.stratum_evidence, covered) & self.strata_of(bit_class)

    def counts(
        self, screens: Mapping[str, Screen], bit_class: BitClass | None = None
    ) -> dict[str, HardCount]:
        """The hard failures by kind of evidence."""
        present = set(self.stratum_evidence[self.strata_of(bit_class)].tolist())
        tried = self.strata.only(self.left_to_trials(screens, bit_class) & (self.strata.drawn > 0))
        counts = {CENSUS: self._census_count(bit_class), SINGLE_TRIALS: sampled_count(tried)}
        return counts | {
            name: self.screen_count(screens[name], bit_class) for name in screens if name in present
        }

    def _trials_of(self, bit_class: BitClass | None) -> Flags:
        return np.array([bit_class in (None, cell.bit_class) for cell in self.cells])[self.table.cell]

    def hard_rate(self, bit_class: BitClass | None = None) -> Rate:
        """The rate of hard failures. Its `trials` and `events` count the single trials alone."""
        from_trials = self.sample.rate(self.table.hard, self._trials_of(bit_class))
        if not self.combines:
            return from_trials
        count = total(list(self.counts(self.screens_relied_on(), bit_class).values()))
        population = float(self.strata.population[self.strata_of(bit_class)].sum())
        estimate, low, high = (
            min(max(n / population, 0.0), 1.0) for n in (count.estimate, count.low, count.high)
        )
        return msgspec.structs.replace(from_trials, estimate=estimate, low=low, high=high)

    def recall(self, defence: str, bit_class: BitClass | None = None) -> Rate:
        """The share of the hard failures that raise a defence's alarm, where other evidence counts.

        A screen's failures may each stand for more than their share, by as much as it may have missed. The
        interval spans both cases.
        """
        sample, hard, alarms = self.sample, self.table.hard, self.table.alarms[defence]

        def stratum(weight: float, n_drawn: float, flips: Sequence[LoneFlip]) -> list[float]:
            failures = [flip for flip in flips if flip.effect.is_hard(self.collapse_ratio)]
            return [weight, n_drawn, len(failures), sum(flip.alarms.get(defence, False) for flip in failures)]

        screens = self.screens_relied_on()
        n_alarms = np.bincount(sample.stratum, alarms & hard, minlength=len(sample.drawn))
        trials = np.column_stack([sample.weights, sample.drawn, self.strata.hard, n_alarms])
        strata = trials[self.left_to_trials(screens, bit_class)].tolist()
        strata += [
            stratum(n_hard / len(flips), len(flips), flips)
            for n_hard, flips in self.census_samples(bit_class)
        ]
        present = self.stratum_evidence[self.strata_of(bit_class)]

        def rate(*, missing: bool) -> Rate:
            screened = [
                stratum(
                    screen.population / screen.n_screened / (1 - screen.miss_rate.high if missing else 1),
                    screen.n_screened,
                    self.failures_found(screen, bit_class),
                )
                for screen in screens.values()
                if screen.name in present
            ]
            weight, drawn, counted, events = np.array(strata + screened, np.float64).reshape(-1, 4).T
            return stratified_rate(weight, drawn, counted, events, possible=weight > 1)

        found, widest = rate(missing=False), rate(missing=True)
        return msgspec.structs.replace(
            found, low=min(found.low, widest.low), high=max(found.high, widest.high)
        )

    def influences(self, bit_class: BitClass | None = None) -> Influences:
        """How far each sampled bit pulls the hard-failure rate.

        The squares add up to its variance, and the products at the bits that two models share to their
        covariance. The interval is wider than that variance suggests, since it allows for unseen failures.
        """
        strata, screens = self.strata, self.screens_relied_on()
        sampled = (strata.drawn < strata.population) & self.left_to_trials(screens)
        errors = self.sample.influences(self.table.hard, self._trials_of(bit_class))
        sites = self.table.site.astype(np.int64).tolist()
        pulls = dict(zip(sites, (sampled[self.sample.stratum] * errors).tolist(), strict=True))
        population = strata.population[self.strata_of(bit_class)].sum()
        for screen in screens.values():
            weight = screen.population / screen.n_screened / population
            pulls |= {flip.site: weight for flip in self.failures_found(screen, bit_class)}
        return Influences.of({site: pull for site, pull in pulls.items() if pull})


def read_estimator(store: Store, target: Target, collapse_ratio: float = COLLAPSE_RATIO) -> Estimator:
    estimator = Estimator(read_table(store, target, collapse_ratio), store.survey(target))
    for record in store.steps(target):
        estimator.add(record)
    return estimator
