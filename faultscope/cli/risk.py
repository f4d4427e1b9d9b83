from typing import Any

import click

from faultscope.cli.options import (
    FILE,
    command,
    emit,
    engine_options,
    force_option,
    html_option,
    llama_cpp_option,
    probe_options,
)
from faultscope.report.risk import coefficient_lines, risk_lines
from faultscope.risk import predict as api


@command(
    "risk model.gguf --html risk.html",
    "risk model.gguf --bits addresses.txt --json",
    "risk model.gguf --coefficients mine.json",
)
@click.argument("model", type=FILE)
@click.option("--bits", type=FILE, metavar="FILE", help="Also score these addresses, one a line.")
@click.option("--coefficients", type=FILE, metavar="FILE", help="Use a fit made with fit-risk.")
@html_option
@force_option
@probe_options
@engine_options
def risk(model: str, **options: Any) -> None:
    """Predict every bit's risk from one clean pass."""
    result = api.predict_risk(model, **options)
    emit(result, risk_lines(result))


@command("fit-risk run.db other.db -o mine.json", name="fit-risk")
@click.argument("runs", metavar="RUN...", type=FILE, nargs=-1, required=True)
@click.option("-o", "--output", type=FILE, metavar="FILE", required=True, help="Where the coefficients go.")
@llama_cpp_option
@force_option
def fit_risk(runs: tuple[str, ...], output: str, force: bool) -> None:
    """Recalibrate risk on your own campaigns."""
    result = api.fit_risk(runs, output=output, force=force)
    emit(result, coefficient_lines(result))
