"""From the models that a spec names to files, here and on a cluster's workers."""

import contextlib
import glob
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from cachetools import cached

from faultscope.base.errors import FaultscopeError, InputError, SourceError
from faultscope.base.files import StrPath, expanded
from faultscope.campaign.spec import Spec
from faultscope.campaign.store.records import FileFacts, Target, WorkerJob
from faultscope.engine import Probe
from faultscope.engine.client import Engine
from faultscope.engine.runnable import require_runnable
from faultscope.faults import NO_FAULT
from faultscope.layout.bitmap.summary import summarize
from faultscope.layout.container import Model, open_model, shard_names
from faultscope.layout.container.discover import find_models, is_collection, is_gguf
from faultscope.layout.quants.labels import label_by_name
from faultscope.layout.sources import is_path

_ZOO = "zoo:"
MODEL_FOLDERS = "FAULTSCOPE_MODELS"


def list_targets(spec: Spec, folder: Path) -> list[Target]:
    """Each model once for each fault model, in the spec's order. Relative paths start at `folder`."""
    entries = [*spec.models, *(f"{_ZOO}{entry.name}/{quant}" for entry in spec.zoo for quant in entry.quants)]
    sources = list(dict.fromkeys(source for entry in entries for source in _expanded(entry, folder)))
    names = _names(sources)
    targets = [
        Target(name=name, source=source, position=position)
        for position, (name, source) in enumerate(zip(names, sources, strict=True))
    ]
    targets = [target.numbered() if names.count(target.name) > 1 else target for target in targets]
    if not (spec.faults.models or spec.functions.fault_models):
        return targets
    return [target.under(fault) for target in targets for fault in spec.fault_names]


def _expanded(entry: str, folder: Path) -> list[str]:
    if entry.startswith(_ZOO):
        return [_zoo_source(entry)]
    if "\0" in entry or not entry:
        raise InputError(f"{entry!r} is no model's name.")
    if not is_path(entry):
        return _models_at([entry]) if is_collection(entry) else [entry]
    entry = str(expanded(entry))
    path = folder / entry
    matches = [path]
    if not os.path.lexists(path) and any(mark in entry for mark in "*?["):
        names = glob.glob(entry, root_dir=folder, recursive=True)  # noqa: PTH207 (the pattern may be absolute)
        found = (folder / name for name in sorted(names))
        matches = [match for match in found if is_gguf(match) or (match.is_dir() and _holds_models(match))]
    sources = _models_at(matches) if matches else []
    if not sources:
        raise InputError(f"No GGUF file was found at {path}.")
    for source in sources:
        if source.encode(errors="replace").decode() != source:
            raise InputError(f"The name {source!r} is not UTF-8, so it can't be stored. Rename the file.")
    return sources


def _models_at(places: Sequence[StrPath]) -> list[str]:
    """Find the models at some places. A shard set goes by its first file, and Ollama's by their names."""
    names = (found.argument for found in find_models(places).models if found.role == "model")
    # Links stay unresolved.
    return [os.path.abspath(_first_shard(Path(name))) if is_path(name) else name for name in names]  # noqa: PTH100


def _holds_models(folder: Path) -> bool:
    try:
        return bool(_models_at([folder]))
    except SourceError:
        return False


def _zoo_source(entry: str) -> str:
    from faultscope.zoo import read_manifests
    from faultscope.zoo.origin import resolve

    name, _, quant = entry.removeprefix(_ZOO).rpartition("/")
    if not name:
        raise InputError(f"{entry!r} names no zoo model. Write zoo:NAME/QUANT, such as zoo:gpt2/Q4_0.")
    # A model that the zoo doesn't list goes by its repository and commit, so that a resumed run finds it.
    short, found = resolve(name, None)
    name = short if read_manifests().get(short) == found else found.source
    return f"{_ZOO}{name}/{label_by_name(quant).name}"


