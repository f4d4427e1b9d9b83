"""What runs inside a Dask worker: a plugin that holds one model of one campaign."""

import asyncio
import contextlib
import itertools
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from distributed import WorkerPlugin, get_worker
from filelock import BaseFileLock, FileLock, Timeout

from faultscope.base.system import system
from faultscope.campaign.run.targets import find_by_digest
from faultscope.campaign.run.workers.local import visible_gpus
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.store.records import WorkerJob
from faultscope.llamacpp.settings import Settings

T = TypeVar("T")

# A coordinator that was killed never takes its plugin away.
_IDLE_S = 120.0


class ResidentModel(WorkerPlugin):
    """Dask sends it to every worker, also to those that join later. The model loads with the first task."""

    def __init__(self, job: WorkerJob, sha256: str, n_bytes: int) -> None:
        self._job, self._sha256, self._n_bytes = job, sha256, n_bytes

    def setup(self, worker: Any) -> None:
        self._dask_worker = worker
        self._lock = threading.Lock()
        self._resident: CampaignWorker | None = None
        self._idle: threading.Timer | None = None
        self._gpu: BaseFileLock | None = None
        self._removed = False

    async def teardown(self, worker: Any) -> None:
        self._removed = True
        if resident := self._resident:
            resident.abort()
        await asyncio.to_thread(self.unload)

    def run(self, task: Callable[[CampaignWorker], T]) -> T:
        with self._lock:
            if self._idle:
                self._idle.cancel()
            self._resident = self._resident or self._load()
            if self._removed:
                self._resident.abort()
            try:
                return task(self._resident)
            finally:
                self._idle = threading.Timer(_IDLE_S, self.unload)
                self._idle.daemon = True
                self._idle.start()

    def _load(self) -> CampaignWorker:
        # There may be room for only one model.
        for other in list(self._dask_worker.plugins.values()):
            if isinstance(other, ResidentModel) and other is not self:
                other.unload(wait=False)
        job = self._job.with_threads(self._job.settings.threads or self._dask_worker.state.nthreads)
        env: dict[str, str] = {}
        if job.settings.gpu_layers:
            env, self._gpu = claim_gpu(job.settings)
        return CampaignWorker(job, find_by_digest(job, self._sha256, self._n_bytes), env)

    def unload(self, *, wait: bool = True) -> None:
        if not self._lock.acquire(blocking=wait):
            return
        try:
            if self._resident:
                self._resident.close()
            if self._gpu:
                self._gpu.release()
            self._resident = self._gpu = None
        finally:
            self._lock.release()


def claim_gpu(settings: Settings) -> tuple[dict[str, str], BaseFileLock | None]:
    """Choose a GPU for this worker.

    Workers that see the same GPUs number themselves with locks, which end with their processes.
    """
    gpus = visible_gpus(settings)
    if len(gpus) < 2:
        return {}, None
    for turn, gpu in ((turn, gpu) for turn in itertools.count() for gpu in gpus):
        path = Path(tempfile.gettempdir()) / f"faultscope-{system.user_id()}-gpu-{gpu}-{turn}.lock"
        lock = FileLock(path, blocking=False, thread_local=False)
        with contextlib.suppress(Timeout):
            lock.acquire()
            break
    return {"CUDA_VISIBLE_DEVICES": gpu}, lock


def on_worker(plugin_name: str, task: Callable[[CampaignWorker], T]) -> T:
    plugin = get_worker().plugins[plugin_name]
    assert isinstance(plugin, ResidentModel)
    return plugin.run(task)
