"""What a flip does to a block's weights, and through them to a product's output."""

from collections.abc import Iterator

import numpy as np

from faultscope.base.arrays import Bytes, Ints
from faultscope.engine.head import Values
from faultscope.layout.quants import FloatFormat, GgmlType, Number
from faultscope.llamacpp.codec import decode

# Work proceeds in pieces of about this many values, which stay in the processor's cache.
PIECE_VALUES = 1 << 19


def pieces(n_items: int, values_each: int) -> Iterator[slice]:
    step = max(PIECE_VALUES // values_each, 1)
    return (slice(first, min(first + step, n_items)) for first in range(0, n_items, step))


def weight_changes(ggml_type: GgmlType, blocks: Bytes, positions: Ints) -> Values:
    """For each block, the change in its weights when the bit at its position flips, by ggml's decoder."""
    faulty = blocks.copy()
    faulty[np.arange(len(blocks)), positions // 8] ^= (1 << positions % 8).astype(np.uint8)
    return decode(ggml_type, faulty) - decode(ggml_type, blocks)


def by_columns(inputs: Values, ggml_type: GgmlType) -> Values:
    """A product's inputs as the functions below take them: columns of blocks x a block's weights x tokens."""
    return np.ascontiguousarray(inputs.T).reshape(-1, ggml_type.layout.n_weights, len(inputs))


def output_changes(changes: Values, columns: Ints, inputs: Values) -> Values:
    """Changes x tokens: each change times the inputs of its block's column."""
    if changes.shape[1] == 1:
        single: Values = changes * inputs[columns, 0]
        return single
    outputs = np.empty((len(changes), inputs.shape[2]), np.float32)
    for column in np.unique(columns):
        here = columns == column
        outputs[here] = changes[here] @ inputs[column]
    return outputs


def code_of_one(form: FloatFormat) -> int:
    return ((1 << form.exponent_bits - 1) - 1) << form.mantissa_bits


def with_code(blocks: Bytes, positions: Ints, code: int) -> Bytes:
    """A copy of blocks in which the numbers at some positions (numbers x ranks) all hold one code."""
    kept, given = np.ones(8 * blocks.shape[1], np.bool_), np.zeros(8 * blocks.shape[1], np.bool_)
    kept[positions] = False
    given[positions] = code >> np.arange(positions.shape[1]) & 1
    return blocks & np.packbits(kept, bitorder="little") | np.packbits(given, bitorder="little")


def unit_outputs(ggml_type: GgmlType, blocks: Bytes, scale: Number, inputs: Values) -> Values:
    """Rows x columns x tokens: what each block adds to its row's output for each unit of one of its scales.

    Weights are linear in every scale, so this one product serves all the bits of that scale.
    """
    unit = blocks
    for number in ggml_type.layout.floats:
        assert number.float_format is not None
        code = code_of_one(number.float_format) if number is scale else 0
        unit = with_code(unit, np.array([number.positions]), code)
    weights = decode(ggml_type, unit).reshape(-1, *inputs.shape[:2])
    outputs = np.empty((*weights.shape[:2], inputs.shape[2]), np.float32)
    np.matmul(weights.swapaxes(0, 1), inputs, out=outputs.swapaxes(0, 1))
    return outputs


def scale_steps(blocks: Bytes, scale: Number, positions: list[int]) -> Values:
    """Positions x blocks: how much the scale changes when the bit at each position flips."""
    assert scale.float_format is not None
    raw = scale.raw(blocks)
    masks = np.array([[1 << scale.positions.index(position)] for position in positions], np.uint64)
    return (scale.float_format.decode(raw ^ masks) - scale.float_format.decode(raw)).astype(np.float32)
