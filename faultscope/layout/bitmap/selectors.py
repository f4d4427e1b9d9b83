"""Selectors as callers spell them: one value or a list, under the singular or the plural name."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from faultscope.base.arguments import as_names, as_numbers, either_spelling
from faultscope.layout.bitmap.groups import Selection

Names = str | Iterable[str] | None
Numbers = int | str | Iterable[int | str] | None
"""Text may hold commas and ranges, such as `0-5,9`."""


class Selectors(TypedDict, total=False):
    """A bit must meet every selector that is given, by any of its values."""

    tensor: Names
    tensors: Names
    role: Names
    roles: Names
    layer: Numbers
    layers: Numbers
    type: Names
    types: Names
    field: Names
    fields: Names
    field_bit: Numbers
    field_bits: Numbers
    only: Names


def selection_of(given: Selectors) -> Selection:
    return Selection(
        tensors=tuple(as_names(either_spelling(given, "tensor"))),
        roles=tuple(as_names(either_spelling(given, "role"))),
        layers=numbers_in(given, "layer"),
        classes=tuple(name.lower() for name in as_names(given.get("only"))),
        types=tuple(as_names(either_spelling(given, "type"))),
        fields=tuple(as_names(either_spelling(given, "field"))),
        field_bits=numbers_in(given, "field_bit"),
    )


def numbers_in(given: Mapping[str, Any], name: str) -> tuple[int, ...]:
    return tuple(as_numbers(either_spelling(given, name), name))
