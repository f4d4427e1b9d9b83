"""The digests that a model's files should have, by which a check, a repair or a seal judges them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

from faultscope.integrity.findings import Caution, Finding
from faultscope.integrity.seal.file import Seal
from faultscope.layout.container.model import CHUNK_BYTES, sha256_of
from faultscope.layout.container.overlay import View
from faultscope.layout.sources import Digest, Source, expected_digest, given_digests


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


@dataclass(frozen=True)
class Proof:
    digests: tuple[Digest | None, ...]
    """One for each file, where it has one."""

    @staticmethod
    def of_names(view: View) -> "Proof":
        """The digests that the files' names or stores vouch for."""
        return Proof(tuple(expected_digest(file.stored) if file.stored else None for file in view.files))

    @staticmethod
    def given(view: View, sha256: Sequence[str]) -> "Proof":
        return Proof(given_digests(sha256, len(view.files)) or (None,) * len(view.files))

    @staticmethod
    def at_hand(view: View, sha256: Sequence[str] = ()) -> "Proof":
        """The digests that the user gave, or else those of the files' names."""
        return Proof.given(view, sha256).completed_by(Proof.of_names(view))

    @staticmethod
    def of_seal(seal: Seal) -> "Proof":
        return Proof(tuple(Digest(sha256, f"the seal {seal.file.name}") for sha256 in seal.sha256))

    def completed_by(self, other: "Proof") -> "Proof":
        return Proof(tuple(ours or theirs for ours, theirs in zip(self.digests, other.digests, strict=True)))

    @property
    def name(self) -> str | None:
        """None unless it covers every file."""
        return _named(self.digests[0]) if self.digests[0] and all(self.digests) else None

    def failed_by(self, found: Sequence[str]) -> str | None:
        """The name of the first digest that is not the one found."""
        pairs = zip(self.digests, found, strict=True)
        return next((_named(digest) for digest, sha256 in pairs if digest and digest.sha256 != sha256), None)

    def holds_for(self, view: View) -> bool:
        """Whether it covers every file, and the files as they are stored pass."""
        if not self.name or any(file.differs for file in view.files):
            return False
        return not self.failed_by([sha256_of(file) for file in view.files])

    def prefers_stored(self, view: View, found: Sequence[str]) -> bool:
        """Whether a stored file passes a digest that these other bytes fail."""
        return any(
            digest and digest.sha256 != sha256 and file.stored and sha256_of(file.stored) == digest.sha256
            for digest, sha256, file in zip(self.digests, found, view.files, strict=True)
        )

    @property
    def sha256(self) -> tuple[str, ...]:
        return tuple(digest.sha256 for digest in self.digests if digest)


def _named(digest: Digest) -> str:
    return f"the SHA-256 from {digest.origin}"


class HashedSource:
    """A source that hashes its bytes as they are read. What a reader skips, it reads itself."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self.name, self.file_name = source.name, source.file_name
        self.n_bytes, self.path = source.n_bytes, source.path
        self._digest = hashlib.sha256()
        self._n_hashed = 0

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
