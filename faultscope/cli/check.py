from typing import Any

import click

from faultscope.base.errors import FormatError
from faultscope.cli.options import (
    FILE,
    all_option,
    command,
    emit,
    engine_options,
    probe_options,
    quiet_option,
    sha256_option,
)
from faultscope.integrity import check as api
from faultscope.report.check.summary import check_lines
from faultscope.report.text import counted


@command(
    "check model.gguf",
    "check models/ ollama: --quiet",
    "check model.gguf mmproj.gguf --strict --run",
    "check model.gguf --against intact.gguf",
    "check model.gguf --seal model.gguf.seal",
)
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, type=FILE)
@click.option("--against", type=FILE, metavar="REF", help="An intact copy: list the bits that differ.")
@click.option("--seal", type=FILE, metavar="PATH", help="A seal, or a folder of them: find any change.")
@sha256_option
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@click.option("--ignore", multiple=True, metavar="KIND", help="Drop this kind of warning or finding.")
@click.option("--run", is_flag=True, help="Also score a short probe, to catch garbage.")
@probe_options
@engine_options
@all_option
@quiet_option
def check(models: tuple[str, ...], everything: bool, quiet: bool, **options: Any) -> None:
    """Find damage and bad conversions in models, folders or stores.

    This finds files that llama.cpp won't load, zeroed pages and implausible values, and warns of wrong
    tokens, templates and experts. A model is sound if nothing is found, and verified if a digest, a seal or
    a reference also proves every byte. Exit status: 0 sound or verified, 1 damaged, changed or no longer
    protected, 2 a file could not be checked.
    """
    result = api.check(models, **options)
    refused = sum(model.verdict == "refused" for model in result.models)
    emit(
        result,
        check_lines(result, everything=everything, quiet=quiet),
        found=not result.sound and not refused,
    )
    if refused:
        raise FormatError(f"{counted(refused, 'file')} could not be checked.")
