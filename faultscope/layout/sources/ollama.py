"""Ollama's store: files named by their SHA-256 in `blobs`, and for each model a manifest that lists some."""

import difflib
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

import msgspec

from faultscope.base.errors import FaultscopeError, FormatError, SourceError
from faultscope.base.files import expanded, shard_name
from faultscope.base.system import system
from faultscope.layout.sources.local import LocalFile

PREFIX = "ollama:"
BLOB_NAME = re.compile(r"sha256[-:](?P<sha256>[0-9a-fA-F]{64})")
SET_ASIDE = "-damaged"
GGUF_ROLES = ("model", "projector", "adapter", "draft")
MAX_MANIFEST_BYTES = 64 << 20

# The newer folder comes last, as its manifests take the place of those of the same name.
_MANIFEST_FOLDERS = ("manifests", "manifests-v2")
SEALS_FOLDER = "seals"
OWN_FOLDERS = (*_MANIFEST_FOLDERS, SEALS_FOLDER)
_PUBLIC_HOSTS = ("registry.ollama.ai", "ollama.com")
_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")
# Of a list's manifests, Ollama takes that of the first of these runners. Its other one, MLX, runs no GGUF.
_RUNNERS = {"llamacpp": 0, "ggml": 1}
_NAMES_SHOWN = 10


class _Layer(msgspec.Struct, rename="camel"):
    media_type: str = ""
    digest: str = ""


class _Document(msgspec.Struct):
    """A manifest; or a list of them, one for each runner; or in such a list, the digest of one."""

    config: _Layer | None = None
    layers: list[_Layer] | None = None
    manifests: list["_Document"] | None = None
    digest: str = ""
    runner: str = ""


@dataclass(frozen=True)
class ManifestPart:
    """One thing that a manifest lists, such as the weights or a template. Only weights have several blobs."""

    store: Path
    model: str
    """As Ollama shows it, such as `llama3:8b`."""
    role: str
    label: str
    """The role, with a number from the second part of that role on."""
    blobs: tuple[Path, ...]

    def name(self, index: int = 0) -> str:
        label = f"{self.label}.{index + 1}" if index else self.label
        return f"{PREFIX}{self.model}" + ("" if label == "model" else f"#{label}")

    def argument(self, index: int = 0) -> str:
        """What to type to reach it. An `ollama:` name leads only into the store in use."""
        in_use = os.path.realpath(self.store) == os.path.realpath(store_in_use())
        return self.name(index) if in_use else str(self.blobs[index])

    def file_name(self, index: int) -> str:
        if len(self.blobs) == 1:
            return self.blobs[0].name
        stem = re.sub("[/:]", "-", self.model)
        return shard_name(f"{stem}-00001-of-{len(self.blobs):05}.gguf", index)

    def refetch_command(self, blobs: tuple[Path, ...]) -> str:
        """A pull passes over any blob that exists. Ollama itself deletes what was moved aside, at a start.

        So a blob goes back if the pull fails, as it does for a model that was made on this machine.
        """
        moves = [(str(blob), f"{blob}{SET_ASIDE}") for blob in blobs if os.path.lexists(blob)]
        pull = system.command_line(["ollama", "pull", self.model])
        return system.after_moving(moves, pull) if moves else pull

    def open(self, index: int = 0, name: str | None = None) -> "Blob":
        if not os.path.lexists(self.blobs[index]):
            raise SourceError(
                f"{self.name(index)} is missing: its manifest names {self.blobs[index]}, which is not there. "
                f"Fetch it with `{self.refetch_command(())}`."
            )
        local = LocalFile.open(self.blobs[index])
        return Blob(name or self.name(index), local.path, local.version, self, index)


@dataclass(frozen=True)
class Blob(LocalFile):
    """A file of a store, whose sibling shards are those that its manifest lists."""

    part: ManifestPart
    index: int

    @property
    def file_name(self) -> str:
        return self.part.file_name(self.index)

    def _index_of(self, file_name: str) -> int:
        return [self.part.file_name(index) for index in range(len(self.part.blobs))].index(file_name)

    def sibling_path(self, file_name: str) -> Path:
        return self.part.blobs[self._index_of(file_name)]

    def sibling(self, file_name: str) -> "Blob | None":
        return self.part.open(self._index_of(file_name)) if self.sibling_path(file_name).is_file() else None


