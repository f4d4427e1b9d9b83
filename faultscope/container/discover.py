"""The models in a folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from faultscope.container import shard_names
from faultscope.container.identify import piece_number
from faultscope.errors import SourceError
from faultscope.files import StrPath, expanded
from faultscope.sources import LocalFile


def model_names(names: list[StrPath]) -> list[str]:
    """The given names, each folder replaced by the models in it and below it, and a shard set only once."""
    found: dict[tuple[str, str], str] = {}
    for name in (os.fspath(given) for given in names):
        folder = expanded(name)
        inside = sorted(_models_in(folder)) if name and folder.is_dir() else [name]
        if not inside:
            raise SourceError(f"The folder {name} holds no GGUF file.")
        for each in inside:
            found.setdefault((os.path.realpath(Path(each).parent), shard_names(Path(each).name)[0]), each)
    return list(found.values())


def _models_in(folder: Path) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise SourceError(f"Can't list {error.filename}: {error.strerror}.") from error

    for parent, folders, files in os.walk(folder, onerror=refuse):
        # Hidden folders and files are version control's and downloaders' own, and often unfinished.
        folders[:] = [name for name in folders if not name.startswith(".")]
        paths = (Path(parent, name) for name in files if not name.startswith("."))
        yield from (str(path) for path in paths if _is_model(path))


def _is_model(path: Path) -> bool:
    """By its content, or by its name, since a file that only has the name is worth reporting."""
    if path.suffix.lower() == ".gguf":
        return True
    if not path.is_file() or (piece_number(path.name) or 0) > 1:
        return False
    try:
        return LocalFile.open(path).read(0, 4) == b"GGUF"
    except SourceError:
        return True
