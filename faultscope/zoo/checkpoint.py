"""A Hugging Face checkpoint folder: its JSON files and its safetensors."""

import contextlib
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from faultscope.errors import FormatError, InputError, SourceError
from faultscope.files import read_text, shard_names
from faultscope.sources.base import NotFoundError
from faultscope.sources.hub import HubName, download_file, download_snapshot
from faultscope.zoo.manifest import Entry

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(ge=1, le=1 << 24)]

_FILES = ("config.json", "tokenizer*.json", "chat_template.*", "model*.safetensors*")
_STORAGE = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
# The limit that the safetensors format sets for its header.
_MAX_HEADER_BYTES = 100_000_000


class UnsupportedError(InputError):
    """The zoo can't convert a checkpoint, but llama.cpp's own converter may."""


class _Index(msgspec.Struct):
    weight_map: dict[str, str]


class _Slot(msgspec.Struct):
    dtype: str
    shape: tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
    data_offsets: tuple[Annotated[int, msgspec.Meta(ge=0)], int]


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    byte_offset: int
    n_bytes: int

    def load(self) -> NDArray[np.float32]:
        if self.dtype not in _STORAGE:
            raise UnsupportedError(
                f"{self.path}: {self.name} is {self.dtype}. The zoo converts F32, F16 and BF16."
            )
        storage = np.dtype(_STORAGE[self.dtype])
        if math.prod(self.shape) * storage.itemsize != self.n_bytes:
            raise FormatError(
                f"{self.path}: the shape of {self.name} doesn't fit its bytes. Download it again."
            )
        values = np.fromfile(self.path, storage, math.prod(self.shape), offset=self.byte_offset)
        if self.dtype == "BF16":
            values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
        return values.astype(np.float32, copy=False).reshape(self.shape)


def fetch_file(entry: Entry, file_name: str) -> Path:
    """One file that every checkpoint which the zoo converts has, without the rest."""
    if entry.repo:
        with contextlib.suppress(NotFoundError):
            return download_file(HubName(entry.repo, entry.revision, file_name)).path
    elif (path := fetch(entry) / file_name).exists():
        return path
    if file_name == "config.json":
        raise SourceError(f"{entry.source} has no config.json. Check its name, or finish downloading it.")
    raise UnsupportedError(
        f"{entry.source} has no {file_name}. Either it is incomplete, or it has another form."
    )


def fetch(entry: Entry) -> Path:
    """The checkpoint's folder, downloaded if need be."""
    if entry.repo and entry.revision:
        return download_snapshot(entry.repo, entry.revision, _FILES, "tokenizer_config.json")
    folder = Path(entry.path or "")
    if not folder.is_dir():
        raise SourceError(f"{folder} is neither a folder nor a file. Correct `path` in the manifest.")
    return folder


def identity(entry: Entry) -> object:
    """What changes whenever the checkpoint or GGUF does, found without the network."""
    if entry.repo:
        return entry.source if entry.file else (entry.repo, entry.revision)
    return [(ascii(path), path.stat().st_size, path.stat().st_mtime_ns) for path in local_files(entry)]


def local_files(entry: Entry) -> list[Path]:
    if not entry.path:
        return []
    if entry.is_gguf:
        shards = map(Path(entry.path).with_name, shard_names(Path(entry.path).name))
        return [path for path in shards if path.exists()]
    return sorted(
        path for pattern in (*_FILES, "*.safetensors") for path in fetch(entry).glob(pattern) if path.exists()
    )


def read_json(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(read_text(path), type=kind)
    except msgspec.ValidationError as error:
        raise UnsupportedError(f"{path} has a setting that the zoo does not support: {error}.") from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise FormatError(f"{path} is not JSON: {error}. Download it again.") from error


def stored_tensors(folder: Path) -> list[StoredTensor]:
    """Every tensor of a checkpoint in one file or in shards, in order of name."""
    index = folder / "model.safetensors.index.json"
    if (folder / "model.safetensors").is_file():
        names = {"model.safetensors"}
    elif index.is_file():
        names = {Path(name).name for name in read_json(index, _Index).weight_map.values()}
    else:
        raise UnsupportedError(
            f"{folder} has neither model.safetensors nor {index.name}. "
            "Either it is incomplete, or its weights have another form."
        )
    return sorted((t for name in names for t in _read_table(folder / name)), key=lambda tensor: tensor.name)


def _read_table(path: Path) -> list[StoredTensor]:
    try:
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            header = file.read(header_bytes if header_bytes <= _MAX_HEADER_BYTES else 0)
        table = msgspec.json.decode(header, type=dict[str, msgspec.Raw])
        slots = {k: msgspec.json.decode(v, type=_Slot) for k, v in table.items() if k != "__metadata__"}
    except OSError as error:
        raise SourceError(
            f"Can't read {path}: {error.strerror}. Finish downloading the checkpoint."
        ) from error
    except (msgspec.DecodeError, RecursionError) as error:
        raise FormatError(f"{path} is no safetensors file, or is damaged. Download it again.") from error
    tensors = []
    for name, slot in slots.items():
        start, end = (8 + header_bytes + offset for offset in slot.data_offsets)
        if end > path.stat().st_size:
            raise FormatError(f"{path} is truncated: {name} ends at byte {end:,}. Download it again.")
        tensors.append(StoredTensor(name, slot.dtype, slot.shape, path, start, end - start))
    return tensors
