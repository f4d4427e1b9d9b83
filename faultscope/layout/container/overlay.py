"""The bytes in which two files differ, and a file as it would read with such changes, without a copy."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray

from faultscope.layout.container.model import CHUNK_BYTES, overlapping
from faultscope.layout.sources import Source

# Both sides of a comparison stay in the processor's cache.
_PIECE_BYTES = 1 << 18

ByteSpans = Sequence[tuple[int, int]]
"""Each a start and an end, in bytes."""


class Readable(Protocol):
    def read(self, byte_offset: int, n_bytes: int) -> bytes: ...


@dataclass(frozen=True, eq=False)
class Changes:
    """Bytes that differ between two versions of a model: where, ascending, and the XOR of the two."""

    offsets: NDArray[np.int64]
    masks: NDArray[np.uint8]

    @staticmethod
    def of_xor(xor: NDArray[np.uint8], byte_offset: int) -> "Changes":
        at = np.flatnonzero(xor != 0)
        return Changes(at + byte_offset, xor[at])

    @staticmethod
    def between(ours: bytes, theirs: bytes, byte_offset: int) -> "Changes":
        """The changes between two equally long runs of bytes that start at `byte_offset`."""
        if ours == theirs:
            return NO_CHANGES
        return Changes.of_xor(np.frombuffer(ours, np.uint8) ^ np.frombuffer(theirs, np.uint8), byte_offset)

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

    @property
    def bits(self) -> NDArray[np.int64]:
        """The addresses of the bits that differ, ascending."""
        which, bit = np.nonzero(np.unpackbits(self.masks[:, None], axis=1, bitorder="little"))
        return 8 * self.offsets[which] + bit

    def within(self, start: int, end: int) -> Self:
        """The part that lies in a span of bytes."""
        first, last = np.searchsorted(self.offsets, (start, end))
        return type(self)(self.offsets[first:last], self.masks[first:last])

    def patched(self, data: bytes, byte_offset: int) -> NDArray[np.uint8]:
        """A changed copy of the bytes at `byte_offset`. Patching that gives the first bytes again."""
        inside = self.within(byte_offset, byte_offset + len(data))
        changed = np.frombuffer(data, np.uint8).copy()
        changed[inside.offsets - byte_offset] ^= inside.masks
        return changed

    def applied(self, data: bytes, byte_offset: int) -> bytes:
        """`patched` as bytes, which are not copied if nothing in them changes."""
        touched = len(self.within(byte_offset, byte_offset + len(data)).offsets)
        return self.patched(data, byte_offset).tobytes() if touched else data


NO_CHANGES = Changes.joined([])


def byte_diff(a: Readable, b: Readable, start: int, end: int) -> Iterator[Changes]:
    """The changes between two models in a span that both hold, piece by piece and in order."""
    for at in range(start, end, _PIECE_BYTES):
        n_bytes = min(_PIECE_BYTES, end - at)
        changes = Changes.between(a.read(at, n_bytes), b.read(at, n_bytes), at)
        if len(changes.offsets):
            yield changes


def same_bytes(a: Readable, start_a: int, b: Readable, start_b: int, n_bytes: int) -> bool:
    pieces = ((at, min(_PIECE_BYTES, n_bytes - at)) for at in range(0, n_bytes, _PIECE_BYTES))
    return all(a.read(start_a + at, size) == b.read(start_b + at, size) for at, size in pieces)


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
    def end(self) -> int:
        return self.start + self.n_bytes

    @property
    def n_bytes_stored(self) -> int:
        return self.stored.n_bytes if self.stored else 0

    @property
    def differs(self) -> bool:
        """Whether it reads otherwise than it is stored."""
        return (
            self.n_bytes != self.n_bytes_stored or len(self.changes.within(self.start, self.end).offsets) > 0
        )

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
        touched = overlapping(self.files, start, end)
        for index, file in enumerate(self.files[touched], touched.start):
            first = max(start, file.start)
            yield index, file.read(first - file.start, end - first)

    def read(self, byte_offset: int, n_bytes: int) -> bytes:
        return b"".join(piece for _, piece in self.pieces(byte_offset, byte_offset + n_bytes))

    def absent(self) -> list[tuple[int, int]]:
        """The spans that no stored file holds."""
        spans = ((file.start + file.n_bytes_stored, file.end) for file in self.files)
        return [(start, end) for start, end in spans if start < end]
