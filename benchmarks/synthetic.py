"""A plausible Q4_0 model of any size, written in seconds. It has a Llama's tensors, with random weights."""

import math
from pathlib import Path

import gguf
import numpy as np

_Q4_0 = gguf.GGMLQuantizationType.Q4_0
_BLOCK_WEIGHTS, _BLOCK_BYTES = gguf.GGML_QUANT_SIZES[_Q4_0]
_LAYERS = 16
_POOL_BLOCKS = 100_003


def _shapes(width: int, vocabulary: int) -> dict[str, tuple[int, ...]]:
    layer = {f"attn_{part}": (width, width) for part in ("q", "k", "v", "output")}
    layer |= {"ffn_gate": (3 * width, width), "ffn_up": (3 * width, width), "ffn_down": (width, 3 * width)}
    layer |= {"attn_norm": (width,), "ffn_norm": (width,)}
    shapes = {"token_embd.weight": (vocabulary, width), "output_norm.weight": (width,)}
    return shapes | {f"blk.{i}.{part}.weight": shape for i in range(_LAYERS) for part, shape in layer.items()}


def _add_what_loading_needs(writer: gguf.GGUFWriter, width: int, n_tokens: int) -> None:
    """The other keys, and a BPE vocabulary with one merge for each token."""
    writer.add_context_length(512)
    writer.add_feed_forward_length(3 * width)
    writer.add_head_count(width // 64)
    writer.add_layer_norm_rms_eps(1e-5)
    letters = list(gguf.vocab.bytes_to_unicode().values())
    tokens, merges = ["<|endoftext|>", *letters], []
    for index in range(n_tokens - len(tokens)):
        stem, letter = tokens[1 + index // 26], letters[ord("a") - ord("!") + index % 26]
        tokens.append(stem + letter)
        merges.append(f"{stem} {letter}")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_merges(merges)
    writer.add_eos_token_id(0)


def big_model(path: str | Path, n_bytes: int, *, loads: bool = False) -> Path:
    """Write about `n_bytes` (at least 1 MB). Blocks come from one pool of heavy-tailed weights.

    With `loads`, it also has the keys and the vocabulary that llama.cpp needs.
    """
    n_weights = n_bytes * _BLOCK_WEIGHTS // _BLOCK_BYTES
    width = max(int(math.sqrt(0.9 * n_weights / (13 * _LAYERS))) // 64 * 64, 64)
    shapes = _shapes(width, vocabulary=max(n_weights // width - 13 * _LAYERS * width, 64))
    rng = np.random.default_rng(0)
    pool = gguf.quantize(0.02 * rng.standard_t(8, (_POOL_BLOCKS, _BLOCK_WEIGHTS)).astype(np.float32), _Q4_0)

    writer = gguf.GGUFWriter(path, "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_block_count(_LAYERS)
    writer.add_embedding_length(width)
    if loads:
        _add_what_loading_needs(writer, width, shapes["token_embd.weight"][0])
    for name, shape in shapes.items():
        if len(shape) == 1:
            writer.add_tensor_info(name, shape, np.dtype(np.float32), 4 * width)
        else:
            stored = gguf.quant_shape_to_byte_shape(shape, _Q4_0)
            writer.add_tensor_info(name, stored, np.dtype(np.uint8), math.prod(stored), _Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for shape in shapes.values():
        if len(shape) == 1:
            writer.write_tensor_data(rng.normal(1, 0.1, shape).astype(np.float32))
        else:
            turned = np.roll(pool, rng.integers(_POOL_BLOCKS), axis=0)
            writer.write_tensor_data(np.resize(turned, (math.prod(shape) // _BLOCK_WEIGHTS, _BLOCK_BYTES)))
    writer.close()
    return Path(path)
