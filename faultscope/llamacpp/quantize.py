"""llama.cpp's quantizer. It can abort its process, so use these only inside a worker."""

import ctypes
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from faultscope.container import open_model
from faultscope.errors import EngineError
from faultscope.llamacpp.bindings import ggml, llama, take_errors
from faultscope.llamacpp.imatrix import Imatrix, read_imatrix
from faultscope.llamacpp.machine import usable_cores
from faultscope.llamacpp.runtime import LoadedModel
from faultscope.llamacpp.settings import Settings
from faultscope.quants import type_by_name
from faultscope.quants.labels import Label

_INTEGER, _STRING = 0, 3


@dataclass(frozen=True, kw_only=True)
class QuantizeJob:
    source: Path
    output: Path
    label: Label
    pure: bool
    tensor_types: dict[str, str]
    """Regular expressions for tensor names, and their types."""
    imatrix: Path | None
    threads: int | None


def check_loads(path: Path) -> None:
    LoadedModel([path], Settings(repack=False), mapped=True).close()


def quantize(job: QuantizeJob) -> None:
    params = llama().llama_model_quantize_default_params()
    params.nthread = job.threads or usable_cores()
    params.ftype = job.label.id
    params.pure = job.pure
    params.allow_requantize = True
    overrides = [(pattern.encode(), type_by_name(name).id) for pattern, name in job.tensor_types.items()]
    if overrides:
        params.tt_overrides = _terminated(llama().llama_model_tensor_override, overrides)
    if job.imatrix:
        imatrix = read_imatrix(job.imatrix)
        weights = _even_weights(job) | imatrix.importance
        floats = ctypes.POINTER(ctypes.c_float)
        rows = [(name.encode(), w.ctypes.data_as(floats), w.size) for name, w in weights.items()]
        params.imatrix = _terminated(llama().llama_model_imatrix_data, rows)
        params.kv_overrides = _imatrix_keys(job.imatrix, imatrix)
    take_errors()
    if llama().llama_model_quantize(os.fsencode(job.source), os.fsencode(job.output), ctypes.byref(params)):
        raise EngineError(f"llama.cpp could not quantize it: {take_errors()}")


def _terminated(struct: Any, rows: list[Any]) -> Any:
    """A C array that ends with a zeroed item."""
    return (struct * (len(rows) + 1))(*rows)


def _even_weights(job: QuantizeJob) -> dict[str, NDArray[np.float32]]:
    """Importance matrices leave out the embedding and the head, and ggml aborts if their type needs one."""
    types = [*job.tensor_types.values(), *([job.label.base_type] if job.pure else [])]
    if not any(ggml().quantize_requires_imatrix(type_by_name(name).id) for name in types):
        return {}
    tables = [t for t in open_model(job.source).tensors if t.name in ("token_embd.weight", "output.weight")]
    return {tensor.name: np.ones(tensor.shape[0], np.float32) for tensor in tables}


def _imatrix_keys(path: Path, imatrix: Imatrix) -> Any:
    """The keys by which llama-quantize says that it had an importance matrix."""
    values: dict[str, str | int] = {
        "file": path.name,
        "dataset": imatrix.dataset,
        "entries_count": len(imatrix.importance),
        "chunks_count": imatrix.n_chunks,
    }
    keys = (llama().llama_model_kv_override * (len(values) + 1))()
    for slot, (key, value) in zip(keys, values.items(), strict=False):
        slot.key = f"quantize.imatrix.{key}".encode()
        if isinstance(value, str):
            slot.tag, slot.value.val_str = _STRING, value.encode()
        else:
            slot.tag, slot.value.val_i64 = _INTEGER, value
    return keys
