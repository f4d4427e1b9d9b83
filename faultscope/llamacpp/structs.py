"""llama.h's structs, and which of their layouts a build has.

The three structs of parameters gain and lose members every few weeks, and one that is read wrongly gives a
wrong result, not an error. So each is listed here with every member that it has had, and that member's
default. A build's layout is the choice of members under which the defaults that it returns read right.
"""

import ctypes
import itertools
import re
from collections.abc import Iterator, Sequence
from ctypes import c_bool, c_char, c_char_p, c_float, c_int32, c_int64, c_size_t, c_void_p as pointer
from typing import Any, NamedTuple

ROOM_BYTES = 512
"""More than any of them takes. Every calling convention lets a struct this large stand in for a shorter."""

EvalCallback = ctypes.CFUNCTYPE(c_bool, pointer, c_bool, pointer)
LogCallback = ctypes.CFUNCTYPE(None, ctypes.c_int, c_char_p, pointer)


class LlamaBatch(ctypes.Structure):
    _fields_ = (
        ("n_tokens", c_int32),
        ("token", ctypes.POINTER(c_int32)),
        ("embd", pointer),
        ("pos", ctypes.POINTER(c_int32)),
        ("n_seq_id", ctypes.POINTER(c_int32)),
        ("seq_id", ctypes.POINTER(ctypes.POINTER(c_int32))),
        ("logits", ctypes.POINTER(ctypes.c_int8)),
    )


class _OverrideValue(ctypes.Union):
    _fields_ = (
        ("val_i64", c_int64),
        ("val_f64", ctypes.c_double),
        ("val_bool", ctypes.c_bool),
        ("val_str", c_char * 128),
    )


class KeyOverride(ctypes.Structure):
    INTEGER, FLOAT, FLAG, STRING = range(4)
    _fields_ = (("tag", c_int32), ("key", c_char * 128), ("value", _OverrideValue))


class TypeOverride(ctypes.Structure):
    _fields_ = (("pattern", c_char_p), ("type", c_int32))


class ImatrixEntry(ctypes.Structure):
    _fields_ = (("name", c_char_p), ("data", ctypes.POINTER(c_float)), ("size", c_size_t))


class Member(NamedTuple):
    name: str
    type: Any
    defaults: tuple[object, ...] = ()
    """Those that it has had. Empty if any will do."""
    optional: bool = False


_NULL, _OFF, _ON = (None,), (False,), (True,)

# Each list ends with the last member that we set. What follows it is passed back as the build gave it.
MODEL_PARAMS = (
    Member("devices", pointer, _NULL),
    Member("tensor_buft_overrides", pointer, _NULL),
    Member("n_gpu_layers", c_int32, (-1,)),
    Member("split_mode", c_int32, (1,)),
    Member("load_mode", c_int32, (-1, 1), optional=True),
    Member("lazy_mode", c_int32, (1,), optional=True),
    Member("main_gpu", c_int32, (0,)),
    Member("tensor_split", pointer, _NULL),
    Member("progress_callback", pointer, _NULL),
    Member("progress_callback_user_data", pointer, _NULL),
    Member("kv_overrides", pointer, _NULL),
    Member("vocab_only", c_bool, _OFF),
    Member("use_mmap", c_bool, _ON, optional=True),
    Member("use_direct_io", c_bool, _OFF, optional=True),
    Member("use_mlock", c_bool, _OFF, optional=True),
    Member("check_tensors", c_bool, _OFF),
    Member("use_extra_bufts", c_bool, _ON),
    Member("no_host", c_bool, _OFF),
    Member("no_alloc", c_bool, _OFF),
    # In a build without it, this byte is padding or lies past the end.
    Member("load_mtp", c_bool, optional=True),
)
CONTEXT_PARAMS = (
    Member("n_ctx", c_int32, (512,)),
    Member("n_batch", c_int32, (2048,)),
    Member("n_ubatch", c_int32, (512,)),
    Member("n_seq_max", c_int32, (1,)),
    Member("n_rs_seq", c_int32, (0,), optional=True),
    Member("n_outputs_max", c_int32, (0,), optional=True),
    Member("n_outputs_max_per_seq", c_int32, (0, 1), optional=True),
    Member("n_threads", c_int32, (4,)),
    Member("n_threads_batch", c_int32, (4,)),
    Member("ctx_type", c_int32, (0,), optional=True),
    Member("rope_scaling_type", c_int32, (-1,)),
    Member("pooling_type", c_int32, (-1,)),
    Member("attention_type", c_int32, (-1,)),
    Member("flash_attn_type", c_int32, (-1,)),
    Member("rope_freq_base", c_float, (0,)),
    Member("rope_freq_scale", c_float, (0,)),
    Member("yarn_ext_factor", c_float, (-1,)),
    Member("yarn_attn_factor", c_float, (-1,)),
    Member("yarn_beta_fast", c_float, (-1,)),
    Member("yarn_beta_slow", c_float, (-1,)),
    Member("yarn_orig_ctx", c_int32, (0,)),
    Member("defrag_thold", c_float, (-1,), optional=True),
    Member("cb_eval", EvalCallback),
    Member("cb_eval_user_data", pointer, _NULL),
    Member("type_k", c_int32, (1,)),
    Member("type_v", c_int32, (1,)),
    Member("moe_cache_size", c_size_t, (0,), optional=True),
    Member("moe_cache_cpu_share", c_float, (0,), optional=True),
    Member("abort_callback", pointer, _NULL),
    Member("abort_callback_data", pointer, _NULL),
    Member("embeddings", c_bool, _OFF),
    Member("offload_kqv", c_bool, _ON),
    Member("no_perf", c_bool, _ON),
    Member("op_offload", c_bool, _ON),
    Member("swa_full", c_bool, _ON),
    Member("kv_unified", c_bool, _OFF),
)
QUANTIZE_PARAMS = (
    Member("nthread", c_int32, (0,)),
    Member("ftype", c_int32),
    Member("output_tensor_type", c_int32),
    Member("token_embedding_type", c_int32),
    Member("allow_requantize", c_bool, _OFF),
    Member("quantize_output_tensor", c_bool, _ON),
    Member("only_copy", c_bool, _OFF),
    Member("pure", c_bool, _OFF),
    Member("keep_split", c_bool, _OFF),
    Member("dry_run", c_bool, _OFF),
    Member("imatrix", pointer, _NULL),
    Member("kv_overrides", pointer, _NULL),
    Member("tt_overrides", pointer, _NULL),
    Member("prune_layers", pointer, _NULL),
)

