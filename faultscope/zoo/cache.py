"""Built files, each beside a record of how it was made. Any number of processes may share the cache."""

import contextlib
import hashlib
import time
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from faultscope.base.drafts import drafts_in
from faultscope.base.errors import OutputError, SourceError
from faultscope.base.files import atomic_output, cache_dir
from faultscope.base.progress import log
from faultscope.base.system import system
from faultscope.layout.container.model import sha256_of
from faultscope.layout.sources import LocalFile
from faultscope.llamacpp.builds import proved
from faultscope.zoo.checkpoint import identity, local_files
from faultscope.zoo.manifest import ManifestEntry
from faultscope.zoo.recipe import Recipe

_LAYOUT = "v1"
_TOOLS = ("faultscope-gguf", "gguf")


class BuildRecord(msgspec.Struct, frozen=True, kw_only=True):
    """How a file was made."""

    version: Literal[1] = 1
    model: str
    checkpoint: ManifestEntry
    recipe: Recipe
    made_from: dict[str, str]
    """The files that it was made from, and their SHA-256. Empty if it came from the checkpoint."""
    n_bytes: int
    sha256: str
    tools: dict[str, str]
    built_at: str


class _Origin(msgspec.Struct, frozen=True):
    """What all of a folder's files were made from. A folder of version 1 has no such note."""

    version: int
    """A change that makes earlier files wrong needs a new number."""
    files: dict[str, str]
    """A local source's files, and their SHA-256. Sizes and times can stay while the weights change."""


class Input(NamedTuple):
    """A file that another is made from."""

    path: Path
    sha256: str
    users_files: tuple[LocalFile, ...] = ()
    """As they were when the digest was taken, if they lie outside the cache."""


class Built(msgspec.Struct, frozen=True):
    path: Path
    record: BuildRecord

    def as_input(self) -> Input:
        return Input(self.path, self.record.sha256)


class ZooShelf:
    """The cache's folder for one checkpoint or GGUF."""

    def __init__(self, name: str, entry: ManifestEntry) -> None:
        self.name, self.entry = name, entry
        self._identity = identity(entry)
        key = fingerprint((self._identity, *proved().as_versions().values()))
        self.folder = cache_dir() / "zoo" / _LAYOUT / f"{name}-{key}"
        self._sources: list[LocalFile] = []

    def clear_if_stale(self, is_current: Callable[[list[BuildRecord]], bool]) -> None:
        """Move the folder aside unless its files come from the source as it is now.

        `is_current` judges the records in a folder of version 1.
        """
        self._sources = [LocalFile.open(path) for path in local_files(self.entry)]
        origin = _Origin(2, {ascii(file.path.name): sha256_of(file) for file in self._sources})
        note, text = self.folder / "origin.json", msgspec.json.format(msgspec.json.encode(origin))
        with contextlib.suppress(OSError):
            if note.read_bytes() == text:
                return
        with _locked(self.folder.with_name(f"{self.folder.name}.origin")):
            records = list(filter(None, map(_record_of, sorted(self.folder.glob("*.gguf")))))
            if records and not (note.read_bytes() == text if note.exists() else is_current(records)):
                aside = self.folder.with_name(f"{self.folder.name}-stale-{fingerprint(time.time_ns())}")
                log.warning("The cached files of %s are out of date, and move to %s", self.name, aside)
                self.folder.rename(aside)
            with atomic_output(note, force=True) as draft:
                draft.write_bytes(text)

    def get(self, file_name: str, recipe: Recipe, make: Callable[[Path], list[Input]]) -> Built:
        """The file, made again unless it still has its recorded digest.

        `make` writes a draft, and returns the files that it used.
        """
        path = self.folder / file_name
        if built := _intact(path):
            return built
        with _locked(path):
            if built := _intact(path):
                return built
            log.info("Building %s", file_name)
            # Under the lock one name will do, and a draft left by a killed build is written over.
            draft = path.with_suffix(".part")
            try:
                inputs = make(draft)
                if identity(self.entry) != self._identity:
                    raise SourceError(f"{self.entry.source} changed during the build. Build it again.")
                for file in (*self._sources, *(file for given in inputs for file in given.users_files)):
                    file.require_unchanged()
                record = self._record(draft, recipe, inputs)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)
            with atomic_output(path.with_suffix(".json"), force=True) as note:
                note.write_bytes(msgspec.json.format(msgspec.json.encode(record)))
        return Built(path, record)

    def _record(self, draft: Path, recipe: Recipe, inputs: list[Input]) -> BuildRecord:
        return BuildRecord(
            model=self.name,
            checkpoint=self.entry,
            recipe=recipe,
            made_from={file.path.name: file.sha256 for file in inputs},
            n_bytes=draft.stat().st_size,
            sha256=sha256_of(LocalFile.open(draft)),
            tools={tool: metadata.version(tool) for tool in _TOOLS} | proved().as_versions(),
            built_at=datetime.now(UTC).isoformat(timespec="seconds"),
        )


def stored_records() -> Iterator[BuildRecord]:
    """Those of every file in the cache."""
    return filter(None, map(_record_of, sorted((cache_dir() / "zoo" / _LAYOUT).glob("*/*.gguf"))))


def _record_of(path: Path) -> BuildRecord | None:
    with contextlib.suppress(OSError, msgspec.DecodeError, UnicodeDecodeError):
        return msgspec.json.decode(path.with_suffix(".json").read_bytes(), type=BuildRecord)
    return None


def _intact(path: Path) -> Built | None:
    record = _record_of(path)
    with contextlib.suppress(SourceError):
        if record and sha256_of(LocalFile.open(path)) == record.sha256:
            return Built(path, record)
    return None


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    from filelock import FileLock, SoftFileLock, Timeout

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with drafts_in([path.parent]) as (draft,):
            lock = (FileLock if system.has_locks(draft) else SoftFileLock)(path.with_suffix(".lock"))
        try:
            held = lock.acquire(timeout=1)
        except Timeout:
            log.info("Waiting for another process to build %s", path.name)
            held = lock.acquire()
        with held:
            yield
    except OSError as error:
        raise OutputError(
            f"Can't build {path}: {error.strerror or error}. "
            "If the disk is full, free some of it. FAULTSCOPE_CACHE chooses another folder."
        ) from error


def fingerprint(value: object) -> str:
    """A short digest, by which the cache names a file or a folder."""
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:12]
