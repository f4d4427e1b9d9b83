"""Reading users' text files, and writing outputs without ever harming an input."""

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import webencodings

from faultscope.base.drafts import drafts_in
from faultscope.base.errors import InputError, OutputError, option
from faultscope.base.holders import holders_of
from faultscope.base.system import system

StrPath = str | os.PathLike[str]

MAX_TEXT_BYTES = 256 << 20
MAX_SHARDS = 1 << 13

_SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<index>\d{5})-of-(?P<count>\d{5})(?P<suffix>(\.\w+)?)", re.DOTALL)


class InUseError(OutputError):
    """A file can't be replaced because it is open or mapped, as on Windows."""

    def __init__(self, path: Path, n_replaced: int) -> None:
        names = ", ".join(f"{holder.name} (pid {holder.pid})" for holder in holders_of([path]))
        super().__init__(
            f"{path} is in use by {names or 'a program'}, so it can't be replaced and is as it was. "
            "Close it there, and run this again."
        )
        self.n_replaced = n_replaced
        """How many other files of the same job were replaced before."""


def shard_name(file_name: str, index: int = 0) -> str:
    """The name of one of the set that a file's name makes it part of, counted from 0."""
    match = _shard_match(file_name)
    return _numbered(match, index) if match else file_name


def shard_names(file_name: str) -> list[str]:
    """The names of the set that a file's name makes it part of. A plain name is a set of one."""
    match = _shard_match(file_name)
    return [_numbered(match, index) for index in range(int(match["count"]))] if match else [file_name]


def _numbered(match: re.Match[str], index: int) -> str:
    return f"{match['stem']}-{index + 1:05}-of-{match['count']}{match['suffix']}"


def _shard_match(file_name: str) -> re.Match[str] | None:
    match = _SHARD_NAME.fullmatch(file_name)
    return match if match and 1 <= int(match["index"]) <= int(match["count"]) <= MAX_SHARDS else None


def expanded(path: StrPath) -> Path:
    """With `~` as a shell reads it: a name such as `~draft.gguf`, which is nobody's home, stays as it is."""
    if "\0" in os.fspath(path):
        raise InputError(f"{os.fspath(path)!r} holds a NUL character, which no file's name can.")
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on such a name)


def read_text(path: StrPath) -> str:
    """A text file of up to MAX_TEXT_BYTES, as `decoded_text` reads it."""
    data = bytearray()
    try:
        with expanded(path).open("rb") as file:
            # One read of the limit would allocate all of it, which Windows takes from the memory at once.
            while len(data) <= MAX_TEXT_BYTES and (piece := file.read(1 << 16)):
                data += piece
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    if len(data) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB, the limit for a text file.")
    return decoded_text(bytes(data), path)


def decoded_text(data: bytes, path: StrPath) -> str:
    """Bytes as UTF-8, or as their byte order mark says, with every line ending in a plain newline."""
    try:
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.start:,}). Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is binary or unmarked UTF-16. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def cache_dir() -> Path:
    """Where built models and other things that can be made again are kept."""
    if chosen := os.environ.get("FAULTSCOPE_CACHE"):
        return expanded(chosen).absolute()
    # `~` stays as it is for a user without a home, as in a container.
    caches = expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return _temporary_cache() if caches.parts[:1] == ("~",) else caches / "faultscope"


def _temporary_cache() -> Path:
    """A folder among the temporary files that only this user can write to."""
    folder = Path(tempfile.gettempdir(), f"faultscope-{system.user_id()}")
    with contextlib.suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    if system.others_can_write(folder):
        raise OutputError(
            f"There is no home folder for a cache, and others can write to {folder}. "
            "Set FAULTSCOPE_CACHE to a folder of your own."
        )
    return folder


def _with_siblings(inputs: Iterable[StrPath]) -> set[Path]:
    """A sibling too damaged to be read as part of its model is still the user's file."""
    paths: set[Path] = set()
    for path in map(expanded, inputs):
        if path not in paths:
            paths.update(path.parent / name for name in shard_names(path.name))
    return paths


def _place(path: StrPath) -> Path:
    """The one spelling of the folder entry that an output replaces."""
    return Path(os.path.realpath(expanded(path).parent)) / expanded(path).name


def check_outputs(paths: Sequence[StrPath], *, force: bool, inputs: Iterable[StrPath] = ()) -> None:
    """Refuse an output that is an input or its sibling shard by any name, or exists without `force`."""
    if twice := [place for place, count in Counter(map(_place, paths)).items() if count > 1]:
        raise InputError(f"Two outputs name one file, {twice[0]}. Give each its own.")
    protected = {_identity(source): source for source in _with_siblings(inputs)}
    for path in paths:
        target = Path(os.path.realpath(_place(path)))
        identity = _identity(target)
        if identity and identity in protected:
            source = protected[identity]
            raise OutputError(f"{path} is the input {source}, which is never written to. Name another file.")
        if identity and not target.is_file():
            raise OutputError(f"{path} is a {'folder' if target.is_dir() else 'special file'}. Name a file.")
        if os.path.lexists(_place(path)) and not force:
            raise OutputError(f"{path} exists. Pass {option('force')} to replace it.")


