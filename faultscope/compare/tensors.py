"""Tensors matched by name: which differ, how, and at which bits."""

import math
from dataclasses import dataclass, field

import numpy as np
from msgspec.structs import replace

from faultscope.base.arrays import Ints
from faultscope.base.progress import progress_bar
from faultscope.compare.conversions import arithmetic, order
from faultscope.compare.conversions.records import ConversionStep
from faultscope.compare.conversions.slices import changed_slices
from faultscope.compare.layout import same_shape
from faultscope.compare.pair import LONE_BITS_PER_BYTE, Pair
from faultscope.compare.records import Change, TensorChange
from faultscope.compare.sample import BF16_ERROR, TensorPair
from faultscope.compare.strays import Strays
from faultscope.compare.values import MAX_BURST_BITS, Gap, gap_between_roundings, gap_within_type, norm_in_a
from faultscope.layout.bitmap import layer_of, role_of
from faultscope.layout.container import Tensor
from faultscope.layout.container.overlay import Changes
from faultscope.llamacpp.codec import can_decode

# Fewer differing bytes than this say too little about their cause.
_FEW_BYTES = 32
_MOST_DAMAGED_SHARE = 0.25


@dataclass
class TensorDifferences:
    tensors: list[TensorChange] = field(default_factory=list)
    flips: list[tuple[Ints, Ints]] = field(default_factory=list)
    """Addresses in A and in B."""
    numbers: dict[int, tuple[float | int, float | int]] = field(default_factory=dict)
    """By a flip's address in B, the number that it is part of in A and in B, where that was read anyway."""
    zeroed: dict[str, str] = field(default_factory=dict)
    """For tensors whose differing bytes are all zero on one side, that side."""
    stray_rows: dict[str, int] = field(default_factory=dict)
    """For tensors that are overwritten and also rounded differently, the first row that is overwritten."""
    steps: list[ConversionStep] = field(default_factory=list)
    """What a converter did to the tensors that are `explained_by` it."""

    def having(self, *changes: Change) -> list[TensorChange]:
        """Those that no converter's step explains."""
        return [tensor for tensor in self.tensors if tensor.change in changes and not tensor.explained_by]

    def named(self, *changes: Change) -> list[str]:
        return [tensor.name for tensor in self.having(*changes)]


def compare_tensors(files: Pair, *, read_values: bool) -> TensorDifferences:
    comparer = _Comparer(files)
    names = files.a.by_name | files.b.by_name
    with progress_bar("comparing tensors", total=sum(t.n_bytes for t in names.values()), unit="B") as bar:
        for name, either in names.items():
            comparer.compare(name, read_values=read_values)
            bar.update(either.n_bytes)
    comparer.judge_gaps()
    comparer.found.tensors = [comparer.changes[name] for name in names if name in comparer.changes]
    return comparer.found


