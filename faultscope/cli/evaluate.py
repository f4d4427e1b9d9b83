from typing import Any

import click

from faultscope.api import evaluate as api
from faultscope.cli.options import FILE, emit, engine_options, examples, given, json_option, probe_options
from faultscope.report.evaluate import evaluation_lines


@click.command(
    "eval",
    epilog=examples(
        "eval q4.gguf --against f16.gguf", "eval model.gguf --text book.txt --ctx 512 --chunks 20"
    ),
)
@click.argument("model", type=FILE)
@click.option("--against", type=FILE, metavar="BASE", help="Also measure the divergence from this model.")
@probe_options
@click.option("--ctx", type=int, metavar="N", help="Follow llama-perplexity, with chunks of N tokens.")
@click.option("--chunks", type=int, metavar="K", help="With --ctx, stop after K chunks.")
@engine_options
@json_option
def evaluate(model: str, as_json: bool, **options: Any) -> None:
    """Measure perplexity, and KL divergence from another file."""
    result = api.evaluate(model, **given(options))
    emit(result, evaluation_lines(result), as_json=as_json)
