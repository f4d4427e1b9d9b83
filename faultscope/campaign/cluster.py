"""Workers on dask.distributed. Each Dask worker keeps one station, and only the coordinator writes."""

import contextlib
import logging
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, Concatenate, TypeVar

from faultscope.campaign.pool import gpu_environment, sharing_cores, visible_gpus, workers_that_fit
from faultscope.campaign.records import Job
from faultscope.campaign.runner import ClusterError, MakePool
from faultscope.campaign.station import Station
from faultscope.campaign.targets import find_by_digest
from faultscope.container import Model
from faultscope.errors import InputError
from faultscope.progress import log

T = TypeVar("T")

LOOPBACK = "127.0.0.1"

_MAX_TASKS = 1 << 11
_CONNECT_TIMEOUT_S = 10
_RECOUNT_EVERY_S = 2.0
# Dask gives up on a task whose workers die three times. They may have been pre-empted, so it is sent again.
_MAX_LOSSES = 10


class _Berth:
    """Where a Dask worker keeps its station."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.ticket: str | None = None
        self.station: Station | None = None

    def vacate(self) -> None:
        if self.station:
            self.station.close()
        self.ticket = self.station = None


_BERTHS: dict[str, _Berth] = {}


def _berth(address: str) -> _Berth:
    return _BERTHS.setdefault(address, _Berth())


def _on_worker(ticket: str, job: Job, task: Callable[..., T], *arguments: Any) -> T:
    from distributed import get_client, get_worker

    worker = get_worker()
    berth = _berth(worker.address)
    with berth.lock:
        if berth.station is None or berth.ticket != ticket:
            berth.vacate()
            everyone = get_client().nthreads()
            neighbours = sorted(
                a for a in everyone if a.rpartition(":")[0] == worker.address.rpartition(":")[0]
            )
            gpus = visible_gpus() if job.settings.gpu_layers else []
            env = gpu_environment(gpus, neighbours.index(worker.address), len(neighbours))
            berth.station = Station(sharing_cores(job, len(neighbours)), find_by_digest(job), env)
            berth.ticket = ticket
        return task(berth.station, *arguments)


def _dismiss(ticket: str, dask_worker: Any) -> None:
    berth = _berth(dask_worker.address)
    if berth.station and berth.ticket == ticket:
        berth.station.abort()

    def vacate() -> None:
        with berth.lock:
            if berth.ticket == ticket:
                berth.vacate()

    # This runs on the worker's event loop, which must not wait for a task.
    threading.Thread(target=vacate, daemon=True).start()


class ClusterPool:
    alike = False

    def __init__(self, client: Any, job: Job) -> None:
        self._client, self._ticket = client, uuid.uuid4().hex
        # As a task's result, the probe travels once to each worker, and is made again if they are all lost.
        self._job = client.submit(lambda job: job, job, key=f"job-{self._ticket}")
        self._threads = ThreadPoolExecutor(_MAX_TASKS)
        self._closed = False
        self._size, self._counted_at = len(client.nthreads()), time.monotonic()
        if not self._size:
            log.info("Waiting for a worker to join the cluster.")

    def size(self) -> int:
        if time.monotonic() > self._counted_at + _RECOUNT_EVERY_S:
            with self._reachable():
                self._size, self._counted_at = len(self._client.nthreads()), time.monotonic()
        return max(self._size, 1)

    @contextlib.contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise
            raise ClusterError(
                f"The scheduler was lost ({error}). The results so far are kept: run the same command again."
            ) from error

    def submit(self, task: Callable[Concatenate[Station, ...], T], *arguments: Any) -> Future[T]:
        return self._threads.submit(self._run, task, arguments)

    def _run(self, task: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        from distributed import KilledWorker

        # In a closure, Dask doesn't search the faults for futures.
        def bound(station: Station) -> T:
            return task(station, *arguments)

        for _ in range(_MAX_LOSSES):
            with self._reachable(), contextlib.suppress(KilledWorker):
                future = self._client.submit(_on_worker, self._ticket, self._job, bound, pure=False)
                while not self._closed:
                    with contextlib.suppress(TimeoutError):
                        result: T = future.result(timeout=0.5)
                        return result
                break
        raise ClusterError(
            "The cluster's workers keep dying. See their logs, then run the same command again."
        )

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(cancel_futures=True)
        if self._client.status == "running":
            with contextlib.suppress(OSError):
                self._client.run(_dismiss, self._ticket, on_error="ignore")


@contextlib.contextmanager
def connect(address: str, *, workers: int | None) -> Iterator[MakePool]:
    """Join the scheduler at an address, or for `local` start one that only this machine can reach."""
    try:
        import distributed
    except ImportError:
        raise InputError(
            "--cluster needs Dask. Install it with: pip install 'faultscope-gguf[cluster]'"
        ) from None

    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(local_cluster(0)) if address == "local" else None
        try:
            client = distributed.Client(cluster or address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError, TypeError) as error:
            raise ClusterError(f"Can't reach a Dask scheduler at {address}: {error}") from None
        stack.callback(client.close)

        def make_pool(model: Model, job: Job) -> ClusterPool:
            if cluster:
                count = workers or workers_that_fit(model, job)
                cluster.scale(count)
                client.wait_for_workers(count)
            return ClusterPool(client, job)

        yield make_pool


@contextlib.contextmanager
def local_cluster(n_workers: int) -> Iterator[Any]:
    """A scheduler and workers that listen on the loopback address alone."""
    from distributed import LocalCluster

    with (
        tempfile.TemporaryDirectory(prefix="faultscope-dask-") as scratch,
        LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            host=LOOPBACK,
            # Without an address of their own, the HTTP servers would listen on every interface.
            dashboard_address=f"{LOOPBACK}:0",
            worker_dashboard_address=None,
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            local_directory=scratch,
            silence_logs=logging.ERROR,
        ) as cluster,
    ):
        yield cluster
