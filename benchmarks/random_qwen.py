"""Models of Qwen2's shapes with random weights, which llama.cpp runs. They are good for timing only."""

import math
import random
import string
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from faultscope.layout.quants import type_by_name
from faultscope.llamacpp.codec import encode

_POOL_ROWS = 251


class Shape(NamedTuple):
    layers: int
    width: int
    ffn: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool


SHAPES = {
    "0.5B": Shape(24, 896, 4864, 14, 2, 151_936, tied=True),
    "7B": Shape(28, 3584, 18_944, 28, 4, 152_064, tied=False),
}


def add_vocabulary(writer: gguf.GGUFWriter, n_tokens: int) -> None:
    """A byte-pair vocabulary with a merge for each token, which takes as long to read as a real one."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [chr(code) for code in (*printable, *range(256, 512 - len(printable)))]
    stems, merges, rng = [*string.ascii_lowercase, "\u0120"], {}, random.Random(0)
    while len(tokens) + len(merges) < n_tokens - 1:
        stem, letter = rng.choice(stems), rng.choice(string.ascii_lowercase)
        if stem + letter not in merges:
            merges[stem + letter] = f"{stem} {letter}"
            stems.append(stem + letter)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list([*tokens, *merges, "<|endoftext|>"])
    writer.add_token_types([1] * (n_tokens - 1) + [3])
    writer.add_token_merges(list(merges.values()))
    writer.add_bos_token_id(n_tokens - 1)
    writer.add_eos_token_id(n_tokens - 1)


def _tensors(shape: Shape) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Types as llama.cpp's Q4_0 recipe gives them, and numpy shapes."""
    width, kv_width = shape.width, shape.width // shape.heads * shape.kv_heads
    head = "Q8_0" if width % 256 else "Q6_K", (shape.vocabulary, width)
    tensors = {"output_norm.weight": ("F32", (width,)), "token_embd.weight": head}
    if not shape.tied:
        tensors |= {"token_embd.weight": ("Q4_0", head[1]), "output.weight": head}
    attention = {"attn_q": width, "attn_k": kv_width, "attn_v": kv_width}
    rows = attention | {"attn_output": width, "ffn_gate": shape.ffn, "ffn_up": shape.ffn}
    layer = {f"{part}.weight": ("Q4_0", (n_rows, width)) for part, n_rows in rows.items()}
    layer["ffn_down.weight"] = "Q4_0", (width, shape.ffn)
    layer |= {f"{part}.bias": ("F32", (n_rows,)) for part, n_rows in attention.items()}
    layer |= dict.fromkeys(("attn_norm.weight", "ffn_norm.weight"), ("F32", (width,)))
    return tensors | {f"blk.{i}.{part}": kind for i in range(shape.layers) for part, kind in layer.items()}


def random_qwen(path: Path, shape: Shape) -> Path:
    """Each matrix is drawn block by block from a small quantized pool, so that 4 GB take seconds."""
    writer = gguf.GGUFWriter(path, "qwen2")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_block_count(shape.layers)
    writer.add_context_length(32_768)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.ffn)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-6)
    add_vocabulary(writer, shape.vocabulary)
    tensors = _tensors(shape)
    for name, (type_name, sizes) in tensors.items():
        kind = type_by_name(type_name)
        n_bytes = math.prod(sizes) // kind.layout.n_weights * kind.layout.n_bytes
        writer.add_tensor_info(name, sizes, np.dtype(np.float32), n_bytes, gguf.GGMLQuantizationType(kind.id))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    rng, pools = np.random.default_rng(0), {}
    for name, (type_name, sizes) in tensors.items():
        if type_name == "F32":
            writer.write_tensor_data(rng.normal(name.endswith("weight"), 0.1, sizes).astype(np.float32))
            continue
        kind, length = type_by_name(type_name), sizes[-1]
        if (kind, length) not in pools:
            pools[kind, length] = encode(kind, rng.normal(0, length**-0.5, (_POOL_ROWS, length)))
        pool = pools[kind, length]
        picks = rng.integers(len(pool), size=math.prod(sizes) // kind.layout.n_weights)
        writer.write_tensor_data(pool.take(picks, axis=0))
    writer.close()
    return path
