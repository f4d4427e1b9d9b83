"""A build's shared libraries, loaded on first use, and the functions of llama.h and ggml that we call."""

import contextlib
import ctypes
from collections import deque
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_char_p, c_float, c_int, c_int32, c_int64, c_size_t, c_uint64, c_void_p as pointer
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from faultscope.base.errors import BuildError
from faultscope.layout.quants import GgmlType
from faultscope.llamacpp.builds import (
    Build,
    backend_folders,
    header_text,
    library_folder,
    library_in,
    packaged_folder,
    proved,
    undrivable,
)
from faultscope.llamacpp.structs import (
    CONTEXT_PARAMS,
    MODEL_PARAMS,
    QUANTIZE_PARAMS,
    ROOM_BYTES,
    LlamaBatch,
    LogCallback,
    Member,
    declaration_of,
    recognise,
    struct_of,
)

_LOG_ERROR = 4
_errors: deque[str] = deque(maxlen=8)
_transcripts: list[list[str]] = []
_adopted: list[Path] = []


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
    "backend_load_all_from_path": (None, c_char_p),
    "backend_unload": (None, pointer),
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
    "backend_reg_by_name": (pointer, c_char_p),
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
# The same without `llama_`, except for those that take or give a struct of parameters.
_LLAMA_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "backend_init": (None,),
    "log_set": (None, LogCallback, pointer),
    "print_system_info": (c_char_p,),
    "model_quantize": (c_int, c_char_p, c_char_p, pointer),
    "adapter_lora_init": (pointer, pointer, c_char_p),
    **dict.fromkeys(("free", "model_free"), (None, pointer)),
    **dict.fromkeys(("get_memory", "model_get_vocab"), (pointer, pointer)),
    **dict.fromkeys(("model_has_encoder", "vocab_get_add_bos", "vocab_get_add_eos"), (c_bool, pointer)),
    **dict.fromkeys(("vocab_bos", "vocab_eos", "vocab_n_tokens", "vocab_type"), (c_int, pointer)),
    **dict.fromkeys(("n_ctx_seq", "n_ubatch", "n_seq_max", "n_threads", "n_threads_batch"), (c_int, pointer)),
    "vocab_is_eog": (c_bool, pointer, c_int),
    "tokenize": (c_int, pointer, c_char_p, c_int, pointer, c_int, c_bool, c_bool),
    "token_to_piece": (c_int, pointer, c_int, pointer, c_int, c_int, c_bool),
    "set_n_threads": (None, pointer, c_int, c_int),
    "batch_init": (LlamaBatch, c_int, c_int, c_int),
    "batch_get_one": (LlamaBatch, pointer, c_int),
    "batch_free": (None, LlamaBatch),
    "decode": (c_int, pointer, LlamaBatch),
    "get_logits": (ctypes.POINTER(c_float), pointer),
    "memory_clear": (None, pointer, c_bool),
    "memory_seq_cp": (None, pointer, c_int, c_int, c_int, c_int),
    "memory_seq_rm": (c_bool, pointer, c_int, c_int, c_int),
    "state_seq_get_size": (c_size_t, pointer, c_int),
    **dict.fromkeys(
        ("state_seq_get_data", "state_seq_set_data"), (c_size_t, pointer, pointer, c_size_t, c_int)
    ),
}


@LogCallback  # type: ignore[untyped-decorator]
def _keep_log(level: int, text: bytes, _: object) -> None:
    piece = text.decode(errors="backslashreplace")
    if level == _LOG_ERROR:
        _errors.append(piece.strip())
    for pieces in _transcripts:
        pieces.append(piece)


def take_errors() -> str:
    """What llama.cpp has logged as errors since the last call. It gives its reasons in no other way."""
    text = "; ".join(_errors)[:1000]
    _errors.clear()
    return text or "it gave no reason"


@contextlib.contextmanager
def transcript() -> Iterator[list[str]]:
    """Collects all that llama.cpp logs meanwhile, at every level, for the readers in `log`."""
    _transcripts.append([])
    try:
        yield _transcripts[-1]
    finally:
        _transcripts.pop()


def adopt(folder: Path) -> None:
    """Say which build this process is to load. It can only ever load one."""
    if _libraries.cache_info().currsize and _adopted != [folder]:
        raise BuildError(f"One process can't load both the llama.cpp in {_adopted[0]} and that in {folder}.")
    _adopted[:] = [folder]


