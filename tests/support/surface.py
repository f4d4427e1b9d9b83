"""What programs and scripts can rely on, as plain data. `python -m tests.support.surface` prints it."""

import enum
import inspect
import json
import pkgutil
import typing

import click
import msgspec

import faultscope
from faultscope.cli.main import main

TAUGHT_IMPORTS = (
    "faultscope.campaign:estimate_rate",
    "faultscope.campaign:read_rows",
    "faultscope.zoo:build_file",
    "faultscope.api.zoo:zoo_build",
    "faultscope.api.bench:bench",
)


def surface():
    """One line for each name, argument, field of a result, member of an enum, and flag."""
    named = {name: getattr(faultscope, name) for name in faultscope.__all__}
    named |= {name: pkgutil.resolve_name(name) for name in TAUGHT_IMPORTS}
    lines = set(named)
    for name, thing in named.items():
        if inspect.isfunction(thing):
            lines |= set(_arguments(name, thing))
        elif issubclass(thing, Exception):
            lines |= {f"{name} is a {base.__name__}" for base in thing.__mro__[1:-2]}
        else:
            lines |= set(_fields(name, thing, ()))
    return sorted(lines | set(_flags("faultscope", main)))


def _arguments(name, function):
    for index, parameter in enumerate(inspect.signature(function).parameters.values()):
        if parameter.kind is parameter.VAR_KEYWORD:
            [options] = typing.get_args(parameter.annotation)
            for key in typing.get_type_hints(options):
                yield from (f"{name}({key}=)", f"{name}({key} is optional)")
            continue
        yield f"{name}({parameter.name}=)"
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
            yield f"{name}({index}: {parameter.name})"
        if parameter.default is not parameter.empty:
            yield f"{name}({parameter.name} is optional)"


def _fields(path, hint, above):
    """Records are known by the path that leads to them, so that private classes may be renamed."""
    for inner in typing.get_args(hint):
        yield from _fields(path, inner, above)
    if not isinstance(hint, type) or hint in above:
        return
    if issubclass(hint, enum.Enum):
        yield from (f"{path} = {member.value}" for member in hint)
    elif issubclass(hint, msgspec.Struct):
        for field in msgspec.structs.fields(hint):
            yield f"{path}.{field.encode_name}"
            yield from _fields(f"{path}.{field.encode_name}", field.type, (*above, hint))


def _flags(path, command):
    yield path
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            takes = "" if parameter.is_flag else " VALUE"
            yield from (f"{path} {flag}{takes}" for flag in (*parameter.opts, *parameter.secondary_opts))
    if isinstance(command, click.Group):
        for name in command.list_commands(None):
            yield from _flags(f"{path} {name}", command.get_command(None, name))


if __name__ == "__main__":
    print(json.dumps(surface(), indent=0))
