"""What llama.cpp's engine can do with each type of value. A type's filters are also its methods."""

import datetime
import functools
import json
import math
import operator
import re
from collections.abc import Callable
from typing import Any, NoReturn

from faultscope.layout.container.jinja.syntax import SPACE, TemplateError

Function = Callable[..., Any]

# Some templates print the date, and a prompt must not depend on when it was rendered.
TODAY = datetime.datetime(2025, 1, 1)


class DeclinedError(TemplateError):
    """The template says that it doesn't support this conversation."""


class _Undefined:
    def __bool__(self) -> bool:
        return False


class Namespace(dict[Any, Any]):
    """A mapping without methods."""


UNDEFINED: Any = _Undefined()
_TYPES = {str: "string", int: "integer", float: "float", bool: "boolean", list: "list", tuple: "list"}
_TYPES |= {dict: "mapping", Namespace: "namespace", type(None): "none", _Undefined: "undefined"}
_NUMBERS = ("integer", "float")


def type_of(value: object) -> str:
    return _TYPES.get(type(value), "function")


def _typed(value: Any, *types: str) -> Any:
    if type_of(value) not in types:
        raise TemplateError(f"it takes only {' or '.join(types)} values, not {type_of(value)} ones")
    return value


def text_of(value: object) -> str:
    if type_of(value) in ("undefined", "function"):
        raise TemplateError(f"a value that is {type_of(value)} has no text")
    return re.sub(r"(?<=\d)0+$", "", f"{value:f}") if isinstance(value, float) else str(value)


def is_true(value: object) -> bool:
    if type_of(value) == "function":
        raise TemplateError("a method or a macro is neither true nor false")
    return bool(value)


def printed(value: object) -> str:
    """What `{{ value }}` writes: a list's items in a row, and nothing for none or a mapping."""
    if isinstance(value, list | tuple):
        return "".join(map(printed, value))
    return text_of(value) if isinstance(value, str | int | float) else ""


_ORDER: dict[str, Function] = {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge}
_ARITHMETIC: dict[str, Function] = {
    **_ORDER,
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": lambda a, b: a / b if b else math.inf,
    "//": operator.floordiv,
    "%": lambda a, b: type(a + b)(math.fmod(a, b)),
}


def operate(sign: str, left: Any, right: Any) -> Any:
    types = {type_of(left), type_of(right)}
    if sign in ("==", "!="):
        return (left == right) == (sign == "==")
    if sign in ("+", "~") and "string" in types:
        return "".join(text_of(side) for side in (left, right) if side is not None and side is not UNDEFINED)
    if sign in ("in", "not in") and (right is UNDEFINED or left is not UNDEFINED):
        if not type_of(left) == type_of(right) == "list":
            return _is_in(left, right) == (sign == "in")
    elif sign == "+" and types == {"list"}:
        return [*left, *right]
    elif (
        (sign in _ARITHMETIC and types.issubset(_NUMBERS))
        or (sign in _ORDER and types == {"string"})
        or (sign == "*" and types == {"string", "integer"})
    ):
        return _ARITHMETIC[sign](left, right)
    raise TemplateError(f"there is no operator '{sign}' between {type_of(left)} and {type_of(right)} values")


def _is_in(item: Any, whole: Any) -> bool:
    return whole is not UNDEFINED and item in _typed(whole, "list", "string", "mapping", "namespace")


def _compared(sign: str, left: Any, right: Any) -> bool:
    """Compare as tests and sorting do: a number with a string as text, and unlike values as false."""
    types = {type_of(left), type_of(right)}
    if "string" in types and types.issubset(("string", *_NUMBERS)):
        return bool(operate(sign, text_of(left), text_of(right)))
    return (types.issubset(_NUMBERS) or types == {"boolean"}) and bool(operate(sign, left, right))


def _has_type(*types: str) -> Function:
    return lambda value: type_of(value) in types


_SIGNS = {"eq": "==", "equalto": "==", "ne": "!=", "ge": ">="}
_SIGNS |= {"gt": ">", "greaterthan": ">", "lt": "<", "lessthan": "<"}
_TESTS: dict[str, Function] = {
    **{name: _has_type(name) for name in ("boolean", "string", "integer", "float", "none", "undefined")},
    **{name: functools.partial(_compared, sign) for name, sign in _SIGNS.items()},
    **dict.fromkeys(
        ("iterable", "sequence"), _has_type("mapping", "namespace", "list", "string", "undefined")
    ),
    "callable": _has_type("function"),
    "number": _has_type(*_NUMBERS),
    "mapping": _has_type("mapping", "namespace"),
    "defined": lambda value: value is not UNDEFINED,
    "true": lambda value: value is True,
    "false": lambda value: value is False,
    "odd": lambda value: _typed(value, "integer") % 2 == 1,
    "even": lambda value: _typed(value, "integer") % 2 == 0,
    "divisibleby": lambda value, by: _typed(value, "integer") % _typed(by, "integer") == 0,
    "lower": lambda value: not re.search("[A-Z]", value),
    "upper": lambda value: not re.search("[a-z]", value),
    "sameas": lambda value, other: value is other and value is not UNDEFINED,
    "in": _is_in,
    "test": lambda name: name in _TESTS,
}


