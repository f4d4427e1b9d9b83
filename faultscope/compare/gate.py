"""Which causes fail a publisher's gate."""

from collections.abc import Sequence
from typing import get_args

from faultscope.base.errors import InputError, option
from faultscope.compare.causes.records import (
    BitFlips,
    Damaged,
    HeadTying,
    MetadataDiffers,
    Overwritten,
    Undecoded,
)
from faultscope.compare.records import Cause, CauseKind, Reason, WeightsKind

KINDS: tuple[CauseKind, ...] = get_args(CauseKind)
_SHOWN_ONLY_BY_VALUES = (*get_args(WeightsKind), "bit_flips", "requantized")


def gated_kinds(names: Sequence[str], *, layout_only: bool) -> set[str]:
    """A kind that could never be found is refused, since its gate would always pass."""
    kinds = {name.lower().replace("-", "_").replace(" ", "_") for name in names}
    unknown = sorted(kinds.difference(KINDS))
    if unknown or not kinds:
        wrong = f", not {unknown[0]!r}" if unknown else ""
        raise InputError(f"{option('fail_on')} takes kinds of cause{wrong}. They are: {', '.join(KINDS)}.")
    if layout_only and (unseen := sorted(kinds.intersection(_SHOWN_ONLY_BY_VALUES))):
        raise InputError(
            f"Headers can't show {unseen[0]}, so leave out {option('layout_only')} to fail on it."
        )
    if "different_weights" in kinds:
        kinds.update(get_args(WeightsKind))
    return kinds


def failed_kinds(causes: list[Cause], kinds: set[str]) -> list[CauseKind]:
    return list(dict.fromkeys(cause.kind for cause in causes if _fails(cause.evidence, kinds)))


def _fails(reason: Reason, kinds: set[str]) -> bool:
    if reason.kind in kinds:
        return True
    match reason:
        case Damaged() | BitFlips(header_borrowed_by="a" | "b"):
            # Damage to a file's structure can hide a cause of any kind.
            return True
        case Overwritten() | Undecoded():
            return "different_weights" in kinds or "bit_flips" in kinds
        case HeadTying(head_and_embedding="other weights") | MetadataDiffers(hyperparameters=[_, *_]):
            return "different_weights" in kinds
    return False
