"""The results file: one SQLite database with one writer. docs/results-file.md describes it."""

import contextlib
import os
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

from faultscope.campaign.records import Calibration, RunInfo, Target
from faultscope.campaign.spec import MAX_TRIALS
from faultscope.campaign.stats.strata import Cell, Design, Part
from faultscope.errors import FormatError, InputError, OutputError, SourceError
from faultscope.files import StrPath, check_output, expanded

T = TypeVar("T")

SCHEMA_VERSION = 1

_APPLICATION_ID = int.from_bytes(b"FSCP")
# Rows are read a page at a time, so that a slow reader never keeps the writer waiting.
_PAGE_ROWS = 20_000
_BUSY_TIMEOUT_S = 600
_SCHEMA = (
    "CREATE TABLE run (id INTEGER PRIMARY KEY CHECK (id = 0), info TEXT NOT NULL)",
    "CREATE TABLE models (position INTEGER PRIMARY KEY, target TEXT NOT NULL)",
    "CREATE TABLE designs (position INTEGER PRIMARY KEY, cells TEXT NOT NULL, parts BLOB NOT NULL)",
    """CREATE TABLE calibrations (
        position INTEGER, kind TEXT, calibration TEXT NOT NULL, PRIMARY KEY (position, kind))""",
    """CREATE TABLE trials (
        trial_id INTEGER PRIMARY KEY, cell INTEGER NOT NULL, cut INTEGER, site INTEGER, bits BLOB,
        tensor TEXT, role TEXT, layer INTEGER, block INTEGER, field TEXT, field_bit INTEGER,
        kind TEXT NOT NULL, status TEXT NOT NULL, method TEXT, nll REAL, kl_mean REAL, top1_changed INTEGER,
        identical INTEGER NOT NULL, flat INTEGER NOT NULL, retokenized INTEGER NOT NULL, detail TEXT,
        seconds REAL NOT NULL, alarms INTEGER, generated TEXT)""",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {SCHEMA_VERSION}",
)


class StoredTrial(NamedTuple):
    """A row of `trials`. The columns from `status` to `seconds` are a Measurement's fields."""

    trial_id: int
    cell: int
    cut: int | None
    site: int | None
    bits: bytes | None
    tensor: str | None
    role: str | None
    layer: int | None
    block: int | None
    field: str | None
    field_bit: int | None
    kind: str
    status: Any
    method: Any
    nll: float | None
    kl_mean: float | None
    top1_changed: int | None
    identical: int
    flat: int
    retokenized: int
    detail: str | None
    seconds: float
    alarms: int | None
    """Bit i is the verdict of the calibration's defence i."""
    generated: str | None


def first_trial_id(target: Target) -> int:
    return target.position * MAX_TRIALS


def as_text(record: object) -> str:
    return msgspec.json.encode(record).decode()


class Store:
    """A model's trials are always a prefix of its order of draws, so pending just means absent."""

    def __init__(self, path: StrPath, connection: sqlite3.Connection) -> None:
        self.path = os.fspath(path)
        self._db = connection

    def _decoded(self, shape: type[T], query: str, *arguments: object) -> list[T]:
        found = self._db.execute(query, arguments).fetchall()
        return [msgspec.json.decode(text, type=shape) for (text,) in found]

    def is_blank(self) -> bool:
        return not self._db.execute("SELECT 1 FROM sqlite_master").fetchall()

    def has_trials(self) -> bool:
        return not self.is_blank() and bool(self._db.execute("SELECT 1 FROM trials LIMIT 1").fetchall())

    def info(self) -> RunInfo:
        return self._decoded(RunInfo, "SELECT info FROM run")[0]

    def targets(self) -> list[Target]:
        return self._decoded(Target, "SELECT target FROM models ORDER BY position")

    def cells(self, target: Target) -> list[Cell]:
        return self._decoded(list[Cell], "SELECT cells FROM designs WHERE position = ?", target.position)[0]

    def design(self, target: Target) -> Design:
        query = "SELECT parts FROM designs WHERE position = ?"
        [(parts,)] = self._db.execute(query, (target.position,)).fetchall()
        return Design(self.cells(target), msgspec.msgpack.decode(parts, type=list[Part]))

    def calibrations(self, target: Target) -> dict[str, Calibration]:
        query = "SELECT calibration FROM calibrations WHERE position = ? ORDER BY rowid"
        return {found.kind: found for found in self._decoded(Calibration, query, target.position)}

    def count(self, target: Target) -> int:
        first = first_trial_id(target)
        query = "SELECT max(trial_id) FROM trials WHERE trial_id >= ? AND trial_id < ?"
        [(last,)] = self._db.execute(query, (first, first + MAX_TRIALS)).fetchall()
        return 0 if last is None else int(last) - first + 1

    def pages(self, target: Target, count: int, columns: Sequence[str]) -> Iterator[list[Any]]:
        """Some columns of a model's first `count` trials."""
        first = first_trial_id(target)
        query = (
            f"SELECT {', '.join(columns)} FROM trials WHERE trial_id >= ? AND trial_id < ? ORDER BY trial_id"
        )
        for start in range(first, first + count, _PAGE_ROWS):
            end = min(start + _PAGE_ROWS, first + count)
            page = self._db.execute(query, (start, end)).fetchall()
            if len(page) != end - start:
                raise FormatError(
                    f"{self.path} lacks some trials from {start} on, so it was edited or damaged."
                )
            yield page

    def trials(self, target: Target, count: int) -> Iterator[StoredTrial]:
        for page in self.pages(target, count, StoredTrial._fields):
            yield from map(StoredTrial._make, page)

    def trial(self, trial_id: int) -> StoredTrial | None:
        found = self._db.execute("SELECT * FROM trials WHERE trial_id = ?", (trial_id,)).fetchall()
        return StoredTrial._make(found[0]) if found else None

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def begin(self, info: RunInfo, targets: Sequence[Target], *, afresh: bool) -> None:
        """Record what the run now consists of. `afresh` drops all that it held."""
        with self._transaction():
            for statement in _SCHEMA if self.is_blank() else ():
                self._db.execute(statement)
            for table in ("models", *(("designs", "calibrations", "trials") if afresh else ())):
                self._db.execute(f"DELETE FROM {table}")
            self._db.execute("REPLACE INTO run VALUES (0, ?)", (as_text(info),))
            self._db.executemany(
                "INSERT INTO models VALUES (?, ?)", [(t.position, as_text(t)) for t in targets]
            )

    def put_target(self, target: Target, design: Design | None = None) -> None:
        with self._transaction():
            self._db.execute("REPLACE INTO models VALUES (?, ?)", (target.position, as_text(target)))
            if design:
                row = (target.position, as_text(design.cells), msgspec.msgpack.encode(design.parts))
                self._db.execute("REPLACE INTO designs VALUES (?, ?, ?)", row)

    def put_calibration(self, target: Target, calibration: Calibration) -> None:
        row = (target.position, calibration.kind, as_text(calibration))
        with self._transaction():
            self._db.execute("INSERT INTO calibrations VALUES (?, ?, ?)", row)

    def append(self, trials: Sequence[StoredTrial]) -> None:
        marks = ", ".join("?" * len(StoredTrial._fields))
        with self._transaction():
            self._db.executemany(f"INSERT INTO trials VALUES ({marks})", trials)


