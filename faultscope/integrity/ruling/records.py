"""What is known of a baseline before it is compared, and what the comparison decides."""

from dataclasses import dataclass
from typing import Literal

import msgspec

from faultscope.base.errors import InputError
from faultscope.layout.container import Model

Standing = Literal["own_digest", "proved", "unproved", "disproved", "model_proved"]
"""What digests and seals say of a baseline. It has the digest that the model's own name gives; or another
digest or a seal vouches for it; or nothing does; or it fails one; or it fails one that the model passes."""

RulingCause = Literal["damaged", "baseline_damaged", "edited", "other_model", "undecided"]


@dataclass(frozen=True, kw_only=True)
class RestoredBytes:
    """The bytes that a repair would leave."""

    model: Model
    standing: Standing
    proof: str | None = None
    """The digest or the seal that gave it this standing."""
    unwritten: bool = False
    """Whether the model has the time of modification that it had when it was sealed."""
    untouched: bool = False
    """Whether it also has the time of change, which no program can set."""


class Ruling(msgspec.Struct, frozen=True, kw_only=True):
    """Why a model differs from a seal or a reference."""

    cause: RulingCause
    keys: tuple[str, ...] = ()
    """Those that were edited."""
    tensor: str | None = None
    """One that holds other weights, or in which the baseline shows damage."""
    proof: str | None = None
    """The digest or the seal that the baseline fails."""
    ppl: float | None = None
    baseline_ppl: float | None = None
    """With `ppl`, the perplexities of the probe if a run decided. None for output that is not finite."""
    decided_by_run: bool = False
    also_damaged: bool = False
    """Whether the model has damage too, beside another cause."""

    def allows(self, *, replacing: bool) -> bool:
        """Whether a repair may go ahead. A copy loses nothing, but must not be of the wrong bytes."""
        return self.cause == "damaged" or (not replacing and self.cause in ("edited", "undecided"))


class RefusedRepairError(InputError):
    """The evidence doesn't show that the model is the wrong one. The caller words the ruling."""

    def __init__(self, ruling: Ruling, *, seal: str | None = None, reference: str | None = None) -> None:
        super().__init__(f"The repair is refused: {ruling.cause}.")
        self.ruling, self.seal, self.reference = ruling, seal, reference
