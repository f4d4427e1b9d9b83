"""From any one file to the whole model that it belongs to."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path

from faultscope.container.header import read_shard
from faultscope.container.model import Model, Problem, Shard
from faultscope.container.overlay import View
from faultscope.container.problems import duplicate_tensors, find_problems, set_problems
from faultscope.errors import FormatError, InputError
from faultscope.files import StrPath, shard_names
from faultscope.sources import LocalFile, Source, open_source


def open_model(name: StrPath, *, header_only: bool = False) -> Model:
    """Parse a path or an `hf:` name. With `header_only` it may be a URL, and nothing is downloaded."""
    return load_model(open_source(name, header_only=header_only))


def load_model(source: Source) -> Model:
    """Parse a file and its sibling shards. Damage that leaves a header readable goes into `problems`."""
    given_name, entered = source.name, read_shard(source)
    count, names = entered.get("split.count"), [source.file_name]
    if isinstance(count, int) and count > 1:
        source = among_siblings(source)
        entered, names = dataclasses.replace(entered, source=source), shard_names(source.file_name)
    shards: list[Shard] = []
    problems: list[Problem] = []
    for index, name in enumerate(names):
        start = shards[-1].end if shards else 0
        sibling = source if name == source.file_name else source.sibling(name)
        if sibling is None:
            problems.append(
                Problem("missing_shard", f"The shard {name} is missing. Put it beside {source.name}.")
            )
            continue
        try:
            shard = entered if sibling is source and start == 0 else read_shard(sibling, start)
        except FormatError as error:
            problems.append(Problem("unreadable_shard", f"The shard {error}"))
            continue
        shards.append(shard)
        problems.extend(find_problems(shard))
        if len(names) > 1 and (shard.get("split.no"), shard.get("split.count")) != (index, len(names)):
            message = f"{sibling.name} is not shard {index + 1} of {len(names)} by its own header."
            problems.append(Problem("wrong_shard", f"{message} Download it again.", byte_offset=start))
    if not problems:
        problems.extend(set_problems(entered, shards))
    problems.extend(duplicate_tensors(source.name, shards))
    return Model(given_name, tuple(shards), tuple(problems))


def among_siblings(source: Source) -> Source:
    """A shard under whichever of its names has the most of its set beside it."""
    if source.path is None:
        return source

    def set_size(path: Path) -> int:
        return sum(path.with_name(name).is_file() for name in shard_names(path.name))

    best = max(_names_of(source.path), key=set_size)
    return source if best == source.path else LocalFile.open(best)


def _names_of(path: Path) -> Iterator[Path]:
    """Each link on the way to a file and, for a blob of Hugging Face's cache, the links to it there."""
    yield path
    while path.is_symlink():
        path = path.parent.resolve() / path.readlink()
        yield path
    if path.parent.name == "blobs":
        links = sorted((path.parent.parent / "snapshots").rglob("*-of-*"))
        yield from (link for link in links if link.is_file() and link.samefile(path))


def view_as(source: Source, sizes: tuple[int, ...], baseline: str) -> View:
    """A model's files, found by name alone since its header may be damaged, at the sizes they should have."""
    if len(sizes) > 1:
        source = among_siblings(source)
    names = [source.file_name] if len(sizes) == 1 else shard_names(source.file_name)
    if len(names) != len(sizes):
        raise InputError(
            f"{baseline} is of another model: it has {len(sizes):,} shards, and by its name "
            f"{source.name} has {len(names):,}."
        )
    return View({name: source if name == source.file_name else source.sibling(name) for name in names}, sizes)
