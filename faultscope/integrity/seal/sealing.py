"""Sealing one model, after looking whether it deserves a seal."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from faultscope.container import Model
from faultscope.container.overlay import View
from faultscope.errors import FaultscopeError, FormatError
from faultscope.files import atomic_output
from faultscope.integrity.check import find_damage
from faultscope.integrity.findings import Finding
from faultscope.integrity.proof import Proof
from faultscope.integrity.seal.file import VERSION, open_seal, write_seal
from faultscope.integrity.seal.geometry import plan
from faultscope.llamacpp.loader import Loader
from faultscope.progress import log
from faultscope.sources.origin import with_refetch_advice


class Sealed(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    seal: Path
    version: int = VERSION
    model_bytes: int
    seal_bytes: int
    sha256: tuple[str, ...]
    """Of each shard."""
    sector_bytes: int
    """One flip in each sector of this size is always mended."""
    burst_bytes: int
    """So is, at the same time, any damage within one run of this length."""
    proof: str | None = None
    """The digest that the sealed bytes were verified by, if one was at hand."""
    findings: tuple[Finding, ...] = ()
    """The damage that `check` finds in the model, which the seal preserves."""


def seal_model(
    model: Model, path: Path, loader: Loader, *, overhead_percent: float, sha256: Sequence[str], force: bool
) -> Sealed:
    model.require_sound()
    view = View.of(model.sources)
    geometry, proof = plan(view.sizes, overhead_percent), Proof.at_hand(view, sha256)
    # The two passes run side by side. If the check is interrupted, closing the file ends the other.
    with (
        atomic_output(path, force=force, inputs=model.paths) as draft,
        ThreadPoolExecutor(1) as thread,
        draft.open("wb") as file,
    ):
        writing = thread.submit(write_seal, view, geometry, file)
        findings = find_damage(model, loader)
        digests = writing.result()
        if failed := proof.failed_by(digests):
            message = f"{model.name} is not sealed: it fails {failed}, so it is damaged or another file."
            raise FormatError(with_refetch_advice(message, model.sources[0]))
        if _sealed_before(path) not in (None, tuple(digests)):
            log.warning("warning: %s differs from its old seal %s, which is now replaced", model.name, path)
    return Sealed(
        model=model.name,
        seal=path,
        model_bytes=geometry.n_bytes,
        seal_bytes=geometry.seal_bytes,
        sha256=tuple(digests),
        sector_bytes=geometry.sector_bytes,
        burst_bytes=geometry.burst_bytes,
        proof=proof.name,
        findings=tuple(findings),
    )


def _sealed_before(path: Path) -> tuple[str, ...] | None:
    try:
        return open_seal(path).sha256
    except FaultscopeError:
        return None
