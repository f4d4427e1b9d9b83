"""Taking pages of an intact file into the copy of a damaged one."""

import hashlib
from pathlib import Path

import numpy as np

from faultscope.base.progress import progress_bar
from faultscope.integrity.repair.destination import write_file
from faultscope.integrity.seal.geometry import PAGE_BYTES
from faultscope.layout.container.overlay import ByteSpans, ViewedFile
from faultscope.layout.sources import Source

_REQUEST_PAGES = 4096


class Graft:
    """A copy of one damaged file, into which pages of the reference's file are taken, each at most once."""

    def __init__(self, file: ViewedFile, reference: Source, path: Path) -> None:
        self.file, self.path, self._reference = file, path, reference
        self.sha256 = write_file(file, path)
        self.n_bytes_fetched = self.n_bits_changed = 0
        self._taken = np.zeros(-(-file.n_bytes // PAGE_BYTES), bool)

    @property
    def differs(self) -> bool:
        return self.file.differs or self.n_bits_changed > 0

    def take(self, spans: ByteSpans) -> None:
        """The spans are of the whole model."""
        wanted = np.zeros_like(self._taken)
        for start, end in spans:
            first, last = max(start - self.file.start, 0), max(end - self.file.start, 0)
            wanted[first // PAGE_BYTES : -(-last // PAGE_BYTES)] = True
        wanted &= ~self._taken
        if not wanted.any():
            return
        self._taken |= wanted
        runs = np.flatnonzero(np.diff(wanted, prepend=False, append=False)).reshape(-1, 2).tolist()
        bar = progress_bar("fetching", total=int(wanted.sum()) * PAGE_BYTES, unit="B")
        with bar, self.path.open("rb+") as copy:
            for first, last in runs:
                for page in range(first, last, _REQUEST_PAGES):
                    copy.seek(page * PAGE_BYTES)
                    bar.update(copy.write(self._fetch(page, min(last - page, _REQUEST_PAGES))))
            copy.seek(0)
            self.sha256 = hashlib.file_digest(copy, "sha256").hexdigest()

    def _fetch(self, page: int, n_pages: int) -> bytes:
        span = page * PAGE_BYTES, n_pages * PAGE_BYTES
        theirs = self._reference.read(*span)
        ours = self.file.stored.read(span[0], len(theirs)) if self.file.stored else b""
        xor = np.frombuffer(ours, np.uint8) ^ np.frombuffer(theirs, np.uint8, len(ours))
        self.n_bytes_fetched += len(theirs)
        self.n_bits_changed += int(np.bitwise_count(xor[xor != 0]).sum())
        return theirs