def check_output(path: StrPath, *, force: bool, inputs: Iterable[StrPath] = ()) -> None:
    """`check_outputs` for one file."""
    check_outputs([path], force=force, inputs=inputs)


def require_room(folder: Path, n_bytes: int, what: str, advice: str) -> None:
    """Refuse to begin something that the folder's disk can't hold. The folder need not exist yet."""
    existing = next(each for each in (folder, *folder.absolute().parents) if each.exists())
    # Some network drives report no size at all.
    total, _, free = shutil.disk_usage(existing)
    if total and free < n_bytes:
        raise OutputError(f"{what} takes {n_bytes:,} bytes, and {free:,} are free in {folder}. {advice}")


def _identity(path: Path) -> tuple[int, int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


@contextlib.contextmanager
def _writing(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"Can't write {path}: {error.strerror or error}.") from error


def _flush(paths: Iterable[Path]) -> None:
    for path in paths:
        system.flush(path)


@contextlib.contextmanager
def atomic_outputs(
    paths: Sequence[StrPath], *, force: bool, inputs: Iterable[StrPath] = (), like: Path | None = None
) -> Iterator[list[Path]]:
    """Yield a draft path for each output. The drafts take the outputs' names only if the block succeeds.

    An output that holds another file's bytes names it as `like`, and is then open to no more users than that.
    """
    if not paths:
        yield []
        return
    check_outputs(paths, force=force, inputs=inputs)
    targets = [_place(path) for path in paths]
    with _writing(paths[0]), drafts_in([target.parent for target in targets], like=like) as drafts:
        yield drafts
        _flush(drafts)
        with contextlib.ExitStack() as undo:
            for draft, target in zip(drafts, targets, strict=True):
                if not force:
                    _claim(target, draft)
                    undo.callback(target.unlink)
                _swap_in(draft, target)
            undo.pop_all()


def _swap_in(draft: Path, target: Path, n_done: int = 0) -> None:
    try:
        system.swap_in(draft, target)
    except OSError as error:
        if error.errno != errno.EBUSY:
            raise
        raise InUseError(target, n_done) from None


def _claim(target: Path, draft: Path) -> None:
    """Take a name that must be free, in one step, so that only one of two commands can."""
    try:
        try:
            target.hardlink_to(draft)
        except OSError:
            # exFAT and some network drives have no links. There the name is empty for a moment.
            target.touch(exist_ok=False)
    except FileExistsError:
        raise OutputError(
            f"Another program made {target} meanwhile, so this result was not written. "
            f"Name another file, or pass {option('force')} to replace it."
        ) from None


@contextlib.contextmanager
def replacements(paths: Sequence[Path], *, like: Path) -> Iterator[dict[Path, Path]]:
    """Yield a draft for each file. If the block succeeds, those still in the dict are swapped in.

    Links stay, and the file that they lead to is swapped. It keeps its owner, mode and extended attributes;
    a file that is missing gets those of `like`.
    """
    targets = {path: Path(os.path.realpath(path)) for path in paths}
    folders = [target.parent for target in targets.values()]
    with _writing(paths[0]), drafts_in(folders, like=like) as drafts:
        swaps = dict(zip(targets, drafts, strict=True))
        yield swaps
        _flush(swaps.values())
        for path, draft in swaps.items():
            _take_over(draft, path if path.exists() else like)
        for n_done, (path, draft) in enumerate(swaps.items()):
            _swap_in(draft, targets[path], n_done)


def _take_over(draft: Path, original: Path) -> None:
    try:
        system.copy_access(original, draft)
    except PermissionError:
        raise OutputError(
            f"A new {original} could not keep its owner and permissions. Run this as its owner or as root."
        ) from None
    shutil.copystat(original, draft)
    # Backups go by the time of modification, and must notice the new bytes.
    os.utime(draft)


@contextlib.contextmanager
def scratch_file(beside: StrPath) -> Iterator[Path]:
    """An empty hidden file in an output's folder, which is removed afterwards."""
    with _writing(f"a scratch file beside {beside}"), drafts_in([_place(beside).parent]) as (draft,):
        yield draft


@contextlib.contextmanager
def atomic_output(
    path: StrPath, *, force: bool, inputs: Iterable[StrPath] = (), like: Path | None = None
) -> Iterator[Path]:
    """`atomic_outputs` for one file."""
    with atomic_outputs([path], force=force, inputs=inputs, like=like) as (draft,):
        yield draft


def write_text(path: StrPath, text: str, *, force: bool, inputs: Iterable[StrPath] = ()) -> None:
    """An atomic output of text."""
    with atomic_output(path, force=force, inputs=inputs) as draft:
        write_draft(draft, text)


def write_draft(draft: Path, text: str) -> None:
    """Fill a draft with text in UTF-8. A file name in the text that is no Unicode shows as escapes."""
    draft.write_text(text, "utf-8", errors="backslashreplace", newline="\n")
