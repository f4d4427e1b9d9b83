"""Options and output that several commands share."""

import json
import sys
from collections.abc import Callable, Iterable
from functools import cache, partial, wraps
from typing import Any, TypeVar

import click

from faultscope.base.errors import BuildError
from faultscope.cli.flags import reworded_messages, with_flags
from faultscope.llamacpp.builds import VARIABLE, using
from faultscope.report.jsonout import to_json
from faultscope.report.text import Line, show, write

F = TypeVar("F", bound=Callable[..., Any])

# A plain string, since it may be an `hf:` name, that shells complete as a file name.
FILE = click.Path(readable=False)


class Choices(click.Choice[str]):
    """It shows and completes the choices, but takes a list of them with commas, which the API checks."""

    def __init__(self, choices: Iterable[str]) -> None:
        super().__init__([str(choice) for choice in choices], case_sensitive=False)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return str(value)


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def examples(*commands: str) -> str:
    """An epilog that click leaves unwrapped."""
    return "\b\nExamples:\n" + "\n".join(f"  faultscope {command}" for command in commands)


def command(
    *shown: str, name: str | None = None, group: click.Group | None = None, legend: str = ""
) -> Callable[[Callable[..., None]], click.Command]:
    """Make a command that has --json, and whose help ends in a `legend` and the examples `shown`.

    Its function gets only the options that the user set, so that the API's defaults hold for the rest.
    """

    def decorate(function: Callable[..., None]) -> click.Command:
        @wraps(function)
        def run(as_json: bool, **options: Any) -> None:
            function(**{key: value for key, value in options.items() if value is not None and value != ()})

        made = (group or click).command(name, epilog=f"{legend}\n\n{examples(*shown)}".lstrip("\n"))(run)
        return click.option("--json", "as_json", is_flag=True, help="Print one JSON document instead.")(made)

    return decorate


def wants_json() -> bool:
    return bool(click.get_current_context().params["as_json"])


force_option = click.option("--force", is_flag=True, help="Replace an output that exists.")
quiet_option = click.option(
    "-q", "--quiet", is_flag=True, help="Print nothing when all is well, as for cron."
)
all_option = click.option("--all", "everything", is_flag=True, help="List everything, however much there is.")
sha256_option = click.option(
    "--sha256",
    multiple=True,
    metavar="HEX",
    help="The digest that the model should have; one for each shard.",
)
html_option = click.option("--html", type=FILE, metavar="FILE", help="Also write a page that opens offline.")

probe_options = together(
    click.option("--text", type=FILE, metavar="FILE", help="What to score.  [default: a built-in passage]"),
    click.option("--tokens", type=int, metavar="N", help="Tokens in a window of it.  [default: 128]"),
    click.option(
        "--windows", "--chunks", type=int, metavar="K", help="Windows, each decoded alone.  [default: 1]"
    ),
)
ctx_option = click.option(
    "--ctx",
    type=int,
    metavar="N",
    help="Follow llama-perplexity, with windows of N tokens. Unlike it, read CRLF as LF.",
)
threads_option = click.option(
    "--threads", type=int, metavar="N", help="Threads for llama.cpp.  [default: all cores]"
)


def _use_build(context: click.Context, _: click.Parameter, folder: str | None) -> None:
    try:
        context.with_resource(using(folder))
    except BuildError as error:
        raise click.UsageError(with_flags(str(error))) from None


llama_cpp_option = click.option(
    "--llama-cpp",
    type=FILE,
    metavar="DIR",
    callback=_use_build,
    expose_value=False,
    is_eager=True,
    help=f"The build of llama.cpp to run.  [default: ${VARIABLE}, or llama-cpp-python's]",
)
engine_options = together(
    threads_option,
    click.option("--gpu-layers", type=int, metavar="N", help="Layers on the GPU, -1 for all.  [default: 0]"),
    llama_cpp_option,
)


def emit(result: object, lines: Iterable[str | Line], *, found: bool = False) -> None:
    """Print a result in the form asked for. `found` means differences or damage, and exit status 1."""
    reworded = cache(partial(reworded_messages, result))

    def shown(text: str, spelled: Callable[[str], str] = str) -> str:
        if "`" in text:
            for message, with_flag in reworded().items():
                text = text.replace(spelled(message), spelled(with_flag))
        return text

    if wants_json():
        write(sys.stdout, shown(to_json(result), json.dumps) + "\n")
    else:
        show(Line(shown(line.text), line.style) if isinstance(line, Line) else shown(line) for line in lines)
    if found:
        raise click.exceptions.Exit(1)
