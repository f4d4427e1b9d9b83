"""The stages of the layers and the logits, with the rounding taken out, and what explains them.

The head counts as one more place after the layers, so that one rule serves both.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from faultscope.base.errors import EngineError, InputError, option
from faultscope.layout.container import Model
from faultscope.verification.checkpoint.remedies import Remedy, remedies, settings_of
from faultscope.verification.checkpoint.side import CheckpointSide
from faultscope.verification.checkpoint.unrounded import LoadPlan, compute_unrounded
from faultscope.verification.checkpoint.weights import WeightReport
from faultscope.verification.findings import Explained, Parting, UntestedWindow
from faultscope.verification.gguf_side import GgufSide
from faultscope.verification.layers import STRETCH_TOKENS, layer_errors, logit_error
from faultscope.verification.records import Discrepancy, Verification
from faultscope.verification.samples import DEFAULT_TOKENS, passage_tokens
from faultscope.verification.sides import Activations, Stimulus

# ggml reads GELU from a table of F16, which costs a layer up to 0.001. With SiLU, errors stay near 0.00001.
_TOLERANCE, _SILU_TOLERANCE = 3e-3, 5e-4
_MAX_WINDOW = 4096
# Past LongRoPE's switch, and before the errors of float32 angles add up.
_FARTHEST_POSITION = 5000
# A remedy mends a place if it divides the error by this. A key that is plainly wrong need only help.
_MENDS, _HELPS = 3.0, 1.1
_LEAST_FELT_ERROR = 1e-5
_ERROR_OF_NAN = 1e6

Errors = NDArray[np.float64]
"""Each layer's, then the head's."""


def compare_graphs(
    ours: GgufSide, theirs: CheckpointSide, weights: WeightReport, n_tokens: int | None, result: Verification
) -> None:
    settings = settings_of(theirs.text_config)
    stimulus = _stimulus(ours, theirs, settings, n_tokens, result)
    activation = settings.get("hidden_activation") or settings.get("hidden_act")
    tolerance = _SILU_TOLERANCE if activation in ("silu", "swish") else _TOLERANCE
    plan = LoadPlan(weights.origins, {})
    leader = ours.call(compute_unrounded, plan, stimulus, None)
    reference = theirs.run(stimulus, leader)
    result.layers = layer_errors(leader, reference, tolerance)
    result.logits = logit_error(leader, reference, tolerance)
    n_layers, farthest = len(result.layers), (stimulus.positions or range(len(stimulus.tokens)))[-1]
    result.compared["layer"] = (
        f"{n_layers} layers on {len(stimulus.tokens):,} tokens, to position {farthest:,}"
    )
    result.compared["logits"] = f"{len(leader.logits):,} tokens"

    errors = _errors(leader, reference, leader)
    certain = [*weights.findings, *(each for each in weights.suspects if each.kind == "other_tensor")]
    changed = {place for each in certain for place in _places(each, ours.model, n_layers)}
    for remedy in remedies(ours.model, settings, weights.origins):
        if not (remedy.evident or set(np.flatnonzero(errors > tolerance)) - changed):
            continue
        trial = LoadPlan({**plan.origins, **remedy.origins}, {**plan.overrides, **remedy.overrides})
        after = _errors_with(ours, trial, stimulus, leader, reference)
        if after is not None and (helped := _helped(remedy, errors, after, tolerance)):
            result.findings.append(_explained(remedy, helped, errors, after))
            plan, errors = trial, after
        elif remedy.evident and np.all(errors <= tolerance):
            result.warnings.append(_explained(remedy, [], errors, errors))
    _settle(ours.model, weights, errors, tolerance, result)


def _stimulus(
    ours: GgufSide,
    theirs: CheckpointSide,
    settings: Mapping[str, Any],
    n_tokens: int | None,
    result: Verification,
) -> Stimulus:
    """Long enough to pass a sliding window. With rope, its last tokens are spread over far positions."""
    n_context = settings.get("max_position_embeddings") or _FARTHEST_POSITION
    windows = (ours.model.hyperparameter("attention.sliding_window"), settings.get("sliding_window"))
    window = min((size for size in windows if isinstance(size, int) and 0 < size < n_context), default=0)
    if n_tokens is None:
        past_window = window + 2 * STRETCH_TOKENS if window <= _MAX_WINDOW else 0
        n_tokens = min(max(DEFAULT_TOKENS, past_window), n_context)
    elif n_tokens > n_context:
        raise InputError(f"{option('tokens')} is {n_tokens:,}, and the model takes {n_context:,} at most.")
    if window and n_tokens < min(needed := window + 2 * STRETCH_TOKENS, n_context):
        result.warnings.append(
            UntestedWindow(
                stage="layer", kind="window", window=window, n_tokens=n_tokens, n_tokens_needed=needed
            )
        )
    tokens = (theirs.opening + passage_tokens(theirs, n_tokens))[:n_tokens]
    # Tokens that the file lacks are the finding of another stage.
    tokens = [token % len(ours.vocabulary) for token in tokens]
    positions, farthest = None, min(n_context - 1, _FARTHEST_POSITION)
    if settings.get("rope_parameters") and farthest >= n_tokens > 2 * STRETCH_TOKENS:
        n_near = n_tokens - STRETCH_TOKENS
        positions = [*range(n_near), *np.linspace(n_near, farthest, STRETCH_TOKENS, dtype=int).tolist()]
    return Stimulus(tokens, max(n_tokens - DEFAULT_TOKENS, 0), positions)


def _errors(ours: Activations, reference: Activations, fed: Activations) -> Errors:
    errors = [layer.error for layer in layer_errors(ours, reference, 0, fed)]
    errors.append(logit_error(ours, reference, 0).error)
    return np.nan_to_num(errors, nan=_ERROR_OF_NAN, posinf=_ERROR_OF_NAN)


def _errors_with(
    ours: GgufSide, plan: LoadPlan, stimulus: Stimulus, fed: Activations, reference: Activations
) -> Errors | None:
    """None if llama.cpp can't take the file so."""
    try:
        return _errors(ours.call(compute_unrounded, plan, stimulus, fed), reference, fed)
    except EngineError:
        return None