@cache
def _libraries() -> list[ctypes.CDLL]:
    if not _adopted:
        # Only a worker is told. Any other process wants no more than ggml's codecs, which builds share.
        folder = packaged_folder() or library_folder()
        proved(folder)
        adopt(folder)
    paths = [path for name in ("llama", "ggml", "ggml-base") if (path := library_in(_adopted[0], name))]
    try:
        # Only Windows looks for a function in one library alone. Its mode 8 finds what a DLL needs beside it.
        return [
            ctypes.CDLL(str(path), winmode=8) for path in paths if path is paths[0] or path.suffix == ".dll"
        ]
    except OSError as error:
        raise undrivable(_adopted[0], f"its library does not load ({error})") from None


def find_function(name: str, result: Any, *arguments: Any) -> Any:
    """A C function of any of the build's libraries."""
    for library in _libraries():
        with contextlib.suppress(AttributeError):
            return ctypes.CFUNCTYPE(result, *arguments)((name, library))
    raise undrivable(_adopted[0], f"it has no function {name}")


def _params(name: str, members: Sequence[Member]) -> Any:
    """The build's layout of `llama_NAME_params`."""
    defaults = bytes(find_function(f"llama_{name}_default_params", struct_of([]))()).ljust(ROOM_BYTES, b"\0")
    declaration = declaration_of(f"llama_{name}_params", header_text(_adopted[0]))
    if struct := recognise(members, defaults, declaration):
        return struct
    raise undrivable(_adopted[0], f"its llama_{name}_params has a layout that faultscope does not know")


@cache
def llama() -> Any:
    """llama.h's functions, started and quiet."""
    model, context = _params("model", MODEL_PARAMS), _params("context", CONTEXT_PARAMS)
    signatures = _LLAMA_SIGNATURES | {
        "model_default_params": (model,),
        "model_load_from_splits": (pointer, pointer, c_size_t, model),
        "context_default_params": (context,),
        "init_from_model": (pointer, pointer, context),
        "model_quantize_default_params": (_params("model_quantize", QUANTIZE_PARAMS),),
    }
    functions = {
        f"llama_{name}": find_function(f"llama_{name}", *types) for name, types in signatures.items()
    }
    functions["llama_log_set"](_keep_log, None)
    _load_backends()
    functions["llama_backend_init"]()
    return SimpleNamespace(**functions)


def _load_backends() -> None:
    """Load the back ends of a build with GGML_BACKEND_DL, like the official releases, which has none yet."""
    for folder in (*backend_folders(_adopted[0]), None):
        if codecs().backend_reg_by_name(b"CPU"):
            return
        # Told of no folder, ggml searches the one that was compiled in, but the current one too.
        with contextlib.chdir(_adopted[0]):
            codecs().backend_load_all_from_path(folder and str(folder).encode(errors="surrogateescape"))
    if not codecs().backend_reg_by_name(b"CPU"):
        raise undrivable(_adopted[0], "it has no CPU back end (ggml-cpu) that loads on this machine")


@cache
def codecs() -> Any:
    """ggml's functions with no back end started, which is enough to decode and encode weights."""
    return SimpleNamespace(
        **{name: find_function(f"ggml_{name}", *types) for name, types in _SIGNATURES.items()}
    )


@cache
def ggml() -> Any:
    """ggml's functions. Tensors, graphs, buffers and back ends are plain addresses."""
    llama()
    return codecs()


def knows_type(ggml_type: GgmlType) -> bool:
    """Whether the build is new enough for a type. Asked of one that it lacks, ggml reads past its tables."""
    return ggml_type.id < _n_types()


@cache
def _n_types() -> int:
    """GGML_TYPE_COUNT, which is the quantizer's default for "no type"."""
    struct = _params("model_quantize", QUANTIZE_PARAMS)
    count: int = find_function("llama_model_quantize_default_params", struct)().output_tensor_type
    return count


def loaded_build() -> Build:
    """The build that this process runs."""
    _libraries()
    return proved(_adopted[0])


def versions() -> dict[str, str]:
    build = loaded_build()
    packaged = {"llama_cpp_python": build.build.split()[-1]} if build.is_packaged else {}
    return packaged | {"build": build.build, "ggml": build.ggml}
