"""The models that some names stand for, in folders, Ollama stores and Hugging Face's cache, each once."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from faultscope.base.errors import FaultscopeError, SourceError
from faultscope.base.files import StrPath, expanded, shard_name, shard_names
from faultscope.layout.container.identify import piece_number
from faultscope.layout.sources import LocalFile, Source, is_path, ollama, open_source
from faultscope.layout.sources.base import public_name
from faultscope.layout.sources.hub_cache import SnapshotFile
from faultscope.layout.sources.origin import best_name, names_of, refetch_command_at

_PARTIAL = re.compile(
    r"(-partial(-\d+)?|\.(part|partial|incomplete|crdownload|download|downloadInProgress))$"
)
_RECOVERED, _RECOVERED_REASON = "lost+found", "the file system's own folder"


@dataclass(frozen=True)
class Found:
    """A model, or another file that a manifest lists."""

    name: str
    """What results call it."""
    argument: str
    """What `open_model` takes to reach it. A URL keeps its secrets here."""
    open: Callable[[], Source]
    path: Path | None = None
    role: str = "model"
    """As a manifest has it, such as `projector` or `template`."""
    group: str | None = None
    """The Ollama model whose manifest lists it."""
    missing: bool = False
    """A manifest or a snapshot of Hugging Face's cache names it, but it is not there."""
    in_collection: bool = False
    """It was found in a folder or a store, rather than named."""

    @property
    def is_model(self) -> bool:
        """Whether it should be a GGUF."""
        return self.role in ollama.GGUF_ROLES

    @property
    def refetch(self) -> str | None:
        """The command that downloads it anew, if it lies in a cache."""
        return refetch_command_at(self.path) if self.path else None


class Skipped(msgspec.Struct, frozen=True):
    """A file or folder that a search passed over."""

    name: str
    reason: str


@dataclass(frozen=True)
class Search:
    models: tuple[Found, ...]
    skipped: tuple[Skipped, ...]
    seals: tuple[Path, ...] = ()
    """Those that lie in the folders."""


def find_models(names: Iterable[StrPath]) -> Search:
    """Folders are searched at every depth, and `ollama:` alone is the whole store. No model is read.

    A folder that is empty or can't be listed counts as a model that fails when it is opened, so that it
    doesn't stop the others. If there are no others, nor seals, its error is raised at once.
    """
    finder = _Finder()
    for name in names:
        finder.add(os.fspath(name))
    if finder.barren and len(finder.barren) == len(finder.models) and not finder.seals:
        raise finder.barren[0]
    return Search(tuple(finder.models.values()), tuple(dict.fromkeys(finder.skipped)), tuple(finder.seals))


def is_collection(name: StrPath) -> bool:
    """Whether a name stands for a folder or a whole store."""
    text = os.fspath(name)
    return text == ollama.PREFIX or (bool(text) and is_path(text) and expanded(text).is_dir())


def is_gguf(path: Path) -> bool:
    """Whether a file is a GGUF by its content, or is meant to be one by its name or its seal."""
    if path.suffix.lower() == ".gguf" or os.path.lexists(f"{path}.seal"):
        return True
    if not path.is_file() or (piece_number(path.name) or 0) > 1 or _PARTIAL.search(path.name):
        return False
    if path.name.endswith(ollama.SET_ASIDE) and ollama.BLOB_NAME.match(path.name):
        return False
    try:
        return LocalFile.open(path).read(0, 4) == b"GGUF"
    except SourceError:
        return True


