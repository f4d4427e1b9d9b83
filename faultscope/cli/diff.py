from typing import Any

import click

from faultscope.api import diff as api
from faultscope.cli.options import (
    FILE,
    emit,
    engine_options,
    examples,
    force_option,
    given,
    html_option,
    json_option,
    probe_options,
)
from faultscope.report.diff import diff_lines


@click.command(
    epilog=examples(
        "diff ours.gguf theirs.gguf --html diff.html",
        "diff ours.gguf theirs.gguf --source model-F16.gguf --eval --bench",
        "diff hf:one/repo/model.gguf hf:other/repo/model.gguf --layout-only",
    )
)
@click.argument("a", type=FILE)
@click.argument("b", type=FILE)
@click.option("--layout-only", is_flag=True, help="Compare only the headers; A and B may then be URLs.")
@click.option(
    "--source", type=FILE, metavar="F16", help="Try the routes from this unquantized model to both."
)
@click.option("--eval", "evaluate", is_flag=True, help="Add perplexity, and the KL divergence of B from A.")
@click.option("--bench", is_flag=True, help="Add decode and prompt speed.")
@click.option("--all", "everything", is_flag=True, help="List every differing tensor, key and bit.")
@probe_options
@engine_options
@html_option
@force_option
@json_option
def diff(a: str, b: str, everything: bool, as_json: bool, **options: Any) -> None:
    """Say how two models differ and why.

    Exits with 0 if they are the same and 1 if they differ.
    """
    result = api.diff(a, b, **given(options))
    emit(result, diff_lines(result, everything=everything), as_json=as_json, found=not result.same)