_C_TYPES = {"bool": c_bool, "float": c_float, "size_t": c_size_t, "int64_t": c_int64, "uint64_t": c_int64}


def recognise(members: Sequence[Member], defaults: bytes, declaration: str = "") -> Any | None:
    """The struct under which a build's defaults read right, or None.

    `declaration` is the struct's body in the build's llama.h. It tells of members that are not listed here,
    but must read right too, since a header can be newer than the library beside it.
    """
    declared = _declared(members, declaration)
    for choice in itertools.chain(_choices(members), [declared] if declared else []):
        struct = struct_of(choice)
        values = struct.from_buffer_copy(defaults)
        if all(getattr(values, member.name) in member.defaults for member in choice if member.defaults):
            return struct
    return None


def struct_of(members: Sequence[Member]) -> Any:
    """A struct of these members. Without `__slots__`, ctypes would let us set one that the build lacks."""
    fields = [(member.name, member.type) for member in members]
    used_bytes = ctypes.sizeof(type("Members", (ctypes.Structure,), {"_fields_": fields}))
    rest = ("rest", c_char * (ROOM_BYTES - used_bytes - 8))
    return type("Params", (ctypes.Structure,), {"_fields_": [*fields, rest], "__slots__": ()})


def declaration_of(name: str, header: str) -> str:
    """The body of a struct in a C header, or nothing."""
    found = re.search(rf"struct {name} \{{(.*?)\}}", re.sub(r"(?s)//[^\n]*|/\*.*?\*/", "", header), re.DOTALL)
    return found[1] if found else ""


def _choices(members: Sequence[Member]) -> Iterator[list[Member]]:
    """Every choice of optional members. Those that differ only in which zeros they name read alike."""
    options = [([member], []) if member.optional else ([member],) for member in members]
    return (list(itertools.chain(*choice)) for choice in itertools.product(*options))


def _declared(members: Sequence[Member], declaration: str) -> list[Member] | None:
    """A declaration's members, or None if it lacks one that every build so far has had."""
    known = {member.name: member for member in members}
    declared = []
    for kind, name in re.findall(r"\s*([^;]*?)\s*(\w+)\s*;", declaration):
        is_pointer = "*" in kind or kind.endswith("callback")
        declared.append(
            known.get(name) or Member(name, pointer if is_pointer else _C_TYPES.get(kind, c_int32))
        )
    names = {member.name for member in declared}
    return declared if all(member.optional or member.name in names for member in members) else None
