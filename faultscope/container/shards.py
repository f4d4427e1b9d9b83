"""From any one file to the whole model that it belongs to."""

import dataclasses
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from faultscope.container.header import read_shard
from faultscope.container.model import Model, Problem, Shard
from faultscope.container.problems import find_problems
from faultscope.errors import FormatError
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
        source = _among_siblings(source)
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
        problems.extend(_set_problems(entered, shards))
    problems.extend(_duplicate_tensors(source, shards))
    return Model(given_name, tuple(shards), tuple(problems))


def _among_siblings(source: Source) -> Source:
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


def _set_problems(entered: Shard, shards: list[Shard]) -> Iterator[Problem]:
    name, count = entered.source.name, entered.get("split.count")
    if not isinstance(count, int) or count < 2:
        return
    expected, found = entered.get("split.tensors.count"), sum(len(shard.tensors) for shard in shards)
    if len(shards) == 1:
        advice = f"Name the files NAME-00001-of-{count:05}.gguf and so on, in one folder."
        yield Problem(
            "missing_shard", f"{name} is one of {count} shards, and the others are missing. {advice}"
        )
    elif isinstance(expected, int) and expected != found:
        message = (
            f"The shards of {name} hold {found:,} tensors instead of {expected:,}, so they are of two sets."
        )
        yield Problem("wrong_shard", f"{message} Download them again.")


def _duplicate_tensors(source: Source, shards: list[Shard]) -> Iterator[Problem]:
    tensors = [tensor for shard in shards for tensor in shard.tensors]
    seen = Counter(tensor.name for tensor in tensors)
    for name, tensor in {tensor.name: tensor for tensor in tensors if seen[tensor.name] > 1}.items():
        message = f"{source.name} has a duplicate tensor: {name} appears {seen[name]} times."
        yield Problem(
            "duplicate_tensor", f"{message} Download or convert it again.", name, tensor.entry_start
        )
