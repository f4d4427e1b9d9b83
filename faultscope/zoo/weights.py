"""Which of a checkpoint's files hold its weights, and the tensors in them."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401 (it gives numpy the bfloat16 that safetensors asks for)
import msgspec
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from faultscope.base.errors import FormatError, InputError, SourceError
from faultscope.base.progress import log
from faultscope.zoo.checkpoint import MERGE_ADAPTER, UnsupportedError, read_json

_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_FLOATS = ("F32", "F16", "BF16")
_ADAPTER_TENSOR = re.compile(r"\.(lora_\w+|base_layer|modules_to_save|original_module)\.")


class _ShardIndex(msgspec.Struct):
    weight_map: dict[str, str]


@dataclass(frozen=True)
class StoredTensor:
    name: str
    dtype: str
    shape: tuple[int, ...]
    path: Path

    def load(self) -> NDArray[np.float32]:
        with _opened(self.path) as file:
            return np.asarray(file.get_tensor(self.name), np.float32)

    def equals(self, other: "StoredTensor") -> bool:
        return np.array_equal(self.load(), other.load())

    def require_plain(self) -> None:
        """Refuse what a trainer or a quantizer left in place of a weight."""
        if _ADAPTER_TENSOR.search(self.name):
            raise InputError(f"{self.path} holds {self.name}, so its adapter is not merged. {MERGE_ADAPTER}")
        if self.dtype not in _FLOATS:
            raise UnsupportedError(
                f"{self.path}: {self.name} is {self.dtype}, and the zoo converts F32, F16 and BF16. "
                "If the checkpoint is quantized, build from the one that it was made from."
            )
        if not math.prod(self.shape):
            raise InputError(
                f"{self.path}: {self.name} has no values, as when a run with ZeRO-3 or FSDP is saved without "
                "gathering its weights. Gather them, and save the model again."
            )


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
    with _opened(path) as file:
        slices = {name: file.get_slice(name) for name in sorted(file.keys())}
        return [StoredTensor(name, s.get_dtype(), tuple(s.get_shape()), path) for name, s in slices.items()]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except OSError as error:
        raise SourceError(f"Can't read {path}: {error}. Finish downloading the checkpoint.") from error
    except SafetensorError as error:
        raise FormatError(
            f"{path} is truncated, damaged or no safetensors file ({error}). "
            "Download it again, or in a Git clone run `git lfs pull`."
        ) from error
