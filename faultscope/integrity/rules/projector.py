"""Why llama.cpp can't use a projector.

Its loader for projectors is a library that many builds leave out, so what that asks for is listed here.
"""

import re
from collections.abc import Iterator

from faultscope.integrity.findings import Caution, Finding
from faultscope.integrity.rules.loading import UnknownName
from faultscope.integrity.rules.subject import Subject
from faultscope.layout.container import Array, Model, ValueType

# Each encoder's flag, and the prefix of its keys.
_ENCODERS = {
    f"clip.has_{part.replace('.', '_')}_encoder": f"clip.{part}" for part in ("vision", "audio", "gen.audio")
}
_COUNTS = "embedding_length feed_forward_length block_count projection_dim attention.head_count"
_OWN_COUNTS = {"clip.vision": "image_size patch_size", "clip.audio": "num_mel_bins"}
_FAMILY_COUNTS = {"qwen2.5vl_merger": "n_wa_pattern"} | dict.fromkeys(
    ("ultravox", "voxtral"), "projector.stack_factor"
)
# The tensors that follow the encoder, for the families whose encoder is a plain transformer. A name that ends
# in a dot stands for a weight and a bias.
_PROJECTIONS = {
    "mlp": "mm.0.",
    "ldpv2": "mm.model.mlp.0. mm.model.mlp.2. mm.model.peg.0.",
    "resampler": "resampler.ln_post.",
    **dict.fromkeys(
        ("qwen2vl_merger", "qwen2.5vl_merger", "qwen3vl_merger", "exaone4_5", "phi4"), "mm.0. mm.2."
    ),
    "gemma3": "mm.input_projection.weight mm.soft_emb_norm.weight",
    "gemma4v": "mm.input_projection.weight",
    "idefics3": "mm.model.fc.weight",
    **dict.fromkeys(("lfm2", "cohere2v"), "mm.1. mm.2."),
    **dict.fromkeys(("kimivl", "kimik25", "paddleocr"), "mm.input_norm. mm.1. mm.2."),
    "pixtral": "mm.1.weight mm.2.weight v.token_embd.img_break",
    "lightonocr": "mm.1.weight mm.2.weight",
    "glm4v": "mm.model.fc.weight mm.up.weight mm.gate.weight mm.down.weight mm.patch_merger.",
    "internvl": "mm.model.mlp.0. mm.model.mlp.1. mm.model.mlp.3.",
    "llama4": "mm.model.fc.weight mm.model.mlp.1.weight mm.model.mlp.2.weight",
    "janus_pro": "mm.0. mm.1.",
    "qwen2a": "a.conv1d.1. a.conv1d.2. mm.a.fc.",
    **dict.fromkeys(("ultravox", "voxtral"), "a.conv1d.1. a.conv1d.2. mm.a.mlp.1.weight mm.a.mlp.2.weight"),
}
_OTHER_FAMILIES = """
adapter chatterbox chatterbox_spkenc cogvlm d1omni_a d1omni_v deepseek41v deepseek4v deepseekocr
deepseekocr2 dots3note_a dots3note_v dots_ocr drama3_gen fish_s2_gen fish_s2_spkenc gemma3na gemma3nv
gemma4a gemma4ua gemma4uv glm5v glma granite4_vision granite_speech higgs_audio hunyuanvl inkling2v kimik31
kokoro ldp lfm2a lfm3a lfm3a_gen lfm3vl ling3vl magevl meralion mimo_audio mimovl minicpm_ocr_1_0
minicpmv4_6 minicpmv4_7 minimax_m3 minimax_music3_gen moshi moshi_gen muse-glimmer muse-spark-audio
musicflamingo nemotron_omni nemotron_transcribe nemotron_v2_vl parakeet pockettts_gen pockettts_spkenc
qwen2.5o qwen3a qwen3tts_gen qwen3tts_spkenc sensenova_u1 soprano step3vl tiny_voca vibevoice_asr
voxcpm2_gen voxcpm2_spkenc voxtral_rt yasa2 youtuvl yue2_gen zonos3_gen zonos3_spkenc
"""
# ggml adds and multiplies these element by element, which it does only in F32.
_VECTOR = re.compile(
    r"[va]\.(blk\.\d+\.)?(\w*ln\d?\.weight|(\w*ln\d?|attn_\w+|ffn_\w+)\.bias)|mm\.soft_emb_norm\.weight"
)
_MAX_LAYERS = 1024


