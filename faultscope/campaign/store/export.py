"""A results file as self-contained rows: its trials, and its other evidence."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec

from faultscope.base.errors import SourceError
from faultscope.base.files import StrPath
from faultscope.campaign.analysis.screens import planting_sizes
from faultscope.campaign.design.populations import population_of
from faultscope.campaign.design.strata import describe
from faultscope.campaign.store.evidence import (
    CENSUS,
    CONSTRUCTION,
    Effect,
    LoneFlip,
    Planting,
    PoolPass,
    Scouting,
)
from faultscope.campaign.store.opening import read_store
from faultscope.campaign.store.records import Target
from faultscope.campaign.store.rows import ROWS_VERSION, EvidenceRow, TrialRow
from faultscope.campaign.store.store import Store
from faultscope.campaign.store.table import OUTCOMES, TrialTable
from faultscope.engine import saturating_exp
from faultscope.engine.types import log_ppl_ratio


def model_rows(store: Store, target: Target, table: TrialTable) -> Iterator[TrialRow]:
    """The trials of a table that was read from this store, with all that is stored of each."""
    assert target.facts
    spec, cells, calibrations, sample = table.spec, table.cells, table.calibrations, table.sample
    population = population_of(spec)
    drawn_from = population.description
    # A run's rows keep the words of the version that began it.
    older_names: dict[str | None, str] = {"vocabulary": "reload"} if store.info().first_version == 1 else {}
    names = [describe(cells[first:last]) for first, last in itertools.pairwise([*table.starts, len(cells)])]
    trials = store.trials(target)
    for index, stratum in enumerate(sample.stratum.tolist()):
        trial = next(trials, None)
        # No two runs of a trial take the very same time.
        if trial is None or trial.measured.seconds != table.seconds[index]:
            raise SourceError(f"{store.path} holds another run than when it was opened. Open it again.")
        cell, clean, measured = cells[trial.cell], calibrations[trial.kind], trial.measured
        rise = log_ppl_ratio(measured, clean.baseline.nll)
        yield TrialRow(
            trial_id=trial.trial_id,
            model=target.name,
            bits=trial.bits,
            **msgspec.structs.asdict(trial.place),
            type=cell.type,
            bit_class=cell.bit_class,
            rank=cell.rank,
            in_head=cell.in_head,
            fault=population.fault_name(cell),
            stratum=names[stratum],
            population=int(sample.populations[stratum]),
            weight=float(sample.weights[stratum]),
            outcome=OUTCOMES[table.outcome[index]],
            ppl_ratio=None if rise is None else saturating_exp(rise),
            kl_mean=measured.kl_mean,
            top1_changed=measured.top1_changed,
            nll=measured.nll,
            identical=measured.identical,
            flat=measured.flat,
            retokenized=measured.retokenized,
            method=older_names.get(measured.method, measured.method),
            worker_kind=trial.kind,
            clean_nll=clean.baseline.nll if measured.clean_nll is None else measured.clean_nll,
            floor_kl=clean.noise_floor.kl_at(measured.depth),
            alarms={name: name in trial.alarms for name in clean.defence_bytes},
            version=ROWS_VERSION,
            sha256=target.facts.sha256,
            seed=spec.seed,
            drawn_from=drawn_from,
            group=cell.group,
            value_before=measured.value_before,
            value_after=measured.value_after,
            running_fault=trial.running_fault,
            metrics=trial.metrics,
            lanes=clean.baseline.lanes,
        )


def evidence_rows(run: StrPath) -> Iterator[EvidenceRow]:
    with read_store(run) as store:
        for target in store.targets():
            yield from _evidence_of(store, target)


def _evidence_of(store: Store, target: Target) -> Iterator[EvidenceRow]:
    survey = store.survey(target) if target.facts else None
    if survey is None:
        return
    row = partial(EvidenceRow, model=target.name)
    for cell in store.cells(target):
        if cell.evidence == CONSTRUCTION:
            bits = partial(row, bit_class=cell.bit_class, role=cell.role, field=cell.field, rank=cell.rank)
            yield bits(kind=CONSTRUCTION, n_bits=cell.population, hard_failures=0)
    if survey.census:
        for count in survey.census.counts:
            bits = partial(row, bit_class=count.bit_class, field=count.field, rank=count.rank)
            yield bits(kind=CENSUS, n_bits=count.bits, hard_failures=count.hard)
        for flip in survey.census.failures:
            yield row(kind="audit", **_flip_columns(flip))
    # Each pool comes before its parts, whatever the order in which they were run.
    pools = store.read(target, PoolPass)
    for pool in sorted(pools, key=lambda pool: (pool.screen, pool.unpooled, pool.first, -pool.size)):
        columns = _flip_columns(pool.flip) if pool.flip else _pass_columns(pool.size, pool.effect)
        yield row(
            kind="unpooled" if pool.unpooled else "pool", screen=pool.screen, first=pool.first, **columns
        )
    for scouting in store.read(target, Scouting):
        yield row(kind="scouting", **_flip_columns(scouting.flip))
    for planting in store.read(target, Planting):
        for size, effect in zip(planting_sizes(planting.size), planting.effects, strict=True):
            yield row(
                kind="planting", screen=planting.screen, site=planting.site, **_pass_columns(size, effect)
            )


def _pass_columns(n_bits: int, effect: Effect) -> dict[str, Any]:
    return {
        "n_bits": n_bits,
        "status": effect.status,
        "ppl_ratio": None if effect.log_ppl_ratio is None else saturating_exp(effect.log_ppl_ratio),
        "kl_mean": effect.kl_mean,
        "quiet": effect.is_quiet,
    }


def _flip_columns(flip: LoneFlip) -> dict[str, Any]:
    own = {"site": flip.site, "bit_class": flip.bit_class, "hard_failures": int(flip.effect.is_hard())}
    return _pass_columns(1, flip.effect) | own
