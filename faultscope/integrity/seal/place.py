"""Where a model's seal lies, and whether a seal that lies there was made of this very file."""

import glob
import itertools
import operator
import os
from collections.abc import Collection, Iterable
from pathlib import Path

from faultscope.base.files import StrPath, expanded, shard_name
from faultscope.integrity.seal.file import Seal, seal_if_readable
from faultscope.integrity.seal.origin import name_hash, way_to
from faultscope.layout.sources import LocalFile, Source, ollama
from faultscope.layout.sources.hub import HubFile
from faultscope.layout.sources.origin import names_of

_TAG_DIGITS = 8


def first_shard(file: LocalFile) -> Path:
    return file.sibling_path(shard_name(file.file_name))


def seal_name(file: LocalFile) -> str:
    """That of the first shard, with `.seal` added."""
    return f"{first_shard(file).name}.seal"


def seal_folder(file: LocalFile) -> Path:
    """Beside the model, unless its folder belongs to a program that would delete the seal."""
    if isinstance(file, HubFile):
        return Path()
    if ollama.is_blob(file.path):
        return file.path.parent.parent / ollama.SEALS_FOLDER
    return expanded(file.name).parent


def place_in(folder: Path, file: LocalFile) -> Path:
    """Where a model's seal goes in a folder of seals. A namesake's seal keeps its place."""
    plain = folder / seal_name(file)
    tag = name_hash(way_to(first_shard(file), plain)).hex()[:_TAG_DIGITS]
    tagged = plain.with_suffix(f".{tag}.seal")
    sealed = sealed_file(plain)
    is_taken = sealed is not None and sealed.exists() and not _is_first_of(sealed, file)
    return tagged if is_taken or tagged.exists() else plain


def find_seal(source: Source, named: StrPath | None) -> Path | None:
    """The seal that was named, or the model's in a folder that was named, or else the default one."""
    if named is None:
        return default_seal(source)
    path = expanded(named)
    if not path.is_dir() or not isinstance(source, LocalFile):
        return path
    plain = path / seal_name(source)
    tagged = sorted(path.glob(f"{glob.escape(plain.stem)}.{'[0-9a-f]' * _TAG_DIGITS}.seal"))
    if not tagged:
        return plain
    sealed = {each: sealed_file(each) for each in (plain, *tagged) if each.exists()}
    own = Path(os.path.realpath(first_shard(source)))
    # One that can't be read may be this model's, which is likelier than a namesake's being so.
    return max(sealed, key=lambda each: shared_ending(own, found) if (found := sealed[each]) else 1.5)


def shared_ending(path: Path, other: Path) -> int:
    """How many parts two paths have in common at their ends."""
    equal = map(operator.eq, reversed(path.parts), reversed(other.parts))
    return sum(itertools.takewhile(bool, equal))


def default_seal(source: Source) -> Path | None:
    """The seal at the default place of any of a file's names, if there is one."""
    if not isinstance(source, LocalFile):
        return None
    places = [seal_folder(source) / seal_name(source)]
    if isinstance(source, HubFile):
        places = [place_in(seal_folder(source), source)]
    for path in names_of(source.path):
        name = f"{shard_name(path.name)}.seal"
        places += [path.with_name(name), Path(f"{path}.seal")]
        if ollama.is_blob(path):
            places.append(path.parent.parent / ollama.SEALS_FOLDER / name)
    return next(filter(os.path.isfile, places), None)


def sealed_file(seal_path: Path) -> Path | None:
    """Where a seal says that its model lies. None if it can't be read or doesn't say."""
    seal = seal_if_readable(seal_path)
    return seal.origin.file(seal_path) if seal and seal.origin else None


def is_meant_for(seal: Seal, source: Source, named: StrPath | None) -> bool:
    """Whether the user gave this seal to this file, or it was made of it, as far as can be told.

    It is not if it came only by the file's name: from a folder in which it is a namesake's, or from
    beside a link that has since been pointed at another file.
    """
    was_given = named is not None and not expanded(named).is_dir()
    if was_given or seal.origin is None or not isinstance(source, LocalFile):
        return True
    sealed, first = seal.origin.file(seal.file.path), first_shard(source)
    was_renamed = seal.origin.name_hash != name_hash(shard_name(source.file_name))
    if was_renamed or _is_first_of(sealed, source):
        return True
    return not sealed.exists() and sealed.name == first.resolve().name


def _is_first_of(sealed: Path, file: LocalFile) -> bool:
    return os.path.realpath(sealed) == os.path.realpath(first_shard(file))


def lost_models(seals: Iterable[Path], models: Collection[Path]) -> dict[Path, Path]:
    """For each of some seals whose model is nowhere to be found, where that should lie."""
    names = [name.with_name(shard_name(name.name)) for path in models for name in names_of(path)]
    places, file_names = {os.path.realpath(name) for name in names}, {name.name for name in names}
    lost = {}
    for seal in seals:
        beside = seal.with_suffix("")
        if seal.parent.name == ollama.SEALS_FOLDER and ollama.is_store(seal.parent.parent):
            beside = seal.parent.parent / "blobs" / beside.name
        if os.path.lexists(beside) or os.path.realpath(beside) in places:
            continue
        sealed = sealed_file(seal)
        if sealed is None:
            # Such a seal knows only its model's name, and may lie in a folder of seals.
            if beside.name not in file_names:
                lost[seal] = beside
        elif not sealed.exists() and str(sealed) not in places:
            lost[seal] = sealed
    return lost
