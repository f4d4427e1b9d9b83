"""A file as its disk holds it, which need not be what the page cache holds and llama.cpp maps."""

import contextlib
import errno
import io
import mmap
from dataclasses import dataclass

import numpy as np

from faultscope.base.errors import SourceError
from faultscope.base.system import system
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
            data = _read_uncached(self, byte_offset - skipped, n_aligned)[skipped : skipped + wanted]
        except OSError as error:
            self.require_unchanged()
            raise SourceError(
                f"The disk can't read {self.name} at byte {byte_offset:,}: {error.strerror}."
            ) from error
        self.require_unchanged()
        return data


def _read_uncached(file: LocalFile, byte_offset: int, n_bytes: int) -> bytes:
    # An anonymous mapping starts at a page, as the buffer of a direct read must.
    with (
        io.FileIO(system.open_uncached(file.path, byte_offset, n_bytes)) as disk,
        mmap.mmap(-1, n_bytes) as buffer,
    ):
        disk.seek(byte_offset)
        disk.readinto(buffer)
        return buffer[:]


def can_read_disk(file: LocalFile) -> bool:
    """Whether a file can be read past the page cache, which some file systems don't allow."""
    try:
        _read_uncached(file, 0, _ALIGNMENT)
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
        system.mark_cached_pages(address, n_bytes, flags.ctypes.data)
    return flags & 1
