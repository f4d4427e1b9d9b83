"""From a results file to its report."""

from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from faultscope.base.system import system
from faultscope.campaign.analysis import breakdowns, results, running_summary
from faultscope.campaign.analysis.comparison import Estimated, compare_models, influences_of
from faultscope.campaign.analysis.evidence import Evidence, read_evidence
from faultscope.campaign.design.populations import Population, population_of
from faultscope.campaign.design.stopping import StoppingRule
from faultscope.campaign.design.strata import class_populations
from faultscope.campaign.spec import Spec
from faultscope.campaign.store.records import Target
from faultscope.campaign.store.store import Store, first_trial_id
from faultscope.campaign.store.table import OUTCOMES, TrialTable, read_table
from faultscope.engine import Outcome, saturating_exp
from faultscope.engine.types import COLLAPSE_RATIO
from faultscope.layout.quants import BitClass
from faultscope.stats.estimate import Flags, Ints
from faultscope.stats.interval import NOT_MEASURED, Interval, Rate
from faultscope.stats.ratio import Influences

N_WORST = 10
HOURS_PER_YEAR = 8766


def summarize_run(store: Store, *, collapse_ratio: float, upset_rate: float | None) -> results.CampaignReport:
    info, targets = store.info(), store.targets()
    upset_rate = upset_rate or info.spec.upset_rate
    population, models = population_of(info.spec), estimate_models(store, collapse_ratio, upset_rate)
    return results.CampaignReport(
        run=store.path,
        schema_version=store.database.version,
        models=[model.report for model in models],
        failed=failed_models(targets),
        pending=[target.name for target in targets if not target.facts and not target.error],
        collapse_ratio=collapse_ratio,
        upset_rate=upset_rate,
        spec=info.spec.without_passage(),
        environment=info.environment,
        drawn_from=population.description,
        comparison=compare_models(models) if len(models) > 1 and population.has_one_rate else None,
    )


def failed_models(targets: list[Target]) -> list[results.FailedModel]:
    """Their errors call each file by its name in the run, since reports are shared."""
    return [
        results.FailedModel(target.name, target.error.replace(target.source, target.name))
        for target in targets
        if target.error
    ]


def estimate_models(store: Store, collapse_ratio: float, upset_rate: float | None = None) -> list[Estimated]:
    info, estimated = store.info(), []
    population = population_of(info.spec)
    for target in store.targets():
        if target.facts:
            table = read_table(store, target, collapse_ratio)
            evidence = read_evidence(store, target, info.spec, table)
            report = _model(store, population, target, table, evidence, upset_rate)
            influences = Influences.of(evidence.influences()) if evidence else influences_of(table)
            estimated.append(
                Estimated(report, store.path, info, population.description, population.in_file, influences)
            )
    return estimated


def _model(
    store: Store,
    population: Population,
    target: Target,
    table: TrialTable,
    evidence: Evidence | None,
    upset_rate: float | None,
) -> results.ModelReport:
    spec, facts = population.spec, target.facts
    assert facts
    n_bits, limit = population.size(table.cells, facts), population.trial_limit(table.cells)

    def overall(event: Flags) -> Rate:
        # A run that was cut short may not have come to every group.
        whole = population.has_one_rate and table.sample.drawn.all()
        return table.sample.rate(event) if whole else NOT_MEASURED

    hard_rate = evidence.hard_rate() if evidence else overall(table.hard)
    groups = breakdowns.group_reports(table)
    aimed_at = {name: group.hard_rate for name, group in groups.items()} or {target.name: hard_rate}
    imprecise = {name: rate for name, rate in aimed_at.items() if not rate.has_precision(spec.precision or 0)}
    reached = not imprecise if spec.precision else None
    if evidence:
        complete, spent = evidence.complete, f"{evidence.n_passes:,} of at most {spec.budget:,} passes"
    else:
        complete = len(table) >= limit or bool(spec.precision and _stopped(store, target, table, limit))
        spent = f"{len(table):,} of at most {limit:,} trials"
    classes = {
        name.value: _with_evidence(breakdowns.class_report(table, name, size), evidence, name)
        for name, size in class_populations(table.cells).items()
    }
    per_year = _per_year(hard_rate, n_bits, upset_rate) if classes and population.in_file else None
    tasks = running_summary.tasks_report(table) if population.has_one_rate else None
    return results.ModelReport(
        name=target.name,
        source=target.source,
        sha256=facts.sha256,
        n_bytes=facts.n_bytes,
        architecture=facts.architecture,
        label=facts.label,
        head_tied=facts.head_tied,
        type_bytes=facts.type_bytes,
        trials=len(table),
        trial_limit=limit,
        complete=complete,
        precision_reached=reached,
        population=n_bits,
        strata=len(table.starts),
        hard_rate=hard_rate,
        loud_rate=overall(table.loud),
        outcomes={outcome.value: overall(table.having(outcome)) for outcome in Outcome},
        by_class={name: found.hard_rate for name, found in classes.items()},
        classes=classes,
        hard_failures_per_device_year=per_year,
        defences=_with_recalls(breakdowns.defence_scores(table, table.everything), evidence, None),
        generation=breakdowns.generation_report(table, table.everything) if spec.generation else None,
        sweep=breakdowns.sweep_report(table, n_bits) if spec.faults.error_rates else None,
        worst=list(_worst(store, target, table)),
        workers=_workers(table),
        blind_spots=_blind_spots(table) if population.in_file else None,
        engine_seconds=float(table.seconds.sum()),
        notes=[
            *_notes(spec, table, limit, spent, complete=complete, imprecise=imprecise),
            *store.notes(target),
        ],
        metrics=breakdowns.metric_reports(table, table.everything),
        groups=groups,
        running=running_summary.running_report(table),
        tasks=tasks,
        answer_changed_rate=tasks.answer_changed_rate if tasks else None,
        range_defence=running_summary.range_report(table) if population.has_one_rate else None,
        evidence=evidence.section() if evidence else None,
    )


