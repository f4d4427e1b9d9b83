"""Where tasks run, and the pool of workers on this machine."""

import contextlib
import os
import queue
import shutil
import tempfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Concatenate, Protocol, TypeVar

import msgspec
from cachetools.func import ttl_cache

from faultscope.base.arguments import as_names
from faultscope.base.errors import FaultscopeError
from faultscope.base.system import system
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.spec import has_costly_passes
from faultscope.campaign.store.records import WorkerJob
from faultscope.engine.memory import require_memory, worker_gpu_bytes, workers_in_memory
from faultscope.engine.types import Sharing
from faultscope.layout.container import Model
from faultscope.llamacpp.machine import free_device_bytes, gpu_devices, usable_cores
from faultscope.llamacpp.process import Worker
from faultscope.llamacpp.settings import Settings

T = TypeVar("T")

# A fault in the header takes a load, which keeps a core busy and leaves the GPU idle. Past this many
# workers, the others' trials keep it busy all the time.
_MOST_WORKERS_PER_GPU = 4
_FREE_MEMORY_KNOWN_S = 10
_ROUGH_TOKENS = 32


class ClusterError(FaultscopeError):
    """The cluster failed, which is no model's fault."""


class WorkerPool(Protocol):
    alike: bool
    """Whether all workers are known to be of one kind, so that one calibration serves them all."""
    rough: bool
    """Whether one rough worker, with all the others' threads, stands in for them."""
    batch_s: float
    """How long a task should take, for its overhead not to matter."""

    def size(self) -> int: ...

    def submit(self, task: Callable[Concatenate[CampaignWorker, ...], T], *arguments: Any) -> Future[T]: ...

    def close(self) -> None:
        """Stop at once, dropping the tasks that are under way."""


MakePool = Callable[[Model, WorkerJob], WorkerPool]


@ttl_cache(ttl=_FREE_MEMORY_KNOWN_S)
def _free_on_gpus_apart(llama_cpp: str | None, named: str | None) -> list[int]:
    """Ask a passing process for the GPUs' free memory, since that starts CUDA. `named` keys the cache."""
    with Worker(llama_cpp=llama_cpp) as worker:
        return worker.call(_free_on_gpus)


def _free_on_gpus() -> list[int]:
    return [free_device_bytes(device) for device in gpu_devices()]


def free_gpu_bytes(settings: Settings) -> list[int]:
    """The free memory of each GPU that the build sees."""
    return _free_on_gpus_apart(settings.llama_cpp, os.environ.get("CUDA_VISIBLE_DEVICES"))


def visible_gpus(settings: Settings) -> list[str]:
    """Values for CUDA_VISIBLE_DEVICES, none of which the user's own value leaves out."""
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = len(free_gpu_bytes(settings))
    return [str(index) for index in range(count)] if named is None else as_names(named or None)[:count]


def _gpu_environment(gpus: list[str], index: int, n_workers: int) -> dict[str, str]:
    """One GPU for each of several workers. A lone worker sees them all, for a model that needs them all."""
    return {"CUDA_VISIBLE_DEVICES": gpus[index % len(gpus)]} if gpus and n_workers > 1 else {}


def workers_that_fit(model: Model, job: WorkerJob) -> int:
    """Count the workers that the cores, the disk and the free memory allow, the host's and the GPUs'."""
    by_cores = usable_cores() // (job.settings.threads or 1)
    # Each has room to repack the weights for itself, as it does for a fault in the header.
    in_memory = workers_in_memory(model, job.probe, job.settings, system.free_memory_bytes(), reloading=True)
    # For such a fault each also keeps a scratch copy. Some network drives report no size at all.
    disk_bytes, _, free_bytes = shutil.disk_usage(tempfile.gettempdir())
    fitting = min(by_cores, in_memory, free_bytes // model.n_bytes if disk_bytes else by_cores)
    if not job.settings.gpu_layers:
        return max(fitting, 1)
    free = free_gpu_bytes(job.settings)
    on_each = min(free, default=0) // worker_gpu_bytes(model, job.probe, job.settings)
    if not on_each:
        # A lone worker may spread the model over all the GPUs.
        return 1
    return len(free) * max(min(on_each, _MOST_WORKERS_PER_GPU, fitting // (2 * len(free))), 1)


def sharing_cores(job: WorkerJob, n_workers: int) -> WorkerJob:
    """The job with its threads settled: unless the spec says, a machine's workers share its cores."""
    return job.with_threads(job.settings.threads or max(usable_cores() // n_workers, 1))


def _roughened(model: Model, job: WorkerJob, n_workers: int) -> WorkerJob:
    """The job of one worker in place of several. Where a pass is costly, it reads the first tokens only."""
    if job.in_file and has_costly_passes(model, job.settings):
        probe = msgspec.structs.replace(job.probe, tokens=min(job.probe.tokens, _ROUGH_TOKENS), windows=1)
        job = msgspec.structs.replace(job, probe=probe)
    return job.with_threads(min(n_workers * (job.settings.threads or 1), usable_cores()))


class LocalPool:
    """A thread for each worker, which spends its time waiting on the worker's process."""

    batch_s = 0.2

    def __init__(self, model: Model, job: WorkerJob, workers: int | None, *, rough: bool = False) -> None:
        self._size = count = workers or workers_that_fit(model, job)
        self.rough, job = rough, sharing_cores(job, count)
        require_memory(model, job.probe, job.settings, n_workers=count)
        if rough:
            job, count = _roughened(model, job, count), 1
        gpus = visible_gpus(job.settings) if job.settings.gpu_layers and count > 1 else []
        self.alike = len(gpus) < 2
        self._files = contextlib.ExitStack()
        sharing = Sharing(self._files.enter_context(system.memory_file())) if count > 1 else None
        self._workers = [
            CampaignWorker(job, model, _gpu_environment(gpus, i, count), rough=rough, sharing=sharing)
            for i in range(count)
        ]
        # Last in, first out: a worker that is never needed is never started.
        self._idle: queue.LifoQueue[CampaignWorker] = queue.LifoQueue()
        for worker in reversed(self._workers):
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(count)

    def size(self) -> int:
        return self._size

    def submit(self, task: Callable[Concatenate[CampaignWorker, ...], T], *arguments: Any) -> Future[T]:
        def run() -> T:
            worker = self._idle.get()
            try:
                return task(worker, *arguments)
            finally:
                self._idle.put(worker)

        return self._threads.submit(run)

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.abort()
        self._threads.shutdown()
        for worker in self._workers:
            worker.close()
        self._files.close()
