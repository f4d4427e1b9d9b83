"""Real loads of a faulty scratch copy, for faults that lie outside the resident weights."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from faultscope.base.errors import EngineError
from faultscope.base.files import require_room
from faultscope.base.system import system
from faultscope.faults import NO_FAULT, Fault
from faultscope.faults.copy import copy_shard
from faultscope.layout.container import Model
from faultscope.layout.container.model import CHUNK_BYTES
from faultscope.llamacpp.runtime import LoadedModel, RefusedError
from faultscope.llamacpp.settings import Settings

_SPARE_BYTES = 2 << 30


class ScratchCopy:
    """A copy of a model to write faults into. Nothing is left of it, however its worker ends."""

    def __init__(self, model: Model, settings: Settings) -> None:
        self._model, self._settings = model, settings
        require_room(
            Path(tempfile.gettempdir()),
            model.n_bytes,
            "A fault outside the weights needs a scratch copy, which",
            "Point TMPDIR at a folder with room.",
        )
        try:
            self._open = contextlib.ExitStack()
            made = [self._open.enter_context(system.worker_file()) for _ in model.shards]
            self._files, self._paths = [file for file, _ in made], [path for _, path in made]
            for shard, file in zip(model.shards, self._files, strict=True):
                copy_shard(model, shard, NO_FAULT, file)
                file.flush()
        except OSError as error:
            raise EngineError(
                f"A fault outside the weights needs a scratch copy, which can't be written to "
                f"{tempfile.gettempdir()}: {error.strerror}. Point TMPDIR at a folder with room."
            ) from error

    @contextlib.contextmanager
    def loaded(
        self, fault: Fault, *, working_bytes: int, vocabulary_only: bool = False
    ) -> Iterator[LoadedModel]:
        """Load the copy with a fault in it. Asking for far more memory than the clean model needs fails."""
        paths = self._paths
        self._rewrite(fault, fault)
        try:
            with (
                system.memory_cap(2 * (self._model.n_bytes + working_bytes) + _SPARE_BYTES),
                LoadedModel(paths, self._settings, mapped=True, vocabulary_only=vocabulary_only) as model,
            ):
                yield model
        except RefusedError as error:
            reason = str(error)
            for path, shard in zip(paths, self._model.shards, strict=True):
                reason = reason.replace(path, shard.source.file_name)
            raise RefusedError(reason) from None
        finally:
            self._rewrite(fault, NO_FAULT)

    def _rewrite(self, where: Fault, fault: Fault) -> None:
        for shard, file in zip(self._model.shards, self._files, strict=True):
            for start in range(shard.start, shard.end, CHUNK_BYTES):
                end = min(start + CHUNK_BYTES, shard.end)
                if where.within(start, end):
                    file.seek(start - shard.start)
                    file.write(fault.patched(self._model.read(start, end - start), start).data)
            file.flush()
            file.seek(0)
