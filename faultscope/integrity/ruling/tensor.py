"""Telling other weights in a tensor from damage to it.

Damage is lone bits, short bursts, zeros, values that no model holds, and runs that start and stop anywhere.
A trainer, a quantizer or a person leaves plausible weights, all over a tensor or in whole rows.

`diff` can't be asked instead. It doesn't know which side is the intact one, so it may take a few edited rows
for flips, which a repair would overwrite, and a page of junk for other weights.
"""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from faultscope.integrity.rules.tiles import Tile, tiles
from faultscope.integrity.seal.geometry import PAGE_BYTES
from faultscope.layout.container import Model, Tensor
from faultscope.layout.container.overlay import byte_diff
from faultscope.llamacpp.codec import can_decode, decode

_CELL_WEIGHTS = 32
_SAMPLED_CELLS = 64
_N_PARTS, _MOST_PARTS = 16, 12
_MANY_CELLS, _MANY_CELLS_SHARE = 500, 0.1
_DENSE_SHARE = 0.1
_SECTOR_BYTES = 512
_FEWEST_BYTES, _FEWEST_ZEROS, _FEWEST_JUNK_CELLS = 32, 128, 8
# A step of a code changes two or more bits of its byte in half the cases. Flips next to never do.
_MULTI_BIT_SHARE = 0.15
_PLAUSIBLE_SHARE, _PLAUSIBLE_FACTOR = 0.9, 8


@dataclass
class TensorTally:
    """The differences in one tensor. A cell is a block, or 32 weights of a type that has none."""

    n_cells: int = 0
    n_bytes: int = 0
    n_zeroed_bytes: int = 0
    n_multi_bit_bytes: int = 0
    n_touched_cells: int = 0
    """Those with a byte in which several bits differ, and not because it is zero."""
    touched_parts: set[int] = field(default_factory=set)
    n_whole_rows: int = 0
    n_partial_rows: int = 0
    starts_at_sector: bool | None = None
    """Whether the first change is at the start of a disk's sector, and not at that of a row."""
    n_sampled: int = 0
    n_plausible: int = 0

    @property
    def is_wrecked(self) -> bool:
        """Whether the model has a run of zeros or of junk where the baseline has weights."""
        holds_junk = self.n_sampled - self.n_plausible >= _FEWEST_JUNK_CELLS and not self.is_plausible
        return holds_junk or self.n_zeroed_bytes >= _FEWEST_ZEROS

    @property
    def is_plausible(self) -> bool:
        return self.n_plausible >= _PLAUSIBLE_SHARE * self.n_sampled

    @property
    def is_other_weights(self) -> bool:
        n_bytes = self.n_bytes - self.n_zeroed_bytes
        if n_bytes < _FEWEST_BYTES or self.n_multi_bit_bytes < _MULTI_BIT_SHARE * n_bytes:
            return False
        if not self.n_sampled:
            # Any integers are plausible, so only the extent can tell.
            return n_bytes > 2 * PAGE_BYTES and self.n_touched_cells > self.n_cells * _MOST_PARTS / _N_PARTS
        many = self.n_touched_cells >= min(_MANY_CELLS, _MANY_CELLS_SHARE * self.n_cells)
        throughout = many and len(self.touched_parts) >= _MOST_PARTS
        in_whole_rows = self.n_whole_rows > 0 and not self.n_partial_rows and not self.starts_at_sector
        return self.is_plausible and (throughout or in_whole_rows)


def tensor_difference(model: Model, baseline: Model, tensor: Tensor) -> TensorTally:
    """Compare one tensor of two models that have it at the same place."""
    tally = TensorTally()
    if not tensor.type.known:
        for changes in byte_diff(model, baseline, tensor.byte_offset, tensor.end):
            tally.n_bytes += len(changes.offsets)
            tally.n_multi_bit_bytes += int(np.count_nonzero(np.bitwise_count(changes.masks) > 1))
        tally.n_cells, tally.n_touched_cells = tensor.n_bytes // _FEWEST_BYTES, tally.n_multi_bit_bytes
    for tile in tiles(tensor):
        ours, theirs = tile.read(model), tile.read(baseline)
        if not np.array_equal(ours, theirs):
            _count(tally, tile, ours, theirs)
    return tally


def _count(tally: TensorTally, tile: Tile, ours: NDArray[np.uint8], theirs: NDArray[np.uint8]) -> None:
    kind = tile.tensor.type
    cell_blocks = int(np.gcd(max(_CELL_WEIGHTS // kind.layout.n_weights, 1), tile.n_columns))
    ours, theirs = (side.reshape(-1, cell_blocks * kind.layout.n_bytes) for side in (ours, theirs))
    n_bits = np.bitwise_count(ours ^ theirs)
    n_changed = np.count_nonzero(n_bits, axis=1)
    zeroed = ~np.logical_and(n_bits, ours).any(axis=1) & (n_changed > 2)
    n_multi_bit = np.where(zeroed, 0, np.count_nonzero(n_bits > 1, axis=1))
    touched = np.flatnonzero(n_multi_bit)

    tally.n_cells = tile.tensor.n_blocks // cell_blocks
    tally.n_bytes += int(n_changed.sum())
    tally.n_zeroed_bytes += int(n_changed[zeroed].sum())
    tally.n_multi_bit_bytes += int(n_multi_bit.sum())
    tally.n_touched_cells += len(touched)
    parts = (tile.first_block // cell_blocks + touched) * _N_PARTS // max(tally.n_cells, 1)
    tally.touched_parts.update(np.unique(parts).tolist())

    rows = n_changed.reshape(-1, tile.n_columns // cell_blocks)
    in_use = n_multi_bit.reshape(rows.shape).any(axis=1)
    dense = rows.sum(axis=1) >= _DENSE_SHARE * rows.shape[1] * ours.shape[1]
    whole = dense & (rows[:, 0] > 0) & (rows[:, -1] > 0)
    tally.n_whole_rows += int((in_use & whole).sum())
    tally.n_partial_rows += int((in_use & ~whole).sum())

    if tally.starts_at_sector is None:
        first, row_bytes = int(np.argmax(n_bits > 0)), tile.n_columns * kind.layout.n_bytes
        tally.starts_at_sector = (tile.start + first) % _SECTOR_BYTES == 0 and first % row_bytes > 2

    if len(touched) and can_decode(kind) and kind.layout.floats:
        chosen = touched[:: -(-len(touched) // _SAMPLED_CELLS)]
        found, usual = (
            np.abs(decode(kind, side[chosen])).reshape(len(chosen), -1) for side in (ours, theirs)
        )
        largest = max(_PLAUSIBLE_FACTOR * float(np.median(usual.max(axis=1))), 1.0)
        bounds = np.maximum(_PLAUSIBLE_FACTOR * usual.max(axis=1).astype(np.float64), largest)
        tally.n_sampled += len(chosen)
        tally.n_plausible += int((found.max(axis=1) <= bounds).sum())
