"""A repair from the model's seal, which also proves it."""

from collections.abc import Sequence

from faultscope.base.errors import FormatError, InputError, option
from faultscope.integrity.proof import Proof
from faultscope.integrity.repair.destination import Destination, Drafts
from faultscope.integrity.repair.records import RefusedRepairError, Repaired
from faultscope.integrity.rules.builtin import find_damage
from faultscope.integrity.ruling.judge import Judge
from faultscope.integrity.ruling.standing import seal_standing
from faultscope.integrity.seal.mending import SealedModel, foreign_message
from faultscope.layout.container import load_model
from faultscope.layout.sources import as_argument
from faultscope.layout.sources.origin import with_refetch_advice


def repair_from_seal(
    sealed: SealedModel, sha256: Sequence[str], to: Destination, judge: Judge | None
) -> Repaired:
    """Without a `judge`, the user has insisted on the sealed bytes."""
    source, seal, view = sealed.source, sealed.seal, sealed.view
    to.check(view)
    at_hand = Proof.at_hand(view, sha256)
    if judge and (digest := at_hand.failed_by(seal.sha256)):
        raise InputError(
            f"The seal {seal.file.name} is of another file than {source.name}, or of a copy that was already "
            f"damaged: it doesn't hold {digest}."
        )
    diagnosis = sealed.diagnosis
    if diagnosis.foreign:
        raise InputError(foreign_message(view, seal))
    if diagnosis.lost:
        n_bytes, first = sum(end - start for start, end in diagnosis.lost), diagnosis.lost[0][0]
        found = f"sectors of {n_bytes:,} bytes in all, from byte {first:,} on, can't be restored"
        raise _beyond(sealed, found)
    differs = not diagnosis.intact or any(file.differs for file in view.files)
    # A seal preserves whatever damage its file had.
    is_vouched_for = seal.of_sound_file or (at_hand.name and not at_hand.failed_by(seal.sha256))
    if differs or to.wants_sound:
        with to.drafts(view) as drafts:
            if drafts.write(sealed.mended) != seal.sha256:
                raise _beyond(sealed, "the mended copy has the wrong SHA-256")
            if judge and differs:
                ruling = judge.rule(view, drafts.model(), seal_standing(sealed, sha256))
                if not ruling.allows(replacing=to.replaces):
                    raise RefusedRepairError(ruling, seal=as_argument(seal.file))
            remaining = [] if is_vouched_for else find_damage(drafts.model())
    else:
        drafts = Drafts(view)
        remaining = [] if is_vouched_for else find_damage(load_model(source))
    bits_added = sum(diagnosis.changes.within(*span).n_bits for span in view.absent())
    return drafts.result(
        model=source.name,
        sha256=seal.sha256,
        verified=not remaining,
        bits_changed=diagnosis.changes.n_bits - bits_added,
        remaining=tuple(remaining),
        proof=Proof.of_seal(seal).name,
    )


def _beyond(sealed: SealedModel, found: str) -> FormatError:
    source, seal = sealed.source, sealed.seal
    message = (
        f"{source.name} is damaged beyond the capacity of the seal {seal.file.name}, or was edited since: "
        f"{found}. Unless you changed it, name an intact copy or its URL as {option('against')}, or download "
        "it again."
    )
    return FormatError(with_refetch_advice(message, source))
