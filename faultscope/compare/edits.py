"""Telling an edited metadata value from one with a flipped bit.

Many edits change a single bit: a flag, a token's type, 2 layers to 3. So the count of bits can't decide.
A value is taken for edited if a person could have chosen both the old one and the new.
"""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from faultscope.base.arrays import Ints
from faultscope.compare.metadata import listable
from faultscope.compare.pair import Pair, same_structure, scattered
from faultscope.layout.bitmap import regions
from faultscope.layout.container import Array, Entry, Model, ValueType, read_array
from faultscope.layout.container.vocabulary import TOKEN_TYPES_KEY, TokenType, Vocabulary

_MAX_JUDGED_BITS = 4096
_LARGEST_SETTING = 1 << 24
_ARRAY_PREFIX_BYTES = 12
# If the tensors' rate of flips puts this many in a value on average, a lone bit there is one of them.
_LIKELY_HIT = 0.05


@dataclass(frozen=True)
class HeaderBits:
    """The differing bits outside tensor data, in files whose keys and tensors lie at the same places."""

    unexplained: Ints
    """Those that are part of no edit."""
    lone_edits: dict[str, int] = field(default_factory=dict)
    """By key, the address of the one bit in which its values differ."""


def header_bits(pair: Pair) -> HeaderBits:
    if pair.bits is None or not len(pair.bits) or not same_structure(pair.a, pair.b):
        return HeaderBits(np.empty(0, np.int64))
    unexplained, lone_edits = [np.empty(0, np.int64)], {}
    tiles = regions(pair.a)
    starts = np.searchsorted(pair.bits, [8 * region.start for region in tiles[1:]])
    by_region = list(zip(tiles, np.split(pair.bits, starts), strict=True))
    # Only tensors tell the rate, since the bits of other keys may be edits too.
    n_in_tensors = sum(len(bits) for region, bits in by_region if region.kind == "tensor")
    flips_per_byte = n_in_tensors / pair.a.n_bytes if n_in_tensors > 1 and scattered(pair.bits) else 0.0
    for region, bits in by_region:
        if region.kind == "tensor" or not len(bits):
            continue
        if region.entry is None or pair.borrower:
            unexplained.append(bits)
            continue
        flips = _flips_in_value(pair, region.entry, bits, flips_per_byte)
        unexplained.append(flips)
        if len(bits) == 1 and not len(flips):
            lone_edits[region.entry.key] = int(bits[0])
    return HeaderBits(np.concatenate(unexplained), lone_edits)


def _flips_in_value(pair: Pair, entry: Entry, bits: Ints, flips_per_byte: float) -> Ints:
    if len(bits) > _MAX_JUDGED_BITS or not scattered(bits):
        return bits[:0]
    expected = flips_per_byte * (entry.end - entry.value_start)
    if expected >= _LIKELY_HIT and len(bits) <= 3 + 3 * expected:
        return bits
    if entry.value_type is ValueType.STRING:
        edited = len(bits) > 1 or all(_is_text(model, entry) for model in (pair.a, pair.b))
        return bits[:0] if edited else bits
    return _flips_in_numbers(pair, entry, bits)


def _flips_in_numbers(pair: Pair, entry: Entry, bits: Ints) -> Ints:
    """The bits of a value that no plausible edit explains. Outside numbers, every lone bit is a flip."""
    twin = next(other for shard in pair.b.shards for other in shard.entries if other.start == entry.start)
    old: list[Any] = [entry.value]
    new: list[Any] = [twin.value]
    item_type, first = entry.value_type, entry.value_start
    if isinstance(entry.value, Array):
        item_type, first = entry.value.item_type, entry.value_start + _ARRAY_PREFIX_BYTES
        if (
            item_type in (ValueType.STRING, ValueType.ARRAY)
            or not listable(entry)
            or twin.value != entry.value
        ):
            return bits
        old, new = read_array(pair.a, entry), read_array(pair.b, twin)
    if bits[0] < 8 * first:
        return bits
    items = (bits // 8 - first) // ((entry.end - first) // len(old))
    n_bits_in = Counter(items.tolist())

    def is_flip(bit: int, item: int) -> bool:
        if n_bits_in[item] > 1:
            return False
        if item_type is ValueType.BOOL:
            return bit % 8 != 0
        return not _plausible(pair.a, entry.key, old[item], new[item])

    return bits[list(map(is_flip, bits.tolist(), items.tolist()))]


def _is_text(model: Model, entry: Entry) -> bool:
    start = entry.value_start + 8
    try:
        return "".join(model.read(start, entry.end - start).decode().split()).isprintable()
    except UnicodeDecodeError:
        return False


def _plausible(model: Model, key: str, old: float, new: float) -> bool:
    if isinstance(old, float):
        return _is_round(old) and _is_round(new) and math.copysign(1, old) == math.copysign(1, new)
    low, high = sorted((int(old), int(new)))
    if key == TOKEN_TYPES_KEY:
        return {low, high} <= set(TokenType)
    if key == "general.alignment":
        return low.bit_count() == high.bit_count() == 1
    if key.endswith("_token_id"):
        return 0 <= low <= high < len(Vocabulary(model))
    near = high < 256 or high <= 64 * low
    return 0 <= low <= high <= _LARGEST_SETTING and (near or high.bit_count() == 1)


def _is_round(value: float) -> bool:
    """Whether it is of an everyday size, and four digits spell it."""
    if value and not 1e-12 <= abs(value) <= 1e12:
        return False
    return float(f"{value:.4g}") == value or float(np.float32(f"{value:.4g}")) == value
