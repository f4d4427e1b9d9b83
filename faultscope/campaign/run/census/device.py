"""The arithmetic of `moves.py` in ggml's operations, where the head lies. It runs in the worker.

Nothing that has a value for each position comes back. Sums of products are spelt out as a multiplication and
a sum, since a GPU's matrix product keeps only ten bits of each factor, and a verdict needs them all.
"""

import contextlib
import ctypes
from collections.abc import Sequence

import numpy as np

from faultscope.base.arrays import Ints
from faultscope.base.errors import EngineError
from faultscope.campaign.run.census.logits import Columns, ProvenHead
from faultscope.campaign.run.census.moves import Extent, Losses, inputs_reached
from faultscope.campaign.run.census.numbers import Family, families
from faultscope.engine.head import Values
from faultscope.llamacpp.backend import F32, I32, Backend, Workspace
from faultscope.llamacpp.bindings import GgmlGraph, ggml
from faultscope.llamacpp.graph import read_bytes, write_bytes

_PIECE_VALUES = 1 << 19
_POOL_MAX = 0


class DeviceArithmetic:
    """The census's arithmetic on a device.

    For up to `n_rows` rows at once. Raises EngineError if the device lacks an operation or the memory.
    """

    def __init__(self, head: ProvenHead, backend: Backend, n_rows: int) -> None:
        self._stored: dict[Family, tuple[_Graphs, int]] = {}
        by_shape: dict[tuple[int, ...], _Graphs] = {}
        with contextlib.ExitStack() as held:
            for family in families(head.tensor.type):
                inputs = inputs_reached(head, family)
                if inputs.shape not in by_shape:
                    by_shape[inputs.shape] = _Graphs(head, backend, held, inputs.shape, n_rows)
                space = _workspace(held)
                stored = ggml().new_tensor_4d(space.context, F32, *inputs.shape[::-1], 1)
                held.callback(ggml().backend_buffer_free, space.allocate(backend.buffer_type))
                write_bytes(stored, inputs)
                self._stored[family] = by_shape[inputs.shape], stored
            self._held = held.pop_all()

    def load(self, columns: Columns, family: Family, directions: Values | None) -> Extent:
        self._loaded, inputs = self._stored[family]
        return self._loaded.load(columns, inputs, directions)

    def losses(self, slots: Ints, rows: Ints, steps: Values) -> Losses:
        return self._loaded.losses(slots, rows, steps)

    def close(self) -> None:
        self._held.close()


