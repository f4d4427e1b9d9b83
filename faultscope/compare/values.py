"""How far two tensors of one name are apart, and what kind of change that looks like."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from faultscope.compare.records import Change
from faultscope.compare.sample import GROUP, Floats, readable, same_origin, sample_values
from faultscope.compare.scan import FEW_BITS, LONE_BITS_PER_BYTE, Bits, set_bits
from faultscope.container import Model, Tensor
from faultscope.llamacpp.codec import decode

_PIECE_WEIGHTS = 1 << 18
_UNIT = 256
"""Weights are fetched around a change in units that hold whole blocks of every type."""
_SAMPLE_WEIGHTS = 1 << 15
_MAX_BURST_BITS = 512
_BF16_ERROR = 2.0**-8
# Fewer differing bytes than this say too little about their cause.
FEW_BYTES = 32

Blocks = NDArray[np.uint8]


@dataclass
class Gap:
    """Totals over one pair of tensors, filled in piece by piece. Bytes are counted only within one type."""

    n_blocks: int = 0
    n_bytes: int = 0
    n_bits: int = 0
    n_zeroed: tuple[int, int] = (0, 0)
    """The differing bytes that are zero in A, and in B."""
    squared_error: float = 0.0
    max_error: float = 0.0
    squared_size: float = 0.0
    """Of A's weights, over the `n_decoded` blocks that were decoded."""
    n_decoded: int = 0
    same_origin: bool = False
    """Whether a sample of the differing weights can be two roundings of the same ones."""
    positions: list[Bits] = field(default_factory=list)
    """The differing bits, counted through little-endian blocks, unless there were more than asked for."""

    def add_error(self, ours: Floats, theirs: Floats) -> None:
        with np.errstate(all="ignore"):
            error = ours.ravel() - theirs.ravel()
        self.squared_error += _sum_of_squares(error)
        self.squared_size += _sum_of_squares(ours.ravel())
        self.n_decoded += len(ours)
        self.max_error = float(np.maximum(self.max_error, np.abs(error, out=error).max(initial=0)))


def _sum_of_squares(values: Floats) -> float:
    """In short runs of single precision, which is much faster, unless that overflows."""
    runs = values.reshape(-1, math.gcd(values.size, _UNIT))
    with np.errstate(all="ignore"):
        total = float(np.einsum("ij,ij->i", runs, runs).sum(dtype=np.float64))
        return total if 0 < total < math.inf else float(np.einsum("i,i", values, values, dtype=np.float64))


def _pieces(tensor: Tensor, n_weights: int) -> Iterator[tuple[int, int]]:
    """First blocks and counts that cover a tensor's first weights."""
    per_block = tensor.type.layout.n_weights
    for first in range(0, n_weights, _PIECE_WEIGHTS):
        yield first // per_block, min(_PIECE_WEIGHTS, n_weights - first) // per_block


def _decoded(model: Model, tensor: Tensor) -> Iterator[Floats]:
    for first, count in _pieces(tensor, tensor.n_weights):
        yield decode(tensor.type, model.read_blocks(tensor, first, count))


def norm(model: Model, tensor: Tensor, gap: Gap) -> float:
    if gap.n_decoded == tensor.n_blocks:
        return math.sqrt(gap.squared_size)
    return math.sqrt(sum(_sum_of_squares(piece.ravel()) for piece in _decoded(model, tensor)))


def gap_across_types(a: Model, ours: Tensor, b: Model, theirs: Tensor) -> Gap:
    gap = Gap(
        same_origin=same_origin(sample_values(a, ours), sample_values(b, theirs), (ours.type, theirs.type))
    )
    for x, y in zip(_decoded(a, ours), _decoded(b, theirs), strict=True):
        gap.add_error(x, y)
    return gap


