"""The whole check of one model: against each proof that is given or at hand, and by the rules."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from faultscope.base.errors import FormatError, InputError, SourceError
from faultscope.base.files import StrPath
from faultscope.engine.types import Probe
from faultscope.integrity.baselines import (
    Compared,
    ForeignSeal,
    UnusableSeal,
    WornSeal,
    against_reference,
    against_seal,
)
from faultscope.integrity.copies import DifferingCopies, right_digests, set_files, split_files
from faultscope.integrity.differences import WrongLength
from faultscope.integrity.findings import Finding, Remedies, Ruling, Severity, damage_among
from faultscope.integrity.proof import DigestMismatch, HashedSource, PublishedSurplus
from faultscope.integrity.rules import builtin
from faultscope.integrity.rules.scan import blind_spots
from faultscope.integrity.rules.structure import HeaderProblem
from faultscope.integrity.rules.subject import Subject, apply_rules
from faultscope.integrity.ruling.judge import Judge
from faultscope.integrity.ruling.standing import with_seal_at_hand
from faultscope.integrity.seal.file import Seal, open_seal, seal_if_readable
from faultscope.integrity.seal.mending import SealedModel
from faultscope.integrity.seal.place import find_seal
from faultscope.integrity.trial_run import run_probe
from faultscope.layout.container import Model, load_model, shard_names
from faultscope.layout.sources import (
    ChangedError,
    Digest,
    Source,
    as_argument,
    expected_digest,
    given_digests,
    refetch_command,
)
from faultscope.llamacpp.loader import Loader
from faultscope.llamacpp.settings import Settings

_OLDER_THAN_SEAL = "Mistakes of conversion, which are older than the seal. Check without the seal for those."
_LOOKS_SOUND = (
    "Flips in codes, signs, sub-scales and mantissas, small changes of a scale, and changed metadata, "
    "which all look like intact data. Only a digest, a seal or a reference shows them."
)
_NO_TOKENIZER = "Special tokens and chat templates, where llama.cpp can't load the vocabulary."


@dataclass(frozen=True, kw_only=True)
class Request:
    """What the user asked for."""

    reference: Model | None = None
    seal: StrPath | None = None
    """A seal, or a folder of them."""
    sha256: Sequence[str] = ()
    strict: bool = False
    ignored: frozenset[str] = frozenset()
    """Kinds of finding."""
    guards_seals: bool = False
    """Whether a model that its seal no longer protects fails, as it does in the check of a folder."""
    probe: Probe | None = None
    settings: Settings = field(default_factory=Settings)

    def proof_options(self) -> tuple[str, ...]:
        words = [word for sha256 in self.sha256 for word in ("--sha256", sha256)]
        if self.seal is not None:
            words += ["--seal", os.fspath(self.seal)]
        if self.reference:
            words += ["--against", as_argument(self.reference.sources[0])]
        return tuple(words)


@dataclass
class Examined:
    """What is learned of one model as its check goes on. The findings have no words yet."""

    model: Model | None = None
    files: Sequence[HashedSource] = ()
    findings: list[Finding] = field(default_factory=list)
    compared_with: list[str] = field(default_factory=list)
    proofs: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    mendable: bool | None = None
    ppl: float | None = None
    remedies: Remedies = field(default_factory=Remedies)

    def add(self, findings: Iterable[Finding]) -> None:
        """Those that don't tell the same damage once more."""
        told = {(finding.kind, finding.byte_offset) for finding in self.findings}
        # A header misses the same shards as a baseline does, but can't say where they would start.
        told |= {(kind, None) for kind, _ in told if kind == "missing_shard"}
        self.findings += [finding for finding in findings if (finding.kind, finding.byte_offset) not in told]

    def is_explained(self, ignored: frozenset[str]) -> bool:
        """Whether a baseline has placed the damage, which the rules could only guess at."""
        ruling = self.remedies.ruling
        is_placed = ruling is not None and ruling.cause == "damaged"
        return is_placed and not any(finding.kind in ignored for finding in self.findings)


def header_findings(model: Model) -> list[Finding]:
    """The findings and warnings that need no tensor data."""
    with Loader() as loader:
        return apply_rules(builtin.HEADER_RULES, Subject(model, loader))


