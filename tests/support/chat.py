"""A tiny chat model with a byte-level BPE vocabulary, written by hand so that anything in it can be wrong."""

import gguf
import numpy as np

from tests.support.ggufs import Raw, gguf_bytes

WIDTH, HIDDEN = 64, 96
BOS, END_OF_TEXT, TURN_START, TURN_END, ODD_END, SPARE = range(258, 264)
_SPECIAL = ["<|begin|>", "<|endoftext|>", "<|im_start|>", "<|im_end|>", "<|over|>", "<|spare|>"]
TOKENS = [*gguf.vocab.bytes_to_unicode().values(), "th", "the", *_SPECIAL]
TYPES = [1] * 258 + [3] * len(_SPECIAL)


def template(start="<|im_start|>", end="<|im_end|>"):
    turn = start + "{{ m.role }}\n{{ m.content }}" + end + "\n"
    return (
        "{% for m in messages %}"
        + turn
        + "{% endfor %}{% if add_generation_prompt %}"
        + start
        + "{% endif %}"
    )


def _weights(experts):
    rng = np.random.default_rng(0)
    stack = (experts,) if experts else ()
    suffix = "_exps" if experts else ""
    layer = {
        "attn_norm": (WIDTH,),
        "attn_q": (WIDTH, WIDTH),
        "attn_output": (WIDTH, WIDTH),
        "ffn_norm": (WIDTH,),
    }
    layer |= dict.fromkeys(["attn_k", "attn_v"], (WIDTH // 2, WIDTH))
    layer |= dict.fromkeys([f"ffn_gate{suffix}", f"ffn_up{suffix}"], (*stack, HIDDEN, WIDTH))
    layer[f"ffn_down{suffix}"] = (*stack, WIDTH, HIDDEN)
    if experts:
        layer["ffn_gate_inp"] = (experts, WIDTH)
    shapes = {"token_embd": (len(TOKENS), WIDTH), "output_norm": (WIDTH,)}
    shapes |= {f"blk.{index}.{part}": shape for index in range(2) for part, shape in layer.items()}
    return {f"{name}.weight": rng.normal(len(shape) == 1, 0.1, shape) for name, shape in shapes.items()}


def raw_tensors(weights):
    """Matrices in Q4_0, whose zeros are not zero bytes, and the rest in F32. A `Raw` stays as it is."""
    for name, values in weights.items():
        if isinstance(values, Raw):
            yield values
            continue
        kind = gguf.GGMLQuantizationType["Q4_0" if values.ndim > 1 and values.shape[-1] % 32 == 0 else "F32"]
        yield Raw(name, values.shape[::-1], kind.value, gguf.quantize(values.astype("f4"), kind).tobytes())


def stored_as(name, type_name):
    """An edit that gives a tensor another type."""

    def edit(weights):
        kind, values = gguf.GGMLQuantizationType[type_name], weights[name].astype("f4")
        weights[name] = Raw(name, values.shape[::-1], kind.value, gguf.quantize(values, kind).tobytes())

    return edit


def _file(keys, changed_keys, weights, edit):
    if edit:
        edit(weights)
    kept = {key: value for key, value in (keys | (changed_keys or {})).items() if value is not None}
    return gguf_bytes(kept, list(raw_tensors(weights)))


def adapter(keys=None, edit=None, *, target="blk.1.ffn_up.weight", rows=HIDDEN):
    """The bytes of a LoRA adapter for the chat model."""
    sound = {"general.architecture": "llama", "general.type": "adapter", "adapter.type": "lora"}
    pair = {f"{target}.lora_a": np.ones((4, WIDTH)), f"{target}.lora_b": np.ones((rows, 4))}
    return _file(sound | {"adapter.lora.alpha": 8.0}, keys, pair, edit)


def projector(keys=None, edit=None, *, width=WIDTH):
    """The bytes of a projector of Gemma 3's family, which gives embeddings that wide."""
    sizes = {"embedding_length": 32, "feed_forward_length": 128, "block_count": 2, "projection_dim": width}
    sizes |= {"attention.head_count": 2, "attention.layer_norm_epsilon": 1e-6, "image_size": 32}
    sizes |= {"patch_size": 4, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    sound = {"general.architecture": "clip", "clip.has_vision_encoder": True, "clip.projector_type": "gemma3"}
    sound |= {f"clip.vision.{name}": value for name, value in sizes.items()}
    layer = dict.fromkeys(["attn_q", "attn_k", "attn_v", "attn_out"], (32, 32))
    layer |= {"ffn_up": (128, 32), "ffn_down": (32, 128), "ln1": (32,), "ln2": (32,)}
    shapes = {"v.patch_embd": (32, 3, 4, 4), "mm.soft_emb_norm": (32,), "mm.input_projection": (32, width)}
    shapes |= {f"v.blk.{index}.{part}": shape for index in range(2) for part, shape in layer.items()}
    return _file(sound, keys, {f"{name}.weight": np.ones(shape) for name, shape in shapes.items()}, edit)


def chat_model(path, keys=None, edit=None, *, arch="llama", experts=0):
    """`keys` sets values, or removes those given as None. `edit` changes the dict of weights in place."""
    sizes = {
        "block_count": 2,
        "context_length": 512,
        "embedding_length": WIDTH,
        "feed_forward_length": HIDDEN,
    }
    sizes |= {
        "attention.head_count": 2,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    if experts:
        sizes |= {"expert_count": experts, "expert_used_count": 2}
    tokenizer = {"model": "gpt2", "pre": "llama-bpe", "tokens": TOKENS, "merges": ["t h", "th e"]}
    tokenizer |= {"token_type": np.array(TYPES), "bos_token_id": BOS, "eos_token_id": TURN_END}
    metadata = {"general.architecture": arch} | {f"{arch}.{key}": value for key, value in sizes.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in tokenizer.items()}
    metadata |= {"tokenizer.chat_template": template()}
    path.write_bytes(_file(metadata, keys, _weights(experts), edit))
    return path
