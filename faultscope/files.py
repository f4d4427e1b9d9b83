"""Reading users' text files, and writing outputs without ever harming an input."""

import contextlib
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import webencodings

from faultscope.errors import InputError, OutputError

StrPath = str | os.PathLike[str]

MAX_TEXT_BYTES = 256 << 20


def read_text(path: StrPath) -> str:
    """A text file as UTF-8, or as its byte order mark says, with every line ending in a plain newline."""
    try:
        with Path(path).open("rb") as file:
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
        return Path(chosen).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "faultscope"


def check_output(path: StrPath, *, force: bool, inputs: Iterable[StrPath] = ()) -> None:
    """Refuse an output that is an input under any name, or that exists without `force`."""
    target = Path(os.path.realpath(path))
    for source in inputs:
        if target.exists() and Path(source).exists() and target.samefile(source):
            raise OutputError(f"{path} is the input {source}, which is never written to. Name another file.")
    if target.exists() and not target.is_file():
        raise OutputError(f"{path} is a {'folder' if target.is_dir() else 'special file'}. Name a file.")
    if os.path.lexists(path) and not force:
        raise OutputError(f"{path} exists. Pass --force to replace it.")


@contextlib.contextmanager
def atomic_outputs(
    paths: Sequence[StrPath], *, force: bool, inputs: Iterable[StrPath] = ()
) -> Iterator[list[Path]]:
    """Yield a draft path for each output. The drafts take the outputs' names only if the block succeeds."""
    inputs = list(inputs)
    for path in paths:
        check_output(path, force=force, inputs=inputs)
    targets = [Path(os.path.realpath(Path(path).parent)) / Path(path).name for path in paths]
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
