"""Sealing models, and mending them."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec

from faultscope.base.arguments import as_list, checked
from faultscope.base.errors import FormatError, InputError, OutputError, SourceError, option
from faultscope.base.files import StrPath, expanded, shard_name, shard_names
from faultscope.base.progress import log
from faultscope.integrity.batch import Batch, run_job
from faultscope.integrity.copies import SplitCopiesError
from faultscope.integrity.findings import Remedies
from faultscope.integrity.repair.by_guess import NoGuessError
from faultscope.integrity.repair.choice import Means, repair_model
from faultscope.integrity.repair.destination import Destination
from faultscope.integrity.repair.records import RefusedRepairError, Repaired
from faultscope.integrity.repair.undo import NothingToUndoError, undo_repair
from faultscope.integrity.seal.geometry import DEFAULT_OVERHEAD_PERCENT
from faultscope.integrity.seal.place import place_in, seal_folder, seal_name, shared_ending
from faultscope.integrity.seal.sealing import DamagedModelError, Sealed, is_protected, seal_model
from faultscope.layout.container.discover import Found, Search, Skipped, find_models, is_collection
from faultscope.layout.container.shards import parsed
from faultscope.layout.sources import LocalFile, Source, as_argument
from faultscope.llamacpp.builds import on_build
from faultscope.llamacpp.loader import Loader
from faultscope.report.check.findings import worded
from faultscope.report.check.findings_bytes import describe_damage
from faultscope.report.check.rulings import describe_copies, explain_ruling
from faultscope.report.text import counted


@checked
@on_build
def seal(
    model: StrPath | Iterable[StrPath],
    *,
    output: StrPath | None = None,
    overhead_percent: Annotated[float, msgspec.Meta(gt=0, le=10)] = DEFAULT_OVERHEAD_PERCENT,
    sha256: str | Iterable[str] | None = None,
    insist: bool = False,
    force: bool = False,
    llama_cpp: StrPath | None = None,
) -> Sealed | Batch[Sealed]:
    """Write a sidecar from which later damage can be found and mended. A list or a folder gives a `Batch`.

    It is named after the first shard, with `.seal` added, and lies beside it, or in `output` if that is a
    folder. The seal of an `hf:` name lies in the working folder, and an Ollama blob's in its store's `seals`.
    A model is refused, unless you `insist`, if it shows damage, has some since its last seal, or fails
    `sha256` or the digest that its name gives. `force` replaces a seal, and keeps the old one.
    """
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
            is_beside = os.path.realpath(path) == os.path.realpath(first.path.parent)
            path = path / seal_name(first) if is_beside else place_in(path, first)
        _reserve(taken, path, found)
        renews = several and path.is_file()
        if renews and not force and is_protected(opened, path):
            return Skipped(found.name, f"sealed already, in {path}")
        with _worded_errors(first):
            made = seal_model(
                opened,
                path,
                loader,
                overhead_percent=overhead_percent,
                sha256=digests,
                insist=insist,
                force=force or renews,
            )
        if made.findings:
            log.warning("warning: %s was already damaged, and its seal preserves the damage", made.model)
        return msgspec.structs.replace(made, findings=worded(made.findings))

    with Loader() as loader:
        return run_job(seal_one, search, several=several)


@checked
@on_build
def repair(
    model: StrPath | Iterable[StrPath],
    *,
    output: StrPath | None = None,
    replace: bool = False,
    undo: bool = False,
    seal: StrPath | None = None,
    against: StrPath | None = None,
    guess: bool = False,
    sha256: str | Iterable[str] | None = None,
    insist: bool = False,
    force: bool = False,
    llama_cpp: StrPath | None = None,
) -> Repaired | Batch[Repaired]:
    """Write a mended copy to `output`, or `replace` the model by it. A list or a folder gives a `Batch`.

    It is mended from a `seal`, by default the one at its default place; from an intact copy or URL `against`
    it; or by a `guess` at its flips. Only a guess can leave a copy unproved, and that never replaces a model.
    A model is replaced only on evidence that it is the damaged one, unless you `insist`. The bytes that are
    replaced are kept, and `undo` puts them back.

    For several models, `output`, `seal` and `against` are folders, and only damaged models are written.
    """
    if undo:
        if replace or guess or insist or sha256 or (output, seal, against) != (None, None, None):
            raise InputError(f"{option('undo')} takes only the model, and no other option of a repair.")
        search, several = _searched(model, [])
        return run_job(partial(_undo_one, several=several), search, several=several)
    if replace == (output is not None):
        raise InputError(f"Give either {option('output')}, for a mended copy, or {option('replace')}.")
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
            reference = against if references is None else _namesake(source, references)
            means = Means(seal, reference, guess, digests, insist)
        with _worded_errors(source):
            result = repair_model(source, means, Destination(target, force, copies_sound=not several), loader)
        return msgspec.structs.replace(
            result, guesses=worded(result.guesses), remaining=worded(result.remaining)
        )

    with Loader() as loader:
        return run_job(repair_one, search, several=several)


def _undo_one(found: Found, *, several: bool) -> Repaired | Skipped:
    source = found.open()
    assert isinstance(source, LocalFile)
    try:
        return undo_repair(source)
    except NothingToUndoError:
        if not several:
            raise
        return Skipped(found.name, "never repaired")


@contextlib.contextmanager
def _worded_errors(source: Source) -> Iterator[None]:
    """Give words to the refusals that come as facts."""
    remedies = Remedies(model=as_argument(source), restorable=True)
    try:
        yield
    except NoGuessError as error:
        first = worded(error.findings[:1])
        told = f"damage that no single flip explains. {first[0].message}" if first else "nothing."
        raise InputError(f"{error}: the check finds {told}") from None
    except RefusedRepairError as error:
        remedies.seal, remedies.reference = error.seal, error.reference
        raise InputError(
            f"{source.name} is left as it is. {explain_ruling(error.ruling, remedies)} To repair it "
            f"regardless, add {option('insist')}."
        ) from None
    except DamagedModelError as error:
        since = f" since it was sealed in {error.since_seal}" if error.since_seal else ""
        found = describe_damage(error.findings[0]) or worded(error.findings[:1], remedies)[0].message
        raise FormatError(
            f"{source.name} is not sealed, as the seal would preserve the damage that it has{since}: "
            f"{counted(len(error.findings), 'finding')}. {found} Mend it first, or if it is right as it is, "
            f"add {option('insist')}."
        ) from None
    except SplitCopiesError as error:
        raise SourceError(describe_copies(error.finding, remedies)) from None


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


def _is_folder(output: StrPath) -> bool:
    return expanded(output).is_dir() or os.fspath(output).endswith(("/", os.sep))


def _reserve(taken: dict[str, str], path: Path, found: Found) -> None:
    first = taken.setdefault(os.path.realpath(path), found.name)
    if first != found.name:
        raise OutputError(f"{path} is for {first}, which has the same file name. Do {found.name} by itself.")


def _namesake(source: Source, references: Iterable[Found]) -> str:
    """The reference with a model's file name; of several, the one whose folders are named most like its."""
    own = source.path or Path(source.file_name)
    name = shard_name(own.name)
    likeness = {
        each.argument: shared_ending(each.path.parent, own.parent)
        for each in references
        if each.path and shard_name(each.path.name) == name
    }
    matches = [argument for argument, shared in likeness.items() if shared == max(likeness.values())]
    if len(matches) != 1:
        raise InputError(f"{option('against')} must hold one copy of {name}, and it holds {len(matches):,}.")
    return matches[0]
