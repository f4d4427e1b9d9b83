"""How the public functions take their arguments: checked against their annotations, and as lists.

A range is part of the annotation, and the message is made from it: `Annotated[int, Meta(ge=2, le=64)]` is
"a whole number from 2 to 64". A `Meta` with a `description` is called that instead.
"""

import difflib
import functools
import inspect
import os
import re
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, ParamSpec, TypeVar

import msgspec

from faultscope.base.errors import InputError, option

P = ParamSpec("P")
T = TypeVar("T")

Count = Annotated[int, msgspec.Meta(ge=1)]
NonNegative = Annotated[int, msgspec.Meta(ge=0)]

MAX_RANGE = 1 << 16

_THOUSANDS = re.compile(r"(?<![\w:])[1-9]\d{0,2}(?:,\d{3})+(?!\d)", re.ASCII)
_WORDS: dict[object, str] = {
    int: "a whole number",
    float: "a number",
    str: "a string",
    bool: "True or False",
    os.PathLike: "a path",
    Callable: "a function",
}


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Refuse an argument that doesn't fit its annotation, and a keyword that has none."""
    parameters = inspect.signature(function).parameters
    hints: dict[str, Any] = {}
    for name, parameter in parameters.items():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            hints |= _field_hints(*typing.get_args(parameter.annotation))
        else:
            hints[name] = Any if parameter.annotation is parameter.empty else parameter.annotation

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> T:
        arguments = tuple(map(_plain, arguments))
        keywords = {name: _plain(value) for name, value in keywords.items()}
        if "chunks" in keywords and "windows" in hints and "windows" not in keywords:
            # llama-perplexity's word for them.
            keywords["windows"] = keywords.pop("chunks")
        for name, value in [*zip(parameters, arguments, strict=False), *keywords.items()]:
            if name not in hints:
                close = difflib.get_close_matches(name, hints, 1)
                advice = f". Did you mean {close[0]!r}?" if close else ""
                raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}{advice}")
            check_argument(name, value, hints[name])
        return function(*arguments, **keywords)

    return call


def check_argument(name: str, value: object, hint: Any) -> None:
    """Refuse one option's value as `checked` does, where what is allowed is known only at run time."""
    if not _fits(_plain(value), hint):
        raise InputError(f"{option(name)} takes {_described(hint)}, not {reprlib.repr(value)}.")


@functools.cache
def _field_hints(record_type: type) -> dict[str, Any]:
    return typing.get_type_hints(record_type, include_extras=True)


def given_among(options: Mapping[str, Any], *groups: type) -> dict[str, Any]:
    """Those keywords that belong to one of the groups, which are TypedDicts, and were given a value."""
    names = (name for group in groups for name in group.__annotations__)
    return {name: options[name] for name in names if options.get(name) is not None}


def as_list(given: T | Iterable[T] | None) -> list[T]:
    """Nothing, one value or several, as a list."""
    if given is None:
        return []
    if isinstance(given, Iterable) and not isinstance(given, str | bytes):
        return [_plain(item) for item in given]
    return [given]


def as_names(given: str | Iterable[str] | None) -> list[str]:
    """Names, from a list or from text such as `attn_q,attn_k`. A comma in a glob's brackets stays."""
    texts: list[str] = as_list(given)
    parts = (part.strip() for text in texts for part in re.split(r",(?![^\[]*\])", text))
    return [part for part in parts if part] or texts


def as_numbers(given: int | str | Iterable[int | str] | None, called: str) -> list[int]:
    """Whole numbers, from a list or from text such as `0-5,9`."""
    found: list[int] = []
    items: list[int | str] = as_list(given)
    for item in items:
        if not isinstance(item, str):
            found.append(item)
            continue
        refuse_thousands(item, called)
        for part in as_names(item):
            match = re.fullmatch(r"(\d{1,18})(?:\s*-\s*(\d{1,18}))?", part, re.ASCII)
            span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
            if not 0 < len(span) <= MAX_RANGE:
                raise InputError(
                    f"{called} takes numbers and rising ranges of up to {MAX_RANGE:,}, such as 0-5,9, "
                    f"not {part!r}."
                )
            found += span
    return found


def refuse_thousands(text: str, what: str) -> None:
    """Where commas separate numbers, 100,200 could be two of them or one."""
    if match := _THOUSANDS.search(text):
        raise InputError(
            f"In {what}, {match[0]} could be one number or a list. Write {match[0].replace(',', '')} for one "
            f'number, or "{match[0].replace(",", ", ")}" for a list.'
        )


def _plain(value: Any) -> Any:
    """numpy's scalars as Python's, also in a dict."""
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    return value.item() if getattr(value, "shape", None) == () else value


def _fits(value: Any, hint: Any) -> bool:
    """msgspec judges plain values. It takes no unions with paths and functions, so we split those."""
    kind, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (types.UnionType, typing.Union):
        return any(_fits(value, choice) for choice in inner)
    if kind in (Iterable, Sequence):
        if isinstance(value, list | tuple | set):
            return all(_fits(_plain(item), inner[0]) for item in value)
        # Looking would use up an iterator's items, and a lazy sequence may have billions.
        return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)
    if kind is Mapping and isinstance(value, Mapping):
        return all(_fits(key, inner[0]) and _fits(_plain(item), inner[1]) for key, item in value.items())
    if kind not in (int, float, str, bool, typing.Literal, Annotated, Any):
        return isinstance(value, kind)
    try:
        msgspec.convert(value, hint)
    except (msgspec.ValidationError, UnicodeError):
        return False
    return True


def _described(hint: Any) -> str:
    kind, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind in (types.UnionType, typing.Union):
        return ", or ".join(_described(choice) for choice in inner if choice is not types.NoneType)
    if kind is typing.Literal:
        return ", or ".join(map(repr, inner))
    if kind is Annotated:
        base, meta = inner
        return meta.description or f"{_described(base)} {_range_of(meta)}"
    if kind in (Iterable, Sequence):
        return f"a list in which each item is {_described(inner[0])}"
    if kind is Mapping:
        return f"a dict in which each key is {_described(inner[0])} and each value {_described(inner[1])}"
    return _WORDS.get(kind, f"a {kind.__name__}")


def _range_of(meta: msgspec.Meta) -> str:
    if meta.ge is not None and meta.le is not None:
        return f"from {meta.ge:,.16g} to {meta.le:,.16g}"
    bounds = {"of at least": meta.ge, "above": meta.gt, "of at most": meta.le, "below": meta.lt}
    limits = (f"{words} {bound:,.16g}" for words, bound in bounds.items() if bound is not None)
    return " and ".join(limits).replace("and of", "and")
