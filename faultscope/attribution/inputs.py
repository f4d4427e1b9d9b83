"""What a matrix is multiplied with, which decides how much each column's rounding matters.

ggml also rounds the input of a quantized matrix, to 8 bits in blocks. One large value coarsens its whole
block, so on a CPU the long blocks of K and IQ types can do more harm than the weights' own rounding.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Floats

SHORT_BLOCK, LONG_BLOCK = 32, 256

_LARGEST_CODE = 127
# A token counts as at most this many typical ones. The first can have values a thousand times the others'.
_LOUDEST_TOKEN = 4


class Inputs(NamedTuple):
    """Means over the tokens, for each column."""

    squares: Floats
    errors: dict[int, Floats]
    """The squared error of rounding them, by the length of the weights' blocks."""


def inputs_of(values: NDArray[np.float32], *, on_host: bool) -> Inputs:
    """Sum up a matrix's inputs, which are one a row. A GPU rounds them in short blocks for every type."""
    energies = np.square(values, dtype=np.float64).sum(axis=1)
    limit = _LOUDEST_TOKEN * np.median(energies)
    shares = np.divide(limit, energies, out=np.ones(len(values)), where=energies > limit) / len(values)
    errors = {
        length: shares @ _rounding_squares(values, length if on_host else SHORT_BLOCK)
        for length in (SHORT_BLOCK, LONG_BLOCK)
        if values.shape[1] % length == 0
    }
    return Inputs(shares @ np.square(values, dtype=np.float64), errors)


def _rounding_squares(values: NDArray[np.float32], block_length: int) -> Floats:
    blocks = values.reshape(-1, block_length).astype(np.float64)
    steps = np.abs(blocks).max(axis=1, keepdims=True) / _LARGEST_CODE
    codes = np.divide(blocks, steps, out=np.zeros_like(blocks), where=steps > 0)
    squares: Floats = np.square((np.round(codes) - codes) * steps).reshape(values.shape)
    return squares
