"""A model at a glance, from its header alone."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from faultscope.layout.bitmap.groups import bits_by_class
from faultscope.layout.bitmap.roles import layer_of, role_of, streamed_bytes_per_token, unread_tensors
from faultscope.layout.container import Model, Problem, Tensor
from faultscope.layout.container.model import bits_per_weight
from faultscope.layout.container.oddities import find_oddities
from faultscope.layout.container.vocabulary import Token, Vocabulary
from faultscope.layout.quants import type_by_name
from faultscope.layout.quants.labels import fallback_type


class TensorInfo(msgspec.Struct, frozen=True):
    name: str
    type: str
    shape: tuple[int, ...]
    role: str
    layer: int | None
    byte_offset: int
    n_bytes: int

    @staticmethod
    def of(tensor: Tensor) -> "TensorInfo":
        role, layer = role_of(tensor.name), layer_of(tensor.name)
        return TensorInfo(
            tensor.name, tensor.type.name, tensor.shape, role, layer, tensor.byte_offset, tensor.n_bytes
        )


class Summary(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    files: list[str]
    file_bytes: int
    version: int
    big_endian: bool
    alignment: int
    architecture: str | None
    label: str | None
    """What `general.file_type` claims. `types` is what the file holds."""
    head_tied: bool | None
    tensor_count: int
    tensor_bytes: int
    weight_count: int
    bits_per_weight: float | None
    types: dict[str, int]
    type_bytes: dict[str, int]
    bits: dict[str, int]
    streamed_bytes_per_token: int
    notes: list[str]
    problems: list[Problem]
    tensors: list[TensorInfo]
    special_tokens: dict[str, Token] = {}
    """By key, such as `tokenizer.ggml.eos_token_id`."""


def summarize(model: Model) -> Summary:
    type_bytes: Counter[str] = Counter()
    for tensor in model.tensors:
        type_bytes[tensor.type.name] += tensor.n_bytes
    types = Counter(tensor.type.name for tensor in model.tensors)
    n_weights = model.n_weights
    vocabulary = Vocabulary(model)
    return Summary(
        name=model.name,
        files=[shard.source.name for shard in model.shards],
        file_bytes=model.n_bytes,
        version=model.shards[0].version,
        big_endian=model.big_endian,
        alignment=model.shards[0].alignment,
        architecture=model.architecture,
        label=model.label.name if model.label else None,
        head_tied=model.head_tied,
        tensor_count=len(model.tensors),
        tensor_bytes=type_bytes.total(),
        weight_count=n_weights,
        bits_per_weight=bits_per_weight(model.tensors) if n_weights else None,
        types={name: types[name] for name, _ in type_bytes.most_common()},
        type_bytes=dict(type_bytes.most_common()),
        bits=bits_by_class(model),
        streamed_bytes_per_token=streamed_bytes_per_token(model),
        notes=[
            *(problem.message for problem in model.problems),
            *_notes(model, vocabulary),
            *_label_notes(model),
        ],
        special_tokens=vocabulary.special_tokens(),
        problems=list(model.problems),
        tensors=[TensorInfo.of(tensor) for tensor in model.tensors],
    )


def _notes(model: Model, vocabulary: Vocabulary) -> Iterator[str]:
    yield from (oddity.message for oddity in find_oddities(model))
    if kind := non_language_kind(model):
        yield f"This is {kind}, so it can't be run on its own."
    elif kind := non_causal_kind(model):
        yield f"This is {kind}, so it has no perplexity and no fault in it can be scored."
    if unread := [model.by_name[name] for name in unread_tensors(model)]:
        n_bytes = sum(tensor.n_bytes for tensor in unread)
        yield (
            f"llama.cpp does not read {len(unread):,} of the tensors ({n_bytes:,} bytes) when it decodes: "
            "they are draft layers, or K and V of layers that share another's cache."
        )
    try:
        b"\n".join(vocabulary.texts).decode()
    except UnicodeDecodeError:
        yield "Some tokens are not valid UTF-8. llama.cpp takes them as bytes; other readers may fail."


def non_language_kind(model: Model) -> str | None:
    """What a GGUF is when it is no language model."""
    kind = model.get("general.type")
    if not model.tensors:
        return "a vocabulary or other metadata with no tensors"
    if model.is_projector:
        return "a multimodal projector"
    if kind == "adapter" or model.architecture == "controlvector":
        return "an adapter for another model"
    if kind == "imatrix" or "imatrix.chunk_count" in model.metadata:
        return "an importance matrix"
    if model.architecture is None:
        return "a file of tensors with no architecture"
    if model.get("tokenizer.ggml.model") in (None, "none", "no_vocab"):
        return "a model with no tokenizer"
    return None


def non_causal_kind(model: Model) -> str | None:
    """What a language model is when it doesn't predict each next token from the earlier ones alone."""
    has_encoder = any(name.startswith("enc.") for name in model.by_name)
    if not has_encoder and model.causal:
        return None
    if model.head is None:
        return "an encoder, which gives embeddings and predicts no tokens"
    if has_encoder:
        return "an encoder and a decoder, which turn one text into another"
    return "a non-causal model (attention.causal is false), where each position sees its own answer"


def _label_notes(model: Model) -> Iterator[str]:
    # The quantizer treats embeddings and heads apart, so they say nothing about the label.
    matrices = [t for t in model.tensors if len(t.shape) > 1 and layer_of(t.name) is not None]
    weights: Counter[str] = Counter()
    for tensor in matrices:
        weights[tensor.type.name] += tensor.n_weights
    label = model.label
    if not weights.total() or label is None or weights[label.base_type] == max(weights.values()):
        return
    commonest, count = weights.most_common(1)[0]
    share = weights[label.base_type] / weights.total()
    note = (
        f"The label (general.file_type) says {label.name}, but {share:.0%} of the layers' weights are "
        f"{label.base_type or 'of that type'} and {count / weights.total():.0%} are {commonest}."
    )
    if fell_back := sum(_fell_back(tensor, label.base_type) for tensor in matrices):
        note += f" {fell_back:,} tensors have rows that its blocks don't divide, and fell back."
    yield note


def _fell_back(tensor: Tensor, base_type: str) -> bool:
    if fallback_type(base_type) is None:
        return False
    return tensor.type.quantized and tensor.shape[0] % type_by_name(base_type).layout.n_weights != 0
