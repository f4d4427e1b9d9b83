"""A process beside the engine's, for work on a model's bytes: defences, and users' fault models."""

from collections.abc import Callable
from functools import cache
from typing import Any, Concatenate, TypeVar

from faultscope.base.functions import UserFunction
from faultscope.layout.container import Model
from faultscope.layout.model_file import ModelFile
from faultscope.llamacpp.hosted import Hosted
from faultscope.llamacpp.process import WorkerDiedError

T = TypeVar("T")

# glibc would give each tile's memory back to the system and ask for it again, which is a third of the
# built-in defences' time.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(16 << 20), "MALLOC_TRIM_THRESHOLD_": str(32 << 20)}


class SideProcess(Hosted[Model]):
    def __init__(self, model: Model) -> None:
        super().__init__(_as_sent, model, env=_KEEP_FREED_MEMORY)

    def run(
        self, task: Callable[Concatenate[Model, ...], T], *arguments: Any, blaming: UserFunction | None
    ) -> T:
        """Run a module-level function on the model. A death that repeats is put down to a user's function."""
        try:
            return self.call_twice(task, *arguments)
        except WorkerDiedError as death:
            if blaming is None:
                raise
            raise blaming.failure(f"hung or ended its process: {death}") from None


@cache
def opened_once(model: Model) -> ModelFile:
    """In that process, the clean file as users' functions get it."""
    return ModelFile(model)


def _as_sent(model: Model) -> Model:
    return model
