"""The coordinator's side of dask.distributed. Workers measure, and only the coordinator writes."""

import contextlib
import logging
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from typing import Any, Concatenate, TypeVar

from faultscope.campaign.records import Job
from faultscope.campaign.run import ClusterError, MakePool
from faultscope.campaign.workers.dask_plugin import dismiss, on_worker
from faultscope.campaign.workers.local import sharing_cores, workers_that_fit
from faultscope.campaign.workers.worker import Station
from faultscope.container import Model
from faultscope.errors import InputError
from faultscope.files import cache_dir
from faultscope.progress import log

T = TypeVar("T")

LOOPBACK = "127.0.0.1"

_MAX_TASKS = 1 << 11
_CONNECT_TIMEOUT_S = 10
_RECOUNT_EVERY_S = 2.0
# Dask gives up on a task after a few of its workers die. They may have been pre-empted, so it is sent again.
_MAX_LOSSES = 5


class ClusterPool:
    alike = False
    batch_s = 1.0

    def __init__(self, client: Any, job: Job) -> None:
        self._client, self._ticket = client, uuid.uuid4().hex
        self._threads = ThreadPoolExecutor(_MAX_TASKS)
        self._size, self._recount_at = 1, 0.0
        with self._reachable():
            # As a task's result, the probe travels once to each worker, and is made again if all are lost.
            self._job = client.submit(lambda: job, key=f"job-{self._ticket}")

    def size(self) -> int:
        if time.monotonic() > self._recount_at:
            with self._reachable():
                count = len(self._client.nthreads())
            if self._size and not count:
                log.info("Waiting for a worker to join the cluster.")
            self._size, self._recount_at = count, time.monotonic() + _RECOUNT_EVERY_S
        return max(self._size, 1)

    @contextlib.contextmanager
    def _reachable(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._client.status == "running" and not isinstance(error, OSError | CancelledError):
                raise
            raise ClusterError(
                "The scheduler was lost. The trials so far are kept: run the same command again."
            ) from error

    def submit(self, task: Callable[Concatenate[Station, ...], T], *arguments: Any) -> Future[T]:
        self.size()
        # In a closure, the faults are not searched for futures by Dask.
        return self._threads.submit(self._run, lambda station: task(station, *arguments))

    def _run(self, task: Callable[[Station], T]) -> T:
        from distributed import KilledWorker

        for _ in range(_MAX_LOSSES):
            with self._reachable(), contextlib.suppress(KilledWorker):
                future = self._client.submit(on_worker, self._ticket, self._job, task, pure=False)
                result: T = future.result()
                return result
        raise ClusterError(
            "The cluster's workers keep dying. See their logs, and run the same command again."
        )

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        with contextlib.suppress(ClusterError), self._reachable():
            # This cancels the tasks that depend on it too, which frees the threads that wait for them.
            self._job.cancel()
            self._client.run(dismiss, self._ticket, on_error="ignore")


@contextlib.contextmanager
def connect(address: str, *, workers: int | None) -> Iterator[MakePool]:
    """Join the scheduler at an address, or for `local` start one that only this machine can reach."""
    try:
        import distributed
    except ImportError:
        raise InputError("--cluster needs Dask: pip install 'dask[distributed]'") from None

    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(local_cluster()) if address == "local" else None
        try:
            client = distributed.Client(  # type: ignore[no-untyped-call]
                cluster or _checked(address), timeout=_CONNECT_TIMEOUT_S, set_as_default=False
            )
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise ClusterError(f"Can't reach a Dask scheduler at {address}: {error}") from None
        stack.callback(client.close)

        def make_pool(model: Model, job: Job) -> ClusterPool:
            if cluster is None:
                return ClusterPool(client, job)
            count = workers or workers_that_fit(model, job)
            cluster.scale(count)
            client.wait_for_workers(count)
            return ClusterPool(client, sharing_cores(job, count))

        yield make_pool


def _checked(address: str) -> str:
    """Dask would guess a missing host or port, and given no address would start a cluster of its own."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if not host or not (port.isascii() and port.isdigit() and 0 < int(port) < 1 << 16):
        raise InputError(f"--cluster takes local, or an address such as tcp://HOST:8786, not {address!r}.")
    return address


@contextlib.contextmanager
def local_cluster() -> Iterator[Any]:
    """A scheduler on the loopback address. Its workers are threads: llama.cpp has its own processes."""
    import dask.config
    from distributed import LocalCluster

    no_pages = {f"distributed.{server}.http.routes": () for server in ("scheduler", "worker")}
    with (
        dask.config.set({"temporary-directory": str(cache_dir()), **no_pages}),
        LocalCluster(  # type: ignore[no-untyped-call]
            n_workers=0,
            threads_per_worker=1,
            processes=False,
            protocol="tcp",
            host=LOOPBACK,
            # Without an address of their own, Dask's HTTP servers would listen on every interface.
            dashboard_address=f"{LOOPBACK}:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        yield cluster
