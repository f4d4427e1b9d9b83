"""Tensors that get a type of the user's choice: by globs, or by a file as llama-quantize takes it."""

import re
from collections.abc import Mapping
from fnmatch import fnmatchcase

from faultscope.base.errors import InputError
from faultscope.base.files import StrPath, read_text
from faultscope.base.progress import log
from faultscope.layout.container import Model
from faultscope.llamacpp.recipe import quantizable_names
from faultscope.zoo.recipe import DEFAULT_OVERRIDES, Recipe, matrix_type

MAX_PATTERNS = 1 << 14

_LIKE_FFN_UP = ("up_exps.weight", ".ssm_in.weight")


def read_tensor_type_file(path: StrPath) -> dict[str, str]:
    """Regular expressions and their types, read as llama-quantize reads them."""
    items = read_text(path).split()
    if not 1 <= len(items) <= MAX_PATTERNS:
        raise InputError(
            f"{path} has {len(items):,} entries. It needs 1 to {MAX_PATTERNS:,}, each REGEX=TYPE."
        )
    types: dict[str, str] = {}
    for item in items:
        pattern, _, type_name = item.lower().partition("=")
        where = f"{path}: {item[:200]!r}"
        if not pattern or not type_name:
            raise InputError(
                f"{where} is not REGEX=TYPE, such as ffn_down=q6_k. Entries are separated by spaces or lines."
            )
        if "[:" in pattern:
            raise InputError(f"{where} has a named class of characters. Write it out, such as [0-9].")
        try:
            re.compile(pattern)
            types.setdefault(pattern, matrix_type(type_name))
        except (re.error, OverflowError, RecursionError) as error:
            raise InputError(
                f"{where} is no regular expression: {error}. For any text, write .* there."
            ) from None
        except InputError as error:
            raise InputError(f"{where}: {error}") from None
    return types


def chosen_types(source: Model, recipe: Recipe) -> dict[str, str]:
    """The type of each matrix that a pattern names. The first match holds, and globs come first."""
    if not recipe.tensor_types and not recipe.tensor_type_file:
        return {}
    matrices = sorted(quantizable_names(source))
    chosen: dict[str, str] = {}
    for glob, kind in recipe.tensor_types.items():
        matched = [name for name in matrices if fnmatchcase(name, glob)]
        if not matched and recipe.tensor_types == DEFAULT_OVERRIDES:
            # Experts and state-space layers name their matrices otherwise.
            matched = [name for name in matrices if name.endswith(_LIKE_FFN_UP)]
        if not matched:
            raise InputError(f"{glob!r} names no matrix of the model. Try one like '*.ffn_up.weight'.")
        chosen = dict.fromkeys(matched, kind) | chosen
    idle = []
    for pattern, kind in recipe.tensor_type_file.items():
        matched = list(filter(re.compile(pattern).search, matrices))
        chosen = dict.fromkeys(matched, kind) | chosen
        if not matched:
            idle.append(pattern)
    if idle and len(idle) == len(recipe.tensor_type_file):
        raise InputError(f"No pattern of the file, such as {idle[0]}, names a matrix of the model.")
    if idle:
        log.warning("%d of the file's patterns name no matrix, first %s", len(idle), idle[0])
    return chosen


def confirm_types(made: Model, chosen: Mapping[str, str], recipe: Recipe) -> None:
    """Check that the chosen tensors got their types.

    llama.cpp falls back to another type without complaint. A file's patterns may rely on that.
    """
    missed = [made.by_name[name] for name in chosen if made.by_name[name].type.name != chosen[name]]
    for tensor in missed:
        if any(fnmatchcase(tensor.name, glob) for glob in recipe.tensor_types):
            raise InputError(
                f"llama.cpp stores {tensor.name}, with rows of {tensor.shape[0]:,}, as {tensor.type.name} "
                f"and not as {chosen[tensor.name]}. "
                "Choose a type whose blocks divide its rows, or a narrower pattern."
            )
    if missed:
        first = missed[0]
        log.warning(
            "llama.cpp gave %d tensors another type than the file asks for, first %s: %s for %s",
            len(missed),
            first.name,
            first.type.name,
            chosen[first.name],
        )
