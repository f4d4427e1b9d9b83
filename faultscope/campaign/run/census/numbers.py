"""A block's bits as numbers in which its weights are linear.

With all else fixed, a scale, a sub-scale or one weight's code gives `weights = base + level * direction`,
where the level depends on the number alone. So one direction serves every bit of the number. An index into a
grid has no such direction, and each of its bits counts as a number of its own.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Bytes, Ints
from faultscope.engine.head import Values
from faultscope.layout.quants import BitClass, GgmlType, Number
from faultscope.llamacpp.codec import decode
from faultscope.risk.changes import code_of_one, with_code

Codes = NDArray[np.uint32]

_MAX_TABLE_BITS = 16
_SAMPLE_BLOCKS = 16


class Family:
    """Numbers of one kind that share no weight, so that one decoding gives the direction of each."""

    def __init__(self, ggml_type: GgmlType, numbers: Sequence[Number]) -> None:
        self._type, self._numbers = ggml_type, numbers
        self.positions: Ints = np.array([number.positions for number in numbers])
        """Numbers x ranks: where each bit lies in a block."""
        self.reach: Ints = np.array([list(number.weights) for number in numbers])
        """Numbers x the weights that each can change."""
        self.n_bits = self.positions.shape[1]
        form = numbers[0].float_format
        self._unit_code = code_of_one(form) if form else 1
        self._levels: Values | None = None
        self.largest_step = np.inf
        if form is None:
            self._levels = self._measure_levels()
            self.largest_step = float(np.ptp(self._levels))
        elif self.n_bits <= _MAX_TABLE_BITS:
            with np.errstate(over="ignore", invalid="ignore"):
                self._levels = form.decode(np.arange(1 << self.n_bits)).astype(np.float32)

    def directions(self, blocks: Bytes) -> Values:
        """Blocks x numbers x reach: how the weights move when each number's level rises by 1."""
        moved = self._decoded_with(blocks, self._unit_code)
        moved -= self._decoded_with(blocks, 0)
        if np.array_equal(self.reach.ravel(), np.arange(moved.shape[1])):
            return moved.reshape(len(blocks), *self.reach.shape)
        return moved.take(self.reach, axis=1)

    def codes(self, blocks: Bytes, which_block: Ints, which_number: Ints) -> Codes:
        if len(self._numbers) == 1:
            return self._numbers[0].raw(blocks).astype(np.uint32)[which_block]
        codes = np.zeros(len(which_block), np.uint32)
        for rank in range(self.n_bits):
            positions = self.positions[which_number, rank]
            codes |= (blocks[which_block, positions >> 3] >> (positions & 7) & 1).astype(np.uint32) << rank
        return codes

    def levels(self, codes: Codes) -> Values:
        return codes.view(np.float32) if self._levels is None else self._levels.take(codes)

    def _decoded_with(self, blocks: Bytes, code: int) -> Values:
        return decode(self._type, with_code(blocks, self.positions, code))

    def _measure_levels(self) -> Values:
        """Measure the levels with ggml's decoder, on random blocks whose scales are 1."""
        layout = self._type.layout
        blocks = np.random.default_rng(0).integers(256, size=(_SAMPLE_BLOCKS, layout.n_bytes), dtype=np.uint8)
        for scale in layout.floats:
            assert scale.float_format
            blocks = with_code(blocks, np.array([scale.positions]), code_of_one(scale.float_format))
        weights = np.array([self._decoded_with(blocks, code).ravel() for code in range(1 << self.n_bits)])
        moves = weights - weights[0]
        clearest = np.abs(moves[1]).argmax()
        levels: Values = moves[:, clearest] / moves[1, clearest]
        return levels


def _linear_numbers(ggml_type: GgmlType) -> Iterator[Number]:
    for position, bit in enumerate(ggml_type.layout.bits):
        number = bit.number
        if bit.bit_class is BitClass.PAYLOAD and len(number.weights) > 1:
            yield Number(number.field, (position,), bit.weights, None)
        elif position == number.positions[0]:
            yield number


@cache
def families(ggml_type: GgmlType) -> list[Family]:
    """Sort a block's numbers into families, which hold each of its bits once."""
    kinds: defaultdict[object, list[tuple[list[Number], set[int]]]] = defaultdict(list)
    for number in _linear_numbers(ggml_type):
        alike = kinds[number.field, len(number.positions), len(number.weights)]
        if not any(reached.isdisjoint(number.weights) for _, reached in alike):
            alike.append(([], set()))
        members, reached = next(family for family in alike if family[1].isdisjoint(number.weights))
        members.append(number)
        reached.update(number.weights)
    return [Family(ggml_type, members) for alike in kinds.values() for members, _ in alike]