def check_model(source: Source, request: Request, loader: Loader) -> Examined:
    """A header that can't be parsed raises FormatError, unless some proof shows that the file is damaged."""
    examined, unreadable = Examined(), None
    try:
        examined.model = load_model(source)
    except FormatError as error:
        unreadable = error
    examined.files = [HashedSource(file) for file in (examined.model.sources if examined.model else [source])]
    expected = _expected_digests(examined, request.sha256)
    seal_path, judge = find_seal(source, request.seal), Judge(loader, request.settings)
    named = None
    if seal_path and request.seal is not None:
        named = SealedModel(source, open_seal(seal_path), request.seal)
    found_seal = None if named or request.reference else seal_path
    has_proof = any(expected) or seal_path or request.reference
    splits = split_files(set_files(source)) if has_proof else []

    if request.reference:
        sealed = named or with_seal_at_hand(source)
        compared = against_reference(source, request.reference, judge, request.sha256, sealed)
        examined.compared_with.append(request.reference.name)
        proof = f"the reference {request.reference.name}"
        _note_comparison(examined, compared, proof, reference=as_argument(request.reference.sources[0]))
    if named:
        _note_seal(examined, named.seal, against_seal(named, judge, request.sha256))
    matched_seal = named.seal if named and not damage_among(examined.findings) else None
    subject = Subject(examined.model, loader, request.strict) if examined.model else None
    guessed: list[Finding] = []
    if examined.is_explained(request.ignored):
        if subject and not named:
            examined.add(apply_rules(builtin.STRUCTURE_RULES, subject))
    elif matched_seal and matched_seal.of_sound_file and not request.strict:
        examined.unchecked.append(_OLDER_THAN_SEAL)
    elif subject:
        guessed = _apply_every_rule(examined, subject, hashing=any(expected) or bool(found_seal))
    # A seal that matches has just been held against the files' own digests.
    _verify_digests(examined, expected, matched_seal.sha256 if matched_seal else ())
    if found_seal:
        _compare_with_found_seal(examined, source, found_seal, request, judge)
    _add_guesses(examined, guessed, request.ignored)
    if splits:
        copies = request.reference.sources if request.reference else ()
        _note_splits(examined, splits, right_digests(expected, seal_if_readable(seal_path), copies))
        examined.remedies.proofs = request.proof_options()

    if unreadable and not examined.compared_with:
        if not damage_among(examined.findings):
            raise unreadable
        examined.add([HeaderProblem(kind="unreadable_header", message=str(unreadable))])
    if subject and not examined.remedies.has_digest and not examined.compared_with:
        examined.unchecked.insert(0, _LOOKS_SOUND)
    if subject and request.probe:
        findings, examined.ppl, unchecked = run_probe(subject, request.probe, request.settings)
        examined.findings += findings
        if unchecked:
            examined.unchecked.append(unchecked)
    _note_ways_back(examined, source)
    return examined


def check_blob(source: Source) -> Examined:
    """A file that is no GGUF, such as the template in an Ollama manifest, has only its digest to go by."""
    examined = Examined(files=[HashedSource(source)])
    expected, splits = [expected_digest(source)], split_files([source])
    _verify_digests(examined, expected)
    if splits:
        _note_splits(examined, splits, right_digests(expected, None, ()))
    _note_ways_back(examined, source)
    return examined


def _apply_every_rule(examined: Examined, subject: Subject, *, hashing: bool) -> list[Finding]:
    """Where digests are wanted, the scan reads through the hashed files, so that each is read once."""
    scanned = Subject(subject.model.over(examined.files), subject.loader) if hashing else subject
    with subject.asking_meanwhile():
        in_weights = apply_rules(builtin.SCAN_RULES, scanned)
    in_header = apply_rules(builtin.HEADER_RULES, subject)
    in_rows = apply_rules(builtin.ROW_RULES, subject)
    examined.unchecked += blind_spots(subject.model)
    if subject.is_main_model and subject.vocabulary and not subject.tokenizer:
        examined.unchecked.append(_NO_TOKENIZER)
    if (
        any(".nextn." in name for name in subject.model.by_name)
        and "draft_layers" in subject.loader.build.lacks
    ):
        examined.unchecked.append("Whether its draft layers load, which this llama.cpp is too old to try.")
    return [*in_header, *in_weights, *in_rows]


def _add_guesses(examined: Examined, guessed: list[Finding], ignored: frozenset[str]) -> None:
    """Add the rules' findings, unless a baseline tells the same damage better."""
    if examined.proofs:
        guessed = [PublishedSurplus() if found.kind == "surplus_bytes" else found for found in guessed]
    if examined.mendable is False and examined.remedies.ruling is None:
        # The seal can't restore the old bytes, so only the rules can tell damage from an edit.
        wrong_length = any(isinstance(found, WrongLength) for found in examined.findings)
        examined.remedies.ruling = Ruling(
            cause="damaged" if wrong_length or damage_among(guessed) else "undecided"
        )
    if not examined.is_explained(ignored):
        examined.add(guessed)


