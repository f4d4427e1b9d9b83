"""Tiny random models of today's architectures: experts, hybrids, latent attention and encoders.

`build_architecture(path, "gpt-oss")` writes one. A tensor's values depend only on its name and shape, so a
variant such as `qwen35-mtp` holds the very tensors of `qwen35`.
"""

import zlib
from functools import partial

import gguf
import numpy as np

from faultscope.layout.quants import type_by_name
from faultscope.llamacpp.codec import encode
from tests.support.models import add_byte_vocabulary, write_out

VOCABULARY, WIDTH, HIDDEN = 320, 64, 96
HEAD, N_HEADS, N_KV_HEADS = 32, 2, 1
N_EXPERTS, N_USED = 4, 2
INNER, STATE, N_STATE_HEADS, KERNEL = 128, 16, 8, 4
# Shorter than the probes of tests, so that the window does slide.
WINDOW = 12


class Draft:
    """A model in the making. Shapes are in ggml's order, and tensors go into the layer begun last."""

    def __init__(self, quant):
        self.quant, self.architecture, self.n_layers = quant, None, 0
        self.keys, self.tensors = {}, {}

    def begin(self, architecture, *, tied=False, last_norm="output_norm"):
        self.architecture = architecture
        self.set(context_length=512, embedding_length=WIDTH, feed_forward_length=HIDDEN)
        self.set("attention", head_count=N_HEADS, head_count_kv=N_KV_HEADS, layer_norm_rms_epsilon=1e-5)
        self.matrix("token_embd", WIDTH, VOCABULARY)
        if not tied:
            self.matrix("output", WIDTH, VOCABULARY)
        if last_norm:
            self.norms(last_norm)

    def set(self, *section, **values):
        self.keys |= {".".join([*section, key]): value for key, value in values.items()}

    def layers(self, count):
        for _ in range(count):
            self.n_layers += 1
            yield self.n_layers - 1

    def values(self, name, *shape, mean=0.0, spread=0.1, quant="F32"):
        name = f"blk.{self.n_layers - 1}.{name}" if self.n_layers else name
        rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.tensors[name] = (rng.normal(mean, spread, shape[::-1]), type_by_name(quant))

    def matrix(self, name, *shape, quant=None, bias=False):
        self.values(f"{name}.weight", *shape, spread=shape[0] ** -0.5, quant=quant or self.quant)
        if bias:
            self.values(f"{name}.bias", *shape[1:])

    def norms(self, *names, width=WIDTH, gain=1.0, bias=False):
        for name in names:
            self.values(f"{name}.weight", width, mean=gain, spread=gain / 10)
            if bias:
                self.values(f"{name}.bias", width)

    def attention(self, *, head=HEAD, query_rows=None, head_norms=False, bias=False):
        self.matrix("attn_q", WIDTH, query_rows or head * N_HEADS, bias=bias)
        self.matrix("attn_k", WIDTH, head * N_KV_HEADS, bias=bias)
        self.matrix("attn_v", WIDTH, head * N_KV_HEADS, bias=bias)
        self.matrix("attn_output", head * N_HEADS, WIDTH, bias=bias)
        if head_norms:
            self.norms("attn_q_norm", "attn_k_norm", width=head)

    def feed_forward(self, suffix="", *stack, gated=True, **options):
        for part in ("gate", "up") if gated else ("up",):
            self.matrix(f"ffn_{part}{suffix}", WIDTH, HIDDEN, *stack, **options)
        self.matrix(f"ffn_down{suffix}", HIDDEN, WIDTH, *stack, **options)

    def router(self, *, bias=False):
        self.set(expert_count=N_EXPERTS, expert_used_count=N_USED, expert_feed_forward_length=HIDDEN)
        self.matrix("ffn_gate_inp", WIDTH, N_EXPERTS, quant="F32", bias=bias)

    def experts(self, *, quant=None, bias=False):
        self.router(bias=bias)
        self.feed_forward("_exps", N_EXPERTS, quant=quant, bias=bias)

    def state_space(self, n_groups):
        """What Mamba 2 and gated delta nets share. Returns how many channels are convolved."""
        self.set("ssm", conv_kernel=KERNEL, inner_size=INNER, state_size=STATE)
        self.set("ssm", time_step_rank=N_STATE_HEADS, group_count=n_groups)
        channels = INNER + 2 * n_groups * STATE
        self.matrix("ssm_conv1d", KERNEL, channels, quant="F32")
        self.values("ssm_dt.bias", N_STATE_HEADS, mean=-2)
        self.matrix("ssm_out", INNER, WIDTH)
        return channels

    def mamba(self):
        channels = self.state_space(1)
        self.matrix("ssm_in", WIDTH, INNER + channels + N_STATE_HEADS)
        self.values("ssm_conv1d.bias", channels)
        self.values("ssm_a", 1, N_STATE_HEADS, mean=-1)
        self.values("ssm_d", 1, N_STATE_HEADS, mean=1)
        self.values("ssm_norm.weight", INNER, 1, mean=1)

    def gemma_layer(self, head):
        self.norms("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
        self.attention(head=head, head_norms=True)
        # Gemma leaves the scaling of its attention scores to this gain.
        self.norms("attn_q_norm", width=head, gain=head**-0.5)
        self.feed_forward()

    def layer_embeddings(self, size, n_layers):
        self.matrix("per_layer_token_embd", size * n_layers, VOCABULARY)
        self.matrix("per_layer_model_proj", WIDTH, size * n_layers)
        self.norms("per_layer_proj_norm", width=size)

    def layer_embedding_gate(self, size):
        self.matrix("inp_gate", WIDTH, size)
        self.matrix("proj", size, WIDTH)
        self.norms("post_norm")


def _llama(model, **attention_keys):
    model.begin("llama")
    model.set("attention", **attention_keys)
    for _ in model.layers(2):
        model.norms("attn_norm", "ffn_norm")
        model.attention()
        model.feed_forward()


def _gptneox(model):
    """Attention and the feed-forward block read the same stream, side by side."""
    model.begin("gptneox")
    model.values("output_norm.bias", WIDTH)
    model.set(use_parallel_residual=True)
    model.set("attention", head_count_kv=N_HEADS, layer_norm_epsilon=1e-5)
    for _ in model.layers(2):
        model.norms("attn_norm", "ffn_norm", bias=True)
        model.matrix("attn_qkv", WIDTH, 3 * WIDTH, bias=True)
        model.matrix("attn_output", WIDTH, WIDTH, bias=True)
        model.feed_forward(gated=False, bias=True)


def _qwen3moe(model, n_used=N_USED):
    model.begin("qwen3moe")
    for _ in model.layers(2):
        model.norms("attn_norm", "ffn_norm")
        model.attention(head_norms=True)
        model.experts()
    model.set(expert_used_count=n_used)


def _gpt_oss(model):
    """Clamped MXFP4 experts with biases, attention sinks, and a sliding window."""
    model.begin("gpt-oss")
    model.set("attention", sliding_window=WINDOW)
    for _ in model.layers(2):
        model.norms("attn_norm", "post_attention_norm")
        model.attention(bias=True)
        model.values("attn_sinks.weight", N_HEADS, mean=1)
        model.experts(quant="MXFP4", bias=True)


def _qwen35(model, n_draft_layers=0):
    """A gated delta net, then gated attention."""
    model.begin("qwen35")
    model.set(full_attention_interval=2)
    model.set("rope", dimension_count=16, dimension_sections=[3, 3, 2, 0])
    for layer in model.layers(2 + n_draft_layers):
        model.norms("attn_norm", "post_attention_norm")
        model.feed_forward()
        if layer == 0:
            model.matrix("attn_qkv", WIDTH, model.state_space(4))
            model.matrix("attn_gate", WIDTH, INNER)
            model.matrix("ssm_alpha", WIDTH, N_STATE_HEADS)
            model.matrix("ssm_beta", WIDTH, N_STATE_HEADS)
            model.values("ssm_a", N_STATE_HEADS, mean=-1)
            model.norms("ssm_norm", width=STATE)
        else:
            model.attention(query_rows=2 * HEAD * N_HEADS, head_norms=True)
        if layer >= 2:
            model.set(nextn_predict_layers=n_draft_layers)
            model.norms("nextn.enorm", "nextn.hnorm", "nextn.shared_head_norm")
            model.matrix("nextn.eh_proj", 2 * WIDTH, WIDTH)


def _lfm2(model):
    """A short convolution, then attention."""
    model.begin("lfm2", tied=True, last_norm="token_embd_norm")
    model.set("attention", head_count_kv=[0, N_KV_HEADS])
    model.set("shortconv", l_cache=3)
    for layer in model.layers(2):
        model.norms("attn_norm", "ffn_norm")
        model.feed_forward()
        if layer == 0:
            model.matrix("shortconv.in_proj", WIDTH, 3 * WIDTH)
            model.matrix("shortconv.conv", 3, WIDTH, quant="F32")
            model.matrix("shortconv.out_proj", WIDTH, WIDTH)
        else:
            model.attention(head_norms=True)


def _mamba2(model):
    model.begin("mamba2")
    model.set(feed_forward_length=0)
    model.set("attention", head_count=0, head_count_kv=0)
    for _ in model.layers(2):
        model.norms("attn_norm")
        model.mamba()


def _granitehybrid(model):
    """Mamba 2, then attention, each with routed and shared experts. The stream and the logits are scaled."""
    model.begin("granitehybrid", tied=True)
    model.set("attention", head_count_kv=[0, N_KV_HEADS])
    model.set("rope.scaling", finetuned=False)
    model.set(embedding_scale=6.0, residual_scale=0.4, logit_scale=3.0)
    model.set(expert_shared_feed_forward_length=HIDDEN)
    for layer in model.layers(2):
        model.norms("attn_norm", "ffn_norm")
        if layer == 0:
            model.mamba()
        else:
            model.attention()
        model.experts()
        model.feed_forward("_shexp")


def _deepseek2(model):
    """Latent attention, in a dense layer and in one with experts."""
    rank, rotated = 32, 16
    model.begin("deepseek2")
    model.set(leading_dense_block_count=1, expert_shared_count=1, expert_weights_scale=1.0)
    model.set("rope", dimension_count=rotated)
    model.set("attention", q_lora_rank=rank, kv_lora_rank=rank, key_length=rank + rotated, value_length=rank)
    model.set("attention", key_length_mla=HEAD + rotated, value_length_mla=HEAD)
    for layer in model.layers(2):
        model.norms("attn_norm", "ffn_norm")
        model.norms("attn_q_a_norm", "attn_kv_a_norm", width=rank)
        model.matrix("attn_q_a", WIDTH, rank)
        model.matrix("attn_q_b", rank, N_HEADS * (HEAD + rotated))
        model.matrix("attn_kv_a_mqa", WIDTH, rank + rotated)
        model.matrix("attn_k_b", HEAD, rank, N_HEADS)
        model.matrix("attn_v_b", rank, HEAD, N_HEADS)
        model.matrix("attn_output", HEAD * N_HEADS, WIDTH)
        if layer == 0:
            model.feed_forward()
        else:
            model.experts()
            model.feed_forward("_shexp")


def _begin_gemma4(model, slides, embedding_size):
    model.begin("gemma4", tied=True)
    model.set(embedding_length_per_layer_input=embedding_size, final_logit_softcapping=30.0)
    model.set("attention", sliding_window=WINDOW, sliding_window_pattern=slides)
    model.set("attention", key_length=2 * HEAD, value_length=2 * HEAD)
    model.set("attention", key_length_swa=HEAD, value_length_swa=HEAD)
    model.set("rope", dimension_count=2 * HEAD, dimension_count_swa=HEAD)
    model.values("rope_freqs.weight", HEAD, mean=1, spread=0)


def _gemma4(model):
    """Normed values, a soft cap and per-layer embeddings. The last layer has K and V, but shares a cache."""
    slides, size = [True, False, True], 32
    _begin_gemma4(model, slides, size)
    model.set("attention", shared_kv_layers=1)
    model.layer_embeddings(size, len(slides))
    for layer in model.layers(len(slides)):
        model.gemma_layer(HEAD if slides[layer] else 2 * HEAD)
        model.layer_embedding_gate(size)
        model.values("layer_output_scale.weight", 1, mean=1)


def _gemma4_moe(model):
    """Experts whose gate and up matrices are fused, beside a dense block."""
    slides = [True, False]
    _begin_gemma4(model, slides, 0)
    for layer in model.layers(len(slides)):
        model.gemma_layer(HEAD if slides[layer] else 2 * HEAD)
        model.norms("pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        model.router()
        model.values("ffn_gate_inp.scale", WIDTH, mean=WIDTH**0.5)
        model.matrix("ffn_gate_up_exps", WIDTH, 2 * HIDDEN, N_EXPERTS)
        model.matrix("ffn_down_exps", HIDDEN, WIDTH, N_EXPERTS)
        model.values("ffn_down_exps.scale", N_EXPERTS, mean=1)


def _gemma3n(model):
    """Four residual streams. llama.cpp fixes these sizes, and that layers from the 21st share a cache."""
    n_layers, size, rank, n_streams = 21, 256, 64, 4
    model.begin("gemma3n", tied=True)
    model.set("attention", sliding_window=WINDOW)
    model.layer_embeddings(size, n_layers)
    for name in ("altup_proj", "altup_unembd_proj"):
        model.matrix(name, WIDTH, WIDTH, n_streams - 1, quant="F32")
    for _ in model.layers(n_layers):
        model.gemma_layer(HEAD)
        model.layer_embedding_gate(size)
        model.norms("altup_correct_scale", "altup_router_norm", "laurel_post_norm")
        model.matrix("altup_router", WIDTH, n_streams, quant="F32")
        model.values("altup_correct_coef.weight", n_streams, n_streams)
        model.values("altup_predict_coef.weight", n_streams, n_streams**2)
        model.matrix("laurel_l", WIDTH, rank)
        model.matrix("laurel_r", rank, WIDTH)


def _bert(model):
    """An encoder: it gives embeddings, and no logits."""
    model.begin("bert", tied=True, last_norm=None)
    model.set(pooling_type=1)
    model.set("attention", causal=False, layer_norm_epsilon=1e-5)
    model.matrix("position_embd", WIDTH, 512, quant="F32")
    model.matrix("token_types", WIDTH, 2, quant="F32")
    model.norms("token_embd_norm", bias=True)
    for _ in model.layers(2):
        model.attention(bias=True)
        model.feed_forward(gated=False, bias=True)
        model.norms("attn_output_norm", "layer_output_norm", bias=True)


def _diffusion(model):
    """llama.cpp runs it without a causal mask, although no key says so."""
    _llama(model)
    model.architecture = "llada"


_CAUSAL = {
    "llama": _llama,
    "gptneox": _gptneox,
    "qwen3moe": _qwen3moe,
    "qwen3moe-array": partial(_qwen3moe, n_used=[N_USED, N_USED]),
    "gpt-oss": _gpt_oss,
    "qwen35": _qwen35,
    "qwen35-mtp": partial(_qwen35, n_draft_layers=1),
    "lfm2": _lfm2,
    "mamba2": _mamba2,
    "granitehybrid": _granitehybrid,
    "deepseek2": _deepseek2,
    "gemma4": _gemma4,
    "gemma4-moe": _gemma4_moe,
    "gemma3n": _gemma3n,
}
_WITHOUT_PERPLEXITY = {"noncausal": partial(_llama, causal=False), "bert": _bert, "llada": _diffusion}
CAUSAL, WITHOUT_PERPLEXITY = tuple(_CAUSAL), tuple(_WITHOUT_PERPLEXITY)


def build_architecture(path, name, *, quant="Q4_0", keys=None):
    """Write one of CAUSAL or WITHOUT_PERPLEXITY. `keys` are hyperparameters to add or replace."""
    model = Draft(quant)
    (_CAUSAL | _WITHOUT_PERPLEXITY)[name](model)
    writer = gguf.GGUFWriter(path, model.architecture)
    writer.add_file_type(getattr(gguf.LlamaFileType, "ALL_F32" if quant == "F32" else f"MOSTLY_{quant}"))
    for key, value in {"block_count": model.n_layers, **model.keys, **(keys or {})}.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{model.architecture}.{key}", value, kind)
    add_byte_vocabulary(writer, VOCABULARY)
    if name == "bert":
        writer.add_token_type_count(2)
    for tensor, (values, kind) in model.tensors.items():
        blocks = encode(kind, values.reshape(-1, values.shape[-1])).reshape(*values.shape[:-1], -1)
        writer.add_tensor(tensor, blocks, raw_dtype=gguf.GGMLQuantizationType(kind.id))
    write_out(writer)
    return path
