"""What faultscope reads in a header without trouble, but llama.cpp or another reader does not.

`inspect` shows each as a note. To `check`, those in `DAMAGE_KINDS` are findings, and the rest warnings.
"""

from collections import Counter
from collections.abc import Iterator

from faultscope.layout.container.model import Array, Model, Problem, Shard, ValueType
from faultscope.layout.quants import OLLAMA_MXFP4

DAMAGE_KINDS = ("gap", "absurd_type", "garbled_name")
ODDITY_KINDS = (*DAMAGE_KINDS, "big_endian", "nested_array", "unknown_type")
# ggml's ids end below 50, and those of its best-known forks below 400.
_PLAUSIBLE_TYPE_IDS = range(512)


def find_oddities(model: Model) -> Iterator[Problem]:
    if model.big_endian:
        yield Problem(
            "big_endian", "The file is big-endian: llama.cpp loads it only on a big-endian machine."
        )
    yield from _odd_types(model)
    # A problem moves tensors too, and says why.
    if not model.problems:
        for shard in model.shards:
            yield from _first_gap(shard)
    for entry in model.metadata.values():
        if isinstance(entry.value, Array) and entry.value.item_type is ValueType.ARRAY:
            message = f"{entry.key} is a nested array, which llama.cpp does not load."
            yield Problem("nested_array", message, byte_offset=entry.start)
        if not _is_text(entry.key):
            yield Problem("garbled_name", f"The key '{entry.key}' is not text.", byte_offset=entry.start)
    for tensor in model.tensors:
        if not _is_text(tensor.name):
            message = f"The tensor name '{tensor.name}' is not text."
            yield Problem("garbled_name", message, tensor.name, tensor.entry_start)


def _odd_types(model: Model) -> Iterator[Problem]:
    unknown = [tensor for tensor in model.tensors if not tensor.type.known]
    counts = Counter(tensor.type for tensor in unknown)
    for ggml_type, first in {tensor.type: tensor for tensor in reversed(unknown)}.items():
        if ggml_type.id in _PLAUSIBLE_TYPE_IDS:
            kind = "unknown_type"
            message = (
                f"Sized from its offset and not decoded ({counts[ggml_type]:,} of the tensors): "
                f"{ggml_type.why_unknown}."
            )
        else:
            kind = "absurd_type"
            message = (
                f"{first.name} has the type id {ggml_type.id:,}, far beyond any that ggml or a fork uses."
            )
        yield Problem(kind, message, first.name, first.entry_start)
    if mxfp4 := next((tensor for tensor in model.tensors if tensor.type == OLLAMA_MXFP4), None):
        message = (
            f"Its MXFP4 tensors have the type id {OLLAMA_MXFP4.id}, as in Ollama's early gpt-oss blobs. "
            "Ollama loads those, and llama.cpp does not."
        )
        yield Problem("unknown_type", message, mxfp4.name, mxfp4.entry_start)


def _first_gap(shard: Shard) -> Iterator[Problem]:
    due = shard.data_start
    for tensor in shard.tensors:
        if tensor.byte_offset != due:
            message = (
                f"The tensors have a gap, or lie in another order than their table's: {tensor.name} starts "
                f"at byte {tensor.byte_offset:,} instead of {due:,}. llama.cpp does not load that."
            )
            yield Problem("gap", message, tensor.name, tensor.byte_offset)
            return
        due += tensor.n_bytes + -tensor.n_bytes % shard.alignment


def _is_text(name: str) -> bool:
    """The parser writes a byte that isn't UTF-8 as a backslash escape."""
    return bool(name) and name.isprintable() and "\\x" not in name
