"""A Hugging Face checkpoint folder: which files it has, and how they are fetched."""

import contextlib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from faultscope.base.errors import FormatError, InputError, SourceError
from faultscope.base.files import read_text, shard_names
from faultscope.base.system import system
from faultscope.layout.sources.base import NotFoundError
from faultscope.layout.sources.hub import HubName, download_file, download_snapshot
from faultscope.zoo.manifest import ManifestEntry

T = TypeVar("T")
ConfigCount = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]

MERGE_ADAPTER = "Merge it into its base model with PEFT's merge_and_unload(), and save that in a new folder."

_MAIN_FILES = ("config.json", "tokenizer*.json", "chat_template.*", "model*.safetensors*")
_ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors")
_FILES = (
    *_MAIN_FILES,
    *_ADAPTER_FILES,
    "README.md",
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "generation_config.json",
)


class UnsupportedError(InputError):
    """The zoo can't convert a checkpoint, but llama.cpp's own converter may."""


def fetch_file(entry: ManifestEntry, file_name: str) -> Path:
    """One file that every checkpoint which the zoo converts has, without the rest."""
    if entry.repo:
        with contextlib.suppress(NotFoundError):
            return download_file(HubName(entry.repo, entry.revision, file_name)).path
    elif (path := fetch(entry) / file_name).exists():
        return path
    else:
        require_no_adapter(entry, path.parent)
    if file_name == "config.json":
        raise SourceError(f"{entry.source} has no config.json. Check its name, or finish downloading it.")
    raise UnsupportedError(
        f"{entry.source} has no {file_name}. Either it is incomplete, or it has another form."
    )


def fetch(entry: ManifestEntry) -> Path:
    """The checkpoint's folder, downloaded if need be."""
    if entry.repo and entry.revision:
        return download_snapshot(entry.repo, entry.revision, _FILES, "tokenizer_config.json")
    folder = Path(entry.path or "")
    if not folder.is_dir():
        raise SourceError(f"{folder} is neither a folder nor a file. Correct `path` in the manifest.")
    return folder


def require_no_adapter(entry: ManifestEntry, folder: Path) -> None:
    """Refuse a folder with an adapter, since nothing tells whether the weights beside it include it."""
    adapter = next((name for name in _ADAPTER_FILES if (folder / name).exists()), None)
    if not adapter:
        return
    message = f"{entry.source} holds a LoRA adapter, {adapter}, which a build would lose. {MERGE_ADAPTER}"
    if any(folder.glob("model*.safetensors")):
        message += " If the weights beside it are the ones that you want, build from a folder without it."
    refusal = InputError(message)
    if entry.repo and entry.revision:
        download = ["hf", "download", entry.repo, "--revision", entry.revision, "--exclude", adapter]
        refusal.add_note(f"  {system.command_line([*download, '--local-dir', 'checkpoint'])}")
    raise refusal


def identity(entry: ManifestEntry) -> object:
    """What names a source's folder in the cache, found without the network and without reading weights."""
    if entry.repo:
        return entry.source if entry.file else (entry.repo, entry.revision)
    files = local_files(entry, _MAIN_FILES)
    return [(ascii(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]


def local_files(entry: ManifestEntry, patterns: Sequence[str] = _FILES) -> list[Path]:
    if not entry.path:
        return []
    if entry.is_gguf:
        shards = map(Path(entry.path).with_name, shard_names(Path(entry.path).name))
        return [path for path in shards if path.exists()]
    folder = fetch(entry)
    return sorted(
        path for glob in (*patterns, "*.safetensors") for path in folder.glob(glob) if path.is_file()
    )


def read_json(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(read_text(path), type=kind)
    except msgspec.ValidationError as error:
        raise UnsupportedError(f"{path} has a setting that the zoo does not support: {error}.") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON: {error}. Download it again.") from error
