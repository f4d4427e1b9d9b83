"""The parts of a model's report: by class, by group, by error rate, by defence and by metric."""

from typing import Any

import msgspec
import numpy as np

from faultscope.campaign.analysis import results
from faultscope.campaign.analysis.fault_set import FaultSet
from faultscope.campaign.analysis.splits import TrialSplit, split_by_cell, split_into_bands
from faultscope.campaign.design.strata import class_populations, group_spans
from faultscope.campaign.design.sweep import half_failure_rate
from faultscope.campaign.store.table import TrialTable
from faultscope.campaign.supplied import summarizing_metrics
from faultscope.engine import saturating_exp
from faultscope.engine.metrics.correction import CorrectionReport, summarize_correction
from faultscope.stats.interval import Rate

# Drift below 10 ** -10 nats is all one bin, as is drift above 10 ** 3.
DRIFT_BINS = range(-20, 7)
_N_BANDS = 6


def class_reports(faults: FaultSet, table: TrialTable) -> dict[str, results.ClassReport]:
    decades = np.log10(np.where(table.kl_mean > 0, table.kl_mean, np.nan))
    drift_bins = np.clip(np.floor(2 * decades), DRIFT_BINS[0], DRIFT_BINS[-1])
    reports = {}
    for name, population in class_populations(table.cells).items():
        part = faults.where(bit_class=name)
        roles = part.by("role")
        reports[name.value] = results.ClassReport(
            **msgspec.structs.asdict(_group_report(part, table, population)),
            by_bit=_hard_rates(part, "rank"),
            by_role=_hard_rates(part, "role"),
            by_layer=_hard_rates(part, "layer"),
            by_role_and_bit=_hard_rates_in_each(roles, "rank"),
            by_role_and_layer=_hard_rates_in_each(roles, "layer"),
            defences=defence_scores(part, table),
            drift=part.histogram(drift_bins),
        )
    return reports


def _hard_rates(faults: FaultSet, key: str) -> dict[Any, Rate]:
    return {value: part.rate("hard") for value, part in faults.by(key).items()}


def _hard_rates_in_each(parts: dict[str, FaultSet], key: str) -> dict[str, dict[int, Rate]]:
    return {name: rates for name, part in parts.items() if (rates := _hard_rates(part, key))}


def group_reports(faults: FaultSet, table: TrialTable) -> dict[str, results.GroupReport]:
    return {
        name: _group_report(faults.where(group=name), table, sum(table.cells[i].population for i in span))
        for name, span in group_spans(table.cells).items()
        if name is not None
    }


def _group_report(part: FaultSet, table: TrialTable, population: int) -> results.GroupReport:
    return results.GroupReport(
        population=population,
        hard_rate=part.rate("hard"),
        loud_rate=part.rate("loud"),
        degraded_rate=part.rate("degraded"),
        metrics=metric_reports(part, table),
    )


def defence_scores(faults: FaultSet, table: TrialTable) -> dict[str, results.DefenceScore]:
    clean = next(iter(table.calibrations.values()), None)
    if clean is None:
        return {}
    overheads = {name: (n_bytes, 0.0) for name, n_bytes in clean.defence_bytes.items()}
    if not table.spec.faults.in_file:
        overheads = {name: clean.defence_overheads[name] for name in overheads}
    return {
        name: results.DefenceScore(
            recall=faults.rate(f"alarms.{name}", among="hard"),
            harmless_alarms=faults.rate(f"alarms.{name}", among="harmless"),
            overhead_bytes=n_bytes,
            overhead_share=share,
        )
        for name, (n_bytes, share) in overheads.items()
    }


def correction_reports(faults: FaultSet) -> dict[str, CorrectionReport]:
    return {name: found for name in faults.defences if (found := summarize_correction(name, faults))}


def metric_reports(faults: FaultSet, table: TrialTable) -> dict[str, results.MetricReport]:
    """A rate for each event that a metric recorded, and a mean for each value."""
    return {
        metric: results.MetricReport(
            events={name: faults.rate(column) for name, column in table.events.get(metric, {}).items()},
            values={name: faults.mean(column) for name, column in table.values.get(metric, {}).items()},
        )
        for metric in {**table.events, **table.values}
    }


def metric_summaries(faults: FaultSet, table: TrialTable, shape: type[msgspec.Struct]) -> dict[str, Any]:
    """The metrics' own summaries, for those fields of a report that hold them."""
    metrics = [each for each in summarizing_metrics(table.spec) if each.field in shape.__struct_fields__]
    return {metric.field: metric.summarize(faults) for metric in metrics}


def sweep_report(faults: FaultSet, table: TrialTable, n_bits: int) -> results.Sweep:
    points = []
    for error_rate in table.spec.faults.error_rates:
        part = faults.where(error_rate=error_rate)
        quartiles = part.quantiles("log_ppl_ratio", (0.25, 0.5, 0.75), among=~table.loud)
        points.append(
            results.SweepPoint(
                error_rate=error_rate,
                expected_flips=error_rate * n_bits,
                hard_rate=part.rate("hard"),
                loud_rate=part.rate("loud"),
                failure_rate=part.rate("failed"),
                ppl_ratio_quartiles=[saturating_exp(q) if q < 1e300 else None for q in quartiles],
                defences=defence_scores(part, table),
                metrics=metric_reports(part, table),
                corrections=correction_reports(part),
                **metric_summaries(part, table, results.SweepPoint),
            )
        )
    columns = [(p.error_rate, p.failure_rate.trials, p.failure_rate.events) for p in points]
    return results.Sweep(points=points, half_failure_rate=half_failure_rate(*np.array(columns, np.float64).T))


def running_report(faults: FaultSet, table: TrialTable) -> results.RunningReport | None:
    """The rates of faults in the activations or the cache, by where and when they struck."""
    if np.isnan(table.position).all():
        return None
    changed = faults.reading("tasks", "answer_changed")

    def rates_of(part: FaultSet) -> results.PartRates:
        answers = part.rate(changed)
        return results.PartRates(
            part.rate("hard"), part.rate("degraded"), answers if answers.trials else None
        )

    def by(key: str | TrialSplit) -> dict[Any, results.PartRates]:
        return {value: rates_of(part) for value, part in faults.by(key).items()}

    return results.RunningReport(
        by_bit=by(split_by_cell(table, "bit", lambda cell: f"{cell.bit_class} {cell.rank}")),
        by_role=by("role"),
        by_layer=by("layer"),
        by_position=by("position"),
        by_layer_band=by(split_into_bands(table, "layer", _N_BANDS)),
        by_position_band=by(split_into_bands(table, "position", _N_BANDS)),
    )
