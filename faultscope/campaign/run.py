"""A campaign from its spec to its last trial, one model after another."""

import contextlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import NamedTuple

import msgspec

from faultscope.bitmap import select
from faultscope.campaign.records import Calibration, Job, RunInfo, Target
from faultscope.campaign.spec import Spec
from faultscope.campaign.stats.strata import Cell, Design, draw_up
from faultscope.campaign.store.database import Store
from faultscope.campaign.store.writer import Ledger
from faultscope.campaign.targets import facts_of, open_target
from faultscope.campaign.workers.dispatch import planned_trials, run_trials
from faultscope.campaign.workers.local import Pool
from faultscope.campaign.workers.worker import Station
from faultscope.container import Model
from faultscope.engine.runnable import require_runnable
from faultscope.errors import FaultscopeError, OutputError, SourceError
from faultscope.progress import log

MakePool = Callable[[Model, Job], Pool]

_TRIALS_WORTH_A_WORKER = 8


class ClusterError(FaultscopeError):
    """The cluster failed, which is no model's fault."""


class Prepared(NamedTuple):
    """A model whose design is frozen in the store, and the workers for it."""

    target: Target
    model: Model
    pool: Pool


def each_model(
    store: Store,
    info: RunInfo,
    make_pool: MakePool,
    work: Callable[[Prepared], None],
    *,
    meanwhile: Callable[[Pool], object] = lambda pool: None,
) -> None:
    """A model that can't be run has its error recorded, and the others go on.

    `meanwhile` may give the other workers something to do while the design waits for the first.
    """
    for position, target in enumerate(store.targets()):
        try:
            with _prepared(store, info, target, make_pool, meanwhile) as prepared:
                work(prepared)
        except (OutputError, ClusterError):
            raise
        except FaultscopeError as error:
            log.info("%s was skipped: %s", target.name, error)
            store.put_target(msgspec.structs.replace(store.targets()[position], error=str(error)))


@contextlib.contextmanager
def _prepared(
    store: Store, info: RunInfo, target: Target, make_pool: MakePool, meanwhile: Callable[[Pool], object]
) -> Iterator[Prepared]:
    spec, model = info.spec, open_target(target.source)
    require_runnable(model, info.probe.tokens)
    facts = facts_of(model)
    if target.facts and facts.sha256 != target.facts.sha256:
        raise SourceError(f"{target.source} has changed since its trials were planned.")
    job = Job(
        source=target.source,
        path=str(model.paths[0]),
        sha256=facts.sha256,
        n_bytes=facts.n_bytes,
        probe=info.probe,
        settings=spec.engine,
        defences=spec.defences,
        generation=spec.generation,
    )
    with contextlib.closing(make_pool(model, job)) as pool:
        design = None if target.facts else _design(spec, model, pool, meanwhile)
        target = msgspec.structs.replace(target, path=job.path, facts=facts, error=None)
        store.put_target(target, design)
        yield Prepared(target, model, pool)


def _design(spec: Spec, model: Model, pool: Pool, meanwhile: Callable[[Pool], object]) -> Design:
    focused = spec.precision is not None
    cheap_head = focused and spec.faults.model == "flip" and not (spec.engine.gpu_layers or spec.generation)
    groups = select(model, spec.faults.selection)
    if spec.uses_risk:
        scoring = pool.submit(Station.design, spec.faults.selection, focused, cheap_head)
        meanwhile(pool)
        return scoring.result()
    # A model that llama.cpp refuses must fail before anything about it is frozen.
    loading = pool.submit(Station.baseline)
    meanwhile(pool)
    loading.result()
    if spec.faults.error_rates:
        return Design([Cell(error_rate=rate) for rate in spec.faults.error_rates], [])
    return draw_up(model, groups, None, focused=focused, cheap_head=cheap_head)


def run_campaign(store: Store, info: RunInfo, make_pool: MakePool) -> None:
    calibrations: dict[Pool, Future[Calibration] | None] = {}

    def warm_up(pool: Pool) -> None:
        calibrations[pool] = pool.submit(Station.calibrate) if pool.alike else None
        for _ in range(min(pool.size(), info.spec.budget // _TRIALS_WORTH_A_WORKER) - 1 - pool.alike):
            pool.submit(Station.baseline)

    def run(prepared: Prepared) -> None:
        target, model, pool = prepared
        ledger = Ledger(store, target, info.spec)
        if not ledger.done:
            if pool not in calibrations:
                warm_up(pool)
            span = range(len(ledger), ledger.limit)
            trials = planned_trials(model, target, info.spec, store.design(target), span)
            run_trials(pool, ledger, trials, calibrations.pop(pool), label=target.name)

    each_model(store, info, make_pool, run, meanwhile=warm_up)
