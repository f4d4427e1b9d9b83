"""Selectors as callers give them: one value, a list, or text with commas."""

from collections.abc import Iterable, Mapping
from typing import Any, TypedDict

from faultscope.base.arguments import as_list, as_names, as_numbers
from faultscope.base.errors import InputError, option
from faultscope.layout.bitmap.groups import Selection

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
