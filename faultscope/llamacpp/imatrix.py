"""Importance matrices: the mean square of each input of each matrix, in llama-imatrix's formats.

A tensor that stacks matrices, one for each expert or head, has a row of importances for each of them.
"""

import contextlib
import io
import math
import struct
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import EngineError, InputError, option
from faultscope.layout import container
from faultscope.layout.container import Array, Model, ValueType, load_model
from faultscope.layout.sources import LocalFile
from faultscope.llamacpp.bindings import GgmlTensor, ggml
from faultscope.llamacpp.graph import read_array
from faultscope.llamacpp.runtime import Context, LoadedModel
from faultscope.llamacpp.settings import Settings

CHUNK_TOKENS = 512
MIN_TOKENS = 32
MAX_FILE_BYTES = 4 << 30


@dataclass(frozen=True)
class Imatrix:
    importance: dict[str, NDArray[np.float32]]
    """Flat, as llama.cpp's quantizer takes it: one expert's columns, then the next one's."""
    dataset: str
    n_chunks: int


class _Collector:
    """Sums the squared inputs of the layers' matrix products."""

    def __init__(self, model: Model) -> None:
        self._names = {name.encode() for name in model.by_name if name.startswith("blk.")}
        self.sums: dict[str, NDArray[np.float64]] = {}
        """Matrices by columns."""
        self.counts: dict[str, NDArray[np.int64]] = {}
        """How many inputs each matrix has had."""

    def __call__(self, address: int, asked: bool) -> bool:
        node = GgmlTensor.from_address(address)
        operation = ggml().op_name(node.op)
        if operation not in (b"MUL_MAT", b"MUL_MAT_ID"):
            return False
        weight = GgmlTensor.from_address(node.src[0])
        if asked:
            return weight.name in self._names
        name, n_columns, n_matrices = weight.name.decode(), weight.ne[0], weight.ne[2] * weight.ne[3]
        sums = self.sums.setdefault(name, np.zeros((n_matrices, n_columns)))
        counts = self.counts.setdefault(name, np.zeros(n_matrices, np.int64))
        squares = np.square(read_array(node.src[1]), dtype=np.float64)
        if operation == b"MUL_MAT":
            by_matrix = squares.reshape(n_matrices, -1, n_columns)
            sums += by_matrix.sum(axis=1)
            counts += by_matrix.shape[1]
            return True
        # Tokens by chosen experts. A token has one input for all of its experts, or one for each.
        chosen = read_array(node.src[2])[0, 0]
        squares = np.broadcast_to(squares[0], (*chosen.shape, n_columns))
        for expert in np.unique(chosen):
            sums[expert] += squares[chosen == expert].sum(axis=0)
        counts += np.bincount(chosen.ravel(), minlength=n_matrices)
        return True


def write_imatrix(source: Path, output: Path, text: str, dataset: str, settings: Settings) -> int:
    """Run a model over all of a text, in chunks. Use it only inside a worker.

    Returns the number of experts' matrices that no token reached.
    """
    import gguf

    file = load_model(LocalFile.open(source))
    chunk_tokens = min(CHUNK_TOKENS, file.hyperparameter("context_length") or CHUNK_TOKENS)
    collector = _Collector(file)
    with (
        LoadedModel(file.paths, settings, mapped=True) as model,
        Context(model, chunk_tokens, on_node=collector) as context,
    ):
        tokens = model.tokenize(text)
        if len(tokens) < MIN_TOKENS:
            raise InputError(
                f"The text has {len(tokens)} tokens, and an importance matrix needs {MIN_TOKENS}. "
                f"Give a longer one with {option('imatrix_text')}."
            )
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
            writer.add_tensor(f"{name}.in_sum2", sums.astype(np.float32))
            writer.add_tensor(f"{name}.counts", collector.counts[name].astype(np.float32)[:, None])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    return sum(int(np.sum(counts == 0)) for counts in collector.counts.values())


