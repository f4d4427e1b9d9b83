"""The file's tensors as they lie in llama.cpp's memory: who reads them, and writing faults into them."""

import contextlib
import mmap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import EngineError
from faultscope.base.system import system
from faultscope.faults import Fault
from faultscope.layout.bitmap import layer_of
from faultscope.layout.bitmap.roles import unread_tensors
from faultscope.layout.container import Model, Tensor
from faultscope.llamacpp.bindings import GgmlTensor, ggml
from faultscope.llamacpp.graph import Node, write_bytes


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
    def __init__(self, model: Model, nodes: Sequence[Node]) -> None:
        self._model = model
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
        self._mapped = {copy for weight in self.all for copy in weight.copies if _is_mapped(copy.buffer)}
        for weight in self.all:
            for copy in self._mapped.intersection(weight.copies):
                self._make_writable(weight.tensor, copy)

    def _make_writable(self, tensor: Tensor, copy: Node) -> None:
        """llama.cpp maps a file for reading. Pages that no fault is written to stay shared."""
        shard, path = next(
            (shard, path)
            for shard, path in zip(self._model.shards, self._model.paths, strict=True)
            if shard.start <= tensor.byte_offset < shard.end
        )
        address = GgmlTensor.from_address(copy.address).data
        try:
            system.remap_privately(address, tensor.n_bytes, path, tensor.byte_offset - shard.start)
        except OSError as error:
            raise EngineError(f"its weights can't be shared: {error.strerror}. Use one worker.") from error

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
    def patched(self, hits: Hits, write: _Write = write_bytes) -> Iterator[None]:
        try:
            for weight, fault in hits:
                self._write(weight, fault, write, faulty=True)
            yield
        finally:
            for weight, fault in hits:
                self._write(weight, fault, write, faulty=False)

    def _write(self, weight: Weight, fault: Fault, write: _Write, *, faulty: bool) -> None:
        tensor = weight.tensor
        for copy in weight.copies:
            start, end = tensor.byte_offset, tensor.end
            if _keeps_file_layout(copy.buffer):
                start, end = int(fault.offsets[0]), int(fault.offsets[-1]) + 1
            clean = self._model.read(start, end - start)
            data = fault.patched(clean, start) if faulty else np.frombuffer(clean, np.uint8)
            write(copy.address, data, start - tensor.byte_offset)
            if copy in self._mapped and not faulty:
                address = GgmlTensor.from_address(copy.address).data
                first = max(start - tensor.byte_offset - mmap.PAGESIZE + 1, 0)
                last = min(end - tensor.byte_offset + mmap.PAGESIZE - 1, tensor.n_bytes)
                system.drop_copied_pages(address + first, address + last)


def depth_of(hits: Hits) -> int | None:
    """The first layer that is hit. None if a weight outside the layers is."""
    layers = [layer_of(weight.tensor.name) for weight, _ in hits]
    return None if None in layers else min((layer or 0 for layer in layers), default=None)


def _byte_spans(tensors: Sequence[Tensor]) -> NDArray[np.int64]:
    return np.array([(tensor.byte_offset, tensor.end) for tensor in tensors], np.int64).reshape(-1, 2)


def _is_mapped(buffer: int) -> bool:
    name: bytes = ggml().backend_buffer_name(buffer)
    return name == b"CPU_Mapped"


def _keeps_file_layout(buffer: int) -> bool:
    """Whether a buffer holds tensors as the file does. Others take only a write of a whole tensor."""
    name: bytes = ggml().backend_buffer_name(buffer)
    return bool(ggml().backend_buffer_is_host(buffer)) or name.removeprefix(b"CUDA").isdigit()
