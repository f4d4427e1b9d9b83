"""One model's part of a campaign's report."""

from collections.abc import Iterator

import msgspec
import numpy as np

from faultscope.base.paths import shared_path, without_folders
from faultscope.campaign.analysis import breakdowns, results
from faultscope.campaign.analysis.evidence import evidence_report
from faultscope.campaign.analysis.measured import MeasuredModel
from faultscope.campaign.analysis.schedule import pass_limit
from faultscope.campaign.store.records import Target
from faultscope.campaign.store.table import TrialTable
from faultscope.engine import Outcome
from faultscope.stats.interval import Interval, Rate

HOURS_PER_YEAR = 8766


def failed_models(targets: list[Target]) -> list[results.FailedModel]:
    """The models that could not be run. Errors name no folder, since reports are shared."""
    failed = [
        results.FailedModel(target.name, target.error.replace(target.source, target.name))
        for target in targets
        if target.error
    ]
    return without_folders(failed, [target.source for target in targets], any_spaces=True)


def model_report(model: MeasuredModel, upset_rate: float | None) -> results.ModelReport:
    spec, facts, population = model.spec, model.facts, model.population
    faults, pooled, table = model.faults, model.faults.pooled(), model.table
    hard_rate, limit = faults.rate("hard"), population.trial_limit(table.cells)
    classes, groups = breakdowns.class_reports(faults, table), breakdowns.group_reports(faults, table)
    aimed_at = {name: group.hard_rate for name, group in groups.items()} or {model.target.name: hard_rate}
    imprecise = {name: rate for name, rate in aimed_at.items() if not rate.has_precision(spec.precision or 0)}
    per_year = None
    if upset_rate and classes and spec.faults.in_file and hard_rate.estimate is not None:
        upsets = upset_rate * model.n_bits / 1e6 * HOURS_PER_YEAR / 1e9
        per_year = Interval(hard_rate.estimate, hard_rate.low, hard_rate.high).times(upsets)
    report = results.ModelReport(
        name=model.target.name,
        source=shared_path(model.target.source),
        **msgspec.structs.asdict(facts),
        trials=len(table),
        trial_limit=limit,
        complete=model.complete,
        precision_reached=not imprecise if spec.precision else None,
        population=model.n_bits,
        strata=len(table.starts),
        hard_rate=hard_rate,
        loud_rate=faults.rate("loud"),
        outcomes={outcome.value: faults.rate(outcome.value) for outcome in Outcome},
        by_class={name: found.hard_rate for name, found in classes.items()},
        classes=classes,
        hard_failures_per_device_year=per_year,
        defences=breakdowns.defence_scores(pooled, table),
        sweep=breakdowns.sweep_report(faults, table, model.n_bits) if spec.faults.error_rates else None,
        worst=model.worst,
        workers=_workers(table),
        blind_spots=_blind_spots(table) if spec.faults.in_file else None,
        engine_seconds=float(table.seconds.sum()),
        notes=[*_notes(model, limit, imprecise), *model.stored_notes],
        metrics=breakdowns.metric_reports(pooled, table),
        groups=groups,
        fault=model.spec.fault_names[0],
        drawn_from=population.description,
        corrections=breakdowns.correction_reports(pooled),
        running=breakdowns.running_report(faults, table),
        evidence=evidence_report(model.estimator),
        **breakdowns.metric_summaries(pooled, table, results.ModelReport),
    )
    changed = report.tasks.answer_changed_rate if report.tasks else None
    return msgspec.structs.replace(report, answer_changed_rate=changed)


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


def _notes(model: MeasuredModel, limit: int, imprecise: dict[str, Rate]) -> Iterator[str]:
    spec, table, estimator, complete = model.spec, model.table, model.estimator, model.complete
    unit = "passes" if estimator.survey else "trials"
    spent = f"{estimator.n_passes:,} of at most {pass_limit(estimator):,} {unit}"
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
