"""The seal's file, as in docs/reference/formats.md. Every later release must open versions 1 and 2."""

import contextlib
import hashlib
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Bytes
from faultscope.base.errors import FaultscopeError, FormatError
from faultscope.base.files import MAX_SHARDS, StrPath
from faultscope.base.progress import progress_bar
from faultscope.integrity.seal.armour import ArmourWriter, open_armour
from faultscope.integrity.seal.crc import checksums
from faultscope.integrity.seal.geometry import CHECKSUM_BYTES, FOLDS, ORIGIN_BYTES, Geometry
from faultscope.integrity.seal.origin import SealOrigin
from faultscope.integrity.seal.stripes import Folds, sector_batches
from faultscope.layout.container.model import CHUNK_BYTES
from faultscope.layout.container.overlay import Readable, View
from faultscope.layout.sources import LocalFile

VERSION = 2
_MAGIC = b"FSCPSEAL"
_HEAD = struct.Struct("<8s6I")
_DIGEST_BYTES = 32


class NewerSealError(FormatError):
    """A later release wrote the seal, so it may well be intact."""


class SealWriter:
    """Writes a seal in two steps, since whether the model is sound is learned while it is read."""

    def __init__(self, file: IO[bytes]) -> None:
        self._armour, self._own_digest = ArmourWriter(file), hashlib.sha256()

    def add_model(self, view: View, geometry: Geometry) -> tuple[str, ...]:
        """Read the model once, and return each shard's SHA-256."""
        digests = [hashlib.sha256() for _ in view.files]
        sizes = geometry.sector_bytes, geometry.stripe_sectors, geometry.strands, geometry.parity
        self._write(_HEAD.pack(_MAGIC, VERSION, len(digests), *sizes))
        self._write(struct.pack(f"<{len(digests)}Q", *geometry.shard_bytes))
        with progress_bar("sealing", total=geometry.n_bytes, unit="B") as bar:
            for stripe in geometry.stripes():
                folds = Folds(geometry)
                for sectors in sector_batches(view, geometry, stripe, digests):
                    folds.extend(sectors)
                    self._write(checksums(sectors).astype("<u4").tobytes())
                    bar.update(sectors.size)
                for parity in folds.parity():
                    self._write(parity.tobytes())
        self._write(b"".join(digest.digest() for digest in digests))
        return tuple(digest.hexdigest() for digest in digests)

    def finish(self, origin: SealOrigin) -> None:
        self._write(origin.packed())
        self._armour.write(self._own_digest.digest())
        self._armour.finish()

    def _write(self, part: bytes) -> None:
        self._own_digest.update(part)
        self._armour.write(part)


@dataclass(frozen=True)
class Seal:
    """A seal whose own digest is right. Checksums and parity stay in the file until they are needed."""

    file: LocalFile
    content: Readable
    geometry: Geometry
    sha256: tuple[str, ...]
    origin: SealOrigin | None
    """Version 1 has none."""
    worn: bool
    """Whether it had to mend itself."""

    @property
    def of_sound_file(self) -> bool:
        return self.origin is not None and self.origin.was_sound

    @property
    def of_damaged_file(self) -> bool:
        return self.origin is not None and not self.origin.was_sound

    def _start_of(self, stripe: range) -> int:
        geometry = self.geometry
        parity_bytes = stripe.start // geometry.stripe_sectors * geometry.stripe_parity_bytes
        return _HEAD.size + 8 * len(self.sha256) + CHECKSUM_BYTES * stripe.start + parity_bytes

    def checksums(self, stripe: range) -> NDArray[np.uint32]:
        return np.frombuffer(self.content.read(self._start_of(stripe), CHECKSUM_BYTES * len(stripe)), "<u4")

    def parity(self, stripe: range, strand: int, fold: int) -> Bytes:
        n_bytes = self.geometry.parity * self.geometry.sector_bytes
        start = self._start_of(stripe) + CHECKSUM_BYTES * len(stripe) + (strand * len(FOLDS) + fold) * n_bytes
        return np.frombuffer(self.content.read(start, n_bytes), np.uint8).reshape(self.geometry.parity, -1)


def open_seal(path: StrPath) -> Seal:
    file = LocalFile.open(path)
    seal = None
    if _version_of(file) == 1:
        seal = _parsed(file, file, has_origin=False, worn=False)
    if seal is None:
        content = open_armour(file)
        if (version := _version_of(content)) > VERSION:
            raise NewerSealError(f"The seal {path} has version {version}, which needs a newer faultscope.")
        if version == VERSION:
            seal = _parsed(file, content, has_origin=True, worn=content.n_bad_cells > 0)
    if seal is None:
        found = (
            "is damaged beyond mending" if _version_of(file) else "is no seal, or is damaged beyond mending"
        )
        raise FormatError(f"{path} {found}. Use another copy of the seal, or seal an intact model again.")
    return seal


def _version_of(content: Readable) -> int:
    """0 for what doesn't begin as a seal does."""
    magic, version, *_ = _HEAD.unpack(content.read(0, _HEAD.size).ljust(_HEAD.size, b"\0"))
    return int(version) if magic == _MAGIC else 0


def _parsed(file: LocalFile, content: Readable, *, has_origin: bool, worn: bool) -> Seal | None:
    """None if the content contradicts itself or fails its own digest."""
    _, _, n_shards, *sizes = _HEAD.unpack(content.read(0, _HEAD.size).ljust(_HEAD.size, b"\0"))
    if n_shards > MAX_SHARDS or len(table := content.read(_HEAD.size, 8 * n_shards)) < 8 * n_shards:
        return None
    geometry = Geometry(struct.unpack(f"<{n_shards}Q", table), *sizes)
    if not geometry.valid or geometry.code_bytes > file.n_bytes:
        return None
    origin_start = geometry.code_bytes - _DIGEST_BYTES
    end = origin_start + (ORIGIN_BYTES if has_origin else 0)
    own_digest = hashlib.sha256()
    for start in range(0, end, CHUNK_BYTES):
        own_digest.update(content.read(start, min(CHUNK_BYTES, end - start)))
    if own_digest.digest() != content.read(end, _DIGEST_BYTES):
        return None
    digests = content.read(origin_start - _DIGEST_BYTES * n_shards, _DIGEST_BYTES * n_shards)
    return Seal(
        file=file,
        content=content,
        geometry=geometry,
        sha256=tuple(digests.hex(" ", _DIGEST_BYTES).split()),
        origin=SealOrigin.unpacked(content.read(origin_start, ORIGIN_BYTES)) if has_origin else None,
        worn=worn or (has_origin and file.n_bytes < geometry.seal_bytes),
    )


def seal_if_readable(path: Path | None) -> Seal | None:
    """`open_seal`, for a seal that would only help."""
    with contextlib.suppress(FaultscopeError):
        return open_seal(path) if path else None
    return None
