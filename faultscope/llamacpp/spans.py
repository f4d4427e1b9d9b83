"""Device memory that we lay out ourselves, and programs that work in it."""

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import EngineError
from faultscope.llamacpp.backend import F32, Backend, Workspace
from faultscope.llamacpp.bindings import GgmlGraph, GgmlTensor, ggml
from faultscope.llamacpp.graph import COMPUTE_FLAG, read_bytes, write_bytes

_I8 = 24
_ALIGNMENT = 256


def aligned(n_bytes: int) -> int:
    return n_bytes + -n_bytes % _ALIGNMENT


class Span:
    """Some consecutive bytes on a device. `address` is that of a tensor over them, which ends with this."""

    def __init__(self, buffer: int, start: int, n_bytes: int) -> None:
        self.buffer, self.start, self.n_bytes = buffer, start, n_bytes
        self._bytes = self.matrix(_I8, n_bytes, 1)
        self.address = ctypes.addressof(self._bytes)

    def part(self, offset: int, n_bytes: int) -> "Span":
        return Span(self.buffer, self.start + offset, n_bytes)

    def matrix(self, type_id: int, row_length: int, n_rows: int) -> GgmlTensor:
        """A tensor of plain numbers that begins here. ggml may use it for as long as it is referred to."""
        item_bytes = ggml().type_size(type_id)
        n_bytes = item_bytes * row_length * n_rows
        return GgmlTensor(
            type=type_id,
            buffer=self.buffer,
            data=self.start,
            ne=(row_length, n_rows, 1, 1),
            nb=(item_bytes, item_bytes * row_length, n_bytes, n_bytes),
        )

    def hold(self, address: int) -> int:
        """Make a tensor that has no memory yet lie here."""
        tensor = GgmlTensor.from_address(address)
        tensor.buffer, tensor.data = self.buffer, self.start
        return address

    def copy_to(self, target: "Span", queue: Backend) -> None:
        """Copy the bytes in their turn, among the other work of that queue."""
        queue.queue_copy(self.address, target.address)

    def read(self) -> NDArray[np.uint8]:
        return read_bytes(self.address)

    def write(self, data: NDArray[Any]) -> None:
        write_bytes(self.address, data)


def allocate(backend: Backend, n_bytes: int) -> Span:
    """Zeroed memory, which lasts until it is freed or the worker ends."""
    buffer = ggml().backend_buft_alloc_buffer(backend.buffer_type, aligned(n_bytes + 1))
    if not buffer:
        raise EngineError(f"The device has no {n_bytes:,} bytes of memory left.")
    ggml().backend_buffer_clear(buffer, 0)
    return Span(buffer, ggml().backend_buffer_get_base(buffer), n_bytes)


def allocate_parts(backend: Backend, sizes: Sequence[int]) -> tuple[Span, list[Span]]:
    """One allocation, and an aligned part of it for each size."""
    offsets = np.cumsum([0, *map(aligned, sizes)]).tolist()
    whole = allocate(backend, offsets.pop())
    return whole, list(map(whole.part, offsets, sizes))


def free(span: Span) -> None:
    ggml().backend_buffer_free(span.buffer)


def leaf_like(address: int) -> GgmlTensor:
    """A tensor's type, shape and memory, without the operation that fills it."""
    leaf = GgmlTensor.from_buffer_copy(GgmlTensor.from_address(address))
    leaf.op = leaf.flags = 0
    leaf.src[:] = [None] * len(leaf.src)
    return leaf


class LoneOperation(NamedTuple):
    """A node whose sources are leaves. It depends on no other node, so ggml fuses it with none."""

    result: GgmlTensor
    sources: Sequence[GgmlTensor | None]

    @classmethod
    def like(cls, address: int, result: GgmlTensor, sources: Sequence[GgmlTensor | None]) -> "LoneOperation":
        """What the node at `address` does, done with other tensors."""
        original = GgmlTensor.from_address(address)
        result.op, result.op_params, result.flags = original.op, original.op_params, COMPUTE_FLAG
        result.src[: len(sources)] = [
            None if source is None else ctypes.addressof(source) for source in sources
        ]
        return cls(result, sources)

    @property
    def address(self) -> int:
        return ctypes.addressof(self.result)


class Program:
    """Operations that run in the order given."""

    def __init__(self, operations: Sequence[LoneOperation]) -> None:
        self._operations = operations
        space = Workspace(2 + sum(1 + len(operation.sources) for operation in operations))
        # CUDA files a captured graph under its first node, so each program begins with its own idle one.
        nothing = ggml().reshape_2d(space.context, space.matrix(F32, 0, 1), 0, 1)
        space.add(nothing, *(operation.address for operation in operations))
        self.graph: GgmlGraph = space.stretch()
