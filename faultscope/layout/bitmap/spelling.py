"""Telling a misspelt selector from one that this model merely lacks.

Among several values, one that matches nothing would go unnoticed. A selection may still name what only other
models have, since one selection can serve several.
"""

import difflib
import fnmatch
from collections.abc import Collection
from typing import TYPE_CHECKING

from faultscope.base.errors import InputError
from faultscope.layout.bitmap.roles import layer_of, role_of
from faultscope.layout.quants import LIVE_TYPES, BitClass

if TYPE_CHECKING:
    from faultscope.layout.bitmap.groups import Selection


def require_known_names(
    selection: "Selection", tensors: Collection[str], present: Collection[object]
) -> None:
    """`tensors` are the model's, and `present` are its roles, types and fields."""
    for glob in selection.tensors:
        if not fnmatch.filter(tensors, glob) and not fnmatch.filter(_standard_tensors(tensors), glob):
            raise _unknown("tensor", glob, tensors)
    for role in selection.roles:
        if role not in present and role not in (known := set(map(role_of, _standard_tensors(tensors)))):
            raise _unknown("role", role, known)
    for field in selection.fields:
        if field not in present and field not in (known := _standard_fields()):
            raise _unknown("field", field, known)
    for name in map(str.upper, selection.types):
        if name not in present and name not in (known := {each.name for each in LIVE_TYPES}):
            raise _unknown("type", name, known)
    for name in selection.classes:
        if name not in list(BitClass):
            raise _unknown("class", name, list(map(str, BitClass)))


def _standard_tensors(tensors: Collection[str]) -> list[str]:
    """The names that llama.cpp has for any architecture, in the layers that these tensors are in."""
    from gguf.constants import TENSOR_NAMES

    layers = {layer_of(name) or 0 for name in tensors} | {0}
    stems = {name.format(bid=layer, xid=0) for name in TENSOR_NAMES.values() for layer in layers}
    return [f"{stem}{suffix}" for stem in stems for suffix in (".weight", ".bias")]


def _standard_fields() -> set[str]:
    return {bit.field for each in LIVE_TYPES for bit in each.layout.bits}


def _unknown(what: str, name: str, known: Collection[str]) -> InputError:
    close = difflib.get_close_matches(name, known, 1)
    return InputError(f"No {what} is called {name!r}." + (f" Did you mean {close[0]}?" if close else ""))