def read_imatrix(path: Path, model: Model | None = None) -> Imatrix:
    """A file of llama-imatrix's, in GGUF or in its older format. It must fit `model`, if that is given."""
    file = LocalFile.open(path)
    try:
        if file.n_bytes > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {MAX_FILE_BYTES >> 30} GiB")
        with np.errstate(all="ignore"):
            imatrix = _read_gguf(load_model(file)) if file.read(0, 4) == b"GGUF" else _read_older(file)
        if not imatrix.importance:
            raise ValueError("it has no importances")
        for name, values in imatrix.importance.items():
            if not np.all(np.isfinite(values) & (values >= 0)):
                raise ValueError(f"those of {name} are negative or not finite")
    except ValueError as error:
        raise InputError(
            f"{path} is no valid importance matrix: {error}. Use llama-imatrix's output."
        ) from None
    if model:
        _require_fit(path, imatrix, model)
    return imatrix


def _read_gguf(file: Model) -> Imatrix:
    file.require_sound()

    def floats(name: str) -> NDArray[np.float32]:
        tensor = file.by_name.get(name)
        if tensor is None or tensor.type.name != "F32" or not tensor.n_weights:
            raise ValueError(f"it lacks {name} in F32")
        return file.read_blocks(tensor).view("<f4").ravel()

    importance = {}
    for name in [name.removesuffix(".in_sum2") for name in file.by_name if name.endswith(".in_sum2")]:
        sums, counts = floats(f"{name}.in_sum2"), floats(f"{name}.counts")[:, None]
        if sums.size % counts.size:
            raise ValueError(f"the sums and counts of {name} disagree")
        # Like llama-quantize, weigh the columns of an expert that had no input evenly.
        importance[name] = np.where(counts > 0, sums.reshape(len(counts), -1) / counts, 1).ravel()
    listed, n_chunks = file.get("imatrix.datasets"), file.get("imatrix.chunk_count")
    dataset = b""
    if isinstance(listed, Array) and listed.item_type is ValueType.STRING and listed.count:
        dataset = container.read_array(file, file.metadata["imatrix.datasets"])[0]
    return Imatrix(importance, dataset.decode(errors="replace"), n_chunks if isinstance(n_chunks, int) else 0)


def _read_older(file: LocalFile) -> Imatrix:
    """A count of entries, each a name, a number of calls and its sums; then maybe chunks and a dataset."""
    stream = io.BytesIO(file.read(0, file.n_bytes))

    def take(n_bytes: int) -> bytes:
        data = stream.read(n_bytes)
        if len(data) < n_bytes:
            raise ValueError("it is cut short, or another kind of file")
        return data

    def number() -> int:
        return int(struct.unpack("<I", take(4))[0])

    importance = {}
    for _ in range(number()):
        name, n_calls = take(number()).decode(errors="replace"), number()
        sums = np.frombuffer(take(4 * number()), "<f4")
        if not sums.size:
            raise ValueError("one of its entries is empty")
        importance[name] = sums / np.float32(max(n_calls, 1))
    if stream.tell() == file.n_bytes:
        return Imatrix(importance, "", 0)
    n_chunks = number()
    return Imatrix(importance, take(number()).decode(errors="replace"), n_chunks)


def n_importances(shape: tuple[int, ...]) -> int:
    """How many a tensor takes: one for each column of each of its matrices."""
    return shape[0] * math.prod(shape[2:])


def _require_fit(path: Path, imatrix: Imatrix, model: Model) -> None:
    for name, values in imatrix.importance.items():
        tensor = model.by_name.get(name)
        if name.startswith("blk.") and (tensor is None or values.size != n_importances(tensor.shape)):
            wanted = f"{n_importances(tensor.shape):,}" if tensor else "no such tensor"
            raise InputError(
                f"{path} is for another model: it has {values.size:,} importances for {name}, "
                f"and {model.name} has {wanted}. Use a matrix that was computed on this one."
            )
