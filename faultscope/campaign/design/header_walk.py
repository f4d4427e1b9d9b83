"""Which flips of a string's length in the vocabulary are settled by walking the header as llama.cpp does.

With a wrong length the reader goes on from a wrong place. Nearly always it soon meets a length that no file
could have, and refuses the file. Now and then it finds its way back and ends where the array does, so that
only text has changed. Neither is a hard failure. Any other flip is left to single trials.
"""

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Flags, Ints
from faultscope.engine.methods.vocabulary import LENGTH_BYTES, length_offsets
from faultscope.layout.container import Entry, Model

# ggml refuses a string of more than 2 ** 30 bytes, so a flip of any higher bit needs no walk.
_MAX_LENGTH_BIT = 30
# A walk that is still astray after this many strings is in a run of zeros, and is given up.
_MAX_STRAY_STRINGS = 32


def unsettled_lengths(model: Model, entry: Entry) -> Ints:
    """The bytes of an array's lengths in which some flip may let the file load with another header."""
    index = next(index for index, shard in enumerate(model.shards) if entry.start < shard.end)
    origin = model.shards[index].start
    file = np.memmap(model.paths[index], np.uint8, "r")
    # The eight bytes at each offset, as a length.
    words: NDArray[np.uint64] = np.ndarray(len(file) - LENGTH_BYTES + 1, "<u8", file, strides=(1,))
    starts = np.append(length_offsets(model, entry), entry.end) - origin
    lengths, later = np.diff(starts) - LENGTH_BYTES, np.arange(len(starts) - 1)[::-1]
    found = []
    for bit in range(_MAX_LENGTH_BIT + 1):
        landings = starts[:-1] + LENGTH_BYTES + (lengths ^ 1 << bit)
        found.append(origin + starts[:-1][_may_load(words, starts, landings, later)] + bit // 8)
    return np.unique(np.concatenate(found))


def _may_load(words: NDArray[np.uint64], starts: Ints, offsets: Ints, n_left: Ints) -> Flags:
    """Whether readers at `offsets`, with `n_left` strings to go, may load.

    `starts` ends with the array's end.
    """
    may_load = np.zeros(len(offsets), np.bool_)
    walks, n_strings = np.arange(len(offsets)), len(starts) - 1
    for _ in range(_MAX_STRAY_STRINGS):
        nearest = np.minimum(np.searchsorted(starts, offsets), n_strings)
        on_track = starts[nearest] == offsets
        n_passed = np.where(on_track, np.minimum(n_left, n_strings - nearest), 0)
        offsets, n_left = np.where(on_track, starts[nearest + n_passed], offsets), n_left - n_passed
        # After the array come more keys or the tensor table, and either starts with a string.
        lengths = words[np.minimum(offsets, len(words) - 1)]
        room = np.minimum(len(words) - 1 - offsets, 1 << _MAX_LENGTH_BIT)
        readable = lengths.astype(np.float64) <= room
        may_load[walks[readable & (n_left == 0) & (offsets != starts[-1])]] = True
        going = readable & (n_left > 0)
        walks, n_left = walks[going], n_left[going] - 1
        offsets = offsets[going] + LENGTH_BYTES + lengths[going].astype(np.int64)
    may_load[walks] = True
    return may_load
