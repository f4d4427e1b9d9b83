"""The source's tensors in other types. Quantizing is the slowest step of a search, so each is made only once.

They lie in the cache until the search ends, where its trials, its sizes and a resumed search all find them.
"""

import contextlib
import shutil
import time
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from faultscope.attribution.kept import digest, kept_path, versions
from faultscope.attribution.recipe import TensorTypes
from faultscope.attribution.rounding import Importance, is_remade, requantized
from faultscope.base.errors import OutputError
from faultscope.layout.container import Model, Tensor
from faultscope.layout.container.write import write_model
from faultscope.layout.quants import GgmlType
from faultscope.llamacpp.builds import proved
from faultscope.llamacpp.machine import usable_cores
from faultscope.llamacpp.settings import Settings

_CRC_BYTES = 4
# What a stopped search has left is removed by the first other search after this long.
_ABANDONED_S = 24 * 3600


@dataclass(frozen=True, kw_only=True)
class Shelf:
    """ggml can abort, so use `blocks` and `build` in a worker."""

    source: Model
    model: Model
    importance: Importance
    folder: Path
    threads: int

    @staticmethod
    def of(source: Model, model: Model, importance: Importance, settings: Settings) -> "Shelf":
        matrix = {name: digest(values.tobytes().hex()) for name, values in importance.items()}
        folder = kept_path((versions(source), matrix, proved(settings.llama_cpp).sha256), ".tensors")
        for other in folder.parent.glob("*.tensors"):
            with contextlib.suppress(OSError):
                if other != folder and time.time() - other.stat().st_mtime > _ABANDONED_S:
                    shutil.rmtree(other)
        threads = settings.threads or usable_cores()
        return Shelf(source=source, model=model, importance=importance, folder=folder, threads=threads)

    def clear(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def blocks(self, name: str, ggml_type: GgmlType) -> NDArray[np.uint8]:
        """A tensor's bytes as llama-quantize writes them. The model may have them already."""
        tensor, own = self.source.by_name[name], self.model.by_name.get(name)
        if ggml_type == tensor.type:
            return self.source.read_blocks(tensor).ravel()
        if own and own.type == ggml_type and is_remade(self.source, self.model, name, self.importance):
            return self.model.read_blocks(own).ravel()
        path = self.folder / digest((name, ggml_type.name))
        with contextlib.suppress(OSError):
            kept = np.fromfile(path, np.uint8)
            if len(kept) > _CRC_BYTES and kept[:_CRC_BYTES].tobytes() == _crc(kept[_CRC_BYTES:]):
                return kept[_CRC_BYTES:]
        blocks = requantized(self.source, tensor, ggml_type, self.importance, self.threads)
        self._keep(path, blocks)
        return blocks

    def _keep(self, path: Path, blocks: NDArray[np.uint8]) -> None:
        """A cache that is full or can't be written only costs time. Room is left for a file to be built."""
        with contextlib.suppress(OSError):
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            if shutil.disk_usage(self.folder).free > 2 * self.source.n_bytes:
                with path.open("wb") as file:
                    file.writelines([_crc(blocks), blocks.data])

    def build(self, path: Path, recipe: TensorTypes, keys: dict[str, str | int]) -> None:
        """Write the file that llama-quantize makes of a recipe. `keys` are those that it sets."""

        def data(tensor: Tensor) -> list[bytes]:
            return [self.blocks(tensor.name, tensor.type).tobytes()]

        tensors = {
            name: _retyped(each, recipe.get(name, each.type)) for name, each in self.source.by_name.items()
        }
        try:
            write_model(path, self.source, tensors, data, keys)
        except OSError as error:
            raise OutputError(f"Can't write {path}: {error.strerror}.") from error


def _retyped(tensor: Tensor, ggml_type: GgmlType) -> Tensor:
    n_bytes = tensor.n_weights // ggml_type.layout.n_weights * ggml_type.layout.n_bytes
    return replace(tensor, type=ggml_type, n_bytes=n_bytes)


def _crc(blocks: NDArray[np.uint8]) -> bytes:
    return zlib.crc32(blocks.data).to_bytes(_CRC_BYTES)
