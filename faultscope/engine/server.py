"""The worker's side of an `Engine`: it runs an intervention by the cheapest method that is exact for it.

Each function takes the worker's resident model.
"""

import contextlib
import hashlib
import pickle
from collections.abc import Generator, Sequence
from functools import cache

import msgspec
import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import EngineError, InputError
from faultscope.engine.continuation import continue_prompt
from faultscope.engine.defence import Defence
from faultscope.engine.lanes.measure import Lanes
from faultscope.engine.methods.vocabulary import changes_only_vocabulary
from faultscope.engine.metrics.logits import Pass, pooled
from faultscope.engine.resident import Resident
from faultscope.engine.running import probe as watched
from faultscope.engine.running.answers import strike_item
from faultscope.engine.running.sequence import Logits
from faultscope.engine.running.striker import recorded_rows
from faultscope.engine.types import Baseline, Continuation, Measurement
from faultscope.engine.weights import depth_of
from faultscope.engine.windows import probe_tokens
from faultscope.faults import NO_FAULT, Fault, Intervention
from faultscope.faults.rows import ValueRow
from faultscope.faults.running import CombinedFault, Upset, ValueFault
from faultscope.llamacpp.graph import read_array
from faultscope.llamacpp.runtime import Context, LoadedModel, RefusedError

_lanes = cache(Lanes)


def proved_baseline(resident: Resident) -> Baseline:
    resident.prove_replay()
    return resident.baseline()


def start_lanes(resident: Resident, baseline: Baseline, width: int) -> Baseline:
    digest = hashlib.sha256(f"{baseline.logits_sha256} {_lanes(resident, width).digest()}".encode())
    return msgspec.structs.replace(baseline, lanes=width, logits_sha256=digest.hexdigest())


def measure_in_lanes(
    resident: Resident, width: int, faults: Sequence[Intervention]
) -> list[Measurement | None]:
    return _lanes(resident, width).measure(faults)


def measure(
    resident: Resident, fault: Intervention, defence: Defence | None = None, keep_logits: bool = False
) -> Measurement:
    """Run and score one intervention, under a defence's `correct` if one is given."""
    if defence is None:
        resident.kept_logits.clear()
    hits = resident.weights.hit_by(fault.in_file)
    try:
        if fault.item is not None:
            return strike_item(resident, fault, defence).measured
        if fault.upsets or defence:
            return watched.measure(resident, fault, defence)
        if hits is None:
            return _measure_reloaded(resident, fault.in_file)
    except RefusedError as error:
        if hits is not None:
            raise
        prove_reloading(resident)
        return Measurement(status="rejected", method="reload", detail=str(error))
    scores, method = resident.trial(hits)
    if keep_logits and method == "replay" and len(scores) == 1:
        resident.kept_logits[pickle.dumps(fault)] = [read_array(resident.nodes[-1].address)[0, 0]]
    return msgspec.structs.replace(pooled(scores, method), depth=depth_of(hits))


def rows_met(resident: Resident, width: int, faults: Sequence[Intervention]) -> dict[Upset, ValueRow]:
    """The clean values that each upset in an activation or the cache would strike.

    The faults are run without their flips, in the way that they will be run, since each way rounds otherwise.
    """
    harmless: dict[Upset, ValueFault] = {}
    runs: list[Intervention] = []
    for fault in faults:
        upsets = [upset for upset in fault.upsets if isinstance(upset, ValueFault)]
        harmless |= {upset: msgspec.structs.replace(upset, flips=()) for upset in upsets}
        if upsets:
            own = tuple(harmless[upset] for upset in upsets)
            runs.append(CombinedFault(own) if len(fault.upsets) > 1 else own[0])
    strike_item.cache_clear()
    with recorded_rows() as rows:
        in_lanes = measure_in_lanes(resident, width, runs) if width > 1 else [None] * len(runs)
        for run, measured in zip(runs, in_lanes, strict=True):
            if measured is None:
                measure(resident, run)
    return {upset: rows[run] for upset, run in harmless.items() if run in rows}


