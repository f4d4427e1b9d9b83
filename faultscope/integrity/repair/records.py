"""What a repair reports, and why it is refused."""

from pathlib import Path

import msgspec

from faultscope.base.errors import InputError
from faultscope.base.holders import Holder
from faultscope.integrity.findings import Finding, Ruling
from faultscope.llamacpp.builds import Build


class Repaired(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    files: tuple[Path, ...] = ()
    """Those written. None are if a model that was to be replaced, or one of several, needed no repair."""
    sha256: tuple[str, ...] = ()
    """Of each shard after the repair."""
    verified: bool
    """Whether a seal, a digest or a reference proves every byte. If not, the repair is a guess."""
    bits_changed: int = 0
    bytes_added: int = 0
    bytes_removed: int = 0
    guesses: tuple[Finding, ...] = ()
    """The findings whose `likely_bit` was flipped back."""
    remaining: tuple[Finding, ...] = ()
    """What `check` still finds in the result."""
    proof: str | None = None
    """What verified it."""
    disproof: str | None = None
    """The digest that a guessed copy fails."""
    replaced: bool = False
    """Whether `files` are the model's own."""
    bytes_fetched: int = 0
    """Of a reference, beside its header."""
    undo_file: Path | None = None
    """It keeps the bytes that were replaced."""
    holders: tuple[Holder, ...] = ()
    """They go on with the old bytes until they are restarted."""
    undone: bool = False
    """Whether this took a repair back."""
    llama_cpp: Build | None = None

    @property
    def still_damaged(self) -> bool:
        return bool(self.remaining or self.disproof)


class RefusedRepairError(InputError):
    """The evidence doesn't show that the model is the wrong one. The caller words the ruling."""

    def __init__(self, ruling: Ruling, *, seal: str | None = None, reference: str | None = None) -> None:
        super().__init__(f"The repair is refused: {ruling.cause}.")
        self.ruling, self.seal, self.reference = ruling, seal, reference
