"""Quantizing one tensor of the source as llama-quantize would, and how far each type moves its weights."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.compare.sample import readable
from faultscope.layout.container import Model, Tensor
from faultscope.layout.quants import GgmlType
from faultscope.llamacpp.codec import decode, encode

Importance = Mapping[str, NDArray[np.float32]]
"""An importance matrix: for a tensor's name, one value for each column of each expert."""

_SLAB_WEIGHTS = 1 << 17
_SAMPLE_ROWS = 12


class RoundingErrors(NamedTuple):
    """Squared errors of a sample of rows, weighted by importance. Only their ratios mean anything."""

    by_type: dict[GgmlType, float]
    of_model: float
    """Of the model's own tensor. It is 0 if there is none, or its weights are not finite."""


def requantized_slabs(
    source: Model, tensor: Tensor, ggml_type: GgmlType, importance: Importance, threads: int
) -> Iterator[NDArray[np.uint8]]:
    """A tensor's blocks in another type, in order, a few rows at a time."""
    expert_rows, step = tensor.shape[1], max(_SLAB_WEIGHTS // tensor.shape[0], 1)

    def slab(place: tuple[int, int]) -> NDArray[np.uint8]:
        expert, first = place
        rows = _rows(source, tensor, expert * expert_rows + first, min(step, expert_rows - first))
        return encode(ggml_type, rows, _of_expert(importance, tensor, expert))

    n_experts = tensor.n_rows // expert_rows
    places = [(expert, first) for expert in range(n_experts) for first in range(0, expert_rows, step)]
    with ThreadPoolExecutor(threads) as pool:
        yield from pool.map(slab, places)


def rounding_errors(
    source: Model, model: Model, types: Mapping[str, Sequence[GgmlType]], importance: Importance
) -> dict[str, RoundingErrors]:
    """Measure the rounding of each named tensor in its types. ggml can abort, so use it in a worker."""
    return {
        name: _errors(source, model, source.by_name[name], own_types, importance)
        for name, own_types in types.items()
    }


def _errors(
    source: Model, model: Model, tensor: Tensor, types: Sequence[GgmlType], importance: Importance
) -> RoundingErrors:
    exact, weighting = _sample(source, tensor), _of_expert(importance, tensor, 0)

    def error(rounded: NDArray[np.float32]) -> float:
        squares = np.square(rounded.reshape(exact.shape) - exact, dtype=np.float64)
        return float(squares.sum() if weighting is None else (squares @ weighting).sum())

    own = model.by_name.get(tensor.name)
    with np.errstate(all="ignore"):
        by_type = {
            kind: error(decode(kind, encode(kind, exact, weighting))) for kind in types if kind != tensor.type
        }
        of_model = error(_sample(model, own)) if own and readable(own) else 0.0
    return RoundingErrors(by_type | {tensor.type: 0.0}, of_model if np.isfinite(of_model) else 0.0)


def _sample(model: Model, tensor: Tensor) -> NDArray[np.float32]:
    """Rows from all over the first expert."""
    places = np.unique(np.linspace(0, tensor.shape[1] - 1, _SAMPLE_ROWS).astype(np.int64))
    return np.concatenate([_rows(model, tensor, row, 1) for row in places.tolist()])


def _rows(model: Model, tensor: Tensor, first: int, count: int) -> NDArray[np.float32]:
    row_blocks = tensor.shape[0] // tensor.type.layout.n_weights
    blocks = model.read_blocks(tensor, first * row_blocks, count * row_blocks)
    return decode(tensor.type, blocks).reshape(count, tensor.shape[0])


def _of_expert(importance: Importance, tensor: Tensor, expert: int) -> NDArray[np.float32] | None:
    values = importance.get(tensor.name)
    return None if values is None else values[expert * tensor.shape[0] : (expert + 1) * tensor.shape[0]]
