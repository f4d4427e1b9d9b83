"""The whole check of one model: on its own, against a reference, against a seal, or both."""

import contextlib
import hashlib
from collections.abc import Iterator

import msgspec
import numpy as np

from faultscope.container import Model, load_model, shard_names
from faultscope.container.model import CHUNK_BYTES
from faultscope.container.overlay import Changes, View
from faultscope.errors import FormatError, InputError
from faultscope.integrity.differences import Differences
from faultscope.integrity.findings import Checked, Finding
from faultscope.integrity.rules.scan import blind_spots, scan, structure_findings
from faultscope.integrity.seal.file import Seal
from faultscope.integrity.seal.mending import Diagnosis, diagnose
from faultscope.sources import Source

_AGAIN = "Download the file again."
_OLDER_THAN_SEAL = "Damage that the file already had when it was sealed. Check it without the seal for that."


def view_as(source: Source, sizes: tuple[int, ...], baseline: str) -> View:
    """A model's files, found by name alone since its header may be damaged, at the sizes they should have."""
    if len(sizes) > 1:
        # A link or a blob leads to its set only through a header that parses.
        with contextlib.suppress(FormatError):
            source = load_model(source).shards[0].source
    names = [source.file_name] if len(sizes) == 1 else shard_names(source.file_name)
    if len(names) != len(sizes):
        raise InputError(
            f"{baseline} is of another model: it has {len(sizes):,} shards, and by its name "
            f"{source.name} has {len(names):,}."
        )
    return View({name: source if name == source.file_name else source.sibling(name) for name in names}, sizes)


def foreign_message(view: View, seal: Seal) -> str:
    return (
        f"Most of {view.files[0].name} differs from the seal {seal.file.name}, so the seal is of another "
        "file, or this one was replaced. Use the seal that was made from it."
    )


def check_model(
    source: Source, *, reference: Model | None = None, seal: Seal | None = None
) -> tuple[Checked, list[Finding]]:
    findings: list[Finding] = []
    compared, unchecked, mendable = [], [], None
    if reference:
        compared.append(reference.name)
        findings += _against(source, reference)
    if seal:
        compared.append(seal.file.name)
        view = view_as(source, seal.geometry.shard_bytes, f"The seal {seal.file.name}")
        diagnosis = diagnose(view, seal)
        if found := _seal_findings(view, seal, diagnosis):
            mendable = _restores(view, seal, diagnosis)
        findings = _merged(findings, found)
        unchecked.append(_OLDER_THAN_SEAL)
    else:
        try:
            model = load_model(source)
        except FormatError:
            if not findings:
                raise
        else:
            # Where a reference names the damaged blocks, there is no need to guess at them.
            findings = _merged(findings, list(structure_findings(model) if findings else scan(model)))
            unchecked += [] if reference else blind_spots(model)
    checked = Checked(
        name=source.name,
        verdict="damaged" if findings else "sound",
        compared_with=tuple(compared),
        unchecked=tuple(unchecked),
        mendable=mendable,
    )
    return checked, [msgspec.structs.replace(finding, model=source.name) for finding in findings]


def _merged(first: list[Finding], second: list[Finding]) -> list[Finding]:
    told = {(finding.kind, finding.byte_offset) for finding in first}
    # A header misses the same shards as a baseline does, but can't say where they would start.
    told |= {(kind, None) for kind, _ in told if kind == "missing_shard"}
    return first + [finding for finding in second if (finding.kind, finding.byte_offset) not in told]


def _against(source: Source, reference: Model) -> Iterator[Finding]:
    sizes = tuple(shard.source.n_bytes for shard in reference.shards)
    if source.n_bytes not in sizes:
        # A file of another size that isn't a GGUF is better named for what it is than compared.
        model = load_model(source)
        if len(model.shards) > len(sizes) == 1 and not model.problems:
            raise InputError(
                f"The reference {reference.name} is one file and {source.name} is a set of "
                f"{len(model.shards):,} shards, so their bytes can't match. Use `faultscope diff`."
            )
    view = view_as(source, sizes, f"The reference {reference.name}")
    yield from _length_findings(view, "the reference", _AGAIN)
    differences = Differences(reference, baseline="the reference", advice=_AGAIN)
    for file in view.files:
        stored_end = file.start + min(file.n_bytes, file.n_bytes_stored)
        for start in range(file.start, stored_end, CHUNK_BYTES):
            n_bytes = min(CHUNK_BYTES, stored_end - start)
            ours, theirs = view.read(start, n_bytes), reference.read(start, n_bytes)
            if ours != theirs:
                xor = np.frombuffer(ours, np.uint8) ^ np.frombuffer(theirs, np.uint8)
                yield from differences.of_changes(Changes.of_xor(xor, start))


def _length_findings(view: View, baseline: str, advice: str) -> Iterator[Finding]:
    for file in view.files:
        sizes = f"it has {file.n_bytes_stored:,} bytes, which differs from the {file.n_bytes:,} of {baseline}"
        if file.stored is None:
            kind, found = "missing_shard", "is missing"
        elif file.n_bytes_stored < file.n_bytes:
            kind, found = "truncated", f"is truncated: {sizes}"
        elif file.n_bytes_stored > file.n_bytes:
            kind, found = "surplus_bytes", f"has extra trailing bytes: {sizes}"
        else:
            continue
        yield Finding(
            kind=kind,
            message=f"{file.name} {found}. {advice}",
            byte_offset=file.start + min(file.n_bytes, file.n_bytes_stored),
            n_bytes=abs(file.n_bytes - file.n_bytes_stored),
        )


def _seal_findings(view: View, seal: Seal, diagnosis: Diagnosis) -> list[Finding]:
    if diagnosis.foreign:
        return [Finding(kind="foreign_seal", message=foreign_message(view, seal))]
    advice = _AGAIN if diagnosis.lost else "Mend the file with `faultscope repair`."
    findings = list(_length_findings(view, "the sealed file", advice))
    if diagnosis.intact:
        return findings
    layout = None
    with contextlib.suppress(FormatError):
        layout = load_model(view.changed(diagnosis.changes).files[0])
    differences = Differences(layout, baseline="the seal", advice=advice)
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
    unplaced = f"The SHA-256 of {view.files[0].name} differs from the seal's, though no checksum shows where."
    return findings or [Finding(kind="changed_span", message=f"{unplaced} {_AGAIN}")]


def _restores(view: View, seal: Seal, diagnosis: Diagnosis) -> bool:
    if diagnosis.intact or diagnosis.foreign or diagnosis.lost:
        return diagnosis.intact
    for file, sealed in zip(view.changed(diagnosis.changes).files, seal.sha256, strict=True):
        digest = hashlib.sha256()
        for chunk in file.chunks():
            digest.update(chunk)
        if digest.hexdigest() != sealed:
            return False
    return True
