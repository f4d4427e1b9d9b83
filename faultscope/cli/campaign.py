import io
import sys
from typing import Any

import click

from faultscope.api import campaign as api
from faultscope.campaign.spec import DEFAULT_TRIALS, PRECISION_TRIALS, SAMPLINGS
from faultscope.cli.options import (
    BIT_CLASS,
    FILE,
    emit,
    engine_options,
    examples,
    force_option,
    given,
    html_option,
    json_option,
    probe_options,
    together,
)
from faultscope.errors import InputError
from faultscope.progress import log
from faultscope.report.campaign import report_lines
from faultscope.report.campaign_plan import plan_lines
from faultscope.report.export import FORMATS, write_rows


def _rates(_context: click.Context, _parameter: click.Parameter, text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise click.BadParameter(f"{text!r} is no list of rates such as 1e-8,1e-7,1e-6.") from None


_upset_option = click.option(
    "--upset-rate", type=float, metavar="FIT", help="Upsets per Mbit in 10^9 hours, for failures per year."
)
_collapse_option = click.option(
    "--collapse-ratio", type=float, metavar="X", help="The perplexity ratio that is a collapse.  [default: 2]"
)
_spec_options = together(
    click.argument("source", nargs=-1, required=True, type=FILE, metavar="SPEC.toml|MODEL..."),
    click.option(
        "--trials",
        type=int,
        metavar="N",
        help=f"Each model's total.  [default: {DEFAULT_TRIALS}, or {PRECISION_TRIALS} with --precision]",
    ),
    click.option(
        "--precision", type=float, metavar="P", help="Stop when the interval is within P times the estimate."
    ),
    click.option("--seed", type=int, metavar="S", help="[default: 0]"),
    click.option(
        "--sampling", type=click.Choice(SAMPLINGS, case_sensitive=False), help="[default: stratified]"
    ),
    click.option(
        "--risk/--no-risk", default=None, help="Stratify by risk score.  [default: with --precision]"
    ),
    click.option("--only", type=BIT_CLASS, multiple=True, metavar="CLASS", help="Only this class of bit."),
    click.option("--tensor", "tensors", multiple=True, metavar="GLOB", help="Only these tensors."),
    click.option("--role", "roles", multiple=True, metavar="ROLE", help="Only this role, such as ffn_down."),
    click.option("--layer", "layers", type=int, multiple=True, metavar="N", help="Only this layer."),
    click.option("--fault", metavar="MODEL", help="A fault model as in `inject`: burst:8.  [default: flip]"),
    click.option("--sweep", callback=_rates, metavar="RATE,...", help="Sweep over these bit-error rates."),
    click.option("--defences/--no-defences", default=None, help="Score the defences too.  [default: on]"),
    click.option("--generate", type=int, metavar="N", help="Also generate N tokens from a few prompts."),
    click.option("--prompt", "prompts", multiple=True, metavar="TEXT", help="A prompt to generate from."),
    _upset_option,
    probe_options,
    click.option("--windows", type=int, metavar="N", help="Windows of --tokens each.  [default: 1]"),
    engine_options,
    click.option("--kv-type", metavar="TYPE", help="The KV cache's type.  [default: f16]"),
    click.option("--workers", type=int, metavar="N", help="[default: as cores, memory and GPUs allow]"),
    click.option("--cluster", metavar="local|ADDRESS", help="Run the workers on a Dask cluster."),
    click.option("--force", is_flag=True, help="Start again, replacing what RUN holds."),
    json_option,
)


@click.group(
    epilog=examples("campaign run model.gguf --out run.db", "campaign report run.db --html run.html")
)
def campaign() -> None:
    """Inject many faults, and estimate rates that hold for the whole file."""


@campaign.command(
    epilog=examples("campaign plan study.toml", "campaign plan model.gguf --trials 5000 --strata")
)
@click.option("--out", "-o", type=FILE, metavar="RUN", help="Keep the plan in a results file.")
@click.option("--strata", is_flag=True, help="List every stratum and thin cell.")
@_spec_options
def plan(source: tuple[str, ...], strata: bool, as_json: bool, **options: Any) -> None:
    """Show strata, populations, thin cells and the expected time. Nothing is flipped."""
    planned = api.campaign_plan(source, **given(options))
    emit(planned, plan_lines(planned, everything=strata), as_json=as_json)
    _fail_for_skipped(len(planned.failed))


@campaign.command(
    epilog=examples(
        "campaign run study.toml --out study.db",
        "campaign run models/ zoo:gpt2/Q4_0 --out run.db --trials 2000",
        "campaign run model.gguf --out run.db --only scale_exponent --precision 0.05",
        "campaign run model.gguf --out sweep.db --sweep 1e-8,1e-7,1e-6 --trials 120",
    )
)
@click.option("--out", "-o", type=FILE, metavar="RUN", required=True, help="The results file.")
@_spec_options
def run(source: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Run a campaign. The same command again resumes it, and a larger --trials extends it.

    MODEL may also be a folder, a glob or zoo:NAME/QUANT. Options override the spec.
    """
    try:
        result = api.campaign_run(source, **given(options))
    except KeyboardInterrupt:
        log.info("The trials so far are kept in %s. The same command resumes the campaign.", options["out"])
        raise
    emit(result, report_lines(result), as_json=as_json)
    _fail_for_skipped(len(result.failed))


def _fail_for_skipped(count: int) -> None:
    if count:
        raise InputError(f"{count:,} of the models could not be run. The others are done.")


@campaign.command(
    epilog=examples("campaign report run.db --html run.html", "campaign report run.db --upset-rate 25 --json")
)
@click.argument("results", type=FILE, metavar="RUN")
@html_option
@_collapse_option
@_upset_option
@force_option
@json_option
def report(results: str, as_json: bool, **options: Any) -> None:
    """Report a campaign's rates with their intervals, even while it runs."""
    result = api.campaign_report(results, **given(options))
    emit(result, report_lines(result), as_json=as_json)


@campaign.command(epilog=examples("campaign export run.db --format csv > trials.csv"))
@click.argument("results", type=FILE, metavar="RUN")
@click.option("--format", type=click.Choice(FORMATS, case_sensitive=False), help="[default: jsonl]")
@_collapse_option
@json_option
def export(results: str, format: str | None, as_json: bool, **options: Any) -> None:
    """Write every trial, with its population weight, to standard output."""
    rows = api.campaign_export(results, **given(options))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    write_rows(rows, sys.stdout, format="json" if as_json else format or "jsonl")
    sys.stdout.flush()