def passes(value: Any, test: str, *arguments: Any) -> bool:
    if test not in _TESTS:
        raise TemplateError(f"there is no test '{test}'")
    return bool(_named(test, _TESTS[test], value, *arguments))


def _named(name: str, function: Function, /, *arguments: Any, **keywords: Any) -> Any:
    try:
        return function(*arguments, **keywords)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError):
        raise TemplateError(f"'{name}' does not take these arguments") from None
    except TemplateError as error:
        raise TemplateError(f"'{name}' fails: {error}") from None


def _to_json(
    value: Any,
    ensure_ascii: Any = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: Any = False,
    **_: Any,
) -> str:
    text = json.dumps(
        value,
        ensure_ascii=False,
        indent=indent if type(indent) is int else None,
        separators=separators or None,
        sort_keys=bool(sort_keys),
        default=lambda _: None,
    )
    if not ensure_ascii:
        return text
    return re.sub(r"[^\0-\x7f]+", lambda run: json.dumps(decoded(run[0]))[1:-1], text)


def decoded(text: str) -> str:
    return text.encode("latin-1", errors="replace").decode(errors="replace")


def _default(value: Any, other: Any, /, boolean: Any = False) -> Any:
    return other if value is None or value is UNDEFINED or (boolean and not value) else value


def _recased(change: Callable[[bytes], bytes]) -> Function:
    return lambda text: change(text.encode("latin-1")).decode("latin-1")


def _stripped(strip: Function) -> Function:
    return lambda text, chars=SPACE: strip(decoded(text), decoded(text_of(chars))).encode().decode("latin-1")


def _number(convert: Function, pattern: str) -> Function:
    """Read as much of a text as is a number."""
    return lambda text, default=0, base=10: convert(
        found[0] if (found := re.match(pattern, text)) else default
    )


def _replace(text: str, old: str, new: str, count: int = -1, /) -> str:
    if count > 0:
        raise TemplateError("it takes no count")
    return text.replace(old, new)


def _format(text: str, *arguments: Any, **_: Any) -> str:
    if re.search(r"\{(?!\})", text):
        raise TemplateError("it fills only plain {} placeholders")
    places = iter(range(len(text)))
    return re.sub(r"\{\}", lambda _: text_of(arguments[next(places)]), text)


def _indent(text: str, width: Any = 4, first: Any = False, blank: Any = False) -> str:
    margin = width if isinstance(width, str) else " " * width
    head, *lines = text.split("\n")
    lines = [margin + line if line or blank else line for line in lines]
    return "\n".join([margin + head if first else head, *lines])


def _part(item: Any, attribute: Any, default: Any = UNDEFINED) -> Any:
    """The item itself without an attribute. A dot in one is part of the key."""
    if attribute is UNDEFINED:
        return item
    if isinstance(item, list | tuple):
        return {str(index): part for index, part in enumerate(item)}.get(str(attribute), default)
    return item.get(attribute, default) if isinstance(item, dict) else default


def _select(keep: bool, items: Any, attribute: Any, *test: Any) -> list[Any]:
    if test and test[0] not in _TESTS:
        raise TemplateError(f"there is no test '{test[0]}'")
    parts = ((item, _part(item, attribute)) for item in items)
    return [item for item, part in parts if (passes(part, *test) if test else bool(part)) == keep]


def _map(items: Any, *filtering: Any, **keywords: Any) -> list[Any]:
    if filtering:
        return [filtered(item, *filtering, **keywords) for item in items]
    return [_part(item, keywords["attribute"], keywords.get("default", UNDEFINED)) for item in items]


def _sort(items: Any, reverse: Any = False, case_sensitive: Any = True, attribute: Any = UNDEFINED) -> Any:
    def order(a: Any, b: Any) -> int:
        return -_compared(">" if reverse else "<", _part(a, attribute), _part(b, attribute))

    return sorted(items, key=functools.cmp_to_key(order))


def _unique(items: Any, case_sensitive: Any = True, attribute: Any = UNDEFINED) -> list[Any]:
    parts = [_part(item, attribute) for item in items]
    return [
        item for at, item in enumerate(items) if not any(_compared("==", p, parts[at]) for p in parts[:at])
    ]


def _join(items: Any, d: Any = "", attribute: Any = UNDEFINED) -> str:
    return text_of(d).join(text_of(_typed(_part(item, attribute), "string", *_NUMBERS)) for item in items)