def _with_recalls(
    scores: dict[str, results.DefenceScore], evidence: Evidence | None, bit_class: BitClass | None
) -> dict[str, results.DefenceScore]:
    if evidence is None:
        return scores
    return {name: replace(score, recall=evidence.recall(name, bit_class)) for name, score in scores.items()}


def _with_evidence(
    found: results.ClassReport, evidence: Evidence | None, bit_class: BitClass
) -> results.ClassReport:
    if evidence is None:
        return found
    defences = _with_recalls(found.defences, evidence, bit_class)
    return replace(found, hard_rate=evidence.hard_rate(bit_class), defences=defences)


def _stopped(store: Store, target: Target, table: TrialTable, limit: int) -> bool:
    """The stopping rule goes by the usual threshold, whichever one this report applies."""
    if table.collapse_ratio != COLLAPSE_RATIO:
        table = read_table(store, target)
    rule = StoppingRule(table.cells)
    rule.recall(table.starts, table.cell.tolist(), table.hard.tolist())
    rule.aim(limit=limit, precision=table.spec.precision)
    return rule.done


def _per_year(rate: Rate, n_bits: int, upset_rate: float | None) -> Interval | None:
    if upset_rate is None or rate.estimate is None:
        return None
    upsets = upset_rate * n_bits / 1e6 * HOURS_PER_YEAR / 1e9
    return Interval(upsets * rate.estimate, upsets * rate.low, upsets * rate.high)


def _worst(store: Store, target: Target, table: TrialTable) -> Iterator[results.WorstFault]:
    """The largest rises in perplexity, after a few faults that left no number to rank them by."""

    def varied(trials: Ints) -> Ints:
        """Each cell's first, so that one kind of fault doesn't fill the list."""
        return trials[np.sort(np.unique(table.cell[trials], return_index=True)[1])]

    unranked = varied(np.flatnonzero(table.having(Outcome.NON_FINITE)))
    harmful = np.flatnonzero(table.having(Outcome.COLLAPSED, Outcome.DEGRADED))
    ranked = varied(harmful[np.argsort(-table.log_ppl_ratio[harmful], kind="stable")])
    picked = [*unranked[: max(N_WORST // 3, N_WORST - len(ranked))], *ranked[:N_WORST]][:N_WORST]
    for index in map(int, picked):
        trial = store.trial(first_trial_id(target) + index)
        assert trial
        cell = table.cells[trial.cell]
        yield results.WorstFault(
            trial_id=trial.trial_id,
            site=trial.place.site,
            n_bits=len(trial.bits),
            tensor=trial.place.tensor,
            bit_class=cell.bit_class,
            rank=cell.rank,
            outcome=OUTCOMES[table.outcome[index]],
            ppl_ratio=None if trial.measured.nll is None else saturating_exp(table.log_ppl_ratio[index]),
            kl_mean=trial.measured.kl_mean,
            command=replay_command(store.path, trial.trial_id),
        )


def replay_command(run: str, trial_id: int) -> str:
    return system.command_line(["faultscope", "inject", "--from", run, "--trial", str(trial_id)])


def _workers(table: TrialTable) -> list[results.WorkerKind]:
    counts = np.bincount(table.kind, minlength=len(table.calibrations)).tolist()
    return [
        results.WorkerKind(
            kind=clean.kind,
            trials=count,
            baseline=clean.baseline,
            noise_floor=clean.noise_floor,
            ruinous_control=clean.ruinous_control,
        )
        for clean, count in zip(table.calibrations.values(), counts, strict=True)
    ]


def _blind_spots(table: TrialTable) -> results.BlindSpots | None:
    clean = next((calibration.baseline for calibration in table.calibrations.values()), None)
    if clean is None:
        return None
    return results.BlindSpots(
        embedding_rows=clean.vocabulary_size,
        embedding_rows_unused=clean.vocabulary_size - clean.tokens_used,
        experts=clean.experts,
        experts_unused=clean.experts - clean.experts_used,
    )


def _notes(
    spec: Spec, table: TrialTable, limit: int, spent: str, *, complete: bool, imprecise: dict[str, Rate]
) -> Iterator[str]:
    if not complete:
        yield f"Unfinished, after {spent}. The same command resumes it."
    elif limit < spec.budget:
        yield f"The selection holds only {limit:,} bits, and none is tried twice."
    barren = [name for name, rate in imprecise.items() if spec.by and not rate.events and len(table) < limit]
    if complete and spec.precision and barren:
        yield (
            f"No trial of {spec.by} {', '.join(barren)} was a hard failure, so there the rate has only an "
            "upper bound. A tighter precision lowers it."
        )
    elif complete and spec.precision and imprecise:
        where = f" for {spec.by} {', '.join(imprecise)}" if spec.by else ""
        within = spent if spec.uses_screens else f"{len(table):,} trials"
        yield f"The precision of {spec.precision:g} was not reached in {within}{where}."
    if len(np.unique(table.kind)) > 1:
        yield "A mixture of kinds of worker ran these trials. Each is judged against its own kind's baseline."
    yield from dict.fromkeys(note for clean in table.calibrations.values() for note in clean.baseline.notes)
