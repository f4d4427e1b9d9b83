"""A file has two copies, the disk's and the page cache's. A proof must hold for both."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from faultscope.base.errors import SourceError
from faultscope.base.files import shard_names
from faultscope.base.progress import progress_bar
from faultscope.integrity.findings import Finding
from faultscope.integrity.seal.file import Seal
from faultscope.layout.container.model import sha256_of
from faultscope.layout.container.overlay import Changes
from faultscope.layout.sources import LocalFile, Source
from faultscope.layout.sources.disk import DiskCopy, cached_pieces, can_read_disk
from faultscope.layout.sources.origin import Digest

CopyKind = Literal["bad_memory", "bad_disk", "copies_differ"]


class CopiesDiffer(Finding, frozen=True, kw_only=True):
    """Its kind is `bad_memory` if the disk's copy is right, `bad_disk` if the cache's is, or neither."""

    kind: CopyKind
    file: str
    n_bits: int


class SplitCopiesError(SourceError):
    """A file's copies differ, so the job would build on doubtful bytes. The caller words the finding."""

    def __init__(self, finding: CopiesDiffer) -> None:
        super().__init__(f"The two copies of {finding.file} differ.")
        self.finding = finding


@dataclass(frozen=True)
class DifferingCopies:
    """A file whose two copies differ."""

    file: LocalFile
    first_byte: int
    n_bits: int

    def finding(self, right_sha256: Sequence[str]) -> CopiesDiffer:
        """Names the copy that is wrong, if the other has one of these digests."""
        kind: CopyKind = "copies_differ"
        if right_sha256 and sha256_of(DiskCopy.of(self.file)) in right_sha256:
            kind = "bad_memory"
        elif right_sha256 and sha256_of(self.file) in right_sha256:
            kind = "bad_disk"
        return CopiesDiffer(
            kind=kind, file=str(self.file.path), byte_offset=self.first_byte, n_bits=self.n_bits
        )


def right_digests(
    expected: Iterable[Digest | None], seal: Seal | None, reference: Sequence[Source]
) -> list[str]:
    """What a right copy may hash to, by the best that is at hand: digests, a seal or a reference's files."""
    if digests := [digest.sha256 for digest in expected if digest]:
        return digests
    return list(seal.sha256 if seal else map(sha256_of, reference))


def set_files(source: Source) -> list[Source]:
    """A file and the shards that its name implies, found without trusting its header."""
    files = (
        source if name == source.file_name else source.sibling(name) for name in shard_names(source.file_name)
    )
    return [file for file in files if file] if isinstance(source, LocalFile) else []


def split_files(sources: Sequence[Source]) -> list[DifferingCopies]:
    """Compare the cached parts of some files with the disk. Call it before reading them caches the rest."""
    files = [source for source in sources if isinstance(source, LocalFile) and can_read_disk(source)]
    return [split for file in files if (split := _compared(file))]


def _compared(file: LocalFile) -> DifferingCopies | None:
    disk, pieces = DiskCopy.of(file), cached_pieces(file)
    first_byte, n_bits = None, 0
    with progress_bar("reading the disk", total=sum(n for _, n in pieces), unit="B") as bar:
        for start, n_bytes in pieces:
            changes = Changes.between(file.read(start, n_bytes), disk.read(start, n_bytes), start)
            if first_byte is None and len(changes.offsets):
                first_byte = int(changes.offsets[0])
            n_bits += changes.n_bits
            bar.update(n_bytes)
    return None if first_byte is None else DifferingCopies(file, first_byte, n_bits)
