"""llama.cpp's compute graph, as its evaluation callback shows it."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from faultscope.llamacpp.bindings import GgmlTensor, ggml
from faultscope.llamacpp.machine import accelerators, describe_device

COMPUTE_FLAG = 16
WEIGHTS_USAGE, _COMPUTE_USAGE = 1, 2
VIEWS = frozenset({"VIEW", "RESHAPE", "PERMUTE", "TRANSPOSE"})
_IDLE = VIEWS | {"NONE"}
DTYPES = {0: np.float32, 1: np.float16, 26: np.int32, 27: np.int64}


def read_bytes(address: int) -> NDArray[np.uint8]:
    """A tensor's memory, from whichever device holds it."""
    data = np.empty(ggml().nbytes(address), np.uint8)
    ggml().backend_tensor_get(address, data.ctypes.data, 0, data.size)
    return data


def write_bytes(address: int, data: NDArray[Any], byte_offset: int = 0) -> None:
    data = np.ascontiguousarray(data)
    ggml().backend_tensor_set(address, data.ctypes.data, byte_offset, data.nbytes)


def as_array(address: int, data: NDArray[np.uint8]) -> NDArray[Any]:
    """A tensor's memory as a four-dimensional array, with ggml's first dimension last."""
    tensor = GgmlTensor.from_address(address)
    return np.ndarray(tensor.ne[::-1], DTYPES[tensor.type], data.data, strides=tensor.nb[::-1])


def read_array(address: int) -> NDArray[Any]:
    return as_array(address, read_bytes(address))


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A tensor of the graph: an operation's result, or a leaf such as a weight or an input."""

    address: int
    name: str
    op: str
    shape: tuple[int, ...]
    sources: tuple["Node", ...]
    view_of: "Node | None"
    buffer: int
    usage: int
    computed: bool
    """False for views, leaves, and branches that the graph holds but doesn't take."""

    @property
    def struct(self) -> GgmlTensor:
        """ggml's own `ggml_tensor`, which shows and takes any change."""
        return GgmlTensor.from_address(self.address)

    @property
    def base(self) -> "Node":
        """The tensor that owns its memory."""
        return self.view_of or self

    @property
    def is_weight(self) -> bool:
        return self.usage == WEIGHTS_USAGE

    @property
    def is_temporary(self) -> bool:
        """It lies in memory that the graph reuses, unlike weights and the KV cache."""
        return self.usage == _COMPUTE_USAGE

    @property
    def device(self) -> int | None:
        """None for the host's memory."""
        if not self.buffer or ggml().backend_buffer_is_host(self.buffer):
            return None
        device: int | None = ggml().backend_buft_get_device(ggml().backend_buffer_get_type(self.buffer))
        return device


class Trace:
    """The nodes of one decode in order, and its inputs as they were before anything was computed."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.inputs: dict[int, NDArray[np.uint8]] = {}
        self.seconds = 0.0
        """What noting all that has added to the decode."""
        self._known: dict[int, Node] = {}

    def add(self, address: int) -> bool:
        started = time.perf_counter()
        self.nodes.append(self._node(address))
        self.seconds += time.perf_counter() - started
        return False

    def _node(self, address: int) -> Node:
        if address in self._known:
            return self._known[address]
        tensor = GgmlTensor.from_address(address)
        op = ggml().op_desc(address).decode()
        node = self._known[address] = Node(
            address=address,
            name=tensor.name.decode(errors="backslashreplace"),
            op=op,
            shape=tuple(tensor.ne),
            # A cast is its own second source.
            sources=tuple(self._node(source) for source in tensor.src if source and source != address),
            view_of=self._node(tensor.view_src) if tensor.view_src else None,
            buffer=tensor.buffer,
            usage=ggml().backend_buffer_get_usage(tensor.buffer) if tensor.buffer else 0,
            computed=bool(tensor.flags & COMPUTE_FLAG) and op not in _IDLE and all(tensor.ne),
        )
        if op == "NONE" and node.is_temporary:
            self.inputs[address] = read_bytes(address)
        return node


class AcceleratorWatch:
    """Notes the accelerators, such as BLAS, that compute any of the nodes that it is shown."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._idle = accelerators()

    def on_node(self, address: int, asking: bool = True) -> bool:
        """Look at a node, as a context's `on_node`."""
        for device in [device for device in self._idle if _is_given_to(device, address)]:
            self._idle.remove(device)
            self.names.append(describe_device(device)[0])
        return not asking

    def backend(self, device: int) -> str:
        """The name of what ran, such as `CPU`, `CUDA` or `CPU+BLAS`."""
        return "+".join([describe_device(device)[0], *self.names])


def _is_given_to(device: int, address: int) -> bool:
    """Whether an accelerator gets a node, as it does if it supports the operation and its sources' memory."""
    node = GgmlTensor.from_address(address)
    if ggml().op_desc(address).decode() in _IDLE or not node.flags & COMPUTE_FLAG:
        return False
    buffers = [GgmlTensor.from_address(source).buffer for source in node.src if source]
    return ggml().backend_dev_supports_op(device, address) and all(
        ggml().backend_dev_supports_buft(device, ggml().backend_buffer_get_type(buffer)) for buffer in buffers
    )
