"""From selectors, each one value, a list, or text with commas, to the bits that they name."""

import dataclasses
import difflib
import fnmatch
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypedDict

from faultscope.base.arguments import as_list, as_names, as_numbers
from faultscope.base.errors import InputError, option
from faultscope.layout.bitmap.groups import BitGroup, bit_groups
from faultscope.layout.bitmap.roles import layer_of, role_of
from faultscope.layout.container import Model
from faultscope.layout.quants import LIVE_TYPES, BitClass, GgmlType

Names = str | Iterable[str] | None
Numbers = int | str | Iterable[int | str] | None
"""Text may hold commas and ranges, such as `0-5,9`."""


class Selectors(TypedDict, total=False):
    """A bit must meet every selector that is given, by any of its values."""

    tensor: Names
    role: Names
    layer: Numbers
    type: Names
    field: Names
    field_bit: Numbers
    only: Names


@dataclass(frozen=True)
class Selection:
    """Which bits to draw from. A bit must meet every condition that is given, by any of its values."""

    tensors: tuple[str, ...] = ()
    """Globs over tensor names."""
    roles: tuple[str, ...] = ()
    layers: tuple[int, ...] = ()
    classes: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    fields: tuple[str, ...] = ()
    field_bits: tuple[int, ...] = ()
    """Bits of a field, counted from its lowest."""


def selection_of(given: Selectors) -> Selection:
    return Selection(
        tensors=_names_in(given, "tensor"),
        roles=_names_in(given, "role"),
        layers=numbers_in(given, "layer"),
        classes=tuple(name.lower() for name in _names_in(given, "only")),
        types=_names_in(given, "type"),
        fields=_names_in(given, "field"),
        field_bits=numbers_in(given, "field_bit"),
    )


def selected_values(selector: Any, called: str) -> list[Any]:
    """Left out, a selector selects everything. So an empty one must not pass for that."""
    values = as_list(selector)
    if selector is not None and not values:
        raise InputError(f"{called} is empty, so it selects nothing. To select all, leave it out.")
    return values


def numbers_in(given: Mapping[str, Any], name: str) -> tuple[int, ...]:
    return tuple(as_numbers(selected_values(given.get(name), option(name)), option(name)))


def _names_in(given: Mapping[str, Any], name: str) -> tuple[str, ...]:
    return tuple(as_names(selected_values(given.get(name), option(name))))


def select(model: Model, selection: Selection) -> list[BitGroup]:
    """The groups that a selection names. One that names nothing is an error that says what there is."""
    groups = list(bit_groups(model))
    roles_and_types = {group.role for group in groups} | {tensor.type.name for tensor in model.tensors}
    if selection.tensors:
        names = {name for glob in selection.tensors for name in fnmatch.filter(model.by_name, glob)}
        groups = [group for group in groups if group.tensor and group.tensor.name in names]
        if not groups:
            globs = ", ".join(selection.tensors)
            close = difflib.get_close_matches(selection.tensors[0], model.by_name, 3, cutoff=0)
            raise InputError(
                f"No tensor of {model.name} matches {globs}. The closest are {', '.join(close) or 'none'}, "
                "and `inspect --tensors` lists them all."
            )
    conditions: list[tuple[str, Sequence[object], Callable[[BitGroup], object]]] = [
        ("role", selection.roles, lambda group: group.role),
        ("layer", selection.layers, lambda group: group.layer),
        ("type", [name.upper() for name in selection.types], lambda g: g.tensor and g.tensor.type.name),
        ("field", selection.fields, lambda group: group.field),
        ("class", selection.classes, lambda group: group.bit_class),
    ]
    for what, wanted, value_of in conditions:
        present, allowed = dict.fromkeys(map(value_of, groups)), set(wanted)
        groups = [group for group in groups if not wanted or value_of(group) in allowed]
        if not groups:
            choices = ", ".join(str(value) for value in present if value is not None) or "none"
            tied = " The head is tied, so it is token_embd." if "output" in wanted and model.head_tied else ""
            raise InputError(
                f"No selected bit of {model.name} has the {what} {' or '.join(map(str, wanted[:8]))}. "
                f"The choices are: {choices}.{tied}"
            )
    require_known_names(selection, model.by_name, roles_and_types | {group.field for group in groups})
    return _with_field_bits(model, groups, set(selection.field_bits)) if selection.field_bits else groups


def _with_field_bits(model: Model, groups: list[BitGroup], wanted: set[int]) -> list[BitGroup]:
    kept = []
    present: defaultdict[str, set[int]] = defaultdict(set)
    for group in groups:
        if group.tensor and group.field:
            field_bits = _field_bits(group.tensor.type, group.tensor.big_endian)
            present[group.field].update(field_bits[position] for position in group.run.positions)
            if positions := tuple(p for p in group.run.positions if field_bits[p] in wanted):
                kept.append(
                    dataclasses.replace(group, run=dataclasses.replace(group.run, positions=positions))
                )
    if not kept:
        choices = ", ".join(f"{min(bits)} to {max(bits)} of {field}" for field, bits in present.items())
        raise InputError(
            f"No selected bit of {model.name} is bit {' or '.join(map(str, sorted(wanted)[:8]))} of its "
            f"field. The choices are: {choices or 'none'}."
        )
    return kept


@cache
def _field_bits(ggml_type: GgmlType, big_endian: bool) -> dict[int, int]:
    """By the position at which a bit is stored in its block."""
    layout = ggml_type.layout
    return {layout.position(at, big_endian=big_endian): bit.field_bit for at, bit in enumerate(layout.bits)}


def require_known_names(selection: Selection, tensors: Collection[str], present: Collection[object]) -> None:
    """Refuse a misspelt selector, which among several values would go unnoticed.

    A selection may still name what only other models have, since one can serve several. `tensors` are the
    model's, and `present` are its roles, types and fields.
    """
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
