"""Files as they would read with some bytes changed, without a copy being written."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.container.model import CHUNK_BYTES
from faultscope.sources import Source


class Changes(NamedTuple):
    """Bytes that differ between two versions of a model: where, ascending, and the XOR of the two."""

    offsets: NDArray[np.int64]
    masks: NDArray[np.uint8]

    @staticmethod
    def of_xor(xor: NDArray[np.uint8], byte_offset: int) -> "Changes":
        at = np.flatnonzero(xor)
        return Changes(at + byte_offset, xor[at])

    @staticmethod
    def of_bits(bits: NDArray[np.int64]) -> "Changes":
        return Changes.joined([Changes(bits >> 3, (1 << (bits & 7)).astype(np.uint8))])

    @staticmethod
    def joined(parts: Sequence["Changes"]) -> "Changes":
        """All of them applied in turn."""
        offsets = np.concatenate([np.empty(0, np.int64), *(part.offsets for part in parts)])
        distinct, which = np.unique(offsets, return_inverse=True)
        masks = np.zeros(len(distinct), np.uint8)
        np.bitwise_xor.at(masks, which, np.concatenate([masks[:0], *(part.masks for part in parts)]))
        return Changes(distinct[masks > 0], masks[masks > 0])

    @property
    def n_bits(self) -> int:
        return int(np.bitwise_count(self.masks).sum())

    def bits(self) -> NDArray[np.int64]:
        which, bit = np.nonzero(np.unpackbits(self.masks[:, None], axis=1, bitorder="little"))
        return 8 * self.offsets[which] + bit

    def within(self, start: int, end: int) -> "Changes":
        first, last = np.searchsorted(self.offsets, (start, end))
        return Changes(self.offsets[first:last], self.masks[first:last])

    def applied(self, data: bytes, byte_offset: int) -> bytes:
        offsets, masks = self.within(byte_offset, byte_offset + len(data))
        if not len(offsets):
            return data
        changed = np.frombuffer(data, np.uint8).copy()
        changed[offsets - byte_offset] ^= masks
        return changed.tobytes()


NO_CHANGES = Changes.joined([])


@dataclass(frozen=True)
class ViewedFile:
    """One file of a `View`. It is a source, so a model can be parsed from it."""

    name: str
    file_name: str
    start: int
    n_bytes: int
    stored: Source | None
    changes: Changes
    sibling: Callable[[str], "ViewedFile | None"]
    path: Path | None = None

    @property
    def n_bytes_stored(self) -> int:
        return self.stored.n_bytes if self.stored else 0

    def read(self, byte_offset: int, n_bytes: int) -> bytes:
        wanted = max(min(n_bytes, self.n_bytes - byte_offset), 0)
        data = self.stored.read(byte_offset, wanted) if self.stored else b""
        return self.changes.applied(data.ljust(wanted, b"\0"), self.start + byte_offset)

    def chunks(self) -> Iterator[bytes]:
        return (self.read(at, CHUNK_BYTES) for at in range(0, self.n_bytes, CHUNK_BYTES))


class View:
    """Shards in order, each cut or padded with zeros to the size it should have. Any may be missing."""

    def __init__(
        self, sources: dict[str, Source | None], sizes: Sequence[int], changes: Changes = NO_CHANGES
    ) -> None:
        self._sources, self.sizes = sources, tuple(sizes)
        named: dict[str, ViewedFile] = {}
        starts = itertools.accumulate(sizes, initial=0)
        for (file_name, source), n_bytes, start in zip(sources.items(), sizes, starts, strict=False):
            name = source.name if source else file_name
            named[file_name] = ViewedFile(name, file_name, start, n_bytes, source, changes, named.get)
        self.files = tuple(named.values())

    @staticmethod
    def of(sources: Sequence[Source]) -> "View":
        return View({source.file_name: source for source in sources}, [source.n_bytes for source in sources])

    def changed(self, changes: Changes) -> "View":
        return View(self._sources, self.sizes, changes)

    def pieces(self, start: int, end: int) -> Iterator[tuple[int, bytes]]:
        """The bytes of a span, with the index of the file that each part comes from."""
        for index, file in enumerate(self.files):
            if file.start < end and start < file.start + file.n_bytes:
                first = max(start, file.start)
                yield index, file.read(first - file.start, end - first)

    def read(self, byte_offset: int, n_bytes: int) -> bytes:
        return b"".join(piece for _, piece in self.pieces(byte_offset, byte_offset + n_bytes))

    def absent(self) -> list[tuple[int, int]]:
        """The spans that no stored file holds."""
        spans = ((file.start + file.n_bytes_stored, file.start + file.n_bytes) for file in self.files)
        return [(start, end) for start, end in spans if start < end]
