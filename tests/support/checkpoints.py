"""Tiny random Hugging Face checkpoints, and the logits that their configurations define."""

import hashlib
import json
import struct

import numpy as np

from faultscope.layout.container import open_model

WIDTH, HEADS, LAYERS, VOCABULARY = 256, 4, 2, 264
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if tools %}{{ tools[0].function.name }} on {{ strftime_now('%Y') }}{% endif %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
MODEL_TYPES = {"gptneox": "gpt_neox"}
FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
_CONFIGS = {
    "llama": {
        "architectures": ["LlamaForCausalLM"],
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
        "tie_word_embeddings": True,
    },
    "gpt2": {
        "architectures": ["GPT2LMHeadModel"],
        "n_embd": WIDTH,
        "n_inner": 2 * WIDTH,
        "n_layer": LAYERS,
        "n_head": HEADS,
        "n_positions": 128,
    },
    "gptneox": {
        "architectures": ["GPTNeoXForCausalLM"],
        "hidden_size": WIDTH,
        "intermediate_size": 2 * WIDTH,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "max_position_embeddings": 512,
        "layer_norm_eps": 1e-5,
        "hidden_act": "gelu_new",
        "rotary_pct": 0.25,
        "rotary_emb_base": 50,
        "use_parallel_residual": True,
        "tie_word_embeddings": False,
    },
}
_CONFIGS["granite"] = _CONFIGS["llama"] | {
    "architectures": ["GraniteForCausalLM"],
    "attention_multiplier": 0.05,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
_CONFIGS["granitemoe"] = _CONFIGS["granite"] | {
    "architectures": ["GraniteMoeForCausalLM"],
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}


# Of the F16 files that convert_hf_to_gguf.py wrote, in llama-cpp-python 0.3.38's source.
CONVERTER_DIGESTS = {
    "smollm2-135m": "3196ae37ce35f4989f0a5c064b0fa2bf",
    "gpt2": "61e04a815d00c1beeb52cdbf59824387",
    "pythia-70m": "8d6abe62f16cc8dd70633c9c2882b397",
    "granite-3.1-1b-a400m": "93fd76da9770a10c7d2cb1692b13a8d8",
}
# The converter names a splitter by the tokens that a test text gets, and so takes Granite's for another.
CONVERTER_SPLITTERS = {"granite-3.1-1b-a400m": "refact"}
_VOCABULARY_KEYS = [f"tokenizer.ggml.{key}" for key in ("tokens", "token_type", "merges", "add_bos_token")]


def content_digest(path, splitter=None):
    """Of a GGUF's tensors, whatever their order, and of all that decides its token ids."""
    model, digest = open_model(path), hashlib.sha256()
    for tensor in sorted(model.tensors, key=lambda tensor: tensor.name):
        digest.update(f"{tensor.name} {tensor.type.name} {tensor.shape}".encode())
        digest.update(model.read(tensor.byte_offset, tensor.n_bytes))
    key, name = b"tokenizer.ggml.pre", (splitter or model.get("tokenizer.ggml.pre")).encode()
    digest.update(struct.pack("<Q", len(key)) + key + struct.pack("<IQ", 8, len(name)) + name)
    for entry in (model.metadata[key] for key in _VOCABULARY_KEYS):
        digest.update(model.read(entry.start, entry.end - entry.start))
    return digest.hexdigest()[:32]


def _llama_shapes(config):
    size = config.get("head_dim", WIDTH // HEADS)
    yield from (("model.embed_tokens.weight", (VOCABULARY, WIDTH)), ("model.norm.weight", (WIDTH,)))
    if not config["tie_word_embeddings"]:
        yield "lm_head.weight", (VOCABULARY, WIDTH)
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        for part, heads in (("q", HEADS), ("k", 2), ("v", 2)):
            yield f"{layer}.self_attn.{part}_proj.weight", (heads * size, WIDTH)
            if config.get("attention_bias"):
                yield f"{layer}.self_attn.{part}_proj.bias", (heads * size,)
        yield f"{layer}.self_attn.o_proj.weight", (WIDTH, HEADS * size)
        if config.get("attention_bias"):
            yield f"{layer}.self_attn.o_proj.bias", (WIDTH,)
        if n_experts := config.get("num_local_experts"):
            yield f"{layer}.block_sparse_moe.router.layer.weight", (n_experts, WIDTH)
            yield f"{layer}.block_sparse_moe.input_linear.weight", (n_experts, 2 * WIDTH, WIDTH)
            yield f"{layer}.block_sparse_moe.output_linear.weight", (n_experts, WIDTH, WIDTH)
        else:
            yield from ((f"{layer}.mlp.{p}_proj.weight", (WIDTH, WIDTH)) for p in ("gate", "up", "down"))
        yield from ((f"{layer}.{part}_layernorm.weight", (WIDTH,)) for part in ("input", "post_attention"))


def _gpt2_shapes(_config):
    yield from (("wte.weight", (VOCABULARY, WIDTH)), ("wpe.weight", (128, WIDTH)))
    parts = {"ln_1": (1,), "ln_2": (1,), "attn.c_attn": (1, 3), "attn.c_proj": (1, 1)}
    parts |= {"mlp.c_fc": (1, 2), "mlp.c_proj": (2, 1)}
    layers = {f"h.{index}.{part}": shape for index in range(LAYERS) for part, shape in parts.items()}
    for name, shape in (layers | {"ln_f": (1,)}).items():
        yield f"{name}.weight", tuple(WIDTH * side for side in shape)
        yield f"{name}.bias", (WIDTH * shape[-1],)
    yield "h.0.attn.bias", (1, 1, 8, 8)


def _gptneox_shapes(config):
    yield "gpt_neox.embed_in.weight", (VOCABULARY, WIDTH)
    if not config["tie_word_embeddings"]:
        yield "embed_out.weight", (VOCABULARY, WIDTH)
    parts = {"input_layernorm": (1,), "post_attention_layernorm": (1,), "attention.query_key_value": (3, 1)}
    parts |= {"attention.dense": (1, 1), "mlp.dense_h_to_4h": (2, 1), "mlp.dense_4h_to_h": (1, 2)}
    layers = {f"layers.{index}.{part}": shape for index in range(LAYERS) for part, shape in parts.items()}
    for name, shape in (layers | {"final_layer_norm": (1,)}).items():
        yield f"gpt_neox.{name}.weight", tuple(WIDTH * side for side in shape)
        yield f"gpt_neox.{name}.bias", (WIDTH * shape[0],)
    yield "gpt_neox.layers.0.attention.bias", (1, 1, 8, 8)


def write_safetensors(path, tensors, dtype="F32"):
    table, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        stored = {"BF16": (values.view("<u4") >> 16).astype("<u2"), "F16": values.astype("<f2")}
        blob = stored.get(dtype, values).tobytes()
        table[name] = {"dtype": dtype, "shape": values.shape, "data_offsets": [len(data), len(data + blob)]}
        data += blob
    header = json.dumps(table).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


def write_checkpoint(folder, arch="llama", *, config=None, tokenizer=None, dtype="F32", shards=1, seed=0):
    """Return its configuration and its tensors, whose values are exact in BF16."""
    folder.mkdir(parents=True, exist_ok=True)
    config = (
        _CONFIGS[arch] | {"vocab_size": VOCABULARY, "bos_token_id": 258, "eos_token_id": 258} | (config or {})
    )
    (folder / "config.json").write_text(json.dumps(config))
    visible = [*range(33, 127), *range(161, 173), *range(174, 256)]
    tokens = [*map(chr, visible), *map(chr, range(256, 512 - len(visible))), "th", "the"]
    model = {
        "type": "BPE",
        "vocab": {text: index for index, text in enumerate(tokens)},
        "merges": ["t h", "th e"],
    }
    added = [{"id": 258, "content": "<|end|>", "special": True}]
    described = {"model": model, "added_tokens": added, "pre_tokenizer": BYTE_LEVEL} | (tokenizer or {})
    (folder / "tokenizer.json").write_text(json.dumps(described))
    rng, tensors = np.random.default_rng(seed), {}
    for name, shape in {"gpt2": _gpt2_shapes, "gptneox": _gptneox_shapes}.get(arch, _llama_shapes)(config):
        values = rng.standard_normal(shape, np.float32) / 16 + (len(shape) == 1 and name.endswith("weight"))
        tensors[name] = (values.view("<u4") & 0xFFFF0000).view("<f4")
    if shards == 1:
        write_safetensors(folder / "model.safetensors", tensors, dtype)
        return config, tensors
    homes = {name: f"model-{i % shards + 1:05}-of-{shards:05}.safetensors" for i, name in enumerate(tensors)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    for home in set(homes.values()):
        write_safetensors(folder / home, {k: v for k, v in tensors.items() if homes[k] == home}, dtype)
    return config, tensors


def write_loadable(folder, arch="llama", config=None, tokenizer=None, **options):
    """A checkpoint that has all that transformers asks for. One of its merges joins two digits."""
    marker = {"id": 259, "content": "<|end|>", "special": True, **FLAGS}
    config = {
        "model_type": MODEL_TYPES.get(arch, arch),
        "bos_token_id": 259,
        "eos_token_id": 259,
        **(config or {}),
    }
    tokenizer = {"added_tokens": [marker], "decoder": BYTE_LEVEL, **(tokenizer or {})}
    _, tensors = write_checkpoint(folder, arch, config=config, tokenizer=tokenizer, **options)
    described = json.loads((folder / "tokenizer.json").read_text())
    described["model"]["vocab"]["33"] = 258
    described["model"]["merges"].append("3 3")
    (folder / "tokenizer.json").write_text(json.dumps(described))
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(named))
    return tensors


def _attend(queries, keys, values, scale=None):
    """Each is (position, head, channel)."""
    keys, values = (np.repeat(part, HEADS // part.shape[1], axis=1) for part in (keys, values))
    scores = np.einsum("qhc,khc->hqk", queries, keys) * (scale or queries.shape[-1] ** -0.5)
    shares = np.tril(np.exp(scores))
    return np.einsum("hqk,khc->qhc", shares / shares.sum(-1, keepdims=True), values).reshape(len(keys), -1)


def _frequencies(config, size):
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    plain = rope.get("rope_theta", config["rope_theta"]) ** (-np.arange(0, size, 2) / size)
    if rope.get("rope_type") != "llama3":
        return plain / rope.get("factor", 1)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    kept = np.clip(
        (rope["original_max_position_embeddings"] * plain / (2 * np.pi) - low) / (high - low), 0, 1
    )
    return plain * kept + plain / rope["factor"] * (1 - kept)


def _rotated(x, frequencies):
    """The first channels of each head, in two halves. The others stay."""
    half, angles = len(frequencies), np.outer(range(len(x)), frequencies)[:, None]
    turned = (x[..., :half] + 1j * x[..., half : 2 * half]) * np.exp(1j * angles)
    return np.dstack([turned.real, turned.imag, x[..., 2 * half :]])


def _layer_norm(tensors, name, x):
    centred = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)
    return centred * tensors[f"{name}.weight"] + tensors[f"{name}.bias"]


def _gelu(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


def _gated(gate, up):
    return gate / (1 + np.exp(-gate)) * up


def _experts(config, tensors, name, x):
    scores = np.exp(x @ tensors[f"{name}.router.layer.weight"].T)
    scores[scores < np.sort(scores)[:, [-config["num_experts_per_tok"]]]] = 0
    gate, up = np.split(x @ tensors[f"{name}.input_linear.weight"].swapaxes(1, 2), 2, axis=-1)
    outputs = _gated(gate, up) @ tensors[f"{name}.output_linear.weight"].swapaxes(1, 2)
    return np.einsum("te,etc->tc", scores / scores.sum(-1, keepdims=True), outputs)


def expected_logits(arch, config, tensors, tokens):
    return {"gpt2": _gpt2_logits, "gptneox": _gptneox_logits}.get(arch, _llama_logits)(
        config, tensors, tokens
    )


def _llama_logits(config, tensors, tokens):
    """Granite's too."""
    size = config.get("head_dim", WIDTH // HEADS)
    frequencies, residual = _frequencies(config, size), config.get("residual_multiplier", 1)

    def linear(name, x):
        return x @ tensors[f"{name}.weight"].T + tensors.get(f"{name}.bias", 0)

    def norm(name, x):
        return x / np.sqrt(np.mean(x**2, -1, keepdims=True) + 1e-5) * tensors[f"{name}.weight"]

    x = tensors["model.embed_tokens.weight"][tokens].astype(float) * config.get("embedding_multiplier", 1)
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        h = norm(f"{layer}.input_layernorm", x)
        q, k, v = (linear(f"{layer}.self_attn.{p}_proj", h).reshape(len(x), -1, size) for p in "qkv")
        h = _attend(_rotated(q, frequencies), _rotated(k, frequencies), v, config.get("attention_multiplier"))
        x = x + residual * linear(f"{layer}.self_attn.o_proj", h)
        h = norm(f"{layer}.post_attention_layernorm", x)
        if "num_local_experts" in config:
            x = x + residual * _experts(config, tensors, f"{layer}.block_sparse_moe", h)
        else:
            h = _gated(linear(f"{layer}.mlp.gate_proj", h), linear(f"{layer}.mlp.up_proj", h))
            x = x + residual * linear(f"{layer}.mlp.down_proj", h)
    head = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    return linear(head, norm("model.norm", x)) / config.get("logits_scaling", 1)


def _gpt2_logits(_config, tensors, tokens):
    def linear(name, x):
        return x @ tensors[f"{name}.weight"] + tensors[f"{name}.bias"]

    x = tensors["wte.weight"][tokens].astype(float) + tensors["wpe.weight"][: len(tokens)]
    for layer in (f"h.{index}" for index in range(LAYERS)):
        fused = linear(f"{layer}.attn.c_attn", _layer_norm(tensors, f"{layer}.ln_1", x))
        x = x + linear(f"{layer}.attn.c_proj", _attend(*fused.reshape(len(x), 3, HEADS, -1).swapaxes(0, 1)))
        h = linear(f"{layer}.mlp.c_fc", _layer_norm(tensors, f"{layer}.ln_2", x))
        x = x + linear(f"{layer}.mlp.c_proj", _gelu(h))
    return _layer_norm(tensors, "ln_f", x) @ tensors["wte.weight"].T


def _gptneox_logits(config, tensors, tokens):
    def linear(name, x):
        return x @ tensors[f"{name}.weight"].T + tensors[f"{name}.bias"]

    rope = config.get("rope_parameters", {})
    size = int(rope.get("partial_rotary_factor", config["rotary_pct"]) * WIDTH // HEADS)
    frequencies = _frequencies(config | {"rope_theta": config["rotary_emb_base"]}, size)
    embedding = tensors["gpt_neox.embed_in.weight"]
    x = embedding[tokens].astype(float)
    for layer in (f"gpt_neox.layers.{index}" for index in range(LAYERS)):
        h = linear(f"{layer}.attention.query_key_value", _layer_norm(tensors, f"{layer}.input_layernorm", x))
        q, k, v = np.split(h.reshape(len(x), HEADS, -1), 3, axis=-1)
        h = _attend(_rotated(q, frequencies), _rotated(k, frequencies), v)
        attended = x + linear(f"{layer}.attention.dense", h)
        h = x if config["use_parallel_residual"] else attended
        h = linear(f"{layer}.mlp.dense_h_to_4h", _layer_norm(tensors, f"{layer}.post_attention_layernorm", h))
        x = attended + linear(f"{layer}.mlp.dense_4h_to_h", _gelu(h))
    return _layer_norm(tensors, "gpt_neox.final_layer_norm", x) @ tensors.get("embed_out.weight", embedding).T
