"""Whether a model was made from a source, and which of its tensors are not the source's any more."""

from dataclasses import dataclass
from itertools import zip_longest

from faultscope.base.errors import InputError, option
from faultscope.base.system import system
from faultscope.compare.sample import readable, same_origin, sample_values
from faultscope.layout.container import Model, Tensor, read_array
from faultscope.layout.container.model import HEAD, Array

_N_NAMED = 3


@dataclass(frozen=True)
class ChangedTensor:
    """A tensor of the model, and the source's tensor that it stands for."""

    tensor: Tensor
    original: Tensor
    is_rounding: bool
    """False if its weights differ by more than quantizing could make them."""

    @property
    def n_bytes_saved(self) -> int:
        return self.original.n_bytes - self.tensor.n_bytes


def changed_tensors(model: Model, source: Model) -> dict[str, ChangedTensor]:
    """The tensors that differ from the source's, by name. Refuses a source that the model is not from."""
    if reason := _header_mismatch(model, source):
        raise _refusal(model, source, reason)
    changed = {}
    for tensor in model.tensors:
        original = _original(source, tensor)
        if not _same_bytes(model, tensor, source, original):
            changed[tensor.name] = ChangedTensor(
                tensor, original, _is_rounding(model, tensor, source, original)
            )
    matrices = [tensor.name for tensor in model.tensors if tensor.n_rows > 1]
    n_foreign = sum(name in changed and not changed[name].is_rounding for name in matrices)
    if 2 * n_foreign > len(matrices):
        raise _refusal(
            model,
            source,
            f"{n_foreign} of {len(matrices)} matrices hold other weights and no rounding of the source's, "
            "so it is another model or a fine-tune",
        )
    if is_quantized(source) and sum(each.n_bytes_saved for each in changed.values()) < 0:
        raise InputError(
            f"{source.name} is quantized more coarsely than {model.name}, so it can't be its source. "
            f"Give the finer file as {option('source')}."
        )
    return changed


def is_quantized(model: Model) -> bool:
    return any(tensor.type.quantized for tensor in model.tensors)


def differing_settings(model: Model, source: Model) -> list[str]:
    """The architecture's keys, such as its rope base, whose values differ."""
    keys = {key for key in (*model.metadata, *source.metadata) if key.startswith(f"{model.architecture}.")}
    return sorted(key for key in keys if _value(model, key) != _value(source, key))


def computes_alike(one: Model, other: Model) -> bool:
    """Whether two files have the same tensors and settings, and so give the same logits."""
    if one.by_name.keys() != other.by_name.keys() or differing_settings(one, other):
        return False
    return all(_same_bytes(one, tensor, other, other.by_name[tensor.name]) for tensor in one.tensors)


def first_few(names: list[str]) -> str:
    more = f" and {len(names) - _N_NAMED:,} more" if len(names) > _N_NAMED else ""
    return ", ".join(names[:_N_NAMED]) + more


def _refusal(model: Model, source: Model, reason: str) -> InputError:
    return InputError(
        f"{source.name} is not the source of {model.name}: {reason}. "
        f"See how they differ with: {system.command_line(['faultscope', 'diff', source.name, model.name])}"
    )


def _header_mismatch(model: Model, source: Model) -> str | None:
    if model.architecture != source.architecture:
        return f"its architecture is {source.architecture}, and the model's is {model.architecture}"
    if reason := _vocabulary_mismatch(model, source):
        return reason
    # A head may be tied to the embedding in one file and stored again in the other.
    if missing := [name for name in model.by_name if name not in source.by_name and name != HEAD]:
        return f"it lacks {first_few(missing)}"
    if extra := [name for name in source.by_name if name not in model.by_name and name != HEAD]:
        return f"the model lacks its {first_few(extra)}"
    for tensor in model.tensors:
        original = _original(source, tensor)
        if (tensor.shape[0], tensor.n_rows) != (original.shape[0], original.n_rows):
            return f"{tensor.name} has the shape {list(original.shape)} there, and {list(tensor.shape)} here"
    return None


def _vocabulary_mismatch(model: Model, source: Model) -> str | None:
    ours, theirs = (_value(each, "tokenizer.ggml.tokens") for each in (model, source))
    if ours == theirs or not (isinstance(ours, list) and isinstance(theirs, list)):
        return None
    if len(ours) != len(theirs):
        return f"it has another vocabulary, of {len(theirs):,} tokens against {len(ours):,}"
    differing = [index for index, pair in enumerate(zip(ours, theirs, strict=True)) if pair[0] != pair[1]]
    return f"it has another vocabulary, which differs in {len(differing):,} tokens from id {differing[0]} on"


def _value(model: Model, key: str) -> object:
    value = model.get(key)
    return read_array(model, model.metadata[key]) if isinstance(value, Array) else value


def _original(source: Model, tensor: Tensor) -> Tensor:
    return source.by_name.get(tensor.name) or source.head or tensor


def _same_bytes(model: Model, tensor: Tensor, source: Model, original: Tensor) -> bool:
    ours = model.chunks(tensor.byte_offset, tensor.end)
    theirs = source.chunks(original.byte_offset, original.end)
    return tensor.type == original.type and all(a == b for a, b in zip_longest(ours, theirs))


def _is_rounding(model: Model, tensor: Tensor, source: Model, original: Tensor) -> bool:
    if not (readable(tensor) and readable(original)):
        return True
    samples = sample_values(model, tensor), sample_values(source, original)
    return same_origin(*samples, (tensor.type, original.type))
