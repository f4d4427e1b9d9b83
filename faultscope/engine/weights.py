"""The file's tensors as they lie in llama.cpp's memory: who reads them, and writing faults into them."""

import contextlib
import ctypes
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from faultscope.base.system import system
from faultscope.faults import Fault
from faultscope.layout.bitmap import layer_of
from faultscope.layout.bitmap.roles import unread_tensors
from faultscope.layout.container import Model, Tensor
from faultscope.llamacpp.backend import Backend
from faultscope.llamacpp.bindings import GgmlTensor, ggml
from faultscope.llamacpp.graph import Node, write_bytes
from faultscope.llamacpp.sharing import unshareable

# No processor's repacking interleaves more rows than this.
_REPACKED_ROWS = 16
# Changed bytes that lie closer are written in one piece, with those between them.
_GAP_BYTES = 1 << 15


@dataclass(frozen=True)
class Weight:
    tensor: Tensor
    copies: tuple[Node, ...]
    """A tied embedding is there twice when the head lives in another kind of buffer."""
    readers: tuple[int, ...]
    """Indices of the nodes that read it, ascending."""

    def rows(self, fault: Fault) -> NDArray[np.int64]:
        row_bytes = self.tensor.n_bytes // self.tensor.n_rows
        return np.unique((fault.offsets - self.tensor.byte_offset) // row_bytes)


Hits = Sequence[tuple[Weight, Fault]]
_Write = Callable[[int, NDArray[np.uint8], int], None]


class Weights:
    def __init__(
        self, model: Model, nodes: Sequence[Node], backend: Backend, shared_buffers: Collection[int]
    ) -> None:
        self._model, self._backend = model, backend
        reads: dict[str, list[tuple[int, Node]]] = defaultdict(list)
        for index, node in enumerate(nodes):
            for source in node.sources:
                if node.computed and source.base.is_weight:
                    reads[source.base.name].append((index, source.base))
        self.all: list[Weight] = []
        for tensor in sorted(model.tensors, key=lambda tensor: tensor.byte_offset):
            copies = tuple(dict.fromkeys(copy for _, copy in reads[tensor.name]))
            if copies and all(ggml().nbytes(copy.address) == tensor.n_bytes for copy in copies):
                self.all.append(Weight(tensor, copies, tuple(index for index, _ in reads[tensor.name])))
        self._spans = _byte_spans([weight.tensor for weight in self.all])
        # The loader itself reads a few small tensors, so being absent from the graph is not proof enough.
        self.unread = [model.by_name[name] for name in sorted(unread_tensors(model)) if not reads[name]]
        self._unread_spans = _byte_spans(self.unread)
        self._shared: set[Node] = set()
        self._unit_bytes: dict[Node, int] = {}
        """For each copy, the length of the parts that can be written alone."""
        for weight in self.all:
            for copy in weight.copies:
                if _buffer_name(copy) == "CPU_Mapped":
                    self._make_writable(weight.tensor, copy)
                    self._shared.add(copy)
                elif copy.buffer in shared_buffers:
                    self._shared.add(copy)
                self._unit_bytes[copy] = self._writable_unit(weight.tensor, copy)

    def _writable_unit(self, tensor: Tensor, copy: Node) -> int:
        if _keeps_file_layout(copy):
            return 1
        if _buffer_name(copy) != "CPU_REPACK" or tensor.shape[1] % _REPACKED_ROWS:
            return tensor.n_bytes
        # If rows are repacked where they lie, writing the last ones again changes nothing.
        unit = tensor.n_bytes // tensor.n_rows * _REPACKED_ROWS
        address = copy.struct.data + tensor.n_bytes - unit
        before = ctypes.string_at(address, unit)
        rows = np.frombuffer(self._model.read(tensor.end - unit, unit), np.uint8)
        _write_part(copy, rows, tensor.n_bytes - unit, write_bytes)
        if ctypes.string_at(address, unit) == before:
            return unit
        ctypes.memmove(address, before, unit)
        return tensor.n_bytes

    def _make_writable(self, tensor: Tensor, copy: Node) -> None:
        """Map a tensor's part of the file privately. Pages that no fault is written to stay shared."""
        shard, path = next(
            (shard, path)
            for shard, path in zip(self._model.shards, self._model.paths, strict=True)
            if shard.start <= tensor.byte_offset < shard.end
        )
        address = copy.struct.data
        try:
            system.remap(address, tensor.n_bytes, path, tensor.byte_offset - shard.start)
        except OSError as error:
            raise unshareable(error) from error

    def hit_by(self, fault: Fault) -> Hits | None:
        """Each weight's share of a fault, less the bits in tensors that nothing reads.

        None if any bit lies elsewhere, where only a real load can tell.
        """
        bounds = np.searchsorted(fault.offsets, self._spans)
        counts = bounds[:, 1] - bounds[:, 0]
        n_unread = np.diff(np.searchsorted(fault.offsets, self._unread_spans)).sum()
        if counts.sum() + n_unread < len(fault.offsets):
            return None
        return [(self.all[i], fault.within(*self._spans[i])) for i in np.flatnonzero(counts)]

    @contextlib.contextmanager
    def patched(self, hits: Hits, *, queued: bool = False) -> Iterator[None]:
        """Write a fault in for a while. If `queued`, it is there only for what is queued meanwhile."""
        try:
            self._write_all(hits, queued, faulty=True)
            yield
        finally:
            self._write_all(hits, queued, faulty=False)

    def _write_all(self, hits: Hits, queued: bool, *, faulty: bool) -> None:
        for weight, fault in hits:
            self._write(weight, fault, queued, faulty=faulty)
        if hits and not queued:
            self._backend.wait()

    def _write(self, weight: Weight, fault: Fault, queued: bool, *, faulty: bool) -> None:
        tensor = weight.tensor
        for copy in weight.copies:
            # On a GPU that workers share, waiting for each of a pool's writes takes far longer than its pass.
            queues = queued or (_keeps_file_layout(copy) and copy.device == self._backend.device)
            write = self._backend.queue_write if queues else write_bytes
            for start, end in _spans_to_write(fault.offsets - tensor.byte_offset, self._unit_bytes[copy]):
                at = tensor.byte_offset + start
                clean = self._model.read(at, end - start)
                data = fault.patched(clean, at) if faulty else np.frombuffer(clean, np.uint8)
                _write_part(copy, data, start, write)
            if copy in self._shared and not faulty:
                address = copy.struct.data
                system.drop_copied_pages(address, address + tensor.n_bytes)


def _spans_to_write(offsets: NDArray[np.int64], unit_bytes: int) -> list[tuple[int, int]]:
    """Spans of whole units that hold these ascending offsets."""
    starts = offsets - offsets % unit_bytes
    if len(starts) == 1:
        return [(int(starts[0]), int(starts[0]) + unit_bytes)]
    gaps = np.flatnonzero(np.diff(starts) > unit_bytes + _GAP_BYTES)
    firsts, lasts = starts[np.r_[0, gaps + 1]], starts[np.r_[gaps, -1]]
    return list(zip(firsts.tolist(), (lasts + unit_bytes).tolist(), strict=True))


def _write_part(copy: Node, data: NDArray[np.uint8], byte_offset: int, write: _Write) -> None:
    """Write some bytes. A repacking buffer takes only whole tensors, so there rows pass for one."""
    if _keeps_file_layout(copy) or data.nbytes == ggml().nbytes(copy.address):
        write(copy.address, data, byte_offset)
        return
    rows = GgmlTensor.from_buffer_copy(copy.struct)
    rows.ne[1:], rows.nb[2:] = (data.nbytes // rows.nb[1], 1, 1), (data.nbytes, data.nbytes)
    rows.data += byte_offset
    write(ctypes.addressof(rows), data, 0)


def depth_of(hits: Hits) -> int | None:
    """The first layer that is hit. None if a weight outside the layers is."""
    layers = [layer_of(weight.tensor.name) for weight, _ in hits]
    return None if None in layers else min((layer or 0 for layer in layers), default=None)


def _byte_spans(tensors: Sequence[Tensor]) -> NDArray[np.int64]:
    return np.array([(tensor.byte_offset, tensor.end) for tensor in tensors], np.int64).reshape(-1, 2)


def _buffer_name(copy: Node) -> str:
    name: bytes = ggml().backend_buffer_name(copy.buffer)
    return name.decode()


@cache
def _keeps_file_layout(copy: Node) -> bool:
    return (
        bool(ggml().backend_buffer_is_host(copy.buffer)) or _buffer_name(copy).removeprefix("CUDA").isdigit()
    )
