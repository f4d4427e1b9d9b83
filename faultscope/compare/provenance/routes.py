"""Which way from a source model reproduces a file's bytes, tried on samples with ggml's own quantizers."""

import math
from dataclasses import dataclass

import numpy as np

from faultscope.bitmap import layer_of
from faultscope.compare.layout import EMBEDDING, HEAD, same_shape
from faultscope.compare.provenance.marks import Sample
from faultscope.compare.records import Route, RouteKind, Sign
from faultscope.compare.sample import RUN, Floats, in_groups, on_grid, readable, same_origin, sample_values
from faultscope.compare.wording import n_of, tally
from faultscope.container import Model, Tensor
from faultscope.errors import EngineError, InputError
from faultscope.llamacpp.codec import decode, encode
from faultscope.quants import GgmlType, type_by_name

DIRECT = "direct"
_STOPS = ("F16", "BF16", "Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_1", "Q4_0", "Q3_K", "Q2_K")
# Builds of ggml that fuse multiplications differently disagree on a few blocks in a hundred.
_MIN_MATCH = 0.9
_CLEAR_LEAD = 0.01
# Quantizing straight from the source parts about one in a hundred such pairs, or more.
_ENOUGH_TIES = 2000
_TIE_STOPS = ("Q4_0", "Q4_K", "Q5_0", "Q5_K", "Q6_K", "Q8_0")
_MAX_TIE_TESTS = 24


@dataclass(frozen=True)
class _Trial:
    tensor: Tensor
    original: Floats
    values: Floats
    route: str | None
    related: bool


def _requantized(values: Floats, ggml_type: GgmlType) -> Floats:
    """Without an importance matrix, a block doesn't depend on its row, so a sample is one long row."""
    return decode(ggml_type, encode(ggml_type, values[None])).ravel()


def reproduced_share(original: Floats, values: Floats, ggml_type: GgmlType) -> float:
    """The share of blocks for which quantizing `original` gives exactly `values`."""
    if not np.isfinite(original).all():
        return 0.0
    try:
        made = _requantized(original, ggml_type)
    except EngineError:
        return 0.0
    return float((made == values).reshape(-1, ggml_type.layout.n_weights).all(axis=1).mean())


def _route_of(tensor: Tensor, original: Floats, values: Floats) -> str | None:
    def share(stop: GgmlType | None, n_weights: int | None) -> float:
        start = original[:n_weights]
        return reproduced_share(_requantized(start, stop) if stop else start, values[:n_weights], tensor.type)

    if not np.isfinite(original).all():
        return None
    best, best_share = DIRECT, share(None, None)
    for stop in map(type_by_name, _STOPS):
        if best_share >= 1 - _CLEAR_LEAD:
            break
        promising = tensor.shape[0] % stop.layout.n_weights == 0 and share(stop, RUN) >= 0.5
        if promising and (found := share(stop, None)) > best_share + _CLEAR_LEAD:
            best, best_share = stop.name, found
    return best if best_share >= _MIN_MATCH else None


