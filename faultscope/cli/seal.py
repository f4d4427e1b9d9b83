from collections.abc import Sequence
from typing import Any

import click

from faultscope.base.errors import FormatError
from faultscope.cli.options import (
    FILE,
    all_option,
    command,
    emit,
    force_option,
    llama_cpp_option,
    quiet_option,
    sha256_option,
)
from faultscope.integrity import protect as api
from faultscope.integrity.batch import Batch
from faultscope.integrity.seal.geometry import DEFAULT_OVERHEAD_PERCENT
from faultscope.report.seal import repaired_lines, sealed_lines
from faultscope.report.text import counted

_models_argument = click.argument("models", metavar="MODEL...", nargs=-1, required=True, type=FILE)


def _one_or_all(models: Sequence[str]) -> str | Sequence[str]:
    return models[0] if len(models) == 1 else models


def _fail_for_refused(result: object, verb: str) -> None:
    if isinstance(result, Batch) and result.refused:
        raise FormatError(f"{counted(len(result.refused), 'file')} could not be {verb}.")


@command(
    "seal model.gguf", "seal model.gguf -o backup/model.seal --overhead 2", "seal models/", "seal ollama:"
)
@_models_argument
@click.option(
    "-o",
    "--output",
    type=FILE,
    metavar="FILE",
    help="The seal, or a folder for seals.  [default: MODEL.seal]",
)
@click.option(
    "--overhead",
    "overhead_percent",
    default=DEFAULT_OVERHEAD_PERCENT,
    show_default=True,
    metavar="PERCENT",
    help="The seal's size as a share of the model's. It may always take 64 KiB.",
)
@sha256_option
@click.option("--insist", is_flag=True, help="Seal a model even if it shows damage.")
@llama_cpp_option
@all_option
@quiet_option
@force_option
def seal(models: tuple[str, ...], everything: bool, quiet: bool, **options: Any) -> None:
    """Write a small sidecar that finds and mends later damage.

    It covers every byte of every shard. It guards against accidents, not against someone who can replace it.
    MODEL may be a folder, or `ollama:` for the whole store; models that match their seal then keep it.
    """
    result = api.seal(_one_or_all(models), **options)
    emit(result, sealed_lines(result, everything=everything, quiet=quiet))
    _fail_for_refused(result, "sealed")


@command(
    "repair model.gguf -o mended.gguf",
    "repair model.gguf --against hf:owner/repo/model.gguf --replace",
    "repair model.gguf --guess -o guessed.gguf",
    "repair ollama: --replace",
    "repair model.gguf --undo",
)
@_models_argument
@click.option(
    "--seal", type=FILE, metavar="FILE", help="The seal, or a folder of seals.  [default: MODEL.seal]"
)
@click.option(
    "--against", type=FILE, metavar="REF", help="Take the damaged parts from this intact copy or URL."
)
@click.option("--guess", is_flag=True, help="Undo the likely flips that check finds.")
@sha256_option
@click.option(
    "-o", "--output", type=FILE, metavar="COPY", help="For a shard set or several models, a folder."
)
@click.option("--replace", is_flag=True, help="Swap the verified copy in, and keep what it replaces.")
@click.option("--undo", is_flag=True, help="Put back what the last --replace took away.")
@click.option("--insist", is_flag=True, help="Take the seal's or the reference's bytes without evidence.")
@llama_cpp_option
@all_option
@quiet_option
@force_option
def repair(models: tuple[str, ...], everything: bool, quiet: bool, **options: Any) -> None:
    """Write a mended copy of a model, or replace the model by it.

    A model is replaced only on evidence that it is the damaged one, and not edited or another model.
    Otherwise nothing is written and the exit status is 2. It is 1 if damage remains in the result.
    """
    result = api.repair(_one_or_all(models), **options)
    if isinstance(result, Batch):
        damaged = any(one.still_damaged for one in result.models) and not result.refused
    else:
        damaged = result.still_damaged
    emit(result, repaired_lines(result, everything=everything, quiet=quiet), found=damaged)
    _fail_for_refused(result, "mended")
