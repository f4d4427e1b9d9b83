import io
import sys
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import click

from faultscope.base.arguments import as_list
from faultscope.base.errors import InputError
from faultscope.base.progress import log
from faultscope.base.system import system
from faultscope.campaign import commands as api
from faultscope.campaign.analysis.results import CampaignReport
from faultscope.campaign.options import SPEC_KEYS
from faultscope.campaign.spec import DEFAULT_TRIALS, GROUPINGS, PRECISION_TRIALS, SAMPLINGS
from faultscope.cli.options import (
    FILE,
    command,
    emit,
    examples,
    force_option,
    html_option,
    together,
    wants_json,
)
from faultscope.cli.running_options import selector_options, trial_options
from faultscope.engine.metrics.built_in import BUILT_IN
from faultscope.report.campaign.compare import comparison_lines
from faultscope.report.campaign.export import FORMATS, write_rows
from faultscope.report.campaign.plan import plan_lines
from faultscope.report.campaign.summary import precision_advice, report_lines, reports_lines
from faultscope.report.text import Lines

_collapse_option = click.option(
    "--collapse-ratio", type=float, metavar="X", help="The perplexity ratio that is a collapse.  [default: 2]"
)
_upset_option = click.option(
    "--upset-rate", type=float, metavar="FIT", help="Upsets per Mbit in 10^9 hours, for failures per year."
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
    click.option(
        "--by",
        type=click.Choice(GROUPINGS, case_sensitive=False),
        help="Share the trials equally among these.",
    ),
    click.option("--seed", type=int, metavar="S", help="[default: 0]"),
    click.option(
        "--sampling", type=click.Choice(SAMPLINGS, case_sensitive=False), help="[default: stratified]"
    ),
    click.option(
        "--screens/--no-screens", default=None, help="Use a census and screens.  [default: with --precision]"
    ),
    click.option(
        "--risk/--no-risk", default=None, help="Stratify by risk score.  [default: with --precision]"
    ),
    click.option("--coefficients", type=FILE, metavar="FILE", help="Score risk with a fit made by fit-risk."),
    selector_options,
    click.option(
        "--fault",
        multiple=True,
        metavar="MODEL",
        help="A fault model as in `inject`. Repeat it to compare several.  [default: flip]",
    ),
    click.option("--sweep", metavar="RATE,...", help="Sweep over these bit-error rates."),
    click.option("--defences/--no-defences", default=None, help="Score the defences too.  [default: on]"),
    click.option(
        "--metric",
        "metrics",
        multiple=True,
        metavar="NAME",
        help=f"Also record one of: {', '.join(BUILT_IN)}.",
    ),
    click.option("--generate", type=int, metavar="N", help="Also generate N tokens from a few prompts."),
    click.option("--prompt", "prompts", multiple=True, metavar="TEXT", help="A prompt to generate from."),
    _upset_option,
    trial_options,
    click.option("--workers", type=int, metavar="N", help="They share the cores.  [default: as many as fit]"),
    click.option("--cluster", metavar="local|ADDRESS", help="Run the workers on a Dask cluster."),
    click.option(
        "--force", is_flag=True, help="Start again. `run` keeps the results so far as RUN.replaced."
    ),
)


@click.group(
    epilog=examples("campaign run model.gguf --out run.db", "campaign report run.db --html run.html")
)
def campaign() -> None:
    """Inject many faults, and estimate rates that hold for the whole file."""


@command("campaign plan study.toml", "campaign plan model.gguf --trials 5000 --strata", group=campaign)
@click.option("--out", "-o", type=FILE, metavar="RUN", help="Keep the plan in a results file.")
@click.option("--strata", is_flag=True, help="List every stratum and thin cell.")
@_spec_options
def plan(source: tuple[str, ...], strata: bool, **options: Any) -> None:
    """Show strata, populations, thin cells and the expected time. No trial is run."""
    planned = api.campaign_plan(source, **options)
    emit(planned, plan_lines(planned, everything=strata))
    _fail_for_skipped(len(planned.failed))