class ProjectorKey(Caution, frozen=True, kw_only=True):
    kind: str = "projector"
    key: str
    expected: str


class ProjectorLacksTensor(Caution, frozen=True, kw_only=True):
    """A projector without a tensor that it needs or, if `tensor` is None, without any."""

    kind: str = "projector"


class ProjectorTensorType(Caution, frozen=True, kw_only=True):
    kind: str = "projector"
    type: str


class ProjectorTensorShape(Caution, frozen=True, kw_only=True):
    kind: str = "projector"
    shape: tuple[int, ...]
    key: str
    width: int


def refused_projector(subject: Subject) -> Iterator[Finding]:
    """The first fault only, as later ones often follow from it."""
    if subject.attachment == "projector" and subject.opens and (fault := next(_faults(subject.model), None)):
        yield fault


def _faults(model: Model) -> Iterator[Finding]:
    prefixes = [prefix for flag, prefix in _ENCODERS.items() if model.get(flag) is True]
    if not prefixes:
        yield ProjectorKey(key=" or ".join(_ENCODERS), expected="true")
    for prefix in prefixes:
        key = "clip.projector_type" if model.get("clip.projector_type") else f"{prefix}.projector_type"
        family = model.get(key)
        if not family or not isinstance(family, str):
            yield ProjectorKey(key=f"clip.projector_type or {key}", expected="the projector's type")
        elif family not in _PROJECTIONS and family not in _OTHER_FAMILIES.split():
            yield UnknownName(kind="unknown_projector", key=key, value=family)
        yield from _key_faults(model, prefix, str(family))
        yield from _tensor_faults(model, prefix, str(family))
        # llama.cpp ignores Gemma 3n's audio.
        if family == "gemma3nv":
            return


def _key_faults(model: Model, prefix: str, family: str) -> Iterator[Finding]:
    counts = f"{_COUNTS} {_OWN_COUNTS.get(prefix, '')} {_FAMILY_COUNTS.get(family, '')}".split()
    types = dict.fromkeys(counts, ValueType.UINT32) | {"attention.layer_norm_epsilon": ValueType.FLOAT32}
    for name, value_type in types.items():
        entry = model.metadata.get(f"{prefix}.{name}")
        if not entry or entry.value_type is not value_type:
            yield ProjectorKey(key=f"{prefix}.{name}", expected=f"a {value_type.name}")
        elif name in ("embedding_length", "patch_size") and not entry.value:
            yield ProjectorKey(key=entry.key, expected="more than 0")
    if prefix == "clip.vision":
        for key in (f"{prefix}.image_mean", f"{prefix}.image_std"):
            if not isinstance(colours := model.get(key), Array) or colours.count < 3:
                yield ProjectorKey(key=key, expected="three numbers")
    if model.get("clip.use_gelu") and model.get("clip.use_silu"):
        yield ProjectorKey(key="clip.use_gelu or clip.use_silu", expected="false")


def _tensor_faults(model: Model, prefix: str, family: str) -> Iterator[Finding]:
    if not model.tensors:
        yield ProjectorLacksTensor()
    if family not in _PROJECTIONS:
        return
    side, width_key = "v" if prefix == "clip.vision" else "a", f"{prefix}.embedding_length"
    needed = ["v.patch_embd.weight"] if side == "v" else []
    for layer in range(min(int(str(model.get(f"{prefix}.block_count"))), _MAX_LAYERS)):
        block = f"{side}.blk.{layer}"
        inputs = (
            ["attn_qkv"] if f"{block}.attn_qkv.weight" in model.by_name else ["attn_q", "attn_k", "attn_v"]
        )
        needed += [f"{block}.{part}.weight" for part in (*inputs, "attn_out", "ffn_up", "ffn_down")]
    for name in _PROJECTIONS[family].split():
        needed += [f"{name}weight", f"{name}bias"] if name.endswith(".") else [name]
    yield from (ProjectorLacksTensor(tensor=name) for name in needed if name not in model.by_name)
    width = int(str(model.get(width_key)))
    for tensor in model.tensors:
        if _VECTOR.fullmatch(tensor.name) and tensor.type.name != "F32" and tensor.name[0] in (side, "m"):
            yield ProjectorTensorType(tensor=tensor.name, type=tensor.type.name)
        elif tensor.name in needed and ".blk." in tensor.name and width not in tensor.shape:
            yield ProjectorTensorShape(tensor=tensor.name, shape=tensor.shape, key=width_key, width=width)