class _Comparer:
    """Compares tensors one by one. Gaps within one type are judged together: a slight one can't be alone."""

    def __init__(self, files: Pair) -> None:
        self.found = TensorDifferences()
        self.changes: dict[str, TensorChange] = {}
        self._files = files
        self._waiting: list[tuple[TensorPair, Gap]] = []
        self._n_listed = 0

    def compare(self, name: str, *, read_values: bool) -> None:
        ours, theirs = self._files.a.by_name.get(name), self._files.b.by_name.get(name)
        declared = _declared_change(ours, theirs)
        if declared:
            self.changes[name] = _record(name, ours, theirs, declared)
        if not (read_values and ours and theirs) or declared == "incomplete":
            return
        pair = TensorPair(self._files.a, ours, self._files.b, theirs)
        if declared and not pair.decodable:
            if declared == "retyped" and not all(map(can_decode, pair.types)):
                self.changes[name] = _record(name, ours, theirs, "undecoded")
            return
        if declared == "reshaped":
            if step := order.transposed(pair):
                self._explain(name, [step])
        elif declared == "retyped":
            self._across_types(pair)
        elif ours.type.known:
            self._within_type(pair)
        else:
            self._as_bytes(pair)

    def _note(self, pair: TensorPair, change: Change, gap: Gap, size: float | None) -> None:
        """Record a change with what the gap has measured. `size` is the norm of A's tensor."""
        record = _record(pair.ours.name, pair.ours, pair.theirs, change)
        if pair.ours.type == pair.theirs.type:
            record = replace(
                record, blocks=pair.ours.n_blocks, differing_blocks=gap.n_blocks, differing_bits=gap.n_bits
            )
        if gap.n_decoded:
            record = replace(
                record,
                max_error=gap.max_error,
                rms_error=math.sqrt(gap.squared_error / pair.ours.n_weights),
                relative_error=math.sqrt(gap.squared_error) / size if size else None,
            )
        self.changes[record.name] = record

    def _explain(self, name: str, steps: list[ConversionStep]) -> None:
        if steps:
            self.found.steps += steps
            self.changes[name] = replace(self.changes[name], explained_by=steps[0].kind)

    def _across_types(self, pair: TensorPair) -> None:
        gap, strays = gap_between_roundings(self._files, pair)
        size, steps = norm_in_a(pair, gap), _steps_between_values(pair, gap)
        quantized = any(kind.quantized for kind in pair.types)
        rounded = gap.same_origin if quantized else _plausible_rounding(gap, pair.ours, size)
        change: Change = "retyped" if rounded and not steps else "different"
        # Damage may hit the sample too. Training leaves no group far off, or else changes most of them.
        damaged = strays.share > 0 if rounded else strays.resized and strays.share < _MOST_DAMAGED_SHARE
        if damaged and not steps:
            change = self._overwritten(pair, strays)
        self._note(pair, change, gap, size)
        self._explain(pair.ours.name, steps)

    def _overwritten(self, pair: TensorPair, strays: Strays) -> Change:
        self.found.stray_rows[pair.ours.name] = strays.first_row or 0
        if len(strays.zeroed) == 1:
            self.found.zeroed[pair.ours.name] = min(strays.zeroed)
        return "overwritten"

    def _within_type(self, pair: TensorPair) -> None:
        known_bits = _known_bits(self._files, pair)
        if known_bits is not None and not len(known_bits):
            return
        gap = gap_within_type(pair, known_bits, self._n_listed)
        if not gap.n_bits:
            return
        steps = []
        if not _is_slight(gap, pair.ours):
            steps = _steps_between_values(pair, gap)
            gap.drop_samples()
        if steps:
            self._note(pair, "different", gap, norm_in_a(pair, gap))
            self._explain(pair.ours.name, steps)
        else:
            self._n_listed += sum(map(len, gap.positions))
            self._waiting.append((pair, gap))

    def _as_bytes(self, pair: TensorPair) -> None:
        """Compare tensors of an unknown type. Their sizes are guesses, so only the shorter span counts."""
        a, ours, b, theirs = pair
        n_bytes = min(ours.n_bytes_present, theirs.n_bytes_present)
        pieces = zip(
            a.chunks(ours.byte_offset, ours.byte_offset + n_bytes),
            b.chunks(theirs.byte_offset, theirs.byte_offset + n_bytes),
            strict=True,
        )
        n_bits, start, found = 0, 0, []
        for left, right in pieces:
            changes = Changes.between(left, right, start)
            n_bits += changes.n_bits
            if n_bits < _FEW_BYTES:
                found.append(changes.bits)
            start += len(left)
        if not n_bits:
            return
        if n_bits < _FEW_BYTES:
            bits = np.concatenate(found)
            self.found.flips.append((8 * ours.byte_offset + bits, 8 * theirs.byte_offset + bits))
        record = _record(ours.name, ours, theirs, "flipped" if n_bits < _FEW_BYTES else "undecoded")
        self.changes[ours.name] = replace(record, differing_bits=n_bits)

    def judge_gaps(self) -> None:
        flipped = _flipped([(pair.ours, gap) for pair, gap in self._waiting])
        for pair, gap in self._waiting:
            if pair.ours.name in flipped:
                # The norm takes a pass over the whole tensor, which a few flipped bits don't deserve.
                self._note(pair, "flipped", gap, None)
                if sum(map(len, gap.positions)) == gap.n_bits:
                    self._list_flips(pair, gap)
            elif pair.decodable:
                self._judge_values(pair, gap)
            else:
                self._note(pair, "undecoded", gap, None)

    def _list_flips(self, pair: TensorPair, gap: Gap) -> None:
        positions = np.concatenate(gap.positions)
        in_a, in_b = _addresses(pair.ours, positions), _addresses(pair.theirs, positions)
        self.found.flips.append((in_a, in_b))
        self.found.numbers.update(zip(in_b[: len(gap.numbers)].tolist(), gap.numbers, strict=True))

    def _judge_values(self, pair: TensorPair, gap: Gap) -> None:
        tensor, size = pair.ours, norm_in_a(pair, gap)
        zeroed = gap.zero_in_a or gap.zero_in_b
        # Light training moves some weights a little, while bytes from elsewhere move some a long way.
        abrupt = not gap.max_error < size / math.sqrt(tensor.n_weights)
        change: Change = "different"
        if zeroed and not gap.same_origin:
            change = "overwritten"
        elif _plausible_rounding(gap, tensor, size):
            _, strays = gap_between_roundings(self._files, pair)
            change = self._overwritten(pair, strays) if strays.share else "rounded"
        elif (abrupt and gap.n_blocks < tensor.n_blocks / 2) or pair.a.problems or pair.b.problems:
            change = "overwritten"
        if change == "overwritten" and zeroed:
            self.found.zeroed[tensor.name] = "A" if gap.zero_in_a else "B"
        self._note(pair, change, gap, size)


def _declared_change(ours: Tensor | None, theirs: Tensor | None) -> Change | None:
    if ours is None or theirs is None:
        return "only_a" if ours else "only_b"
    if not same_shape(ours, theirs):
        return "reshaped"
    if ours.type != theirs.type:
        return "retyped"
    return "incomplete" if ours.type.known and ours.n_bytes_present != theirs.n_bytes_present else None