def _expected_digests(examined: Examined, given: Sequence[str]) -> list[Digest | None]:
    """One for each file that is there."""
    sources = [file.source for file in examined.files]
    digests = [expected_digest(file) for file in sources]
    if given:
        in_set = examined.model is None or (examined.model.get("split.count") or 0) not in (0, 1)
        names = shard_names(sources[0].file_name) if in_set else [sources[0].file_name]
        by_name = dict(zip(names, given_digests(given, len(names)), strict=True))
        digests = [by_name.get(file.file_name) for file in sources]
        examined.remedies.given_sha256 = tuple(digest.sha256 for digest in by_name.values())
    examined.remedies.has_digest = any(digests)
    return digests


def _verify_digests(examined: Examined, expected: Sequence[Digest | None], known: Sequence[str] = ()) -> None:
    files, origins = examined.files, []
    for index, (file, digest) in enumerate(zip(files, expected, strict=True)):
        if not digest:
            continue
        sha256 = known[index] if len(known) == len(files) else file.sha256()
        if sha256 == digest.sha256:
            origins.append(digest.origin)
        else:
            mismatch = DigestMismatch(
                file=file.name, sha256=sha256, expected=digest.sha256, origin=digest.origin
            )
            examined.findings.insert(0, mismatch)
    lacks_files = any("shard" in finding.kind for finding in examined.findings)
    if len(origins) == len(files) and not lacks_files:
        examined.proofs += [f"the SHA-256 from {origin}" for origin in dict.fromkeys(origins)]
        examined.remedies.as_published = True


def _note_comparison(
    examined: Examined,
    compared: Compared,
    proof: str | None,
    *,
    seal: str | None = None,
    reference: str | None = None,
) -> None:
    examined.add(compared.findings)
    if not compared.findings and proof:
        examined.proofs.append(proof)
    remedies, ruling = examined.remedies, compared.ruling
    # Of a reference and a seal, the one that allows a repair gives the advice.
    if compared.findings and (remedies.ruling is None or (ruling and ruling.cause == "damaged")):
        remedies.seal, remedies.reference = seal, reference
        remedies.ruling, remedies.restorable = ruling, compared.mendable is not False


def _note_seal(examined: Examined, seal: Seal, compared: Compared) -> None:
    examined.compared_with.append(seal.file.name)
    examined.mendable = compared.mendable
    proof = None if seal.of_damaged_file else f"the seal {seal.file.name}"
    _note_comparison(examined, compared, proof, seal=as_argument(seal.file))
    if seal.worn:
        examined.findings.append(WornSeal(seal=seal.file.name))


def _compare_with_found_seal(
    examined: Examined, source: Source, path: Path, request: Request, judge: Judge
) -> None:
    severity: Severity = "damage" if request.guards_seals else "warning"
    try:
        seal = open_seal(path)
        compared, sealed = Compared([]), SealedModel(source, seal)
        if tuple(file.sha256() for file in examined.files) != seal.sha256:
            compared = against_seal(sealed, judge, request.sha256)
    except ChangedError:
        raise
    except (FormatError, InputError, SourceError) as error:
        examined.findings.append(UnusableSeal(error=str(error), severity=severity))
        return
    if compared.findings and (examined.remedies.as_published or _is_stale(compared, meant=sealed.is_meant)):
        examined.findings.append(ForeignSeal(seal=seal.file.name, severity=severity))
    else:
        _note_seal(examined, seal, compared)


def _is_stale(compared: Compared, *, meant: bool) -> bool:
    """Whether a difference says more about the seal than about the model."""
    if isinstance(compared.findings[0], ForeignSeal):
        return True
    cause = compared.ruling.cause if compared.ruling else None
    return cause == "baseline_damaged" or (not meant and cause != "damaged")


def _note_splits(examined: Examined, splits: Sequence[DifferingCopies], right_sha256: Sequence[str]) -> None:
    """All else was read from the cache, so if only that is wrong, it says nothing against the file."""
    findings = [split.finding(right_sha256) for split in splits]
    if all(finding.kind == "bad_memory" for finding in findings):
        examined.findings, examined.mendable = [], None
        examined.remedies.ruling = examined.remedies.seal = examined.remedies.reference = None
    examined.findings[:0] = findings
    examined.proofs.clear()
    examined.remedies.as_published = False


def _note_ways_back(examined: Examined, source: Source) -> None:
    """How commands would name the model, which matters only if something is wrong with it."""
    if not examined.findings:
        return
    files, remedies = examined.files, examined.remedies
    mismatched = {finding.file for finding in examined.findings if isinstance(finding, DigestMismatch)}
    wrong = [file.source for file in files if file.name in mismatched]
    alone = len(wrong) == 1 and not any("shard" in finding.kind for finding in examined.findings)
    remedies.model = as_argument(source)
    remedies.path = str(files[0].path) if len(files) == 1 and files[0].path else None
    remedies.refetch_command = refetch_command(wrong[0] if alone else source, alone=alone)