@command(
    "campaign run study.toml --out study.db",
    "campaign run models/ zoo:gpt2/Q4_0 --out run.db --trials 2000",
    "campaign run model.gguf --out run.db --only scale_exponent --precision 0.05",
    "campaign run model.gguf --out sweep.db --sweep 1e-8,1e-7,1e-6 --trials 120",
    group=campaign,
)
@click.option("--out", "-o", type=FILE, metavar="RUN", required=True, help="The results file.")
@html_option
@click.option("--salvage", is_flag=True, help="If RUN is damaged, keep what is intact and redo the rest.")
@_spec_options
def run(source: tuple[str, ...], **options: Any) -> None:
    """Run a campaign. The same command again resumes it, and a larger --trials extends it.

    MODEL may also be a folder, a glob or zoo:NAME/QUANT. Options override the spec.
    """
    try:
        result = api.campaign_run(source, **options)
    except KeyboardInterrupt:
        log.info("The trials so far are kept in %s. The same command resumes the campaign.", options["out"])
        raise
    emit(result, chain(report_lines(result), _advice(result, source, options)))
    _fail_for_skipped(len(result.failed))


def _advice(result: CampaignReport, source: tuple[str, ...], options: dict[str, Any]) -> Lines:
    """After a budget of trials alone: the same campaign as a command that runs to a precision."""
    words = ["faultscope", "campaign", "run", *source]
    for flag in run.params:
        if flag.name in SPEC_KEYS.keys() - {"trials", "sampling", "risk", "screens"}:
            value = options.get(str(flag.name))
            if isinstance(value, bool):
                words += flag.opts if value else flag.secondary_opts
            else:
                words += [word for item in as_list(value) for word in (flag.opts[0], str(item))]
    out = Path(options["out"])
    words += ["--precision", "0.1", "--out", str(out.with_name(f"{out.stem}-precise{out.suffix}"))]
    # A spec's own budget would cap it.
    words += ["--trials", str(PRECISION_TRIALS)] if "trials" not in options and result.spec.trials else []
    return precision_advice(result, system.command_line(words))


def _fail_for_skipped(count: int) -> None:
    if count:
        raise InputError(f"{count:,} of the models could not be run. The others are done.")


@command(
    "campaign report run.db --html run.html",
    "campaign report run.db --upset-rate 25 --json",
    "campaign report q4.db q8.db --figures figures --latex tables.tex",
    group=campaign,
)
@click.argument("runs", type=FILE, metavar="RUN...", nargs=-1, required=True)
@html_option
@click.option("--figures", type=FILE, metavar="DIR", help="Also write each chart as SVG, PDF and CSV.")
@click.option("--markdown", type=FILE, metavar="FILE", help="Also write the tables for a paper, as Markdown.")
@click.option("--latex", type=FILE, metavar="FILE", help="The same, for LaTeX.")
@_collapse_option
@_upset_option
@force_option
def report(runs: tuple[str, ...], **options: Any) -> None:
    """Report a campaign's rates with their intervals, even while it runs."""
    result = api.campaign_report(runs, **options)
    emit(result, report_lines(result) if isinstance(result, CampaignReport) else reports_lines(result))


@command("campaign compare run.db", "campaign compare q4.db q8.db --on kl_mean --json", group=campaign)
@click.argument("runs", type=FILE, metavar="RUN...", nargs=-1, required=True)
@click.option("--on", metavar="NAME", help="An event or a value, such as failed or kl_mean.  [default: hard]")
@click.option("--all", "everything", is_flag=True, help="List every pair, however many.")
@_collapse_option
def compare(runs: tuple[str, ...], everything: bool, **options: Any) -> None:
    """Say which file, fault model or defence is safer, per flip and per device."""
    result = api.campaign_compare(runs, **options)
    emit(result, comparison_lines(result, everything=everything))


@command("campaign export run.db --format csv > trials.csv", group=campaign)
@click.argument("results", type=FILE, metavar="RUN")
@click.option("--format", type=click.Choice(FORMATS, case_sensitive=False), help="[default: jsonl]")
@click.option("--evidence", is_flag=True, help="Write the census, pools and plantings instead.")
@_collapse_option
def export(results: str, evidence: bool, format: str = "jsonl", **options: Any) -> None:
    """Write every trial, with its population weight, to standard output."""
    if evidence and options:
        raise click.UsageError("--evidence writes raw measurements, so it takes no --collapse-ratio.")
    rows = partial(api.campaign_evidence if evidence else api.campaign_export, results, **options)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    write_rows(rows, sys.stdout, format="json" if wants_json() else format)
    sys.stdout.flush()
