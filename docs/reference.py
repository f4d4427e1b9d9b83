"""Write docs/reference/cli.md and python.md from the code: python -m docs.reference"""

from collections.abc import Iterator
from pathlib import Path

import click

from docs.api_reference import api_reference
from faultscope.cli.main import main

PAGE = Path(__file__).with_name("reference") / "cli.md"
API_PAGE = PAGE.with_name("python.md")
_INTRODUCTION = """\
# Commands

This page is generated from `--help` by `python -m docs.reference`.
The [glossary](glossary.md) defines the terms.

With `--json` a command prints one strict JSON document, in which a number that is not finite is `null`.
Progress and messages go to standard error. Ctrl-C gives exit status 130.

For shell completion, add one of these lines to your shell's start-up file:

```sh
eval "$(_FAULTSCOPE_COMPLETE=bash_source faultscope)"   # bash
eval "$(_FAULTSCOPE_COMPLETE=zsh_source faultscope)"    # zsh
_FAULTSCOPE_COMPLETE=fish_source faultscope | source    # fish
```
"""


def contexts(command: click.Command = main, parent: click.Context | None = None) -> Iterator[click.Context]:
    context = click.Context(command, parent, command.name, terminal_width=100, **command.context_settings)
    yield context
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            yield from contexts(command.get_command(context, name), context)


def reference() -> str:
    sections = (f"\n## {context.command_path}\n\n```\n{context.get_help()}\n```\n" for context in contexts())
    return _INTRODUCTION + "".join(sections)


if __name__ == "__main__":
    PAGE.write_text(reference())
    API_PAGE.write_text(api_reference())
