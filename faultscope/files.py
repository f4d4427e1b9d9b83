"""Reading users' text files, and writing outputs without ever harming an input."""

import contextlib
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import webencodings

from faultscope.errors import InputError, OutputError

StrPath = str | os.PathLike[str]

MAX_TEXT_BYTES = 256 << 20
MAX_SHARDS = 1 << 13

_SHARD_NAME = re.compile(r"(?P<stem>.*)-(?P<index>\d{5})-of-(?P<count>\d{5})(?P<suffix>(\.\w+)?)", re.DOTALL)


def shard_names(file_name: str) -> list[str]:
    """The names of the set that a file's name makes it part of. A plain name is a set of one."""
    match = _SHARD_NAME.fullmatch(file_name)
    if not match or not 1 <= int(match["index"]) <= int(match["count"]) <= MAX_SHARDS:
        return [file_name]
    indices = range(1, int(match["count"]) + 1)
    return [f"{match['stem']}-{index:05}-of-{match['count']}{match['suffix']}" for index in indices]


def expanded(path: StrPath) -> Path:
    """With `~` as a shell reads it: a name such as `~draft.gguf`, which is nobody's home, stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on such a name)


def read_text(path: StrPath) -> str:
    """A text file as UTF-8, or as its byte order mark says, with every line ending in a plain newline."""
    try:
        with expanded(path).open("rb") as file:
            data = file.read(MAX_TEXT_BYTES + 1)
        if len(data) > MAX_TEXT_BYTES:
            raise InputError(f"{path} is larger than {MAX_TEXT_BYTES >> 20} MiB, the limit for a text file.")
        text: str = webencodings.decode(data, "utf-8", errors="strict")[0]
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (at byte {error.start:,}). Save it as UTF-8.") from error
    if "\0" in text:
        raise InputError(f"{path} holds NUL bytes, so it is binary or unmarked UTF-16. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def cache_dir() -> Path:
    """Where built models and other things that can be made again are kept."""
    if chosen := os.environ.get("FAULTSCOPE_CACHE"):
        return expanded(chosen).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "faultscope"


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


def check_output(path: StrPath, *, force: bool, inputs: Iterable[StrPath] = ()) -> None:
    """Refuse an output that is an input or its sibling shard by any name, or exists without `force`."""
    target = Path(os.path.realpath(_place(path)))
    for source in _with_siblings(inputs) if target.exists() else ():
        if source.exists() and target.samefile(source):
            raise OutputError(f"{path} is the input {source}, which is never written to. Name another file.")
    if target.exists() and not target.is_file():
        raise OutputError(f"{path} is a {'folder' if target.is_dir() else 'special file'}. Name a file.")
    if os.path.lexists(_place(path)) and not force:
        raise OutputError(f"{path} exists. Pass --force to replace it.")


@contextlib.contextmanager
def atomic_outputs(
    paths: Sequence[StrPath], *, force: bool, inputs: Iterable[StrPath] = ()
) -> Iterator[list[Path]]:
    """Yield a draft path for each output. The drafts take the outputs' names only if the block succeeds."""
    inputs = list(inputs)
    for path in paths:
        check_output(path, force=force, inputs=inputs)
    targets = [_place(path) for path in paths]
    drafts = [target.with_name(f".faultscope-{secrets.token_hex(6)}.part") for target in targets]
    try:
        for draft in drafts:
            draft.parent.mkdir(parents=True, exist_ok=True)
            draft.touch(exist_ok=False)
        yield drafts
        for draft in drafts:
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
        for draft, target in zip(drafts, targets, strict=True):
            draft.replace(target)
    except OSError as error:
        raise OutputError(f"Can't write {paths[0]}: {error.strerror or error}.") from error
    finally:
        for draft in drafts:
            with contextlib.suppress(OSError):
                draft.unlink()


@contextlib.contextmanager
def atomic_output(path: StrPath, *, force: bool, inputs: Iterable[StrPath] = ()) -> Iterator[Path]:
    """`atomic_outputs` for one file."""
    with atomic_outputs([path], force=force, inputs=inputs) as (draft,):
        yield draft


def write_text(path: StrPath, text: str, *, force: bool, inputs: Iterable[StrPath] = ()) -> None:
    """An atomic output in UTF-8. A file name in the text that is no Unicode shows as escapes."""
    with atomic_output(path, force=force, inputs=inputs) as draft:
        draft.write_text(text, "utf-8", errors="backslashreplace")
