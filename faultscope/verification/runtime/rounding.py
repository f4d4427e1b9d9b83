"""How far two sound kernels may lie apart on one input.

Most operations are nearly exact, or go through half precision once. Products differ more: a GPU sums in half
precision, and ggml rounds the activations that meet a quantized weight to eight bits, which BLAS doesn't.
What that costs depends on the outliers among them, so it is worked out for each row.
"""

import ctypes
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Singles
from faultscope.compare.sample import read_weights, readable
from faultscope.layout.container import Model, Tensor
from faultscope.llamacpp.bindings import GgmlTensor
from faultscope.llamacpp.graph import Node, read_array

PRODUCTS = ("MUL_MAT", "MUL_MAT_ID")
ATTENTION = "FLASH_ATTN_EXT"
_PLAIN_SHARE, _SUMMED_SHARE = 0.003, 0.01
_MARGIN = 4
_ONE_ROW_MARGIN = 3
_MIN_ROWS_FOR_MEDIAN = 8
_WIDEST_BLOCK, _SAMPLED_ROWS = 256, 128
_HALF_PRECISION = 2.0**-11


def allowances(model: Model, node: Node, values: NDArray[Any]) -> Singles:
    """For each row of an operation's result, the distance that rounding explains."""
    sizes = row_sizes(values)
    if node.op == ATTENTION:
        return (_SUMMED_SHARE + _score_rounding(node)) * sizes
    if node.op not in PRODUCTS:
        return _PLAIN_SHARE * sizes
    weight = model.by_name.get(node.sources[0].name)
    if weight is None or not weight.type.quantized or not readable(weight):
        return _SUMMED_SHARE * sizes
    of_one_output = _activation_rounding(model, weight, read_array(node.sources[1].address))
    of_rows = np.broadcast_to(of_one_output, values.shape[:-1]).ravel() * math.sqrt(values.shape[-1])
    allowed: Singles = _SUMMED_SHARE * sizes + _MARGIN * np.resize(of_rows, len(sizes))
    return allowed


def judged(ours: NDArray[Any], theirs: NDArray[Any], allowed: Singles) -> tuple[float, float]:
    """The error and its tolerance, relative to a row's size, in the typical row or the worst."""
    distances = _norms(ours - theirs)
    if not np.isfinite(distances).all():
        # A mask holds infinities.
        distances = _norms(np.where((ours == theirs) | (np.isnan(ours) & np.isnan(theirs)), 0, ours - theirs))
    order = np.argsort(distances / allowed)
    choices = [(order[-1], _ONE_ROW_MARGIN)]
    if len(order) >= _MIN_ROWS_FOR_MEDIAN:
        choices.append((order[len(order) // 2], 1))
    row, margin = max(choices, key=lambda choice: distances[choice[0]] / allowed[choice[0]] / choice[1])
    size = row_sizes(theirs)[row]
    return float(distances[row] / size), float(margin * allowed[row] / size)


def row_sizes(values: NDArray[Any]) -> Singles:
    """A row that happens to be small counts as a typical one."""
    norms = _norms(values)
    if not np.isfinite(norms).all():
        norms = _norms(np.where(np.isfinite(values), values, 0))
    sizes: Singles = np.maximum(norms, max(np.sort(norms)[len(norms) // 2], 1e-20))
    return sizes


def _norms(values: NDArray[Any]) -> Singles:
    """A column of single numbers counts as one row."""
    rows = values.reshape(-1, values.shape[-1]) if values.shape[-1] > 1 else values.reshape(1, -1)
    rows = rows.astype(np.float32, copy=False)
    norms: Singles = np.sqrt(np.einsum("ij,ij->i", rows, rows))
    return norms


def _activation_rounding(model: Model, weight: Tensor, activations: NDArray[Any]) -> Singles:
    """For each row of activations, what rounding it to eight bits is expected to add to one output."""
    width = weight.shape[0]
    n_rows = min(weight.n_rows, _SAMPLED_ROWS)
    middle = read_weights(model, weight, (weight.n_rows - n_rows) // 2 * width, n_rows * width)
    energies = np.mean(middle.reshape(n_rows, width) ** 2, axis=0)
    block = _WIDEST_BLOCK if width % _WIDEST_BLOCK == 0 else weight.type.layout.n_weights
    blocks = activations.reshape(*activations.shape[:-1], -1, block)
    steps = np.abs(blocks).max(axis=-1) / 127
    rounding: Singles = np.sqrt(steps**2 / 12 @ energies.reshape(-1, block).sum(axis=1))
    return np.nan_to_num(rounding)


def _score_rounding(node: Node) -> float:
    """What a query in half precision does to the largest attention scores, and so to their shares."""
    queries, keys = (read_array(source.address).astype(np.float32) for source in node.sources[:2])
    scale = ctypes.c_float.from_buffer(GgmlTensor.from_address(node.address).op_params).value
    largest = float(row_sizes(queries).max()) * float(row_sizes(keys).max())
    return abs(scale) * largest * _HALF_PRECISION / math.sqrt(queries.shape[-1])
