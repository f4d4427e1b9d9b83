"""A message names an option as Python does: `gpu_layers`. The command line shows --gpu-layers."""

import os
import re
from collections.abc import Collection, Iterator

import click
import msgspec

# What a message quotes came from a user or a file, and so did a name that is part of a longer word or path.
_QUOTATION_OR_NAME = re.compile(
    r"""(?<!\w)(['"])(?:\\.|.)*?\1(?!\w)|(?<![^\s(])`(?P<name>\w+)`(?=[.,;:)]*(?:\s|$))"""
)
# The fields of results that hold our own sentences. All other text in a result is data.
_MESSAGE_FIELDS = {
    *("notes", "warnings", "message", "error", "reason", "detail", "unchecked"),
    *("advice", "origin", "proof", "proofs", "disproof"),
}
# Commands give advice on each other, as `check` does on `repair`.
_EVERYWHERE = {"model": "MODEL", "output": "-o", "llama_cpp": "--llama-cpp"}
_flags = dict(_EVERYWHERE)


def use_flags_of(command: click.Command, typed: Collection[str]) -> None:
    """Say which command runs. Of an option's long flags, the one that was `typed` is shown."""
    _flags.clear()
    _flags.update(_EVERYWHERE)
    for each in command.commands.values() if isinstance(command, click.Group) else [command]:
        for option in each.params:
            if isinstance(option, click.Option):
                as_typed = (flag for flag in option.opts if flag.startswith("--") and flag in typed)
                _flags[str(option.name)] = next(as_typed, option.opts[0])


def with_flags(message: str) -> str:
    """A message with the running command's flags in place of the names of its options."""
    return _QUOTATION_OR_NAME.sub(lambda match: _flags.get(match["name"], match[0]), message)


def reworded_messages(result: object) -> dict[str, str]:
    """The messages within a result that name an option, and how each is shown."""
    messages = _messages(msgspec.to_builtins(result, enc_hook=os.fspath, str_keys=True), field="")
    return {message: with_flags(message) for message in messages if "`" in message}


def _messages(value: object, field: str) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _messages(item, key)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _messages(item, field)
    elif isinstance(value, str) and field in _MESSAGE_FIELDS:
        yield value
