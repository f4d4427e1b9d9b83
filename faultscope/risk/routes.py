"""How far a change in one output channel of a weight moves the residual stream.

Everything here is first-order physics from the clean pass, with no fitted number. A move is measured where
the model reads the stream, at the next norm and at the last one, as a fraction of what that norm sees.
"""

import enum
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from faultscope.bitmap import role_of
from faultscope.container import Model, Tensor
from faultscope.engine.activations import Activations, Norm, Use, Values
from faultscope.llamacpp.codec import can_decode, decode

Gains = NDArray[np.floating[Any]]

_HALF_MAX = 65504.0
# A norm squares its inputs, and float32 ends near 1e38.
_SQUARE_MAX = 1e19
# Ruining a token adds several nats, so about a tenth of the tokens must be reached to double perplexity.
_DECISIVE_SHARE = 0.1
_TINY = 1e-20


class Kind(enum.IntEnum):
    TRACED = 0
    """The way into the residual stream is known, channel by channel."""
    SCORES = 1
    """A query or a key: it can only move attention between tokens."""
    GENERIC = 2
    """Taken to change its branch by the same fraction as its own output."""
    RECTIFIED = 3
    """Traced, through an activation function that passes only a rise."""


@dataclass(frozen=True)
class Sheet:
    """Consecutive rows of a tensor that share their inputs: a matrix, one expert, or a row of a table."""

    first_row: int
    inputs: Values | None
    """Tokens x row length. None where weights are fetched or applied one by one, and not summed."""
    gain2: Gains
    """2 x rows x tokens: the squared move at the two norms for a unit change in a row's output."""
    cap: Values
    """2 x rows: the most that it can move them."""
    limit: Values
    """For each row, the change that overflows."""
    kind: NDArray[np.int8]
    hides_nan: bool = False
    """Its branch ends in a K or IQ product, whose rounding of its inputs turns NaN into zero."""

    @property
    def n_rows(self) -> int:
        return len(self.kind)


