"""The one word that a check says of a model."""

from collections.abc import Sequence

from faultscope.integrity.differences import Difference, WrongLength
from faultscope.integrity.findings import Finding, Remedies, Verdict
from faultscope.integrity.reference import ForeignReference
from faultscope.integrity.sealed import ForeignSeal, MissingModel, UnusableSeal

_OF_A_BASELINE = (Difference, WrongLength, ForeignReference, ForeignSeal)


def verdict_of(findings: Sequence[Finding], remedies: Remedies, *, strict: bool) -> Verdict:
    """Judge a model by its findings. It is `damaged` only if its own bytes are known to have gone wrong."""
    damage = [finding for finding in findings if finding.severity == "damage"]
    if not damage:
        return "suspect" if findings and strict else "sound"
    if isinstance(damage[0], MissingModel):
        return "missing"
    if all(finding.kind == "bad_memory" for finding in damage):
        return "bad_memory"
    ruling = remedies.ruling
    if ruling and ruling.cause != "damaged" and not ruling.also_damaged:
        damage = [finding for finding in damage if not isinstance(finding, _OF_A_BASELINE)]
        if not damage:
            return "differs"
    if all(isinstance(finding, ForeignSeal | UnusableSeal) for finding in damage):
        return "unprotected"
    return "misbuilt" if remedies.as_published else "damaged"
