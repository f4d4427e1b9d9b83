"""From any one file to the whole model that it belongs to."""

import dataclasses

from faultscope.base.errors import FormatError, InputError
from faultscope.base.files import StrPath, shard_names
from faultscope.layout.container.header import read_shard
from faultscope.layout.container.model import Model, Problem, Shard
from faultscope.layout.container.overlay import View
from faultscope.layout.container.problems import duplicate_tensors, find_problems, set_problems
from faultscope.layout.sources import LocalFile, Source, open_source
from faultscope.layout.sources.origin import best_name, with_refetch_advice


def open_model(name: StrPath, *, header_only: bool = False) -> Model:
    """Parse a path, or an `hf:` or `ollama:` name. With `header_only` a URL too, and none is downloaded."""
    return parsed(open_source(name, header_only=header_only))


def parsed(source: Source) -> Model:
    """`load_model`, with an error that says how to fetch a cached file anew."""
    try:
        return load_model(source)
    except FormatError as error:
        raise FormatError(with_refetch_advice(str(error), source)) from error


def model_if_readable(source: Source) -> Model | None:
    """`load_model`, or None if the header can't be parsed."""
    try:
        return load_model(source)
    except FormatError:
        return None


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
    # A file that came by an `hf:` or `ollama:` name finds its siblings in its own way.
    if type(source) is not LocalFile:
        return source
    best = best_name(source.path)
    return source if best == source.path else LocalFile.open(best)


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
