"""Tiny random models that the real llama.cpp loads and runs."""

from pathlib import Path

import gguf
import numpy as np

from faultscope.layout.quants import type_by_name
from faultscope.llamacpp.codec import encode


def _shapes(arch, *, layers, width, ffn, heads, kv_width, vocabulary, tied, experts, context):
    """Names and numpy shapes."""
    yield "token_embd.weight", (vocabulary, width)
    if not tied:
        yield "output.weight", (vocabulary, width)
    yield "output_norm.weight", (width,)
    if arch == "gpt2":
        yield from (("position_embd.weight", (context, width)), ("output_norm.bias", (width,)))
        own = {"attn_qkv": (3 * width, width)}
    else:
        own = {"attn_q": (width, width), "attn_k": (kv_width, width), "attn_v": (kv_width, width)}
    parts = {"attn_norm": (width,), **own, "attn_output": (width, width), "ffn_norm": (width,)}
    feed = {"ffn_up": (ffn, width), "ffn_down": (width, ffn)}
    if arch != "gpt2":
        feed["ffn_gate"] = (ffn, width)
    if experts:
        feed = {"ffn_gate_inp": (experts, width)} | {f"{k}_exps": (experts, *v) for k, v in feed.items()}
    if arch.startswith("gemma"):
        parts |= {"post_attention_norm": (width,), "post_ffw_norm": (width,)}
    if arch in ("gemma3", "qwen3"):
        parts |= {"attn_q_norm": (width // heads,), "attn_k_norm": (width // heads,)}
    for layer in range(layers):
        for part, shape in (parts | feed).items():
            yield f"blk.{layer}.{part}.weight", shape
            if arch == "gpt2" or (arch == "qwen2" and part in own):
                yield f"blk.{layer}.{part}.bias", shape[:1]


def add_byte_vocabulary(writer, size):
    """A token for each byte, and made-up words to fill the size."""
    words = [f"\u2581w{index}" for index in range(size - 260)]
    writer.add_tokenizer_model("llama")
    writer.add_token_list(["<unk>", "<s>", "</s>", *(f"<0x{b:02X}>" for b in range(256)), "\u2581", *words])
    writer.add_token_scores([0.0] * size)
    writer.add_token_types([2, 3, 3] + [6] * 256 + [1] * (size - 259))


def write_out(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def build_model(
    path,
    *,
    arch="llama",
    quant="Q4_0",
    head_quant="Q8_0",
    layers=2,
    width=64,
    ffn=128,
    heads=2,
    kv_heads=None,
    vocabulary=320,
    tied=True,
    experts=0,
    context=512,
    seed=0,
    shard_tensors=0,
    metadata=None,
):
    """Write a llama, qwen2, qwen3, gemma2, gemma3 or gpt2 model of byte tokens; return its first file."""
    rng = np.random.default_rng(seed)
    kv_heads = kv_heads or heads
    writer = gguf.GGUFWriter(path, arch, split_max_tensors=shard_tensors)
    label = getattr(gguf.LlamaFileType, f"MOSTLY_{quant}", None)
    if label is not None:
        writer.add_file_type(label)
    writer.add_block_count(layers)
    writer.add_context_length(context)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(ffn)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    (writer.add_layer_norm_eps if arch == "gpt2" else writer.add_layer_norm_rms_eps)(1e-5)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    add_byte_vocabulary(writer, vocabulary)
    for key, value in (metadata or {}).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    sizes = {"layers": layers, "width": width, "ffn": ffn, "vocabulary": vocabulary, "context": context}
    for name, shape in _shapes(
        arch, **sizes, heads=heads, kv_width=width // heads * kv_heads, tied=tied, experts=experts
    ):
        values = rng.standard_normal(shape, np.float32)
        if len(shape) == 1:
            writer.add_tensor(name, values * 0.1 + name.endswith("weight"))
        elif "gate_inp" in name or "position" in name:
            writer.add_tensor(name, values * shape[-1] ** -0.5)
        else:
            kind = type_by_name(quant if name.startswith("blk") else head_quant)
            blocks = encode(kind, values.reshape(-1, shape[-1]) * shape[-1] ** -0.5)
            writer.add_tensor(name, blocks.view(np.int8), raw_shape=shape, raw_dtype=kind.id)
    first = writer.format_shard_names(Path(path))[0]
    write_out(writer)
    return first
