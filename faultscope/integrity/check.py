"""The whole check of one model: against each proof that is given or at hand, and by the rules."""

import contextlib
import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from faultscope.container import Model, load_model, shard_names
from faultscope.engine.types import Probe
from faultscope.errors import FormatError, InputError, SourceError
from faultscope.files import StrPath
from faultscope.integrity.digests import DigestMismatch, HashedSource
from faultscope.integrity.findings import Finding, Remedies
from faultscope.integrity.reference import ForeignReference, against_reference
from faultscope.integrity.rules import builtin
from faultscope.integrity.rules.scan import blind_spots
from faultscope.integrity.rules.structure import HeaderProblem
from faultscope.integrity.rules.subject import Subject, apply_rules
from faultscope.integrity.seal.file import Seal, open_seal
from faultscope.integrity.seal.place import find_seal
from faultscope.integrity.sealed import ForeignSeal, UnusableSeal, against_seal
from faultscope.integrity.trial_run import run_probe
from faultscope.llamacpp.loader import Loader
from faultscope.llamacpp.settings import Settings
from faultscope.sources import (
    ChangedError,
    Digest,
    Source,
    as_argument,
    expected_digest,
    given_digests,
    refetch_command,
)

_OLDER_THAN_SEAL = "Damage that the file already had when it was sealed. Check it without the seal for that."
_LOOKS_SOUND = (
    "Flips in codes, signs, sub-scales and mantissas, small changes of a scale, and changed metadata, "
    "which all look like sound data. Only a digest, a seal or a reference shows them."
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
    probe: Probe | None = None
    settings: Settings = field(default_factory=Settings)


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

    def note_remedy(self, **remedies: object) -> None:
        self.remedies = msgspec.structs.replace(self.remedies, **remedies)


def find_damage(model: Model, loader: Loader | None = None) -> list[Finding]:
    """What `check` finds in a model by itself, without warnings. llama.cpp is asked only with a `loader`."""
    subject = Subject(model, loader or Loader())
    with subject.asking_meanwhile() if loader else contextlib.nullcontext():
        in_weights = apply_rules(builtin.SCAN_RULES, subject)
    in_header = apply_rules([*builtin.STRUCTURE_RULES, *(builtin.LOADER_RULES if loader else ())], subject)
    return [finding for finding in (*in_header, *in_weights) if finding.severity == "damage"]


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
    seal_path = find_seal(source, request.seal)
    named_seal = open_seal(seal_path) if seal_path and request.seal is not None else None
    seal_at_hand = None if named_seal or request.reference else seal_path

    if request.reference:
        _compare_with_reference(examined, source, request.reference)
    if named_seal:
        _compare_with_seal(examined, source, named_seal, named=True)
    changed = bool(examined.findings)
    subject = Subject(examined.model, loader, request.strict) if examined.model else None
    if subject and changed and not named_seal:
        # Where a reference names the damaged blocks, there is no need to guess at them.
        examined.add(apply_rules(builtin.STRUCTURE_RULES, subject))
    elif subject and not changed and (request.strict or not named_seal):
        _apply_every_rule(examined, subject, files if any(expected) or seal_at_hand else None)
    elif named_seal:
        examined.unchecked.append(_OLDER_THAN_SEAL)
    # A seal that matches has just been held against the files' own digests.
    _verify_digests(examined, files, expected, named_seal.sha256 if named_seal and not changed else None)
    if seal_at_hand:
        _compare_with_seal_at_hand(examined, source, files, seal_at_hand)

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
    _verify_digests(examined, files, [expected_digest(source)], None)
    _note_ways_back(examined, source, files)
    return examined


def _apply_every_rule(examined: Examined, subject: Subject, hashed: Sequence[HashedSource] | None) -> None:
    """Where digests are wanted, the scan reads through the hashed files, so that each is read once."""
    scanned = Subject(_reading_through(subject.model, hashed), subject.loader) if hashed else subject
    with subject.asking_meanwhile():
        in_weights = apply_rules(builtin.SCAN_RULES, scanned)
    examined.findings += apply_rules(builtin.HEADER_RULES, subject)
    examined.findings += in_weights
    examined.findings += apply_rules(builtin.ROW_RULES, subject)
    examined.unchecked += blind_spots(subject.model)
    if subject.is_main_model and subject.vocabulary and not subject.tokenizer:
        examined.unchecked.append(_NO_TOKENIZER)


def _run(examined: Examined, subject: Subject, probe: Probe, settings: Settings) -> None:
    run = run_probe(subject, probe, settings)
    examined.findings += run.findings
    examined.ppl = run.ppl
    if run.text_used and run.text_used.is_cut:
        examined.unchecked.append(f"Its output on the rest of the text. {run.text_used.notes[0]}")
    if run.why_not:
        examined.unchecked.append(f"Its output. {run.why_not}")


def _reading_through(model: Model, files: Sequence[Source]) -> Model:
    shards = (
        dataclasses.replace(shard, source=file) for shard, file in zip(model.shards, files, strict=True)
    )
    return dataclasses.replace(model, shards=tuple(shards))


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


def _compare_with_reference(examined: Examined, source: Source, reference: Model) -> None:
    findings = against_reference(source, reference)
    examined.compared_with.append(reference.name)
    examined.add(findings)
    if not findings:
        examined.proofs.append(f"the reference {reference.name}")
    elif not isinstance(findings[0], ForeignReference):
        examined.note_remedy(reference=as_argument(reference.sources[0]))


def _compare_with_seal(examined: Examined, source: Source, seal: Seal, *, named: bool) -> None:
    findings, mendable = against_seal(source, seal)
    # A file that has its publisher's digest is right, whatever a seal of an earlier edition says.
    if not named and findings and (isinstance(findings[0], ForeignSeal) or examined.remedies.as_published):
        examined.findings.append(ForeignSeal(seal=seal.file.name, severity="warning"))
        return
    if findings and not named:
        # The seal knows what the rules could only guess at.
        examined.findings = [found for found in examined.findings if isinstance(found, DigestMismatch)]
    examined.compared_with.append(seal.file.name)
    examined.add(findings)
    examined.mendable = mendable
    if not findings:
        examined.proofs.append(f"the seal {seal.file.name}")
    elif mendable:
        examined.note_remedy(seal=as_argument(seal.file))


def _compare_with_seal_at_hand(
    examined: Examined, source: Source, files: Sequence[HashedSource], path: Path
) -> None:
    try:
        seal = open_seal(path)
        if tuple(file.sha256() for file in files) == seal.sha256:
            examined.compared_with.append(seal.file.name)
            examined.proofs.append(f"the seal {seal.file.name}")
        else:
            _compare_with_seal(examined, source, seal, named=False)
    except ChangedError:
        raise
    except (FormatError, InputError, SourceError) as error:
        examined.findings.append(UnusableSeal(error=str(error)))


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
