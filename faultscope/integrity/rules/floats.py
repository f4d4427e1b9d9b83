"""The floats stored in blocks, handled as bit patterns, which is much faster than converting them."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from faultscope.layout.quants import FloatFormat, Number

# The smallest fp16. Zero counts as this size, so that it has a logarithm.
_SMALLEST = 2.0**-24


def form_of(number: Number) -> FloatFormat:
    assert number.float_format
    return number.float_format


def magnitudes(number: Number, blocks: NDArray[np.uint8]) -> NDArray[np.unsignedinteger[Any]]:
    """Each block's bit pattern of a float without its sign. Patterns sort as the sizes do, with NaN last."""
    form, first = form_of(number), number.positions[0]
    mask = (1 << form.mantissa_bits + form.exponent_bits) - 1
    if number.positions != tuple(range(first, first + form.n_bits)):
        return number.raw(blocks) & np.uint64(mask)
    column = blocks[:, first // 8 : (first + form.n_bits) // 8].view(f"<u{form.n_bits // 8}")[:, 0]
    unsigned: NDArray[np.unsignedinteger[Any]] = column & mask
    return unsigned


def first_non_finite(form: FloatFormat) -> int:
    """The smallest magnitude pattern that is infinite or NaN. UE4M3 has none, so it is out of range there."""
    if form.flavour == "ieee":
        return (1 << form.exponent_bits) - 1 << form.mantissa_bits
    return {"e4m3": 0x7F, "e8m0": 0xFF, "ue4m3": 0x80}[form.flavour]


@cache
def log_sizes(form: FloatFormat) -> NDArray[np.float32]:
    """The base-2 logarithm for every magnitude pattern of a float of at most 16 bits."""
    sizes = form.decode(np.arange(1 << form.mantissa_bits + form.exponent_bits))
    finite = np.nan_to_num(sizes, nan=2.0**16, posinf=2.0**16)
    return np.log2(np.maximum(finite, _SMALLEST)).astype(np.float32)
