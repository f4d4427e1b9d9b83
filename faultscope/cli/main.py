"""The `faultscope` command: finds the subcommand, and turns errors into messages and exit statuses."""

import logging
import os
import pkgutil
import sys

import click

from faultscope.errors import FaultscopeError
from faultscope.progress import log
from faultscope.report.text import Line, printable, show

# Each command's module is imported only when it runs, which keeps header commands quick.
_COMMANDS = {
    "demo": "demo:demo",
    "inspect": "layout:inspect",
    "locate": "layout:locate",
    "inject": "inject:inject",
    "eval": "evaluate:evaluate",
    "campaign": "campaign:campaign",
    "risk": "risk:risk",
    "fit-risk": "risk:fit_risk",
    "diff": "diff:diff",
    "bench": "bench:bench",
    "check": "check:check",
    "seal": "seal:seal",
    "repair": "seal:repair",
    "zoo": "zoo:zoo",
}
_FAILED = 2
_INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        place = _COMMANDS.get(cmd_name)
        return pkgutil.resolve_name(f"faultscope.cli.{place}") if place else None

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            # The reader has what it wanted. Python would complain again when it flushes at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(0)
        except (FaultscopeError, OSError) as error:
            show([Line(f"error: {error}", "red")], stderr=True)
            ctx.exit(_FAILED)
        except KeyboardInterrupt:
            show(["interrupted"], stderr=True)
            ctx.exit(_INTERRUPTED)
        except (click.ClickException, click.exceptions.Exit, click.Abort):
            raise
        except Exception:
            # Python's own status for this is 1, which here would mean "damage found".
            sys.excepthook(*sys.exc_info())
            ctx.exit(_FAILED)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        click.echo(printable(record.getMessage()), err=True)


_MESSAGES = _Messages()


@click.group("faultscope", cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="faultscope-gguf")
def main() -> None:
    """Map, flip, measure, compare and mend the bits of GGUF model files.

    MODEL is a path (any shard names its set) or hf:owner/repo/file.gguf. Exit status: 0 done, same or
    sound; 1 differences or damage found; 2 the job could not be done.
    """
    log.addHandler(_MESSAGES)
    log.setLevel(logging.INFO)
