"""What a seal remembers of the file that it was made of."""

import hashlib
import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from faultscope.base.files import shard_name
from faultscope.integrity.seal.geometry import ORIGIN_BYTES
from faultscope.layout.sources import LocalFile

_PATH_BYTES = ORIGIN_BYTES - 25
_LAYOUT = struct.Struct(f"<?qq8s{_PATH_BYTES}s")


@dataclass(frozen=True)
class SealOrigin:
    was_sound: bool
    """Whether `check` found no damage."""
    modified_ns: int
    changed_ns: int
    """With `modified_ns`, the latest of the shards' times of that kind."""
    name_hash: bytes
    """Of the name by which the model was sealed, which may be a link's."""
    path: str
    """The way from the seal's folder to the real first file. Of a very long one, the end."""

    @staticmethod
    def of(files: Sequence[LocalFile], seal_path: Path, *, was_sound: bool) -> "SealOrigin":
        name = shard_name(files[0].file_name)
        way = way_to(files[0].sibling_path(name), seal_path)
        return SealOrigin(was_sound, *latest_times(files), name_hash(name), way)

    @staticmethod
    def unpacked(data: bytes) -> "SealOrigin":
        was_sound, modified_ns, changed_ns, hashed, path = _LAYOUT.unpack(data)
        return SealOrigin(was_sound, modified_ns, changed_ns, hashed, os.fsdecode(path.partition(b"\0")[0]))

    def packed(self) -> bytes:
        path = os.fsencode(self.path)[-_PATH_BYTES:]
        return _LAYOUT.pack(self.was_sound, self.modified_ns, self.changed_ns, self.name_hash, path)

    def file(self, seal_path: Path) -> Path:
        """Where the sealed file lies, unless it or the seal has moved."""
        return Path(os.path.normpath(Path(os.path.realpath(seal_path)).parent / self.path))


def latest_times(files: Sequence[LocalFile]) -> tuple[int, int]:
    return max(file.version.modified_ns for file in files), max(file.version.changed_ns for file in files)


def name_hash(name: str) -> bytes:
    return hashlib.sha256(os.fsencode(name)).digest()[:8]


def way_to(path: Path, seal_path: Path) -> str:
    """A relative path, so that a seal which is passed on tells little, and folders can move together."""
    file, folder = Path(os.path.realpath(path)), Path(os.path.realpath(seal_path.parent))
    # On Windows no relative path leads to another drive.
    return (Path(os.path.relpath(file, folder)) if file.drive == folder.drive else file).as_posix()
