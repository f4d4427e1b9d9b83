"""The text of docs/reference/python.md: the names that people call, and the fields that they read."""

import ast
import inspect
import itertools
import re
import textwrap
import typing
from collections.abc import Iterable, Iterator

import faultscope
from faultscope.compare.records import Cause
from faultscope.integrity.findings import Checked
from faultscope.speed.records import ModelSpeed

_INTRODUCTION = """\
# Python API

This page is generated from the code by `python -m docs.reference`. The [guide](../guides/experiment.md) shows
the API in use, and the [glossary](glossary.md) defines the terms.

Each command is a function, and its options are keywords: `-o` is `output`, `--from` is `run`, `--eval` is
`evaluate`, and those in brackets are optional. It returns a frozen [msgspec](https://jcristharif.com/msgspec/)
record whose fields are the keys of the command's JSON. The names that `faultscope` exports, their arguments
and their results' fields keep working in later releases. Its modules are private.

The package is typed, so an editor shows the types that this page leaves out. llama.cpp runs in a subprocess
that never imports your script, so you need no `__main__` guard. Messages go to the logger `faultscope`.
"""
_CALLED = {
    "Files": ("open_model", "ModelFile", "check", "seal", "repair", "verify", "zoo_build"),
    "Quality and speed": ("evaluate", "diff", "blame", "bench"),
    "Faults": ("inject", "Session", "Defence", "predict_risk"),
    "Campaigns": ("campaign_run", "open_run", "CampaignResults", "FaultSet", "data_frame", "estimate_rate"),
}
# The other members of these classes serve the reports.
_MEMBERS = {
    "CampaignResults": ("models", "faults", "rate", "mean", "rows", "compare", "report", "write_page",
                        "write_figures", "markdown", "latex"),
    "FaultSet": ("where", "by", "rate", "mean", "quantiles", "ratio_to", "difference_from"),
}  # fmt: skip
_READ = (
    "Trial", "Injection", "TrialRow", "Rate", "Site", "CheckResult", Checked, "Finding", "Repaired",
    "Verification", "Discrepancy", "Evaluation", "Ranking", "Comparison", Cause, "Blame", ModelSpeed,
)  # fmt: skip


def api_reference() -> str:
    public = {name: getattr(faultscope, name) for name in sorted(faultscope.__all__)}
    sections = [_INTRODUCTION]
    for title, names in _CALLED.items():
        sections += [f"## {title}\n", *(_called(public.pop(name)) for name in names)]
    records = [public.pop(each) if isinstance(each, str) else each for each in _READ]
    functions = [public.pop(name) for name, thing in list(public.items()) if inspect.isfunction(thing)]
    errors = [public.pop(name) for name, thing in list(public.items()) if issubclass(thing, Exception)]
    sections += [
        "## Other functions\n",
        _table("Function", ((_signature(function), _summary(function)) for function in functions)),
        "## Results\n",
        *map(_record, records),
        "## Errors\n",
        "A fault that breaks a model is a result. A job that can't be done raises a `FaultscopeError`.\n",
        _table("Kind", ((error.__name__, _summary(error)) for error in errors)),
        "## Other types\n",
        _names(public) + ".\n",
    ]
    return "\n".join(sections)


def _tree(thing: typing.Any) -> typing.Any:
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(thing)))).body[0]


def _summary(thing: typing.Any) -> str:
    return (ast.get_docstring(_tree(thing)) or "").partition("\n\n")[0]


def _names(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in names), 110)


def _table(heading: str, rows: Iterable[tuple[str, str]]) -> str:
    def cell(text: str) -> str:
        return re.sub(r"\s+", " ", text).replace("|", r"\|")

    lines = "".join(f"| `{cell(name)}` | {cell(meaning)} |\n" for name, meaning in rows)
    return f"| {heading} | Meaning |\n| --- | --- |\n{lines}"


def _signature(function: typing.Any, name: str | None = None) -> str:
    """The arguments and their defaults, with a group of keywords spelled out, and the result's type."""
    tree, words = _tree(function), []
    if any("property" in ast.unparse(decorator) for decorator in tree.decorator_list):
        return tree.name
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD) and "*" not in "".join(words):
            words.append("*")
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            words.append(f"[{', '.join(typing.get_args(parameter.annotation)[0].__annotations__)}]")
        elif parameter.name != "self":
            default = ... if inspect.isfunction(parameter.default) else parameter.default
            words.append(str(parameter.replace(annotation=parameter.empty, default=default)))
    arguments = ", ".join(words).replace("*, **", "**").replace("=Ellipsis", "=...")
    returns = "" if name else " -> " + ast.unparse(tree.returns).replace("'", "")
    return f"{name or tree.name}({arguments}){returns}"


def _called(thing: typing.Any) -> str:
    parts = [f"### {thing.__name__}\n"]
    if inspect.isfunction(thing) or thing is faultscope.Session:
        called = _signature(thing) if inspect.isfunction(thing) else _signature(thing.__init__, "Session")
        parts.append(f"```text\n{textwrap.fill(called, 110, subsequent_indent='    ')}\n```\n")
    parts.append(f"{inspect.getdoc(thing)}\n")
    if inspect.isclass(thing):
        parts.append(_table("Member", _members(thing)))
    return "\n".join(parts)


def _members(thing: type) -> Iterator[tuple[str, str]]:
    for name, member in vars(thing).items():
        function = member.fget if isinstance(member, property) else getattr(member, "func", member)
        if inspect.isfunction(function) and name[0] != "_" and name in _MEMBERS.get(thing.__name__, [name]):
            yield _signature(function), inspect.getdoc(function) or ""


def _record(record: type) -> str:
    ours = [base for base in reversed(record.__mro__) if base.__module__.startswith("faultscope")]
    fields = dict(field for base in ours for field in _fields(base))
    explained = [(name, meaning) for name, meaning in fields.items() if meaning]
    parts = (_summary(record), f"Fields: {_names(fields)}.", explained and _table("Field", explained))
    return "\n".join(f"{part.rstrip()}\n" for part in (f"### {record.__name__}", *parts) if part)


def _fields(record: type) -> Iterator[tuple[str, str]]:
    for node, after in itertools.pairwise([*_tree(record).body, None]):
        if isinstance(node, ast.AnnAssign) and "ClassVar" not in ast.unparse(node.annotation):
            yield ast.unparse(node.target), after.value.value if isinstance(after, ast.Expr) else ""
