"""Faults in the vocabulary, which can change how a text is tokenized but never a logit.

llama.cpp's graphs take nothing from the vocabulary but its size, and a trial is scored on the clean tokens.
So loading the vocabulary alone tells all that a full load would.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from faultscope.faults import Fault
from faultscope.layout.container import Entry, Model
from faultscope.layout.container.header import read_array
from faultscope.layout.container.model import Array, ValueType

LENGTH_BYTES = 8
"""Before each string."""
_ARRAY_HEAD_BYTES = 12
_KEYS = ("tokens", "merges", "scores", "token_type")


def vocabulary_arrays(model: Model) -> list[Entry]:
    entries = (model.metadata.get(f"tokenizer.ggml.{key}") for key in _KEYS)
    return [entry for entry in entries if entry and isinstance(entry.value, Array) and entry.value.count]


def items_start(entry: Entry) -> int:
    """Where an array's items begin, after their type and their count."""
    return entry.value_start + _ARRAY_HEAD_BYTES


@lru_cache(maxsize=len(_KEYS))
def length_offsets(model: Model, entry: Entry) -> NDArray[np.int64]:
    """Where the length of each of an array's strings lies. An array of numbers has none."""
    assert isinstance(entry.value, Array)
    if entry.value.item_type is not ValueType.STRING:
        return np.empty(0, np.int64)
    sizes = LENGTH_BYTES + np.fromiter(map(len, read_array(model, entry)), np.int64)
    return items_start(entry) + np.cumsum(sizes) - sizes


def changes_only_vocabulary(model: Model, fault: Fault) -> bool:
    """Whether every bit lies in a token's or a merge's text, a score or a token's type."""
    n_inside = 0
    for entry in vocabulary_arrays(model):
        if inside := fault.within(items_start(entry), entry.end):
            lengths = length_offsets(model, entry)
            first, last = np.searchsorted(inside.offsets, (lengths, lengths + LENGTH_BYTES))
            n_inside += len(inside.offsets) - int((last - first).sum())
    return 0 < n_inside == len(fault.offsets)
