"""Is my copy damaged or badly made, and where?"""

import dataclasses
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Unpack

import msgspec

from faultscope.base.arguments import as_list, as_names, checked, given_among
from faultscope.base.errors import FaultscopeError, InputError, option
from faultscope.base.files import StrPath, expanded
from faultscope.engine.options import ProbeOptions, RunOptions, probe_of
from faultscope.integrity.baselines import ForeignReference, ForeignSeal, MissingModel, UnusableSeal
from faultscope.integrity.companions import misfit
from faultscope.integrity.differences import Difference, WrongLength
from faultscope.integrity.examine import Examined, Request, check_blob, check_model
from faultscope.integrity.findings import (
    Checked,
    CheckResult,
    Finding,
    Remedies,
    Verdict,
    damage_among,
    kinds_of,
)
from faultscope.integrity.proof import MissingBlob
from faultscope.integrity.seal.place import lost_models
from faultscope.layout.container import open_model
from faultscope.layout.container.discover import Found, Search, find_models, is_collection
from faultscope.layout.container.oddities import ODDITY_KINDS
from faultscope.layout.container.problems import PROBLEM_KINDS
from faultscope.layout.sources import open_source
from faultscope.llamacpp.builds import on_build
from faultscope.llamacpp.loader import Loader
from faultscope.llamacpp.settings import settings_of
from faultscope.report.check.findings import advice_for, worded

_OF_A_BASELINE = (Difference, WrongLength, ForeignReference, ForeignSeal)


@checked
@on_build
def check(
    models: StrPath | Iterable[StrPath],
    *,
    against: StrPath | None = None,
    seal: StrPath | None = None,
    sha256: str | Iterable[str] | None = None,
    strict: bool = False,
    ignore: str | Iterable[str] | None = None,
    run: bool = False,
    **options: Unpack[RunOptions],
) -> CheckResult:
    """Look for damage and for mistakes of conversion in models, folders of them, or whole stores.

    A digest or a seal that lies at hand is used unasked; `against`, `seal` and `sha256` give one. Mistakes
    are `warnings`, which leave a model `sound` unless `strict`. `ignore` drops kinds of finding or warning.
    `run` also scores a short probe. For several models, `seal` may be a folder of seals.

    A single file that can't be checked is an error. Among several, it gets the verdict `refused`.
    """
    given: list[StrPath] = as_list(models)
    ignored, digests = _kinds_named(as_names(ignore)), as_names(sha256)
    if not run and given_among(options, ProbeOptions):
        raise InputError(f"A probe is scored only with {option('run')}. Add that, or leave the probe out.")
    search = find_models(given)
    lost = _lost_models(search, given, seal)
    if not search.models and not lost:
        raise InputError("Name at least one model or folder to check.")
    if digests and sum(found.role == "model" for found in search.models) > 1:
        raise InputError(f"{option('sha256')} is the digest of one model. Check the others apart from it.")
    reference = None if against is None else open_model(against)
    if reference:
        reference.require_sound()
    request = Request(
        reference=reference,
        seal=seal,
        sha256=digests,
        strict=strict,
        ignored=ignored,
        probe=probe_of(options) if run else None,
        settings=settings_of(options),
    )
    outcomes: dict[Found, Examined | FaultscopeError] = {}
    with Loader() as loader:
        for found in search.models:
            try:
                outcomes[found] = _examined(found, request, loader, alone=len(search.models) == 1)
            except FaultscopeError as error:
                if len(search.models) == 1 and not lost:
                    raise
                outcomes[found] = error
        _fit_companions(outcomes, loader, named={os.fspath(name) for name in given})
    for seal_path, model_path in lost.items():
        gone = Found(str(model_path), str(model_path), partial(open_source, model_path))
        outcomes[gone] = Examined(findings=[MissingModel(seal=str(seal_path))])

    verdicts: list[Checked] = []
    findings: list[Finding] = []
    for found, outcome in outcomes.items():
        verdict, own = _checked(found.name, outcome, ignored=ignored, strict=strict)
        # A sound template or licence is no model to list.
        if found.is_model or verdict.verdict != "sound" or len(outcomes) == 1:
            verdicts.append(verdict)
            findings += own
    return CheckResult(
        sound=all(verdict.verdict == "sound" for verdict in verdicts),
        findings=tuple(damage_among(findings)),
        warnings=tuple(finding for finding in findings if finding.severity == "warning"),
        models=tuple(verdicts),
        skipped=search.skipped,
    )


