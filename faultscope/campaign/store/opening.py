"""Opening a results file: to read it, even during a run, or as its only writer."""

import collections
import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from faultscope.campaign.store.database import APPLICATION_ID, SCHEMA_VERSION, Database
from faultscope.campaign.store.migrations import Version1Store
from faultscope.campaign.store.store import SpareTrials, Store
from faultscope.errors import FormatError, InputError, OutputError, SourceError, option
from faultscope.files import StrPath, check_output, expanded


def has_our_mark(path: Path) -> bool:
    """By either of two marks, so that a flip in one makes a damaged results file and not a stranger's."""
    with path.open("rb") as file:
        start = file.read(4096)
    return start[68:72] == APPLICATION_ID.to_bytes(4) or b"CREATE TABLE trials (trial_id INTEGER" in start


@contextlib.contextmanager
def _opened(path: StrPath, mode: str, *, name: StrPath | None = None) -> Iterator[Store]:
    with contextlib.closing(Database(path, mode, name=name)) as database:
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
    database.version = 1 if version == 1 else SCHEMA_VERSION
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
    with _opened(path, "rw") as store:
        if store.is_blank():
            raise InputError(f"{path} holds no campaign yet. Start `campaign run` again.")
        yield store


@contextlib.contextmanager
def write_store(
    path: StrPath, *, force: bool, inputs: Sequence[StrPath], salvage: bool = False
) -> Iterator[Store]:
    """Open or create a results file. Only `force` replaces a file of another kind."""
    check_output(path, force=True, inputs=inputs)
    file = Path(os.path.realpath(expanded(path)))
    with _locked(file, path):
        spare: SpareTrials = {}
        if file.exists() and file.stat().st_size:
            if force:
                file.unlink()
            elif not has_our_mark(file):
                raise OutputError(
                    f"{path} exists and is no campaign's results file. Pass {option('force')} to replace it."
                )
            elif salvage and not _is_sound(path):
                from faultscope.campaign.store.salvage import salvage_in_place

                spare = salvage_in_place(file)
        with _opened(path, "rwc") as store:
            _read_every_trial(store)
            store.spare_trials = spare
            yield store


@contextlib.contextmanager
def scratch_copy(store: Store) -> Iterator[Store]:
    """A copy of a file that is locked for writing. Whatever is written to it is forgotten."""
    with tempfile.TemporaryDirectory(prefix="faultscope-") as folder:
        copy = shutil.copyfile(expanded(store.path), Path(folder) / "copy")
        with _opened(copy, "rw", name=store.path) as opened:
            yield opened


def _read_every_trial(store: Store) -> None:
    """So that damage is found before anything is written."""
    if not store.is_blank():
        for target in store.targets():
            collections.deque(store.trials(target), maxlen=0)


def _is_sound(path: StrPath) -> bool:
    try:
        with _opened(path, "rw") as store:
            _read_every_trial(store)
    except FormatError:
        return False
    return True


@contextlib.contextmanager
def _locked(file: Path, name: StrPath) -> Iterator[None]:
    from filelock import FileLock, Timeout

    lock = FileLock(file.with_name(f"{file.name}.lock"), blocking=False)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise OutputError(
            f"Another campaign is running on {name}. Wait for it, or name another file."
        ) from None
    except OSError as error:
        raise OutputError(f"Can't write {name}: {error.strerror}.") from error
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
