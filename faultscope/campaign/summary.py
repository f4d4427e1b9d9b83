"""From a results file to its report."""

import shlex
from collections.abc import Iterator

import numpy as np

from faultscope.campaign import results
from faultscope.campaign.records import Target, unpack_bits
from faultscope.campaign.spec import Spec
from faultscope.campaign.stats.estimate import NOT_MEASURED, Flags, Ints, Rate
from faultscope.campaign.stats.sampler import checkpoints
from faultscope.campaign.stats.strata import class_populations
from faultscope.campaign.stats.sweep import summarize_sweep
from faultscope.campaign.store.database import SCHEMA_VERSION, Store, first_trial_id
from faultscope.campaign.store.table import OUTCOMES, Table, read_table
from faultscope.campaign.store.writer import trial_limit
from faultscope.engine import Outcome, saturating_exp
from faultscope.engine.types import COLLAPSE_RATIO
from faultscope.quants import BitClass

N_WORST = 10
HOURS_PER_YEAR = 8766
# Drift below 10 ** -10 nats is all one bin, as is drift above 10 ** 3.
DRIFT_BINS = range(-20, 7)


def summarize_run(store: Store, *, collapse_ratio: float, upset_rate: float | None) -> results.CampaignReport:
    info, targets = store.info(), store.targets()
    upset_rate = upset_rate or info.spec.upset_rate
    planned = [target for target in targets if target.facts]
    return results.CampaignReport(
        run=store.path,
        schema_version=SCHEMA_VERSION,
        models=[_model(store, info.spec, target, collapse_ratio, upset_rate) for target in planned],
        failed=[results.FailedModel(target.name, target.error) for target in targets if target.error],
        pending=[target.name for target in targets if not target.facts and not target.error],
        collapse_ratio=collapse_ratio,
        upset_rate=upset_rate,
        spec=info.spec,
        environment=info.environment,
    )


def _model(
    store: Store, spec: Spec, target: Target, collapse_ratio: float, upset_rate: float | None
) -> results.ModelReport:
    facts, table = target.facts, read_table(store, target, collapse_ratio)
    assert facts
    populations = class_populations(table.cells)
    population = sum(populations.values()) or 8 * facts.n_bytes
    limit = trial_limit(spec, table.cells)

    def overall(event: Flags) -> Rate:
        # Pooling a sweep's error rates would only tell which rates were chosen.
        return NOT_MEASURED if len(spec.faults.sweep) > 1 else table.sample.rate(event)

    hard_rate = overall(table.hard)
    reached = hard_rate.has_precision(spec.precision) if spec.precision else None
    complete = len(table) >= limit or bool(spec.precision and _stopped(store, target, spec, table))
    classes = {name.value: _class(table, name, size) for name, size in populations.items()}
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
        population=population,
        strata=len(table.starts),
        hard_rate=hard_rate,
        loud_rate=overall(table.loud),
        outcomes={outcome.value: overall(table.having(outcome)) for outcome in Outcome},
        by_class={name: found.hard_rate for name, found in classes.items()},
        classes=classes,
        hard_failures_per_device_year=_per_year(hard_rate, population, upset_rate) if classes else None,
        defences=_defences(table, np.ones(len(table), np.bool_)),
        generation=_generation(table) if spec.generation else None,
        sweep=summarize_sweep(table, population) if spec.faults.error_rates else None,
        worst=list(_worst(store, target, table)),
        workers=_workers(table),
        blind_spots=_blind_spots(table),
        engine_seconds=float(table.seconds.sum()),
        notes=list(_notes(spec, table, limit, complete=complete, reached=reached)),
    )


def _stopped(store: Store, target: Target, spec: Spec, table: Table) -> bool:
    """The stopping rule goes by the usual threshold, whichever one this report applies."""
    if table.collapse_ratio != COLLAPSE_RATIO:
        table = read_table(store, target)
    at_checkpoint = next(count for count in checkpoints() if count >= len(table)) == len(table)
    return at_checkpoint and table.sample.rate(table.hard).has_precision(spec.precision or 0)


