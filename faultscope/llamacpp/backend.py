"""Running ggml graphs, or stretches of them, on a back end of our own."""

import ctypes
import itertools
from typing import Any

import numpy as np
import psutil
from numpy.typing import NDArray

from faultscope.base.errors import EngineError
from faultscope.llamacpp.bindings import GgmlGraph, InitParams, ggml
from faultscope.llamacpp.machine import CPU_DEVICE, free_device_bytes

F32, I32 = 0, 26

# CUDA replays a captured graph without checking it again when its id is unchanged. ggml's ids count from 1.
_graph_ids = itertools.count(1 << 62)


class Backend:
    """A queue of work on one device, which lasts as long as its worker process."""

    def __init__(self, device: int | None, threads: int) -> None:
        self.on_host = device is None
        self.device: int = device or ggml().backend_dev_by_type(CPU_DEVICE)
        self._handle = ggml().backend_dev_init(self.device, None)
        self.buffer_type: int = ggml().backend_get_default_buffer_type(self._handle)
        registry = ggml().backend_dev_backend_reg(self.device)
        if set_threads := ggml().backend_reg_get_proc_address(registry, b"ggml_backend_set_n_threads"):
            ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int)(set_threads)(self._handle, threads)

    def run(self, graph: GgmlGraph) -> None:
        self.queue(graph)
        self.wait()

    def queue(self, graph: GgmlGraph) -> None:
        """Compute a graph in its turn. A GPU does it in the background, so `wait` before reading."""
        if status := ggml().backend_graph_compute_async(self._handle, ctypes.addressof(graph)):
            raise EngineError(f"ggml could not compute a graph (status {status}).")

    def queue_copy(self, source: int, target: int) -> None:
        ggml().backend_tensor_copy_async(self._handle, self._handle, source, target)

    def queue_write(self, address: int, data: NDArray[Any], byte_offset: int = 0) -> None:
        data = np.ascontiguousarray(data)
        ggml().backend_tensor_set_async(self._handle, address, data.ctypes.data, byte_offset, data.nbytes)

    def wait(self) -> None:
        ggml().backend_synchronize(self._handle)

    def beside(self) -> "Backend":
        """A second queue on the same device, whose work a GPU fits in between this one's."""
        return self if self.on_host else Backend(self.device, 1)

    def free_bytes(self) -> int:
        return psutil.virtual_memory().available if self.on_host else free_device_bytes(self.device)


class Workspace:
    """Tensors and one graph of our own."""

    def __init__(self, n_nodes: int = 64) -> None:
        n_bytes = 64 * ggml().tensor_overhead() + ggml().graph_overhead_custom(n_nodes, False)
        self.context: int = ggml().init(InitParams(n_bytes, None, True))
        self._graph = GgmlGraph.from_address(ggml().new_graph_custom(self.context, n_nodes, False))

    def matrix(self, type_id: int, row_length: int, n_rows: int) -> int:
        address: int = ggml().new_tensor_2d(self.context, type_id, row_length, n_rows)
        return address

    def allocate(self, buffer_type: int) -> int:
        buffer: int | None = ggml().backend_alloc_ctx_tensors_from_buft(self.context, buffer_type)
        if not buffer:
            raise EngineError("There is no memory left for scoring. Use fewer tokens or windows.")
        return buffer

    def add(self, *results: int) -> int:
        """Put tensors, and whatever they need, into the graph. Returns its length."""
        for result in results:
            ggml().build_forward_expand(ctypes.addressof(self._graph), result)
        length: int = self._graph.n_nodes
        return length

    def stretch(self, start: int = 0, end: int | None = None) -> GgmlGraph:
        """Some consecutive nodes. They keep the whole graph's use counts, which decide what is fused."""
        part = GgmlGraph.from_buffer_copy(self._graph)
        part.n_nodes = (part.n_nodes if end is None else end) - start
        part.nodes += start * ctypes.sizeof(ctypes.c_void_p)
        part.size = part.n_leafs = 0
        part.leafs = None
        part.uid = next(_graph_ids)
        return part
