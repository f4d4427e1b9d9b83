"""Rates in parts of a model's population: by class, by group, by error rate, by defence and by metric."""

import math
from collections.abc import Callable

import numpy as np

from faultscope.campaign.analysis import results
from faultscope.campaign.design.strata import group_spans
from faultscope.campaign.design.sweep import half_failure_rate
from faultscope.campaign.store.table import TrialTable
from faultscope.engine import Outcome, saturating_exp
from faultscope.engine.metrics import generation
from faultscope.layout.quants import BitClass
from faultscope.stats.estimate import Flags, Floats
from faultscope.stats.interval import Rate

# Drift below 10 ** -10 nats is all one bin, as is drift above 10 ** 3.
DRIFT_BINS = range(-20, 7)


def class_report(table: TrialTable, bit_class: BitClass, population: int) -> results.ClassReport:
    sample, hard = table.sample, table.hard
    roles = list(dict.fromkeys(cell.role or "" for cell in table.cells))
    in_class = np.array([cell.bit_class is bit_class for cell in table.cells])
    cell_role = np.array([roles.index(cell.role or "") for cell in table.cells], float)
    cell_rank = np.array([cell.rank for cell in table.cells], float)
    among = in_class[table.cell]

    def by_bit(cells: Flags) -> dict[int, Rate]:
        return table.rates_by(
            cell_rank[table.cell], hard, cells[table.cell], lambda rank: cells & (cell_rank == rank)
        )

    def by_layer(cells: Flags) -> dict[int, Rate]:
        return table.rates_by(
            table.layer, hard, cells[table.cell], lambda layer: cells & table.cells_in_layer(layer)
        )

    by_role = table.rates_by(cell_role[table.cell], hard, among, lambda role: in_class & (cell_role == role))

    def by_role_and(rates_in: Callable[[Flags], dict[int, Rate]]) -> dict[str, dict[int, Rate]]:
        found = {roles[index]: rates_in(in_class & (cell_role == index)) for index in by_role}
        return {name: rates for name, rates in found.items() if rates}

    drifted = among & (table.kl_mean > 0)
    bins = np.clip(np.floor(2 * np.log10(table.kl_mean[drifted])), DRIFT_BINS[0], DRIFT_BINS[-1])
    return results.ClassReport(
        population=population,
        hard_rate=sample.rate(hard, among),
        loud_rate=sample.rate(table.loud, among),
        degraded_rate=sample.rate(table.having(Outcome.DEGRADED), among),
        by_bit=by_bit(in_class),
        by_role={roles[index]: rate for index, rate in by_role.items()},
        by_layer=by_layer(in_class),
        by_role_and_bit=by_role_and(by_bit),
        by_role_and_layer=by_role_and(by_layer),
        defences=defence_scores(table, among),
        drift=_shares(table, bins, drifted, among),
        metrics=metric_reports(table, among),
    )


def group_reports(table: TrialTable) -> dict[str, results.GroupReport]:
    reports = {}
    for name, span in group_spans(table.cells).items():
        if name is not None:
            among = (span.start <= table.cell) & (table.cell < span.stop)
            reports[name] = results.GroupReport(
                population=sum(table.cells[index].population for index in span),
                hard_rate=table.sample.rate(table.hard, among),
                loud_rate=table.sample.rate(table.loud, among),
                degraded_rate=table.sample.rate(table.having(Outcome.DEGRADED), among),
                metrics=metric_reports(table, among),
            )
    return reports


def _shares(table: TrialTable, keys: Floats, picked: Flags, among: Flags) -> dict[int, float]:
    """A weighted histogram of the picked trials' keys, as shares of a wider domain."""
    weights = table.sample.weights[table.sample.stratum]
    values, places = np.unique(keys.astype(np.int64), return_inverse=True)
    shares = np.bincount(places, weights[picked]) / (weights[among].sum() or 1)
    return dict(zip(values.tolist(), shares.tolist(), strict=True))


def defence_scores(table: TrialTable, within: Flags) -> dict[str, results.DefenceScore]:
    overheads = next((clean.defence_bytes for clean in table.calibrations.values()), {})
    harmless = table.having(Outcome.MASKED, Outcome.BENIGN)
    return {
        name: results.DefenceScore(
            recall=table.sample.rate(table.alarms[name], table.hard & within, within=within),
            harmless_alarms=table.sample.rate(table.alarms[name], harmless & within, within=within),
            overhead_bytes=n_bytes,
        )
        for name, n_bytes in overheads.items()
    }


def metric_reports(table: TrialTable, among: Flags) -> dict[str, results.MetricReport]:
    return {
        metric: results.MetricReport(
            events={
                name: _event_rate(table, column, among)
                for name, column in table.events.get(metric, {}).items()
            },
            values={
                name: table.sample.mean(column, among)
                for name, column in table.values.get(metric, {}).items()
            },
        )
        for metric in {**table.events, **table.values}
    }


def _event_rate(table: TrialTable, column: Floats, among: Flags) -> Rate:
    """Among the trials that recorded it."""
    return table.sample.rate(column == 1, among & ~np.isnan(column))


def generation_report(table: TrialTable, among: Flags) -> results.GenerationReport:
    absent = np.full(len(table), np.nan)
    events = table.events.get(generation.NAME, {})
    diverged, empty, loops = (events.get(name, absent) for name in ("diverged", "empty", "loops"))
    beyond_floor = events.get("beyond_floor", absent)
    diverged_at = table.values.get(generation.NAME, {}).get("diverged_at", absent)
    ran, has_diverged = among & ~np.isnan(diverged), among & (diverged == 1)
    shares = _shares(table, diverged_at[has_diverged], has_diverged, ran)
    halfway = np.searchsorted(np.cumsum(list(shares.values())), sum(shares.values()) / 2)
    return results.GenerationReport(
        diverged=_event_rate(table, diverged, among),
        empty=_event_rate(table, empty, among),
        loops=_event_rate(table, loops, among),
        missed_by_probe=table.sample.rate(((empty == 1) | (loops == 1)) & ~table.hard, ran),
        first_divergence=shares,
        median_divergence=list(shares)[halfway] if shares else None,
        beyond_floor=_event_rate(table, beyond_floor, among),
    )


def sweep_report(table: TrialTable, n_bits: int) -> results.Sweep:
    points = []
    for index, cell in enumerate(table.cells):
        assert cell.error_rate
        among = table.cell == index
        loaded = np.nan_to_num(table.log_ppl_ratio[among & ~table.loud], nan=math.inf)
        quartiles = np.quantile(loaded, (0.25, 0.5, 0.75), method="inverted_cdf") if len(loaded) else ()
        points.append(
            results.SweepPoint(
                error_rate=cell.error_rate,
                expected_flips=cell.error_rate * n_bits,
                hard_rate=table.sample.rate(table.hard, among),
                loud_rate=table.sample.rate(table.loud, among),
                failure_rate=table.sample.rate(table.hard | table.loud, among),
                ppl_ratio_quartiles=[saturating_exp(q) if q < 1e300 else None for q in quartiles],
                defences=defence_scores(table, among),
                generation=generation_report(table, among) if table.spec.generation else None,
                metrics=metric_reports(table, among),
            )
        )
    columns = [(p.error_rate, p.failure_rate.trials, p.failure_rate.events) for p in points]
    return results.Sweep(points=points, half_failure_rate=half_failure_rate(*np.array(columns, np.float64).T))
