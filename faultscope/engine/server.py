"""The worker's side of an `Engine`: the calls that it serves, on the one model that it holds."""

import contextlib
import hashlib
import pickle
from collections.abc import Callable, Generator, Iterator, Sequence
from functools import cache, partial
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import EngineError, InputError
from faultscope.engine.continuation import Decoder, continue_prompt
from faultscope.engine.lanes.measure import Lanes
from faultscope.engine.methods.reload import ScratchCopy
from faultscope.engine.methods.vocabulary import changes_only_vocabulary
from faultscope.engine.metrics.logits import pooled
from faultscope.engine.passes import Pass
from faultscope.engine.resident import Resident
from faultscope.engine.running import probe as running
from faultscope.engine.running.generation import struck_decoder
from faultscope.engine.types import Baseline, Continuation, Measurement, Probe
from faultscope.engine.weights import depth_of
from faultscope.engine.windows import probe_tokens
from faultscope.faults import AnyFault, Fault
from faultscope.layout.container import Model
from faultscope.llamacpp.graph import read_array
from faultscope.llamacpp.runtime import Context, LoadedModel, RefusedError
from faultscope.llamacpp.settings import Settings

T = TypeVar("T")

Logits = list[NDArray[np.float32]]
"""One array for each window."""

_resident: Resident
_lanes: Lanes
# The last fault's logits, which all its metrics share.
_kept: dict[bytes, Logits] = {}


def start(model: Model, probe: Probe, settings: Settings) -> Baseline:
    global _resident
    _resident = Resident(model, probe, settings)
    return _resident.baseline()


def start_lanes(baseline: Baseline, width: int) -> Baseline:
    global _lanes
    _lanes = Lanes(_resident, width)
    digest = hashlib.sha256(f"{baseline.logits_sha256} {_lanes.digest()}".encode())
    return msgspec.structs.replace(
        baseline, lanes=width, lane_pass_s=_lanes.pass_s / width, logits_sha256=digest.hexdigest()
    )


def measure_in_lanes(faults: Sequence[AnyFault]) -> list[Measurement | None]:
    return _lanes.measure(faults)


def with_resident(function: Callable[..., T], *arguments: Any) -> T:
    return function(_resident, *arguments)


def measure(fault: AnyFault, keep_logits: bool = False) -> Measurement:
    _kept.clear()
    if not isinstance(fault, Fault):
        return running.measure(_resident, fault)
    hits = _resident.weights.hit_by(fault)
    if hits is None:
        try:
            return _measure_reloaded(fault)
        except RefusedError as error:
            _prove_reloading()
            return Measurement(status="rejected", method="reload", detail=str(error))
    scores, method = _resident.trial(hits)
    if keep_logits and method == "replay" and len(scores) == 1:
        _kept[pickle.dumps(fault)] = [read_array(_resident.nodes[-1].address)[0, 0]]
    return msgspec.structs.replace(pooled(scores, method), depth=depth_of(hits))


def passes(fault: AnyFault) -> tuple[Pass, Pass]:
    """The clean pass and the faulty one. Raises RefusedError if the faulty file doesn't load."""
    key = pickle.dumps(fault)
    if key not in _kept:
        _kept.clear()
        _kept[key] = _logits(fault)
    clean = [window.reference.logits for window in _resident.windows]
    if not isinstance(fault, Fault):
        clean = running.logits(_resident, fault, struck=False)
    return Pass(tokens(), clean), Pass(tokens(), _kept[key])


def tokens() -> list[list[int]]:
    return [window.tokens for window in _resident.windows]


def logits(fault: AnyFault) -> NDArray[np.float32]:
    return np.concatenate(_logits(fault))


def losses(fault: AnyFault) -> NDArray[np.float64]:
    return Pass(tokens(), _logits(fault)).losses


def _logits(fault: AnyFault) -> Logits:
    if not isinstance(fault, Fault):
        return running.logits(_resident, fault)
    hits = _resident.weights.hit_by(fault)
    if hits is not None:
        return _resident.logits(hits)
    with _reloaded(fault) as model:
        return [logits.copy() for logits in _decoded(model)]


def generate(fault: AnyFault, prompts: Sequence[str], n_tokens: int, struck: bool) -> list[Continuation]:
    table = _resident.model.by_name.get("position_embd.weight")

    def continuations(model: LoadedModel, decoder: Decoder | None = None) -> list[Continuation]:
        n_positions = table.n_rows if table else None
        return [continue_prompt(model, prompt, n_tokens, n_positions, decoder) for prompt in prompts]

    if not isinstance(fault, Fault):
        return continuations(_resident.loaded, partial(struck_decoder, _resident, fault, struck))
    fault = fault if struck else Fault.of([])
    try:
        with faulty_model(fault) as model:
            return continuations(model)
    except (RefusedError, InputError):
        if _resident.weights.hit_by(fault) is not None:
            raise
        _prove_reloading()
        return [Continuation(status="rejected")] * len(prompts)


@contextlib.contextmanager
def faulty_model(fault: Fault) -> Iterator[LoadedModel]:
    """The resident model with the fault written in, or a real load of a copy that has it."""
    hits = _resident.weights.hit_by(fault)
    if hits is None:
        with _reloaded(fault) as model:
            yield model
    else:
        with _resident.weights.patched(hits):
            yield _resident.loaded


@cache
def _scratch() -> ScratchCopy:
    return ScratchCopy(_resident.model, _resident.loaded.settings)


def _reloaded(
    fault: Fault, *, vocabulary_only: bool = False
) -> contextlib.AbstractContextManager[LoadedModel]:
    working_bytes = 8 * _resident.windows[0].reference.logits.nbytes
    return _scratch().loaded(fault, working_bytes=working_bytes, vocabulary_only=vocabulary_only)


def _require_same_size(model: LoadedModel) -> None:
    if model.vocabulary_size != _resident.loaded.vocabulary_size:
        raise RefusedError(f"The vocabulary now has {model.vocabulary_size:,} tokens.")


def _decoded(model: LoadedModel) -> Generator[NDArray[np.float32]]:
    """Another load's logits for the clean tokens, each window's valid until the next."""
    _require_same_size(model)
    with Context(model, _resident.probe.tokens) as context:
        for window in _resident.windows:
            context.clear()
            yield context.decode(window.tokens)


def _measure_reloaded(fault: Fault) -> Measurement:
    if changes_only_vocabulary(_resident.model, fault):
        # A trial is scored on the clean tokens, and no graph reads their text.
        with _reloaded(fault, vocabulary_only=True) as model:
            _require_same_size(model)
            clean = [window.reference.clean for window in _resident.windows]
            return pooled(clean, "vocabulary", retokenized=_retokenizes(model))
    with _reloaded(fault) as model, contextlib.closing(_decoded(model)) as decoded:
        pairs = zip(decoded, _resident.windows, strict=True)
        scores = [window.reference.score(logits) for logits, window in pairs]
        return pooled(scores, "reload", retokenized=_retokenizes(model))


def _retokenizes(model: LoadedModel) -> bool:
    return probe_tokens(model, _resident.probe) != probe_tokens(_resident.loaded, _resident.probe)


@cache
def _prove_reloading() -> None:
    """A refusal is the fault's doing only if the clean copy loads: a second model may simply not fit."""
    try:
        _measure_reloaded(Fault.of([]))
    except RefusedError as error:
        raise EngineError(f"Even a clean copy can't be loaded beside the resident model. {error}") from error
