"""What a campaign would do, worked out before its first trial."""

import itertools
from collections import Counter

import msgspec
import numpy as np

from faultscope.campaign.analysis.estimator import read_estimator
from faultscope.campaign.analysis.results import FailedModel
from faultscope.campaign.analysis.schedule import next_step
from faultscope.campaign.analysis.summary import failed_models
from faultscope.campaign.design.populations import Population
from faultscope.campaign.design.sampler import checkpoints, sample_of, stratum_starts
from faultscope.campaign.design.stopping import StoppingRule
from faultscope.campaign.design.strata import DesignCell, class_populations, describe
from faultscope.campaign.run.campaign import Campaign
from faultscope.campaign.run.duration import Duration
from faultscope.campaign.run.forecast import forecast_passes
from faultscope.campaign.run.model_run import ModelRun
from faultscope.campaign.spec import Spec
from faultscope.layout.quants import BitClass
from faultscope.llamacpp.builds import Build
from faultscope.stats.estimate import stratified_rate

THIN_TRIALS = 5
# Of a run that has outlasted its prediction.
_LEAST_SHARE_LEFT = 0.1


class PlannedStratum(msgspec.Struct, frozen=True):
    name: str
    population: int
    trials: int


class ModelPlan(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    sha256: str
    population: int
    trials: int
    """With a precision to reach, a prediction from the risk scores, or without them the cap."""
    other_passes: int = 0
    """Predicted for the screens' pools and planted faults."""
    trials_done: int
    workers: int
    expected_seconds: float
    """Roughly, for the trials that are left."""
    classes: list[PlannedStratum]
    strata: list[PlannedStratum]
    thin_cells: list[PlannedStratum]
    """Combinations of class, bit, role and type with too few trials for a rate of their own."""


class CampaignPlan(msgspec.Struct, frozen=True, kw_only=True):
    models: list[ModelPlan]
    failed: list[FailedModel]
    expected_seconds: float
    spec: Spec
    llama_cpp: Build | None = None


def plan_campaign(campaign: Campaign) -> CampaignPlan:
    models: list[ModelPlan] = []
    campaign.each_model(lambda run: models.append(_plan(run)))
    return CampaignPlan(
        models=models,
        failed=failed_models(campaign.store.targets()),
        expected_seconds=sum(model.expected_seconds for model in models),
        spec=campaign.info.spec.without_folders(),
    )


def _plan(run: ModelRun) -> ModelPlan:
    run.prepare()
    spec, target = run.spec, run.target
    cells, done = run.store.cells(target), run.store.count(target)
    ahead = forecast_passes(cells, spec) if spec.uses_screens else None
    limit = ahead.trials if ahead else run.population.trial_limit(cells)
    starts, counts = _rehearse(run.population, cells, limit)
    trials, other_passes = sum(counts), ahead.other_passes if ahead else 0
    share_left = _share_left(run, done, trials)
    by_class: Counter[BitClass | None] = Counter()
    for cell, count in zip(cells, counts, strict=True):
        by_class[cell.bit_class] += count
    populations = class_populations(cells)
    return ModelPlan(
        name=target.name,
        sha256=run.facts.sha256,
        population=run.population.size(cells, run.facts),
        trials=trials,
        other_passes=other_passes,
        trials_done=done,
        workers=run.pool.size(),
        expected_seconds=Duration(run).expected_s(cells, counts, ahead, share_left) if share_left else 0.0,
        classes=[PlannedStratum(name, size, by_class[name]) for name, size in populations.items()],
        strata=[
            PlannedStratum(
                describe(cells[a:b]), sum(cell.population for cell in cells[a:b]), sum(counts[a:b])
            )
            for a, b in itertools.pairwise([*starts, len(cells)])
        ],
        thin_cells=_thin(cells, counts),
    )


def _share_left(run: ModelRun, n_done: int, n_predicted: int) -> float:
    """The share of the work that is left. A precision may come sooner or later than predicted."""
    if not n_done:
        return 1.0
    if not next_step(read_estimator(run.store, run.target)):
        return 0.0
    return 1 - n_done / n_predicted if n_done < n_predicted else _LEAST_SHARE_LEFT


def _rehearse(population: Population, cells: list[DesignCell], limit: int) -> tuple[list[int], list[int]]:
    """Draw as the run will, stopping where it would if the risk scores were right."""
    spec, expected = population.spec, np.array([cell.expected for cell in cells])
    # A rule that has no aim never waits for a result.
    order = filter(None, StoppingRule(cells).grouped_draws(spec.seed)) if spec.by else population.draws(cells)
    counts, cuts, drawn = [0] * len(cells), set(), 0
    for checkpoint in checkpoints():
        for draw in itertools.islice(order, min(checkpoint, limit) - drawn):
            counts[draw.cell] += 1
            cuts.add(draw.cut)
        drawn, starts = checkpoint, stratum_starts(cuts, cells)
        if drawn >= limit:
            break
        if spec.precision and spec.uses_risk and not (spec.by or spec.uses_screens):
            n, failures = (np.add.reduceat(counts * by, starts) for by in (np.ones(len(cells)), expected))
            weights = sample_of(cells, starts, []).populations / n
            if stratified_rate(weights, n, n, failures).has_precision(spec.precision):
                break
    return starts, counts


def _thin(cells: list[DesignCell], counts: list[int]) -> list[PlannedStratum]:
    populations: Counter[str] = Counter()
    trials: Counter[str] = Counter()
    for cell, count in zip(cells, counts, strict=True):
        name = describe([msgspec.structs.replace(cell, band=None)])
        populations[name] += cell.population
        trials[name] += count
    thin = (item for item in populations.most_common() if trials[item[0]] < min(THIN_TRIALS, item[1]))
    return [PlannedStratum(name, population, trials[name]) for name, population in thin]
