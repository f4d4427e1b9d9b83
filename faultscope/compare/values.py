"""How far the values of two tensors of one name are apart."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Bytes, Ints, Singles
from faultscope.compare.pair import LONE_BITS_PER_BYTE, MAX_FLIPS, MAX_LOCATED, Pair
from faultscope.compare.sample import GROUP, TensorPair, same_origin, sample_values
from faultscope.compare.strays import Strays, StraySearch
from faultscope.layout.container import Model, Tensor
from faultscope.layout.container.overlay import Changes
from faultscope.layout.quants import GgmlType
from faultscope.llamacpp.codec import decode

MAX_BURST_BITS = 512
PIECE_WEIGHTS = 1 << 18
_RUN_WEIGHTS = 4096
_SAMPLE_WEIGHTS = 1 << 15
_LEAST_SAMPLE_WEIGHTS = 512
# Fetching one group costs about as much as comparing this many bytes.
_BYTES_A_FETCH = 8192

Samples = tuple[Singles, Singles]
"""The same weights in A and in B."""


@dataclass
class Gap:
    """Totals over one pair of tensors, filled in piece by piece. Bytes are counted only within one type."""

    types: tuple[GgmlType, GgmlType]
    n_blocks: int = 0
    n_bytes: int = 0
    n_bits: int = 0
    zero_in_a: bool = True
    """Whether every differing byte is zero in A."""
    zero_in_b: bool = True
    squared_error: float = 0.0
    max_error: float = 0.0
    squared_size: float = 0.0
    """Of A's weights, over the `n_decoded` blocks that were decoded."""
    n_decoded: int = 0
    samples: Samples | None = None
    """Of the differing weights, until `drop_samples`."""
    positions: list[Ints] = field(default_factory=list)
    """The differing bits, counted through little-endian blocks, unless there are too many."""
    numbers: list[tuple[float | int, float | int]] = field(default_factory=list)
    """For the first of those, the stored number that the bit is part of, in A and in B."""

    @cached_property
    def same_origin(self) -> bool:
        """Whether the samples can be two roundings of the same weights."""
        return self.samples is not None and same_origin(*self.samples, self.types)

    def drop_samples(self) -> None:
        """Free the samples and keep what they show. A model's samples together would take much memory."""
        self.same_origin, self.samples = self.same_origin, None

    @property
    def lone_bits(self) -> bool:
        """Whether the differing bits seldom share a byte, as flips do."""
        return 0 < self.n_bits <= LONE_BITS_PER_BYTE * self.n_bytes

    def add_error(self, ours: Singles, theirs: Singles) -> None:
        """Add the differences of decoded blocks to the totals. It overwrites `theirs`."""
        with np.errstate(all="ignore"):
            error = np.subtract(theirs.ravel(), ours.ravel(), out=theirs.ravel())
        self.squared_error += _sum_of_squares(error)
        self.squared_size += _sum_of_squares(ours.ravel())
        self.n_decoded += len(ours)
        self.max_error = float(np.max([self.max_error, error.max(initial=0), abs(error.min(initial=0))]))

    def add_bytes(self, ours: Bytes, theirs: Bytes, changed: Bytes) -> None:
        self.n_bytes += int(np.count_nonzero(changed))
        self.n_bits += int(np.bitwise_count(changed).sum(dtype=np.uint32))
        self.zero_in_a = self.zero_in_a and not np.logical_and(changed, ours).any()
        self.zero_in_b = self.zero_in_b and not np.logical_and(changed, theirs).any()


def _sum_of_squares(values: Singles) -> float:
    """Sum the squares in short runs of single precision, which is much faster, unless that overflows."""
    runs = values.reshape(-1, math.gcd(values.size, _RUN_WEIGHTS))
    with np.errstate(all="ignore"):
        total = float(np.vecdot(runs, runs).sum(dtype=np.float64))
        return total if 0 < total < math.inf else float(np.einsum("i,i", values, values, dtype=np.float64))


def _pieces(tensor: Tensor, n_weights: int) -> Iterator[tuple[int, int]]:
    """First blocks and counts that cover a tensor's first weights."""
    per_block = tensor.type.layout.n_weights
    for first in range(0, n_weights, PIECE_WEIGHTS):
        yield first // per_block, min(PIECE_WEIGHTS, n_weights - first) // per_block


def _decoded(model: Model, tensor: Tensor) -> Iterator[Singles]:
    for first, count in _pieces(tensor, tensor.n_weights):
        yield decode(tensor.type, model.read_blocks(tensor, first, count))


def decoded_pieces(pair: TensorPair) -> Iterator[tuple[Singles, Singles]]:
    return zip(_decoded(pair.a, pair.ours), _decoded(pair.b, pair.theirs), strict=True)


def norm_in_a(pair: TensorPair, gap: Gap) -> float:
    if gap.n_decoded == pair.ours.n_blocks:
        return math.sqrt(gap.squared_size)
    return math.sqrt(sum(_sum_of_squares(piece.ravel()) for piece in _decoded(pair.a, pair.ours)))


