"""Opening a results file: to read it, even during a run, or as its only writer."""

import collections
import contextlib
import os
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from faultscope.base.drafts import drafts_in
from faultscope.base.errors import FaultscopeError, FormatError, InputError, OutputError, SourceError, option
from faultscope.base.files import StrPath, check_output, expanded
from faultscope.base.progress import log
from faultscope.base.system import system
from faultscope.campaign.store.database import (
    APPLICATION_ID,
    SCHEMA_VERSION,
    Database,
    copy_database,
    files_of,
    set_aside,
)
from faultscope.campaign.store.migrations import Version1Store
from faultscope.campaign.store.store import SpareTrials, Store

_COPY_ATTEMPTS, _COPY_PAUSE_S = 100, 0.1


def has_our_mark(path: Path) -> bool:
    """Whether it is a results file. Either of two marks will do, so that one flip leaves it ours."""
    try:
        with path.open("rb") as file:
            start = file.read(4096)
    except OSError as error:
        raise SourceError(f"Can't read {path}: {error.strerror}.") from error
    return start[68:72] == APPLICATION_ID.to_bytes(4) or b"CREATE TABLE trials (trial_id INTEGER" in start


@contextlib.contextmanager
def _opened(path: StrPath, mode: str, *, name: StrPath | None = None, locks: bool = True) -> Iterator[Store]:
    with contextlib.closing(Database(path, mode, name=name, locks=locks)) as database:
        with database.transaction(writing=False):
            store = _verified(database)
        try:
            yield store
        except (IndexError, KeyError) as error:
            # Without checksums, damage can show as a reference to something that isn't there.
            if database.version > 1:
                raise
            raise database.damaged(f"its tables don't agree ({error!r})") from error


def _verified(database: Database) -> Store:
    [(version,)] = database.query("PRAGMA user_version")
    if version > SCHEMA_VERSION:
        raise FormatError(
            f"{database.name} has schema version {version}, and this faultscope reads up to "
            f"{SCHEMA_VERSION}. Upgrade it. If no later one wrote the file, it is damaged: repeat the "
            f"campaign with {option('salvage')}."
        )
    if not version and database.is_blank():
        return Store(database)
    database.version = version if version > 0 else SCHEMA_VERSION
    database.require_sound_structure()
    store = Version1Store(database) if version == 1 else Store(database)
    store.verify()
    return store


@contextlib.contextmanager
def read_store(path: StrPath) -> Iterator[Store]:
    if not expanded(path).is_file():
        raise SourceError(f"There is no results file {path}. `campaign run` makes one.")
    if not has_our_mark(expanded(path)):
        raise InputError(f"{path} is no campaign's results file. Name the {option('out')} of `campaign run`.")
    # Writable only so that SQLite can roll back what a killed writer left half done.
    with _opened(path, "rw") if _can_share(expanded(path).resolve()) else scratch_copy(path) as store:
        if store.is_blank():
            raise InputError(f"{path} holds no campaign yet. Start `campaign run` again.")
        yield store


@contextlib.contextmanager
def write_store(
    path: StrPath, *, force: bool, inputs: Sequence[StrPath], salvage: bool = False
) -> Iterator[Store]:
    """Open or create a results file. `force` starts a new one, and keeps the old one's results beside it."""
    check_output(path, force=True, inputs=inputs)
    file = Path(os.path.realpath(expanded(path)))
    with _locked(file, path) as locks:
        spare: SpareTrials = {}
        if file.exists() and file.stat().st_size:
            if force:
                _make_way(file, path)
            elif not has_our_mark(file):
                raise OutputError(
                    f"{path} exists and is no campaign's results file. Pass {option('force')} to replace it."
                )
            elif salvage and not _is_sound(path):
                from faultscope.campaign.store.salvage import salvage_in_place

                spare = salvage_in_place(file)
        with _opened(path, "rwc", locks=locks) as store:
            _read_every_trial(store)
            store.spare_trials = spare
            yield store


def holds_results(path: StrPath) -> bool:
    """Whether it is a results file with more than a plan, or one that can't be read to tell."""
    if not (expanded(path).is_file() and has_our_mark(expanded(path))):
        return False
    try:
        with read_store(path) as store:
            return store.has_results()
    except FaultscopeError:
        return True


def _make_way(file: Path, name: StrPath) -> None:
    """Set a file aside for a new run.

    Only a mere plan is deleted. A file that isn't ours may be one whose first page is lost.
    """
    if has_our_mark(file) and not holds_results(file):
        for each in files_of(file):
            each.unlink()
        return
    kept = system.quote(str(set_aside(file, "replaced")))
    log.warning(
        "What %s held is kept in %s. `faultscope campaign report %s` reads those results, and their own "
        "command resumes them with that file as %s.",
        *(name, kept, kept, option("out")),
    )


@contextlib.contextmanager
def scratch_copy(path: StrPath) -> Iterator[Store]:
    """A copy of a results file, taken between two commits. Whatever is written to it is forgotten."""
    file = expanded(path).resolve()

    def state() -> list[tuple[int, int]]:
        return [(status.st_mtime_ns, status.st_size) for status in map(Path.stat, files_of(file))]

    for _ in range(_COPY_ATTEMPTS):
        with tempfile.TemporaryDirectory(prefix="faultscope-") as folder:
            copy = None
            # A journal comes and goes with each commit.
            with contextlib.suppress(FileNotFoundError):
                before, copied = state(), copy_database(file, folder)
                copy = copied if state() == before else None
            if copy:
                with _opened(copy, "rw", name=path, locks=False) as opened:
                    yield opened
                return
        time.sleep(_COPY_PAUSE_S)
    raise SourceError(f"{path} can't be locked, and changes too often to be copied. Wait for its campaign.")


def _can_share(file: Path) -> bool:
    """Whether SQLite can read it where it lies. For WAL mode or a journal, it must write in the folder."""
    with file.open("rb") as opened:
        needs_folder = opened.read(20)[18:] == b"\2\2" or len(files_of(file)) > 1
    return system.has_locks(file) and (not needs_folder or os.access(file.parent, os.W_OK))


def _read_every_trial(store: Store) -> None:
    """Read every trial, so that damage is found before anything is written."""
    if not store.is_blank():
        for target in store.targets():
            collections.deque(store.trials(target), maxlen=0)


def _is_sound(path: StrPath) -> bool:
    try:
        with scratch_copy(path) as store:
            _read_every_trial(store)
    except FormatError:
        return False
    return True


@contextlib.contextmanager
def _locked(file: Path, name: StrPath) -> Iterator[bool]:
    """Keep other campaigns away, and yield whether the file system has locks. If not, a file stands in."""
    from filelock import FileLock, SoftFileLock, Timeout

    lock_file = file.with_name(f"{file.name}.lock")
    try:
        with drafts_in([file.parent]) as (draft,):
            locks = system.has_locks(draft)
        lock = (FileLock if locks else SoftFileLock)(lock_file, blocking=False)
        lock.acquire()
    except Timeout:
        stale = "" if locks else f" If it was killed, delete {lock_file}."
        raise OutputError(
            f"Another campaign is running on {name}. Wait for it, or name another file.{stale}"
        ) from None
    except OSError as error:
        raise OutputError(f"Can't write {name}: {error.strerror}.") from error
    try:
        yield locks
    finally:
        if locks:
            with contextlib.suppress(OSError):
                lock_file.unlink()
        lock.release()
