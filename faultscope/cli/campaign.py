import io
import sys
from collections.abc import Callable
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, get_args

import click

from faultscope.base.arguments import as_list
from faultscope.base.errors import InputError
from faultscope.base.progress import log
from faultscope.base.system import system
from faultscope.campaign import commands as api
from faultscope.campaign.analysis.results import CampaignReport
from faultscope.campaign.options import OPTIONS, TYPES, Option
from faultscope.campaign.spec import PRECISION_TRIALS
from faultscope.cli.options import (
    FILE,
    Choices,
    emit,
    examples,
    force_option,
    given,
    html_option,
    json_option,
    llama_cpp_option,
    together,
)
from faultscope.report.campaign.compare import comparison_lines
from faultscope.report.campaign.export import FORMATS, write_rows
from faultscope.report.campaign.plan import plan_lines
from faultscope.report.campaign.summary import precision_advice, report_lines
from faultscope.report.text import Lines


def _flag(name: str, option: Option) -> Callable[[Any], Any]:
    """The command line's form of a campaign's option."""
    assert option.flag
    flag, _, metavar = option.flag.partition(" ")
    accepted = get_args(TYPES[name])
    if "/" in flag:
        return click.option(flag, name, default=None, help=option.help)
    kind: Any = str if str in accepted else accepted[0]
    if option.choices:
        kind = (
            Choices(option.choices) if option.repeats else click.Choice(option.choices, case_sensitive=False)
        )
    elif metavar == "FILE":
        kind = FILE
    return click.option(
        flag, name, type=kind, metavar=metavar or None, multiple=option.repeats, help=option.help
    )


_collapse_option = click.option(
    "--collapse-ratio", type=float, metavar="X", help="The perplexity ratio that is a collapse.  [default: 2]"
)
_spec_options = together(
    click.argument("source", nargs=-1, required=True, type=FILE, metavar="SPEC.toml|MODEL..."),
    *(_flag(name, option) for name, option in OPTIONS.items() if option.flag),
    click.option("--cluster", metavar="local|ADDRESS", help="Run the workers on a Dask cluster."),
    click.option(
        "--force", is_flag=True, help="Start again. `run` keeps the results so far as RUN.replaced."
    ),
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
@llama_cpp_option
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
@html_option
@click.option("--salvage", is_flag=True, help="If RUN is damaged, keep what is sound and redo the rest.")
@llama_cpp_option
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
    emit(result, chain(report_lines(result), _advice(result, source, given(options))), as_json=as_json)
    _fail_for_skipped(len(result.failed))


def _advice(result: CampaignReport, source: tuple[str, ...], options: dict[str, Any]) -> Lines:
    """After a budget of trials alone: the same campaign as a command that runs to a precision."""
    words = ["faultscope", "campaign", "run", *source]
    for name, value in options.items():
        option = OPTIONS.get(name)
        if option and option.flag and name not in ("trials", "sampling", "risk", "screens"):
            flag = option.flag.partition(" ")[0]
            if isinstance(value, bool):
                words.append(flag.split("/")[0 if value else 1])
            else:
                words += [word for item in as_list(value) for word in (flag, str(item))]
    out = Path(options["out"])
    words += ["--precision", "0.1", "--out", str(out.with_name(f"{out.stem}-precise{out.suffix}"))]
    # A spec's own budget would cap it.
    words += ["--trials", str(PRECISION_TRIALS)] if "trials" not in options and result.spec.trials else []
    return precision_advice(result, system.command_line(words))


def _fail_for_skipped(count: int) -> None:
    if count:
        raise InputError(f"{count:,} of the models could not be run. The others are done.")


@campaign.command(
    epilog=examples("campaign report run.db --html run.html", "campaign report run.db --upset-rate 25 --json")
)
@click.argument("results", type=FILE, metavar="RUN")
@html_option
@click.option("--figures", type=FILE, metavar="DIR", help="Also write each chart as SVG, PDF and CSV.")
@_collapse_option
@_flag("upset_rate", OPTIONS["upset_rate"])
@force_option
@json_option
def report(results: str, as_json: bool, **options: Any) -> None:
    """Report a campaign's rates with their intervals, even while it runs."""
    result = api.campaign_report(results, **given(options))
    emit(result, report_lines(result), as_json=as_json)


@campaign.command(epilog=examples("campaign compare run.db", "campaign compare q4.db q8.db --json"))
@click.argument("runs", type=FILE, metavar="RUN...", nargs=-1, required=True)
@click.option("--all", "everything", is_flag=True, help="List every pair, however many.")
@_collapse_option
@json_option
def compare(runs: tuple[str, ...], everything: bool, as_json: bool, **options: Any) -> None:
    """Say which model is safer, per flip and per device."""
    result = api.campaign_compare(runs, **given(options))
    emit(result, comparison_lines(result, everything=everything), as_json=as_json)


@campaign.command(epilog=examples("campaign export run.db --format csv > trials.csv"))
@click.argument("results", type=FILE, metavar="RUN")
@click.option("--format", type=click.Choice(FORMATS, case_sensitive=False), help="[default: jsonl]")
@click.option("--evidence", is_flag=True, help="Write the census, pools and plantings instead.")
@_collapse_option
@json_option
def export(results: str, format: str | None, evidence: bool, as_json: bool, **options: Any) -> None:
    """Write every trial, with its population weight, to standard output."""
    if evidence and given(options):
        raise click.UsageError("--evidence writes raw measurements, so it takes no --collapse-ratio.")
    rows = partial(api.campaign_evidence if evidence else api.campaign_export, results, **given(options))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    write_rows(rows, sys.stdout, format="json" if as_json else format or "jsonl")
    sys.stdout.flush()
