"""Faulty copies. The source is only ever read."""

from collections.abc import Sequence
from pathlib import Path
from typing import IO

from faultscope.base.errors import OutputError
from faultscope.base.files import StrPath, atomic_outputs, expanded, require_room
from faultscope.base.progress import progress_bar
from faultscope.faults.fault import Fault
from faultscope.layout.container import Model, Shard
from faultscope.layout.container.model import CHUNK_BYTES
from faultscope.layout.sources import Source


def copy_targets(files: Sequence[Source], output: StrPath) -> list[Path]:
    """Where the copy of each of a model's files goes. For a shard set, `output` is their folder."""
    target = expanded(output)
    if len(files) == 1:
        return [target]
    if target.exists() and not target.is_dir():
        raise OutputError(f"The model is a set of shards, so the output must be a folder; {output} is not.")
    return [target / file.file_name for file in files]


def require_room_for_copy(model: Model, output: StrPath) -> None:
    folder = copy_targets(model.sources, output)[0].parent
    require_room(folder, model.n_bytes, "The copy", "Make room, or write it to another disk.")


def copy_shard(model: Model, shard: Shard, fault: Fault, file: IO[bytes]) -> None:
    with progress_bar("copying", total=shard.source.n_bytes, unit="B") as bar:
        for start in range(shard.start, shard.end, CHUNK_BYTES):
            n_bytes = min(CHUNK_BYTES, shard.end - start)
            file.write(fault.applied(model.read(start, n_bytes), start))
            bar.update(n_bytes)


def write_copy(
    model: Model, fault: Fault, output: StrPath, *, force: bool = False, protect: tuple[StrPath, ...] = ()
) -> list[Path]:
    """Write a copy that differs from the model in exactly the fault's bits: whole, or not at all."""
    targets = copy_targets(model.sources, output)
    with atomic_outputs(targets, force=force, inputs=(*model.paths, *protect), like=model.paths[0]) as drafts:
        for shard, draft in zip(model.shards, drafts, strict=True):
            with draft.open("wb") as file:
                copy_shard(model, shard, fault, file)
    return targets
