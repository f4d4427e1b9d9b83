"""Running a parsed template as llama.cpp does."""

from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from faultscope.layout.container.jinja import values
from faultscope.layout.container.jinja.syntax import SyntaxNode, TemplateError
from faultscope.layout.container.jinja.values import UNDEFINED, Namespace, is_true, printed, type_of

Variables = ChainMap[str, Any]


class UnknownFunctionError(TemplateError):
    def __init__(self, name: str) -> None:
        super().__init__(f"there is no function '{name}'")
        self.name = name


class _JumpError(TemplateError):
    """A `break` or a `continue` on the way to its loop."""


@dataclass(frozen=True)
class _Macro:
    parameters: Sequence[SyntaxNode]
    body: SyntaxNode
    home: Variables | None = None
    """Without one, it sees the variables of whoever calls it."""

    def run(self, scope: Variables, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """A default applies only to the parameters past the number of arguments, named or not."""
        inner = (self.home or scope).new_child()
        for at, (kind, name, *default) in enumerate(self.parameters):
            if at < len(arguments) + len(keywords):
                inner[name] = keywords.get(name, arguments[at] if at < len(arguments) else UNDEFINED)
            elif kind == "keyword":
                inner[name] = _evaluate(default[0], scope)
            else:
                raise TemplateError(f"a macro is called without its argument '{name}'")
        return _evaluate(self.body, inner)


def run(template: Sequence[SyntaxNode], variables: Mapping[str, Any]) -> str:
    return printed(_evaluate(("block", template), ChainMap(dict(variables), values.GLOBALS)))


def _evaluate(node: SyntaxNode, scope: Variables) -> Any:
    match node:
        case ("constant", value):
            return value
        case ("name", name):
            return scope.get(name, UNDEFINED)
        case ("block", nodes):
            return printed([_evaluate(each, scope) for each in nodes])
        case ("list" | "tuple" | "dict" as kind, nodes):
            return {"list": list, "tuple": tuple, "dict": dict}[kind](_evaluate(n, scope) for n in nodes)
        case ("if", test, then, otherwise):
            return _evaluate(then if is_true(_evaluate(test, scope)) else otherwise, scope)
        case ("only if", test, then):
            return _evaluate(then, scope) if is_true(_evaluate(test, scope)) else UNDEFINED
        case ("unary", "not", operand):
            return not is_true(_evaluate(operand, scope))
        case ("unary", sign, operand):
            return values.operate(sign, 0, _evaluate(operand, scope))
        case ("binary", "and" | "or" as word, left, right):
            value = _evaluate(left, scope)
            return value if is_true(value) == (word == "or") else _evaluate(right, scope)
        case ("binary", sign, left, right):
            return values.operate(sign, _evaluate(left, scope), _evaluate(right, scope))
        case ("attribute", whole, name):
            value = _evaluate(whole, scope)
            return values.method(value, name) or _item(value, name)
        case ("item", whole, key):
            return _item(_evaluate(whole, scope), _evaluate(key, scope))
        case ("slice", whole, bounds):
            return _slice(_evaluate(whole, scope), bounds, scope)
        case ("filter", operand, name, given):
            value, (arguments, keywords) = _evaluate(operand, scope), _arguments(given, scope)
            return values.filtered(value, name, *arguments, **keywords)
        case ("test", operand, name, given):
            return values.passes(_evaluate(operand, scope), name, *_arguments(given, scope)[0])
        case ("call", callee, given):
            return _call(callee, given, scope)
        case ("call block", call, parameters, body):
            return _evaluate(call, scope.new_child({"caller": _Macro(parameters, body, scope)}))
        case ("macro", parameters, body):
            return _Macro(parameters, body)
        case ("set", target, value):
            return _assign(target, _evaluate(value, scope), scope)
        case ("for", target, items, body, otherwise):
            return _loop(target, _items(target, items, scope), body, otherwise, scope)
        case ("jump", name):
            raise _JumpError(name)
    raise TemplateError(f"'{node[0]}' is out of place")


def _item(whole: Any, key: Any) -> Any:
    if key is UNDEFINED or whole is UNDEFINED:
        return UNDEFINED
    if isinstance(whole, dict) and key in whole:
        return whole[key]
    if isinstance(key, str):
        return values.method(whole, key) or UNDEFINED
    if not isinstance(whole, dict | list | tuple | str):
        raise TemplateError(f"{type_of(whole)} values have no items")
    if isinstance(whole, dict) or not isinstance(key, int):
        return UNDEFINED
    # A string can't be indexed from its end.
    return whole[key] if (0 if isinstance(whole, str) else -len(whole)) <= key < len(whole) else UNDEFINED


def _slice(whole: Any, bounds: Sequence[SyntaxNode | None], scope: Variables) -> Any:
    size = len(whole) if isinstance(whole, list | tuple | str) else 0
    step = _evaluate(bounds[2], scope) if bounds[2] else 1
    defaults = (size - 1, -1) if step < 0 else (0, size)
    ends = (_evaluate(end, scope) if end else other for end, other in zip(bounds, defaults, strict=False))
    return values.filtered(whole, "slice", *ends, step)


def _arguments(nodes: Sequence[SyntaxNode], scope: Variables) -> tuple[list[Any], dict[str, Any]]:
    arguments: list[Any] = []
    keywords: dict[str, Any] = {}
    for node in nodes:
        match node:
            case ("keyword", name, value):
                keywords[name] = _evaluate(value, scope)
            case ("**", value):
                keywords |= _evaluate(value, scope)
            case ("*", value):
                arguments += _evaluate(value, scope)
            case _:
                arguments.append(_evaluate(node, scope))
    return arguments, keywords


def _call(callee: SyntaxNode, given: Sequence[SyntaxNode], scope: Variables) -> Any:
    (arguments, keywords), function = _arguments(given, scope), _evaluate(callee, scope)
    if isinstance(function, _Macro):
        return function.run(scope, arguments, keywords)
    if callable(function):
        return function(*arguments, **keywords)
    if callee[0] == "attribute":
        raise TemplateError(
            f"there is no method '{callee[2]}' of {type_of(_evaluate(callee[1], scope))} values"
        )
    if callee[0] == "name":
        raise UnknownFunctionError(callee[1])
    raise TemplateError("it calls a value")


def _assign(target: SyntaxNode, value: Any, scope: Variables) -> None:
    match target:
        case ("name", name):
            scope[name] = value
        case ("tuple", names) if type_of(value) == "list" and len(value) == len(names):
            for name, part in zip(names, value, strict=True):
                if name[0] != "name":
                    raise TemplateError("values can be unpacked only into plain names")
                scope[name[1]] = part
        case ("attribute", whole, name) if isinstance(mapping := _evaluate(whole, scope), dict):
            mapping[name] = value
        case _:
            raise TemplateError(f"it can't set this {target[0]} to a value that is {type_of(value)}")


def _items(target: SyntaxNode, node: SyntaxNode, scope: Variables) -> list[Any]:
    """What a loop goes through, after its `if`."""
    test, node = node[1:] if node[0] == "only if" else (("constant", True), node)
    whole = _evaluate(node, scope)
    if isinstance(whole, dict):
        whole = list(whole if target[0] == "name" else whole.items())
    if type_of(whole) not in ("list", "undefined"):
        raise TemplateError(f"a for loop can't go through {type_of(whole)} values")
    kept = []
    for item in whole or ():
        _assign(target, item, inner := scope.new_child())
        if is_true(_evaluate(test, inner)):
            kept.append(item)
    return kept


def _loop(
    target: SyntaxNode,
    items: Sequence[Any],
    body: Sequence[SyntaxNode],
    otherwise: SyntaxNode,
    scope: Variables,
) -> str:
    """A jump drops what the blocks around it had written. `else` runs unless a pass reached its end."""
    written, finished_one, n = [], False, len(items)
    around = [UNDEFINED, *items, UNDEFINED]
    for at, item in enumerate(items):
        loop = Namespace(index=at + 1, index0=at, revindex=n - at, revindex0=n - at - 1, length=n)
        loop.update(first=at == 0, last=at == n - 1, previtem=around[at], nextitem=around[at + 2])
        _assign(target, item, inner := scope.new_child({"loop": loop}))
        try:
            for node in body:
                written.append(_evaluate(node, inner))
            finished_one = True
        except _JumpError as jump:
            if jump.args == ("break",):
                break
    return printed([written, "" if finished_one else _evaluate(otherwise, scope)])
