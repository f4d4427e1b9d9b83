"""A process beside the engine's, for work on a model's bytes: defences, and users' fault models."""

from collections.abc import Callable
from typing import Any, Concatenate, TypeVar

from faultscope.base.functions import UserFunction
from faultscope.layout.container import Model
from faultscope.llamacpp.process import Worker, WorkerDiedError

T = TypeVar("T")

# glibc would give each tile's memory back to the system and ask for it again, which is a third of the
# built-in defences' time.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}

_model: Model


class SideProcess:
    """Only `abort` may be called while a call runs."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._worker = Worker(env=_KEEP_FREED_MEMORY)
        self._has_model = self._aborted = False

    def call(
        self, task: Callable[Concatenate[Model, ...], T], *arguments: Any, runs: UserFunction | None = None
    ) -> T:
        """Run a module-level function on the model. A death that repeats is blamed on what it `runs`."""
        try:
            return self._call(task, arguments)
        except WorkerDiedError:
            if self._aborted:
                raise
            self._worker.close()
            self._worker, self._has_model = Worker(env=_KEEP_FREED_MEMORY), False
        try:
            return self._call(task, arguments)
        except WorkerDiedError as death:
            if runs is None or self._aborted:
                raise
            raise runs.failure(f"hung or ended its process: {death}") from None

    def _call(self, task: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        if not self._has_model:
            self._worker.call(_keep, self._model)
            self._has_model = True
        result: T = self._worker.call(_on_model, task, *arguments)
        return result

    def abort(self) -> None:
        self._aborted = True
        self._worker.kill()

    def close(self) -> None:
        self._aborted = True
        self._worker.close()


def _keep(model: Model) -> None:
    global _model
    _model = model


def _on_model(task: Callable[..., T], *arguments: Any) -> T:
    return task(_model, *arguments)
