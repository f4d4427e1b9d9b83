"""llama.cpp's shared libraries: loaded on first use, with the ggml calls that its bindings leave out."""

import contextlib
import ctypes
from collections import deque
from collections.abc import Iterator
from ctypes import c_bool, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p as pointer
from functools import cache
from types import SimpleNamespace
from typing import Any

from faultscope.base.errors import EngineError

_LOG_WARNING, _LOG_ERROR = 3, 4
_errors: deque[str] = deque(maxlen=8)
_warnings: deque[str] = deque(maxlen=4096)
_transcripts: list[list[str]] = []


class GgmlTensor(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("buffer", pointer),
        ("ne", c_int64 * 4),
        ("nb", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int32 * 16),
        ("flags", c_int32),
        ("src", pointer * 10),
        ("view_src", pointer),
        ("view_offs", c_size_t),
        ("data", pointer),
        ("name", ctypes.c_char * 64),
        ("extra", pointer),
        ("padding", ctypes.c_char * 8),
    )


class GgmlGraph(ctypes.Structure):
    _fields_ = (
        ("size", c_int),
        ("n_nodes", c_int),
        ("n_leafs", c_int),
        ("nodes", pointer),
        ("grads", pointer),
        ("grad_accs", pointer),
        ("leafs", pointer),
        ("use_counts", pointer),
        ("hash_size", c_size_t),
        ("hash_used", pointer),
        ("hash_keys", pointer),
        ("order", c_int),
        ("uid", c_uint64),
    )


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", pointer), ("no_alloc", c_bool))


class TypeTraits(ctypes.Structure):
    _fields_ = (
        ("type_name", c_char_p),
        ("blck_size", c_int64),
        ("blck_size_interleave", c_int64),
        ("type_size", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, pointer, pointer, c_int64)),
        ("from_float_ref", ctypes.CFUNCTYPE(None, pointer, pointer, c_int64)),
    )


# The result, then the arguments, of each function without its `ggml_` prefix.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "version": (c_char_p,),
    "commit": (c_char_p,),
    "get_type_traits": (ctypes.POINTER(TypeTraits), c_int),
    "type_size": (c_size_t, c_int),
    "quantize_chunk": (c_size_t, c_int, pointer, pointer, c_int64, c_int64, c_int64, pointer),
    "quantize_requires_imatrix": (c_bool, c_int),
    "validate_row_data": (c_bool, c_int, pointer, c_size_t),
    "init": (pointer, InitParams),
    "free": (None, pointer),
    "tensor_overhead": (c_size_t,),
    "nbytes": (c_size_t, pointer),
    "is_contiguous": (c_bool, pointer),
    "op_name": (c_char_p, c_int),
    "op_desc": (c_char_p, pointer),
    "graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "new_graph_custom": (pointer, pointer, c_size_t, c_bool),
    "build_forward_expand": (None, pointer, pointer),
    "new_tensor_2d": (pointer, pointer, c_int, c_int64, c_int64),
    "new_tensor_4d": (pointer, pointer, c_int, c_int64, c_int64, c_int64, c_int64),
    "reshape_2d": (pointer, pointer, pointer, c_int64, c_int64),
    "reshape_3d": (pointer, pointer, pointer, c_int64, c_int64, c_int64),
    "cast": (pointer, pointer, pointer, c_int),
    "clamp": (pointer, pointer, pointer, c_float, c_float),
    **dict.fromkeys(("abs", "argmax", "exp_inplace", "step", "sum_rows"), (pointer, pointer, pointer)),
    **dict.fromkeys(("neg", "relu", "softplus", "tanh"), (pointer, pointer, pointer)),
    **dict.fromkeys(("add", "get_rows", "mul", "mul_mat", "sub"), (pointer, pointer, pointer, pointer)),
    "mul_inplace": (pointer, pointer, pointer, pointer),
    "pool_1d": (pointer, pointer, pointer, c_int, c_int, c_int, c_int),
    "repeat_4d": (pointer, pointer, pointer, c_int64, c_int64, c_int64, c_int64),
    "scale_bias": (pointer, pointer, pointer, c_float, c_float),
    "backend_dev_count": (c_size_t,),
    "backend_dev_get": (pointer, c_size_t),
    "backend_dev_by_type": (pointer, c_int),
    "backend_dev_type": (c_int, pointer),
    "backend_dev_memory": (None, pointer, ctypes.POINTER(c_size_t), ctypes.POINTER(c_size_t)),
    "backend_dev_description": (c_char_p, pointer),
    "backend_dev_backend_reg": (pointer, pointer),
    "backend_dev_init": (pointer, pointer, c_char_p),
    "backend_dev_buffer_type": (pointer, pointer),
    "backend_dev_supports_op": (c_bool, pointer, pointer),
    "backend_dev_supports_buft": (c_bool, pointer, pointer),
    "backend_reg_name": (c_char_p, pointer),
    "backend_reg_get_proc_address": (pointer, pointer, c_char_p),
    "backend_graph_compute_async": (c_int, pointer, pointer),
    "backend_synchronize": (None, pointer),
    "backend_get_default_buffer_type": (pointer, pointer),
    "backend_alloc_ctx_tensors_from_buft": (pointer, pointer, pointer),
    "backend_buft_alloc_buffer": (pointer, pointer, c_size_t),
    "backend_buft_get_alloc_size": (c_size_t, pointer, pointer),
    "backend_buffer_get_base": (pointer, pointer),
    "backend_buft_get_device": (pointer, pointer),
    "backend_buffer_get_type": (pointer, pointer),
    "backend_buffer_get_usage": (c_int, pointer),
    "backend_buffer_set_usage": (None, pointer, c_int),
    "backend_buffer_is_host": (c_bool, pointer),
    "backend_buffer_free": (None, pointer),
    "backend_buffer_name": (c_char_p, pointer),
    "backend_buffer_clear": (None, pointer, ctypes.c_uint8),
    "backend_tensor_copy": (None, pointer, pointer),
    "backend_tensor_copy_async": (None, pointer, pointer, pointer, pointer),
    "backend_tensor_set_async": (None, pointer, pointer, pointer, c_size_t, c_size_t),
    "backend_tensor_get": (None, pointer, pointer, c_size_t, c_size_t),
    "backend_tensor_set": (None, pointer, pointer, c_size_t, c_size_t),
}


