"""Results without the folders of their files, which tell who made them and where."""

import re
from collections.abc import Iterable
from pathlib import PureWindowsPath
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")
S = TypeVar("S", bound=msgspec.Struct)

_ROOT = r"(?:/|~/|[A-Za-z]:[\\/]|\\\\)"
_WHOLE_PATH = re.compile(rf"{_ROOT}[^\n\\/]+[\\/][^\n]+")
# In a sentence a path starts a word, and can't be told from the next word if it has a space.
_FOLDER = r"(?:[\w.@+-]+[\\/]+)"
_FIRST_FOLDER = rf"(?<![^\s'\"`(=]){_ROOT}{_FOLDER}"
# These may have spaces, but none before a slash.
_SPACED_FOLDERS = r"""(?<![^\s'"`(=])/(?:[^/\n]*[^/\s]/)+"""


def is_absolute_path(text: str) -> bool:
    return bool(_WHOLE_PATH.fullmatch(text))


def file_name(path: str) -> str:
    """The last part of a path, whichever system wrote it."""
    return PureWindowsPath(path).name


def shared_path(path: str) -> str:
    """A path as a result may show it: an absolute one is cut to its file's name."""
    return file_name(path) if is_absolute_path(path) else path


def by_file_name(record: S, *fields: str) -> S:
    """A copy in which these fields, if they are set, hold a file's name instead of its path."""
    paths = {field: getattr(record, field) for field in fields}
    return msgspec.structs.replace(
        record, **{field: file_name(path) for field, path in paths.items() if path}
    )


def without_folders(result: T, paths: Iterable[str], *, any_spaces: bool = False) -> T:
    """A copy in whose texts every absolute path is cut to its file's name, even `paths` with spaces.

    `any_spaces` also cuts other folders that have spaces, at the risk of taking a few words along.
    """
    folders = {re.sub(r"[^\\/]*$", "", path) for path in paths if is_absolute_path(path)}
    # A message may quote a path, which doubles its backslashes.
    spellings = sorted({*folders, *(repr(folder)[1:-1] for folder in folders)}, key=len, reverse=True)
    unknown = [_SPACED_FOLDERS, _FIRST_FOLDER] if any_spaces else [_FIRST_FOLDER]
    pattern = re.compile(f"(?:{'|'.join([*map(re.escape, spellings), *unknown])}){_FOLDER}*")

    def cut(value: Any) -> Any:
        match value:
            case str():
                return pattern.sub("", value) if "/" in value or "\\" in value else value
            case list() | tuple():
                return type(value)(map(cut, value))
            case dict():
                return {key: cut(item) for key, item in value.items()}
            case msgspec.Struct():
                return msgspec.structs.replace(value, **cut(msgspec.structs.asdict(value)))
        return value

    copy: T = cut(result)
    return copy
