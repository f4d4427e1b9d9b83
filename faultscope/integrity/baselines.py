"""A model against a baseline, which is an intact copy or a seal: where it has changed, and why."""

from collections.abc import Sequence
from typing import NamedTuple

from faultscope.base.errors import FormatError, InputError
from faultscope.integrity.differences import ChangedSpan, Differences, wrong_lengths
from faultscope.integrity.findings import Caution, Finding, Ruling
from faultscope.integrity.ruling.judge import Judge
from faultscope.integrity.ruling.standing import reference_standing, seal_standing
from faultscope.integrity.seal.mending import SealedModel
from faultscope.layout.container import Model, load_model
from faultscope.layout.container.model import sha256_of
from faultscope.layout.container.overlay import byte_diff, same_bytes
from faultscope.layout.container.shards import model_if_readable, view_as
from faultscope.layout.sources import Source

# Damage that leaves a header readable changes few of its entries.
_FOREIGN_SHARE = 1 / 4


class ForeignReference(Finding, frozen=True, kw_only=True):
    kind: str = "foreign_reference"
    reference: str
    label: str | None
    reference_label: str | None


class ForeignSeal(Finding, frozen=True, kw_only=True):
    """A warning only if the seal was found unasked, beside a model that was named."""

    kind: str = "foreign_seal"
    seal: str


class UnusableSeal(Finding, frozen=True, kw_only=True):
    """A warning beside a model that was named."""

    kind: str = "unusable_seal"
    error: str


class WornSeal(Caution, frozen=True, kw_only=True):
    kind: str = "worn_seal"
    seal: str


class MissingModel(Finding, frozen=True, kw_only=True):
    kind: str = "missing_model"
    seal: str


class Compared(NamedTuple):
    """What holding a model against a seal or a reference showed."""

    findings: list[Finding]
    ruling: Ruling | None = None
    """None if nothing differs, or if a seal can't restore the bytes that it would take to tell."""
    mendable: bool | None = None


def is_other_model(model: Model, reference: Model) -> bool:
    """Whether the headers show another model, quantization or edition, rather than a damaged copy."""
    ours, theirs = ({(t.name, t.type, t.shape) for t in each.tensors} for each in (model, reference))
    mostly_other = len(ours - theirs) > _FOREIGN_SHARE * len(ours)
    if model.n_bytes == reference.n_bytes:
        return mostly_other and not model.problems
    same_layout = ours == theirs and model.shards[0].table_end == reference.shards[0].table_end
    return mostly_other or not (same_layout or model.problems)


def against_reference(
    source: Source, reference: Model, judge: Judge, given: Sequence[str], sealed: SealedModel | None
) -> Compared:
    """`given` and `sealed` bring the model's digests and its seal, which may vouch for either side."""
    sizes = tuple(shard.source.n_bytes for shard in reference.shards)
    try:
        model = load_model(source)
    except FormatError:
        # A file of another size that isn't a GGUF is better named for what it is than compared.
        if source.n_bytes not in sizes:
            raise
        model = None
    if model and len(model.shards) > len(sizes) == 1 and not model.problems:
        raise InputError(
            f"The reference {reference.name} is one file and {source.name} is a set of "
            f"{len(model.shards):,} shards, so their bytes can't match. Use `faultscope diff`."
        )
    view = view_as(source, sizes, f"The reference {reference.name}")
    if model and is_other_model(model, reference):
        return _foreign(model, reference, Ruling(cause="other_model"))
    findings = list(wrong_lengths(view, "reference"))
    if not findings and same_bytes(view, 0, reference, 0, reference.n_bytes):
        return Compared([])

    def digests() -> list[str]:
        return [sha256_of(file) for file in reference.sources]

    ruling = judge.rule(view, reference, reference_standing(view, reference, digests, given, sealed))
    if ruling.cause == "other_model":
        return _foreign(model, reference, ruling)
    differences = Differences(reference, "reference")
    for file in view.files:
        stored_end = file.start + min(file.n_bytes, file.n_bytes_stored)
        for changes in byte_diff(view, reference, file.start, stored_end):
            findings += differences.of_changes(changes)
    return Compared(findings, ruling)


def _foreign(model: Model | None, reference: Model, ruling: Ruling) -> Compared:
    label, reference_label = (each.label.name if each and each.label else None for each in (model, reference))
    finding = ForeignReference(reference=reference.name, label=label, reference_label=reference_label)
    return Compared([finding], ruling)


def against_seal(sealed: SealedModel, judge: Judge, given: Sequence[str]) -> Compared:
    """`given` are the digests that the user gave for the model."""
    if sealed.diagnosis.foreign:
        foreign = ForeignSeal(seal=sealed.seal.file.name)
        return Compared([foreign], Ruling(cause="other_model"), mendable=False)
    findings = list(wrong_lengths(sealed.view, "seal"))
    if not sealed.diagnosis.intact:
        findings += _changes(sealed)
        # The SHA-256 differs, though no checksum shows where.
        findings = findings or [ChangedSpan(baseline="seal", region="file", key=None, type=None)]
    if not findings:
        return Compared([])
    if not sealed.can_mend():
        return Compared(findings, mendable=False)
    ruling = judge.rule(sealed.view, load_model(sealed.mended.files[0]), seal_standing(sealed, given))
    return Compared(findings, ruling, mendable=True)


def _changes(sealed: SealedModel) -> list[Finding]:
    view, diagnosis = sealed.view, sealed.diagnosis
    differences = Differences(model_if_readable(sealed.mended.files[0]), "seal")
    findings: list[Finding] = []
    size, absent = sealed.seal.geometry.sector_bytes, view.absent()
    gap_starts, gap_ends = {start for start, _ in absent}, {end for _, end in absent}
    for file in view.files:
        stored_end = file.start + min(file.n_bytes, file.n_bytes_stored)
        findings += differences.of_changes(diagnosis.changes.within(file.start, stored_end))
        # A sector that lacks bytes fails its checksum anyway, which says nothing against those that it has.
        first = file.start + (-file.start % size if file.start in gap_ends else 0)
        last = stored_end - (stored_end % size if stored_end in gap_starts else 0)
        for start, end in diagnosis.lost:
            if max(start, first) < min(end, last):
                findings += differences.of_span(max(start, first), min(end, last))
    return findings