def _kinds_named(names: Sequence[str]) -> frozenset[str]:
    kinds = frozenset(name.lower().replace("-", "_") for name in names)
    if kinds:
        known = {*kinds_of(Finding), *PROBLEM_KINDS, *ODDITY_KINDS, "unreadable_header"}
        if unknown := sorted(kinds - known):
            raise InputError(
                f"{option('ignore')} takes kinds of finding, and {unknown[0]!r} is none. "
                f"The kinds are {', '.join(sorted(known))}."
            )
    return kinds


def _lost_models(search: Search, given: Sequence[StrPath], seals: StrPath | None) -> dict[Path, Path]:
    """By their seals, the models that should lie in the given folders and are gone."""
    models = [found.path for found in search.models if found.path]
    lost = lost_models(search.seals, models)
    if seals is not None and expanded(seals).is_dir():
        folders = [os.path.realpath(expanded(name)) for name in given if is_collection(name)]
        elsewhere = lost_models(sorted(expanded(seals).glob("*.seal")), models)
        lost |= {seal: path for seal, path in elsewhere.items() if any(map(path.is_relative_to, folders))}
    return lost


def _examined(found: Found, request: Request, loader: Loader, *, alone: bool) -> Examined:
    if found.missing:
        remedies = Remedies(refetch_command=found.refetch)
        return Examined(findings=[MissingBlob(file=str(found.path))], remedies=remedies)
    if not found.is_model:
        return check_blob(found.open())
    # A proof that comes with the name of a whole Ollama model is not of its projector or its adapter.
    if found.role != "model" and not alone:
        request = dataclasses.replace(request, reference=None, seal=None, sha256=())
    return check_model(found.open(), dataclasses.replace(request, guards_seals=found.in_collection), loader)


def _fit_companions(
    outcomes: dict[Found, Examined | FaultscopeError], loader: Loader, *, named: set[str]
) -> None:
    """A named file is held against all the models, and another against its manifest's or folder's."""
    readable = [
        (found, outcome, outcome.model)
        for found, outcome in outcomes.items()
        if isinstance(outcome, Examined) and outcome.model
    ]
    everything = [model for _, _, model in readable]
    beside = defaultdict(list)
    for found, _, model in readable:
        beside[_home(found)].append(model)
    for found, examined, model in readable:
        if warning := misfit(model, everything if found.argument in named else beside[_home(found)], loader):
            examined.findings.append(warning)


def _home(found: Found) -> object:
    return found.group or (found.path.parent if found.path else None)


def _checked(
    name: str, outcome: Examined | FaultscopeError, *, ignored: frozenset[str], strict: bool
) -> tuple[Checked, Sequence[Finding]]:
    if isinstance(outcome, FaultscopeError):
        return Checked(name=name, verdict="refused", error=str(outcome)), []
    kept = [msgspec.structs.replace(f, model=name) for f in outcome.findings if f.kind not in ignored]
    result = Checked(
        name=name,
        verdict=_verdict(kept, outcome.remedies, strict=strict),
        compared_with=tuple(outcome.compared_with),
        unchecked=tuple(outcome.unchecked),
        mendable=outcome.mendable,
        proofs=tuple(outcome.proofs),
        advice=advice_for(kept, outcome.remedies),
        ruling=outcome.remedies.ruling,
        ppl=outcome.ppl,
    )
    return result, worded(kept, outcome.remedies)


def _verdict(findings: Sequence[Finding], remedies: Remedies, *, strict: bool) -> Verdict:
    """Judge a model by its findings. It is `damaged` only if its own bytes are known to have gone wrong."""
    damage = damage_among(findings)
    if not damage:
        return "suspect" if findings and strict else "sound"
    if isinstance(damage[0], MissingModel):
        return "missing"
    if all(finding.kind == "bad_memory" for finding in damage):
        return "bad_memory"
    ruling = remedies.ruling
    if ruling and ruling.cause != "damaged" and not ruling.also_damaged:
        damage = [finding for finding in damage if not isinstance(finding, _OF_A_BASELINE)]
        if not damage:
            return "differs"
    if all(isinstance(finding, ForeignSeal | UnusableSeal) for finding in damage):
        return "unprotected"
    return "misbuilt" if remedies.as_published else "damaged"
