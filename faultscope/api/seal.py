"""Sealing models, and mending them."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

import msgspec

from faultscope.arguments import as_list, checked
from faultscope.container.discover import Found, Search, Skipped, find_models, is_collection
from faultscope.container.shards import parsed
from faultscope.errors import InputError, OutputError, option
from faultscope.files import StrPath, expanded, shard_name, shard_names
from faultscope.integrity.batch import Batch, run_batch
from faultscope.integrity.repair.by_guess import NoGuessError
from faultscope.integrity.repair.choice import Means, repair_model
from faultscope.integrity.repair.destination import Destination
from faultscope.integrity.repair.records import Repaired
from faultscope.integrity.seal.geometry import DEFAULT_OVERHEAD_PERCENT, require_overhead
from faultscope.integrity.seal.place import seal_folder, seal_name
from faultscope.integrity.seal.sealing import Sealed, seal_model
from faultscope.llamacpp.loader import Loader
from faultscope.progress import log
from faultscope.report.findings import worded
from faultscope.sources import Source

T = TypeVar("T")


@checked
def seal(
    model: StrPath | Iterable[StrPath],
    *,
    output: StrPath | None = None,
    overhead_percent: float = DEFAULT_OVERHEAD_PERCENT,
    sha256: str | Iterable[str] | None = None,
    force: bool = False,
) -> Sealed | Batch[Sealed]:
    """Write a sidecar from which later damage can be found and mended. A list or a folder gives a `Batch`.

    It is named after the first shard, with `.seal` added, and lies beside it, or in `output` if that is a
    folder. The seal of an `hf:` name lies in the working folder, and an Ollama blob's in its store's `seals`.
    A model that fails `sha256`, or a digest that its name or its store gives, is refused.
    """
    require_overhead(overhead_percent)
    digests: list[str] = as_list(sha256)
    search, several = _searched(model, digests)
    in_folder = several or output is None or _is_folder(output)
    taken: dict[str, str] = {}

    def seal_one(found: Found) -> Sealed | Skipped:
        if not found.is_model:
            return Skipped(found.name, "not a GGUF")
        opened = parsed(found.open())
        first = opened.files[0]
        path = seal_folder(first) if output is None else expanded(output)
        if in_folder:
            path /= seal_name(first)
        _reserve(taken, path, found)
        if several and path.is_file() and not force:
            return Skipped(found.name, f"sealed already, in {path}")
        made = seal_model(
            opened, path, loader, overhead_percent=overhead_percent, sha256=digests, force=force
        )
        if made.findings:
            log.warning("warning: %s was already damaged, and its seal preserves the damage", made.model)
        return msgspec.structs.replace(made, findings=worded(made.findings))

    with Loader() as loader:
        return _done(search, several, seal_one)


@checked
def repair(
    model: StrPath | Iterable[StrPath],
    *,
    output: StrPath | None = None,
    replace: bool = False,
    seal: StrPath | None = None,
    against: StrPath | None = None,
    guess: bool = False,
    sha256: str | Iterable[str] | None = None,
    force: bool = False,
) -> Repaired | Batch[Repaired]:
    """Write a mended copy to `output`, or `replace` the model by it. A list or a folder gives a `Batch`.

    It is mended from a `seal`, by default the one at its default place; from a sound copy or URL `against`
    it; or by a `guess` at its flips. Only a guess can leave a copy unproved, and that never replaces a model.
    For several models, `output`, `seal` and `against` are folders, and only damaged models are written.
    """
    if replace == (output is not None):
        raise InputError(f"Give either {option('output', '-o')}, for a mended copy, or {option('replace')}.")
    if guess and not (seal is None and against is None):
        raise InputError(f"Give either {option('guess')}, or a {option('seal')} or {option('against')}.")
    digests: list[str] = as_list(sha256)
    for_one_file = any(given is not None and not is_collection(given) for given in (seal, against))
    search, several = _searched(model, digests, for_one_file=for_one_file)
    for name, given in (("seal", seal), ("against", against)):
        if several and given is not None and not is_collection(given):
            raise InputError(f"With several models, {option(name)} takes a folder.")
    references = find_models([against]).models if against is not None and is_collection(against) else None
    taken: dict[str, str] = {}

    def repair_one(found: Found) -> Repaired:
        source, target = found.open(), output
        if several and output is not None:
            own = expanded(output) / source.file_name
            _reserve(taken, own, found)
            target = output if len(shard_names(source.file_name)) > 1 else own
        means = Means()
        if found.is_model:
            means = Means(
                seal, against if references is None else _namesake(source, references), guess, digests
            )
        try:
            result = repair_model(source, means, Destination(target, force, copies_sound=not several))
        except NoGuessError as error:
            first = worded(error.findings[:1])
            told = f"damage that no single flip explains. {first[0].message}" if first else "nothing."
            raise InputError(f"{error}: the check finds {told}") from None
        return msgspec.structs.replace(
            result, guesses=worded(result.guesses), remaining=worded(result.remaining)
        )

    return _done(search, several, repair_one)


def _searched(
    model: StrPath | Iterable[StrPath], digests: list[str], *, for_one_file: bool = False
) -> tuple[Search, bool]:
    """The models, and whether they are several: anything but one name that stands for one GGUF.

    With a digest, a seal or a reference for one file, an Ollama model's name stands for its weights alone.
    """
    names: list[StrPath] = as_list(model)
    if not names:
        raise InputError("Name at least one model or folder.")
    search = find_models(names)
    one_name = isinstance(model, str | os.PathLike) and not is_collection(model)
    ggufs = tuple(found for found in search.models if found.is_model)
    if len(ggufs) > 1 and (digests or for_one_file):
        ggufs = tuple(found for found in ggufs if found.role == "model")
    if one_name and len(ggufs) == 1:
        return Search(ggufs, ()), False
    if digests:
        raise InputError(f"{option('sha256')} is the digest of one model. Name just that one.")
    return search, True


def _done(search: Search, several: bool, job: Callable[[Found], T | Skipped]) -> T | Batch[T]:
    if several:
        return run_batch(search, job)
    result = job(search.models[0])
    assert not isinstance(result, Skipped)
    return result


def _is_folder(output: StrPath) -> bool:
    return expanded(output).is_dir() or os.fspath(output).endswith(("/", os.sep))


def _reserve(taken: dict[str, str], path: Path, found: Found) -> None:
    first = taken.setdefault(os.path.realpath(path), found.name)
    if first != found.name:
        raise OutputError(f"{path} is for {first}, which has the same file name. Do {found.name} by itself.")


def _namesake(source: Source, references: Iterable[Found]) -> str:
    """The one reference with a model's file name."""
    name = shard_name(source.path.name if source.path else source.file_name)
    matches = [each.argument for each in references if each.path and shard_name(each.path.name) == name]
    if len(matches) != 1:
        raise InputError(f"{option('against')} must hold one copy of {name}, and it holds {len(matches):,}.")
    return matches[0]
