"""The evidence other than single trials, as rows of one shape."""

from collections.abc import Iterator

import msgspec

from faultscope.base.files import StrPath
from faultscope.campaign.analysis.screens import planting_sizes
from faultscope.campaign.store.evidence import (
    CENSUS,
    CONSTRUCTION,
    Census,
    Effect,
    LoneFlip,
    Planting,
    PoolPass,
    Scouting,
)
from faultscope.campaign.store.opening import read_store
from faultscope.campaign.store.records import Target
from faultscope.campaign.store.store import Store
from faultscope.engine.types import Status, saturating_exp


class EvidenceRow(msgspec.Struct, frozen=True, kw_only=True):
    """A count of bits, or one pass. docs/reference/formats.md says which columns each kind has."""

    model: str
    kind: str
    screen: str | None = None
    bit_class: str | None = None
    role: str | None = None
    field: str | None = None
    rank: int | None = None
    n_bits: int
    hard_failures: int | None = None
    first: int | None = None
    site: int | None = None
    status: Status | None = None
    ppl_ratio: float | None = None
    kl_mean: float | None = None
    quiet: bool | None = None


def evidence_rows(run: StrPath) -> Iterator[EvidenceRow]:
    with read_store(run) as store:
        for target in store.targets():
            yield from _model_rows(store, target)


def _model_rows(store: Store, target: Target) -> Iterator[EvidenceRow]:
    survey = store.survey(target) if target.facts else None
    if survey is None:
        return
    name = target.name
    for cell in store.cells(target):
        if cell.evidence == CONSTRUCTION:
            yield EvidenceRow(
                model=name,
                kind=CONSTRUCTION,
                bit_class=cell.bit_class,
                role=cell.role,
                field=cell.field,
                rank=cell.rank,
                n_bits=cell.population,
                hard_failures=0,
            )
    if survey.census:
        yield from _census_rows(name, survey.census)
    records = store.steps(target)
    # Each pool comes before its parts, whatever the order in which they were run.
    pools = [record for record in records if isinstance(record, PoolPass)]
    pools.sort(key=lambda pool: (pool.screen, pool.unpooled, pool.first, -pool.size))
    for record in [*pools, *(record for record in records if not isinstance(record, PoolPass))]:
        match record:
            case PoolPass(flip=LoneFlip() as flip):
                row = _flip_row(name, "unpooled" if record.unpooled else "pool", flip)
                yield msgspec.structs.replace(row, screen=record.screen, first=record.first)
            case PoolPass():
                row = _pass_row(name, "pool", record.size, record.effect)
                yield msgspec.structs.replace(row, screen=record.screen, first=record.first)
            case Planting():
                for size, effect in zip(planting_sizes(record.size), record.effects, strict=True):
                    row = _pass_row(name, "planting", size, effect)
                    yield msgspec.structs.replace(row, screen=record.screen, site=record.site)
            case Scouting():
                yield _flip_row(name, "scouting", record.flip)


def _census_rows(model: str, census: Census) -> Iterator[EvidenceRow]:
    for count in census.counts:
        yield EvidenceRow(
            model=model,
            kind=CENSUS,
            bit_class=count.bit_class,
            field=count.field,
            rank=count.rank,
            n_bits=count.bits,
            hard_failures=count.hard,
        )
    for flip in census.failures:
        yield _flip_row(model, "audit", flip)


def _pass_row(model: str, kind: str, n_bits: int, effect: Effect) -> EvidenceRow:
    ratio = None if effect.log_ppl_ratio is None else saturating_exp(effect.log_ppl_ratio)
    return EvidenceRow(
        model=model,
        kind=kind,
        n_bits=n_bits,
        status=effect.status,
        ppl_ratio=ratio,
        kl_mean=effect.kl_mean,
        quiet=effect.is_quiet,
    )


def _flip_row(model: str, kind: str, flip: LoneFlip) -> EvidenceRow:
    row = _pass_row(model, kind, 1, flip.effect)
    return msgspec.structs.replace(
        row, site=flip.site, bit_class=flip.bit_class, hard_failures=int(flip.effect.is_hard())
    )
