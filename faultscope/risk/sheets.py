"""Sheets: the routes of a weight's rows, kept compactly for scoring its flips."""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Ints
from faultscope.engine.activations import Dataflow, FlowStep
from faultscope.engine.head import Values
from faultscope.layout.container import Tensor
from faultscope.llamacpp.codec import decode
from faultscope.risk.changes import pieces
from faultscope.risk.route import FLOAT_LIMIT, FULL_MOVE, TINY, AnyArray, Kind, Route, uniform
from faultscope.risk.threads import in_threads

# Ruining a token adds several nats, so about a tenth of the tokens must be reached to double perplexity.
_DECISIVE_SHARE = 0.1
# A quantized product rounds its inputs to 8 bits. But for K and IQ types, their scale is an fp16 number.
_ROUNDED_INPUT_MAX = 127 * 65504.0
_ROUGH_PIECES = 2


@dataclass(frozen=True)
class Sheet:
    """Consecutive rows that the same tokens read: a matrix, an expert, a row of a table, or a vector.

    Where weights are applied one by one and not summed, each block counts as a row.
    """

    first_block: int
    n_blocks: int
    inputs: Values | None
    """The inputs of the whole product, one a row. None where weights are not summed."""
    reads: Ints
    """The rows of `inputs` that this sheet is multiplied by. Each is usually a token's."""
    read_share: float
    """The share of the probe's tokens that each read stands for."""
    gain2: Values
    """Rows x reads. The other arrays have a value for each row."""
    last_ratio2: Values
    """The squared move at the last norm over that at the next."""
    rise_cap2: Values
    fall_cap2: Values
    limit: Values
    kind: NDArray[np.int8]
    hides_nan: bool

    @property
    def n_rows(self) -> int:
        return len(self.kind)

    @property
    def sparse_cap(self) -> float:
        """The largest move over the whole probe, for a sheet that few of its tokens read."""
        share = self.read_share * len(self.reads)
        return share / _DECISIVE_SHARE if share < 2 * _DECISIVE_SHARE else FULL_MOVE


def _sheet(route: Route, blocks: range, n_rows: int, reads: Ints, *, read_share: float) -> Sheet:
    """Make a sheet from a route of reads x rows."""
    shape = (len(reads), n_rows)

    def by_row(array: AnyArray) -> AnyArray:
        return np.broadcast_to(array[0], n_rows)

    rows = route.reduced(shape, (0,))
    return Sheet(
        first_block=blocks.start,
        n_blocks=len(blocks),
        inputs=None,
        reads=reads,
        read_share=read_share,
        gain2=np.ascontiguousarray(np.broadcast_to(route.gain2, shape).T),
        last_ratio2=by_row((rows.last_gain2 + TINY**1.5) / (rows.gain2 + TINY**1.5)),
        rise_cap2=by_row(rows.rise_cap2),
        fall_cap2=by_row(rows.fall_cap2),
        limit=by_row(rows.limit),
        kind=by_row(rows.kind),
        hides_nan=route.hides_nan,
    )


def _of_reads(route: Route, reads: Ints) -> Route:
    return route.mapped(lambda array, _: array if len(array) == 1 else array[reads])


def _by_block(route: Route, n_reads: int, n_blocks: int, block_size: int) -> Route:
    """Turn reads x weights into reads x blocks. A block's weights get their mean gain."""
    shape = (n_reads, n_blocks, block_size)
    blocks = route.reshaped((n_reads, n_blocks * block_size), shape).reduced(shape, (2,))
    return blocks.scaled(1 / block_size).mapped(lambda array, _: array[..., 0])


def vector_sheet(flow: Dataflow, tensor: Tensor, route: Route) -> Sheet:
    """The sheet of a weight that every token is taken to read alike, such as a gain or a bias."""
    shape = (flow.n_windows, *(*tensor.shape, 1, 1, 1)[3::-1])
    mean = route.reduced(shape, (0,)).scaled(1 / (flow.n_windows * flow.n_tokens))
    flat = mean.reshaped((1, *shape[1:]), (1, -1))
    blocks = _by_block(flat, 1, tensor.n_blocks, tensor.type.layout.n_weights)
    one_read = np.zeros(1, np.int64)
    return _sheet(blocks, range(tensor.n_blocks), tensor.n_blocks, one_read, read_share=1)


def table_sheets(flow: Dataflow, step: FlowStep, tensor: Tensor, route: Route) -> list[Sheet]:
    """A sheet for each row that a lookup fetches."""
    ids = flow.values(step.sources[1]).ravel()
    per_row = tensor.n_blocks // tensor.n_rows
    flat = route.reshaped(flow.shape(step.node), (-1, tensor.shape[0]))
    blocks = _by_block(flat, len(ids), per_row, tensor.type.layout.n_weights)
    sheets, share = [], 1 / (flow.n_windows * flow.n_tokens)
    for row in np.unique(ids).tolist():
        reads, own = np.flatnonzero(ids == row), range(row * per_row, (row + 1) * per_row)
        sheets.append(_sheet(_of_reads(blocks, reads), own, per_row, reads, read_share=share))
    return sheets