class _Finder:
    def __init__(self) -> None:
        self.models: dict[object, Found] = {}
        self.skipped: list[Skipped] = []
        self.seals: list[Path] = []
        self.barren: list[SourceError] = []
        """Why folders gave no model."""
        self._seen: set[str] = set()
        """The real paths of the files and folders that were dealt with, under whatever name."""

    def add(self, name: str) -> None:
        if is_collection(name):
            self._add_collection(name)
        elif name.startswith(ollama.PREFIX):
            with self._failing_later(name):
                parts = [ollama.find_part(name)[0]] if "#" in name else ollama.find_manifest(name).parts()
                self._add_parts(parts)
        else:
            path = expanded(name) if name and is_path(name) else None
            found = Found(public_name(name), name, partial(open_source, name), path)
            self.models.setdefault(_set_place(path) if path else name, found)

    def _add_collection(self, name: str) -> None:
        folder = ollama.store_in_use() if name == ollama.PREFIX else expanded(name)
        if name == ollama.PREFIX and not ollama.is_store(folder):
            self._note_barren(name, f"{folder} is no Ollama store. Set OLLAMA_MODELS to its folder.")
            return
        inside = _Finder()
        inside._search(folder)
        if folder.name == _RECOVERED and len(inside.models) == len(inside.barren):
            self.skipped.append(Skipped(name, _RECOVERED_REASON))
            return
        if not inside.models:
            passed = ", ".join(f"{each.name} ({each.reason})" for each in inside.skipped[:3])
            told = f" It has {len(inside.skipped):,} other entries, such as {passed}." if passed else ""
            self._note_barren(name, f"The folder {folder} holds no GGUF file.{told}")
        for key, found in inside.models.items():
            self.models.setdefault(key, dataclasses.replace(found, in_collection=True))
        self.skipped += inside.skipped
        self.seals += inside.seals
        self.barren += inside.barren

    def _note_barren(self, name: str, message: str) -> None:
        self.barren.append(error := SourceError(message))
        self.models[message] = Found(name, name, partial(_fail, error))

    def _search(self, folder: Path) -> None:
        real = Path(os.path.realpath(folder))
        if real.name == "blobs" and ollama.is_store(real.parent):
            self._add_store(real.parent)
        linked: list[Path] = [folder]
        paths = []
        # Links come last, so that a folder goes by its own name if it has one here.
        while linked:
            paths += self._walk(linked.pop(0), linked)
        self.seals += [path for path in paths if path.suffix == ".seal"]
        for path in sorted(paths, key=_obscurity):
            if os.path.realpath(path) not in self._seen or path.suffix.lower() == ".gguf":
                self._add_file(path)
        self.models = dict(sorted(self.models.items(), key=lambda item: item[1].name))
        self.skipped.sort(key=lambda skipped: skipped.name)

    def _walk(self, folder: Path, linked: list[Path]) -> list[Path]:
        """The files in a folder. Stores on the way are added by their manifests, and links go to `linked`."""
        if os.path.realpath(folder) in self._seen:
            self.skipped.append(Skipped(str(folder), "a link to a folder that was searched"))
            return []
        self._seen.add(os.path.realpath(folder))
        try:
            entries = sorted(folder.iterdir())
            folders = {entry for entry in entries if entry.is_dir()}
        except OSError as error:
            if folder.name == _RECOVERED:
                self.skipped.append(Skipped(str(folder), _RECOVERED_REASON))
            else:
                self._note_barren(str(folder), f"Can't list {folder}: {error.strerror}.")
            return []
        if ollama.is_store(folder):
            self._add_store(folder.absolute())
            self.seals += sorted((folder / ollama.SEALS_FOLDER).glob("*.seal"))
            entries = [entry for entry in entries if entry.name not in ollama.OWN_FOLDERS]
        paths = []
        for entry in entries:
            # Hidden entries are version control's and downloaders' own, and often unfinished.
            if entry.name.startswith("."):
                self.skipped.append(Skipped(str(entry), "hidden"))
            elif entry not in folders:
                paths.append(entry)
            elif entry.is_symlink():
                linked.append(entry)
            else:
                paths += self._walk(entry, linked)
        return paths

    def _add_file(self, path: Path) -> None:
        if _set_place(path) in self.models:
            return
        if path.suffix.lower() != ".gguf" and path.is_file():
            path = next((name for name in names_of(path) if SnapshotFile.at(name)), path)
        if not is_gguf(path):
            self._seen.add(os.path.realpath(path))
            reason = "a partial download" if _PARTIAL.search(path.name) else "not a GGUF"
            self.skipped.append(Skipped(str(path), reason))
            return
        best = best_name(path)
        members = {os.path.realpath(best.with_name(name)) for name in shard_names(best.name)}
        if not members <= self._seen:
            self._seen |= members
            missing = not path.exists() and SnapshotFile.at(path.absolute()) is not None
            found = Found(str(path), str(path), partial(open_source, path), path, missing=missing)
            self.models[_set_place(path)] = found

    def _add_store(self, store: Path) -> None:
        for manifest in ollama.manifests(store):
            self._seen.add(os.path.realpath(manifest.path))
            with self._failing_later(ollama.PREFIX + manifest.model):
                self._add_parts(manifest.parts())

    def _add_parts(self, parts: list[ollama.ManifestPart]) -> None:
        for part in parts:
            blob = part.blobs[0]
            self._seen.update(map(os.path.realpath, part.blobs))
            missing = not os.path.lexists(blob)
            found = Found(part.name(), part.argument(), part.open, blob, part.role, part.model, missing)
            first = self.models.setdefault(_set_place(blob), found)
            if first.name != found.name and found.is_model:
                self.skipped.append(Skipped(found.name, f"the same file as {first.name}"))

    @contextlib.contextmanager
    def _failing_later(self, name: str) -> Iterator[None]:
        """Put an error off until its model is opened.

        One bad name or manifest doesn't end the search. Its error comes when it is opened.
        """
        try:
            yield
        except FaultscopeError as error:
            self.models[str(error)] = Found(name, name, partial(_fail, error))


def _obscurity(path: Path) -> tuple[bool, ...]:
    """A file with several names goes by the one that sorts first by this."""
    return path.suffix.lower() != ".gguf", "blobs" in path.parts, path.is_symlink()


def _set_place(path: Path) -> tuple[str, str]:
    """What the shards of one set have in common."""
    return os.path.realpath(path.parent), shard_name(path.name)


def _fail(error: FaultscopeError) -> Source:
    raise error
