"""Files on this machine, opened for reading only."""

import stat
from dataclasses import dataclass
from pathlib import Path

from faultscope.errors import SourceError
from faultscope.files import StrPath, expanded


@dataclass(frozen=True)
class LocalFile:
    name: str
    path: Path
    n_bytes: int

    @staticmethod
    def open(name: StrPath) -> "LocalFile":
        # Links stay unresolved: in Hugging Face's cache, a shard's siblings lie beside the link.
        path = expanded(name).absolute()
        try:
            status = path.stat()
        except OSError as error:
            raise SourceError(f"Can't open {name}: {error.strerror}.") from error
        if not stat.S_ISREG(status.st_mode):
            kind = "a folder" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise SourceError(f"{name} is {kind}. Name a file.")
        return LocalFile(str(name), path, status.st_size)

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
        except OSError as error:
            raise SourceError(f"Can't read {self.name} at byte {byte_offset:,}: {error.strerror}.") from error
        if len(data) < wanted:
            raise SourceError(f"{self.name} shrank while it was being read. Wait until it is written.")
        return data

    def sibling(self, file_name: str) -> "LocalFile | None":
        if not self.path.with_name(file_name).is_file():
            return None
        return LocalFile.open(Path(self.name).with_name(file_name))
