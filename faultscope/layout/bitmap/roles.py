"""What a tensor's name and the metadata say about its job."""

from functools import lru_cache

from faultscope.layout.container import Array, Model, Tensor, read_array
from faultscope.layout.container.model import EMBEDDING

# Tables of which a token reads one row.
LOOKUP_TABLES = frozenset(
    {EMBEDDING, "position_embd.weight", "token_types.weight", "per_layer_token_embd.weight"}
)
_CACHE_WRITERS = frozenset({"attn_k", "attn_v", "attn_k_norm"})
# llama.cpp fixes both: how many layers of Gemma 3n have a cache of their own, and how many any model has.
_GEMMA3N_CACHES, _MAX_LAYERS = 20, 512
# A campaign asks about a tensor's name for every trial.
_NAMES_KEPT = 4096


@lru_cache(_NAMES_KEPT)
def _numbers(name: str) -> tuple[int, ...]:
    return tuple(int(part) for part in name.split(".") if _is_number(part))


def _is_number(part: str) -> bool:
    return part.isascii() and part.isdigit() and len(part) < 10


@lru_cache(_NAMES_KEPT)
def role_of(name: str) -> str:
    """A tensor's job, whatever its layer: `blk.3.ffn_up.weight` is `ffn_up`, and its bias `ffn_up_bias`."""
    parts = [part for part in name.split(".") if part not in ("blk", "weight") and not _is_number(part)]
    return "_".join(parts) or name


def layer_of(name: str) -> int | None:
    return next(iter(_numbers(name)), None)


def holds_experts(tensor: Tensor) -> bool:
    return "_exps" in tensor.name and len(tensor.shape) > 1


def expert_of(tensor: Tensor, weight_index: int) -> int | None:
    """The expert of a weight. They lie along the last dimension, or in older files each in its own tensor."""
    if holds_experts(tensor) and tensor.n_weights:
        return weight_index // (tensor.n_weights // tensor.shape[-1])
    numbers = _numbers(tensor.name)
    own_tensor = tensor.name.startswith("blk.") and role_of(tensor.name).startswith("ffn_")
    return numbers[1] if own_tensor and len(numbers) == 2 else None


def unread_tensors(model: Model) -> frozenset[str]:
    """What the metadata says is never read: draft layers, and K and V of layers that share a cache."""
    n_layers = model.hyperparameter("block_count") or 0
    first_draft = n_layers - _count_draft_layers(model, n_layers)
    first_sharing = n_layers - (model.hyperparameter("attention.shared_kv_layers") or 0)
    if model.architecture == "gemma3n":
        first_sharing = _GEMMA3N_CACHES

    def is_unread(name: str) -> bool:
        layer = layer_of(name)
        if layer is None or layer >= n_layers or not name.startswith("blk."):
            return False
        writes_cache = not _CACHE_WRITERS.isdisjoint(name.split("."))
        return layer >= first_draft or (layer >= first_sharing and writes_cache)

    return frozenset(filter(is_unread, model.by_name))


def _count_draft_layers(model: Model, n_layers: int) -> int:
    """How many layers only draft. Some files keep the key without them, and a draft model has no others."""
    declared = model.hyperparameter("nextn_predict_layers") or 0
    return declared if declared < n_layers and any(".nextn." in name for name in model.by_name) else 0


def by_layer(model: Model, hyperparameter: str) -> dict[int, int]:
    """Each layer's value of a key that holds one integer for all of them, or an array."""
    entry = model.metadata.get(f"{model.architecture}.{hyperparameter}")
    if entry and isinstance(entry.value, int):
        layers = {layer for name in model.by_name if (layer := layer_of(name)) is not None}
        return dict.fromkeys(layers, entry.value)
    if entry and isinstance(entry.value, Array) and entry.value.count <= _MAX_LAYERS:
        return {layer: n for layer, n in enumerate(read_array(model, entry)) if isinstance(n, int)}
    return {}


def streamed_by_tensor(model: Model) -> dict[str, int]:
    """The bytes that decoding one token reads: only its active experts, and nothing of a lookup table."""
    unread, used = unread_tensors(model), by_layer(model, "expert_used_count")
    n_experts, head = model.hyperparameter("expert_count") or 0, model.head

    def streamed(tensor: Tensor) -> int:
        if tensor.name in unread or (tensor.name in LOOKUP_TABLES and tensor is not head):
            return 0
        layer = layer_of(tensor.name)
        if layer is not None and 0 < used.get(layer, 0) < n_experts and expert_of(tensor, 0) is not None:
            return tensor.n_bytes * used[layer] // n_experts
        return tensor.n_bytes

    return {tensor.name: streamed(tensor) for tensor in model.tensors}


def streamed_bytes_per_token(model: Model) -> int:
    return sum(streamed_by_tensor(model).values())
