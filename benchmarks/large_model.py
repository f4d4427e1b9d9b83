"""A Llama of any width that predicts as the trained one does from which it is made.

`python -m benchmarks.large_model OUT [--times 8]` writes one. The residual stream, the heads and the hidden
layers each hold `times` copies of the original's, so 8 makes 7B weights of SmolLM2-135M. Every product then
sums that many equal parts, which smaller norm gains and block scales make up for. It is for time and memory
only: a fault is one voice among the copies, so failure rates are too low.
"""

import argparse
import math
from pathlib import Path

import gguf
import numpy as np

from faultscope.layout.container import Model, Tensor, open_model
from faultscope.zoo import build_file

_WIDTHS = ("embedding_length", "feed_forward_length", "attention.head_count", "attention.head_count_kv")
_BY_TOKEN = ("token_embd.weight", "output.weight")
# These products read no norm's output, so their own weights must shrink.
_AFTER_NO_NORM = ("attn_output.weight", "ffn_down.weight")


def _copies(tensor: Tensor, times: int) -> tuple[int, ...]:
    return (1, times) if tensor.name in _BY_TOKEN else (times,) * len(tensor.shape)


def _one_copy(model: Model, tensor: Tensor, times: int) -> np.ndarray:
    """The bytes of its rows, divided by `times` where no other tensor does that for it."""
    blocks = model.read_blocks(tensor).copy()
    if tensor.name.endswith(("norm.weight", *_AFTER_NO_NORM)):
        for number in tensor.type.layout.floats:
            first, n_bytes = min(number.positions) // 8, len(number.positions) // 8
            values = blocks[:, first : first + n_bytes].view(f"<f{n_bytes}")
            values /= times
    return blocks.reshape(*tensor.shape[:0:-1], -1)


def large_model(source: Path, target: Path, times: int) -> Path:
    """Write a Llama `times` as wide. It may be in F16, F32, or any type whose scales are fp16 numbers."""
    model, writer = open_model(source), gguf.GGUFWriter(target, "llama")
    if model.architecture != "llama":
        raise ValueError(f"{source} is no Llama.")
    for key, field in gguf.GGUFReader(source).fields.items():
        if key.removeprefix("llama.") in _WIDTHS:
            writer.add_uint32(key, times * field.contents())
        elif key in model.metadata and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types[:2])
    for tensor in model.tensors:
        copies = _copies(tensor, times)
        shape = np.multiply((*tensor.shape[:0:-1], tensor.n_bytes // tensor.n_rows), copies).tolist()
        writer.add_tensor_info(
            tensor.name,
            shape,
            np.dtype(np.uint8),
            math.prod(shape),
            gguf.GGMLQuantizationType(tensor.type.id),
        )
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for tensor in model.tensors:
        writer.write_tensor_data(np.tile(_one_copy(model, tensor, times), _copies(tensor, times)))
    writer.close()
    return target


def add_size_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--source", type=Path, help="a Llama to widen; default: SmolLM2-135M in Q4_0")
    parser.add_argument("--times", type=int, default=8, help="how many times as wide; 1 takes it as it is")


def sized_model(options: argparse.Namespace, folder: str | Path) -> Path:
    source = options.source or build_file("smollm2-135m", "Q4_0")
    return source if options.times == 1 else large_model(source, Path(folder) / "large.gguf", options.times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    add_size_options(parser)
    options = parser.parse_args()
    if options.out.exists():
        parser.error(f"{options.out} exists.")
    large_model(options.source or build_file("smollm2-135m", "Q4_0"), options.out, options.times)


if __name__ == "__main__":
    main()
