"""Keeping the bytes that a repair replaces, and putting them back. See docs/reference/formats.md."""

import hashlib
import os
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

import msgspec
import numpy as np

from faultscope.base.errors import FormatError, InputError
from faultscope.base.files import atomic_output, replacements, shard_names
from faultscope.base.holders import holders_of
from faultscope.integrity.repair.records import Repaired
from faultscope.integrity.seal.place import first_shard
from faultscope.layout.container.model import CHUNK_BYTES, sha256_of
from faultscope.layout.container.overlay import View
from faultscope.layout.container.shards import among_siblings
from faultscope.layout.sources import LocalFile, ollama

VERSION = 1
_INDEX = "index.json"
_CELL_BYTES = 64
_SPAN = struct.Struct("<QI")


class NothingToUndoError(InputError):
    """No repair of this model is on record."""


class _KeptFile(msgspec.Struct, frozen=True):
    shard: int
    n_bytes: int | None
    """None if the file was missing."""
    old_sha256: str
    new_sha256: str


class _Index(msgspec.Struct, frozen=True):
    version: int
    n_shards: int = 1
    files: tuple[_KeptFile, ...] = ()


def _stem(first: Path) -> Path:
    """How the names of a model's undo files begin. They go by the file behind a link."""
    real = Path(os.path.realpath(first))
    return real.parent.parent / ollama.SEALS_FOLDER / real.name if ollama.is_blob(real) else real


def _records(first: Path) -> dict[int, Path]:
    """A model's undo files by number."""
    stem = _stem(first)
    pattern = re.compile(rf"{re.escape(stem.name)}\.([1-9]\d*)\.undo")
    names = os.listdir(stem.parent) if stem.parent.is_dir() else []  # noqa: PTH208 (only names are wanted)
    return {int(match[1]): stem.parent / match[0] for match in map(pattern.fullmatch, names) if match}


def keep_replaced(view: View, targets: Sequence[Path], drafts: dict[Path, Path], *, like: Path) -> Path:
    """Write what the drafts are about to take away from the stored files, and return where."""
    path = Path(f"{_stem(targets[0])}.{max(_records(targets[0]), default=0) + 1}.undo")
    kept = []
    with (
        atomic_output(path, force=False, like=like) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for shard, (file, target) in enumerate(zip(view.files, targets, strict=True)):
            if target in drafts:
                old, new = View({"": file.stored}, [file.n_bytes_stored]), LocalFile.open(drafts[target])
                with archive.open(str(shard), "w", force_zip64=True) as spans:
                    digests = _write_spans(old, new, spans)
                kept.append(_KeptFile(shard, file.stored.n_bytes if file.stored else None, *digests))
        archive.writestr(_INDEX, msgspec.json.encode(_Index(VERSION, len(targets), tuple(kept))))
    return path


def _write_spans(old: View, new: LocalFile, spans: IO[bytes]) -> tuple[str, str]:
    """Write each run of `old` that `new` doesn't have, and return the SHA-256 of both."""
    old_digest, new_digest = hashlib.sha256(), hashlib.sha256()
    for start in range(0, max(old.sizes[0], new.n_bytes), CHUNK_BYTES):
        before, after = old.read(start, CHUNK_BYTES), new.read(start, CHUNK_BYTES)
        old_digest.update(before)
        new_digest.update(after)
        for first, end in _unequal_runs(before, after[: len(before)].ljust(len(before), b"\0")):
            spans.write(_SPAN.pack(start + first, end - first) + before[first:end])
    return old_digest.hexdigest(), new_digest.hexdigest()


def _unequal_runs(a: bytes, b: bytes) -> Iterator[tuple[int, int]]:
    if a != b:
        unequal = np.frombuffer(a, np.uint8) != np.frombuffer(b, np.uint8)
        cells = np.logical_or.reduceat(unequal, np.arange(0, len(a), _CELL_BYTES))
        for first, end in np.flatnonzero(np.diff(cells, prepend=False, append=False)).reshape(-1, 2).tolist():
            yield first * _CELL_BYTES, min(end * _CELL_BYTES, len(a))


def undo_repair(source: LocalFile) -> Repaired:
    """Put back what the last repair replaced, provided that the model is as that repair left it."""
    entered = among_siblings(source)
    assert isinstance(entered, LocalFile)
    records = _records(entered.path) or _records(first_shard(entered))
    paths = [records[number] for number in sorted(records, reverse=True)]
    if not paths:
        raise NothingToUndoError(f"There is no repair of {source.name} to undo.")
    for path in paths:
        try:
            with zipfile.ZipFile(path) as archive:
                result = _restored(entered, archive, path)
        except (zipfile.BadZipFile, zlib.error, msgspec.DecodeError, struct.error, KeyError) as error:
            raise FormatError(f"{path} is damaged, so the repair can't be undone: {error}.") from error
        if result:
            path.unlink()
            return result
    raise InputError(
        f"{source.name} has changed since it was repaired, and undoing the repair would lose that change. "
        f"{paths[0]} keeps the old bytes, and applies whenever the file is as the repair left it."
    )


def _restored(source: LocalFile, archive: zipfile.ZipFile, path: Path) -> Repaired | None:
    """None if this record is not of the model as it is now."""
    index = msgspec.json.decode(archive.read(_INDEX), type=_Index)
    if index.version != VERSION:
        raise FormatError(f"{path} has version {index.version}, which needs a newer faultscope.")
    names = [source.file_name] if index.n_shards == 1 else shard_names(source.file_name)
    if len(names) != index.n_shards:
        return None
    present: dict[_KeptFile, LocalFile] = {}
    for kept in index.files:
        file = source if names[kept.shard] == source.file_name else source.sibling(names[kept.shard])
        # A repair that was interrupted between two shards left the second as it was, which may be missing.
        if file is None and kept.n_bytes is None:
            continue
        if file is None or (sha256 := sha256_of(file)) not in (kept.new_sha256, kept.old_sha256):
            return None
        if sha256 == kept.new_sha256:
            present[kept] = file
    if not present:
        return None
    holders = holders_of(file.path for file in present.values())
    rewritten = {kept: file for kept, file in present.items() if kept.n_bytes is not None}
    if rewritten:
        with replacements([file.path for file in rewritten.values()], like=source.path) as drafts:
            for kept, file in rewritten.items():
                with archive.open(str(kept.shard)) as spans:
                    _write_old(file, kept, spans, drafts[file.path])
                if sha256_of(LocalFile.open(drafts[file.path])) != kept.old_sha256:
                    raise FormatError(f"{path} is damaged: it doesn't give the old bytes of {file.name}.")
            for file in rewritten.values():
                file.require_unchanged()
    for kept in present.keys() - rewritten.keys():
        Path(os.path.realpath(present[kept].path)).unlink()
    return Repaired(
        model=source.name,
        files=tuple(file.path for file in present.values()),
        sha256=tuple(kept.old_sha256 for kept in present),
        verified=False,
        replaced=True,
        holders=holders,
        undone=True,
    )


def _write_old(file: LocalFile, kept: _KeptFile, spans: IO[bytes], draft: Path) -> None:
    with draft.open("wb") as copy:
        copy.writelines(View({file.file_name: file}, [kept.n_bytes or 0]).files[0].chunks())
        while head := spans.read(_SPAN.size):
            byte_offset, n_bytes = _SPAN.unpack(head)
            copy.seek(byte_offset)
            copy.write(spans.read(n_bytes))