def _unequal_pieces(
    a: Model, ours: Tensor, b: Model, theirs: Tensor, hints: Bits | None
) -> Iterator[tuple[NDArray[np.int64], Blocks, Blocks]]:
    """Block numbers and both sides' blocks, of at least every block that differs."""
    layout = ours.type.layout
    if hints is not None and len(hints) < FEW_BITS:
        per_unit = _UNIT // layout.n_weights
        firsts = (np.unique(hints // (8 * layout.n_bytes * per_unit)) * per_unit).tolist()
        if firsts:
            x, y = (
                [m.read_blocks(t, first, per_unit) for first in firsts] for m, t in ((a, ours), (b, theirs))
            )
            numbers = [np.arange(first, first + len(part)) for first, part in zip(firsts, x, strict=True)]
            yield np.concatenate(numbers), np.concatenate(x), np.concatenate(y)
        return
    for first, count in _pieces(ours, min(ours.n_blocks, theirs.n_blocks) * layout.n_weights):
        left, right = a.read_blocks(ours, first, count), b.read_blocks(theirs, first, count)
        if not np.array_equal(left, right):
            yield np.arange(first, first + count), left, right


def gap_within_type(
    a: Model, ours: Tensor, b: Model, theirs: Tensor, hints: Bits | None, max_bits: int
) -> Gap:
    """`hints` are the differing bits from the tensor's start, where they are known already."""
    gap, kind, block_bits = Gap(), ours.type, 8 * ours.type.layout.n_bytes
    decodable = readable(ours) and readable(theirs)
    per_group = max(GROUP // kind.layout.n_weights, 1)
    per_piece = max(_SAMPLE_WEIGHTS // math.ceil(max(ours.n_weights, 1) / _PIECE_WEIGHTS), 2 * _UNIT)
    samples: list[tuple[Floats, Floats]] = []
    for numbers, left, right in _unequal_pieces(a, ours, b, theirs, hints):
        changed = left ^ right
        mask = changed != 0
        rows = np.flatnonzero(mask.any(axis=1))
        gap.n_blocks += len(rows)
        gap.n_bytes += int(np.count_nonzero(mask))
        gap.n_bits += int(np.bitwise_count(changed).sum())
        in_a, in_b = (int(np.count_nonzero(mask & (side == 0))) for side in (left, right))
        gap.n_zeroed = gap.n_zeroed[0] + in_a, gap.n_zeroed[1] + in_b
        if gap.n_bits <= max_bits and (gap.n_bits <= _MAX_BURST_BITS or gap.n_bits <= 1.5 * gap.n_bytes):
            row, position = np.divmod(set_bits(changed.ravel()), block_bits)
            gap.positions.append(numbers[row] * block_bits + position)
        if decodable:
            chosen = rows if len(rows) < len(left) / 4 else slice(None)
            gap.add_error(decode(kind, left[chosen]), decode(kind, right[chosen]))
            step = math.ceil(len(rows) * per_group * kind.layout.n_weights / per_piece)
            around = (
                np.unique(rows[::step] // per_group)[:, None] * per_group + np.arange(per_group)
            ).ravel()
            around = around[around < len(left)]
            samples.append((decode(kind, left[around]).ravel(), decode(kind, right[around]).ravel()))
    if samples:
        x, y = map(np.concatenate, zip(*samples, strict=True))
        gap.same_origin = same_origin(x, y, (kind, kind))
    return gap


def is_slight(gap: Gap, tensor: Tensor) -> bool:
    """Whether so little differs that only the rest of the file can tell a flip from a rounding."""
    return gap.n_bytes < FEW_BYTES and (gap.n_bytes <= tensor.n_bytes // 4 or gap.n_bits == gap.n_bytes)


def plausible_rounding(gap: Gap, tensor: Tensor, size: float) -> bool:
    """Vectors are never quantized, so rounding moves them no further than BF16 does."""
    return gap.same_origin and (tensor.n_rows > 1 or math.sqrt(gap.squared_error) <= _BF16_ERROR * size)


def looks_flipped(gap: Gap, tensor: Tensor) -> bool:
    if gap.n_bits <= LONE_BITS_PER_BYTE * gap.n_bytes and gap.n_bytes <= tensor.n_bytes / 4:
        return True
    return not gap.same_origin and gap.n_bits <= _MAX_BURST_BITS and gap.n_blocks < tensor.n_blocks / 2


def nature(gap: Gap, tensor: Tensor, size: float) -> Change:
    """What a change within one type that is not a matter of flipped bits is. `size` is the norm in A."""
    if max(gap.n_zeroed) == gap.n_bytes and not gap.same_origin:
        return "overwritten"
    if plausible_rounding(gap, tensor, size):
        return "rounded"
    return "overwritten" if gap.n_blocks < tensor.n_blocks / 2 else "different"
