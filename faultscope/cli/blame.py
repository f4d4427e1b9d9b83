from typing import Any

import click

from faultscope.attribution import blame as api
from faultscope.cli.options import (
    FILE,
    command,
    emit,
    engine_options,
    force_option,
    html_option,
    probe_options,
)
from faultscope.report.blame import blame_lines


@command(
    "blame q4.gguf --source f16.gguf --html blame.html",
    "blame q4.gguf --source f16.gguf --suggest recipe.txt",
    "blame q4.gguf --source f16.gguf --suggest recipe.txt --size 3.5GB --size 4.2GB --imatrix im.gguf",
)
@click.argument("model", type=FILE)
@click.option("--source", type=FILE, metavar="F16", required=True, help="The file that MODEL was made from.")
@click.option("--suggest", type=FILE, metavar="FILE", help="Write a recipe for llama-quantize, and judge it.")
@click.option(
    "--size",
    metavar="BYTES",
    multiple=True,
    help="The recipe's largest size, such as 90MB. Repeat it for a recipe of each.  [default: MODEL's]",
)
@click.option("--imatrix", type=FILE, metavar="FILE", help="The importance matrix to build the recipe with.")
@click.option(
    "--budget",
    type=int,
    metavar="RUNS",
    help=f"The most runs for blame, and again for a recipe.  [default: {api.DEFAULT_BUDGET}]",
)
@click.option("--all", "everything", is_flag=True, help="List every tensor, layer and change of type.")
@probe_options
@engine_options
@html_option
@force_option
def blame(model: str, everything: bool, **options: Any) -> None:
    """Name the tensors that cause a file's drift, and suggest a better recipe."""
    result = api.blame(model, **options)
    emit(result, blame_lines(result, everything=everything))
