"""A file's SHA-256, taken in the pass that reads it anyway, and held against the one that it should have."""

import hashlib
from pathlib import Path

from faultscope.integrity.findings import Caution, Finding
from faultscope.layout.container.model import CHUNK_BYTES
from faultscope.layout.sources import Source


class DigestMismatch(Finding, frozen=True, kw_only=True):
    kind: str = "digest_mismatch"
    file: str
    sha256: str
    expected: str
    origin: str
    """Where the expected digest comes from."""


class PublishedSurplus(Caution, frozen=True, kw_only=True):
    """Bytes after the last tensor of a file that has its proof. Ollama stores and runs such a file whole."""

    kind: str = "surplus_bytes"


class MissingBlob(Finding, frozen=True, kw_only=True):
    kind: str = "missing_blob"
    file: str


class HashedSource:
    """A source that hashes its bytes as they are read. What a reader skips, it reads itself."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._digest = hashlib.sha256()
        self._n_hashed = 0

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def file_name(self) -> str:
        return self.source.file_name

    @property
    def n_bytes(self) -> int:
        return self.source.n_bytes

    @property
    def path(self) -> Path | None:
        return self.source.path

    def sibling(self, file_name: str) -> Source | None:
        return self.source.sibling(file_name)

    def read(self, byte_offset: int, n_bytes: int) -> bytes:
        self._hash_up_to(byte_offset)
        data = self.source.read(byte_offset, n_bytes)
        self._add(memoryview(data)[self._n_hashed - byte_offset :])
        return data

    def sha256(self) -> str:
        self._hash_up_to(self.n_bytes)
        return self._digest.hexdigest()

    def _hash_up_to(self, byte_offset: int) -> None:
        while (n_left := min(byte_offset, self.n_bytes) - self._n_hashed) > 0:
            self._add(self.source.read(self._n_hashed, min(n_left, CHUNK_BYTES)))

    def _add(self, data: bytes | memoryview) -> None:
        self._digest.update(data)
        self._n_hashed += len(data)
