"""The stage of the weights: each tensor is a rounding of the checkpoint's, or is named.

A tensor that was damaged or trained is a finding. One that holds other values than its name suggests is only
a suspect, since a converter may rename, scale and derive as it likes. It is a finding if its layer parts.
"""

import functools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from faultscope.base.arrays import Singles
from faultscope.base.errors import InputError
from faultscope.base.progress import progress_bar
from faultscope.compare.pair import may_be_weighted
from faultscope.compare.sample import read_weights, readable, rounding_noise
from faultscope.compare.strays import Strays, StraySearch
from faultscope.layout.bitmap import layer_of
from faultscope.layout.container import Model, Tensor
from faultscope.verification.checkpoint.origins import (
    EXACT,
    Origin,
    OriginFinder,
    RowSample,
    floats_match,
    kind_of,
    mean_gap,
    sample_rows,
)
from faultscope.verification.findings import WrongTensor
from faultscope.zoo.weights import StoredTensor

_PIECE_WEIGHTS, _WIDEST_BLOCK = 1 << 18, 256
# Rounding shrinks or stretches a whole tensor by less than this, plus twice its squared error.
_SCALE_TOLERANCE = 0.01
# Training moves more weights than these few, and by less than this share of their size.
_FEW_WEIGHTS, _TRAINED_GAP = 512, 0.3
# Damage and a converter's mistakes leave most matrices alone. Training doesn't.
_MATRICES_TO_JUDGE_BY = 16


@dataclass
class WeightReport:
    origins: dict[str, Origin] = field(default_factory=dict)
    """Of the tensors that are roundings, by name."""
    findings: list[WrongTensor] = field(default_factory=list)
    suspects: list[WrongTensor] = field(default_factory=list)


def compare_weights(model: Model, sources: Mapping[str, StoredTensor]) -> WeightReport:
    """Raises InputError if most of the matrices are not the checkpoint's."""
    finder, judge, report = OriginFinder(model, sources), _Judge(model), WeightReport()
    tensors = sorted(filter(readable, model.tensors), key=lambda tensor: tensor.n_rows == 1)
    n_matrices = sum(tensor.n_rows > 1 for tensor in tensors)
    foreign: list[bool] = []
    with progress_bar("Weights", total=len(tensors), unit="tensor") as bar:
        for tensor in tensors:
            sample = sample_rows(model, tensor)
            origin = finder.find(tensor, sample)
            change = judge.change(tensor, sample, origin) if origin else None
            if origin and not change:
                report.origins[tensor.name] = origin
            elif change and change.kind not in ("unrelated", "scaled"):
                report.findings.append(change)
            elif change or tensor.name in finder.named:
                report.suspects.append(change or _about(tensor.name, "unrelated"))
            else:
                report.suspects.append(_about(tensor.name, "derived"))
            if tensor.n_rows > 1:
                foreign.append(not origin or bool(change and change.kind in ("retrained", "unrelated")))
                _require_same_model(model, foreign, n_matrices)
            bar.update()
    report.suspects += [*_misplaced(model, finder, report.origins), *_left_out(model, finder, report.origins)]
    return report


def _require_same_model(model: Model, foreign: list[bool], n_matrices: int) -> None:
    is_due = len(foreign) in (_MATRICES_TO_JUDGE_BY, n_matrices)
    if is_due and sum(foreign) > 0.8 * len(foreign):
        raise InputError(
            f"The checkpoint is of another model than {model.name}, or of another fine-tune: "
            f"{sum(foreign)} of the first {len(foreign)} matrices are no roundings of its own. Give the one "
            "that the file was converted from. If this is the one, the file is damaged throughout."
        )


def _about(tensor: str, kind: str, origin: Origin | None = None, **facts: Any) -> WrongTensor:
    sources = tuple(source.name for source in origin.sources) if origin else ()
    return WrongTensor(
        stage="weights", kind=kind, tensor=tensor, layer=layer_of(tensor), sources=sources, **facts
    )


