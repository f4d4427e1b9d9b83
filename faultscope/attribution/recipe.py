"""Recipes for llama-quantize: the types that a tensor may take, the result's size, the file, the command."""

import itertools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from faultscope.attribution.origin import is_quantized
from faultscope.base.files import expanded
from faultscope.base.system import system
from faultscope.layout.container import Model, Tensor
from faultscope.layout.container.header import DEFAULT_ALIGNMENT
from faultscope.layout.container.model import EMBEDDING
from faultscope.layout.quants import GgmlType, type_by_name
from faultscope.layout.quants.labels import NEED_IMATRIX, Label
from faultscope.layout.sources import LocalFile

TensorTypes = Mapping[str, GgmlType]
"""The type of every tensor that llama-quantize quantizes."""

_TYPES = (
    *("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS", "IQ4_NL"),
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "F16"),
)
# These suit only models that were trained for them.
_SPECIAL_TYPES = ("TQ1_0", "TQ2_0", "Q1_0", "Q2_0", "MXFP4")

_FIXED_HEADER_BYTES = 24
# A key takes its length, its name, its value's type and its value.
_KEY_BYTES, _NUMBER_BYTES, _MAX_STRING_BYTES = 12, 4, 8 + 127
_KEYS_SET = {"general.quantization_version": _NUMBER_BYTES, "general.file_type": _NUMBER_BYTES}
_IMATRIX_KEYS_SET = {
    "quantize.imatrix.file": _MAX_STRING_BYTES,
    "quantize.imatrix.dataset": _MAX_STRING_BYTES,
    "quantize.imatrix.entries_count": _NUMBER_BYTES,
    "quantize.imatrix.chunks_count": _NUMBER_BYTES,
}
_KEYS_DROPPED = ("split.no", "split.count", "split.tensors.count")


class Rung(NamedTuple):
    """One size of a ladder, and where its recipe goes."""

    path: Path
    size_limit: int


@dataclass(frozen=True, kw_only=True)
class RecipeRequest:
    rungs: list[Rung]
    imatrix: LocalFile | None


def type_in(model: Model, name: str) -> GgmlType:
    """The model's type for a tensor of its source. The only one that it can lack is a head that it ties."""
    return (model.by_name.get(name) or model.by_name[EMBEDDING]).type


def possible_types(original: Tensor, own_type: GgmlType, *, has_importance: bool) -> list[GgmlType]:
    """The source's type, and the smaller ones whose blocks divide a row."""
    names = [*_TYPES, own_type.name] if own_type.name in _SPECIAL_TYPES else _TYPES
    allowed = [type_by_name(name) for name in names if has_importance or name not in NEED_IMATRIX]
    dividing = [kind for kind in allowed if original.shape[0] % kind.layout.n_weights == 0]
    limit = stored_bytes(original, original.type)
    return [*(kind for kind in dividing if stored_bytes(original, kind) < limit), original.type]


def stored_bytes(tensor: Tensor, ggml_type: GgmlType) -> int:
    """A tensor's size in the file, with its padding."""
    return _padded(tensor.n_weights // ggml_type.layout.n_weights * ggml_type.layout.n_bytes)


def file_bytes(source: Model, recipe: TensorTypes, *, has_imatrix: bool) -> int:
    """The size of llama-quantize's output. With an importance matrix, it may be up to 256 bytes less."""
    keys_set = _KEYS_SET | _IMATRIX_KEYS_SET if has_imatrix else _KEYS_SET
    copied = [entry for entry in source.shards[0].entries if entry.key not in (*keys_set, *_KEYS_DROPPED)]
    header_bytes = (
        _FIXED_HEADER_BYTES
        + sum(entry.end - entry.start for entry in copied)
        + sum(_KEY_BYTES + len(key) + value_bytes for key, value_bytes in keys_set.items())
        + sum(tensor.entry_end - tensor.entry_start for tensor in source.tensors)
    )
    return _padded(header_bytes) + sum(stored_bytes(t, recipe.get(t.name, t.type)) for t in source.tensors)


def patterns(recipe: TensorTypes) -> dict[str, str]:
    """An anchored regular expression for each name, and its type."""
    return {f"^{_escaped(name)}$": kind.name for name, kind in recipe.items()}


def recipe_text(recipe: TensorTypes) -> str:
    return "".join(f"{pattern}={kind.lower()}\n" for pattern, kind in patterns(recipe).items())


def quantize_command(source: Model, label: Label, recipe_path: Path, imatrix_path: Path | None) -> str:
    words = ["llama-quantize"]
    if is_quantized(source):
        words.append("--allow-requantize")
    if source.shards[0].alignment != DEFAULT_ALIGNMENT:
        # It copies this key but pads to its default, which gives a file that doesn't load.
        words += ["--override-kv", f"general.alignment=int:{DEFAULT_ALIGNMENT}"]
    if imatrix_path:
        words += ["--imatrix", str(imatrix_path)]
    words += [
        "--tensor-type-file",
        str(recipe_path),
        str(as_typed(source.name, source.paths[0])),
        str(_unused_name(recipe_path)),
    ]
    return system.command_line([*words, label.name])


def as_typed(name: str, path: Path) -> Path:
    """A file's path with no more folders than its user gave, unless the name was no path."""
    typed = expanded(name).parent / path.name
    return typed if typed.absolute() == path else path


def _unused_name(recipe_path: Path) -> Path:
    """A name that no file has, since llama-quantize overwrites its output without asking."""
    endings = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    paths = (recipe_path.with_name(f"{recipe_path.stem}{ending}.gguf") for ending in endings)
    return next(path for path in paths if path != recipe_path and not os.path.lexists(path))


def _escaped(name: str) -> str:
    """Escape a name for a recipe's file.

    llama-quantize splits its file at blanks and `=`, and lowers its case, so these go by their codes.
    """
    coded = re.sub(rb"[^a-z0-9_.]", lambda match: rb"\x%02x" % match[0][0], name.encode())
    return coded.decode().replace(".", r"\.")


def _padded(n_bytes: int) -> int:
    return n_bytes + -n_bytes % DEFAULT_ALIGNMENT