def _first_shard(path: Path) -> Path:
    first = path.with_name(shard_names(path.name)[0])
    return first if first.exists() else path


def _names(sources: list[str]) -> list[str]:
    """File names, with as many of their folders as tell them apart."""
    paths = [_without_secrets(_zoo_file(s) if s.startswith(_ZOO) else s) for s in sources]
    parts = [path.replace(os.sep, "/").split("/") for path in paths]
    names = [part[-1] for part in parts]
    for depth in range(2, max(map(len, parts)) + 1):
        uses = Counter(names)
        names = [
            "/".join(p[-depth:]) if uses[name] > 1 else name for name, p in zip(names, parts, strict=True)
        ]
    return names


def _without_secrets(source: str) -> str:
    """Cut from a URL its password, and its query, which can hold a token."""
    return re.sub(r"^https?://([^/]*@)?([^?#]*).*", r"\2", source)


def _zoo_file(source: str) -> str:
    """Find where the zoo keeps a model. `zoo:OWNER/REPO@COMMIT/Q4_0` is `COMMIT/OWNER/REPO-Q4_0`."""
    name, _, quant = source.removeprefix(_ZOO).rpartition("/")
    name, _, commit = name.partition("@")
    return f"{commit}/{name}-{quant}".removeprefix("/")


def open_target(source: str) -> Model:
    """Open a model, which is first downloaded or built if need be."""
    if source.startswith(_ZOO):
        from faultscope.zoo import build_file

        return open_model(build_file(*source.removeprefix(_ZOO).rsplit("/", 1)))
    return open_model(source)


def require_one_model(
    targets: list[Target], spec: Spec, probe: Probe, *, check: Callable[[Model], None], load: bool
) -> None:
    """Fail before a results file is made or replaced if no model can be tried, as after a typing mistake.

    Only a `load` shows a text that is too short, a missing GPU, or a file that llama.cpp refuses.
    """
    errors = []
    for target in targets:
        try:
            model = open_target(target.source)
            require_runnable(model, spec.probe.tokens)
            check(model)
            if load:
                with Engine(model, probe, spec.engine) as engine:
                    if spec.generation:
                        engine.generate(NO_FAULT, spec.generation.prompts, spec.generation.tokens)
        except FaultscopeError as error:
            errors.append(str(error))
        else:
            return
    raise nothing_ran(errors)


def nothing_ran(errors: list[str]) -> InputError:
    return InputError(errors[0] if len(errors) == 1 else f"No model could be run. The first: {errors[0]}")


@cached({}, key=lambda model: model.files)
def digest_of(model: Model) -> str:
    """Its SHA-256, computed once for each version of its files."""
    return model.sha256()


def facts_of(model: Model) -> FileFacts:
    summary = summarize(model)
    return FileFacts(
        sha256=digest_of(model),
        n_bytes=model.n_bytes,
        architecture=summary.architecture,
        label=summary.label,
        head_tied=summary.head_tied,
        type_bytes=summary.type_bytes,
    )


def find_by_digest(job: WorkerJob, sha256: str, n_bytes: int) -> Model:
    """A worker's own copy of the job's model, wherever it keeps it and whatever it calls it."""
    last_error = ""
    for candidate in _candidates(job):
        try:
            model = open_target(candidate)
            if model.n_bytes == n_bytes and digest_of(model) == sha256:
                return model
        except FaultscopeError as error:
            last_error = f" ({error})"
    raise SourceError(
        f"A worker has no copy of {job.source} with SHA-256 {sha256}{last_error}. Put one at {job.path}, "
        f"or in a folder that the worker's {MODEL_FOLDERS} names."
    )


def _candidates(job: WorkerJob) -> Iterator[str]:
    yield job.path
    for folder in filter(None, os.environ.get(MODEL_FOLDERS, "").split(os.pathsep)):
        with contextlib.suppress(SourceError):
            yield from _models_at([folder])
    if job.source != job.path:
        yield job.source
