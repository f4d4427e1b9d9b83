"""Which way from a source model reproduces a file's bytes, tried on samples with ggml's own quantizers."""

import math
from dataclasses import dataclass

import numpy as np

from faultscope.base.arrays import Singles
from faultscope.base.errors import EngineError, InputError
from faultscope.compare.layout import same_shape
from faultscope.compare.provenance.marks import Sample
from faultscope.compare.provenance.records import OnlyEmbeddingReproduced, PlainlyReproduced
from faultscope.compare.records import Mark, RouteFromSource, RouteKind
from faultscope.compare.sample import RUN, in_groups, on_grid, readable, same_origin, sample_values
from faultscope.layout.bitmap import layer_of
from faultscope.layout.container import Model, Tensor
from faultscope.layout.container.model import EMBEDDING, HEAD
from faultscope.layout.quants import GgmlType, type_by_name
from faultscope.llamacpp.codec import decode, encode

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
    original: Singles
    values: Singles
    route: str | None
    related: bool


def _requantized(values: Singles, ggml_type: GgmlType) -> Singles:
    """Quantize and decode a sample as one row. Without an importance matrix, blocks don't depend on rows."""
    return decode(ggml_type, encode(ggml_type, values[None])).ravel()


def reproduced_share(original: Singles, values: Singles, ggml_type: GgmlType) -> float:
    """The share of blocks for which quantizing `original` gives exactly `values`."""
    if not np.isfinite(original).all():
        return 0.0
    try:
        made = _requantized(original, ggml_type)
    except EngineError:
        return 0.0
    return float((made == values).reshape(-1, ggml_type.layout.n_weights).all(axis=1).mean())


def _route_of(tensor: Tensor, original: Singles, values: Singles) -> str | None:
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
        theirs = source.head if tensor.name == HEAD else source.by_name.get(tensor.name)
        if theirs and tensor.n_rows > 1 and same_shape(tensor, theirs) and readable(theirs):
            original, values = sample_values(source, theirs), decode(tensor.type, sample.blocks).ravel()
            related = same_origin(original, values, (theirs.type, tensor.type))
            route = None
            if np.array_equal(original, values):
                route = DIRECT
            elif related:
                route = _route_of(tensor, original, values)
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


def trace(model: Model, samples: list[Sample], source: Model, imatrix: Mark) -> tuple[RouteFromSource, Mark]:
    """The file's route, and the mark of an importance matrix in the light of it."""
    trials = _trials(samples, source)
    if not trials:
        raise InputError(
            f"{source.name} has no matrix with the name and shape of one in {model.name}, so it is not its "
            "source. Give the F16, BF16 or F32 file of the same model."
        )
    n_unrelated = sum(not trial.related for trial in trials)
    route: RouteKind = "other_weights"
    through: list[str] = []
    if n_unrelated <= len(trials) / 2:
        imatrix = _imatrix_by_routes(trials, imatrix)
        route, through = _conclude(trials, imatrix)
    found = RouteFromSource(
        source=source.name,
        route=route,
        through=through,
        tensors={trial.tensor.name: trial.route for trial in trials},
        n_unrelated=n_unrelated,
        n_missed=len(_missed(trials)),
        relative_error=_relative_error(trials),
    )
    return found, imatrix


def _missed(trials: list[_Trial]) -> list[_Trial]:
    """The roundings of the source that no route reproduces."""
    return [trial for trial in trials if trial.route is None and trial.related]


def _imatrix_by_routes(trials: list[_Trial], imatrix: Mark) -> Mark:
    if all(trial.route for trial in trials):
        return PlainlyReproduced(answer="no")
    if imatrix.answer == "unknown" and _only_layers_missed(trials):
        return OnlyEmbeddingReproduced(answer="yes", tensors=[trial.tensor.name for trial in _missed(trials)])
    return imatrix


def _conclude(trials: list[_Trial], imatrix: Mark) -> tuple[RouteKind, list[str]]:
    """The route that the trials show, with the types on the way."""
    if through := sorted({trial.route for trial in trials if trial.route} - {DIRECT}):
        return "requantized", through
    missed = _missed(trials)
    if not missed:
        return "direct", []
    passed = {stop: _passed(missed, type_by_name(stop)) for stop in _TIE_STOPS}
    if stop := next((stop for stop, verdict in passed.items() if verdict), None):
        return "requantized", [stop]
    if imatrix.answer == "yes" and passed["Q8_0"] is False:
        return "direct", []
    return "unknown", []


def _only_layers_missed(trials: list[_Trial]) -> bool:
    """Whether most layers are missed although they round the source as closely as the plain quantizer."""
    layers = [t for t in trials if layer_of(t.tensor.name) is not None and t.tensor.type.name != "Q8_0"]
    missed = _missed(layers)
    if len(missed) <= len(layers) / 2 or not any(t.tensor.name == EMBEDDING and t.route for t in trials):
        return False
    try:
        plain = [
            _Trial(t.tensor, t.original, _requantized(t.original, t.tensor.type), None, True) for t in missed
        ]
    except EngineError:
        return False
    return (_relative_error(missed) or 0) <= 1.15 * (_relative_error(plain) or 0)