def gap_between_roundings(files: Pair, pair: TensorPair) -> tuple[Gap, Strays]:
    """Measure the gap between tensors of any types, by decoding all of both."""
    samples = sample_values(pair.a, pair.ours), sample_values(pair.b, pair.theirs)
    gap, search = Gap(pair.types, samples=samples), StraySearch(pair.ours, pair.theirs.type, samples)
    for ours, theirs in decoded_pieces(pair):
        search.add(ours, theirs)
        gap.add_error(ours, theirs)
    return gap, search.result(lambda: files.may_be_weighted)


def _unequal_pieces(
    pair: TensorPair, known_bits: Ints | None, group_blocks: int
) -> Iterator[tuple[NDArray[np.int64], Bytes, Bytes]]:
    """Block indices and both sides' blocks, of at least every group that differs."""
    a, ours, b, theirs = pair
    layout = ours.type.layout
    if (
        known_bits is not None
        and len(known_bits) <= 8 + ours.n_bytes / _BYTES_A_FETCH
        and not ours.big_endian
    ):
        group_bits = 8 * layout.n_bytes * group_blocks
        groups, fetched_as = np.unique(known_bits // group_bits, return_inverse=True)
        firsts = groups * group_blocks
        left = np.concatenate([a.read_blocks(ours, first, group_blocks) for first in firsts.tolist()])
        right, flipped = left.copy(), fetched_as * group_bits + known_bits % group_bits
        np.bitwise_xor.at(right.reshape(-1), flipped // 8, (1 << flipped % 8).astype(np.uint8))
        yield np.add.outer(firsts, range(group_blocks)).ravel(), left, right
        return
    for first, count in _pieces(ours, min(ours.n_blocks, theirs.n_blocks) * layout.n_weights):
        left, right = a.read_blocks(ours, first, count), b.read_blocks(theirs, first, count)
        if not np.array_equal(left, right):
            yield np.arange(first, first + count), left, right


def gap_within_type(pair: TensorPair, known_bits: Ints | None, n_listed: int) -> Gap:
    """Measure the gap between tensors of one type, decoding only what differs.

    `known_bits` count from the tensor's start. `n_listed` bits of other tensors have positions already.
    """
    gap, kind, decodable = Gap(pair.types), pair.ours.type, pair.decodable
    # Floats are decoded in groups of adjacent ones, whose order tells a rounding from another change.
    group_blocks = math.gcd(max(GROUP // kind.layout.n_weights, 1), pair.ours.n_blocks, pair.theirs.n_blocks)
    group_weights = group_blocks * kind.layout.n_weights
    n_pieces = math.ceil(max(pair.ours.n_weights, 1) / PIECE_WEIGHTS)
    weights_to_sample = max(_SAMPLE_WEIGHTS // n_pieces, _LEAST_SAMPLE_WEIGHTS)
    sampled_a, sampled_b = [], []
    for block_indices, left, right in _unequal_pieces(pair, known_bits, group_blocks):
        changed = left ^ right
        differing = _nonzero_rows(changed)
        gap.n_blocks += int(np.count_nonzero(differing))
        gap.add_bytes(left, right, changed)
        may_be_flips = gap.n_bits <= max(MAX_BURST_BITS, 1.5 * gap.n_bytes)
        if may_be_flips and n_listed + gap.n_bits <= MAX_FLIPS:
            rows, places = np.divmod(Changes.of_xor(changed.ravel(), 0).bits, 8 * kind.layout.n_bytes)
            gap.positions.append(block_indices[rows] * 8 * kind.layout.n_bytes + places)
            if n_listed + gap.n_bits <= MAX_LOCATED:
                for row, place in zip(rows.tolist(), places.tolist(), strict=True):
                    number = kind.layout.bits[place].number
                    gap.numbers.append((number.value(left[row]), number.value(right[row])))
        if not decodable:
            continue
        groups = np.flatnonzero(_nonzero_rows(differing.reshape(-1, group_blocks)))
        if len(groups) * group_blocks < len(left) / 4:
            left, right = (side.reshape(-1, group_blocks * side.shape[1])[groups] for side in (left, right))
            groups = np.arange(len(groups))
        ours, theirs = decode(kind, left), decode(kind, right)
        chosen = groups[:: math.ceil(len(groups) * group_weights / weights_to_sample)]
        sampled_a.append(ours.reshape(-1, group_weights)[chosen].ravel())
        sampled_b.append(theirs.reshape(-1, group_weights)[chosen].ravel())
        gap.add_error(ours, theirs)
    if sampled_a:
        gap.samples = np.concatenate(sampled_a), np.concatenate(sampled_b)
    return gap


def _nonzero_rows(table: NDArray[np.uint8 | np.bool_]) -> NDArray[np.bool_]:
    """Flag the rows that aren't all zero. They are compared as strings, since `any` is slow on short rows."""
    return np.asarray(table.view(f"S{table.shape[1]}")[:, 0] != b"")
