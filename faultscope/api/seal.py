"""Sealing a model, and mending it."""

import os
from pathlib import Path

from faultscope.container import open_model
from faultscope.container.overlay import View
from faultscope.errors import InputError
from faultscope.files import StrPath, atomic_output, expanded
from faultscope.integrity.repair import Repaired, repair_by_guess, repair_from_seal
from faultscope.integrity.seal.file import Sealed, open_seal, write_seal
from faultscope.integrity.seal.geometry import DEFAULT_OVERHEAD_PERCENT, plan
from faultscope.sources import open_source


def seal(
    model: StrPath,
    *,
    output: StrPath | None = None,
    overhead_percent: float = DEFAULT_OVERHEAD_PERCENT,
    force: bool = False,
) -> Sealed:
    """Write a sidecar from which later damage can be found and mended.

    It is named after the first shard, with `.seal` added, and lies beside it, or in `output` if that is a
    folder. The seal of a downloaded `hf:` model lies in the working folder.
    """
    opened = open_model(model)
    opened.require_sound()
    view = View.of([shard.source for shard in opened.shards])
    geometry = plan(view.sizes, overhead_percent)
    beside = Path() if os.fspath(model).startswith("hf:") else expanded(model).parent
    path = beside if output is None else expanded(output)
    if path.is_dir() or os.fspath(output or "").endswith(("/", os.sep)):
        path /= f"{view.files[0].file_name}.seal"
    with atomic_output(path, force=force, inputs=opened.paths) as draft, draft.open("wb") as file:
        digests = write_seal(view, geometry, file)
    return Sealed(
        model=opened.name,
        seal=path,
        model_bytes=geometry.n_bytes,
        seal_bytes=geometry.seal_bytes,
        sha256=tuple(digests),
        sector_bytes=geometry.sector_bytes,
        burst_bytes=geometry.burst_bytes,
    )


def repair(
    model: StrPath, *, output: StrPath, seal: StrPath | None = None, guess: bool = False, force: bool = False
) -> Repaired:
    """Write a mended copy, proved by a `seal`, or with `guess` one whose likely flips are undone.

    If a seal can't restore every byte, that is an error and nothing is written.
    """
    if guess == (seal is not None):
        raise InputError("Give either --seal FILE, for a repair that is proved, or --guess.")
    if seal is None:
        return repair_by_guess(open_model(model), output, force=force)
    return repair_from_seal(open_source(model), open_seal(seal), output, force=force)
