"""Campaigns in the terminal, and the wording that their page shares."""

from collections.abc import Sequence

from faultscope.campaign.analysis.results import (
    CampaignReport,
    DefenceScore,
    FailedModel,
    ModelReport,
    SweepPoint,
    WorkerKind,
    WorstFault,
)
from faultscope.report.campaign.compare import comparison_lines
from faultscope.report.campaign.evidence import evidence_lines, evidence_notes
from faultscope.report.campaign.rates import interval, point, with_interval
from faultscope.report.campaign.running import running_lines
from faultscope.report.text import Line, Lines, counted, headline, number, percent, size, table
from faultscope.stats.interval import Rate

DEFENCES = {
    "check_tensors": "llama.cpp --check-tensors",
    "max_exponent": "stored maximum exponent",
    "check": "faultscope check",
    "seal": "faultscope seal: notices",
    "seal_mend": "faultscope seal: mends",
}

_SHOWN_WORST = 3
_NOTABLE_LOUD_RATE = 0.05
_TIGHT = 0.1
_UNINFORMATIVE_WIDTH = 0.5


def ratio(value: float | None) -> str:
    return "over 1e+300" if value and value > 1e300 else number(value)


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


def divergence_words(model: ModelReport) -> str | None:
    token = model.generation.median_divergence if model.generation else None
    return (
        None if token is None else f"Half of those that diverge do so within {counted(token + 1, 'token')}."
    )


def fault_place(fault: WorstFault) -> str:
    if fault.site is None and fault.tensor is None:
        return f"{counted(fault.n_bits, 'bit')} across the file"
    bit = f"{fault.bit_class}{'' if fault.rank is None else f' bit {fault.rank}'}"
    more = "" if fault.n_bits <= 1 else f" ({counted(fault.n_bits, 'bit')})"
    return f"{fault.tensor or 'header'}, {bit}{more}"


def worker_words(worker: WorkerKind) -> str:
    clean, floor = worker.baseline, worker.noise_floor
    width = f" in {clean.lanes} lanes" if clean.lanes > 1 else ""
    return (
        f"{counted(worker.trials, 'trial')} on {clean.backend} ({clean.device}){width}: clean perplexity "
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


def quartile_words(quartiles: Sequence[float | None]) -> list[str]:
    return ["not finite" if value is None else ratio(value) for value in quartiles] or ["-"] * 3


def year_words(model: ModelReport, upset_rate: float | None) -> str | None:
    yearly = model.hard_failures_per_device_year
    if yearly is None:
        return None
    return (
        f"At {upset_rate:g} FIT per Mbit: {number(yearly.estimate)} hard failures per device-year "
        f"({number(yearly.low, 2)} to {number(yearly.high, 2)})."
    )


def report_lines(report: CampaignReport) -> Lines:
    if report.comparison:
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
            f"{model.name}: hard failures per {report.drawn_from}: {with_interval(model.hard_rate)}"
        )
        # A file that never loads has no hard failures, which must not read as a safe one.
        if (model.loud_rate.estimate or 0) > max(model.hard_rate.estimate or 0, _NOTABLE_LOUD_RATE):
            yield Line(f"  refused, crashed or hung besides: {with_interval(model.loud_rate)}", "yellow")
    yield f"  {sample_words(report, model)}; 95% intervals"
    for note in notes(model):
        yield Line(f"  {note}", "yellow")
    if words := year_words(model, report.upset_rate):
        yield f"  {words}"
    sections = (
        evidence_lines(model.evidence) if model.evidence else (),
        _group_lines(model, report.spec.by),
        _sweep_lines(model),
        _class_lines(model),
        _bit_lines(model),
        running_lines(model),
        _defence_lines(model),
        _generation_lines(model),
        _metric_lines(model),
        _worst_lines(model),
    )
    for section in sections:
        if lines := list(section):
            yield from ("", *lines)
    if model.workers:
        yield ""
        yield from (Line(f"  {worker_words(worker)}", "dim") for worker in model.workers)
    if words := blind_words(model):
        yield Line(f"  {words}", "dim")


def _group_lines(model: ModelReport, by: str | None) -> Lines:
    if by:
        rows = (
            (
                name,
                f"{group.population:,}",
                f"{group.hard_rate.trials:,}",
                point(group.hard_rate),
                interval(group.hard_rate),
                percent(group.degraded_rate.estimate, 2),
            )
            for name, group in model.groups.items()
        )
        yield from table((by, "bits", "trials", "hard", "95% interval", "degraded"), rows)


def _class_lines(model: ModelReport) -> Lines:
    if model.classes:
        yield from table(
            ("class", "of bits", "trials", "hard", "95% interval", "degraded", "loud"),
            (
                (
                    name,
                    percent(found.population / model.population, 2),
                    f"{found.hard_rate.trials:,}",
                    point(found.hard_rate),
                    interval(found.hard_rate),
                    percent(found.degraded_rate.estimate, 2),
                    percent(found.loud_rate.estimate, 2),
                )
                for name, found in model.classes.items()
            ),
        )