class Routes:
    def __init__(self, model: Model, activations: Activations) -> None:
        self._model, self._seen = model, activations
        self._stream = [norm for norm in activations.norms if norm.reads_residual]

    def sheets(self, tensor: Tensor) -> Iterator[Sheet]:
        """Rows that the probe never uses are in no sheet. A vector counts as rows of one weight."""
        use = self._seen.uses.get(tensor.name)
        if use is None or not self._stream:
            return
        if use.op == "GET_ROWS" and use.ids is not None:
            yield from self._table(use, use.ids.ravel())
        elif use.op == "MUL_MAT_ID" and use.ids is not None and use.inputs is not None:
            yield from self._experts(tensor, use, use.ids[:, 0], use.inputs)
        elif use.op == "MUL_MAT" and use.inputs is not None and use.inputs.shape[1:] == (1, tensor.shape[0]):
            yield replace(self._product(tensor, use), inputs=use.inputs[:, 0])
        elif not tensor.type.quantized:
            yield self._vector(tensor, use)

    def _table(self, use: Use, ids: NDArray[np.int32]) -> Iterator[Sheet]:
        for row in np.unique(ids).tolist():
            reads = ids == row
            gain2 = np.broadcast_to(reads / (use.output_size**2 + _TINY), (2, 1, len(ids))).astype(np.float32)
            yield _sheet(gain2, Kind.GENERIC, first_row=row, cap=_sparse_cap(reads))

    def _experts(self, tensor: Tensor, use: Use, ids: NDArray[np.int32], inputs: Values) -> Iterator[Sheet]:
        gain2 = self._generic(use, tensor.shape[1])
        for expert in np.unique(ids).tolist():
            slot, reads = (ids == expert).argmax(axis=1), (ids == expert).any(axis=1)
            own = inputs[np.arange(len(ids)), np.minimum(slot, inputs.shape[1] - 1)] * reads[:, None]
            sheet = _sheet(gain2, Kind.TRACED, first_row=expert * tensor.shape[1], cap=_sparse_cap(reads))
            yield replace(sheet, inputs=own)

    def _vector(self, tensor: Tensor, use: Use) -> Sheet:
        matrix = self._model.by_name.get(tensor.name.removesuffix("bias") + "weight")
        product = self._seen.uses.get(matrix.name) if matrix and use.op == "ADD" else None
        if matrix and product and product.op == "MUL_MAT" and matrix.n_rows == tensor.n_weights:
            return self._product(matrix, product)
        gain2 = self._generic(use, tensor.n_weights)
        if use.op == "MUL" and use.inputs is not None and use.inputs.shape[2] == tensor.n_weights:
            gain2 = gain2 * np.square(use.inputs).sum(axis=1).T
        if role_of(tensor.name) in ("attn_q_norm", "attn_k_norm"):
            return self._scores(use, gain2)
        return _sheet(gain2, Kind.GENERIC)

    def _product(self, tensor: Tensor, use: Use) -> Sheet:
        role = role_of(tensor.name)
        prefix = tensor.name.removesuffix(f"{role}.weight")
        name = f"{prefix}{'ffn_down' if role.startswith('ffn') else 'attn_output'}.weight"
        writer = self._model.by_name.get(name) if name != tensor.name else None
        hides_nan = writer is not None and writer.type.known and writer.type.layout.n_weights == 256
        return replace(self._traced(use, tensor.n_rows, prefix, role, writer), hides_nan=hides_nan)

    def _traced(self, use: Use, n_rows: int, prefix: str, role: str, writer: Tensor | None) -> Sheet:
        """`writer` is the product that ends the branch."""
        if role in ("attn_output", "ffn_down") and n_rows == self._stream[0].inputs.shape[1]:
            return self._through(use, None)
        if role in ("attn_q", "attn_k"):
            return self._queries_or_keys(use, n_rows, prefix, role)
        if writer and can_decode(writer.type) and writer.shape[1:] == self._stream[0].inputs.shape[1:]:
            width = writer.shape[0]
            if role in ("ffn_up", "ffn_gate") and n_rows in (width, 2 * width):
                return self._feed_forward(use, writer, prefix, role)
            if role == "attn_v" and width % n_rows == 0:
                return self._values(use, writer, n_rows)
            if role == "attn_qkv" and n_rows > width and 2 * width % (n_rows - width) == 0:
                n_keys = (n_rows - width) // 2
                queries = self._queries_or_keys(use, width, prefix, "attn_q")
                keys = self._queries_or_keys(use, n_keys, prefix, "attn_k")
                return _stacked(queries, keys, self._values(use, writer, n_keys))
        return _sheet(self._generic(use, n_rows), Kind.GENERIC)

    def _feed_forward(self, use: Use, down: Tensor, prefix: str, role: str) -> Sheet:
        sheet = self._through(use, down)

        def gate(up: Values | float) -> Sheet:
            return _sheet(sheet.gain2 * up**2, Kind.RECTIFIED, cap=sheet.cap)

        def up(gate: Values) -> Sheet:
            # SiLU. GELU differs too little to matter here.
            return _sheet(sheet.gain2 * (gate * (1 + np.tanh(gate / 2)) / 2) ** 2, Kind.TRACED, cap=sheet.cap)

        other = self._seen.uses.get(f"{prefix}{'ffn_up' if role == 'ffn_gate' else 'ffn_gate'}.weight")
        if other and other.outputs is not None:
            return (gate if role == "ffn_gate" else up)(other.outputs[:, 0].T)
        if use.outputs is not None and use.outputs.shape[2] == 2 * sheet.n_rows:
            gates, ups = np.split(use.outputs[:, 0].T, 2)
            return _stacked(gate(ups), up(gates))
        return gate(1.0)

    def _values(self, use: Use, output: Tensor, n_rows: int) -> Sheet:
        """A value reaches the tokens that attend to it, through each query head that shares it."""
        sheet = self._through(use, output)
        head_size = output.shape[0] // (self._model.hyperparameter("attention.head_count") or 1)
        groups = n_rows // head_size if n_rows % head_size == 0 else 1
        gain2 = sheet.gain2.reshape(2, groups, output.shape[0] // n_rows, n_rows // groups, -1).sum(axis=2)
        gain2 = gain2.reshape(2, n_rows, -1)
        shares = next((found for index, found in self._seen.attention.items() if index > use.index), None)
        if shares is not None:
            length = shares.shape[1]
            by_window = gain2.reshape(2 * n_rows, -1, length).swapaxes(0, 1) @ shares.reshape(
                -1, length, length
            )
            gain2 = by_window.swapaxes(0, 1).reshape(gain2.shape)
        return _sheet(gain2, Kind.TRACED, cap=sheet.cap.mean(axis=1, keepdims=True), limit=_HALF_MAX)

    def _queries_or_keys(self, use: Use, n_rows: int, prefix: str, role: str) -> Sheet:
        cached_as_is = role == "attn_k" and f"{prefix}attn_k_norm.weight" not in self._model.by_name
        return self._scores(use, self._generic(use, n_rows), _HALF_MAX if cached_as_is else _SQUARE_MAX)

    def _scores(self, use: Use, gain2: Values, limit: float = _SQUARE_MAX) -> Sheet:
        """At worst, one head's part of the branch is replaced."""
        heads = self._model.hyperparameter("attention.head_count") or 1
        cap = np.sqrt(self._branch2(use).mean(axis=1, keepdims=True) / heads)
        return _sheet(gain2, Kind.SCORES, cap=cap, limit=limit)

    def _through(self, use: Use, writer: Tensor | None) -> Sheet:
        """Channels that join the stream through the columns of `writer`, or directly."""
        sites = self._sites(use)
        after = next((n for n in self._seen.norms if use.index < n.index < sites[0].index), None)
        emphasis = np.stack([np.ones(sites[0].inputs.shape[1], np.float32), *map(self._gain2, sites)])
        if after:
            emphasis = np.concatenate([emphasis * self._gain2(after), emphasis[:1]])
        if writer:
            emphasis = emphasis @ np.square(self._matrix(writer))
        gain2 = np.stack(
            [
                np.outer(emphasis[0], 1 / _size2(site.inputs))
                + np.outer(emphasis[1 + which], 1 / _size2(site.inputs, self._gain2(site)))
                for which, site in enumerate(sites)
            ]
        )
        if after is None:
            return _sheet(gain2, Kind.TRACED)
        # A norm on the branch bounds the move: the branch is lost, and one direction takes its place.
        width = after.inputs.shape[1]
        cap2 = width * gain2.mean(axis=2) / (emphasis[3] + _TINY) + self._branch2(use).mean(
            axis=1, keepdims=True
        )
        return _sheet(gain2 * (width / _size2(after.inputs)), Kind.TRACED, cap=np.sqrt(cap2))

    def _generic(self, use: Use, n_rows: int) -> Values:
        gain2 = self._branch2(use) / (use.output_size**2 + _TINY)
        return np.broadcast_to(gain2[:, None], (2, n_rows, gain2.shape[1]))

    def _branch2(self, use: Use) -> Values:
        """2 x tokens: how far the whole branch that a weight is in moves the stream, squared."""
        before = [norm for norm in self._stream if norm.index < use.index]
        if not before or before[-1] is self._stream[-1]:
            return np.full((2, len(use.output_size)), 2, np.float32)
        sites = self._sites(use)
        added = sites[0].inputs - before[-1].inputs
        return np.stack(
            [
                sum(_size2(added, gain2) / _size2(site.inputs, gain2) for gain2 in (None, self._gain2(site)))
                for site in sites
            ]
        )

    def _sites(self, use: Use) -> tuple[Norm, Norm]:
        last = self._stream[-1]
        return next((norm for norm in self._stream if norm.index > use.index), last), last

    def _gain2(self, norm: Norm) -> Values:
        tensor = self._model.by_name.get(norm.gain or "")
        if tensor is None or tensor.n_weights != norm.inputs.shape[1]:
            return np.ones(norm.inputs.shape[1], np.float32)
        return np.square(self._matrix(tensor)).ravel()

    def _matrix(self, tensor: Tensor) -> Values:
        return decode(tensor.type, self._model.read_blocks(tensor)).reshape(-1, tensor.shape[0])


def _size2(values: Values, gain2: Values | None = None) -> Values:
    squares = np.square(values)
    size2: Values = (squares.sum(axis=1) if gain2 is None else squares @ gain2) + _TINY
    return size2


def _sparse_cap(reads: NDArray[np.bool_]) -> float:
    share = float(reads.mean())
    return share / _DECISIVE_SHARE if share < 2 * _DECISIVE_SHARE else np.inf


def _sheet(
    gain2: Gains, kind: Kind, *, first_row: int = 0, cap: Values | float = np.inf, limit: float = _SQUARE_MAX
) -> Sheet:
    n_rows = gain2.shape[1]
    caps = np.broadcast_to(np.asarray(cap, np.float32), (2, n_rows))
    return Sheet(
        first_row, None, gain2, caps, np.full(n_rows, limit, np.float32), np.full(n_rows, kind, np.int8)
    )


def _stacked(*sheets: Sheet) -> Sheet:
    return Sheet(
        0,
        None,
        np.concatenate([sheet.gain2 for sheet in sheets], axis=1),
        np.concatenate([sheet.cap for sheet in sheets], axis=1),
        np.concatenate([sheet.limit for sheet in sheets]),
        np.concatenate([sheet.kind for sheet in sheets]),
    )
