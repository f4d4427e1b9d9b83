"""Short names for numpy's arrays, by what they hold."""

import numpy as np
from numpy.typing import NDArray

Flags = NDArray[np.bool_]
Bytes = NDArray[np.uint8]
Ints = NDArray[np.int64]
Indices = NDArray[np.intp]
Floats = NDArray[np.float64]
Singles = NDArray[np.float32]
"""Floats in single precision, as weights and activations are."""