def _bit_lines(model: ModelReport) -> Lines:
    rows = [
        (f"{name} bit {bit}", f"{rate.trials:,}", point(rate), interval(rate))
        for name, found in model.classes.items()
        for bit, rate in reversed(found.by_bit.items())
        # A run with screens has few single trials, and most of its rates by bit would say nothing.
        if rate.events and not (model.evidence and rate.high - rate.low > _UNINFORMATIVE_WIDTH)
    ]
    if rows:
        title = "bits with hard failures in single trials" if model.evidence else "bits with hard failures"
        yield from table((title, "trials", "hard", "95% interval"), rows)


def _sweep_lines(model: ModelReport) -> Lines:
    if model.sweep:
        yield from table(
            ("bit-error rate", "flips", "runs", "failed", "95% interval", "loud", "median perplexity ratio"),
            (
                (
                    f"{at.error_rate:g}",
                    number(at.expected_flips),
                    f"{at.failure_rate.trials:,}",
                    point(at.failure_rate),
                    interval(at.failure_rate),
                    percent(at.loud_rate.estimate, 2),
                    quartile_words(at.ppl_ratio_quartiles)[1],
                )
                for at in model.sweep.points
            ),
        )


def defence_tables(model: ModelReport) -> dict[str, dict[str, DefenceScore]]:
    """Over all the faults, and over scale exponents, which is what the published check is meant for."""
    tables = {"defence": model.defences}
    if model.sweep and len(model.sweep.points) > 1:
        tables = {f"defence at {at.error_rate:g}": at.defences for at in model.sweep.points}
    if len(model.classes) > 1 and (exponents := model.classes.get("scale_exponent")):
        tables["among scale exponents"] = exponents.defences
    return {title: scores for title, scores in tables.items() if scores and model.trials}


def _defence_lines(model: ModelReport) -> Lines:
    for index, (title, scores) in enumerate(defence_tables(model).items()):
        if index:
            yield ""
        rows = (
            (
                DEFENCES.get(name, name),
                with_interval(s.recall),
                with_interval(s.harmless_alarms),
                size(s.overhead_bytes),
            )
            for name, s in scores.items()
        )
        yield from table((title, "hard failures caught", "alarms on harmless faults", "overhead"), rows)


def _by_error_rate(model: ModelReport) -> dict[str, ModelReport | SweepPoint]:
    """A sweep has figures for each of its rates, and none over all of them. The keys end a table's title."""
    if model.sweep and len(model.sweep.points) > 1:
        return {f" at {at.error_rate:g}": at for at in model.sweep.points}
    return {"": model}


def generation_tables(model: ModelReport) -> dict[str, dict[str, Rate]]:
    return {
        f"a greedy continuation{where}": {
            "diverges from the clean text": found.diverged,
            "diverges beyond the noise floor": found.beyond_floor,
            "is empty": found.empty,
            "loops": found.loops,
            "is empty or loops, yet no hard failure": found.missed_by_probe,
        }
        for where, part in _by_error_rate(model).items()
        if (found := part.generation)
    }


def _generation_lines(model: ModelReport) -> Lines:
    for index, (title, rates) in enumerate(generation_tables(model).items()):
        if index:
            yield ""
        rows = ((what, point(rate), interval(rate)) for what, rate in rates.items())
        yield from table((title, "rate", "95% interval"), rows)
    if words := divergence_words(model):
        yield f"  {words}"


def metric_rows(model: ModelReport) -> list[tuple[str, str, str, str]]:
    """For each reading: its name, its trials, its rate or mean, and the interval."""
    rows = []
    for where, part in _by_error_rate(model).items():
        for metric, found in part.metrics.items():
            has_section = {"generation": part.generation, "tasks": model.tasks, "range": model.range_defence}
            if has_section.get(metric):
                continue
            for name, rate in found.events.items():
                rows.append((f"{metric}.{name}{where}", f"{rate.trials:,}", point(rate), interval(rate)))
            for name, mean in found.values.items():
                span = "" if mean.low is None else f"{number(mean.low)} to {number(mean.high)}"
                partly = (
                    f", in the {percent(mean.share)} of faults that have one" if mean.share < 0.9995 else ""
                )
                rows.append(
                    (f"{metric}.{name}{where}{partly}", f"{mean.trials:,}", number(mean.estimate), span)
                )
    return rows


def _metric_lines(model: ModelReport) -> Lines:
    if rows := metric_rows(model):
        yield from table(("metric", "trials", "rate or mean", "95% interval"), rows)


def _worst_lines(model: ModelReport) -> Lines:
    if model.worst:
        rows = (
            (fault_place(f), f.outcome, ratio(f.ppl_ratio), f.command) for f in model.worst[:_SHOWN_WORST]
        )
        yield from table(("worst faults", "outcome", "perplexity ratio", "replay"), rows, align="llrl")
