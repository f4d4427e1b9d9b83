"""Marks that a file's history leaves in its own values, read from samples of its tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Bytes, Flags
from faultscope.compare.provenance import records
from faultscope.compare.records import Mark
from faultscope.compare.sample import in_groups, readable, sample_blocks
from faultscope.layout.bitmap import layer_of
from faultscope.layout.container import Model, Tensor
from faultscope.layout.quants import BitClass, GgmlType, Number
from faultscope.llamacpp.codec import decode

MAX_SAMPLED_TENSORS = 1024
# Today's llama.cpp also demands one for IQ3_XXS, but older ones made that type without.
_NEEDS_IMATRIX = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S")
_EVEN_STEPS = ("Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K", "Q6_K")
# An importance matrix takes 5% to 35% of blocks off their anchor; flipped bits take a few.
_MIN_UNANCHORED_SHARE = 0.005
_MIN_UNANCHORED = 5
_ENOUGH_BLOCKS = 128
_ENOUGH_STEPS = 400


@dataclass(frozen=True)
class Sample:
    tensor: Tensor
    blocks: Bytes


def take_samples(model: Model) -> list[Sample]:
    tensors = [tensor for tensor in model.by_name.values() if readable(tensor)]
    tensors = sorted(tensors, key=lambda tensor: (-tensor.n_weights, tensor.name))[:MAX_SAMPLED_TENSORS]
    return [Sample(tensor, sample_blocks(model, tensor)) for tensor in tensors]


@cache
def _code_bits(ggml_type: GgmlType) -> NDArray[np.intp]:
    """For each weight, the positions of its code's bits from the lowest up."""
    bits = ggml_type.layout.bits
    payload = [i for i, bit in enumerate(bits) if bit.bit_class is BitClass.PAYLOAD]
    payload.sort(key=lambda i: (bits[i].weights[0], bits[i].rank))
    return np.array(payload).reshape(ggml_type.layout.n_weights, -1)


def _codes(sample: Sample) -> NDArray[np.uint8]:
    bits = np.unpackbits(sample.blocks, axis=1, bitorder="little")[:, _code_bits(sample.tensor.type)]
    return np.packbits(bits, axis=2, bitorder="little")[..., 0]


@cache
def _subscale_numbers(ggml_type: GgmlType) -> tuple[Number, ...]:
    return tuple(
        {b.number.positions: b.number for b in ggml_type.layout.bits if b.bit_class == "subscale"}.values()
    )


def _subscales(sample: Sample) -> NDArray[np.uint64]:
    return np.stack([number.raw(sample.blocks) for number in _subscale_numbers(sample.tensor.type)], axis=1)


# Without an importance matrix, ggml anchors a block's scale on its extreme value, which therefore gets the
# extreme code. With one it searches for the scale, and some blocks end up off that anchor.
_ANCHORED: dict[str, Callable[[Sample], Flags]] = {
    "Q4_0": lambda sample: _codes(sample).min(axis=1) == 0,
    "Q5_0": lambda sample: _codes(sample).min(axis=1) == 0,
    "Q4_1": lambda sample: np.ptp(_codes(sample), axis=1) == 15,
    "Q5_1": lambda sample: np.ptp(_codes(sample), axis=1) == 31,
    "Q3_K": lambda sample: _subscales(sample).min(axis=1) == 0,
    # One sub-block's scale and one's minimum.
    "Q2_K": lambda sample: (_subscales(sample) == 15).sum(axis=1) >= 2,
    "Q4_K": lambda sample: (_subscales(sample) == 63).sum(axis=1) >= 2,
    "Q5_K": lambda sample: (_subscales(sample) == 63).sum(axis=1) >= 2,
}