def _has_our_mark(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(100)
    return header.startswith(b"SQLite format 3\0") and header[68:72] == _APPLICATION_ID.to_bytes(4)


@contextlib.contextmanager
def _connected(path: StrPath, mode: str) -> Iterator[Store]:
    # A rollback journal rather than WAL: the run stays one file, and works on a cluster's shared disk.
    uri = f"{expanded(path).absolute().as_uri()}?mode={mode}"
    try:
        connection = sqlite3.connect(uri, uri=True, timeout=_BUSY_TIMEOUT_S, isolation_level=None)
        with contextlib.closing(connection):
            version = connection.execute("PRAGMA user_version").fetchone()[0]
            if version > SCHEMA_VERSION:
                raise FormatError(
                    f"{path} has schema version {version}, and this faultscope reads up to {SCHEMA_VERSION}. "
                    "Upgrade it."
                )
            yield Store(path, connection)
    except sqlite3.OperationalError as error:
        raise OutputError(f"Can't use {path}: {error}. The trials that it holds are kept.") from error
    except (sqlite3.DatabaseError, msgspec.DecodeError) as error:
        raise FormatError(f"{path} is damaged: {error}.") from error


@contextlib.contextmanager
def read_store(path: StrPath) -> Iterator[Store]:
    """Open a results file, which may be in the middle of a run."""
    if not expanded(path).is_file():
        raise SourceError(f"There is no results file {path}. `campaign run --out` makes one.")
    if not _has_our_mark(expanded(path)):
        raise InputError(f"{path} is no campaign's results file. Name the --out of `campaign run`.")
    # Writable only so that SQLite can roll back what a killed writer left half done.
    with _connected(path, "rw") as store:
        if store.is_blank():
            raise InputError(f"{path} holds no campaign yet. Start `campaign run` again.")
        try:
            yield store
        except LookupError as error:
            raise FormatError(f"{path} is damaged: its tables don't agree ({error!r}).") from error


@contextlib.contextmanager
def write_store(path: StrPath, *, force: bool, inputs: Sequence[StrPath]) -> Iterator[Store]:
    """Open or create a results file as its only writer. Only `force` replaces a file of another kind."""
    from filelock import FileLock, Timeout

    file = Path(os.path.realpath(expanded(path)))
    check_output(path, force=True, inputs=inputs)
    lock = FileLock(file.with_name(f"{file.name}.lock"), blocking=False)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise OutputError(
            f"Another campaign is running on {path}. Wait for it, or name another file."
        ) from None
    except OSError as error:
        raise OutputError(f"Can't write {path}: {error.strerror}.") from error
    try:
        if file.exists() and file.stat().st_size and (force or not _has_our_mark(file)):
            if not force:
                raise OutputError(
                    f"{path} exists and is no campaign's results file. Pass --force to replace it."
                )
            file.unlink()
        with _connected(path, "rwc") as store:
            yield store
    finally:
        with contextlib.suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
