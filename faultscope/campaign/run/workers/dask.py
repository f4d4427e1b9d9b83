"""The coordinator's side of dask.distributed. Workers measure, and only the coordinator writes."""

import contextlib
import logging
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future
from typing import Any, Concatenate, TypeVar

from faultscope.base.errors import InputError, option
from faultscope.base.files import cache_dir
from faultscope.base.progress import log
from faultscope.campaign.run.targets import digest_of
from faultscope.campaign.run.workers.local import ClusterError, MakePool, sharing_cores, workers_that_fit
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.store.records import WorkerJob
from faultscope.layout.container import Model

T = TypeVar("T")

LOOPBACK = "127.0.0.1"

_CONNECT_TIMEOUT_S = 10
_RECOUNT_EVERY_S = 2.0
# Dask gives up on a task after a few of its workers die. They may have been pre-empted, so it is sent again.
_MAX_LOSSES = 5


class ClusterPool:
    alike = rough = False
    batch_s = 1.0

    def __init__(self, client: Any, model: Model, job: WorkerJob) -> None:
        from faultscope.campaign.run.workers.dask_plugin import ResidentModel

        self._client, self._plugin_name = client, f"faultscope-{uuid.uuid4().hex}"
        self._executor = client.get_executor(pure=False)
        self._size, self._recount_at = 1, 0.0
        plugin = ResidentModel(job, digest_of(model), model.n_bytes)
        with self._reachable():
            client.register_plugin(plugin, name=self._plugin_name)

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

    def submit(self, task: Callable[Concatenate[CampaignWorker, ...], T], *arguments: Any) -> Future[T]:
        self.size()
        outcome: Future[T] = Future()
        # In a closure, the faults are not searched for futures by Dask.
        self._send(lambda worker: task(worker, *arguments), outcome, _MAX_LOSSES)
        return outcome

    def _send(self, task: Callable[[CampaignWorker], T], outcome: Future[T], attempts: int) -> None:
        from distributed import KilledWorker

        from faultscope.campaign.run.workers.dask_plugin import on_worker

        def settle(sent: Future[T]) -> None:
            try:
                with self._reachable():
                    if isinstance(sent.exception(), KilledWorker):
                        self._send(task, outcome, attempts - 1)
                    else:
                        outcome.set_result(sent.result())
            except Exception as error:
                outcome.set_exception(error)

        if not attempts:
            raise ClusterError(
                "The cluster's workers keep dying. See their logs, and run the same command again."
            )
        with self._reachable():
            self._executor.submit(on_worker, self._plugin_name, task).add_done_callback(settle)

    def close(self) -> None:
        with contextlib.suppress(ClusterError), self._reachable():
            self._executor.shutdown(wait=False)
            self._client.unregister_worker_plugin(self._plugin_name)


@contextlib.contextmanager
def connect(address: str, *, workers: int | None) -> Iterator[MakePool]:
    """Join the scheduler at an address, or for `local` start one that only this machine can reach."""
    try:
        import distributed
    except ImportError:
        raise InputError(f"{option('cluster')} needs Dask: pip install 'dask[distributed]'") from None

    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(local_cluster()) if address == "local" else None
        try:
            client = distributed.Client(  # type: ignore[no-untyped-call]
                cluster or _checked(address), timeout=_CONNECT_TIMEOUT_S, set_as_default=False
            )
        except (OSError, ValueError, TypeError, RuntimeError) as error:
            raise ClusterError(f"Can't reach a Dask scheduler at {address}: {error}") from None
        stack.callback(client.close)

        def make_pool(model: Model, job: WorkerJob) -> ClusterPool:
            if cluster is None:
                return ClusterPool(client, model, job)
            count = workers or workers_that_fit(model, job)
            cluster.scale(count)
            client.wait_for_workers(count)
            return ClusterPool(client, model, sharing_cores(job, count))

        yield make_pool


def _checked(address: str) -> str:
    """Require a host and a port. Dask would guess either, or start a cluster of its own."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    if not host or not (port.isascii() and port.isdigit() and 0 < int(port) < 1 << 16):
        raise InputError(
            f"{option('cluster')} takes local, or an address such as tcp://HOST:8786, not {address!r}."
        )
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
