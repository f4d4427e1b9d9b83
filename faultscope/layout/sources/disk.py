"""A file as its disk holds it, which need not be what the page cache holds and llama.cpp maps."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from faultscope.base.errors import SourceError
from faultscope.layout.sources.local import LocalFile

# Direct reads must start and end at the device's block size, which this is a multiple of.
_ALIGNMENT = 1 << 16
_PIECE_BYTES = 4 << 20
_WINDOW_BYTES = 1 << 30


@dataclass(frozen=True)
class DiskCopy(LocalFile):
    """A file that is read past the page cache."""

    @staticmethod
    def of(file: LocalFile) -> "DiskCopy":
        return DiskCopy(file.name, file.path, file.version)

    def read(self, byte_offset: int, n_bytes: int) -> bytes:
        wanted = max(0, min(n_bytes, self.n_bytes - byte_offset))
        if not wanted:
            return b""
        skipped = byte_offset % _ALIGNMENT
        n_aligned = skipped + wanted + -(skipped + wanted) % _ALIGNMENT
        try:
            with _uncached(self) as descriptor, mmap.mmap(-1, n_aligned) as buffer:
                os.preadv(descriptor, [buffer], byte_offset - skipped)
                data = buffer[skipped : skipped + wanted]
        except OSError as error:
            self.require_unchanged()
            raise SourceError(
                f"The disk can't read {self.name} at byte {byte_offset:,}: {error.strerror}."
            ) from error
        self.require_unchanged()
        return data


@contextlib.contextmanager
def _uncached(file: LocalFile) -> Iterator[int]:
    descriptor = os.open(file.path, os.O_RDONLY | getattr(os, "O_DIRECT", 0))
    try:
        if hasattr(fcntl, "F_NOCACHE"):
            fcntl.fcntl(descriptor, fcntl.F_NOCACHE, 1)
        yield descriptor
    finally:
        os.close(descriptor)


def can_read_disk(file: LocalFile) -> bool:
    """False on a file system that serves files only through the cache."""
    try:
        with _uncached(file) as descriptor, mmap.mmap(-1, _ALIGNMENT) as buffer:
            os.preadv(descriptor, [buffer], 0)
    except OSError as error:
        return error.errno not in (errno.EINVAL, errno.ENOTSUP)
    return True


def cached_pieces(file: LocalFile) -> list[tuple[int, int]]:
    """The start and length of each piece of a file of which the cache holds a page.

    Any other piece comes from the disk when it is next read, so it need not be read twice.
    """
    pieces = []
    for start in range(0, file.n_bytes, _WINDOW_BYTES):
        pages = _cached_pages(file, start, min(_WINDOW_BYTES, file.n_bytes - start))
        numbers = np.unique(np.flatnonzero(pages) * mmap.PAGESIZE // _PIECE_BYTES)
        pieces += [(start + number * _PIECE_BYTES, _PIECE_BYTES) for number in numbers.tolist()]
    return pieces


def _cached_pages(file: LocalFile, start: int, n_bytes: int) -> np.ndarray:
    """A flag for each page. Where the system won't tell, all count as cached."""
    flags = np.ones(-(-n_bytes // mmap.PAGESIZE), np.uint8)
    with (
        contextlib.suppress(OSError, ValueError),
        file.path.open("rb") as opened,
        mmap.mmap(opened.fileno(), n_bytes, access=mmap.ACCESS_READ, offset=start) as mapped,
    ):
        address = np.frombuffer(mapped, np.uint8).ctypes.data
        ctypes.CDLL(None).mincore(
            ctypes.c_void_p(address), ctypes.c_size_t(n_bytes), ctypes.c_void_p(flags.ctypes.data)
        )
    return flags & 1
