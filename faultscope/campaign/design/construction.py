"""The bytes of a model that can't hold a hard failure, and those of its head that a census can count.

`map_bytes` runs in the worker, through `Engine.call`, since only the graph tells what the probe reads.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from faultscope.base.arrays import Ints
from faultscope.campaign.design.header_walk import unsettled_lengths
from faultscope.engine.methods.vocabulary import items_start, length_offsets, vocabulary_arrays
from faultscope.engine.resident import Resident
from faultscope.engine.weights import Weight
from faultscope.layout.bitmap import BitRun, regions
from faultscope.layout.container import Model
from faultscope.llamacpp.graph import as_array


class Spans:
    """Disjoint, half-open spans of bytes."""

    def __init__(self, spans: Sequence[tuple[int, int]]) -> None:
        self._edges = 8 * np.array(sorted(spans), np.int64).ravel()

    def split(self, run: BitRun) -> tuple[list[BitRun], list[BitRun]]:
        """The parts of a run that lie inside the spans, and those that lie outside."""
        first = int(np.searchsorted(self._edges, run.start, side="right"))
        last = int(np.searchsorted(self._edges, run.end))
        edges = [run.start, *self._edges[first:last].tolist(), run.end]
        outside: list[BitRun] = []
        inside: list[BitRun] = []
        for number, (start, end) in enumerate(itertools.pairwise(edges), first):
            if (part := dataclasses.replace(run, start=start, end=end)).size:
                (inside if number % 2 else outside).append(part)
        return inside, outside


class ByteMap(NamedTuple):
    harmless: Spans
    head_only: Spans
    """The rows of the head that nothing but its product reads."""
    head_rows_read: Ints
    """Its other rows, which the probe also reads as embeddings."""
    head_has_other_readers: bool
    """Then no row of it can be counted."""
    poolable: frozenset[str]
    """The tensors whose faults need no load."""


def map_bytes(resident: Resident) -> ByteMap:
    model = resident.model
    harmless = [(region.start, region.end) for region in regions(model) if region.kind == "padding"]
    harmless += _vocabulary(model)
    harmless += [(tensor.byte_offset, tensor.end) for tensor in resident.weights.unread]
    head_only: list[tuple[int, int]] = []
    head_rows_read, head_has_other_readers = np.empty(0, np.int64), True
    for weight in resident.weights.all:
        tensor, rows = weight.tensor, _rows_looked_up(resident, weight)
        if rows is None:
            continue
        unread = _all_but(tensor.byte_offset, tensor.end, rows, tensor.n_bytes // tensor.n_rows)
        if resident.head_index in weight.readers:
            head_only, head_rows_read, head_has_other_readers = unread, rows, False
        else:
            harmless += unread
    names = frozenset(weight.tensor.name for weight in resident.weights.all)
    return ByteMap(Spans(harmless), Spans(head_only), head_rows_read, head_has_other_readers, names)


def _vocabulary(model: Model) -> list[tuple[int, int]]:
    spans = []
    for entry in vocabulary_arrays(model):
        start = items_start(entry)
        has_strings = len(length_offsets(model, entry)) > 0
        unsettled = unsettled_lengths(model, entry) - start if has_strings else np.empty(0, np.int64)
        spans += _all_but(start, entry.end, unsettled, 1)
    return spans


def _rows_looked_up(resident: Resident, weight: Weight) -> Ints | None:
    """The rows of a weight that the probe looks up. None if anything else but the head's product reads it."""
    rows = [np.empty(0, np.int64)]
    for index in set(weight.readers) - {resident.head_index}:
        node = resident.nodes[index]
        if node.op != "GET_ROWS" or node.sources[0] not in weight.copies or len(weight.tensor.shape) != 2:
            return None
        ids = node.sources[1].address
        if not all(ids in window.inputs for window in resident.windows):
            return None
        rows += [as_array(ids, window.inputs[ids]).ravel() for window in resident.windows]
    return np.unique(np.concatenate(rows))


def _all_but(start: int, end: int, items: Ints, item_bytes: int) -> list[tuple[int, int]]:
    """What is left of a span of equal items without some of them, which ascend."""
    holes = start + items * item_bytes
    spans = zip([start, *(holes + item_bytes).tolist()], [*holes.tolist(), end], strict=True)
    return [(first, last) for first, last in spans if first < last]
