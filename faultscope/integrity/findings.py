"""What a check reports."""

import msgspec

# Past this many blocks in one model, further ones are told by the span instead of one by one.
MAX_LISTED = 50_000


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """One suspect block, or one problem that is not about a block."""

    kind: str
    message: str
    tensor: str | None = None
    block: int | None = None
    byte_offset: int | None = None
    """Counted through the shards in order."""
    n_bytes: int | None = None
    bits: tuple[int, ...] = ()
    """Bits that are known to have flipped, by a reference or a seal."""
    likely_bit: int | None = None
    """The one flip that would best explain an implausible value. It is a guess."""
    model: str | None = None


class Checked(msgspec.Struct, frozen=True, kw_only=True):
    """The verdict on one model."""

    name: str
    verdict: str
    """`sound`, `damaged`, or `refused` when one of several files could not be checked."""
    compared_with: tuple[str, ...] = ()
    """The reference and the seal, where given."""
    unchecked: tuple[str, ...] = ()
    """What the check could not see."""
    mendable: bool | None = None
    """Whether the seal restores every byte. None without a seal or without damage."""
    error: str | None = None


class CheckResult(msgspec.Struct, frozen=True, kw_only=True):
    sound: bool
    findings: tuple[Finding, ...]
    models: tuple[Checked, ...]
