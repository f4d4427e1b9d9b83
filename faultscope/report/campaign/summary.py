"""Campaigns in the terminal, and the wording that their page shares."""

from collections.abc import Sequence

from faultscope.campaign.analysis.results import (
    CampaignReport,
    CampaignReports,
    FailedModel,
    ModelReport,
    WorkerKind,
)
from faultscope.report.campaign.compare import comparison_lines
from faultscope.report.campaign.evidence import evidence_notes
from faultscope.report.campaign.rates import with_interval
from faultscope.report.campaign.tables import model_sections
from faultscope.report.text import Line, Lines, counted, headline, number, percent, section_lines
from faultscope.report.version import ran_on
from faultscope.stats.interval import Rate

_NOTABLE_LOUD_RATE = 0.05
_TIGHT = 0.1


def type_mix(model: ModelReport) -> str:
    total = sum(model.type_bytes.values())
    return ", ".join(f"{name} {percent(n_bytes / total, 2)}" for name, n_bytes in model.type_bytes.items())


def sample_words(report: CampaignReport, model: ModelReport) -> str:
    strata = "" if model.sweep or model.strata == 1 else f" in {model.strata:,} strata"
    reached = f"; precision {report.spec.precision:g} reached" if model.precision_reached else ""
    passes = f", {model.evidence.passes:,} passes in all," if model.evidence else ""
    return f"{counted(model.trials, 'trial')}{strata}{passes} over {model.population:,} bits{reached}"


def notes(model: ModelReport) -> list[str]:
    return [*model.notes, *(evidence_notes(model.evidence) if model.evidence else ())]


def worker_words(worker: WorkerKind) -> str:
    clean, floor = worker.baseline, worker.noise_floor
    width = f" in {clean.lanes} lanes" if clean.lanes > 1 else ""
    return (
        f"{counted(worker.trials, 'trial')} {ran_on(clean.backend, clean.llama_cpp)} "
        f"({clean.device}){width}: clean perplexity "
        f"{number(clean.ppl)}; noise floor {number(floor.kl_mean, 2)} nats of KL and "
        f"{percent(floor.ppl_change, 2)} of perplexity; deterministic; "
        f"ruinous control {worker.ruinous_control}"
    )


def blind_words(model: ModelReport) -> str | None:
    blind = model.blind_spots
    if blind is None:
        return None
    words = (
        f"The probe never reads {blind.embedding_rows_unused:,} of {blind.embedding_rows:,} embedding rows"
    )
    words += " as input (the tied head uses them all)" if model.head_tied else ""
    words += (
        f", and never routes to {blind.experts_unused:,} of {blind.experts:,} experts"
        if blind.experts
        else ""
    )
    return f"{words}. Faults there may do more harm on another text."


def half_words(rate: Rate) -> str:
    if rate.estimate is None:
        return "the rates tried don't pass the point where half the runs fail"
    return (
        f"half the runs fail at a bit-error rate of {rate.estimate:.2e} ({rate.low:.1e} to {rate.high:.1e})"
    )


def year_words(model: ModelReport, upset_rate: float | None) -> str | None:
    yearly = model.hard_failures_per_device_year
    if yearly is None:
        return None
    return (
        f"At {upset_rate:g} FIT per Mbit: {number(yearly.estimate)} hard failures per device-year "
        f"({number(yearly.low, 2)} to {number(yearly.high, 2)})."
    )


def reports_lines(reports: CampaignReports) -> Lines:
    yield from comparison_lines(reports.comparison)
    for report in reports.runs:
        yield ""
        yield Line(report.run, "dim")
        yield from report_lines(report, compared=False)


def report_lines(report: CampaignReport, *, compared: bool = True) -> Lines:
    if report.comparison and compared:
        yield from comparison_lines(report.comparison)
        yield ""
    for index, model in enumerate(report.models):
        if index:
            yield ""
        yield from _model_lines(report, model)
    if report.pending:
        yield f"Not started yet: {', '.join(report.pending)}"
    yield from failure_lines(report.failed)


def precision_advice(report: CampaignReport, command: str) -> Lines:
    rates = [model.hard_rate for model in report.models if model.hard_rate.estimate is not None]
    if not (report.spec.precision or report.spec.by) and not all(
        rate.has_precision(_TIGHT) for rate in rates
    ):
        yield ""
        yield "A budget of trials gives a wide interval. For the rate to within 10%, run:"
        yield f"  {command}"


def failure_lines(failed: Sequence[FailedModel]) -> Lines:
    for failure in failed:
        yield Line(f"{failure.name} could not be run: {failure.error}", "red")


def _model_lines(report: CampaignReport, model: ModelReport) -> Lines:
    if model.sweep and len(model.sweep.points) > 1:
        yield headline(f"{model.name}: {half_words(model.sweep.half_failure_rate)}")
    else:
        yield headline(
            f"{model.name}: hard failures per {model.drawn_from}: {with_interval(model.hard_rate)}"
        )
        # A file that never loads has no hard failures, which must not read as a safe one.
        if (model.loud_rate.estimate or 0) > max(model.hard_rate.estimate or 0, _NOTABLE_LOUD_RATE):
            yield Line(f"  refused, crashed or hung besides: {with_interval(model.loud_rate)}", "yellow")
    yield f"  {sample_words(report, model)}; 95% intervals"
    for note in notes(model):
        yield Line(f"  {note}", "yellow")
    if words := year_words(model, report.upset_rate):
        yield f"  {words}"
    yield from section_lines(model_sections(report.spec, model))
    if model.workers:
        yield ""
        yield from (Line(f"  {worker_words(worker)}", "dim") for worker in model.workers)
    if words := blind_words(model):
        yield Line(f"  {words}", "dim")
