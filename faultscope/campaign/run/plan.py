"""What a campaign would do, worked out before anything is flipped."""

import itertools
from collections import Counter

import msgspec
import numpy as np

from faultscope.campaign.analysis.results import FailedModel
from faultscope.campaign.analysis.summary import failed_models
from faultscope.campaign.design.populations import Population
from faultscope.campaign.design.sampler import checkpoints, sample_of, stratum_starts
from faultscope.campaign.design.stopping import StoppingRule
from faultscope.campaign.design.strata import DesignCell, class_populations, describe
from faultscope.campaign.run.campaign import Campaign
from faultscope.campaign.run.forecast import forecast_passes
from faultscope.campaign.run.loop import design_model
from faultscope.campaign.run.model_run import ModelRun
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.spec import Spec
from faultscope.campaign.store.evidence import CENSUS
from faultscope.engine import Baseline, Probe
from faultscope.engine.controls import USUAL_CONTROLS
from faultscope.engine.resident import Resident
from faultscope.engine.runnable import LOAD_BYTES_PER_S
from faultscope.engine.windows import fitted_probe, token_windows
from faultscope.layout.quants import BitClass
from faultscope.llamacpp.builds import Build
from faultscope.stats.estimate import stratified_rate

THIN_TRIALS = 5

# What a trial costs, in full passes over the probe. A load also takes time by the file's size.
_REPLAY_PASSES = 0.6
_HEAD_PASSES = 0.01
_RUNNING_PASSES = 0.3
_TASK_TOKENS = 50
_TOKEN_PASSES = 0.04
# Before the first trial: the clean pass, replay's proof, and the controls, which are replayed.
_START_PASSES = 2 + _REPLAY_PASSES * USUAL_CONTROLS
# On one core, for each of the probe's tokens.
_SCALE_BITS_SCORED_PER_S = 5e8
_HEAD_BITS_COUNTED_PER_S = 7e9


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
    design_model(run)
    spec, target, model, pool = run.spec, run.target, run.model, run.pool
    cells, done = run.store.cells(target), run.store.count(target)
    ahead = forecast_passes(cells, spec) if spec.uses_screens else None
    limit = ahead.trials if ahead else run.population.trial_limit(cells)
    starts, counts = _rehearse(run.population, cells, limit)
    trials, other_passes = sum(counts), ahead.other_passes if ahead else 0
    baseline = pool.submit(_baseline_on, run.store.info().probe).result()
    if pool.rough and not spec.engine.gpu_layers:
        # Their proofs are left to the run, and they hold on nearly every graph.
        baseline = msgspec.structs.replace(baseline, replay=True, head_shortcut=True)
    tasks = run.store.info().probe.tasks
    n_tasks = len(tasks.items) if tasks else 0
    costs = [_seconds(spec, cell, baseline, model.n_bytes, n_tasks) for cell in cells]
    left = (float(np.dot(counts, costs)) + other_passes * baseline.pass_s) * max(1 - done / trials, 0)
    passes_s = (left + _START_PASSES * baseline.pass_s) / (1 if pool.rough else pool.size())
    start_s = model.n_bytes / LOAD_BYTES_PER_S + (_design_seconds(run, cells, baseline) if pool.rough else 0)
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
        workers=pool.size(),
        expected_seconds=start_s + passes_s if left else 0.0,
        classes=[PlannedStratum(name, size, by_class[name]) for name, size in populations.items()],
        strata=[
            PlannedStratum(
                describe(cells[a:b]), sum(cell.population for cell in cells[a:b]), sum(counts[a:b])
            )
            for a, b in itertools.pairwise([*starts, len(cells)])
        ],
        thin_cells=_thin(cells, counts),
    )


def _baseline_on(worker: CampaignWorker, probe: Probe) -> Baseline:
    """The worker's baseline, scaled up if it runs only the start of this probe."""
    baseline, n_scored = worker.baseline(), worker.engine.call(_tokens_scored, probe)
    scale = (n_scored + probe.windows) / (baseline.tokens_scored + worker.engine.probe.windows)
    return msgspec.structs.replace(baseline, tokens_scored=n_scored, pass_s=scale * baseline.pass_s)


def _tokens_scored(resident: Resident, probe: Probe) -> int:
    windows = token_windows(resident.loaded, fitted_probe(resident.loaded, probe), at_least=probe.windows)
    return sum(len(window) - 1 for window in windows)


def _design_seconds(run: ModelRun, cells: list[DesignCell], baseline: Baseline) -> float:
    """How long the run takes over what a rough plan leaves out. One worker scores, while the others count."""
    scored = (cell for cell in cells if cell.band is not None and cell.bit_class is BitClass.SCALE_EXPONENT)
    scoring_s = sum(cell.population for cell in scored) / _SCALE_BITS_SCORED_PER_S
    counted = (cell for cell in cells if cell.evidence == CENSUS and not run.spec.engine.gpu_layers)
    counting_s = sum(cell.population for cell in counted) / _HEAD_BITS_COUNTED_PER_S
    return baseline.tokens_scored * max(scoring_s, (scoring_s + counting_s) / run.pool.size())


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


def _seconds(spec: Spec, cell: DesignCell, baseline: Baseline, n_bytes: int, n_tasks: int) -> float:
    task_s = _TASK_TOKENS * baseline.pass_s / baseline.tokens_scored
    if spec.faults.at == "weights":
        once_s = _file_seconds(spec, cell, baseline, n_bytes) + n_tasks * task_s
    else:
        once_s = 2 * task_s if n_tasks else _RUNNING_PASSES * _pass_s(baseline) / spec.probe.windows
    return 2 * once_s if spec.defend else once_s


def _file_seconds(spec: Spec, cell: DesignCell, baseline: Baseline, n_bytes: int) -> float:
    generated = len(spec.generation.prompts) * spec.generation.tokens if spec.generation else 0
    generating_s = generated * _TOKEN_PASSES * baseline.pass_s / spec.probe.windows
    if cell.type is None and not cell.error_rate:
        return baseline.pass_s + n_bytes / LOAD_BYTES_PER_S + generating_s
    if cell.only_in_head and baseline.head_shortcut and spec.single_flips:
        return _HEAD_PASSES * baseline.pass_s + generating_s
    return (_REPLAY_PASSES if baseline.replay else 1) * _pass_s(baseline) + generating_s


def _pass_s(baseline: Baseline) -> float:
    """The time of a pass for a fault in the layers, which takes a lane if there are any."""
    return baseline.lane_pass_s or baseline.pass_s


def _thin(cells: list[DesignCell], counts: list[int]) -> list[PlannedStratum]:
    populations: Counter[str] = Counter()
    trials: Counter[str] = Counter()
    for cell, count in zip(cells, counts, strict=True):
        name = describe([msgspec.structs.replace(cell, band=None)])
        populations[name] += cell.population
        trials[name] += count
    thin = (item for item in populations.most_common() if trials[item[0]] < min(THIN_TRIALS, item[1]))
    return [PlannedStratum(name, population, trials[name]) for name, population in thin]
