"""The block of every ggml type, with its formula. Tests hold each table against ggml's own decoder."""

from collections.abc import Callable, Iterator

from faultscope.layout.quants.layout import (
    BF16,
    E4M3,
    E8M0,
    FP16,
    FP32,
    FP64,
    UE4M3,
    BitClass,
    BlockLayout,
    BlockMember,
    FloatFormat,
    UnplacedBit,
    block,
    codes,
    floating,
    groups,
    integer,
    repeat,
    scale,
    span,
)


def _planes(field: str, count: int, n_bits: int, *, stride: int, first_rank: int = 0) -> BlockMember:
    """Codes dealt out over runs of `stride` bytes: first every byte's lowest slot, then the next slot."""
    per_byte = 8 // n_bits

    def weight(i: int) -> int:
        byte, slot = divmod(i, per_byte)
        return byte // stride * stride * per_byte + slot * stride + byte % stride

    return codes(field, count, n_bits, weight, first_rank=first_rank)


def _nibbles(count: int = 32) -> BlockMember:
    """Byte j holds weight j in its low nibble and weight j + 16 in its high one, per 32 weights."""
    return _planes("qs", count, 4, stride=16)


def _float(form: FloatFormat) -> BlockLayout:
    return block(1, BlockMember(floating("value", 0, form, (0,), kind="float"), form.n_bits // 8))


def _int(n_bytes: int) -> BlockLayout:
    return block(1, BlockMember(integer("value", 0, 8 * n_bytes, (0,)), n_bytes))


def _cached_sums(field: str, count: int) -> BlockMember:
    """Sums of codes that only speed up dot products: no weight depends on them."""
    return repeat(count, lambda i: integer(field, i, 16, ()), word_bytes=2)


def _sub(item: int, n_bits: int, weights: range, first_rank: int = 0) -> list[UnplacedBit]:
    return integer("scales", item, n_bits, weights, subscale=True, first_rank=first_rank)


def _q3k_scales() -> BlockMember:
    """Sixteen 6-bit scales: the low nibbles in bytes 0-7, the top pairs in bytes 8-11."""
    low = [byte + 8 * slot for byte in range(8) for slot in range(2)]
    top = [byte + 4 * slot for byte in range(4) for slot in range(4)]
    parts = [_sub(s, 4, span(s, 16)) for s in low] + [_sub(s, 2, span(s, 16), 4) for s in top]
    return BlockMember([cell for part in parts for cell in part])


def _q4k_scales() -> BlockMember:
    """Eight 6-bit scales (items 0-7) and eight minimums (8-15). The last four of each are split 4 + 2."""

    def byte(j: int) -> list[UnplacedBit]:
        row, s = divmod(j, 4)
        if row < 2:
            return _sub(8 * row + s, 6, span(s, 32)) + _sub(8 * row + s + 4, 2, span(s + 4, 32), 4)
        return _sub(s + 4, 4, span(s + 4, 32)) + _sub(s + 12, 4, span(s + 4, 32))

    return repeat(12, byte)


def _parity_signs(group: int) -> list[UnplacedBit]:
    """Seven signs of eight weights. The eighth is their parity, so each bit negates two weights."""
    return [
        UnplacedBit("signs", 8 * group + j, BitClass.PAYLOAD, 0, (8 * group + j, 8 * group + 7))
        for j in range(7)
    ]


def _signs_and_scale(i: int) -> list[UnplacedBit]:
    return [cell for group in span(i, 4) for cell in _parity_signs(group)] + _sub(i, 4, span(i, 32))


def _iq2xxs_group(i: int) -> list[UnplacedBit]:
    return [cell for g in span(i, 4) for cell in integer("qs", g, 8, span(g, 8))] + _signs_and_scale(i)


def _iq1s_word(i: int) -> Iterator[UnplacedBit]:
    for group in span(i, 4):
        yield from integer("qh", group, 3, span(group, 8), first_rank=8)
    yield from _sub(i, 3, span(i, 32))
    yield from integer("delta", i, 1, span(i, 32))


def _iq1m_nibble(i: int) -> list[UnplacedBit]:
    return integer("qh", i, 3, span(i, 8), first_rank=8) + integer("delta", i, 1, span(i, 8))


def _iq1m_word(i: int) -> Iterator[UnplacedBit]:
    """Four 3-bit scales, then one nibble of the fp16 `d`, which has no member of its own."""
    for s in span(i, 4):
        yield from _sub(s, 3, span(s, 16))
    yield from floating("d", 0, FP16, range(256))[4 * i : 4 * i + 4]


def _trits(field: str, first_item: int, first_weight: int, n_bytes: int, per_byte: int) -> BlockMember:
    """Bytes that are base-3 fractions, so any bit can change all the weights of its byte."""
    end = first_weight + n_bytes * per_byte
    return repeat(n_bytes, lambda j: integer(field, first_item + j, 8, range(first_weight + j, end, n_bytes)))


# Built on first use: a file holds only a few of these types.
LAYOUTS: dict[str, Callable[[], BlockLayout]] = {
    "F64": lambda: _float(FP64),
    "F32": lambda: _float(FP32),
    "F16": lambda: _float(FP16),
    "BF16": lambda: _float(BF16),
    "F8_E4M3": lambda: _float(E4M3),
    "I8": lambda: _int(1),
    "I16": lambda: _int(2),
    "I32": lambda: _int(4),
    "I64": lambda: _int(8),
    # weight = d if its bit is set, else -d
    "Q1_0": lambda: block(128, scale("d", 128), codes("qs", 128, 1)),
    # weight = d * (q - 1)
    "Q2_0": lambda: block(64, scale("d", 64), codes("qs", 64, 2)),
    # weight = d * (q - 8)
    "Q4_0": lambda: block(32, scale("d", 32), _nibbles()),
    # weight = d * q + m
    "Q4_1": lambda: block(32, scale("d", 32), scale("m", 32), _nibbles()),
    # weight = d * (q - 16), with q's fifth bit in qh
    "Q5_0": lambda: block(32, scale("d", 32), codes("qh", 32, 1, first_rank=4), _nibbles()),
    # weight = d * q + m, with q's fifth bit in qh
    "Q5_1": lambda: block(32, scale("d", 32), scale("m", 32), codes("qh", 32, 1, first_rank=4), _nibbles()),
    # weight = d * q, with q signed
    "Q8_0": lambda: block(32, scale("d", 32), codes("qs", 32, 8)),
    "Q8_1": lambda: block(32, scale("d", 32), _cached_sums("s", 1), codes("qs", 32, 8)),
    "Q8_K": lambda: block(256, scale("d", 256, FP32), codes("qs", 256, 8), _cached_sums("bsums", 16)),
    # weight = d * scale * q - dmin * minimum; a scale byte is scale (low nibble) and minimum
    "Q2_K": lambda: block(
        256,
        repeat(32, lambda i: _sub(i, 4, span(i // 2, 16))),
        _planes("qs", 256, 2, stride=32),
        scale("d", 256),
        scale("dmin", 256),
    ),
    # weight = d * (scale - 32) * (q - 4), with q's third bit in hmask
    "Q3_K": lambda: block(
        256,
        _planes("hmask", 256, 1, stride=32, first_rank=2),
        _planes("qs", 256, 2, stride=32),
        _q3k_scales(),
        scale("d", 256),
    ),
    # weight = d * scale * q - dmin * minimum
    "Q4_K": lambda: block(
        256, scale("d", 256), scale("dmin", 256), _q4k_scales(), _planes("qs", 256, 4, stride=32)
    ),
    "Q5_K": lambda: block(
        256,
        scale("d", 256),
        scale("dmin", 256),
        _q4k_scales(),
        _planes("qh", 256, 1, stride=32, first_rank=4),
        _planes("qs", 256, 4, stride=32),
    ),
    # weight = d * scale * (q - 32), with scale signed and q = ql + 16 * qh
    "Q6_K": lambda: block(
        256,
        _planes("ql", 256, 4, stride=64),
        _planes("qh", 256, 2, stride=32, first_rank=4),
        groups("scales", 16, 8, 16, subscale=True),
        scale("d", 256),
    ),
    # 8 weights = d * (2 * scale + 1) * (grid[qs + 256 * qh] +- 1/8), the sign given by delta
    "IQ1_S": lambda: block(256, scale("d", 256), groups("qs", 32, 8, 8), repeat(8, _iq1s_word, word_bytes=2)),
    "IQ1_M": lambda: block(
        256, groups("qs", 32, 8, 8), repeat(32, _iq1m_nibble), repeat(4, _iq1m_word, word_bytes=2)
    ),
    # 8 weights = d * (scale + 1/2) / 4 * signs * grid[qs]
    "IQ2_XXS": lambda: block(256, scale("d", 256), repeat(8, _iq2xxs_group, word_bytes=2)),
    "IQ2_XS": lambda: block(
        256,
        scale("d", 256),
        repeat(32, lambda i: integer("qs", i, 9, span(i, 8)) + _parity_signs(i), word_bytes=2),
        groups("scales", 16, 4, 16, subscale=True),
    ),
    "IQ2_S": lambda: block(
        256,
        scale("d", 256),
        groups("qs", 32, 8, 8),
        codes("signs", 256, 1),
        groups("qh", 32, 2, 8, first_rank=8),
        groups("scales", 16, 4, 16, subscale=True),
    ),
    # 4 weights = d * (scale + 1/2) / 2 * signs * grid[qs]
    "IQ3_XXS": lambda: block(256, scale("d", 256), groups("qs", 64, 8, 4), repeat(8, _signs_and_scale)),
    # 4 weights = d * (2 * scale + 1) * signs * grid[qs + 256 * qh]
    "IQ3_S": lambda: block(
        256,
        scale("d", 256),
        groups("qs", 64, 8, 4),
        groups("qh", 64, 1, 4, first_rank=8),
        codes("signs", 256, 1),
        groups("scales", 8, 4, 32, subscale=True),
    ),
    # weight = d * table[q]
    "IQ4_NL": lambda: block(32, scale("d", 32), _nibbles()),
    # weight = d * (scales_l + 16 * scales_h - 32) * table[q]
    "IQ4_XS": lambda: block(
        256,
        scale("d", 256),
        groups("scales_h", 8, 2, 32, subscale=True, first_rank=4)._replace(word_bytes=2),
        groups("scales_l", 8, 4, 32, subscale=True),
        _nibbles(256),
    ),
    # weight = d * (trit - 1)
    "TQ1_0": lambda: block(
        256,
        _trits("qs", 0, 0, 32, 5),
        _trits("qs", 32, 160, 16, 5),
        _trits("qh", 0, 240, 4, 4),
        scale("d", 256),
    ),
    "TQ2_0": lambda: block(256, _planes("qs", 256, 2, stride=32), scale("d", 256)),
    # weight = 2^(e - 127) * e2m1(q)
    "MXFP4": lambda: block(32, scale("e", 32, E8M0), _nibbles()),
    # The same, but byte j holds weights 2j and 2j + 1, as in gpt-oss's checkpoint.
    "OLLAMA_MXFP4": lambda: block(32, scale("e", 32, E8M0), codes("qs", 32, 4)),
    # weight = d[its group of 16] * e2m1(q). The top bit of d matters only in that 0x7F reads as zero.
    "NVFP4": lambda: block(
        64, repeat(4, lambda i: floating("d", i, UE4M3, span(i, 16))), _planes("qs", 64, 4, stride=8)
    ),
}
