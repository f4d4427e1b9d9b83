"""Flipped bits: those outside tensor data, where each one lies, and the cause that they make."""

from collections import Counter

import msgspec
import numpy as np

from faultscope.base.arrays import Ints
from faultscope.compare.causes.records import BitFlips
from faultscope.compare.edits import HeaderBits
from faultscope.compare.pair import FEW_BITS, MAX_LOCATED, Pair, scattered
from faultscope.compare.records import Flip, Which
from faultscope.compare.tensors import TensorDifferences
from faultscope.layout.bitmap import BitMap


def flips_outside_tensors(pair: Pair, header: HeaderBits, found: TensorDifferences) -> Ints:
    """The flipped bits of the header and the padding.

    Lone ones don't count if other changes come with them.
    """
    burst = pair.borrower is not None and len(header.unexplained) <= FEW_BITS
    alone = all(tensor.change == "flipped" for tensor in found.tensors)
    if burst or (alone and scattered(header.unexplained)):
        return header.unexplained
    return np.empty(0, np.int64)


def locate_flips(pair: Pair, found: TensorDifferences, outside: Ints) -> tuple[list[int], list[Flip]]:
    """The addresses in B, in order, and the sites too unless there are more than MAX_LOCATED."""
    in_a = np.concatenate([outside, *(bits for bits, _ in found.flips)])
    in_b = np.concatenate([outside, *(bits for _, bits in found.flips)])
    in_b, firsts = np.unique(in_b, return_index=True)
    if not 0 < len(in_b) <= MAX_LOCATED:
        return in_b.tolist(), []
    map_a, map_b = BitMap(pair.a), BitMap(pair.b)
    flips = []
    for bit_a, bit_b in zip(in_a[firsts].tolist(), in_b.tolist(), strict=True):
        before, after = found.numbers.get(bit_b) or (
            map_a.locate(bit_a, with_value=True).value,
            map_b.locate(bit_b, with_value=True).value,
        )
        flips.append(
            Flip(bit_a, bit_b, msgspec.structs.replace(map_b.locate(bit_b), value=after), before, after)
        )
    return in_b.tolist(), flips


def bit_flips(pair: Pair, found: TensorDifferences, outside: Ints, flips: list[Flip]) -> BitFlips | None:
    tensors = found.having("flipped")
    n_bits = len(outside) + sum(tensor.differing_bits or 0 for tensor in tensors)
    if not n_bits:
        return None
    borrower: Which | None = None
    if pair.borrower:
        borrower = "a" if pair.borrower is pair.a else "b"
    return BitFlips(
        count=n_bits,
        tensors=[tensor.name for tensor in tensors],
        classes=dict(Counter(str(flip.site.bit_class) for flip in flips)),
        outside_tensors=len(outside),
        header_borrowed_by=borrower,
    )
