"""The digests that a model's files should have, by which a repair or a seal is judged."""

from collections.abc import Sequence
from dataclasses import dataclass

from faultscope.integrity.seal.file import Seal
from faultscope.layout.container.model import sha256_of
from faultscope.layout.container.overlay import View
from faultscope.layout.sources import Digest, expected_digest, given_digests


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