class _Graphs:
    """The graphs for families whose inputs have one shape: one for the extent, and one for a piece of flips.

    ggml lists a shape's innermost dimension first.
    """

    def __init__(
        self,
        head: ProvenHead,
        backend: Backend,
        held: contextlib.ExitStack,
        shape: Sequence[int],
        n_rows: int,
    ) -> None:
        self._head, self._backend = head, backend
        self._n_slots, n_positions, n_reached = shape
        self._rows_alike = n_reached == 1
        self._piece_size = max(_PIECE_VALUES // n_positions, 1)
        space = _workspace(held)
        self._at = space.context
        self._mean = space.matrix(F32, n_positions, 1)
        by_position = self._build_extents(n_positions, n_reached, 1 if self._rows_alike else n_rows)
        n_extent_nodes = space.add(*self._extents)
        self._build_losses(space, by_position, n_rows)
        space.add(*self._losses)

        held.callback(ggml().backend_buffer_free, space.allocate(backend.buffer_type))
        _require_support(backend, space.stretch())
        self._extent_graph = space.stretch(0, n_extent_nodes)
        self._losses_graph = space.stretch(n_extent_nodes)
        write_bytes(self._mean, head.mean)

    def _build_extents(self, n_positions: int, n_reached: int, n_rows: int) -> int:
        """Build the move of each position's product, for a step of one in each row and slot."""
        op, at = ggml(), self._at
        self._inputs = op.new_tensor_4d(at, F32, n_reached, n_positions, self._n_slots, 1)
        self._directions = op.new_tensor_4d(at, F32, n_reached, 1, self._n_slots, n_rows)
        for_each_row = op.repeat_4d(at, self._inputs, n_reached, n_positions, self._n_slots, n_rows)
        sums = op.sum_rows(at, op.mul_inplace(at, for_each_row, self._directions))
        by_position: int = op.reshape_2d(at, sums, n_positions, self._n_slots * n_rows)
        up_and_down = op.relu(at, by_position), op.relu(at, op.neg(at, by_position))
        peaks = [op.pool_1d(at, each, _POOL_MAX, n_positions, n_positions, 0) for each in up_and_down]
        self._extents = [*peaks, *map(self._averaged, up_and_down)]
        return by_position

    def _build_losses(self, space: Workspace, by_position: int, n_rows: int) -> None:
        op, at = ggml(), self._at
        self._entries, self._rows = (space.matrix(I32, self._piece_size, 1) for _ in range(2))
        self._steps = space.matrix(F32, 1, self._piece_size)
        widths = _table_widths(self._head)
        self._tables = {name: space.matrix(F32, width, n_rows) for name, width in widths.items()}
        moves = self._logit_moves(op.mul(at, op.get_rows(at, by_position, self._entries), self._steps))
        softplus = op.softplus(at, op.add(at, self._of_flips("log_odds"), moves))
        # An infinite move makes this product NaN even where the token is not the next one.
        as_next_token = op.mul(at, moves, self._of_flips("is_next"))
        rises = op.sub(at, op.add(at, softplus, self._of_flips("log_rest")), as_next_token)
        self._losses = [self._averaged(rises), self._averaged(op.relu(at, moves))]

    def _averaged(self, by_position: int) -> int:
        op = ggml()
        means: int = op.sum_rows(self._at, op.mul(self._at, by_position, self._mean))
        return means

    def _of_flips(self, table: str) -> int:
        """For each flip, its row of a table."""
        rows: int = ggml().get_rows(self._at, self._tables[table], self._rows)
        return rows

    def _logit_moves(self, product_moves: int) -> int:
        op, at, tail = ggml(), self._at, self._head.tail
        if not tail.saturates:
            return int(op.scale_bias(at, product_moves, tail.gain, 0.0))
        logits = op.add(at, self._of_flips("products"), product_moves)
        for number, (name, values) in enumerate(tail.steps):
            if name == "ADD":
                logits = op.add(at, logits, self._of_flips(f"bias_{number}"))
            elif name == "SCALE":
                logits = op.scale_bias(at, logits, *values.tolist())
            elif name == "CLAMP":
                logits = op.clamp(at, logits, *values.tolist())
            else:
                logits = op.tanh(at, logits)
        return int(op.sub(at, logits, self._of_flips("logits")))

    def load(self, columns: Columns, inputs: int, directions: Values | None) -> Extent:
        """Put some rows on the device.

        With fewer rows than there is room for, the rest compute on what was left, and are not read.
        """
        if directions is None:
            directions = np.ones((1, self._n_slots, 1), np.float32)
        ggml().backend_tensor_copy(inputs, self._inputs)
        write_bytes(self._directions, directions)
        self._backend.run(self._extent_graph)
        by_row = (_fetch(each).reshape(-1, self._n_slots)[: len(directions)] for each in self._extents)
        self._columns = columns
        return Extent(*(np.abs(each.T) for each in by_row))

    def losses(self, slots: Ints, rows: Ints, steps: Values) -> Losses:
        found = Losses(*np.empty((2, len(steps)), np.float32))
        if not len(steps):
            return found
        for name, values in _tables(self._head, self._columns).items():
            write_bytes(self._tables[name], values.astype(np.float32, copy=False))
        entries = slots if self._rows_alike else rows * self._n_slots + slots
        for first in range(0, len(steps), self._piece_size):
            piece = slice(first, first + self._piece_size)
            # A short piece is filled up with its own flips, so that every index is valid.
            write_bytes(self._entries, np.resize(entries[piece].astype(np.int32), self._piece_size))
            write_bytes(self._rows, np.resize(rows[piece].astype(np.int32), self._piece_size))
            write_bytes(self._steps, np.resize(steps[piece].astype(np.float32), self._piece_size))
            self._backend.run(self._losses_graph)
            for values, address in zip(found, self._losses, strict=True):
                values[piece] = _fetch(address)[: len(steps[piece])]
        return found


def _tables(head: ProvenHead, columns: Columns) -> dict[str, Values]:
    """What a flip's loss takes from the clean pass, with a row for each of the head's."""
    tables = {
        "log_odds": columns.log_share - columns.log_rest,
        "log_rest": columns.log_rest,
        "is_next": columns.rows[:, None] == head.next_tokens,
    }
    if head.tail.saturates:
        tables |= {"products": columns.products, "logits": columns.logits}
        for number, (name, values) in enumerate(head.tail.steps):
            if name == "ADD":
                tables[f"bias_{number}"] = values[columns.rows]
    return tables


def _table_widths(head: ProvenHead) -> dict[str, int]:
    empty = np.empty((0, len(head.inputs)), np.float32)
    no_rows = Columns(np.empty(0, np.int64), empty, empty, empty, empty, error=0.0, largest=0.0)
    return {name: table.shape[1] for name, table in _tables(head, no_rows).items()}


def _workspace(held: contextlib.ExitStack) -> Workspace:
    space = Workspace()
    held.callback(ggml().free, space.context)
    return space


def _require_support(backend: Backend, graph: GgmlGraph) -> None:
    """ggml answers an operation that a back end lacks by aborting the process."""
    for node in (ctypes.c_void_p * graph.n_nodes).from_address(graph.nodes):
        if not ggml().backend_dev_supports_op(backend.device, node):
            raise EngineError(f"This back end lacks ggml's {ggml().op_desc(node).decode()}.")


def _fetch(address: int) -> Values:
    return read_bytes(address).view(np.float32)
