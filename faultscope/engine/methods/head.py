"""The head shortcut: a fault in a row of the output head changes one column of logits.

The changed rows go through the same ggml kernel as the whole head would, in a slab of a few rows, so the
activations are rounded as they really are.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Floats
from faultscope.faults import NO_FAULT, Fault
from faultscope.layout.container import Model, Tensor
from faultscope.llamacpp.backend import F32, Backend, Workspace
from faultscope.llamacpp.bindings import GgmlTensor, ggml
from faultscope.llamacpp.graph import WEIGHTS_USAGE, Node, read_bytes, write_bytes

MAX_ROWS = 256
"""Past this many changed rows, recomputing the whole head is as quick."""
_SLAB_ROWS = 16
_ELEMENTWISE = frozenset({"SCALE", "TANH", "CLAMP"})


def find_head(nodes: Sequence[Node], head: Tensor | None) -> int | None:
    """The index of the product with the head."""
    products = (i for i, node in enumerate(nodes) if node.computed and node.op == "MUL_MAT")
    return max((i for i in products if head and nodes[i].sources[0].name == head.name), default=None)


def is_columnwise(tail: Sequence[Node]) -> bool:
    """Whether the nodes from the product on treat every logit alone and alike, as a soft cap does."""
    weight, activations = tail[0].sources
    plain = weight.view_of is None and activations.view_of is None and weight.shape[1] > MAX_ROWS
    return plain and all(
        node.op in _ELEMENTWISE and node.sources == (before,) for before, node in itertools.pairwise(tail)
    )


class Slab:
    """A few rows of the head's type, taken through copies of the graph's nodes from the product on."""

    n_rows = 2 * _SLAB_ROWS

    def __init__(self, head: Tensor, tail: Sequence[Node], backend: Backend) -> None:
        self._backend = backend
        weight, activations = tail[0].sources
        weights = Workspace()
        self._rows = weights.matrix(head.type.id, head.shape[0], self.n_rows)
        buffer = weights.allocate(ggml().backend_buffer_get_type(weight.buffer))
        ggml().backend_buffer_set_usage(buffer, WEIGHTS_USAGE)
        space = Workspace()
        self._input = space.matrix(F32, *activations.shape[:2])
        sources: tuple[int, ...] = (self._rows, self._input)
        for node in tail:
            self._output = space.matrix(F32, self.n_rows, activations.shape[1])
            twin, original = GgmlTensor.from_address(self._output), node.struct
            twin.op, twin.op_params = original.op, original.op_params
            twin.src[: len(sources)] = sources
            sources = (self._output,)
        space.add(self._output)
        space.allocate(backend.buffer_type)
        self._graph = space.stretch()

    def outputs(self, rows: NDArray[np.uint8], activations: NDArray[np.uint8]) -> NDArray[np.float32]:
        """Positions x rows, from the bytes of `n_rows` rows."""
        write_bytes(self._rows, rows)
        write_bytes(self._input, activations)
        self._backend.run(self._graph)
        return read_bytes(self._output).view(np.float32).reshape(-1, self.n_rows)


class HeadShortcut:
    def __init__(self, model: Model, head: Tensor, tail: Sequence[Node], backend: Backend) -> None:
        self._model, self._head = model, head
        self._row_bytes = head.n_bytes // head.n_rows
        self._slab = Slab(head, tail, backend)

    def agrees(self, activations: NDArray[np.uint8], logits: NDArray[np.float32]) -> bool:
        rows = np.linspace(0, self._head.n_rows - 1, _SLAB_ROWS).astype(np.int64)
        columns = self._columns(activations, rows, NO_FAULT)[1]
        return bool(np.abs(columns - logits[:, rows]).max() <= 1e-5 * max(np.abs(columns).max(), 1.0))

    def change(self, activations: NDArray[np.uint8], rows: NDArray[np.int64], fault: Fault) -> Floats:
        """How far the fault moves the logits of those rows' tokens, at every position."""
        slabs = (rows[first : first + _SLAB_ROWS] for first in range(0, len(rows), _SLAB_ROWS))
        with np.errstate(invalid="ignore"):
            return np.hstack([np.subtract(*self._columns(activations, slab, fault)) for slab in slabs])

    def _columns(
        self, activations: NDArray[np.uint8], rows: NDArray[np.int64], fault: Fault
    ) -> tuple[Floats, Floats]:
        """The logits of some rows, with the fault and without. Only their difference is used."""
        slab = np.zeros((2, _SLAB_ROWS, self._row_bytes), np.uint8)
        for index, row in enumerate(rows.tolist()):
            byte_offset = self._head.byte_offset + row * self._row_bytes
            clean = self._model.read(byte_offset, self._row_bytes)
            slab[:, index] = fault.patched(clean, byte_offset), np.frombuffer(clean, np.uint8)
        both = self._slab.outputs(slab, activations).reshape(-1, 2, _SLAB_ROWS)[:, :, : len(rows)]
        with np.errstate(invalid="ignore"):
            return both[:, 0].astype(np.float64), both[:, 1].astype(np.float64)
