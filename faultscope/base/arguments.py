"""How the public functions take their arguments: checked by type, with one spelling for selectors."""

import difflib
import functools
import inspect
import numbers
import os
import re
import reprlib
import types
import typing
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, ParamSpec, TypeVar

from faultscope.base.errors import InputError, option

P = ParamSpec("P")
T = TypeVar("T")

MAX_RANGE = 1 << 16

# Each of these is also taken under its plural.
_SELECTORS = (
    *("tensor", "role", "layer", "type", "field", "field_bit", "block", "bit"),
    *("model", "quant", "variant", "prompt", "run", "metric", "defence"),
)
_OTHER_SPELLING = {name: f"{name}s" for name in _SELECTORS} | {f"{name}s": name for name in _SELECTORS}
# Left out, each of these selects everything. So an empty one must not pass for that.
_NARROWING = (
    *("tensor", "role", "layer", "type", "field", "field_bit", "block", "only"),
    *("position", "element", "value_bit", "step"),
)
_THOUSANDS = re.compile(r"(?<![\w:])[1-9]\d{0,2}(?:,\d{3})+(?!\d)", re.ASCII)
_WORDS: dict[object, str] = {
    int: "a whole number",
    float: "a number",
    str: "a string",
    bool: "True or False",
    os.PathLike: "a path",
    Callable: "a function",
    Mapping: "a dict",
}


def checked(function: Callable[P, T]) -> Callable[P, T]:
    """Refuse an argument that doesn't fit its annotation, and take a selector under its other spelling."""
    signature = inspect.signature(function)
    hints: dict[str, Any] = {}
    for name, parameter in signature.parameters.items():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            hints |= typing.get_type_hints(*typing.get_args(parameter.annotation))
        else:
            hints[name] = parameter.annotation

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> T:
        arguments = tuple(map(_plain, arguments))
        keywords = {name: _plain(value) for name, value in keywords.items()}
        if "chunks" in keywords and "windows" in hints and "windows" not in keywords:
            # llama-perplexity's word for them.
            keywords["windows"] = keywords.pop("chunks")
        for name, value in [*zip(signature.parameters, arguments, strict=False), *keywords.items()]:
            hint = hints.get(name, hints.get(_OTHER_SPELLING.get(name, name), Any))
            if not _fits(value, hint):
                raise InputError(f"`{name}` takes {_described(hint)}, not {reprlib.repr(value)}.")
        for name in list(keywords):
            if name not in hints and _OTHER_SPELLING.get(name) in hints:
                keywords[_OTHER_SPELLING[name]] = either_spelling(keywords, name)
                del keywords[name]
            elif name not in hints:
                close = difflib.get_close_matches(name, hints, 1)
                advice = f". Did you mean {close[0]!r}?" if close else ""
                raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}{advice}")
        for name in keywords:
            if name.removesuffix("s") in _NARROWING:
                keywords[name] = _not_empty(keywords[name], name)
        return function(*arguments, **keywords)

    return call


def _not_empty(selector: Any, name: str) -> Any:
    selector = list(selector) if isinstance(selector, Iterator) else selector
    if isinstance(selector, Sized) and not len(selector):
        raise InputError(f"{option(name)} is empty, so it selects nothing. To select all, leave it out.")
    return selector


def either_spelling(keywords: Mapping[str, Any], name: str) -> Any:
    """The value of a keyword that may have been given in the singular or the plural."""
    other = _OTHER_SPELLING.get(name, "")
    if keywords.get(name) is not None and keywords.get(other) is not None:
        raise InputError(f"`{name}` and `{other}` are one argument. Give it once.")
    return keywords.get(other) if keywords.get(name) is None else keywords[name]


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


def as_numbers(given: int | str | Iterable[int | str] | None, name: str) -> list[int]:
    """Whole numbers, from a list or from text such as `0-5,9`. `name` is the option's, for messages."""
    found: list[int] = []
    items: list[int | str] = as_list(given)
    for item in items:
        if not isinstance(item, str):
            found.append(item)
            continue
        refuse_thousands(item, option(name))
        for part in as_names(item):
            match = re.fullmatch(r"(\d{1,18})(?:\s*-\s*(\d{1,18}))?", part, re.ASCII)
            span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
            if not 0 < len(span) <= MAX_RANGE:
                raise InputError(
                    f"{option(name)} takes numbers and rising ranges of up to {MAX_RANGE:,}, such as 0-5,9, "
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
    """numpy's scalars as Python's."""
    return value.item() if getattr(value, "shape", None) == () else value


def _choices(hint: Any) -> tuple[Any, ...]:
    return typing.get_args(hint) if typing.get_origin(hint) in (types.UnionType, typing.Union) else (hint,)


def _fits(value: Any, hint: Any) -> bool:
    return any(_is_a(value, choice) for choice in _choices(hint))


def _is_a(value: Any, hint: Any) -> bool:
    kind, inner = typing.get_origin(hint) or hint, typing.get_args(hint)
    if kind is typing.Literal:
        return value in inner
    if kind in (Any, inspect.Parameter.empty) or not isinstance(kind, type):
        return True
    if kind is bool:
        return isinstance(value, int) and value in (0, 1)
    if kind in (int, float):
        wanted = numbers.Integral if kind is int else numbers.Real
        return not isinstance(value, bool) and isinstance(value, wanted)
    if _is_list(hint):
        if not isinstance(value, Iterable) or isinstance(value, str | bytes | Mapping):
            return False
        # Looking would use up an iterator's items, and a lazy sequence may have billions.
        return not isinstance(value, list | tuple | set) or all(
            _fits(_plain(item), inner[0]) for item in value
        )
    return isinstance(value, kind)


def _is_list(hint: Any) -> bool:
    kind = typing.get_origin(hint)
    return isinstance(kind, type) and issubclass(kind, Iterable) and not issubclass(kind, Mapping)


def _described(hint: Any) -> str:
    words: list[str] = []
    for choice in _choices(hint):
        kind = typing.get_origin(choice) or choice
        if kind is typing.Literal:
            words += map(repr, typing.get_args(choice))
        elif _is_list(choice):
            words.append(f"a list in which each item is {_described(typing.get_args(choice)[0])}")
        elif kind is not types.NoneType:
            words.append(_WORDS.get(kind, f"a {kind.__name__}"))
    return ", or ".join(words)
