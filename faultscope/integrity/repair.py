"""Mended copies: proved by a seal, or guessed from what a check finds."""

import hashlib
from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np

from faultscope.container import Model, load_model
from faultscope.container.overlay import Changes, View
from faultscope.errors import FormatError, InputError
from faultscope.faults import copy_targets
from faultscope.files import StrPath, atomic_outputs
from faultscope.integrity.check import foreign_message, view_as
from faultscope.integrity.findings import Finding
from faultscope.integrity.rules.scan import scan
from faultscope.integrity.seal.file import Seal
from faultscope.integrity.seal.mending import diagnose
from faultscope.sources import Source


class Repaired(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    files: tuple[Path, ...]
    sha256: tuple[str, ...]
    """Of each file written."""
    verified: bool
    """Whether those digests are the sealed ones. If not, the repair is a guess."""
    bits_changed: int
    bytes_added: int = 0
    bytes_removed: int = 0
    guesses: tuple[Finding, ...] = ()
    """The findings whose `likely_bit` was flipped back."""
    remaining: tuple[Finding, ...] = ()
    """What `check` still finds in a guessed copy."""


def repair_from_seal(source: Source, seal: Seal, output: StrPath, *, force: bool) -> Repaired:
    view = view_as(source, seal.geometry.shard_bytes, f"The seal {seal.file.name}")
    targets = copy_targets(view.files, output)
    beyond = f"{source.name} is damaged beyond the capacity of the seal {seal.file.name}"
    with atomic_outputs(targets, force=force, inputs=[*_paths(view), seal.file.path]) as drafts:
        diagnosis = diagnose(view, seal)
        if diagnosis.foreign:
            raise InputError(foreign_message(view, seal))
        if diagnosis.lost:
            n_bytes, first = sum(end - start for start, end in diagnosis.lost), diagnosis.lost[0][0]
            raise FormatError(
                f"{beyond}, or the seal is of another file: sectors of {n_bytes:,} bytes in all, from byte "
                f"{first:,} on, can't be restored. Download it again."
            )
        if _write(view.changed(diagnosis.changes), drafts) != seal.sha256:
            raise FormatError(f"{beyond}: the mended copy has the wrong SHA-256. Download it again.")
    return Repaired(
        model=source.name,
        files=tuple(targets),
        sha256=seal.sha256,
        verified=True,
        bits_changed=diagnosis.changes.n_bits
        - sum(diagnosis.changes.within(*span).n_bits for span in view.absent()),
        bytes_added=sum(end - start for start, end in view.absent()),
        bytes_removed=sum(max(file.n_bytes_stored - file.n_bytes, 0) for file in view.files),
    )


def repair_by_guess(model: Model, output: StrPath, *, force: bool) -> Repaired:
    model.require_sound()
    view = View.of([shard.source for shard in model.shards])
    targets = copy_targets(view.files, output)
    with atomic_outputs(targets, force=force, inputs=_paths(view)) as drafts:
        findings = list(scan(model))
        guesses = tuple(finding for finding in findings if finding.likely_bit is not None)
        if not guesses:
            found = f"damage that no single flip explains. {findings[0].message}" if findings else "nothing."
            raise InputError(f"There is no likely flip to undo in {model.name}: the check finds {found}")
        mended = view.changed(Changes.of_bits(np.array([finding.likely_bit for finding in guesses])))
        digests = _write(mended, drafts)
        remaining = tuple(scan(load_model(mended.files[0])))
    return Repaired(
        model=model.name,
        files=tuple(targets),
        sha256=digests,
        verified=False,
        bits_changed=len(guesses),
        guesses=guesses,
        remaining=remaining,
    )


def _paths(view: View) -> list[Path]:
    return [file.stored.path for file in view.files if file.stored and file.stored.path]


def _write(view: View, drafts: Sequence[Path]) -> tuple[str, ...]:
    digests = []
    for file, draft in zip(view.files, drafts, strict=True):
        digests.append(hashlib.sha256())
        with draft.open("wb") as copy:
            for chunk in file.chunks():
                digests[-1].update(chunk)
                copy.write(chunk)
    return tuple(digest.hexdigest() for digest in digests)
