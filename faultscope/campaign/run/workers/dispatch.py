"""Keeps a pool busy with one model's trials, and hands back their results in the order of draws."""

from collections import deque
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from typing import NamedTuple

from faultscope.campaign.design.sampler import Draw
from faultscope.campaign.run.workers.local import WorkerPool
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.store.records import Place, StoredTrial, TrialBatch, pack_bits
from faultscope.engine.lanes.width import PASSES_PER_BATCH
from faultscope.faults import Fault, Intervention
from faultscope.trials.runner import Result

_MAX_BATCH_TRIALS = 512
# A batch is sorted by layer, so the larger it is the less its lanes idle.
_LONGER_WITH_LANES = 10
_MAX_BATCH_BITS = 1 << 18
# How far each worker may run ahead of a trial that hangs.
_BATCHES_AHEAD = 64
_WAKE_EVERY_S = 0.5


class Planned(NamedTuple):
    trial_id: int
    draw: Draw
    fault: Intervention
    place: Place

    def stored(self, kind: str, result: Result) -> StoredTrial:
        fault, packed_bits = self.fault, None
        if isinstance(fault, Fault) and not (len(fault) == 1 and fault.bits[0] == self.place.site):
            packed_bits = pack_bits(fault)
        return StoredTrial(
            trial_id=self.trial_id,
            cell=self.draw.cell,
            cut=self.draw.cut,
            place=self.place,
            packed_bits=packed_bits,
            running_fault=result.shaped or fault.running,
            kind=kind,
            measured=result.measured,
            alarms=tuple(name for name, alarm in result.alarms.items() if alarm),
            metrics=result.metrics,
        )


class Dispatch:
    """Batches under way, oldest first. They are sized to take the pool's `batch_s` each.

    None among the `trials` means that the next one is not known yet. A trial that is among the `spare` ones
    is not measured again. With lanes, a batch holds whole passes.
    """

    def __init__(
        self, pool: WorkerPool, trials: Iterator[Planned | None], spare: Mapping[int, StoredTrial], lanes: int
    ) -> None:
        self._pool, self._trials, self._spare = pool, trials, spare
        self._queue: deque[tuple[list[Planned], Future[TrialBatch]]] = deque()
        self.running: set[Future[TrialBatch]] = set()
        self._lanes = self._size = lanes
        self._trials_seen, self._seconds_seen = 0.0, 0.0

    def top_up(self) -> None:
        """Submit two batches a worker, so that the next is waiting when one ends."""
        workers = self._pool.size()
        while len(self.running) < 2 * workers and len(self._queue) < _BATCHES_AHEAD * workers:
            batch = self._next_batch()
            if not batch:
                return
            due = [trial for trial in batch if not self._is_spare(trial)]
            faults, sites = [trial.fault for trial in due], [trial.place.site for trial in due]
            future = self._pool.submit(CampaignWorker.measure, faults, sites, not self._pool.alike)
            self._queue.append((batch, future))
            self.running.add(future)

    def _next_batch(self) -> list[Planned]:
        batch, n_bits = [], 0
        for trial in self._trials:
            if trial is None:
                break
            batch.append(trial)
            n_bits += len(trial.fault.in_file) + len(trial.fault.upsets)
            if len(batch) >= self._size or n_bits >= _MAX_BATCH_BITS:
                break
        return batch

    def _is_spare(self, trial: Planned) -> bool:
        spare = self._spare.get(trial.trial_id)
        return spare is not None and (spare.cell, spare.place) == (trial.draw.cell, trial.place)

    def finished(self) -> Iterator[TrialBatch]:
        done, self.running = wait(self.running, _WAKE_EVERY_S, FIRST_COMPLETED)
        for future in done:
            batch = future.result()
            self._trials_seen = 0.95 * self._trials_seen + len(batch.results)
            self._seconds_seen = 0.95 * self._seconds_seen + batch.seconds
            fitting = int(self._pool.batch_s * self._trials_seen / max(self._seconds_seen, 1e-9))
            if self._lanes == 1:
                self._size = max(min(fitting, self._size + 1 + self._size // 4, _MAX_BATCH_TRIALS), 1)
            else:
                passes = min(_LONGER_WITH_LANES * fitting, 2 * self._size) // self._lanes
                self._size = self._lanes * max(min(passes, PASSES_PER_BATCH), 1)
            yield batch

    def ready(self) -> Iterator[StoredTrial]:
        """Yield the unbroken prefix of finished trials. Without its slow ones, a sample would be biased."""
        while self._queue and self._queue[0][1] not in self.running:
            trials, future = self._queue.popleft()
            batch = future.result()
            results = iter(batch.results)
            for trial in trials:
                spare = self._is_spare(trial)
                yield self._spare[trial.trial_id] if spare else trial.stored(batch.kind, next(results))