def _helped(remedy: Remedy, before: Errors, after: Errors, tolerance: float) -> list[int]:
    """The places that a remedy improves. A mere guess must mend one that parts, and harm none."""
    if remedy.evident:
        helped = (before > _HELPS * after) & (before > _LEAST_FELT_ERROR)
        return np.flatnonzero(helped).tolist() if after.sum() < before.sum() else []
    if np.any(after > np.maximum(_HELPS * before, tolerance)):
        return []
    return np.flatnonzero((before > _MENDS * after) & (before > tolerance)).tolist()


def _places(finding: Discrepancy, model: Model, n_layers: int) -> list[int]:
    """Where the tensor that a finding names is used."""
    name = finding.tensor or ""
    if finding.layer is not None:
        return [finding.layer]
    if name.startswith("output"):
        return [n_layers]
    if name.startswith(("token_embd", "position_embd")):
        return [0, n_layers] if model.head and model.head.name == name else [0]
    return list(range(n_layers))


def _at(places: Sequence[int], errors: Errors) -> dict[str, Any]:
    """Some places and their largest error, as the fields of a `Parting`."""
    layers = [place for place in places if place < len(errors) - 1]
    return {
        "stage": "logits" if places and not layers else "layer",
        "layer": next(iter(layers), None),
        "layers": layers,
        "in_logits": len(layers) < len(places),
        "error": float(errors[places].max()) if places else None,
    }


def _explained(remedy: Remedy, places: Sequence[int], before: Errors, after: Errors) -> Explained:
    return Explained(
        kind="key" if remedy.mismatches else "conversion",
        key=next(iter(remedy.overrides), None),
        tensor=next(iter(remedy.origins), None) if len(remedy.origins) == 1 else None,
        mismatches=remedy.mismatches,
        step=remedy.step,
        error_after=float(after[max(places, key=before.__getitem__)]) if places else None,
        **_at(places, before),
    )


def _settle(
    model: Model, weights: WeightReport, errors: Errors, tolerance: float, result: Verification
) -> None:
    """Confirm the suspects whose places part, and report the places that no remedy has mended."""
    n_layers = len(errors) - 1
    parted: list[int] = np.flatnonzero(errors > tolerance).tolist()
    confirmed = [each for each in weights.suspects if set(_places(each, model, n_layers)) & set(parted)]
    cleared = [each for each in weights.suspects if each not in confirmed]
    named = weights.findings + confirmed
    result.findings += sorted(named, key=lambda finding: _places(finding, model, n_layers)[0])
    if odd := [each for each in cleared if each.kind in ("other_tensor", "unrelated", "scaled")]:
        result.warnings.append(replace(odd[0], n_harmless=len(odd)))
    parting = partial(Parting, kind="parts", tolerance=tolerance)
    blamed = {place: each.tensor for each in reversed(named) for place in _places(each, model, n_layers)}
    if places := [place for place in parted if place in blamed]:
        result.findings.append(parting(tensor=blamed[places[0]], **_at(places, errors)))
    if places := [place for place in parted if place not in blamed]:
        result.findings.append(parting(**_at(places, errors)))
