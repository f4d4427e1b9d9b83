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
from faultscope.cli.running_options import task_options
from faultscope.quality import evaluate as api
from faultscope.report.evaluate import evaluation_lines, ranking_lines
from faultscope.report.tasks import task_evaluation_lines


@command(
    "eval q4.gguf --against f16.gguf",
    "eval ours.gguf theirs.gguf --against f16.gguf --long",
    "eval q4.gguf --against f16.gguf --long --max-kl 0.1",
    "eval q4.gguf --against f16.gguf --text book.txt",
    "eval model.gguf --text book.txt --ctx 512 --windows 20",
    "eval q4.gguf --against f16.gguf --chat --max-kl 0.1",
    "eval q4.gguf q5.gguf --against f16.gguf --long --markdown card.md --html card.html",
    "eval model.gguf --tasks questions.jsonl --chat --min-accuracy 0.8",
    name="eval",
)
@click.argument("models", metavar="MODEL...", type=FILE, nargs=-1, required=True)
@click.option("--against", type=FILE, metavar="BASE", help="Also measure the divergence from this model.")
@probe_options
@click.option("--long", is_flag=True, help="Score 16 windows of 256 tokens, of a longer built-in text.")
@ctx_option
@click.option("--max-kl", type=float, metavar="X", help="Fail if the mean KL divergence is above X.")
@click.option("--max-ppl-ratio", type=float, metavar="X", help="Fail if the perplexity ratio is above X.")
@task_options
@click.option(
    "--min-accuracy", type=float, metavar="X", help="Fail if the share of right answers is below X."
)
@engine_options
@click.option("--markdown", type=FILE, metavar="FILE", help="Also write the table for a model card.")
@html_option
@force_option
def evaluate(models: tuple[str, ...], **options: Any) -> None:
    """Measure perplexity and KL divergence, and say which file is better.

    All of a --text is scored, in windows of 256 tokens, unless --tokens or --windows says otherwise.
    With --chat and no --tasks, the replies in conversations are scored: built-in ones, or a --text of
    JSON Lines with `messages`. Exits with 1 if a model fails --max-kl, --max-ppl-ratio or --min-accuracy.
    """
    if len(models) == 1 and "tasks" in options:
        answered = api.evaluate(models[0], tasks=options.pop("tasks"), **options)
        emit(answered, task_evaluation_lines(answered), found=not answered.passed)
    elif len(models) == 1:
        result = api.evaluate(models[0], **options)
        emit(result, evaluation_lines(result), found=not result.passed)
    else:
        ranking = api.evaluate(models, **options)
        emit(ranking, ranking_lines(ranking), found=not ranking.passed)
