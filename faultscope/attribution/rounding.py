"""Quantizing one tensor of the source as llama-quantize would, and how far each type moves its products."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.attribution.inputs import Inputs
from faultscope.compare.sample import readable
from faultscope.layout.container import Model, Tensor
from faultscope.layout.quants import GgmlType
from faultscope.layout.quants.labels import NEED_IMATRIX
from faultscope.llamacpp.codec import decode, encode

Importance = Mapping[str, NDArray[np.float32]]
"""An importance matrix: for a tensor's name, one value for each column of each expert."""

_SLAB_WEIGHTS = 1 << 17
_SAMPLE_ROWS = 12
# A block whose squared error is this share of its squared weights may be damaged. 3 bits give 2%.
_FAR_OFF = 0.05


class RoundingErrors(NamedTuple):
    """Squared errors of the products of a sample of rows. Only their ratios mean anything."""

    by_type: dict[GgmlType, float]
    of_model: float
    """Of the model's own tensor. It is 0 if there is none, or its weights are not finite."""


def requantized(
    source: Model, tensor: Tensor, ggml_type: GgmlType, importance: Importance, threads: int
) -> NDArray[np.uint8]:
    """A tensor's bytes in another type."""

    def slab(rows: range) -> NDArray[np.uint8]:
        return encode(ggml_type, _rows(source, tensor, rows), _of_row(importance, tensor, rows[0]))

    with ThreadPoolExecutor(threads) as pool:
        return np.concatenate(list(pool.map(slab, _slabs(tensor)))).ravel()


def is_remade(source: Model, model: Model, name: str, importance: Importance) -> bool:
    """Whether the model's tensor is what quantizing the source's would give again.

    Sampled rows must come out byte for byte, and so must every row with a block that could be damaged.
    """
    tensor, own = source.by_name[name], model.by_name[name]
    if not own.type.quantized or (own.type.name in NEED_IMATRIX and name not in importance):
        return False

    def comes_out_again(row: int) -> bool:
        made = encode(own.type, _rows(source, tensor, range(row, row + 1)), _of_row(importance, tensor, row))
        return np.array_equal(made, model.read_blocks(own, row * len(made), len(made)))

    def far_off() -> Iterator[int]:
        for rows in _slabs(tensor):
            exact = _rows(source, tensor, rows).reshape(len(rows), -1, own.type.layout.n_weights)
            error = _rows(model, own, rows).reshape(exact.shape) - exact
            is_near = np.vecdot(error, error) <= _FAR_OFF * np.vecdot(exact, exact)
            yield from itertools.compress(rows, ~is_near.all(axis=1))

    with np.errstate(all="ignore"):
        return all(map(comes_out_again, itertools.chain(_sampled_rows(tensor), far_off())))


def _slabs(tensor: Tensor) -> list[range]:
    """Cut a tensor into runs of a few rows, each within one expert."""
    expert_rows, step = tensor.shape[1], max(_SLAB_WEIGHTS // tensor.shape[0], 1)
    experts = [range(first, first + expert_rows) for first in range(0, tensor.n_rows, expert_rows)]
    return [rows[first : first + step] for rows in experts for first in range(0, expert_rows, step)]


def rounding_errors(
    inputs: Mapping[str, Inputs],
    source: Model,
    model: Model,
    types: Mapping[str, Sequence[GgmlType]],
    importance: Importance,
) -> dict[str, RoundingErrors]:
    """Measure the rounding of each named tensor in its types. ggml can abort, so use it in a worker."""
    return {
        name: _errors(source, model, source.by_name[name], own_types, importance, inputs.get(name))
        for name, own_types in types.items()
    }


def _errors(
    source: Model,
    model: Model,
    tensor: Tensor,
    types: Sequence[GgmlType],
    importance: Importance,
    inputs: Inputs | None,
) -> RoundingErrors:
    exact = _sample(source, tensor)
    by_row = [_of_row(importance, tensor, row) for row in _sampled_rows(tensor)]
    weighting = None if by_row[0] is None else np.array(by_row)
    # A table is only looked up.
    inputs = inputs or Inputs(np.ones(tensor.shape[0]), {})

    def error(kind: GgmlType, rounded: NDArray[np.float32]) -> float:
        squares = np.square(rounded.reshape(exact.shape) - exact, dtype=np.float64) * inputs.squares
        of_inputs = np.square(exact, dtype=np.float64) * inputs.errors.get(kind.layout.n_weights, 0.0)
        return float((squares + of_inputs).sum())

    own = model.by_name.get(tensor.name)
    with np.errstate(all="ignore"):
        by_type = {
            kind: error(kind, decode(kind, encode(kind, exact, weighting)))
            for kind in types
            if kind != tensor.type
        }
        of_model = error(own.type, _sample(model, own)) if own and readable(own) else 0.0
    return RoundingErrors(by_type | {tensor.type: 0.0}, of_model if np.isfinite(of_model) else 0.0)


def _sampled_rows(tensor: Tensor) -> list[int]:
    return sorted(set(np.linspace(0, tensor.n_rows - 1, _SAMPLE_ROWS).astype(np.int64).tolist()))


def _sample(model: Model, tensor: Tensor) -> NDArray[np.float32]:
    return np.concatenate([_rows(model, tensor, range(row, row + 1)) for row in _sampled_rows(tensor)])


def _rows(model: Model, tensor: Tensor, rows: range) -> NDArray[np.float32]:
    row_blocks = tensor.shape[0] // tensor.type.layout.n_weights
    blocks = model.read_blocks(tensor, rows[0] * row_blocks, len(rows) * row_blocks)
    return decode(tensor.type, blocks).reshape(len(rows), tensor.shape[0])


def _of_row(importance: Importance, tensor: Tensor, row: int) -> NDArray[np.float32] | None:
    """The importances of the expert that a row belongs to."""
    values, expert = importance.get(tensor.name), row // tensor.shape[1]
    return None if values is None else values[expert * tensor.shape[0] : (expert + 1) * tensor.shape[0]]