@ctypes.CFUNCTYPE(None, c_int, c_char_p, pointer)  # type: ignore[untyped-decorator]
def _keep_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="backslashreplace").strip()
    if level == _LOG_ERROR:
        _errors.append(line)
    elif level == _LOG_WARNING:
        _warnings.append(line)
    for lines in _transcripts:
        lines.append(line)


def take_errors() -> str:
    """What llama.cpp has logged as errors since the last call. It gives its reasons in no other way."""
    text = "; ".join(_errors)[:1000]
    _errors.clear()
    return text or "it gave no reason"


def take_warnings() -> list[str]:
    """The lines that llama.cpp has logged as warnings since the last call."""
    lines = list(_warnings)
    _warnings.clear()
    return lines


@contextlib.contextmanager
def transcript() -> Iterator[list[str]]:
    """Collects all that llama.cpp logs meanwhile, at every level."""
    _transcripts.append([])
    try:
        yield _transcripts[-1]
    finally:
        _transcripts.pop()


@cache
def llama() -> Any:
    """llama-cpp-python's low-level module, started and quiet."""
    try:
        from llama_cpp import llama_cpp
    except (ImportError, RuntimeError, OSError) as error:
        raise EngineError(f"llama-cpp-python can't be loaded: {error}. Install it again.") from error
    llama_cpp.llama_log_set(_keep_log, None)
    llama_cpp.llama_backend_init()
    return llama_cpp


@cache
def ggml() -> Any:
    """ggml's functions. Tensors, graphs, buffers and back ends are plain addresses."""
    handle = llama()._lib
    return SimpleNamespace(
        **{name: ctypes.CFUNCTYPE(*types)((f"ggml_{name}", handle)) for name, types in _SIGNATURES.items()}
    )


def versions() -> dict[str, str]:
    llama()
    import llama_cpp

    return {
        "llama_cpp_python": llama_cpp.__version__,
        "ggml": f"{ggml().version().decode()} {ggml().commit().decode()}",
    }
