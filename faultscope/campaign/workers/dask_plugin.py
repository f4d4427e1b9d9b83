"""What runs inside a Dask worker: it keeps one station, for the campaign that last asked."""

import asyncio
import functools
import itertools
import os
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from filelock import BaseFileLock, FileLock, Timeout

from faultscope.campaign.records import Job
from faultscope.campaign.targets import find_by_digest
from faultscope.campaign.workers.local import visible_gpus
from faultscope.campaign.workers.worker import Station

T = TypeVar("T")

# A coordinator that was killed never says goodbye.
_IDLE_S = 120.0


class Berth:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ticket: str | None = None
        self._station: Station | None = None
        self._idle: threading.Timer | None = None
        self._claim: BaseFileLock | None = None

    @functools.cached_property
    def gpu_environment(self) -> dict[str, str]:
        """Workers that see the same GPUs number themselves with locks, which end with their processes."""
        gpus = visible_gpus()
        for index in itertools.count() if len(gpus) > 1 else ():
            name = f"faultscope-{os.getuid()}-gpu-{gpus[index % len(gpus)]}-{index // len(gpus)}.lock"
            self._claim = FileLock(Path(tempfile.gettempdir()) / name, blocking=False, thread_local=False)
            try:
                self._claim.acquire()
            except Timeout:
                continue
            return {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]}
        return {}

    def run(self, ticket: str, job: Job, threads: int, task: Callable[[Station], T]) -> T:
        with self._lock:
            if self._idle:
                self._idle.cancel()
            if self._station is None or self._ticket != ticket:
                self._close()
                settings = msgspec.structs.replace(job.settings, threads=job.settings.threads or threads)
                env = self.gpu_environment if settings.gpu_layers else {}
                self._station = Station(
                    msgspec.structs.replace(job, settings=settings), find_by_digest(job), env
                )
                self._ticket = ticket
            try:
                return task(self._station)
            finally:
                self._idle = threading.Timer(_IDLE_S, self.vacate, [ticket])
                self._idle.daemon = True
                self._idle.start()

    def abort(self, ticket: str) -> None:
        if (station := self._station) and self._ticket == ticket:
            station.abort()

    def vacate(self, ticket: str) -> None:
        with self._lock:
            if self._ticket == ticket:
                self._close()

    def _close(self) -> None:
        if self._station:
            self._station.close()
        self._ticket = self._station = None


# By address, since the workers of a local cluster share a process.
_BERTHS: dict[str, Berth] = {}


def on_worker(ticket: str, job: Job, task: Callable[[Station], T]) -> T:
    from distributed import get_worker

    worker = get_worker()
    return _BERTHS.setdefault(worker.address, Berth()).run(ticket, job, worker.state.nthreads, task)


async def dismiss(ticket: str, dask_worker: Any) -> None:
    if berth := _BERTHS.get(dask_worker.address):
        berth.abort(ticket)
        await asyncio.to_thread(berth.vacate, ticket)
