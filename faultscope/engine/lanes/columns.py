"""Products with a weight, done for all lanes at once by laying their tokens side by side as columns.

A kernel may round a column by where it lies. CUDA splits the sums of some tiles between processors when the
tiles don't share out evenly, and a CPU takes the last few columns with another kernel. Idle columns at the
end avoid both, and trying is the only way to learn how many it takes that holds for every back end.
"""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from faultscope.llamacpp.backend import F32, Backend
from faultscope.llamacpp.bindings import ggml
from faultscope.llamacpp.graph import Node
from faultscope.llamacpp.spans import LoneOperation, Program, Span, allocate_parts, free, leaf_like

MOST_PADDED = 3
"""Idle columns make a product at most this many times as wide."""
_GROUP_COLUMNS, _TILE_COLUMNS = 16, 128

ProductKind = tuple[int, ...]


def is_dense_product(node: Node) -> bool:
    """Whether it multiplies plain columns by one matrix of weights."""
    if node.op != "MUL_MAT":
        return False
    weight, columns = node.sources
    plain = all(each.struct.type == F32 and ggml().is_contiguous(each.address) for each in (node, columns))
    return plain and weight.base.is_weight and weight.shape[2:] == (1, 1)


def columns_in(node: Node) -> int:
    return math.prod(node.shape[1:])


def kind_of(node: Node) -> ProductKind:
    """Products of one kind take the same kernel."""
    weight, product = node.sources[0].struct, node.struct
    return (weight.type, weight.buffer, *weight.ne, *weight.nb, columns_in(node), *product.op_params)


def side_by_side(node: Node, columns: Span, result: Span, n_columns: int) -> LoneOperation:
    weight = node.sources[0]
    sources = [leaf_like(weight.address), columns.matrix(F32, weight.shape[0], n_columns)]
    return LoneOperation.like(node.address, result.matrix(F32, node.shape[0], n_columns), sources)


def even_columns(node: Node, width: int, backend: Backend) -> int | None:
    """The fewest columns with which all lanes round alike. None if each lane needs a product of its own."""
    n_own = columns_in(node)
    row_length, n_rows = node.sources[0].shape[:2]
    fewest, most = _rounded_up(width * n_own, _GROUP_COLUMNS), MOST_PADDED * width * n_own
    if fewest > most:
        return None
    whole, (columns, result) = allocate_parts(backend, [4 * row_length * most, 4 * n_rows * most])

    def lanes(n_lanes: int, n_columns: int) -> NDArray[np.float32]:
        program = Program([side_by_side(node, columns, result, n_columns)])
        backend.run(program.graph)
        return result.part(0, 4 * n_rows * n_own * n_lanes).read().view(np.float32).reshape(n_lanes, -1)

    values = np.random.default_rng(0).standard_normal((n_own, row_length), np.float32)
    try:
        # Some kernels swallow a NaN or an overflow that others pass on, which would change a verdict.
        for ruined in _ruined(values):
            columns.write(ruined)
            if not np.array_equal(np.isfinite(lanes(1, n_own)), np.isfinite(lanes(1, fewest))):
                return None
        columns.write(np.tile(values.ravel(), width))
        for count in (fewest, *range(_rounded_up(fewest + 1, _TILE_COLUMNS), most + 1, _TILE_COLUMNS)):
            first, *others = lanes(width, count)
            if all(np.array_equal(first, other) for other in others):
                return count
    finally:
        free(whole)
    return None


def _rounded_up(count: int, multiple: int) -> int:
    return count + -count % multiple


def _ruined(values: NDArray[np.float32]) -> Iterator[NDArray[np.float32]]:
    """Columns as faults leave them: all NaN, or with one number that is NaN, infinite or huge."""
    yield np.full_like(values, np.nan)
    for number in (np.nan, np.inf, 1e36):
        ruined = values.copy()
        ruined[:, 1] = number
        yield ruined
