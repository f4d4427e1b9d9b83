"""The worker's side of an `Engine`: the calls that it serves, on the one model that it holds."""

import contextlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from faultscope.container import Model
from faultscope.engine.methods.reload import ScratchCopy
from faultscope.engine.metrics.generation import continue_prompt
from faultscope.engine.metrics.logits import pooled
from faultscope.engine.resident import Resident
from faultscope.engine.types import Baseline, Continuation, Measurement, Probe
from faultscope.engine.windows import leading_tokens
from faultscope.errors import EngineError, InputError
from faultscope.faults import Fault
from faultscope.llamacpp.runtime import Context, LoadedModel, RefusedError
from faultscope.llamacpp.settings import Settings

T = TypeVar("T")

_resident: Resident


def start(model: Model, probe: Probe, settings: Settings) -> Baseline:
    global _resident
    _resident = Resident(model, probe, settings)
    return _resident.baseline()


def with_resident(function: Callable[..., T], *arguments: Any) -> T:
    return function(_resident, *arguments)


def measure(fault: Fault) -> Measurement:
    hits = _resident.weights.hit_by(fault)
    if hits is not None:
        return pooled(*_resident.trial(hits))
    try:
        return _measure_reloaded(fault)
    except RefusedError as error:
        _prove_reloading()
        return Measurement(status="rejected", method="reload", detail=str(error))


def generate(fault: Fault, prompts: Sequence[str], n_tokens: int) -> list[Continuation]:
    table = _resident.model.by_name.get("position_embd.weight")

    def continuations(model: LoadedModel) -> list[Continuation]:
        return [
            continue_prompt(model, prompt, n_tokens, table.n_rows if table else None) for prompt in prompts
        ]

    hits = _resident.weights.hit_by(fault)
    if hits is not None:
        with _resident.weights.patched(hits):
            return continuations(_resident.loaded)
    try:
        with _reloaded(fault) as model:
            return continuations(model)
    except (RefusedError, InputError):
        _prove_reloading()
        return [Continuation(status="rejected")] * len(prompts)


@cache
def _scratch() -> ScratchCopy:
    return ScratchCopy(_resident.model, _resident.loaded.settings)


def _reloaded(fault: Fault) -> contextlib.AbstractContextManager[LoadedModel]:
    return _scratch().loaded(fault, working_bytes=8 * _resident.windows[0].reference.logits.nbytes)


def _measure_reloaded(fault: Fault) -> Measurement:
    probe, clean = _resident.probe, _resident.loaded
    with _reloaded(fault) as model, Context(model, probe.tokens) as context:
        if model.vocabulary_size != clean.vocabulary_size:
            raise RefusedError(f"The vocabulary now has {model.vocabulary_size:,} tokens.")
        n_tokens = probe.tokens * probe.windows
        retokenized = leading_tokens(model, probe.text, n_tokens) != leading_tokens(
            clean, probe.text, n_tokens
        )
        scores = []
        for window in _resident.windows:
            context.clear()
            scores.append(window.reference.score(context.decode(window.tokens)))
    return pooled(scores, "reload", retokenized=retokenized)


@cache
def _prove_reloading() -> None:
    """A refusal is the fault's doing only if the clean copy loads: a second model may simply not fit."""
    try:
        _measure_reloaded(Fault.of([]))
    except RefusedError as error:
        raise EngineError(f"Even a clean copy can't be loaded beside the resident model. {error}") from error