@dataclass(frozen=True)
class Manifest:
    store: Path
    model: str
    path: Path

    def parts(self) -> list[ManifestPart]:
        try:
            listed = list(self._listed(self._document(self.path)))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise self._damaged(f"can't be read ({error})") from None
        seen: Counter[str] = Counter()
        parts = []
        for role, blobs in dict.fromkeys(listed):
            seen[role] += 1
            label = role if seen[role] == 1 else f"{role}{seen[role]}"
            parts.append(ManifestPart(self.store, self.model, role, label, blobs))
        if not parts:
            raise self._damaged("lists nothing that is in the store")
        return parts

    def _document(self, path: Path) -> _Document:
        homes = (os.path.realpath(self.store / folder) for folder in ("blobs", *_MANIFEST_FOLDERS))
        if not any(map(Path(os.path.realpath(path)).is_relative_to, homes)):
            raise self._damaged("is a link that leads outside the store")
        file = LocalFile.open(path)
        if file.n_bytes > MAX_MANIFEST_BYTES:
            raise self._damaged(f"is larger than the limit of {MAX_MANIFEST_BYTES >> 20} MiB")
        return msgspec.json.decode(file.read(0, file.n_bytes), type=_Document)

    def _listed(self, document: _Document) -> Iterator[tuple[str, tuple[Path, ...]]]:
        yield from self._layers(document)
        children = document.manifests or ()
        for child in sorted(children, key=lambda child: _RUNNERS.get(child.runner.lower(), len(_RUNNERS))):
            if child.layers:
                yield from self._layers(child)
            # A pull may fetch only the manifest for this machine's runner.
            elif (blob := self._blob(child.digest)).exists():
                yield from self._layers(self._document(blob))
                yield "manifest", (blob,)

    def _layers(self, document: _Document) -> Iterator[tuple[str, tuple[Path, ...]]]:
        layers = [(_role(layer), self._blob(layer.digest)) for layer in document.layers or ()]
        if weights := tuple(blob for role, blob in layers if role == "model"):
            yield "model", weights
        yield from ((role, (blob,)) for role, blob in layers if role != "model")
        if document.config and document.config.digest:
            yield "config", (self._blob(document.config.digest),)

    def _blob(self, digest: str) -> Path:
        if not BLOB_NAME.fullmatch(digest):
            raise self._damaged(f"names {digest[:100]!r}, which is no SHA-256, as a blob")
        return self.store / "blobs" / digest.replace(":", "-")

    def _damaged(self, finding: str) -> FormatError:
        return FormatError(
            f"The manifest of {PREFIX}{self.model}, {self.path}, {finding}. "
            f"Fetch it anew with `{system.command_line(['ollama', 'pull', self.model])}`."
        )


def _role(layer: _Layer) -> str:
    return re.sub(r"\W", "", layer.media_type.rpartition(".")[2])[:30] or "layer"


def _stores() -> list[Path]:
    """Where `ollama:` names are looked for, in order."""
    # Ollama takes off quotes too, which a service's or a container's settings may leave on.
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [expanded(chosen).absolute()]
    return [expanded("~/.ollama/models"), _SERVICE_STORE]


def store_in_use() -> Path:
    """The first that has a model. Starting a server once by hand leaves an empty store in the user's home."""
    stores = _stores()
    return next((store for store in stores if is_store(store) and manifests(store)), stores[0])


def is_store(folder: Path) -> bool:
    def has(name: str) -> bool:
        return os.path.isdir(folder / name)  # noqa: PTH112 (Path.is_dir raises without permission)

    if not any(map(has, _MANIFEST_FOLDERS)):
        return False
    # Other programs have folders of manifests too, so a store that lost its blobs is known by their hosts.
    return has("blobs") or any(has(f"{name}/{host}") for name in _MANIFEST_FOLDERS for host in _PUBLIC_HOSTS)


def manifests(store: Path) -> list[Manifest]:
    found = {}
    for folder in _MANIFEST_FOLDERS:
        for path in sorted((store / folder).glob("*/*/*/*")):
            host, namespace, name, tag = path.parts[-4:]
            if not tag.startswith(".") and not path.is_dir():
                model = _shortest(f"{unquote(host)}/{namespace}/{name}:{tag}")
                found[model.lower()] = Manifest(store, model, path)
    return list(found.values())


def _shortest(model: str) -> str:
    """A model's name without the host and the namespace that go without saying, and with its tag."""
    parts = model.split("/")
    if len(parts) == 3 and parts[0].lower() in _PUBLIC_HOSTS:
        del parts[0]
    if len(parts) == 2 and parts[0].lower() == "library":
        del parts[0]
    return "/".join(parts) + ("" if ":" in parts[-1] else ":latest")


def find_manifest(name: str) -> Manifest:
    """Look a name up among the manifests that the store lists, so that none can lead elsewhere."""
    model = _shortest(name.removeprefix(PREFIX).partition("#")[0])
    stores = list(filter(is_store, _stores()))
    if not stores:
        raise SourceError(
            f"Can't open {name}: there is no Ollama store that you may read at "
            f"{' or '.join(map(str, _stores()))}. Set OLLAMA_MODELS to its folder."
        )
    known = {manifest.model.lower(): manifest for store in reversed(stores) for manifest in manifests(store)}
    if model.lower() not in known:
        nearest = difflib.get_close_matches(model.lower(), known, _NAMES_SHOWN, cutoff=0)
        shown = ", ".join(known[other].model for other in nearest) or "none"
        more = ", ..." if len(known) > _NAMES_SHOWN else "."
        places = " and ".join(map(str, stores))
        raise SourceError(f"Ollama's store, in {places}, has no model {model}. It has {shown}{more}")
    return known[model.lower()]


def find_part(name: str) -> tuple[ManifestPart, int]:
    """The part that an `ollama:` name stands for, and which of its blobs."""
    manifest = find_manifest(name)
    wanted = f"{PREFIX}{manifest.model}{''.join(name.partition('#')[1:])}"
    for part in manifest.parts():
        for index in range(len(part.blobs)):
            if part.name(index) == wanted:
                return part, index
    if "#" in name:
        raise SourceError(f"The manifest of {PREFIX}{manifest.model} has no part {name.partition('#')[2]!r}.")
    raise SourceError(f"{name} has no GGUF weights in the store: it is a cloud or a safetensors model.")


def is_blob(path: Path) -> bool:
    return path.parent.name == "blobs" and bool(BLOB_NAME.fullmatch(path.name))


def part_at(path: Path) -> tuple[ManifestPart, int] | None:
    """The first part to list the blob at a path, and which of its blobs that is."""
    if not is_blob(path):
        return None
    for manifest in manifests(path.parent.parent):
        try:
            parts = manifest.parts()
        except FaultscopeError:
            continue
        for part in parts:
            if path in part.blobs:
                return part, part.blobs.index(path)
    return None
