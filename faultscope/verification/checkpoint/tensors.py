"""A checkpoint's tensor, which is mapped when it is needed and never kept."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from gguf.utility import LocalTensor
from numpy.typing import NDArray

STORED_AS = {"F32": np.float32, "F16": np.float16, "BF16": np.uint16}
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


@dataclass(frozen=True)
class SourceTensor:
    """A tensor of the checkpoint. Its shape is numpy's, with the row length last."""

    name: str
    stored: LocalTensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.stored.shape

    @property
    def layer(self) -> int | None:
        match = _LAYER_NUMBER.search(self.name)
        return int(match[0]) if match else None

    def name_in(self, layer: int | None) -> str:
        """What the same tensor of another layer is called."""
        return _LAYER_NUMBER.sub(str(layer), self.name, count=1)

    def mapped(self) -> NDArray[Any]:
        """As stored, for `widened`. The memory goes back with the array."""
        return np.asarray(self.stored.mmap_bytes()).view(STORED_AS[self.stored.dtype]).reshape(self.shape)


def widened(stored: NDArray[Any]) -> NDArray[np.float32]:
    """Stored values as contiguous float32. A BF16 is the upper half of one."""
    if stored.dtype == np.uint16:
        stored = np.left_shift(stored, 16, dtype=np.uint32, order="C").view(np.float32)
    return np.ascontiguousarray(stored, np.float32)