def product_sheets(
    flow: Dataflow, step: FlowStep, tensor: Tensor, route: Route, *, rough: bool, threads: int
) -> tuple[list[Sheet], Route]:
    """A sheet for each used matrix of a stack, be it an expert's or a head's, and the inputs' route.

    If `rough`, that route is worked out from a sample of each matrix's rows.
    """
    weight, source = step.sources[:2]
    shape, inputs = flow.shape(step.node), flow.values(source)
    n_columns, n_rows = weight.shape[:2]
    numbered = np.arange(inputs.size // n_columns).reshape(inputs.shape[:-1])
    input_rows = np.broadcast_to(numbered, shape[:-1]).ravel()
    if step.op == "MUL_MAT_ID":
        matrices = flow.values(step.sources[2]).ravel()
    else:
        stacked = np.arange(shape[2]) // (shape[2] // weight.shape[2])
        matrices = np.broadcast_to(stacked[:, None], shape[:-1]).ravel()
    flat = route.reshaped(shape, (-1, n_rows))
    per_matrix = n_rows * n_columns // tensor.type.layout.n_weights
    back = np.zeros((3, len(matrices), n_columns), np.float32)
    sheets = []
    for matrix in np.unique(matrices).tolist():
        reads = np.flatnonzero(matrices == matrix)
        sheet = _sheet(
            _of_reads(flat, reads),
            range(matrix * per_matrix, (matrix + 1) * per_matrix),
            n_rows,
            input_rows[reads],
            read_share=1 / (flow.n_windows * flow.n_tokens),
        )
        sheets.append(replace(sheet, inputs=flow.rows(source)))
        back[:, reads] = _through(flow, tensor, sheet, rough, threads)
    gain2, last_gain2, cap2 = back.reshape(3, *shape[:-1], n_columns)
    rounds = tensor.type.quantized and tensor.type.layout.n_weights != 256
    hides_nan = route.hides_nan or (tensor.type.quantized and not rounds)
    limit = uniform(_ROUNDED_INPUT_MAX if rounds else FLOAT_LIMIT)
    routed = Route(gain2, last_gain2, cap2, cap2, limit, uniform(Kind(int(route.kind.min()))), hides_nan)
    shared = tuple(axis for axis in range(1, 4) if inputs.shape[axis] < shape[axis])
    return sheets, routed.reduced(gain2.shape, shared) if shared else routed


def _through(flow: Dataflow, tensor: Tensor, sheet: Sheet, rough: bool, threads: int) -> Values:
    """Both gains and the cap of a product's inputs, each as reads x columns.

    A gain is taken to be a row's factor times a read's, which spares a product with the whole matrix.
    """
    counted = (sheet.kind != Kind.SCORES) | (sheet.kind.min() == Kind.SCORES)
    by_row, by_read = sheet.gain2.sum(axis=1) * counted, counted.astype(np.float32) @ sheet.gain2
    cap2 = np.maximum(sheet.rise_cap2, sheet.fall_cap2)
    vectors = np.stack([by_row, by_row * sheet.last_ratio2, by_row * cap2])
    per_row = sheet.n_blocks // sheet.n_rows
    sums = np.zeros((3, per_row * tensor.type.layout.n_weights), np.float32)
    parts = list(pieces(sheet.n_rows, sums.shape[1]))
    sampled = parts[:: math.ceil(len(parts) / _ROUGH_PIECES)] if rough else parts

    @np.errstate(all="ignore")
    def sum_over(rows: slice) -> Values:
        first, count = sheet.first_block + rows.start * per_row, (rows.stop - rows.start) * per_row
        weights = decode(tensor.type, flow.model.read_blocks(tensor, first, count))
        part: Values = vectors[:, rows] @ np.square(weights, out=weights).reshape(-1, sums.shape[1])
        return part

    for part in in_threads(sum_over, sampled, threads):
        sums += part
    if len(sampled) < len(parts):
        in_sample = np.sum([vectors[:, rows].sum(axis=1, dtype=np.float64) for rows in sampled], axis=0)
        sums *= (vectors.sum(axis=1, dtype=np.float64) / (in_sample + TINY**1.5))[:, None]
    shares = by_read[:, None] / (by_read.sum() + TINY**1.5)
    caps = np.broadcast_to(sums[2] / (sums[0] + TINY**1.5), (len(shares), sums.shape[1]))
    return np.stack([shares * sums[0], shares * sums[1], caps])
