"""The results file's lowest layer: JSON records in SQLite, each under a checksum.

SQLite notices damage to its own structure, but not a flipped bit in a value. So every record carries a CRC
that also covers its key, and one record, the contents, says how many of each kind there must be.
"""

import contextlib
import itertools
import os
import shutil
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from zlib_ng.zlib_ng import crc32

from faultscope.base.errors import FormatError, OutputError, option
from faultscope.base.files import StrPath, expanded
from faultscope.base.system import system

T = TypeVar("T")

SCHEMA_VERSION = 3
APPLICATION_ID = int.from_bytes(b"FSCP")
SCHEMA = (
    """CREATE TABLE records (kind TEXT, position INTEGER, number INTEGER, record TEXT, checksum INTEGER,
        PRIMARY KEY (kind, position, number))""",
    "CREATE TABLE trials (trial_id INTEGER PRIMARY KEY, record TEXT, checksum INTEGER)",
    f"PRAGMA application_id = {APPLICATION_ID}",
)

_BUSY_TIMEOUT_S = 600
# These tell of the machine. Any other complaint of SQLite's tells of the file.
_NO_DAMAGE = ("BUSY", "CANTOPEN", "FULL", "IOERR", "LOCKED", "PERM", "READONLY")


class DamagedError(FormatError):
    def __init__(self, path: StrPath, found: str, *, version: int = SCHEMA_VERSION) -> None:
        advice = (
            f"To keep what is intact and redo the rest, repeat the campaign with {option('salvage')}."
            if version > 1
            else "Its version has no checksums to tell intact trials by. Use another copy, or repeat the "
            f"campaign with {option('force')}."
        )
        super().__init__(f"{system.quote(os.fspath(path))} is damaged: {found}. {advice}")


def checksum(kind: str, position: int, number: int, record: bytes) -> int:
    return crc32(record, crc32(f"{kind} {position} {number}".encode()))


def files_of(file: Path) -> list[Path]:
    """A database's file, and those beside it in which SQLite has part of its content."""
    beside = (file.with_name(file.name + suffix) for suffix in ("-journal", "-wal"))
    return [file, *filter(Path.exists, beside)]


def copy_database(file: Path, folder: StrPath) -> Path:
    for each in files_of(file):
        shutil.copyfile(each, Path(folder) / each.name)
    return Path(folder) / file.name


def set_aside(file: Path, label: str) -> Path:
    """Give a database the first free name among `FILE.LABEL`, `FILE.LABEL1` and so on."""
    names = (file.with_name(f"{file.name}.{label}{number or ''}") for number in itertools.count())
    kept = next(name for name in names if not os.path.lexists(name))
    try:
        for each in files_of(file):
            each.rename(kept.with_name(kept.name + each.name.removeprefix(file.name)))
        file.with_name(f"{file.name}-shm").unlink(missing_ok=True)
    except OSError as error:
        raise OutputError(f"Can't keep {file} as {kept}: {error.strerror}.") from error
    return kept


