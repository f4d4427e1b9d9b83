"""Sealing one model, after looking whether it deserves a seal."""

import itertools
import os
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import msgspec

from faultscope.base.errors import FormatError, OutputError, option
from faultscope.base.files import atomic_output
from faultscope.integrity.baselines import against_seal
from faultscope.integrity.copies import SplitCopiesError, split_files
from faultscope.integrity.findings import Finding
from faultscope.integrity.proof import Proof
from faultscope.integrity.rules.builtin import find_damage
from faultscope.integrity.ruling.judge import Judge
from faultscope.integrity.ruling.standing import with_seal_at_hand
from faultscope.integrity.seal.file import (
    VERSION,
    NewerSealError,
    Seal,
    SealWriter,
    open_seal,
    seal_if_readable,
)
from faultscope.integrity.seal.geometry import plan
from faultscope.integrity.seal.mending import SealedModel
from faultscope.integrity.seal.origin import SealOrigin
from faultscope.layout.container import Model
from faultscope.layout.container.model import sha256_of
from faultscope.layout.container.overlay import View
from faultscope.layout.sources.origin import with_refetch_advice
from faultscope.llamacpp.builds import Build
from faultscope.llamacpp.loader import Loader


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
    old_seal: Path | None = None
    """Where the seal that this one replaced is kept, if it was of other bytes."""
    llama_cpp: Build | None = None


class DamagedModelError(FormatError):
    """The model is not sealed, for these findings. The caller words them."""

    def __init__(self, findings: Sequence[Finding], *, since_seal: str | None = None) -> None:
        super().__init__("The model is damaged, so it is not sealed.")
        self.findings, self.since_seal = findings, since_seal


def seal_model(
    model: Model,
    path: Path,
    loader: Loader,
    *,
    overhead_percent: float,
    sha256: Sequence[str],
    insist: bool,
    force: bool,
) -> Sealed:
    if not model.has_only_surplus:
        model.require_sound()
    view = View.of(model.sources)
    geometry, proof = plan(view.sizes, overhead_percent), Proof.at_hand(view, sha256)
    with atomic_output(path, force=force, inputs=model.paths, like=model.paths[0]) as draft:
        if splits := split_files(model.sources):
            raise SplitCopiesError(splits[0].finding(proof.sha256))
        # The two passes run side by side. If the check is interrupted, closing the file ends the other.
        with ThreadPoolExecutor(1) as thread, draft.open("wb") as file:
            writer = SealWriter(file)
            writing = thread.submit(writer.add_model, view, geometry)
            findings = find_damage(model, loader)
            digests = writing.result()
            failed = proof.failed_by(digests)
            if proof.name and not failed:
                findings = [finding for finding in findings if finding.kind != "surplus_bytes"]
            writer.finish(SealOrigin.of(model.files, path, was_sound=not findings))
        old = seal_if_readable(path)
        if failed and not insist:
            message = f"{model.name} is not sealed: it fails {failed}, so it is damaged or another file."
            raise FormatError(with_refetch_advice(message, model.sources[0]))
        if not proof.name and not insist:
            _require_no_damage_since(old, model, digests, loader)
            if findings:
                raise DamagedModelError(findings)
        old_seal = None if old and old.sha256 == digests else _set_aside(path)
    return Sealed(
        model=model.name,
        seal=path,
        model_bytes=geometry.n_bytes,
        seal_bytes=geometry.seal_bytes,
        sha256=digests,
        sector_bytes=geometry.sector_bytes,
        burst_bytes=geometry.burst_bytes,
        proof=None if failed else proof.name,
        findings=tuple(findings),
        old_seal=old_seal,
    )


def _require_no_damage_since(
    old: Seal | None, model: Model, digests: tuple[str, ...], loader: Loader
) -> None:
    """The seal that is being replaced, or the one at the default place, shows damage that no rule can see."""
    source = model.sources[0]
    earlier = filter(None, [SealedModel(source, old) if old else None, with_seal_at_hand(source)])
    for sealed in {os.path.realpath(each.seal.file.path): each for each in earlier}.values():
        if sealed.seal.sha256 == digests or len(sealed.seal.sha256) != len(digests):
            continue
        findings, ruling, _ = against_seal(sealed, Judge(loader), ())
        if ruling and (ruling.cause == "damaged" or (ruling.cause == "edited" and ruling.also_damaged)):
            raise DamagedModelError(findings, since_seal=sealed.seal.file.name)


def is_protected(model: Model, path: Path) -> bool:
    """Whether the seal at `path` is whole and of these bytes. If it is of others, that is an error."""
    try:
        seal = open_seal(path)
    except NewerSealError:
        raise
    except FormatError:
        return False
    if tuple(map(sha256_of, model.sources)) != seal.sha256:
        raise OutputError(
            f"{model.name} differs from its seal {path}, so it is damaged or no longer protected. Check it, "
            f"and if you changed or replaced it, seal it again with {option('force')}."
        )
    return not seal.worn


def _set_aside(path: Path) -> Path | None:
    """Keep a copy of a seal that is about to be replaced."""
    if not path.is_file() or not path.stat().st_size:
        return None
    names = (Path(f"{path}.{number}.old") for number in itertools.count(1))
    aside = next(name for name in names if not os.path.lexists(name))
    with atomic_output(aside, force=False, like=path) as draft:
        shutil.copyfile(path, draft)
    return aside