def _passed(trials: list[_Trial], stop: GgmlType) -> bool | None:
    """Whether weights that `stop` can't tell apart always got one value, whatever the importance matrix."""
    n_ties = n_parted = 0
    for trial in trials[:: 1 + len(trials) // _MAX_TIE_TESTS]:
        kind, fits = trial.tensor.type, trial.tensor.shape[0] % stop.layout.n_weights == 0
        if fits and kind != stop and not on_grid(kind) and np.isfinite(trial.original).all():
            stages = [
                in_groups(v) for v in (trial.original, _requantized(trial.original, stop), trial.values)
            ]
            order = np.argsort(stages[0], axis=1)
            first, middle, last = (np.diff(np.take_along_axis(v, order, axis=1), axis=1) != 0 for v in stages)
            n_ties += int((first & ~middle).sum())
            n_parted += int((last & ~middle).sum())
    if n_parted > n_ties / _ENOUGH_TIES:
        return False
    return True if n_ties >= _ENOUGH_TIES else None


def _trials(samples: list[Sample], source: Model) -> list[_Trial]:
    trials = []
    for sample in samples:
        tensor = sample.tensor
        theirs = source.by_name.get(tensor.name) or source.by_name.get(
            EMBEDDING if tensor.name == HEAD else ""
        )
        if theirs and tensor.n_rows > 1 and same_shape(tensor, theirs) and readable(theirs):
            original, values = sample_values(source, theirs), decode(tensor.type, sample.blocks).ravel()
            related = same_origin(original, values, (theirs.type, tensor.type))
            copied = np.array_equal(original, values)
            route = DIRECT if copied else _route_of(tensor, original, values) if related else None
            trials.append(_Trial(tensor, original, values, route, related))
    return trials


def _relative_error(trials: list[_Trial]) -> float | None:
    error = size = 0.0
    with np.errstate(all="ignore"):
        for trial in trials:
            original = trial.original.astype(np.float64)
            error += trial.tensor.n_weights * float(np.mean((original - trial.values) ** 2))
            size += trial.tensor.n_weights * float(np.mean(original**2))
    return math.sqrt(error / size) if size else None


def trace(model: Model, samples: list[Sample], source: Model, imatrix: Sign) -> tuple[Route, Sign]:
    """The file's route, and the sign of an importance matrix in the light of it."""
    trials = _trials(samples, source)
    if not trials:
        raise InputError(
            f"{source.name} has no matrix with the name and shape of one in {model.name}, so it is not its "
            "source. Give the F16, BF16 or F32 file of the same model."
        )
    route, through, message, imatrix = _conclude(trials, imatrix)
    return Route(
        source=source.name,
        route=route,
        through=through,
        message=message,
        tensors={trial.tensor.name: trial.route for trial in trials},
        relative_error=_relative_error(trials),
    ), imatrix


def _conclude(trials: list[_Trial], imatrix: Sign) -> tuple[RouteKind, list[str], str, Sign]:
    sampled = n_of(len(trials), "sampled tensor")
    if (n_strangers := sum(not trial.related for trial in trials)) > len(trials) / 2:
        return "other_weights", [], f"{n_strangers:,} of {sampled} are no rounding of the source's", imatrix
    routes = [trial.route for trial in trials if trial.route]
    through = sorted(set(routes) - {DIRECT})
    message = f"ggml reproduces {len(routes):,} of {sampled}"
    if routes:
        message += ": " + tally(route if route == DIRECT else f"through {route}" for route in routes)
    missed = [trial for trial in trials if trial.route is None and trial.related]
    if len(routes) == len(trials):
        imatrix = Sign("no", "quantizing the source without one reproduces every sampled tensor")
    elif imatrix.answer == "unknown" and _only_layers_missed(trials):
        evidence = "the plain quantizer reproduces the embedding, which takes none, but not the layers"
        imatrix = Sign("yes", evidence, [trial.tensor.name for trial in missed])
    if through or not missed:
        return "requantized" if through else "direct", through, message, imatrix
    passed = {stop: _passed(missed, type_by_name(stop)) for stop in _TIE_STOPS}
    if stop := next((stop for stop, verdict in passed.items() if verdict), None):
        return (
            "requantized",
            [stop],
            f"{message}; in the rest, weights that {stop} makes equal stay equal",
            imatrix,
        )
    if imatrix.answer == "yes" and passed["Q8_0"] is False:
        return (
            "direct",
            [],
            f"{message}; the rest took an importance matrix and show no stop on the way",
            imatrix,
        )
    return "unknown", [], message, imatrix


def _only_layers_missed(trials: list[_Trial]) -> bool:
    """Whether most layers are missed although they round the source as closely as the plain quantizer."""
    layers = [t for t in trials if layer_of(t.tensor.name) is not None and t.tensor.type.name != "Q8_0"]
    missed = [trial for trial in layers if trial.route is None and trial.related]
    if len(missed) <= len(layers) / 2 or not any(t.tensor.name == EMBEDDING and t.route for t in trials):
        return False
    try:
        plain = [
            _Trial(t.tensor, t.original, _requantized(t.original, t.tensor.type), None, True) for t in missed
        ]
    except EngineError:
        return False
    return (_relative_error(missed) or 0) <= 1.15 * (_relative_error(plain) or 0)
