"""Findings in words: what was found, and the advice that follows from the facts."""

from collections.abc import Iterable, Sequence

import msgspec

from faultscope.integrity.findings import Finding, Remedies, damage_among
from faultscope.integrity.proof import DigestMismatch
from faultscope.integrity.rules.structure import HeaderProblem
from faultscope.report.check.findings_bytes import BAD_BYTES, describe_damage
from faultscope.report.check.findings_conversion import describe_conversion
from faultscope.report.check.findings_loading import describe_loading
from faultscope.report.check.fixes import copy_path
from faultscope.report.check.rulings import describe_protection, explain_ruling
from faultscope.report.text import quoted_command

_AGAIN = "Download the file again"
_NO_REMEDIES = Remedies()


def worded(findings: Iterable[Finding], remedies: Remedies = _NO_REMEDIES) -> tuple[Finding, ...]:
    """The findings of one model, each with its `message`."""
    findings = list(findings)
    advice = _beyond_downloading(findings, remedies) if _needs_advice(findings) else None
    return tuple(msgspec.structs.replace(f, message=_message(f, remedies, advice)) for f in findings)


def _message(finding: Finding, remedies: Remedies, advice: str | None) -> str:
    if damage := describe_damage(finding):
        return f"{damage} {advice or f'{_AGAIN}.'}"
    if _is_broken_header(finding) and advice:
        return f"{finding.message} {advice}"
    described = (
        describe_protection(finding, remedies)
        or describe_loading(finding, remedies)
        or describe_conversion(finding, remedies)
    )
    return described or finding.message or _from_its_record(finding)


def _is_broken_header(finding: Finding) -> bool:
    """Whether a finding is damage to the header. Its message already ends in plain advice."""
    made_so = finding.kind == "stale_split_keys" or finding.severity == "warning"
    return isinstance(finding, HeaderProblem) and not made_so


def _from_its_record(finding: Finding) -> str:
    names = [name for name in finding.__struct_fields__ if name not in Finding.__struct_fields__]
    facts = ", ".join(f"{name} {getattr(finding, name)}" for name in names)
    place = f"{finding.tensor}: " if finding.tensor else ""
    return f"{place}{type(finding).__doc__ or finding.kind}" + (f" ({facts})" if facts else "")


def advice_for(findings: Sequence[Finding], remedies: Remedies) -> str | None:
    """What to do about a model's damaged bytes, if it has any. A mistake of conversion has its own fix."""
    if not _needs_advice(findings):
        return None
    if advice := _beyond_downloading(findings, remedies):
        return advice
    return f"{_AGAIN}." if any(isinstance(finding, BAD_BYTES) for finding in findings) else None


def _needs_advice(findings: Sequence[Finding]) -> bool:
    return any(isinstance(finding, BAD_BYTES) or _is_broken_header(finding) for finding in findings)


def _beyond_downloading(findings: Sequence[Finding], remedies: Remedies) -> str | None:
    """Advice that says more than to download the file again, if the remedies allow any."""
    repair = ["faultscope", "repair", remedies.model or ""]
    digests = [word for sha256 in remedies.given_sha256 for word in ("--sha256", sha256)]
    if remedies.ruling and remedies.ruling.cause != "damaged":
        return explain_ruling(remedies.ruling, remedies)
    if remedies.ruling and remedies.restorable:
        means = ["--seal", remedies.seal] if remedies.seal else ["--against", remedies.reference or ""]
        return f"Mend it with {quoted_command(*repair, *means, *digests, '--replace')}."
    if remedies.as_published:
        return "It has the right digest, so it was made like this: another download would be the same."
    damage = [finding for finding in damage_among(findings) if not isinstance(finding, DigestMismatch)]
    guessable = bool(damage) and all(finding.likely_bit is not None for finding in damage)
    fetch = f"Fetch it anew with `{remedies.refetch_command}`" if remedies.refetch_command else _AGAIN
    if guessable and remedies.has_digest:
        command = quoted_command(*repair, "--guess", *digests, "--replace")
        return f"{fetch}, or try {command}, which keeps its guess only if the digest proves it."
    if guessable and remedies.path and not remedies.refetch_command:
        command = quoted_command(*repair, "--guess", "-o", copy_path(remedies.path, "guessed"))
        return f"{fetch}, or undo the likely flips, unproved, with {command}."
    return f"{fetch}." if remedies.refetch_command else None
