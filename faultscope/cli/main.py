"""The `faultscope` command: finds the subcommand, and turns errors into messages and exit statuses."""

import contextlib
import importlib.metadata
import logging
import pkgutil
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

import click

from faultscope.base.errors import BuildError, FaultscopeError, FunctionError
from faultscope.base.progress import log
from faultscope.base.system import system
from faultscope.cli.flags import use_flags_of, with_flags
from faultscope.cli.options import llama_cpp_option
from faultscope.layout.sources.base import without_secrets
from faultscope.llamacpp.builds import library_folder, proved
from faultscope.report.text import Line, discard, printable, show
from faultscope.report.version import version_lines

# Each command's module is imported only when it runs, which keeps header commands quick.
_JOBS = {
    "Get started": {"demo": "demo:demo", "zoo": "zoo:zoo"},
    "Find out what is wrong with a model": {
        "check": "check:check",
        "verify": "verify:verify",
        "inspect": "layout:inspect",
        "set-keys": "set_keys:set_keys",
    },
    "Protect and mend files": {"seal": "seal:seal", "repair": "seal:repair"},
    "Compare and publish quantized files": {
        "eval": "evaluate:evaluate",
        "diff": "diff:diff",
        "blame": "blame:blame",
        "bench": "bench:bench",
    },
    "Measure how fragile a model is": {
        "inject": "inject:inject",
        "locate": "layout:locate",
        "campaign": "campaign:campaign",
        "risk": "risk:risk",
        "fit-risk": "risk:fit_risk",
    },
}
_COMMANDS = {name: place for commands in _JOBS.values() for name, place in commands.items()}
_FAILED = 2
_SIGNALLED = 128


@contextlib.contextmanager
def _interrupting(received: list[int]) -> Iterator[None]:
    """Have Ctrl-C, `kill` and a closed terminal all raise KeyboardInterrupt, and add to `received`."""

    def interrupt(number: int, _: object) -> None:
        received.append(number)
        raise KeyboardInterrupt

    with contextlib.ExitStack() as restore:
        if threading.current_thread() is threading.main_thread():
            for number in system.STOP_SIGNALS:
                # A signal that is ignored, as under nohup, stays so.
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    restore.callback(signal.signal, number, signal.signal(number, interrupt))
        yield


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        place = _COMMANDS.get(cmd_name)
        return pkgutil.resolve_name(f"faultscope.cli.{place}") if place else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, _COMMANDS))
        for job, names in _JOBS.items():
            commands = {name: command for name in names if (command := self.get_command(ctx, name))}
            with formatter.section(job):
                formatter.write_dl(
                    [
                        (name.ljust(width), command.get_short_help_str(200))
                        for name, command in commands.items()
                    ]
                )

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, rest = super().resolve_command(ctx, args)
        if command:
            use_flags_of(command, rest)
        return name, command, rest

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _safe_usage_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        received: list[int] = []
        try:
            with _safe_usage_errors(), _interrupting(received):
                return super().invoke(ctx)
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except (Exception, KeyboardInterrupt) as error:
            # An interrupted import can raise any error in place of KeyboardInterrupt.
            if received or isinstance(error, KeyboardInterrupt):
                _tell("interrupted")
                ctx.exit(_SIGNALLED + (received[0] if received else signal.SIGINT))
            ctx.exit(_status_after(error))


def _status_after(error: Exception) -> int:
    if system.reader_has_left(error):
        # Rows were being streamed, and their reader has what it wanted.
        discard(sys.stdout)
        return 0
    if isinstance(error, FaultscopeError | OSError):
        message = f"error: {without_secrets(str(error))}"
        lines = message.splitlines() if isinstance(error, FunctionError) else [with_flags(message)]
        _tell(*(Line(line, "red") for line in lines))
        _tell(*(with_flags(without_secrets(note)) for note in getattr(error, "__notes__", ())))
    else:
        # Python's own status for this is 1, which here would mean "damage found".
        sys.excepthook(type(error), error, error.__traceback__)
    return _FAILED


def _tell(*lines: str | Line) -> None:
    """A terminal that has gone away doesn't change the exit status."""
    with contextlib.suppress(OSError):
        show(lines, stderr=True)


@contextlib.contextmanager
def _safe_usage_errors() -> Iterator[None]:
    """click repeats arguments as they were typed."""
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        raise click.UsageError(printable(without_secrets(error.format_message())), error.ctx) from None


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        _tell(with_flags(record.getMessage()))


_MESSAGES = _Messages()


def _show_version(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if not wanted:
        return
    show([f"faultscope, version {importlib.metadata.version('faultscope-gguf')}"])
    try:
        show(version_lines(proved(), library_folder()))
    except BuildError as error:
        _tell(with_flags(f"error: {error}"))
        context.exit(_FAILED)
    context.exit()


@click.group("faultscope", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    callback=_show_version,
    expose_value=False,
    help="Show the version and the build of llama.cpp, and exit.",
)
@llama_cpp_option
def main() -> None:
    """Map, flip, measure, compare and mend the bits of GGUF model files.

    MODEL is a path (any shard names its set), hf:owner/repo/file.gguf, hf:owner/repo:QUANT or
    ollama:NAME:TAG. Exit status: 0 done, same or sound; 1 differences or damage found; 2 the job could not be
    done.
    """
    log.addHandler(_MESSAGES)
    log.setLevel(logging.INFO)
