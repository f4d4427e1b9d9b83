"""How each supported architecture's configuration and weights look in llama.cpp.

A setting that llama.cpp would ignore is typed as the one value it assumes, so any other value is refused.
"""

import re
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import gguf
import msgspec
import numpy as np

from faultscope.base.arrays import Singles
from faultscope.base.errors import InputError
from faultscope.zoo.checkpoint import ConfigCount, UnsupportedError, read_json

Positive = Annotated[float, msgspec.Meta(gt=0, lt=1e30)]
Share = Annotated[float, msgspec.Meta(gt=0, le=1)]
Layers = Annotated[int, msgspec.Meta(ge=1, le=512)]

_FUSED_EXPERTS = (".ffn_gate_exps.weight", ".ffn_up_exps.weight")


class _Rope(msgspec.Struct):
    rope_type: Literal["default", "linear", "llama3"] | None = None
    type: Literal["default", "linear", "llama3"] | None = None
    rope_theta: Positive | None = None
    factor: Positive = 1.0
    low_freq_factor: Positive = 1.0
    high_freq_factor: Positive = 4.0
    original_max_position_embeddings: ConfigCount = 8192
    partial_rotary_factor: Share | None = None

    @property
    def kind(self) -> str:
        return self.rope_type or self.type or "default"

    def describe(self, writer: gguf.GGUFWriter) -> None:
        if self.kind == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self.factor)


class Architecture(msgspec.Struct, kw_only=True):
    """A checkpoint's config.json. Tensor names are llama.cpp's, and shapes are the checkpoint's way round."""

    arch: ClassVar[gguf.MODEL_ARCH]
    buffers: ClassVar[tuple[str, ...]]
    """The endings of stored tensors that hold no weights."""
    needs_head: ClassVar = False
    """Whether llama.cpp wants `output.weight` even where it equals the embedding."""

    vocab_size: ConfigCount
    n_layers: Layers = msgspec.field(name="num_hidden_layers")
    tie_word_embeddings: bool = False

    def describe(self, writer: gguf.GGUFWriter) -> None:
        raise NotImplementedError

    def parts_of(self, stored_name: str) -> list[str]:
        """The tensors into which a fused one is cut. Empty for any other."""
        return []

    def arrange(self, name: str, values: Singles) -> Singles:
        return values

    def shape_of(self, name: str, stored: tuple[int, ...]) -> tuple[int, ...]:
        return stored

    def derived_tensors(self) -> dict[str, Singles]:
        return {}


class _Rotary(Architecture, kw_only=True):
    """What the architectures with rope call by the same names."""

    hidden_size: ConfigCount
    intermediate_size: ConfigCount
    num_attention_heads: ConfigCount
    max_position_embeddings: ConfigCount = 2048
    rope_scaling: _Rope | None = None
    rope_parameters: _Rope | None = None

    @property
    def _rope(self) -> _Rope:
        return self.rope_scaling or self.rope_parameters or _Rope()

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(self.max_position_embeddings)
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_head_count(self.num_attention_heads)


