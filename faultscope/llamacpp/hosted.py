"""An object that lives in a worker process, and the handle by which its parent calls it."""

from collections.abc import Callable, Mapping
from typing import Any, Concatenate, Generic, Self, TypeVar

from faultscope.base.errors import EngineError
from faultscope.llamacpp.builds import chosen
from faultscope.llamacpp.process import Worker, WorkerDiedError

S = TypeVar("S")
T = TypeVar("T")

# In a worker, the one object that it hosts.
_hosted: Any = None


class Hosted(Generic[S]):
    """Holds `build(*arguments)` in a worker. It is built at the first call, and again after a death.

    Use it from one thread at a time; only `abort` and `interrupt` may come from another. `env` is added to
    the worker's environment.
    """

    def __init__(
        self,
        build: Callable[..., S],
        *arguments: Any,
        env: Mapping[str, str] | None = None,
        start_timeout_s: float | None = None,
        llama_cpp: str | None = None,
    ) -> None:
        self._build, self._arguments, self._env = build, arguments, env
        self._start_timeout_s = start_timeout_s
        self.llama_cpp = llama_cpp or chosen()
        """The build that it starts with, every time."""
        self._worker: Worker | None = None
        self._aborted = False

    @property
    def pid(self) -> int | None:
        return self._worker.pid if self._worker else None

    def start(self) -> None:
        """Build the object in a fresh worker."""
        self.close()
        self._worker = worker = Worker(env=self._env, llama_cpp=self.llama_cpp)
        try:
            self._stop_if_aborted()
            worker.call(_host, self._build, *self._arguments, timeout_s=self._start_timeout_s)
        except BaseException:
            self.close()
            raise

    def call(
        self, function: Callable[Concatenate[S, ...], T], *arguments: Any, timeout_s: float | None = None
    ) -> T:
        """Run a method of the object, or a module-level function that takes it. May raise WorkerDiedError."""
        self._require_worker()
        return self._send(function, *arguments, timeout_s=timeout_s)

    def call_twice(
        self, function: Callable[Concatenate[S, ...], T], *arguments: Any, timeout_s: float | None = None
    ) -> T:
        """Like `call`, but a death is the function's doing only if it repeats on a fresh worker."""
        try:
            return self.call(function, *arguments, timeout_s=timeout_s)
        except WorkerDiedError:
            return self.call(function, *arguments, timeout_s=timeout_s)

    def _require_worker(self) -> None:
        self._stop_if_aborted()
        if self._worker is None:
            self.start()

    def _send(self, function: Callable[..., T], *arguments: Any, timeout_s: float | None) -> T:
        assert self._worker is not None
        try:
            answer: T = self._worker.call(_on_hosted, function, *arguments, timeout_s=timeout_s)
        except WorkerDiedError:
            self.close()
            self._stop_if_aborted()
            raise
        return answer

    def _stop_if_aborted(self) -> None:
        if self._aborted:
            raise EngineError("The worker was stopped.")

    def abort(self) -> None:
        """Make the call in progress, and every later one, raise EngineError."""
        self._aborted = True
        self.interrupt()

    def interrupt(self) -> None:
        """End the call that another thread is waiting for, as a death would."""
        if worker := self._worker:
            worker.kill()

    def close(self) -> None:
        if worker := self._worker:
            self._worker = None
            worker.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _host(build: Callable[..., object], *arguments: Any) -> None:
    global _hosted
    _hosted = build(*arguments)


def _on_hosted(function: Callable[..., T], *arguments: Any) -> T:
    return function(_hosted, *arguments)
