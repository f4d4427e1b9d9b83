"""Tensors cut into bands of rows. A block is judged within its tile alone, so memory stays small."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.layout.container import Model, Tensor
from faultscope.llamacpp.codec import can_decode, decode

_TILE_BYTES = 1 << 19
_MIN_ROWS = 16
_MAX_ROW_BYTES = 1 << 19


class Tile(NamedTuple):
    tensor: Tensor
    first_block: int
    n_blocks: int
    n_columns: int
    """Blocks in a row. It divides `n_blocks`."""

    @property
    def start(self) -> int:
        return self.offset_of(0)

    @property
    def end(self) -> int:
        return self.offset_of(self.n_blocks)

    def offset_of(self, index: int) -> int:
        """Where the tile's `index`th block starts in the model."""
        return self.tensor.byte_offset + (self.first_block + index) * self.tensor.type.layout.n_bytes

    def read(self, model: Model) -> NDArray[np.uint8]:
        return model.read_blocks(self.tensor, self.first_block, self.n_blocks)


def tiles(tensor: Tensor) -> Iterator[Tile]:
    """Tiles of nearly equal size over the blocks that are present. A type that we don't know has none."""
    if not tensor.type.known or not tensor.n_blocks:
        return
    layout = tensor.type.layout
    n_columns = max(min(tensor.shape[0] // layout.n_weights, _MAX_ROW_BYTES // layout.n_bytes), 1)
    n_rows, rest = divmod(tensor.n_blocks, n_columns)
    rows_each = max(_TILE_BYTES // (n_columns * layout.n_bytes), _MIN_ROWS)
    n_tiles = max(n_rows // rows_each, 1) if n_rows else 0
    for index in range(n_tiles):
        first, last = n_rows * index // n_tiles, n_rows * (index + 1) // n_tiles
        yield Tile(tensor, first * n_columns, (last - first) * n_columns, n_columns)
    if rest:
        yield Tile(tensor, n_rows * n_columns, rest, rest)


def read_rows(model: Model, tensor: Tensor, rows: Sequence[int]) -> NDArray[np.float32] | None:
    """The weights of some rows. None if the tensor is cut short, lacks one of them or can't be decoded."""
    if not can_decode(tensor.type) or tensor.n_bytes_present < tensor.n_bytes or max(rows) >= tensor.n_rows:
        return None
    n_blocks, rest = divmod(tensor.shape[0], tensor.type.layout.n_weights)
    if rest or not 0 < n_blocks * tensor.type.layout.n_bytes <= _MAX_ROW_BYTES:
        return None
    blocks = np.concatenate([model.read_blocks(tensor, row * n_blocks, n_blocks) for row in rows])
    return decode(tensor.type, blocks).reshape(len(rows), -1)
