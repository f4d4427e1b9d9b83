"""What could explain layers that part: keys that differ from config.json, and a converter's usual slips.

A remedy is only a guess, until llama.cpp is run with it and the error falls.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from faultscope.layout.container import Array, Model
from faultscope.llamacpp.runtime import Overrides
from faultscope.verification.checkpoint.origins import Origin
from faultscope.verification.findings import ConverterStep, KeyMismatch

_EPSILONS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon")
# Each key's type, and what transformers calls it in one architecture or another.
_KEYS: Mapping[str, tuple[type, tuple[str, ...]]] = {
    "rope.freq_base": (float, ("rope_theta", "full_attention.rope_theta")),
    "rope.freq_base_swa": (float, ("sliding_attention.rope_theta",)),
    "attention.layer_norm_rms_epsilon": (float, _EPSILONS),
    "attention.layer_norm_epsilon": (float, _EPSILONS),
    "attention.sliding_window": (int, ("sliding_window",)),
    "attention.head_count": (int, ("num_attention_heads",)),
    "attention.head_count_kv": (int, ("num_key_value_heads",)),
    "attention.scale": (float, ("attention_multiplier",)),
    "attention.clamp_kqv": (float, ("clip_qkv",)),
    "attn_logit_softcapping": (float, ("attn_logit_softcapping",)),
    "final_logit_softcapping": (float, ("final_logit_softcapping",)),
    "embedding_scale": (float, ("embedding_multiplier",)),
    "residual_scale": (float, ("residual_multiplier",)),
    "logit_scale": (float, ("logits_scaling", "logit_scale")),
    "expert_used_count": (int, ("num_experts_per_tok",)),
    "expert_weights_scale": (float, ("routed_scaling_factor",)),
    "expert_weights_norm": (bool, ("norm_topk_prob",)),
    "use_parallel_residual": (bool, ("use_parallel_residual",)),
    "rope.dimension_count": (int, ("rotary_dim",)),
}


@dataclass(frozen=True, kw_only=True)
class Remedy:
    """Other values for some keys, or the tensors as they would be without a converter's wrong step."""

    evident: bool = False
    """Whether the file plainly contradicts the checkpoint. If not, it is tried only where something parts."""
    mismatches: tuple[KeyMismatch, ...] = ()
    step: ConverterStep | None = None
    origins: Mapping[str, Origin] = field(default_factory=dict)

    @property
    def overrides(self) -> Overrides:
        return {each.key: each.expected for each in self.mismatches}


def settings_of(config: Any) -> dict[str, Any]:
    """A configuration's values under all their names, with rope's brought to the top."""
    settings: dict[str, Any] = config.to_dict()
    settings |= {name: getattr(config, name, None) for name in config.attribute_map}
    for name, value in (settings.get("rope_parameters") or {}).items():
        nested = {f"{name}.{inner}": item for inner, item in value.items()} if isinstance(value, dict) else {}
        settings |= nested or {name: value}
    if settings.get("rope_parameters") and isinstance(n_heads := settings.get("num_attention_heads"), int):
        head = (
            settings.get("qk_rope_head_dim") or settings.get("head_dim") or settings["hidden_size"] // n_heads
        )
        settings.setdefault("rotary_dim", int(head * (settings.get("partial_rotary_factor") or 1)))
    return settings


def remedies(model: Model, settings: Mapping[str, Any], origins: Mapping[str, Origin]) -> list[Remedy]:
    """The evident ones first."""
    found = [*_keys(model, settings), *_rope_scaling(model, settings), *_conversions(settings, origins)]
    return sorted(found, key=lambda remedy: not remedy.evident)


def _keys(model: Model, settings: Mapping[str, Any]) -> Iterator[Remedy]:
    for suffix, (kind, names) in _KEYS.items():
        values = [settings[name] for name in names if isinstance(settings.get(name), int | float)]
        if values:
            yield from _key_remedy(model, {suffix: kind(values[0])})


def _rope_scaling(model: Model, settings: Mapping[str, Any]) -> Iterator[Remedy]:
    """Its keys only make sense together. Other kinds of scaling are tensors in a GGUF."""
    prefix = "full_attention." if "full_attention.rope_type" in settings else ""
    kind = settings.get(f"{prefix}rope_type")
    wanted: dict[str, Any] = {}
    if kind in ("linear", "yarn") and settings.get(f"{prefix}factor"):
        wanted = {"rope.scaling.factor": float(settings[f"{prefix}factor"]), "rope.scaling.type": kind}
        if original := settings.get(f"{prefix}original_max_position_embeddings"):
            wanted["rope.scaling.original_context_length"] = int(original)
    elif kind and model.get(f"{model.architecture}.rope.scaling.factor") not in (None, 0):
        wanted = {"rope.scaling.factor": 1.0}
    yield from _key_remedy(model, wanted)


def _key_remedy(model: Model, wanted: Overrides) -> Iterator[Remedy]:
    """The remedy that gives keys these values, unless they have them."""
    mismatches = []
    for suffix, value in wanted.items():
        key = f"{model.architecture}.{suffix}"
        stored = model.get(key)
        if not isinstance(stored, Array) and not _same(stored, value):
            mismatches.append(KeyMismatch(key, stored, value))
    if mismatches:
        yield Remedy(
            evident=any(each.stored is not None for each in mismatches), mismatches=tuple(mismatches)
        )


def _same(stored: object, value: object) -> bool:
    if isinstance(stored, int | float) and isinstance(value, float):
        return math.isclose(stored, value, rel_tol=1e-6)
    return stored == value


def _conversions(settings: Mapping[str, Any], origins: Mapping[str, Origin]) -> Iterator[Remedy]:
    """Steps that a converter takes for some architectures, and must leave out for the others."""
    n_heads = settings.get("num_attention_heads")
    heads = {"attn_q": n_heads, "attn_k": settings.get("num_key_value_heads") or n_heads}
    in_place, paired = {}, {}
    for name, origin in origins.items():
        n_heads, n_rows = heads.get(name.rpartition(".")[0].rpartition(".")[2]), origin.sources[0].shape[0]
        is_whole = not origin.transposed and (origin.order is None or len(origin.order) == n_rows)
        if is_whole and isinstance(n_heads, int) and n_rows % (2 * n_heads) == 0:
            order = np.arange(n_rows).reshape(n_heads, 2, -1).swapaxes(1, 2).ravel()
            in_place[name], paired[name] = replace(origin, order=None), replace(origin, order=order)
    norms = {name: origin for name, origin in origins.items() if name.endswith("norm.weight")}
    unshifted = {name: replace(origin, shift=0.0) for name, origin in norms.items()}
    shifted = {name: replace(origin, shift=1.0) for name, origin in norms.items()}
    steps: dict[ConverterStep, dict[str, Origin]] = {
        "pairing_left_out": paired,
        "paired": in_place,
        "shifted": unshifted,
        "shift_left_out": shifted,
    }
    for step, changed in steps.items():
        if any(origin.arrangement != origins[name].arrangement for name, origin in changed.items()):
            yield Remedy(step=step, origins=changed)