def imatrix_mark(samples: list[Sample]) -> Mark:
    layers = [s for s in samples if layer_of(s.tensor.name) is not None and s.tensor.type.quantized]
    if needy := [s.tensor for s in layers if s.tensor.type.name in _NEEDS_IMATRIX]:
        return records.TypeNeedsImatrix(
            answer="yes", tensors=[tensor.name for tensor in needy], type=needy[0].type.name
        )
    if all(sample.tensor.type.name == "Q8_0" for sample in layers):
        return records.NoWeightedType(answer="no")
    n_blocks, n_off, marked = 0, 0, []
    for sample in layers:
        if anchored := _ANCHORED.get(sample.tensor.type.name):
            # A block whose scale is zero has no anchor. The mask drops the sign.
            live = np.all([n.raw(sample.blocks) & 0x7FFF for n in sample.tensor.type.layout.floats], axis=0)
            off = int((live & ~anchored(sample)).sum())
            n_blocks += int(live.sum())
            n_off += off
            if off:
                marked.append(sample.tensor.name)
    if n_off >= max(_MIN_UNANCHORED, _MIN_UNANCHORED_SHARE * n_blocks):
        return records.SearchedScales(answer="yes", tensors=marked, n_searched=n_off, n_blocks=n_blocks)
    none = n_blocks >= _ENOUGH_BLOCKS and n_off <= n_blocks * _MIN_UNANCHORED_SHARE / 5
    return records.SearchedScales(answer="no" if none else "unknown", n_searched=n_off, n_blocks=n_blocks)


# The float that copies a weight, but for a power of two, and its bits that BF16 has no room for.
_BF16_MARKS = {
    "F32": (0, 0xFFFF),
    "F16": (0, 7),
    "Q4_0": (0, 7),
    "Q5_0": (0, 7),
    "Q4_1": (1, 7),
    "Q5_1": (1, 7),
}


def bf16_mark(samples: list[Sample]) -> Mark:
    """Whether the weights were once BF16. The mark survives Q8_0, so it says nothing of requantizing."""
    marked, unmarked = list[Tensor](), list[Tensor]()
    for sample in samples:
        tensor = sample.tensor
        if tensor.type.name == "BF16":
            marked.append(tensor)
        elif tensor.type.name in _BF16_MARKS:
            which_float, low_bits = _BF16_MARKS[tensor.type.name]
            raw = tensor.type.layout.floats[which_float].raw(sample.blocks)
            # A constant, such as a norm of ones, fits every format.
            if len(np.unique(raw)) < 8:
                continue
            if (raw & low_bits == 0).mean() > 0.9:
                marked.append(tensor)
            else:
                unmarked.append(tensor)
    if marked:
        types = sorted({tensor.type.name for tensor in marked})
        return records.OnlyBf16Bits(answer="yes", tensors=[tensor.name for tensor in marked], types=types)
    # A weighted search or a K-quant on the way wipes the mark from scales, but not from plain floats.
    if plain := [tensor for tensor in unmarked if not tensor.type.quantized]:
        return records.MoreBitsThanBf16(answer="no", n_tensors=len(plain))
    return records.NothingKeepsMark(answer="unknown")


def _levels(sample: Sample) -> NDArray[np.intp]:
    """How many different values each run of 32 weights has."""
    ordered = np.sort(in_groups(decode(sample.tensor.type, sample.blocks), 32), axis=1)
    return np.asarray(1 + np.count_nonzero(ordered[:, 1:] != ordered[:, :-1], axis=1))


def _has_gaps(sample: Sample) -> bool | None:
    """Whether a matrix skips levels that its type offers. None if the sample can't tell."""
    kind = sample.tensor.type.name
    if kind in ("F32", "F16", "BF16"):
        levels = _levels(sample)
        return bool(levels.max() <= 16) if len(levels) >= 32 and np.median(levels) > 2 else None
    if kind not in _EVEN_STEPS:
        return None
    codes = _codes(sample)
    steps = np.diff(np.sort(in_groups(codes.view(np.int8)).astype(np.int16), axis=1), axis=1)
    # Direct quantizing makes 6% or more of the steps between a group's codes single ones, even in Q8_0.
    n_steps = np.count_nonzero(steps)
    return bool(np.count_nonzero(steps == 1) < 0.02 * n_steps) if n_steps >= _ENOUGH_STEPS else None


def quantized_up_mark(samples: list[Sample]) -> Mark:
    verdicts = [(sample, _has_gaps(sample)) for sample in samples if sample.tensor.n_rows > 1]
    if gapped := [sample for sample, verdict in verdicts if verdict]:
        most = max(int(_levels(sample).max()) for sample in gapped)
        return records.SkippedLevels(
            answer="yes", tensors=[sample.tensor.name for sample in gapped], most_levels=most
        )
    if tested := sum(verdict is not None for _, verdict in verdicts):
        return records.NoSkippedLevels(answer="no", n_tensors=tested)
    return records.NothingKeepsMark(answer="unknown")