class Database:
    """One connection. Text comes back as bytes, since damaged text need not be UTF-8."""

    def __init__(self, path: StrPath, mode: str, *, name: StrPath | None = None, locks: bool = True) -> None:
        """Connect to a file. Without `locks`, nothing else may have it open."""
        self.name = os.fspath(path if name is None else name)
        self._file = expanded(path).resolve()
        self.version = SCHEMA_VERSION
        # A rollback journal rather than WAL: the run stays one file, and works on a cluster's shared disk.
        with self._translated():
            # Escaped whole, since SQLite would take a network drive's server for a host.
            uri = f"file:{quote(os.fsencode(self._file), safe='')}?mode={mode}"
            if not locks:
                uri += f"&vfs={system.SQLITE_VFS_WITHOUT_LOCKS}"
            self._connection = sqlite3.connect(uri, uri=True, timeout=_BUSY_TIMEOUT_S, isolation_level=None)
        self._connection.text_factory = bytes
        # What a new plan replaces must not linger in free pages: it may be a user's text.
        self.query("PRAGMA secure_delete = ON")
        if not locks:
            # Another program may have left it in WAL mode, which needs locks unless it is held exclusively.
            for setting in ("locking_mode = EXCLUSIVE", "journal_mode = DELETE", "locking_mode = NORMAL"):
                self.query(f"PRAGMA {setting}")

    def make_private(self) -> None:
        """Leave it to its owner alone, on a file system that has permissions. Its journals follow it."""
        system.make_private(self._file)

    def damaged(self, found: str) -> DamagedError:
        return DamagedError(self.name, found, version=self.version)

    @contextlib.contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            code = getattr(error, "sqlite_errorname", "").removeprefix("SQLITE_")
            if code.startswith(_NO_DAMAGE):
                raise OutputError(
                    f"Can't use {self.name}: {error}. The trials that it holds are kept."
                ) from error
            raise self.damaged(str(error)) from error
        except (UnicodeDecodeError, MemoryError) as error:
            raise self.damaged("SQLite can't make sense of it") from error

    def query(self, statement: str, *arguments: object) -> list[Any]:
        with self._translated():
            return self._connection.execute(statement, arguments).fetchall()

    def insert(self, statement: str, rows: Sequence[Sequence[object]]) -> None:
        with self._translated():
            self._connection.executemany(statement, rows)

    @contextlib.contextmanager
    def transaction(self, *, writing: bool) -> Iterator[None]:
        if self._connection.in_transaction:
            yield
            return
        with self._translated(), self._connection:
            self._connection.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
            with system.guarded_journal(self._file) if writing else contextlib.nullcontext():
                yield

    def is_blank(self) -> bool:
        return not self.query("SELECT 1 FROM sqlite_master")

    def require_sound_structure(self) -> None:
        """Have SQLite check the file. Call it within a transaction, so that no writer is at work."""
        [(n_pages,)], [(page_bytes,)] = self.query("PRAGMA page_count"), self.query("PRAGMA page_size")
        # In WAL mode the newest pages lie in a second file.
        n_bytes = sum(file.stat().st_size for file in files_of(self._file))
        if n_bytes < n_pages * page_bytes:
            raise self.damaged(f"it has {n_bytes:,} of its {n_pages * page_bytes:,} bytes")
        [(verdict,), *_] = self.query("PRAGMA integrity_check(1)")
        if verdict != b"ok":
            raise self.damaged(verdict.decode(errors="replace").splitlines()[-1])

    def decoded(self, record: bytes, shape: type[T]) -> T:
        try:
            return msgspec.json.decode(record, type=shape)
        except (msgspec.DecodeError, TypeError, UnicodeDecodeError) as error:
            raise self.damaged(f"a record can't be read ({error})") from error

    def get(self, kind: str, position: int, count: int) -> list[bytes]:
        """The first `count` records of a kind."""
        found = self.query(
            "SELECT record, checksum FROM records WHERE kind = ? AND position = ? AND number < ? "
            "ORDER BY number",
            *(kind, position, count),
        )
        if len(found) != count:
            raise self.damaged(f"it lacks some records of the kind {kind}")
        for number, (record, stored) in enumerate(found):
            if not isinstance(record, bytes) or checksum(kind, position, number, record) != stored:
                raise self.damaged(f"a record of the kind {kind} fails its checksum")
        return [record for record, _ in found]

    def put(self, kind: str, position: int, first: int, records: Sequence[object]) -> None:
        texts = enumerate(map(msgspec.json.encode, records), first)
        self.insert(
            # A record that is written again keeps its row id, so that a salvage finds no long gaps.
            "INSERT INTO records VALUES (?, ?, ?, CAST(? AS TEXT), ?) ON CONFLICT (kind, position, number) "
            "DO UPDATE SET record = excluded.record, checksum = excluded.checksum",
            [
                (kind, position, number, text, checksum(kind, position, number, text))
                for number, text in texts
            ],
        )

    def close(self) -> None:
        self._connection.close()
