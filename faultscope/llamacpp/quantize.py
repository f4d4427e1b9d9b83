"""llama.cpp's quantizer. It can abort its process, so use these only inside a worker."""

import ctypes
import os
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import EngineError, OutputError
from faultscope.base.system import system
from faultscope.layout.container import Model, open_model
from faultscope.layout.container.header import DEFAULT_ALIGNMENT
from faultscope.layout.quants import type_by_name
from faultscope.layout.quants.labels import NEED_IMATRIX, Label
from faultscope.llamacpp.bindings import ggml, llama, loaded_build, take_errors
from faultscope.llamacpp.imatrix import Imatrix, n_importances, read_imatrix
from faultscope.llamacpp.log import is_failed_write
from faultscope.llamacpp.machine import usable_cores
from faultscope.llamacpp.runtime import override_array
from faultscope.llamacpp.structs import ImatrixEntry, TypeOverride

_MAX_STRING_BYTES = 127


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


def quantize(job: QuantizeJob) -> None:
    source = open_model(job.source)
    params = llama().llama_model_quantize_default_params()
    params.nthread = job.threads or usable_cores()
    params.ftype = job.label.id
    params.pure = job.pure
    params.allow_requantize = True
    overrides = [(pattern.encode(), type_by_name(name).id) for pattern, name in job.tensor_types.items()]
    arrays = {}
    if overrides:
        require_quantizer_options("types for single tensors")
        arrays["tt_overrides"] = _terminated(TypeOverride, overrides)
    keys: dict[str, str | int] = {}
    if "general.alignment" in source.metadata:
        require_quantizer_options("a file that sets general.alignment")
        # The quantizer copies this key but pads to its default, which gives a file that doesn't load.
        keys["general.alignment"] = DEFAULT_ALIGNMENT
    if job.imatrix:
        require_quantizer_options("an importance matrix")
        imatrix = read_imatrix(job.imatrix, source)
        weights = _even_weights(job, source) | imatrix.importance
        floats = ctypes.POINTER(ctypes.c_float)
        rows = [(name.encode(), w.ctypes.data_as(floats), w.size) for name, w in weights.items()]
        arrays["imatrix"] = _terminated(ImatrixEntry, rows)
        keys |= imatrix_keys(job.imatrix, imatrix)
    if keys:
        arrays["kv_overrides"] = override_array(keys)
    for member, array in arrays.items():
        setattr(params, member, ctypes.addressof(array))
    take_errors()
    if not run_quantizer(source.paths[0], job.output, params):
        reason = take_errors()
        if is_failed_write(reason):
            raise OutputError(
                f"Can't write {job.output}. Its disk or your quota may be full: free some space."
            )
        raise EngineError(f"llama.cpp could not quantize it: {reason}")


def run_quantizer(source: Path, output: Path, params: Any) -> bool:
    """Call llama.cpp's quantizer on an absolute path, and say whether it succeeded."""
    with system.stream_path(output) as name:
        return not llama().llama_model_quantize(os.fsencode(source), name, ctypes.byref(params))


def require_quantizer_options(wanted: str) -> None:
    build = loaded_build()
    if "quantizer_options" in build.lacks:
        raise EngineError(
            f"the quantizer of llama.cpp {build.build} takes {wanted} only from C++, "
            "so use b8646 or later for this"
        )


def _terminated(struct: Any, rows: list[Any]) -> Any:
    """A C array that ends with a zeroed item."""
    return (struct * (len(rows) + 1))(*rows)


def _even_weights(job: QuantizeJob, source: Model) -> dict[str, NDArray[np.float32]]:
    """Importances for each tensor that can't be quantized without, in case the matrix has none for it.

    It has none for embeddings, the head, and tensors that a plain pass doesn't read, such as draft layers.
    """
    even = {}
    for tensor in source.tensors:
        named = next(
            (kind for pattern, kind in job.tensor_types.items() if re.search(pattern, tensor.name)), None
        )
        if tensor.name.endswith("token_embd.weight") or tensor.name == "output.weight":
            # llama.cpp exempts these from its own test, but ggml aborts for some types.
            asked = named or (job.label.base_type if job.pure else None)
            needed = asked is not None and ggml().quantize_requires_imatrix(type_by_name(asked).id)
        else:
            needed = named in NEED_IMATRIX or job.label.name in NEED_IMATRIX
        if needed:
            even[tensor.name] = np.ones(n_importances(tensor.shape), np.float32)
    return even


def imatrix_keys(path: Path, imatrix: Imatrix) -> dict[str, str | int]:
    """The keys by which llama-quantize says that it had an importance matrix."""
    values: dict[str, str | int] = {
        "file": _shortened(path.name),
        # llama-imatrix notes the text's path, which would tell of its owner's folders on any system.
        "dataset": _shortened(PureWindowsPath(imatrix.dataset).name),
        "entries_count": len(imatrix.importance),
        "chunks_count": imatrix.n_chunks,
    }
    return {f"quantize.imatrix.{key}": value for key, value in values.items() if value}


def _shortened(text: str) -> str:
    """llama.cpp has a fixed room for a key's value."""
    return text.encode(errors="replace")[:_MAX_STRING_BYTES].decode(errors="ignore")
