"""Telling an edited header from a damaged one."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import FormatError
from faultscope.compare.edits import header_bits
from faultscope.compare.pair import Pair, renamed_architecture, same_structure, scattered
from faultscope.layout.container import Array, Entry, Model, Shard, ValueType
from faultscope.layout.container.header import read_shard
from faultscope.layout.container.overlay import Changes, View, ViewedFile, byte_diff
from faultscope.layout.container.problems import find_problems

_LENGTH_PROBLEMS = ("truncated", "surplus_bytes", "piece")
_MOST_FLIPS = 1 << 16
_BURST_BITS = 16
_SLIGHT_RUN_BYTES, _LOST_RUN_BYTES = 2, 16
_SAMPLE_BYTES = 4096


@dataclass
class HeaderDifference:
    edited_keys: list[str] = field(default_factory=list)
    slightly_edited_keys: list[str] = field(default_factory=list)
    """Those whose edit is so small that a flip could have made it."""
    damaged: bool = False
    wrecked: bool = False
    """It can't be parsed, or contradicts itself."""
    other_model: bool = False
    tensors_moved: bool = False


def header_differences(view: View, model: Model, baseline: Model) -> Iterator[HeaderDifference]:
    """Judge each file whose header differs. `model` is the view, read through the baseline's header."""
    for file, shard in zip(view.files, baseline.shards, strict=True):
        if parts := list(byte_diff(model, baseline, shard.start, min(shard.data_start, shard.end))):
            yield _difference(file, shard, Changes.joined(parts))


def _difference(file: ViewedFile, baseline: Shard, changes: Changes) -> HeaderDifference:
    assert file.stored
    try:
        ours = read_shard(file.stored, baseline.start)
    except FormatError:
        return HeaderDifference(damaged=True, wrecked=True, other_model=_is_another_file(file, baseline))
    a, b = (Model(file.name, (shard,), ()) for shard in (baseline, ours))
    keys_alone = Model(file.name, (dataclasses.replace(ours, source=file, tensors=baseline.tensors),), ())
    found = HeaderDifference()
    if changes.n_bits <= _MOST_FLIPS and same_structure(a, keys_alone):
        found = _keys_in_place(Pair(a, keys_alone, changes.bits), changes)
        if _table(ours) == _table(baseline):
            return found
        changes = changes.within(baseline.tensors[0].entry_start, baseline.data_start)
    found.wrecked = any(problem.kind not in _LENGTH_PROBLEMS for problem in find_problems(ours))
    flipped = changes.n_bits <= _BURST_BITS or (changes.n_bits <= _MOST_FLIPS and scattered(changes.bits))
    if found.wrecked or (flipped and not renamed_architecture(a, b)):
        found.damaged = True
        return found
    return HeaderDifference(
        edited_keys=_unequal_keys(a, b),
        other_model={row[:3] for row in _table(ours)} != {row[:3] for row in _table(baseline)},
        tensors_moved=True,
    )


def _is_another_file(file: ViewedFile, baseline: Shard) -> bool:
    """Whether nothing suggests that it ever was the baseline: not its size, its start or its middle."""
    if not file.differs or file.read(0, 4) == b"GGUF":
        return False
    middle = min(file.n_bytes_stored, file.n_bytes) // 2
    span = middle, min(middle + 1, _SAMPLE_BYTES)
    ours, theirs = (np.frombuffer(side.read(*span), np.uint8) for side in (file, baseline.source))
    return bool(np.mean((ours != theirs) & (ours != 0)) > 0.5)


def _table(shard: Shard) -> list[tuple[object, ...]]:
    return [(tensor.name, tensor.type, tensor.shape, tensor.byte_offset) for tensor in shard.tensors]


def _unequal_keys(a: Model, b: Model) -> list[str]:
    def stored(model: Model, key: str) -> bytes | None:
        entry = model.metadata.get(key)
        return model.read(entry.start, entry.end - entry.start) if entry else None

    return [key for key in a.metadata | b.metadata if stored(a, key) != stored(b, key)]


def _keys_in_place(pair: Pair, changes: Changes) -> HeaderDifference:
    flips = header_bits(pair).unexplained
    found = HeaderDifference(damaged=len(flips) > 0)
    for entry in pair.b.shards[0].entries:
        changed = changes.within(entry.start, entry.end)
        if np.isin(changed.bits, flips).all():
            continue
        if _is_overwritten(pair.b, entry, changed):
            found.damaged = True
        elif _longest_run(changed.offsets) <= _SLIGHT_RUN_BYTES:
            found.slightly_edited_keys.append(entry.key)
        else:
            found.edited_keys.append(entry.key)
    return found


def _is_overwritten(model: Model, entry: Entry, changed: Changes) -> bool:
    """Whether a value that still parses has zeros or junk in it."""
    found = np.frombuffer(model.read(entry.start, entry.end - entry.start), np.uint8)
    found = found[changed.offsets - entry.start]
    is_long = len(found) >= _LOST_RUN_BYTES
    if entry.value_type is ValueType.STRING:
        return bool(((found < ord(" ")) & ~np.isin(found, tuple(b"\t\n\r"))).any())
    if isinstance(entry.value, Array) and entry.value.item_type is not ValueType.STRING:
        return _longest_run(changed.offsets) >= _LOST_RUN_BYTES or (is_long and not found.any())
    return False


def _longest_run(offsets: NDArray[np.int64]) -> int:
    return int(np.diff(np.flatnonzero(np.diff(offsets, prepend=-2, append=-2) != 1)).max())