def passes(resident: Resident, fault: Intervention, defence: Defence | None = None) -> tuple[Pass, Pass]:
    """The clean pass and the faulty one. Raises RefusedError if the faulty file doesn't load."""
    if fault.item is not None:
        return strike_item(resident, fault, defence).passes
    if defence:
        faulty = watched.logits(resident, fault, defence=defence)
    else:
        key = pickle.dumps(fault)
        if key not in resident.kept_logits:
            resident.kept_logits.clear()
            resident.kept_logits[key] = _logits(resident, fault)
        faulty = resident.kept_logits[key]
    clean = watched.logits(resident, fault, struck=False, defence=defence)
    return Pass(resident.tokens(), clean), Pass(resident.tokens(), faulty)


def logits(resident: Resident, fault: Intervention) -> Logits:
    return np.concatenate(_logits(resident, fault))


def losses(resident: Resident, fault: Intervention) -> NDArray[np.float64]:
    return Pass(resident.tokens(), _logits(resident, fault)).losses


def generate(
    resident: Resident, fault: Intervention, prompts: Sequence[str], n_tokens: int, struck: bool
) -> list[Continuation]:
    in_file = fault.in_file if struck else NO_FAULT
    try:
        with resident.with_fault(in_file) as loaded:
            return [
                continue_prompt(resident, loaded, fault, each, n_tokens, struck=struck) for each in prompts
            ]
    except (RefusedError, InputError):
        if resident.weights.hit_by(in_file) is not None:
            raise
        prove_reloading(resident)
        return [Continuation(status="rejected")] * len(prompts)


def _logits(resident: Resident, fault: Intervention) -> list[Logits]:
    if fault.upsets:
        return watched.logits(resident, fault)
    hits = resident.weights.hit_by(fault.in_file)
    if hits is not None:
        return resident.logits(hits)
    with resident.reloaded(fault.in_file) as model:
        return [logits.copy() for logits in _decoded(resident, model)]


def _require_same_size(resident: Resident, model: LoadedModel) -> None:
    if model.vocabulary_size != resident.loaded.vocabulary_size:
        raise RefusedError(f"The vocabulary now has {model.vocabulary_size:,} tokens.")


def _decoded(resident: Resident, model: LoadedModel) -> Generator[Logits]:
    """Another load's logits for the clean tokens, each window's valid until the next."""
    _require_same_size(resident, model)
    with Context(model, resident.probe.tokens) as context:
        for window in resident.windows:
            context.clear()
            yield context.decode(window.tokens)


def _measure_reloaded(resident: Resident, fault: Fault) -> Measurement:
    if changes_only_vocabulary(resident.model, fault):
        # A trial is scored on the clean tokens, and no graph reads their text.
        with resident.reloaded(fault, vocabulary_only=True) as model:
            _require_same_size(resident, model)
            clean = [window.reference.clean for window in resident.windows]
            return pooled(clean, "vocabulary", retokenized=_retokenizes(resident, model))
    with resident.reloaded(fault) as model, contextlib.closing(_decoded(resident, model)) as decoded:
        pairs = zip(decoded, resident.windows, strict=True)
        scores = [window.reference.score(logits) for logits, window in pairs]
        return pooled(scores, "reload", retokenized=_retokenizes(resident, model))


def _retokenizes(resident: Resident, model: LoadedModel) -> bool:
    return probe_tokens(model, resident.probe) != probe_tokens(resident.loaded, resident.probe)


@cache
def prove_reloading(resident: Resident) -> None:
    """Load the clean copy: a refusal is the fault's doing only if a second model fits at all."""
    try:
        _measure_reloaded(resident, NO_FAULT)
    except RefusedError as error:
        raise EngineError(f"Even a clean copy can't be loaded beside the resident model. {error}") from error