def _record(name: str, ours: Tensor | None, theirs: Tensor | None, change: Change) -> TensorChange:
    return TensorChange(
        name=name,
        role=role_of(name),
        layer=layer_of(name),
        change=change,
        type_a=ours.type.name if ours else None,
        type_b=theirs.type.name if theirs else None,
        shape_a=ours.shape if ours else None,
        shape_b=theirs.shape if theirs else None,
        bytes_a=ours.n_bytes if ours else 0,
        bytes_b=theirs.n_bytes if theirs else 0,
    )


def _steps_between_values(pair: TensorPair, gap: Gap) -> list[ConversionStep]:
    """The converter's steps that account for the whole difference of two tensors of one shape, if any do."""
    samples = gap.samples
    if samples is None:
        return []
    retyped = pair.ours.type != pair.theirs.type
    widespread = retyped or gap.n_blocks >= pair.ours.n_blocks / 2
    if retyped and (overflowed := arithmetic.overflowed(pair, gap)):
        return [overflowed]
    if widespread and (step := arithmetic.shifted(pair, samples) or arithmetic.rescaled(pair, samples)):
        return [step]
    # Doubling or negating can change one bit of every number, but moving weights can't.
    if gap.lone_bits:
        return []
    if slices := changed_slices(pair, gap, widespread=widespread):
        return list(slices)
    if gap.same_origin:
        return []
    moved = order.transposed(pair) or order.permuted(pair, samples)
    return [moved] if moved else []


def _known_bits(files: Pair, pair: TensorPair) -> Ints | None:
    """What the scan of both files found within a tensor's whole blocks, counted from its start."""
    ours, theirs = pair.ours, pair.theirs
    if files.bits is None or (ours.byte_offset, ours.big_endian) != (theirs.byte_offset, theirs.big_endian):
        return None
    start, n_bits = 8 * ours.byte_offset, 8 * ours.n_blocks * ours.type.layout.n_bytes
    if not n_bits:
        return files.bits[:0]
    first, last = np.searchsorted(files.bits, (start, start + n_bits))
    return files.bits[first:last] - start


def _plausible_rounding(gap: Gap, tensor: Tensor, size: float) -> bool:
    """Whether rounding explains a gap. Vectors are never quantized, so they move no further than in BF16."""
    return gap.same_origin and (tensor.n_rows > 1 or math.sqrt(gap.squared_error) <= BF16_ERROR * size)


def _is_slight(gap: Gap, tensor: Tensor) -> bool:
    """Whether so little differs that only the rest of the file can tell a flip from a rounding."""
    return gap.n_bytes < _FEW_BYTES and (gap.n_bytes <= tensor.n_bytes // 4 or gap.n_bits == gap.n_bytes)


def _looks_flipped(gap: Gap, tensor: Tensor) -> bool:
    if gap.lone_bits and gap.n_bytes <= tensor.n_bytes / 4:
        return True
    return not gap.same_origin and gap.n_bits <= MAX_BURST_BITS and gap.n_blocks < tensor.n_blocks / 2


def _flipped(gaps: list[tuple[Tensor, Gap]]) -> set[str]:
    """The tensors whose differences are flipped bits. Slight ones are judged together.

    Two builds of one quantizer, or a source stored in F16 and in F32, round a block here and there
    differently. That keeps the order of the weights and changes several bits of a byte; flips do neither.
    """
    if all(gap.lone_bits for _, gap in gaps):
        return {tensor.name for tensor, gap in gaps if _is_slight(gap, tensor) or _looks_flipped(gap, tensor)}
    flipped, slight = set[str](), set[str]()
    slight_and_orderly: dict[str, Gap] = {}
    sparse_and_orderly: list[Gap] = []
    for tensor, gap in gaps:
        if _is_slight(gap, tensor):
            slight.add(tensor.name)
            if gap.same_origin and tensor.n_rows > 1:
                slight_and_orderly[tensor.name] = gap
        elif _looks_flipped(gap, tensor):
            flipped.add(tensor.name)
        elif gap.same_origin and gap.n_blocks < tensor.n_blocks / 10:
            sparse_and_orderly.append(gap)
    orderly = [*slight_and_orderly.values(), *sparse_and_orderly]
    n_bytes, n_bits = sum(gap.n_bytes for gap in orderly), sum(gap.n_bits for gap in orderly)
    rounding = n_bytes >= _FEW_BYTES and n_bits > LONE_BITS_PER_BYTE * n_bytes
    if rounding and (sparse_and_orderly or len(slight_and_orderly) > 0.9 * len(slight)):
        slight -= slight_and_orderly.keys()
    return flipped | slight


def _addresses(tensor: Tensor, positions: Ints) -> Ints:
    if tensor.big_endian:
        layout = tensor.type.layout
        byte = positions // 8 % layout.n_bytes
        positions = positions + 8 * (np.array(layout.byte_swap)[byte] - byte)
    return 8 * tensor.byte_offset + positions
