"""A repair from the model's seal, which also proves it."""

from collections.abc import Sequence
from pathlib import Path

from faultscope.container.shards import view_as
from faultscope.errors import FormatError, InputError, option
from faultscope.integrity.proof import Proof
from faultscope.integrity.repair.destination import Destination, length_changes
from faultscope.integrity.repair.records import Repaired
from faultscope.integrity.seal.file import Seal
from faultscope.integrity.seal.mending import diagnose, foreign_message
from faultscope.sources import Source
from faultscope.sources.origin import with_refetch_advice


def repair_from_seal(source: Source, seal: Seal, sha256: Sequence[str], to: Destination) -> Repaired:
    view = view_as(source, seal.geometry.shard_bytes, f"The seal {seal.file.name}")
    to.check(view)
    if digest := Proof.at_hand(view, sha256).failed_by(seal.sha256):
        raise InputError(
            f"The seal {seal.file.name} is of another file than {source.name}, or of a copy that was already "
            f"damaged: it doesn't hold {digest}."
        )
    diagnosis = diagnose(view, seal)
    if diagnosis.foreign:
        raise InputError(foreign_message(view, seal))
    if diagnosis.lost:
        n_bytes, first = sum(end - start for start, end in diagnosis.lost), diagnosis.lost[0][0]
        found = f"sectors of {n_bytes:,} bytes in all, from byte {first:,} on, can't be restored"
        raise _beyond(source, seal, found)
    mended = view.changed(diagnosis.changes)
    drafts: dict[Path, Path] = {}
    if to.wants_sound or not diagnosis.intact or any(file.differs for file in view.files):
        with to.drafts(view) as drafts:
            if to.write(mended, drafts) != seal.sha256:
                raise _beyond(source, seal, "the mended copy has the wrong SHA-256")
    n_added, n_removed = length_changes(view)
    bits_added = sum(diagnosis.changes.within(*span).n_bits for span in view.absent())
    return Repaired(
        model=source.name,
        files=tuple(drafts),
        sha256=seal.sha256,
        verified=True,
        bits_changed=diagnosis.changes.n_bits - bits_added,
        bytes_added=n_added,
        bytes_removed=n_removed,
        proof=Proof.of_seal(seal).name,
        replaced=to.replaces and bool(drafts),
    )


def _beyond(source: Source, seal: Seal, found: str) -> FormatError:
    message = (
        f"{source.name} is damaged beyond the capacity of the seal {seal.file.name}, or the seal is of "
        f"another file: {found}. Name a sound copy or its URL as {option('against')}, or download it again."
    )
    return FormatError(with_refetch_advice(message, source))
