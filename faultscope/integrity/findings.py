"""What a check reports. A rule's own kinds of finding, with their facts, lie beside the rule."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, get_args

import msgspec

from faultscope.layout.container.discover import Skipped
from faultscope.llamacpp.builds import Build

# Past this many blocks in one model, further ones are told by the span instead of one by one.
MAX_LISTED = 50_000

Severity = Literal["damage", "warning"]
Verdict = Literal[
    "sound", "suspect", "damaged", "misbuilt", "differs", "bad_memory", "unprotected", "missing", "refused"
]
RulingCause = Literal["damaged", "baseline_damaged", "edited", "other_model", "undecided"]


class Finding(msgspec.Struct, frozen=True, kw_only=True):
    """One suspect block, or one problem that is not about a block. A subclass adds the facts of its kind."""

    kind: str
    message: str = ""
    """The facts in words."""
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
    severity: Severity = "damage"


class Caution(Finding, frozen=True, kw_only=True):
    """A warning: the bytes may be intact, but the model was made wrongly or needs another runtime."""

    severity: Severity = "warning"


def damage_among(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "damage"]


def kinds_of(record: type[Finding]) -> Iterator[str]:
    """The kinds of a record's subclasses. Each has one as its default, or several as a Literal."""
    for subclass in record.__subclasses__():
        kind = next(field for field in msgspec.structs.fields(subclass) if field.name == "kind")
        yield from get_args(kind.type) if kind.required else [kind.default]
        yield from kinds_of(subclass)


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


@dataclass(kw_only=True)
class Remedies:
    """What is at hand for putting a model right. Files are named as a command would take them."""

    model: str | None = None
    path: str | None = None
    """Where the model lies, if it is one local file."""
    seal: str | None = None
    reference: str | None = None
    """With `seal`, the baseline from which the model differs."""
    ruling: Ruling | None = None
    """Why it differs."""
    restorable: bool = False
    """Whether that baseline gives every byte."""
    refetch_command: str | None = None
    has_digest: bool = False
    given_sha256: tuple[str, ...] = ()
    """The digests, if the user typed them."""
    proofs: tuple[str, ...] = ()
    """The options by which the user gave any digests, seal and reference."""
    as_published: bool = False
    """Whether a digest shows that the file was made as it is."""


class Checked(msgspec.Struct, frozen=True, kw_only=True):
    """The verdict on one model."""

    name: str
    verdict: Verdict
    compared_with: tuple[str, ...] = ()
    """The reference and the seal, where there were any."""
    unchecked: tuple[str, ...] = ()
    """What the check could not see."""
    mendable: bool | None = None
    """Whether the seal restores every byte. None without a seal or without damage."""
    error: str | None = None
    proofs: tuple[str, ...] = ()
    """Each digest, seal and reference that every byte agrees with."""
    advice: str | None = None
    """What to do about damaged bytes."""
    ruling: Ruling | None = None
    """Why it differs from the seal or the reference."""
    ppl: float | None = None
    """The perplexity of the probe, if the model was run and its logits are finite."""


class CheckResult(msgspec.Struct, frozen=True, kw_only=True):
    sound: bool
    """Whether nothing was found: every verdict is `sound`. A model is verified only if it has `proofs`."""
    findings: tuple[Finding, ...]
    models: tuple[Checked, ...]
    warnings: tuple[Finding, ...] = ()
    skipped: tuple[Skipped, ...] = ()
    """Files in the given folders that are no models."""
    llama_cpp: Build | None = None
