"""The whole check of one model: against each proof that is given or at hand, and by the rules."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from faultscope.base.errors import FormatError, InputError, SourceError
from faultscope.base.files import StrPath
from faultscope.engine.types import Probe
from faultscope.integrity.copies import DifferingCopies, right_digests, set_files, split_files
from faultscope.integrity.differences import Compared, WrongLength
from faultscope.integrity.digests import DigestMismatch, HashedSource, PublishedSurplus
from faultscope.integrity.findings import Finding, Remedies, Severity
from faultscope.integrity.reference import against_reference
from faultscope.integrity.rules import builtin
from faultscope.integrity.rules.scan import blind_spots
from faultscope.integrity.rules.structure import HeaderProblem
from faultscope.integrity.rules.subject import Subject, apply_rules
from faultscope.integrity.ruling.judge import Judge
from faultscope.integrity.ruling.records import Ruling
from faultscope.integrity.ruling.standing import seal_at_hand
from faultscope.integrity.seal.file import Seal, open_seal, seal_if_readable
from faultscope.integrity.seal.place import find_seal, is_meant_for
from faultscope.integrity.sealed import ForeignSeal, UnusableSeal, WornSeal, against_seal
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

    def note_remedy(self, **remedies: object) -> None:
        self.remedies = msgspec.structs.replace(self.remedies, **remedies)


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
    files = [HashedSource(file) for file in (examined.model.sources if examined.model else [source])]
    expected = _expected_digests(examined, source, request.sha256)
    seal_path, judge = find_seal(source, request.seal), Judge(loader, request.settings)
    named_seal = open_seal(seal_path) if seal_path and request.seal is not None else None
    found_seal = None if named_seal or request.reference else seal_path
    has_proof = any(expected) or seal_path or request.reference
    splits = split_files(set_files(source)) if has_proof else []

    if request.reference:
        seal = named_seal or seal_at_hand(source)
        compared = against_reference(source, request.reference, judge, request.sha256, seal)
        examined.compared_with.append(request.reference.name)
        proof = f"the reference {request.reference.name}"
        _note_comparison(examined, compared, proof, reference=as_argument(request.reference.sources[0]))
    if named_seal:
        meant = is_meant_for(named_seal, source, request.seal)
        _note_seal(examined, named_seal, against_seal(source, named_seal, judge, request.sha256, meant=meant))
    changed = any(finding.severity == "damage" for finding in examined.findings)
    subject = Subject(examined.model, loader, request.strict) if examined.model else None
    guessed: list[Finding] = []
    if examined.is_explained(request.ignored):
        if subject and not named_seal:
            examined.add(apply_rules(builtin.STRUCTURE_RULES, subject))
    elif named_seal and named_seal.of_sound_file and not changed and not request.strict:
        examined.unchecked.append(_OLDER_THAN_SEAL)
    elif subject:
        guessed = _apply_every_rule(examined, subject, files if any(expected) or found_seal else None)
    # A seal that matches has just been held against the files' own digests.
    _verify_digests(examined, files, expected, named_seal.sha256 if named_seal and not changed else None)
    if found_seal:
        _compare_with_found_seal(examined, source, files, found_seal, request, judge)
    _add_guesses(examined, guessed, request.ignored)
    if splits:
        copies = request.reference.sources if request.reference else ()
        _note_splits(examined, splits, right_digests(expected, seal_if_readable(seal_path), copies))
        examined.note_remedy(proofs=request.proof_options())

    if unreadable and not examined.compared_with:
        if not any(finding.severity == "damage" for finding in examined.findings):
            raise unreadable
        examined.add([HeaderProblem(kind="unreadable_header", message=str(unreadable))])
    if subject and not examined.remedies.has_digest and not examined.compared_with:
        examined.unchecked.insert(0, _LOOKS_SOUND)
    if subject and request.probe:
        _run(examined, subject, request.probe, request.settings)
    _note_ways_back(examined, source, files)
    return examined


def check_blob(source: Source) -> Examined:
    """A file that is no GGUF, such as the template in an Ollama manifest, has only its digest to go by."""
    examined, files = Examined(), [HashedSource(source)]
    expected, splits = [expected_digest(source)], split_files([source])
    _verify_digests(examined, files, expected, None)
    if splits:
        _note_splits(examined, splits, right_digests(expected, None, ()))
    _note_ways_back(examined, source, files)
    return examined


def _apply_every_rule(
    examined: Examined, subject: Subject, hashed: Sequence[HashedSource] | None
) -> list[Finding]:
    """Where digests are wanted, the scan reads through the hashed files, so that each is read once."""
    scanned = Subject(subject.model.over(hashed), subject.loader) if hashed else subject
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
    has_damage = any(finding.severity == "damage" for finding in guessed)
    if examined.mendable is False and examined.remedies.ruling is None:
        # The seal can't restore the old bytes, so only the rules can tell damage from an edit.
        is_damage = has_damage or any(isinstance(found, WrongLength) for found in examined.findings)
        examined.note_remedy(ruling=Ruling(cause="damaged" if is_damage else "undecided"))
    if not examined.is_explained(ignored):
        examined.add(guessed)


def _run(examined: Examined, subject: Subject, probe: Probe, settings: Settings) -> None:
    run = run_probe(subject, probe, settings)
    examined.findings += run.findings
    examined.ppl = run.ppl
    if run.text_used and run.text_used.is_cut:
        examined.unchecked.append(f"Its output on the rest of the text. {run.text_used.notes[0]}")
    if run.why_not:
        examined.unchecked.append(f"Its output. {run.why_not}")


def _expected_digests(examined: Examined, source: Source, given: Sequence[str]) -> list[Digest | None]:
    """One for each file that is there."""
    sources = examined.model.sources if examined.model else (source,)
    digests = [expected_digest(file) for file in sources]
    by_name: dict[str, Digest] = {}
    if given:
        in_set = examined.model is None or (examined.model.get("split.count") or 0) not in (0, 1)
        names = shard_names(sources[0].file_name) if in_set else [sources[0].file_name]
        by_name = dict(zip(names, given_digests(given, len(names)), strict=True))
        digests = [by_name.get(file.file_name) for file in sources]
    typed = tuple(digest.sha256 for digest in by_name.values())
    examined.note_remedy(has_digest=any(digests), given_sha256=typed)
    return digests


def _verify_digests(
    examined: Examined,
    files: Sequence[HashedSource],
    expected: Sequence[Digest | None],
    known: Sequence[str] | None,
) -> None:
    origins = []
    for index, (file, digest) in enumerate(zip(files, expected, strict=True)):
        if not digest:
            continue
        sha256 = known[index] if known and len(known) == len(files) else file.sha256()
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
        examined.note_remedy(as_published=True)


def _note_comparison(examined: Examined, compared: Compared, proof: str | None, **baseline: str) -> None:
    examined.add(compared.findings)
    if not compared.findings and proof:
        examined.proofs.append(proof)
    known = examined.remedies.ruling
    # Of a reference and a seal, the one that allows a repair gives the advice.
    if compared.findings and (known is None or (compared.ruling and compared.ruling.cause == "damaged")):
        examined.note_remedy(seal=None, reference=None)
        examined.note_remedy(**baseline, ruling=compared.ruling, restorable=compared.mendable is not False)


def _note_seal(examined: Examined, seal: Seal, compared: Compared) -> None:
    examined.compared_with.append(seal.file.name)
    examined.mendable = compared.mendable
    proof = None if seal.of_damaged_file else f"the seal {seal.file.name}"
    _note_comparison(examined, compared, proof, seal=as_argument(seal.file))
    if seal.worn:
        examined.findings.append(WornSeal(seal=seal.file.name))


def _compare_with_found_seal(
    examined: Examined,
    source: Source,
    files: Sequence[HashedSource],
    path: Path,
    request: Request,
    judge: Judge,
) -> None:
    severity: Severity = "damage" if request.guards_seals else "warning"
    try:
        seal = open_seal(path)
        compared, meant = Compared([]), is_meant_for(seal, source, None)
        if tuple(file.sha256() for file in files) != seal.sha256:
            compared = against_seal(source, seal, judge, request.sha256, meant=meant)
    except ChangedError:
        raise
    except (FormatError, InputError, SourceError) as error:
        examined.findings.append(UnusableSeal(error=str(error), severity=severity))
        return
    if compared.findings and (examined.remedies.as_published or _is_stale(compared, meant=meant)):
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
        examined.note_remedy(ruling=None, seal=None, reference=None)
    examined.findings[:0] = findings
    examined.proofs.clear()
    examined.note_remedy(as_published=False)


def _note_ways_back(examined: Examined, source: Source, files: Sequence[HashedSource]) -> None:
    """How commands would name the model, which matters only if something is wrong with it."""
    if not examined.findings:
        return
    mismatched = {finding.file for finding in examined.findings if isinstance(finding, DigestMismatch)}
    wrong = [file.source for file in files if file.name in mismatched]
    alone = len(wrong) == 1 and not any("shard" in finding.kind for finding in examined.findings)
    path = files[0].path if len(files) == 1 else None
    examined.note_remedy(
        model=as_argument(source),
        path=str(path) if path else None,
        refetch_command=refetch_command(wrong[0] if alone else source, alone=alone),
    )