def _first(items: Any) -> Any:
    return items[0] if items else UNDEFINED


def _slice(value: Any, start: int, stop: int, step: int) -> Any:
    bounds = [_typed(bound, "integer") for bound in (start, stop, step)]
    return value[bounds[0] : None if step < 0 and stop == -1 else stop : step]


def _append(items: list[Any], item: Any) -> list[Any]:
    items.append(item)
    return items


def _giving(result: Callable[[], Any], names: str) -> dict[str, Function]:
    return dict.fromkeys(names.split(), lambda *_, **__: result())


_ANY: dict[str, Any] = {"default": _default, "tojson": _to_json, "string": str}
_SCALAR = _ANY | {"safe": str, "int": int, "float": float}
_NO_ITEMS = _giving(list, "items map reject rejectattr select selectattr unique")
_METHODS: dict[str, dict[str, Any]] = {
    "integer": _SCALAR | {"abs": abs},
    "float": _SCALAR | {"abs": abs},
    "boolean": _SCALAR,
    "none": _ANY | _NO_ITEMS | {"safe": str},
    "undefined": {
        "default": _default,
        **_NO_ITEMS,
        **_giving(list, "list reverse sort"),
        **_giving(str, "capitalize join lower replace safe string strip title truncate upper"),
        **_giving(int, "length sum wordcount"),
        **_giving(lambda: UNDEFINED, "first last max min"),
    },
    "string": {
        **_SCALAR,
        **{name: _recased(getattr(bytes, name)) for name in ("upper", "lower", "title", "capitalize")},
        **{name: _stripped(getattr(str, name)) for name in ("strip", "lstrip", "rstrip")},
        "length": len,
        "startswith": lambda text, start, *_: text.startswith(_typed(start, "string")),
        "endswith": lambda text, end, *_: text.endswith(_typed(end, "string")),
        "split": lambda text, at=" ", limit=-1, /: text.split(text_of(at), limit),
        "rsplit": lambda text, at=" ", limit=-1, /: text.rsplit(text_of(at), limit),
        "replace": _replace,
        "format": _format,
        "int": _number(int, r"\s*[-+]?\d+"),
        "float": _number(float, r"\s*[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"),
        "slice": _slice,
        "indent": _indent,
    },
    "list": {
        **_ANY,
        "list": list,
        "length": len,
        "first": _first,
        "last": lambda items: _first(items[-1:]),
        "reverse": lambda items: items[::-1],
        "slice": _slice,
        "select": lambda items, *test: _select(True, items, UNDEFINED, *test),
        "reject": lambda items, *test: _select(False, items, UNDEFINED, *test),
        "selectattr": functools.partial(_select, True),
        "rejectattr": functools.partial(_select, False),
        "sum": lambda items, attribute=UNDEFINED, start=0: sum((_part(x, attribute) for x in items), start),
        "min": lambda items, *how, **more: _first(_sort(items, False, *how, **more)),
        "max": lambda items, *how, **more: _first(_sort(items, True, *how, **more)),
        "join": _join,
        "map": _map,
        "sort": _sort,
        "unique": _unique,
        "append": _append,
        "pop": list.pop,
    },
    "mapping": {
        "tojson": _to_json,
        "string": str,
        "length": len,
        "list": list,
        "keys": list,
        "values": lambda mapping: list(mapping.values()),
        "items": lambda mapping: list(mapping.items()),
        "get": lambda mapping, key, other=None, /: mapping.get(_typed(key, "string"), other),
        "dictsort": lambda mapping, case_sensitive=True, by="key", reverse=False: dict(
            _sort(mapping.items(), reverse, attribute=int(by == "value"))
        ),
    },
}
_ALIASES = {"count": "length", "d": "default", "trim": "strip"}
_FOR_ANY_TEXT = ("capitalize", "lower", "replace", "strip", "title", "upper")


def method(value: Any, name: str) -> Function | None:
    function = _METHODS.get(type_of(value), {}).get(name)
    return functools.partial(_named, name, function, value) if function else None


def filtered(value: Any, name: str, /, *arguments: Any, **keywords: Any) -> Any:
    name = _ALIASES.get(name, name)
    if name in _FOR_ANY_TEXT and value is not UNDEFINED:
        value = text_of(value)
    if function := method(value, name):
        return function(*arguments, **keywords)
    raise TemplateError(f"there is no filter '{name}' for {type_of(value)} values")


def _decline(reason: str) -> NoReturn:
    raise DeclinedError(reason)


GLOBALS: dict[str, Any] = {
    **{spelt: value for value in (True, False, None) for spelt in (str(value), str(value).lower())},
    "raise_exception": _decline,
    "dict": dict,
    "namespace": Namespace,
    "strftime_now": TODAY.strftime,
    "range": lambda *bounds: list(range(*bounds)),
    "tojson": _to_json,
}
