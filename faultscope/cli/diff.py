from typing import Any

import click

from faultscope.cli.options import (
    FILE,
    command,
    ctx_option,
    emit,
    engine_options,
    force_option,
    html_option,
    probe_options,
)
from faultscope.compare import diff as api
from faultscope.report.diff.summary import diff_lines


@command(
    "diff ours.gguf theirs.gguf --html diff.html",
    "diff ours.gguf theirs.gguf --source model-F16.gguf --eval --bench",
    "diff released.gguf candidate.gguf --fail-on tokenizer,chat_template,different_weights",
    "diff hf:one/repo/model.gguf hf:other/repo/model.gguf --layout-only",
)
@click.argument("a", type=FILE)
@click.argument("b", type=FILE)
@click.option("--layout-only", is_flag=True, help="Compare only the headers; A and B may then be URLs.")
@click.option(
    "--source", type=FILE, metavar="F16", help="Try the routes from this unquantized model to both."
)
@click.option(
    "--eval",
    "evaluate",
    is_flag=True,
    help="Add the KL divergence of B from A and, with --source, say which is better.",
)
@click.option(
    "--fail-on", metavar="KIND,...", multiple=True, help="Exit with 1 only for these kinds of cause."
)
@click.option("--bench", is_flag=True, help="Add decode and prompt speed.")
@click.option("--all", "everything", is_flag=True, help="List every differing tensor, key and bit.")
@probe_options
@ctx_option
@engine_options
@html_option
@force_option
def diff(a: str, b: str, everything: bool, **options: Any) -> None:
    """Say how two models differ and why.

    Exits with 0 if they are the same and 1 if they differ. With --fail-on, only a cause of those kinds, or
    a damaged file, gives 1.
    """
    result = api.diff(a, b, **options)
    found = not result.same if result.failed is None else bool(result.failed)
    emit(result, diff_lines(result, everything=everything), found=found)