class Llama(_Rotary, kw_only=True):
    arch: ClassVar = gguf.MODEL_ARCH.LLAMA
    buffers: ClassVar = (".rotary_emb.inv_freq",)

    num_key_value_heads: ConfigCount | None = None
    head_dim: ConfigCount | None = None
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 10000.0
    rope_interleaved: bool = False
    partial_rotary_factor: float = 1.0
    hidden_act: Literal["silu"] = "silu"

    def __post_init__(self) -> None:
        if self.rope_interleaved or (self._rope.partial_rotary_factor or self.partial_rotary_factor) != 1:
            raise ValueError("interleaved or partial rotary embeddings")

    @property
    def _theta(self) -> float:
        return self._rope.rope_theta or self.rope_theta

    @property
    def _head_width(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        writer.add_head_count_kv(self.num_key_value_heads or self.num_attention_heads)
        writer.add_rope_freq_base(self._theta)
        writer.add_layer_norm_rms_eps(self.rms_norm_eps)
        writer.add_key_length(self._head_width)
        writer.add_value_length(self._head_width)
        writer.add_vocab_size(self.vocab_size)
        writer.add_rope_dimension_count(self._head_width)
        self._rope.describe(writer)

    def arrange(self, name: str, values: Singles) -> Singles:
        """Rotary pairs are a head's two halves in the checkpoint, and neighbours in llama.cpp."""
        if ".attn_q." not in name and ".attn_k." not in name:
            return values
        halves = values.reshape(-1, 2, self._head_width // 2, *values.shape[1:])
        return halves.swapaxes(1, 2).reshape(values.shape)

    def derived_tensors(self) -> dict[str, Singles]:
        """Llama 3 slows each rotary frequency by a factor that depends on its turns in the first context."""
        rope = self._rope
        if rope.kind != "llama3":
            return {}
        frequencies = self._theta ** (-np.arange(0, self._head_width, 2) / self._head_width)
        turns = rope.original_max_position_embeddings * frequencies / (2 * np.pi)
        speed = np.interp(turns, (rope.low_freq_factor, rope.high_freq_factor), (1 / rope.factor, 1))
        return {"rope_freqs.weight": (1 / speed).astype(np.float32)}


class Granite(Llama, kw_only=True):
    """Llama with four constant factors."""

    arch: ClassVar = gguf.MODEL_ARCH.GRANITE

    attention_multiplier: Positive = 1.0
    embedding_multiplier: Positive = 1.0
    residual_multiplier: Positive = 1.0
    logits_scaling: Positive = 1.0

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        writer.add_attention_scale(self.attention_multiplier)
        writer.add_embedding_scale(self.embedding_multiplier)
        writer.add_residual_scale(self.residual_multiplier)
        writer.add_logit_scale(self.logits_scaling)


class GraniteMoe(Granite, kw_only=True):
    arch: ClassVar = gguf.MODEL_ARCH.GRANITE_MOE

    num_local_experts: ConfigCount = 8
    num_experts_per_tok: ConfigCount = 2

    def describe(self, writer: gguf.GGUFWriter) -> None:
        super().describe(writer)
        writer.add_expert_count(self.num_local_experts)
        writer.add_expert_used_count(self.num_experts_per_tok)

    def parts_of(self, stored_name: str) -> list[str]:
        fused = re.fullmatch(r"model\.layers\.(\d+)\.block_sparse_moe\.input_linear\.weight", stored_name)
        return [f"blk.{fused[1]}.ffn_{part}_exps.weight" for part in ("gate", "up")] if fused else []

    def arrange(self, name: str, values: Singles) -> Singles:
        """Each expert's gate and up matrices are stored as one, the gate's rows first."""
        if not name.endswith(_FUSED_EXPERTS):
            return super().arrange(name, values)
        gate, up = np.split(values, 2, axis=1)
        return gate if ".ffn_gate_exps." in name else up

    def shape_of(self, name: str, stored: tuple[int, ...]) -> tuple[int, ...]:
        if name.endswith(_FUSED_EXPERTS) and len(stored) == 3:
            return stored[0], stored[1] // 2, stored[2]
        return stored


class GptNeoX(_Rotary, kw_only=True):
    arch: ClassVar = gguf.MODEL_ARCH.GPTNEOX
    buffers: ClassVar = (".attention.bias", ".attention.masked_bias", ".rotary_emb.inv_freq")
    needs_head: ClassVar = True

    layer_norm_eps: Positive = 1e-5
    rotary_pct: Share = 0.25
    rotary_emb_base: Positive = 10000.0
    use_parallel_residual: bool = True
    attention_bias: bool = True
    # llama.cpp has only the tanh form, which stays within 0.0005 of the exact one.
    hidden_act: Literal["gelu", "gelu_new", "gelu_pytorch_tanh", "gelu_fast"] = "gelu"

    def __post_init__(self) -> None:
        if not self.attention_bias or self._rope.kind == "llama3":
            raise ValueError("attention without biases, or with Llama 3's rope scaling")

    def describe(self, writer: gguf.GGUFWriter) -> None:
        rotated_share = self._rope.partial_rotary_factor or self.rotary_pct
        super().describe(writer)
        writer.add_parallel_residual(self.use_parallel_residual)
        writer.add_layer_norm_eps(self.layer_norm_eps)
        writer.add_rope_dimension_count(int(rotated_share * (self.hidden_size // self.num_attention_heads)))
        writer.add_rope_freq_base(self._rope.rope_theta or self.rotary_emb_base)
        self._rope.describe(writer)

    def arrange(self, name: str, values: Singles) -> Singles:
        """The checkpoint has each head's query, key and value together; llama.cpp has all queries first."""
        if ".attn_qkv." not in name:
            return values
        by_head = values.reshape(self.num_attention_heads, 3, -1, *values.shape[1:])
        return by_head.swapaxes(0, 1).reshape(values.shape)


class Gpt2(Architecture, kw_only=True):
    arch: ClassVar = gguf.MODEL_ARCH.GPT2
    buffers: ClassVar = (".attn.bias", ".attn.masked_bias")

    vocab_size: ConfigCount = 50257
    n_embd: ConfigCount = 768
    n_inner: ConfigCount | None = None
    n_layers: Layers = msgspec.field(name="n_layer", default=12)
    n_head: ConfigCount = 12
    n_positions: ConfigCount = 1024
    layer_norm_epsilon: Positive = 1e-5
    activation_function: Literal["gelu_new", "gelu_pytorch_tanh", "gelu_fast"] = "gelu_new"
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    tie_word_embeddings: bool = True

    def __post_init__(self) -> None:
        if not self.scale_attn_weights or self.scale_attn_by_inverse_layer_idx:
            raise ValueError("attention that is scaled in another way than GPT-2's")

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(self.n_positions)
        writer.add_embedding_length(self.n_embd)
        writer.add_feed_forward_length(self.n_inner or 4 * self.n_embd)
        writer.add_head_count(self.n_head)
        writer.add_layer_norm_eps(self.layer_norm_epsilon)

    def arrange(self, name: str, values: Singles) -> Singles:
        """The layers are stored as convolutions, inputs first."""
        return values.T if name.startswith("blk.") else values

    def shape_of(self, name: str, stored: tuple[int, ...]) -> tuple[int, ...]:
        return stored[::-1] if name.startswith("blk.") else stored


_BY_CLASS: dict[str, type[Architecture]] = {
    "LlamaForCausalLM": Llama,
    "GPT2LMHeadModel": Gpt2,
    "GPTNeoXForCausalLM": GptNeoX,
    "GraniteForCausalLM": Granite,
    "GraniteMoeForCausalLM": GraniteMoe,
}


class _ConfigKind(msgspec.Struct):
    architectures: list[str] | None = None
    quantization_config: object = None


def read_architecture(config: Path) -> Architecture:
    kind = read_json(config, _ConfigKind)
    if kind.quantization_config is not None:
        raise InputError(
            f"{config} has a quantization_config, so this checkpoint is already quantized. "
            "Build from the one that it was made from, which its model card usually names."
        )
    found = next(iter(kind.architectures or ()), "not named")
    if found not in _BY_CLASS:
        raise UnsupportedError(
            f"The architecture in {config} is {found}, and the zoo converts only {', '.join(_BY_CLASS)}."
        )
    return read_json(config, _BY_CLASS[found])
