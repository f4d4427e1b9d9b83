"""Importance matrices: the mean square of each input of each matrix, in llama-imatrix's GGUF format."""

import contextlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from faultscope.container import open_model, read_array
from faultscope.errors import EngineError, InputError
from faultscope.llamacpp.bindings import GgmlTensor, ggml
from faultscope.llamacpp.runtime import Context, LoadedModel
from faultscope.llamacpp.settings import Settings

CHUNK_TOKENS = 512
MIN_TOKENS = 32


@dataclass(frozen=True)
class Imatrix:
    importance: dict[str, NDArray[np.float32]]
    dataset: str
    n_chunks: int


class _Collector:
    """Sums the squared inputs of the layers' matrix products."""

    def __init__(self) -> None:
        self.sums: dict[str, NDArray[np.float64]] = {}
        self.rows: Counter[str] = Counter()

    def __call__(self, address: int, asked: bool) -> bool:
        node = GgmlTensor.from_address(address)
        if asked:
            product = ggml().op_name(node.op) == b"MUL_MAT"
            return bool(product and GgmlTensor.from_address(node.src[0]).name.startswith(b"blk."))
        name = GgmlTensor.from_address(node.src[0]).name.decode()
        operand = GgmlTensor.from_address(node.src[1])
        data = np.empty(ggml().nbytes(node.src[1]), np.uint8)
        ggml().backend_tensor_get(node.src[1], data.ctypes.data, 0, data.size)
        inputs = np.ndarray(operand.ne[::-1], np.float32, data, strides=operand.nb[::-1])
        inputs = inputs.reshape(-1, operand.ne[0])
        self.sums[name] = self.sums.get(name, 0) + np.square(inputs, dtype=np.float64).sum(axis=0)
        self.rows[name] += len(inputs)
        return True


def write_imatrix(source: Path, output: Path, text: str, dataset: str, settings: Settings) -> None:
    """Run a dense model over all of a text, in chunks. Use it only inside a worker."""
    import gguf

    chunk_tokens = min(CHUNK_TOKENS, open_model(source).hyperparameter("context_length") or CHUNK_TOKENS)
    collector = _Collector()
    with (
        LoadedModel([source], settings, mapped=True) as model,
        Context(model, chunk_tokens, on_node=collector) as context,
    ):
        tokens = model.tokenize(text)
        if len(tokens) < MIN_TOKENS:
            raise InputError(f"The text has {len(tokens)} tokens; an importance matrix needs {MIN_TOKENS}.")
        starts = range(0, len(tokens), chunk_tokens)
        for start in starts:
            chunk = tokens[start : start + chunk_tokens]
            context.clear()
            # Asking for every token's logits keeps the last layer from dropping rows.
            context.decode(chunk if model.bos is None else [model.bos, *chunk[1:]])
    with contextlib.closing(gguf.GGUFWriter(output, "")) as writer:
        writer.add_type("imatrix")
        writer.add_array("imatrix.datasets", [dataset])
        writer.add_uint32("imatrix.chunk_count", len(starts))
        writer.add_uint32("imatrix.chunk_size", chunk_tokens)
        for name, sums in sorted(collector.sums.items()):
            if not np.isfinite(sums).all():
                raise EngineError(f"the inputs of {name} are not finite on this text.")
            writer.add_tensor(f"{name}.in_sum2", sums.astype(np.float32)[None])
            writer.add_tensor(f"{name}.counts", np.full((1, 1), collector.rows[name], np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def read_imatrix(path: Path) -> Imatrix:
    """What `write_imatrix` wrote."""
    file = open_model(path)
    values = {t.name: file.read_blocks(t).view("<f4").ravel() for t in file.tensors}
    names = [name.removesuffix(".counts") for name in values if name.endswith(".counts")]
    n_chunks = file.get("imatrix.chunk_count")
    assert isinstance(n_chunks, int)
    return Imatrix(
        {name: values[f"{name}.in_sum2"] / values[f"{name}.counts"] for name in names},
        read_array(file, file.metadata["imatrix.datasets"])[0].decode(),
        n_chunks,
    )
