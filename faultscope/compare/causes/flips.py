"""Flipped bits: those outside tensor data, where each one lies, and the cause that they make."""

from collections import Counter

import numpy as np

from faultscope.bitmap import BitMap, regions
from faultscope.compare.records import Cause, Flip
from faultscope.compare.scan import FEW_BITS, MAX_FLIPS, Bits, Pair, same_structure, scattered
from faultscope.compare.tensors import Changes
from faultscope.compare.wording import n_of, some

MAX_LOCATED = 4096


def outside_tensors(pair: Pair, changes: Changes) -> Bits:
    """The flips in the header and the padding. An edit changes neighbouring bits, or comes with others."""
    if pair.bits is None or not len(pair.bits) or not same_structure(pair.a, pair.b):
        return np.empty(0, np.int64)
    found = regions(pair.a)
    where = np.searchsorted([8 * region.start for region in found], pair.bits, side="right") - 1
    bits: Bits = pair.bits[np.array([region.kind != "tensor" for region in found])[where]]
    burst = pair.borrower is not None and len(bits) <= FEW_BITS
    alone = all(tensor.change == "flipped" for tensor in changes.tensors)
    return bits if burst or (alone and scattered(bits)) else bits[:0]


def gather(pair: Pair, changes: Changes, outside: Bits) -> tuple[list[int], list[Flip]]:
    """The addresses in B, in order, and the sites too unless there are more than MAX_LOCATED."""
    in_a, in_b = map(np.concatenate, zip((outside, outside), *changes.flips, strict=True))
    in_b, firsts = np.unique(in_b, return_index=True)
    if not 0 < len(in_b) <= MAX_LOCATED:
        return in_b.tolist(), []
    maps = BitMap(pair.a), BitMap(pair.b)
    flips = []
    for bit_a, bit_b in zip(in_a[firsts].tolist(), in_b.tolist(), strict=True):
        before, after = maps[0].locate(bit_a, with_value=True), maps[1].locate(bit_b, with_value=True)
        flips.append(Flip(bit_a, bit_b, after, before.value, after.value))
    return in_b.tolist(), flips


def flips_cause(pair: Pair, changes: Changes, outside: Bits, flips: list[Flip]) -> Cause | None:
    names = changes.named("flipped")
    n_bits = len(outside) + sum(t.differing_bits or 0 for t in changes.tensors if t.change == "flipped")
    if not n_bits:
        return None
    places = [some(names)] * bool(names) + ["the header or padding"] * bool(len(outside))
    message = f"{n_of(n_bits, 'bit')} flipped, in {' and in '.join(places)}."
    if pair.borrower:
        side, other = "AB" if pair.borrower is pair.a else "BA"
        message += f" That changes how {side}'s header parses, so it was read through {other}'s."

    elif any(flip.site.region in ("header", "metadata") for flip in flips):
        message += " A one-bit change of a value in the header may as well be an edit."
    if len(outside) and len(pair.a.problems) != len(pair.b.problems):
        message += f" {max(pair.a.problems, pair.b.problems, key=len)[0].message}"
    if n_bits > MAX_FLIPS:
        message += f" Tensors past the limit of {MAX_FLIPS:,} addresses are left out of the list."
    classes = Counter(str(flip.site.bit_class) for flip in flips)
    return Cause("bit_flips", message, {"count": n_bits, "tensors": names, "classes": dict(classes)})
