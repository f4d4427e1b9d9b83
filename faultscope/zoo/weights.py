"""Which of a checkpoint's files hold its weights, and the tensors in them."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from gguf.utility import LocalTensor, SafetensorsLocal
from numpy.typing import NDArray

from faultscope.base.arguments import NonNegative
from faultscope.base.errors import FormatError, InputError, SourceError
from faultscope.base.progress import log
from faultscope.zoo.checkpoint import MERGE_ADAPTER, UnsupportedError, read_json

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
STORED_AS = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_ADAPTER_TENSOR = re.compile(r"\.(lora_\w+|base_layer|modules_to_save|original_module)\.")


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class StoredTensor:
    """A tensor of a checkpoint, read when it is needed and never kept. Its shape has the row length last."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path
    byte_offset: int
    n_bytes: int

    @property
    def layer(self) -> int | None:
        match = _LAYER_NUMBER.search(self.name)
        return int(match[0]) if match else None

    def name_in(self, layer: int | None) -> str:
        """What the same tensor of another layer is called."""
        return _LAYER_NUMBER.sub(str(layer), self.name, count=1)

    def mapped(self) -> NDArray[Any]:
        """Its floats as they are stored, for `widened`. The memory goes back with the array."""
        return np.asarray(np.memmap(self.path, STORED_AS[self.dtype], "c", self.byte_offset, self.shape))

    def load(self) -> NDArray[np.float32]:
        return widened(self._read().view(STORED_AS[self.dtype]).reshape(self.shape))

    def _read(self) -> NDArray[np.uint8]:
        return np.fromfile(self.path, np.uint8, self.n_bytes, offset=self.byte_offset)

    def equals(self, other: "StoredTensor") -> bool:
        if self.dtype in STORED_AS and other.dtype in STORED_AS:
            return np.array_equal(self.load(), other.load())
        return (self.dtype, self.shape) == (other.dtype, other.shape) and np.array_equal(
            self._read(), other._read()
        )

    def require_plain(self) -> None:
        """Refuse what a trainer or a quantizer left in place of a weight."""
        if _ADAPTER_TENSOR.search(self.name):
            raise InputError(f"{self.path} holds {self.name}, so its adapter is not merged. {MERGE_ADAPTER}")
        if self.dtype not in STORED_AS:
            raise UnsupportedError(
                f"{self.path}: {self.name} is {self.dtype}, and the zoo converts F32, F16 and BF16. "
                "If the checkpoint is quantized, build from the one that it was made from."
            )
        if not math.prod(self.shape):
            raise InputError(
                f"{self.path}: {self.name} has no values, as when a run with ZeRO-3 or FSDP is saved without "
                "gathering its weights. Gather them, and save the model again."
            )


def widened(stored: NDArray[Any]) -> NDArray[np.float32]:
    """Stored values as contiguous float32. A BF16 is the upper half of one."""
    if stored.dtype == np.uint16:
        stored = np.left_shift(stored, 16, dtype=np.uint32, order="C").view(np.float32)
    return np.asarray(stored, np.float32, order="C")


def stored_tensors(folder: Path) -> list[StoredTensor]:
    """Every tensor of a checkpoint in one file or in shards, in order of name."""
    single, index = folder / _SINGLE, folder / _INDEX
    homes = {}
    if index.is_file():
        homes = {
            name: folder / Path(file).name for name, file in read_json(index, _ShardIndex).weight_map.items()
        }
    elif not single.is_file():
        raise UnsupportedError(
            f"{folder} has neither {_SINGLE} nor {_INDEX}. "
            "Either it is incomplete, or its weights have another form."
        )
    # Saving as one file removes the shards of an earlier save, but not their index.
    if single.is_file() and not any(shard.exists() for shard in set(homes.values()) - {single}):
        tensors = _tensors_in(single)
    else:
        tensors = _indexed(index, homes)
        if single.is_file() and single not in homes.values() and not _alike(tensors, _tensors_in(single)):
            raise InputError(
                f"{folder} holds two different models: {_SINGLE}, and the shards of {_INDEX}. "
                "One is left from an earlier save. Move it out of the folder."
            )
    used = {tensor.path for tensor in tensors}
    others = {*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")} - used
    if others:
        taken = _SINGLE if used == {single} else f"the shards of {_INDEX}"
        log.warning("The weights come from %s, not from %s", taken, ", ".join(sorted(p.name for p in others)))
    return tensors


def _indexed(index: Path, homes: dict[str, Path]) -> list[StoredTensor]:
    """Where two shards hold a tensor, the index says which is meant."""
    found = {
        tensor.name: tensor
        for shard in sorted(set(homes.values()))
        for tensor in _tensors_in(shard)
        if homes.get(tensor.name, shard) == shard
    }
    if missing := homes.keys() - found.keys():
        raise InputError(
            f"{index} puts {min(missing)} in {homes[min(missing)].name}, which lacks it, so they are of "
            "different saves. Save or download the checkpoint again."
        )
    return [found[name] for name in sorted(found)]


def _alike(some: list[StoredTensor], others: list[StoredTensor]) -> bool:
    same_names = [tensor.name for tensor in some] == [tensor.name for tensor in others]
    return same_names and all(map(StoredTensor.equals, some, others))


def _tensors_in(path: Path) -> list[StoredTensor]:
    try:
        tensors = [_stored(name, listed) for name, listed in SafetensorsLocal(path).tensors.items()]
        _require_tiling(tensors, path)
    except OSError as error:
        raise SourceError(
            f"Can't read {path}: {error.strerror}. Finish downloading the checkpoint."
        ) from error
    # The library takes the header's form on trust.
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise FormatError(
            f"{path} is truncated, damaged or no safetensors file ({error}). "
            "Download it again, or in a Git clone run `git lfs pull`."
        ) from error
    return tensors


def _stored(name: str, listed: LocalTensor) -> StoredTensor:
    span, shape = listed.data_range, msgspec.convert(listed.shape, tuple[NonNegative, ...])
    byte_offset, n_bytes = msgspec.convert((span.offset, span.size), tuple[NonNegative, NonNegative])
    stored_as = STORED_AS.get(listed.dtype)
    if stored_as and n_bytes != math.prod(shape) * np.dtype(stored_as).itemsize:
        raise ValueError(f"the shape of {name} doesn't fit its bytes")
    return StoredTensor(name, listed.dtype, shape, span.filename, byte_offset, n_bytes)


def _require_tiling(tensors: list[StoredTensor], path: Path) -> None:
    """The format leaves no byte between the header, the tensors and the end of the file."""
    header_end = 8 + int(np.fromfile(path, "<u8", 1)[0])
    spans = sorted((tensor.byte_offset, tensor.byte_offset + tensor.n_bytes) for tensor in tensors)
    starts, ends = [start for start, _ in spans], [end for _, end in spans]
    if [*starts, path.stat().st_size] != [header_end, *ends]:
        raise ValueError("its tensors don't fill it")
