"""Small changes of a scale in a head whose rows are nearly all alike.

Adding one vector to every row of the head changes no probability, so training may leave a large one there:
in Pythia it holds over nine tenths of the head's energy. It cancels only while every row has it at the same
size, so a scale that merely doubles ruins such a model. But that likeness shows what each block should be.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from faultscope.integrity.rules.scales import Suspect
from faultscope.integrity.rules.tiles import Tile
from faultscope.layout.quants import Number
from faultscope.llamacpp.codec import decode

_SAMPLE_ROWS = 15
_FEWEST_ROWS = 64
_LEAST_SHARE = 0.85
# A gain is how much of its column's typical block a block holds. In Pythia's trained rows it is 0.8 to 1.25.
_USUAL_GAINS = (0.75, 1.33)
_ODD_RATIOS = (0.58, 1.7)
_LARGEST_MEDIAN_DEVIATION = 0.06
_LEAST_COSINE = 0.9


def rescaled_blocks(tile: Tile, blocks: NDArray[np.uint8], number: Number) -> Iterator[Suspect]:
    """Blocks that are a multiple of their column's typical one, in a row whose other blocks are typical."""
    grid = blocks.reshape(-1, tile.n_columns, blocks.shape[1])
    if len(grid) < _FEWEST_ROWS or tile.n_columns < 2:
        return
    with np.errstate(all="ignore"):
        sample = _weights(tile, grid[:: len(grid) // _SAMPLE_ROWS])
        typical = np.sort(sample, axis=0)[len(sample) // 2]
        energy = np.square(typical).sum(axis=1)
        if not np.median(energy / np.median(_energies(sample), axis=0)) > _LEAST_SHARE:
            return
        weights = _weights(tile, grid)
        gains = np.einsum("rcw,cw->rc", weights, typical) / energy
        gains /= np.median(gains, axis=0)
        steady = np.median(np.abs(gains - 1), axis=0) < _LARGEST_MEDIAN_DEVIATION
        odd = steady & ~((gains > _USUAL_GAINS[0]) & (gains < _USUAL_GAINS[1]))
        found = []
        for row, column in np.argwhere(odd & (odd.sum(axis=1, keepdims=True) == 1)).tolist():
            block, gain = weights[row, column].astype(np.float64), float(gains[row, column])
            cosine = block @ typical[column] / np.sqrt(block @ block * energy[column])
            ratio = gain / np.median(np.delete(gains[row], column))
            too_small, too_large = max(gain, ratio) < _ODD_RATIOS[0], min(gain, ratio) > _ODD_RATIOS[1]
            if cosine > _LEAST_COSINE and gain > 0 and (too_small or too_large):
                found.append(Suspect(row * tile.n_columns + column, number, math.log2(gain)))
    yield from found


def _weights(tile: Tile, grid: NDArray[np.uint8]) -> NDArray[np.float32]:
    """The decoded weights, by row, column and place in the block."""
    return decode(tile.tensor.type, grid).reshape(len(grid), tile.n_columns, -1)


def _energies(weights: NDArray[np.float32]) -> NDArray[np.float32]:
    energies: NDArray[np.float32] = np.einsum("rcw,rcw->rc", weights, weights)
    return energies
