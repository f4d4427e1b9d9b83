"""The KLs that a search has measured, kept in the cache so that it resumes and other sizes reuse them."""

import contextlib
import hashlib
import zlib
from collections.abc import Callable
from pathlib import Path

import msgspec
import numpy as np

from faultscope.base.arrays import Floats
from faultscope.base.files import cache_dir
from faultscope.base.progress import log
from faultscope.layout.container import Model

VERSION = 1
"""Of the lines, and of what a run measures."""


class _Line(msgspec.Struct, array_like=True):
    run: str
    kl: bytes
    crc: int


class KeptRuns:
    """A file with a line for each run. `conditions` are all that the KLs depend on, besides a run's key.

    A line that is cut short or damaged is measured again, and a cache that can't be written only costs time.
    """

    def __init__(self, conditions: object) -> None:
        self._path = kept_path(conditions, ".jsonl")
        self._kls: dict[str, Floats] = {}
        with contextlib.suppress(OSError):
            for text in self._path.read_bytes().splitlines():
                with contextlib.suppress(ValueError, msgspec.DecodeError):
                    line = msgspec.json.decode(text, type=_Line)
                    if line.crc == zlib.crc32(line.kl):
                        self._kls[line.run] = np.frombuffer(line.kl, "<f8")
        if self._kls:
            log.info("%s runs of an earlier search are kept, and are not repeated", f"{len(self._kls):,}")

    def kl(self, key: object, measure: Callable[[], Floats]) -> Floats:
        run = digest(key)
        if run not in self._kls:
            self._kls[run] = measure()
            data = self._kls[run].astype("<f8").tobytes()
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(parents=True, exist_ok=True)
                with self._path.open("ab") as file:
                    # The break comes first, to end whatever line a killed search left.
                    file.write(b"\n" + msgspec.json.encode(_Line(run, data, zlib.crc32(data))))
        return self._kls[run]


def kept_path(conditions: object, suffix: str) -> Path:
    return cache_dir() / "blame" / f"v{VERSION}-{digest(conditions)}{suffix}"


def versions(model: Model) -> list[tuple[int, ...]]:
    """What any write to the model's files changes."""
    return [tuple(file.version) for file in model.files]


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]
