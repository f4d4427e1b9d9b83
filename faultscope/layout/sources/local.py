"""Files on this machine, opened for reading only, each held to the version that was opened."""

import os
import stat
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from faultscope.base.errors import SourceError
from faultscope.base.files import StrPath, expanded
from faultscope.base.system import system
from faultscope.layout.sources.base import ChangedError


class Version(NamedTuple):
    """What a rename or a write changes. A tool can set the time of modification back, but not of change."""

    inode: int
    n_bytes: int
    modified_ns: int
    changed_ns: int

    @staticmethod
    def of(status: os.stat_result, changed_ns: int) -> "Version":
        return Version(status.st_ino, status.st_size, status.st_mtime_ns, changed_ns)


@dataclass(frozen=True)
class LocalFile:
    """One version of a file on disk. It keeps no descriptor, so thousands can be sent to a worker."""

    name: str
    path: Path
    version: Version

    @staticmethod
    def open(name: StrPath) -> "LocalFile":
        if not os.fspath(name):
            raise SourceError("A file's name is empty. Name a file.")
        # Links stay unresolved: in Hugging Face's cache, a shard's siblings lie beside the link.
        path = expanded(name).absolute()
        try:
            status, changed_ns = system.status_of(path)
        except OSError as error:
            raise SourceError(f"Can't open {name}: {error.strerror}.") from error
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise SourceError(f"{name} is {kind}. Name a file.")
        return LocalFile(os.fspath(name), path, Version.of(status, changed_ns))

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def n_bytes(self) -> int:
        return self.version.n_bytes

    @property
    def file_name(self) -> str:
        return self.path.name

    def read(self, byte_offset: int, n_bytes: int) -> bytes:
        wanted = max(0, min(n_bytes, self.n_bytes - byte_offset))
        if not wanted:
            return b""
        try:
            with self.path.open("rb") as file:
                file.seek(byte_offset)
                data = file.read(wanted)
                # A write is stamped before its bytes can be read, so looking afterwards misses none.
                found = Version.of(*system.status_of(file.fileno()))
        except FileNotFoundError:
            raise self._changed() from None
        except OSError as error:
            raise SourceError(f"Can't read {self.name} at byte {byte_offset:,}: {error.strerror}.") from error
        if found != self.version or len(data) < wanted:
            raise self._changed()
        return data

    def require_unchanged(self) -> None:
        """Refuse a file that changed while something else, such as llama.cpp, read it by its path."""
        try:
            found = Version.of(*system.status_of(self.path))
        except OSError:
            raise self._changed() from None
        if found != self.version:
            raise self._changed()

    def _changed(self) -> ChangedError:
        return ChangedError(
            f"{self.name} changed while it was in use: it was written to, replaced or removed. "
            "Wait until nothing changes it, and try again."
        )

    def sibling_path(self, file_name: str) -> Path:
        """Where the shard of that name belongs, whether or not it is there."""
        return self.path.with_name(file_name)

    def sibling(self, file_name: str) -> "LocalFile | None":
        if not self.sibling_path(file_name).is_file():
            return None
        return LocalFile.open(Path(self.name).with_name(file_name))
