"""Tensors matched by name: which differ, how, and at which bits."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from faultscope.bitmap import layer_of, role_of
from faultscope.compare import values
from faultscope.compare.layout import is_copy, same_shape
from faultscope.compare.records import Change, TensorChange
from faultscope.compare.sample import readable
from faultscope.compare.scan import LONE_BITS_PER_BYTE, MAX_FLIPS, Bits, Pair, set_bits
from faultscope.compare.values import Gap
from faultscope.container import Tensor
from faultscope.progress import progress_bar


@dataclass
class Changes:
    tensors: list[TensorChange] = field(default_factory=list)
    flips: list[tuple[Bits, Bits]] = field(default_factory=list)
    """Addresses in A and in B."""
    zeroed: dict[str, str] = field(default_factory=dict)
    """For tensors whose differing bytes are all zero on one side, that side."""

    def named(self, *changes: Change) -> list[str]:
        return [tensor.name for tensor in self.tensors if tensor.change in changes]


def _record(
    name: str, ours: Tensor | None, theirs: Tensor | None, change: Change, **facts: Any
) -> TensorChange:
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
        **facts,
    )


def _declared_change(ours: Tensor | None, theirs: Tensor | None) -> Change | None:
    if ours is None or theirs is None:
        return "only_a" if ours else "only_b"
    if not same_shape(ours, theirs):
        return "reshaped"
    if ours.type != theirs.type:
        return "retyped"
    return "incomplete" if ours.type.known and ours.n_bytes_present != theirs.n_bytes_present else None


def compare_tensors(pair: Pair, *, read_values: bool) -> Changes:
    a, b = pair.a, pair.b
    changes, found = Changes(), dict[str, TensorChange]()
    gaps: dict[str, Gap] = {}
    names = a.by_name | b.by_name
    room = MAX_FLIPS
    with progress_bar("comparing tensors", total=sum(t.n_bytes for t in names.values()), unit="B") as bar:
        for name, either in names.items():
            ours, theirs = a.by_name.get(name), b.by_name.get(name)
            declared = _declared_change(ours, theirs)
            if not (read_values and ours and theirs) or declared not in (None, "retyped"):
                if declared:
                    found[name] = _record(name, ours, theirs, declared)
            elif declared:
                found[name] = _across_types(pair, ours, theirs)
            elif not ours.type.known:
                if change := _undecoded(pair, ours, theirs, changes):
                    found[name] = change
            elif (hints := _hints(pair, ours, theirs)) is None or len(hints):
                gap = values.gap_within_type(a, ours, b, theirs, hints, room)
                room -= sum(map(len, gap.positions))
                if gap.n_bits:
                    gaps[name] = gap
            bar.update(either.n_bytes)
    flipped = _flipped(pair, gaps)
    for name, gap in gaps.items():
        found[name] = _within_type(pair, name, gap, changes, flipped=name in flipped)
    changes.tensors = [found[name] for name in names if name in found]
    return changes


def _hints(pair: Pair, ours: Tensor, theirs: Tensor) -> Bits | None:
    """What the scan of both files found within a tensor, counted from its start."""
    if pair.bits is None or (ours.byte_offset, ours.big_endian) != (theirs.byte_offset, theirs.big_endian):
        return None
    start = 8 * ours.byte_offset
    n_bytes = ours.n_blocks * ours.type.layout.n_bytes if ours.type.known else ours.n_bytes_present
    if not n_bytes:
        return pair.bits[:0]
    first, last = np.searchsorted(pair.bits, (start, start + 8 * n_bytes))
    return pair.bits[first:last] - start


def _errors(gap: Gap, tensor: Tensor, size: float | None) -> dict[str, float | None]:
    return {
        "max_error": gap.max_error,
        "rms_error": math.sqrt(gap.squared_error / tensor.n_weights),
        "relative_error": math.sqrt(gap.squared_error) / size if size else None,
    }


def _across_types(pair: Pair, ours: Tensor, theirs: Tensor) -> TensorChange:
    if not (readable(ours) and readable(theirs)):
        return _record(ours.name, ours, theirs, "retyped")
    gap = values.gap_across_types(pair.a, ours, pair.b, theirs)
    size = values.norm(pair.a, ours, gap)
    quantized = ours.type.quantized or theirs.type.quantized
    same = gap.same_origin if quantized else values.plausible_rounding(gap, ours, size)
    return _record(ours.name, ours, theirs, "retyped" if same else "different", **_errors(gap, ours, size))


def _undecoded(pair: Pair, ours: Tensor, theirs: Tensor, changes: Changes) -> TensorChange | None:
    """An unknown type is sized by the gap to the next tensor, so only the shorter span is compared."""
    if is_copy(pair.a, ours, pair.b, theirs):
        return None
    n_bytes = min(ours.n_bytes_present, theirs.n_bytes_present)
    pieces = (
        model.chunks(t.byte_offset, t.byte_offset + n_bytes)
        for model, t in ((pair.a, ours), (pair.b, theirs))
    )
    n_bits, start, found = 0, 0, []
    for left, right in zip(*pieces, strict=True):
        changed = np.frombuffer(left, np.uint8) ^ np.frombuffer(right, np.uint8)
        n_bits += int(np.bitwise_count(changed).sum())
        if n_bits < values.FEW_BYTES:
            found.append(8 * start + set_bits(changed))
        start += len(left)
    if not n_bits:
        return None
    if n_bits < values.FEW_BYTES:
        bits = np.concatenate(found)
        changes.flips.append((8 * ours.byte_offset + bits, 8 * theirs.byte_offset + bits))
    change: Change = "flipped" if n_bits < values.FEW_BYTES else "undecoded"
    return _record(ours.name, ours, theirs, change, differing_bits=n_bits)


def _flipped(pair: Pair, gaps: dict[str, Gap]) -> set[str]:
    """The tensors whose differences are flipped bits. Slight ones are judged together.

    Two builds of one quantizer, or a source stored in F16 and in F32, round a block here and there
    differently. That keeps the order of the weights and changes several bits of a byte; flips do neither.
    """
    tensors = pair.a.by_name
    slight = {name: gap for name, gap in gaps.items() if values.is_slight(gap, tensors[name])}
    flipped = {n for n, gap in gaps.items() if n not in slight and values.looks_flipped(gap, tensors[n])}
    orderly = {name: gap for name, gap in slight.items() if gap.same_origin and tensors[name].n_rows > 1}
    sparse = [
        gap
        for name, gap in gaps.items()
        if name not in slight and name not in flipped and gap.same_origin
        if gap.n_blocks < tensors[name].n_blocks / 10
    ]
    pool = [*orderly.values(), *sparse]
    n_bytes, n_bits = sum(gap.n_bytes for gap in pool), sum(gap.n_bits for gap in pool)
    rounding = n_bytes >= values.FEW_BYTES and n_bits > LONE_BITS_PER_BYTE * n_bytes
    if rounding and (sparse or len(orderly) > 0.9 * len(slight)):
        return flipped | (slight.keys() - orderly.keys())
    return flipped | slight.keys()


def _within_type(pair: Pair, name: str, gap: Gap, changes: Changes, *, flipped: bool) -> TensorChange:
    ours, theirs = pair.a.by_name[name], pair.b.by_name[name]
    decodable = readable(ours) and readable(theirs)
    # The norm takes a pass over the whole tensor, which a few flipped bits don't deserve.
    size = values.norm(pair.a, ours, gap) if decodable and not flipped else None
    change: Change = "flipped" if flipped else "undecoded" if size is None else values.nature(gap, ours, size)
    if change == "different" and (pair.a.problems or pair.b.problems):
        change = "overwritten"
    if flipped and sum(map(len, gap.positions)) == gap.n_bits:
        positions = np.concatenate(gap.positions)
        changes.flips.append((_addresses(ours, positions), _addresses(theirs, positions)))
    if change == "overwritten" and gap.n_bytes in gap.n_zeroed:
        changes.zeroed[name] = "AB"[gap.n_zeroed.index(gap.n_bytes)]
    counts = {"blocks": ours.n_blocks, "differing_blocks": gap.n_blocks, "differing_bits": gap.n_bits}
    return _record(name, ours, theirs, change, **counts, **(_errors(gap, ours, size) if decodable else {}))


def _addresses(tensor: Tensor, positions: Bits) -> Bits:
    if tensor.big_endian:
        layout = tensor.type.layout
        byte = positions // 8 % layout.n_bytes
        positions = positions + 8 * (np.array(layout.byte_swap)[byte] - byte)
    return 8 * tensor.byte_offset + positions
