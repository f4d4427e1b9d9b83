"""The text of docs/api-reference.md: each public name's signature or fields, with their docstrings."""

import ast
import enum
import inspect
import itertools
import re
import textwrap
import typing
from collections.abc import Iterator

import msgspec

import faultscope

_INTRODUCTION = """\
# API reference

This page is generated from the code by `python -m docs.reference`. [api.md](api.md) says what is promised,
and the [Python guide](python.md) shows it in use. A record that `faultscope` doesn't export is listed for
its fields alone.
"""


def api_reference() -> str:
    public = {name: getattr(faultscope, name) for name in sorted(faultscope.__all__)}
    functions = [thing for thing in public.values() if inspect.isfunction(thing)]
    classes = [
        thing for thing in public.values() if inspect.isclass(thing) and not issubclass(thing, Exception)
    ]
    records: dict[type, None] = {}
    for thing in classes:
        _gather(thing, records)
    sections = [
        _INTRODUCTION,
        "## Functions\n",
        *(_function(function, f"### {function.__name__}") for function in functions),
        "## Classes\n",
        *(_class(thing) for thing in classes if thing not in records),
        "## Records\n",
        *map(_record, sorted(records, key=lambda record: (record.__name__, record.__module__))),
    ]
    return "\n".join(sections)


def _gather(hint: object, records: dict[type, None]) -> None:
    for inner in typing.get_args(hint):
        _gather(inner, records)
    if isinstance(hint, type) and issubclass(hint, msgspec.Struct) and hint not in records:
        records[hint] = None
        for field in msgspec.structs.fields(hint):
            _gather(field.type, records)


def _tree(thing: typing.Any) -> typing.Any:
    """Annotations are shown as they are written, since each Python prints their objects differently."""
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(thing)))).body[0]


def _function(function: typing.Any, heading: str, name: str | None = None) -> str:
    tree = _tree(function)
    arguments = ast.unparse(tree.args).removeprefix("self").removeprefix(", ")
    returns = f" -> {ast.unparse(tree.returns)}" if tree.returns and not name else ""
    is_property = any("property" in ast.unparse(decorator) for decorator in tree.decorator_list)
    called = tree.name if is_property else f"{name or tree.name}({arguments})"
    signature = textwrap.fill(called + returns, 110, subsequent_indent="    ")
    if tree.args.kwarg and "Unpack" in ast.unparse(tree.args.kwarg):
        (group,) = typing.get_args(inspect.signature(function).parameters[tree.args.kwarg.arg].annotation)
        keywords = f"{tree.args.kwarg.arg}: {', '.join(group.__annotations__)}"
        signature += "\n\n" + textwrap.fill(keywords, 110, subsequent_indent="    ")
    return f"{heading}\n\n```text\n{signature}\n```\n\n{ast.get_docstring(tree) or ''}\n".rstrip() + "\n"


def _class(thing: type) -> str:
    if issubclass(thing, enum.Enum):
        return f"### {thing.__name__}\n\nA string: {', '.join(f'`{member.value}`' for member in thing)}.\n"
    parts = [f"### {thing.__name__}\n\n{inspect.getdoc(thing)}\n"]
    if thing is faultscope.Session:
        parts.append(_function(thing.__init__, "#### Opening one", thing.__name__))
    for name, member in vars(thing).items():
        if not name.startswith("_"):
            function = member.fget if isinstance(member, property) else getattr(member, "func", member)
            parts.append(_function(function, f"#### {thing.__name__}.{name}"))
    return "\n".join(parts)


def _record(record: type) -> str:
    ours = [base for base in reversed(record.__mro__) if base.__module__.startswith("faultscope")]
    rows = [row for base in ours for row in _fields(base)]
    about = ast.get_docstring(_tree(record))
    table = "| Field | Type | Meaning |\n|---|---|---|\n" + "".join(rows) if rows else ""
    return "\n".join(filter(None, (f"### {record.__name__}\n", about and f"{about}\n", table)))


def _fields(record: type) -> Iterator[str]:
    for node, after in itertools.pairwise([*_tree(record).body, None]):
        if isinstance(node, ast.AnnAssign) and "ClassVar" not in ast.unparse(node.annotation):
            meaning = after.value.value if isinstance(after, ast.Expr) else ""
            cells = (f"`{ast.unparse(node.target)}`", f"`{ast.unparse(node.annotation)}`", meaning)
            yield "| " + " | ".join(re.sub(r"\s+", " ", cell).replace("|", r"\|") for cell in cells) + " |\n"