class _Judge:
    """Holds every weight of a tensor to its origin's."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._may_be_weighted = functools.cache(lambda: may_be_weighted(model))

    def change(self, tensor: Tensor, sample: RowSample, origin: Origin) -> WrongTensor | None:
        """How a tensor differs from a rounding of its origin, if it does."""
        ours, theirs = sample.values, origin.rows(tensor.shape[0], sample.picked)
        if tensor.type.quantized:
            strays = self._strays(tensor, origin, (ours.ravel(), theirs.ravel()))
        else:
            strays = self._float_strays(tensor, origin)
        gap, noise = mean_gap(ours, theirs), rounding_noise((tensor.type, EXACT))
        if scale := _scale(ours, theirs, noise):
            return _about(tensor.name, "scaled", origin, scale=scale)
        if strays.first_row is None:
            if gap <= noise:
                return None
            return _about(tensor.name, "coarser", origin, gap=gap, type=tensor.type.name)
        is_spread = not strays.resized and strays.share * tensor.n_weights > _FEW_WEIGHTS
        if strays.share < 0.5 and not is_spread:
            return _about(tensor.name, "damaged", origin, share=strays.share, first_row=strays.first_row)
        if gap > max(0.5, 2 * noise):
            return _about(tensor.name, "unrelated")
        return _about(tensor.name, "retrained", origin)

    def _pieces(self, tensor: Tensor, origin: Origin) -> Iterator[tuple[int, Singles, Singles]]:
        """Each piece's first weight and both sides' values. A piece holds whole rows and whole blocks."""
        length = tensor.shape[0]
        least_rows = _WIDEST_BLOCK // math.gcd(_WIDEST_BLOCK, length)
        n_rows = least_rows * max(_PIECE_WEIGHTS // (least_rows * length), 1)
        for index, theirs in enumerate(origin.bands(tensor, n_rows)):
            first = index * n_rows * length
            yield first, read_weights(self._model, tensor, first, theirs.size), theirs.ravel()

    def _strays(self, tensor: Tensor, origin: Origin, samples: tuple[Singles, Singles]) -> Strays:
        search = StraySearch(tensor, EXACT, samples)
        for _, ours, theirs in self._pieces(tensor, origin):
            search.add(ours, theirs)
        return search.result(self._may_be_weighted)

    def _float_strays(self, tensor: Tensor, origin: Origin) -> Strays:
        """Floats share no scale, so each is judged alone."""
        strays = Strays()
        for first, ours, theirs in self._pieces(tensor, origin):
            wrong = np.flatnonzero(~floats_match(ours, theirs))
            if len(wrong):
                strays.share += len(wrong) / tensor.n_weights
                strays.resized |= not mean_gap(ours[None, wrong], theirs[None, wrong]) < _TRAINED_GAP
                if strays.first_row is None:
                    strays.first_row = (first + int(wrong[0])) // tensor.shape[0]
        return strays


def _scale(ours: Singles, theirs: Singles, noise: float) -> float | None:
    """The factor by which a tensor is a rounding of the source's multiple, unless that is 1."""
    x, y = ours.ravel().astype(np.float64), theirs.ravel().astype(np.float64)
    with np.errstate(all="ignore"):
        # Sums, since waking BLAS's threads for products this small costs more than they do.
        scale = float(np.sum(x * y) / np.sum(y * y))
        rest = float(np.sqrt(np.sum((x - scale * y) ** 2) / np.sum(x * x)))
    return scale if rest <= noise and abs(scale - 1) > _SCALE_TOLERANCE + 2 * rest**2 else None


def _misplaced(model: Model, finder: OriginFinder, origins: Mapping[str, Origin]) -> Iterator[WrongTensor]:
    """Tensors that hold another's values, or whose rows are not arranged as in most layers."""
    usual: dict[str, Counter[object]] = defaultdict(Counter)
    for name, origin in origins.items():
        usual[kind_of(model.by_name[name])][origin.arrangement] += 1
    for name, origin in origins.items():
        named, layer = finder.named.get(name), layer_of(name)
        counts = usual[kind_of(model.by_name[name])]
        if (named and origin.sources[0] not in named) or origin.sources[0].layer != layer:
            yield _about(name, "other_tensor", origin, named_source=named[0].name if named else None)
        elif 2 * counts[origin.arrangement] <= counts.total():
            yield _about(name, "rearranged", origin)


def _left_out(model: Model, finder: OriginFinder, origins: Mapping[str, Origin]) -> Iterator[WrongTensor]:
    used = {source.name for origin in origins.values() for source in origin.sources}
    for name, (source, *_) in finder.named.items():
        if name not in model.by_name and source.name not in used and name.endswith((".weight", ".bias")):
            yield _about(name, "left_out", named_source=source.name)
