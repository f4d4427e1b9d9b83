"""A model against its seal: where it has changed, why, and whether the seal can mend it."""

from collections.abc import Sequence

from faultscope.integrity.differences import ChangedSpan, Compared, Differences, wrong_lengths
from faultscope.integrity.findings import Caution, Finding
from faultscope.integrity.ruling.judge import Judge
from faultscope.integrity.ruling.records import Ruling
from faultscope.integrity.ruling.standing import seal_baseline
from faultscope.integrity.seal.file import Seal
from faultscope.integrity.seal.mending import Diagnosis, can_mend, diagnose
from faultscope.layout.container import load_model
from faultscope.layout.container.overlay import View
from faultscope.layout.container.shards import model_if_readable, view_as
from faultscope.layout.sources import Source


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


def against_seal(source: Source, seal: Seal, judge: Judge, given: Sequence[str], *, meant: bool) -> Compared:
    """`given` are the model's digests, and `meant` says that the seal is meant for this file."""
    view = view_as(source, seal.geometry.shard_bytes, f"The seal {seal.file.name}")
    diagnosis = diagnose(view, seal)
    if diagnosis.foreign:
        return Compared([ForeignSeal(seal=seal.file.name)], Ruling(cause="other_model"), mendable=False)
    findings = list(wrong_lengths(view, "seal"))
    if not diagnosis.intact:
        findings += _changes(view, seal, diagnosis)
        # The SHA-256 differs, though no checksum shows where.
        findings = findings or [ChangedSpan(baseline="seal", region="file", key=None, type=None)]
    if not findings:
        return Compared([])
    if not can_mend(view, seal, diagnosis):
        return Compared(findings, mendable=False)
    sealed = load_model(view.changed(diagnosis.changes).files[0])
    return Compared(findings, judge.rule(view, seal_baseline(view, sealed, seal, given, meant=meant)), True)


def _changes(view: View, seal: Seal, diagnosis: Diagnosis) -> list[Finding]:
    differences = Differences(model_if_readable(view.changed(diagnosis.changes).files[0]), "seal")
    findings: list[Finding] = []
    size, absent = seal.geometry.sector_bytes, view.absent()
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
