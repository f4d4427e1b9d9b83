"""What a tensor's name says about its job."""

from faultscope.container import Model, Tensor

# Tables of which a token reads one row.
LOOKUP_TABLES = frozenset(
    {"token_embd.weight", "position_embd.weight", "token_types.weight", "per_layer_token_embd.weight"}
)


def _numbers(name: str) -> list[int]:
    return [int(part) for part in name.split(".") if _is_number(part)]


def _is_number(part: str) -> bool:
    return part.isascii() and part.isdigit() and len(part) < 10


def role_of(name: str) -> str:
    """`blk.3.ffn_up.weight` is `ffn_up`, and its bias `ffn_up_bias`."""
    parts = [part for part in name.split(".") if part not in ("blk", "weight") and not _is_number(part)]
    return "_".join(parts) or name


def layer_of(name: str) -> int | None:
    return next(iter(_numbers(name)), None)


def holds_experts(tensor: Tensor) -> bool:
    return "_exps" in tensor.name and len(tensor.shape) > 1


def expert_of(tensor: Tensor, weight_index: int) -> int | None:
    """Experts lie along a tensor's last dimension, or in older files each in a tensor of its own."""
    if holds_experts(tensor) and tensor.n_weights:
        return weight_index // (tensor.n_weights // tensor.shape[-1])
    numbers = _numbers(tensor.name)
    own_tensor = tensor.name.startswith("blk.") and role_of(tensor.name).startswith("ffn_")
    return numbers[1] if own_tensor and len(numbers) == 2 else None


def streamed_bytes(model: Model, tensor: Tensor) -> int:
    """What decoding one token reads of a tensor: only its active experts, and nothing of a lookup table."""
    if tensor.name in LOOKUP_TABLES and tensor is not model.head:
        return 0
    used, experts = model.hyperparameter("expert_used_count"), model.hyperparameter("expert_count")
    if used and experts and expert_of(tensor, 0) is not None:
        return tensor.n_bytes * min(used, experts) // experts
    return tensor.n_bytes


def streamed_bytes_per_token(model: Model) -> int:
    return sum(streamed_bytes(model, tensor) for tensor in model.tensors)
