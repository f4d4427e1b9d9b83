"""Where a model's seal lies when nobody says."""

import os
from pathlib import Path

from faultscope.files import StrPath, expanded, shard_name
from faultscope.sources import LocalFile, Source, ollama
from faultscope.sources.hub import HubFile
from faultscope.sources.origin import names_of


def seal_name(file: LocalFile) -> str:
    """That of the first shard, with `.seal` added."""
    return f"{file.sibling_path(shard_name(file.file_name)).name}.seal"


def seal_folder(file: LocalFile) -> Path:
    """Beside the model, unless its folder belongs to a program that would delete the seal."""
    if isinstance(file, HubFile):
        return Path()
    if ollama.is_blob(file.path):
        return file.path.parent.parent / ollama.SEALS_FOLDER
    return expanded(file.name).parent


def find_seal(source: Source, named: StrPath | None) -> Path | None:
    """The seal that was named, or the model's in a folder that was named, or else the default one."""
    if named is None:
        return default_seal(source)
    path = expanded(named)
    return path / seal_name(source) if path.is_dir() and isinstance(source, LocalFile) else path


def default_seal(source: Source) -> Path | None:
    """The seal at the default place of any of a file's names, if there is one."""
    if not isinstance(source, LocalFile):
        return None
    places = [seal_folder(source) / seal_name(source)]
    for path in names_of(source.path):
        name = f"{shard_name(path.name)}.seal"
        places += [path.with_name(name), Path(f"{path}.seal")]
        if ollama.is_blob(path):
            places.append(path.parent.parent / ollama.SEALS_FOLDER / name)
    return next(filter(os.path.isfile, places), None)