def _class(table: Table, bit_class: BitClass, population: int) -> results.ClassReport:
    sample, hard = table.sample, table.hard
    among = table.by_cell([cell.bit_class is bit_class for cell in table.cells])
    roles = list(dict.fromkeys(cell.role or "" for cell in table.cells if cell.bit_class is bit_class))
    role = table.by_cell([roles.index(c.role or "") if c.bit_class is bit_class else -1 for c in table.cells])
    rank = table.by_cell([-1 if cell.rank is None else cell.rank for cell in table.cells])

    def by_role_and(key: Ints, *, crosses_strata: bool = False) -> dict[str, dict[int, Rate]]:
        found = {
            name: sample.rates_by(key, hard, (role == i) & (key >= 0), crosses_strata=crosses_strata)
            for i, name in enumerate(roles)
        }
        return {name: rates for name, rates in found.items() if rates}

    drifted = among & (table.kl_mean > 0)
    bins = np.clip(np.floor(2 * np.log10(table.kl_mean[drifted])), DRIFT_BINS[0], DRIFT_BINS[-1])
    return results.ClassReport(
        population=population,
        hard_rate=sample.rate(hard, among),
        loud_rate=sample.rate(table.loud, among),
        degraded_rate=sample.rate(table.having(Outcome.DEGRADED), among),
        by_bit=sample.rates_by(rank, hard, among & (rank >= 0)),
        by_role={roles[index]: rate for index, rate in sample.rates_by(role, hard, among).items()},
        by_layer=sample.rates_by(table.layer, hard, among & (table.layer >= 0), crosses_strata=True),
        by_role_and_bit=by_role_and(rank),
        by_role_and_layer=by_role_and(table.layer, crosses_strata=True),
        defences=_defences(table, among),
        drift=_shares(table, bins.astype(np.int64), drifted, among),
    )


def _shares(table: Table, keys: Ints, picked: Flags, among: Flags) -> dict[int, float]:
    """A weighted histogram of the picked trials' keys, as shares of a wider domain."""
    weights = table.sample.weights[table.sample.stratum]
    values, places = np.unique(keys, return_inverse=True)
    shares = np.bincount(places, weights[picked]) / (weights[among].sum() or 1)
    return dict(zip(values.tolist(), shares.tolist(), strict=True))


def _per_year(rate: Rate, n_bits: int, upset_rate: float | None) -> results.Expectation | None:
    if upset_rate is None or rate.estimate is None:
        return None
    upsets = upset_rate * n_bits / 1e6 * HOURS_PER_YEAR / 1e9
    return results.Expectation(upsets * rate.estimate, upsets * rate.low, upsets * rate.high)


def _defences(table: Table, within: Flags) -> dict[str, results.DefenceScore]:
    overheads = next((clean.defence_bytes for clean in table.calibrations.values()), {})
    harmless = table.having(Outcome.MASKED, Outcome.BENIGN)
    alarms = {name: (table.alarms >> bit & 1).astype(np.bool_) for bit, name in enumerate(overheads)}
    return {
        name: results.DefenceScore(
            recall=table.sample.rate(alarm, table.hard & within, within=within),
            harmless_alarms=table.sample.rate(alarm, harmless & within, within=within),
            overhead_bytes=overheads[name],
        )
        for name, alarm in alarms.items()
    }


def _generation(table: Table) -> results.GenerationReport:
    ran, diverged, broken = table.diverged_at >= -1, table.diverged_at >= 0, table.broken_text
    shares = _shares(table, table.diverged_at[diverged], diverged, ran)
    halfway = np.searchsorted(np.cumsum(list(shares.values())), sum(shares.values()) / 2)
    return results.GenerationReport(
        diverged=table.sample.rate(diverged, ran),
        empty=table.sample.rate(broken & 1 > 0, ran),
        loops=table.sample.rate(broken & 2 > 0, ran),
        missed_by_probe=table.sample.rate((broken > 0) & ~table.hard, ran),
        first_divergence=shares,
        median_divergence=list(shares)[halfway] if shares else None,
    )


def _worst(store: Store, target: Target, table: Table) -> Iterator[results.WorstFault]:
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
            site=trial.site,
            n_bits=len(unpack_bits(trial.site, trial.bits)),
            tensor=trial.tensor,
            bit_class=cell.bit_class,
            rank=cell.rank,
            outcome=OUTCOMES[table.outcome[index]],
            ppl_ratio=None if trial.nll is None else saturating_exp(table.log_ppl_ratio[index]),
            kl_mean=trial.kl_mean,
            command=shlex.join(
                ["faultscope", "inject", "--from", store.path, "--trial", str(trial.trial_id)]
            ),
        )


def _workers(table: Table) -> list[results.WorkerKind]:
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


def _blind_spots(table: Table) -> results.BlindSpots | None:
    clean = next((calibration.baseline for calibration in table.calibrations.values()), None)
    if clean is None:
        return None
    return results.BlindSpots(
        embedding_rows=clean.vocabulary_size,
        embedding_rows_unused=clean.vocabulary_size - clean.tokens_used,
        experts=clean.experts,
        experts_unused=clean.experts - clean.experts_used,
    )


def _notes(spec: Spec, table: Table, limit: int, *, complete: bool, reached: bool | None) -> Iterator[str]:
    if not complete:
        yield f"Unfinished, after {len(table):,} of at most {limit:,} trials. The same command resumes it."
    elif limit < spec.budget:
        yield f"The selection holds only {limit:,} bits, and none is tried twice."
    if complete and reached is False:
        yield f"The precision of {spec.precision:g} was not reached in {len(table):,} trials."
    if len(np.unique(table.kind)) > 1:
        yield "A mixture of kinds of worker ran these trials. Each is judged against its own kind's baseline."
    yield from dict.fromkeys(note for clean in table.calibrations.values() for note in clean.baseline.notes)
