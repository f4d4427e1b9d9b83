"""ggml's own decoders, quantizers and validator, on arrays of little-endian blocks."""

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import EngineError
from faultscope.layout.quants import OLLAMA_MXFP4, GgmlType, type_by_name
from faultscope.llamacpp.bindings import codecs, knows_type

_PLAIN = {"F32": "<f4", "F64": "<f8", "I8": "<i1", "I16": "<i2", "I32": "<i4", "I64": "<i8"}


def can_decode(ggml_type: GgmlType) -> bool:
    if not ggml_type.known:
        return False
    if ggml_type.name in _PLAIN or ggml_type == OLLAMA_MXFP4:
        return True
    return knows_type(ggml_type) and bool(codecs().get_type_traits(ggml_type.id).contents.to_float)


def decode(ggml_type: GgmlType, blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
    """The weights of an array of blocks, one block a row."""
    if not can_decode(ggml_type):
        raise EngineError(f"ggml has no decoder for {ggml_type.name}.")
    ggml_type, blocks = _as_ggml_has_them(ggml_type, blocks.reshape(-1, ggml_type.layout.n_bytes))
    if ggml_type.name in _PLAIN:
        with np.errstate(over="ignore", invalid="ignore"):
            return blocks.view(_PLAIN[ggml_type.name]).astype(np.float32)
    weights = np.empty((len(blocks), ggml_type.layout.n_weights), np.float32)
    codecs().get_type_traits(ggml_type.id).contents.to_float(
        blocks.ctypes.data, weights.ctypes.data, weights.size
    )
    return weights


def encode(
    ggml_type: GgmlType, rows: NDArray[np.float32], importance: NDArray[np.float32] | None = None
) -> NDArray[np.uint8]:
    """Quantize the rows of a matrix as llama.cpp does, with one importance for each column if given.

    Stacked experts are their rows one after another, with their importances one after another.
    """
    layout = ggml_type.layout
    rows = np.ascontiguousarray(rows, np.float32)
    # ggml answers each of these mistakes by aborting the process.
    only_decoded = ggml_type == OLLAMA_MXFP4 or (ggml_type.name in _PLAIN and ggml_type.name != "F32")
    if only_decoded or not can_decode(ggml_type):
        raise EngineError(f"ggml has no quantizer for {ggml_type.name}.")
    if rows.shape[1] % layout.n_weights:
        raise EngineError(f"{ggml_type.name} blocks don't divide rows of {rows.shape[1]:,} weights.")
    if importance is None and codecs().quantize_requires_imatrix(ggml_type.id):
        raise EngineError(f"{ggml_type.name} needs an importance matrix.")
    if importance is not None and importance.size > rows.shape[1]:
        by_expert = importance.reshape(-1, rows.shape[1])
        experts = zip(np.split(rows, len(by_expert)), by_expert, strict=True)
        return np.concatenate([encode(ggml_type, *expert) for expert in experts])
    if importance is not None:
        importance = np.ascontiguousarray(importance, np.float32).reshape(rows.shape[1])
    blocks = np.empty((rows.size // layout.n_weights, layout.n_bytes), np.uint8)
    weighting = None if importance is None else importance.ctypes.data
    codecs().quantize_chunk(ggml_type.id, rows.ctypes.data, blocks.ctypes.data, 0, *rows.shape, weighting)
    return blocks


def passes_check_tensors(ggml_type: GgmlType, blocks: NDArray[np.uint8]) -> bool:
    """The verdict of llama.cpp's `--check-tensors`. ggml prints its objections straight to standard error."""
    ggml_type, blocks = _as_ggml_has_them(ggml_type, blocks)
    return bool(codecs().validate_row_data(ggml_type.id, blocks.ctypes.data, blocks.size))


def _as_ggml_has_them(ggml_type: GgmlType, blocks: NDArray[np.uint8]) -> tuple[GgmlType, NDArray[np.uint8]]:
    """Contiguous, and with the codes of Ollama's MXFP4 in ggml's order."""
    if ggml_type != OLLAMA_MXFP4:
        return ggml_type, np.ascontiguousarray(blocks)
    blocks = blocks.reshape(-1, ggml_type.layout.n_bytes)
    codes = np.stack([blocks[:, 1:] & 15, blocks[:, 1:] >> 4], axis=-1).reshape(-1, 32)
    return type_by_name("MXFP4"), np.hstack([blocks[:, :1], codes[:, :16] | codes[:, 16:] << 4])
