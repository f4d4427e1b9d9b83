"""Keeps a pool busy with one model's trials, and hands their results to the ledger in the order of draws."""

import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

import msgspec
import numpy as np

from faultscope.bitmap import BitMap, Site
from faultscope.campaign.records import Batch, Calibration, Result, Target, pack_bits
from faultscope.campaign.spec import Spec
from faultscope.campaign.stats.sampler import Draw, draws
from faultscope.campaign.stats.strata import Design
from faultscope.campaign.store.database import StoredTrial, as_text, first_trial_id
from faultscope.campaign.store.writer import Ledger
from faultscope.campaign.workers.local import Pool
from faultscope.campaign.workers.worker import Station
from faultscope.container import Model
from faultscope.errors import EngineError
from faultscope.faults import Fault, FaultModel, parse_fault_model
from faultscope.progress import progress_bar

_MAX_BATCH_TRIALS = 512
_MAX_BATCH_BITS = 1 << 18
# How far each worker may run ahead of a trial that hangs.
_BATCHES_AHEAD = 64
_WAKE_EVERY_S = 0.5


class Planned(NamedTuple):
    trial_id: int
    draw: Draw
    site: Site | None
    fault: Fault


def planned_trials(
    model: Model, target: Target, spec: Spec, design: Design, span: range
) -> Iterator[Planned]:
    bitmap, address = BitMap(model), design.addresses()
    fault_model = parse_fault_model(spec.faults.model)
    order = draws(design.cells, seed=spec.seed, stratified=spec.sampling == "stratified")
    for number, draw in enumerate(itertools.islice(order, span.start, span.stop), span.start):
        rate = design.cells[draw.cell].error_rate
        site = None if rate else bitmap.locate(address(draw.place))
        if site and fault_model.kind == "flip":
            fault = Fault(np.array([site.bit]))
        else:
            striking = FaultModel("ber", (rate,)) if rate else fault_model
            fault = striking.strike(
                model, site.bit if site else 0, rng=np.random.default_rng([spec.seed, number])
            )
        yield Planned(first_trial_id(target) + number, draw, site, fault)


def stored(trial: Planned, kind: str, result: Result) -> StoredTrial:
    site, fault = trial.site, trial.fault
    just_its_site = site is not None and len(fault) == 1 and fault.bits[0] == site.bit
    place = (
        (site.tensor, site.role, site.layer, site.block, site.field, site.field_bit) if site else (None,) * 6
    )
    return StoredTrial._make(
        (
            trial.trial_id,
            trial.draw.cell,
            trial.draw.cut,
            site.bit if site else None,
            None if just_its_site else pack_bits(fault),
            *place,
            kind,
            *msgspec.structs.astuple(result.measured),
            sum(alarm << bit for bit, alarm in enumerate(result.alarms.values())) if result.alarms else None,
            as_text(result.generated) if result.generated else None,
        )
    )


class _Dispatch:
    """Batches under way, oldest first. They are sized to take the pool's `batch_s` each."""

    def __init__(self, pool: Pool, trials: Iterator[Planned]) -> None:
        self._pool, self._trials = pool, trials
        self.queue: deque[tuple[list[Planned], Future[Batch]]] = deque()
        self.running: set[Future[Batch]] = set()
        self._size = 1
        self._trials_seen, self._seconds_seen = 0.0, 0.0

    def top_up(self) -> None:
        """Two batches a worker, so that the next is waiting when one ends."""
        workers = self._pool.size()
        while len(self.running) < 2 * workers and len(self.queue) < _BATCHES_AHEAD * workers:
            batch, n_bits = [], 0
            for trial in self._trials:
                batch.append(trial)
                n_bits += len(trial.fault)
                if len(batch) >= self._size or n_bits >= _MAX_BATCH_BITS:
                    break
            if not batch:
                return
            future = self._pool.submit(
                Station.measure, [trial.fault for trial in batch], not self._pool.alike
            )
            self.queue.append((batch, future))
            self.running.add(future)

    def finished(self) -> Iterator[Batch]:
        done, self.running = wait(self.running, _WAKE_EVERY_S, FIRST_COMPLETED)
        for future in done:
            batch = future.result()
            self._trials_seen = 0.95 * self._trials_seen + len(batch.results)
            self._seconds_seen = 0.95 * self._seconds_seen + batch.seconds
            fitting = int(self._pool.batch_s * self._trials_seen / max(self._seconds_seen, 1e-9))
            self._size = max(min(fitting, self._size + 1 + self._size // 4, _MAX_BATCH_TRIALS), 1)
            yield batch

    def ready(self) -> Iterator[tuple[list[Planned], Batch]]:
        """Only an unbroken prefix is stored: without its slow trials, a sample would be biased."""
        while self.queue and self.queue[0][1] not in self.running:
            trials, future = self.queue.popleft()
            yield trials, future.result()


def run_trials(
    pool: Pool,
    ledger: Ledger,
    trials: Iterator[Planned],
    calibrating: Future[Calibration] | None,
    *,
    label: str,
) -> None:
    """Run until the ledger is done. What has been measured is saved however this ends.

    Workers that are alike share one calibration, which is under way. Others send their own with each batch.
    """
    dispatch = _Dispatch(pool, trials)
    try:
        with progress_bar(label, total=ledger.forecast, unit="trial", initial=len(ledger)) as bar:
            while not ledger.done:
                dispatch.top_up()
                for batch in dispatch.finished():
                    if batch.calibration:
                        ledger.admit(batch.calibration)
                if calibrating and (calibrating.done() or not dispatch.running):
                    ledger.admit(calibrating.result())
                    calibrating = None
                if calibrating:
                    continue
                for planned, batch in dispatch.ready():
                    if batch.kind not in ledger.calibrations:
                        raise EngineError(
                            f"{label} failed the determinism check: two workers give different clean logits."
                        )
                    for trial, result in zip(planned, batch.results, strict=True):
                        ledger.add(stored(trial, batch.kind, result))
                ledger.save()
                bar.total = max(ledger.forecast, len(ledger))
                bar.update(len(ledger) - bar.n)
    finally:
        ledger.save(now=True)
