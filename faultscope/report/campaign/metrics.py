"""The tables of a campaign's metrics: each one's own summary if it has one, and otherwise its readings."""

from collections.abc import Iterator, Mapping

from faultscope.campaign.analysis.results import DefenceScore, MetricReport, ModelReport, SweepPoint
from faultscope.engine.metrics.correction import CorrectionCost, CorrectionReport
from faultscope.engine.metrics.generation import NAME as GENERATION, GenerationReport
from faultscope.engine.metrics.tasks import NAME as TASKS, TasksReport
from faultscope.report.campaign.rates import interval, point, rate_cells, with_interval
from faultscope.report.text import Section, counted, number, percent, size
from faultscope.stats.interval import NOT_MEASURED


def parts_by_error_rate(model: ModelReport) -> dict[str, ModelReport | SweepPoint]:
    """A sweep's points, which have no figures in common, or else the whole model. The keys end a title."""
    if model.sweep and len(model.sweep.points) > 1:
        return {f" at {at.error_rate:g}": at for at in model.sweep.points}
    return {"": model}


def metric_sections(model: ModelReport) -> Iterator[Section]:
    rows: list[tuple[str, ...]] = []
    for where, part in parts_by_error_rate(model).items():
        readings = dict(part.metrics)
        if part.generation:
            yield _generation(part.generation, where)
            readings.pop(GENERATION, None)
        if part is model and model.tasks:
            yield _answers(model.tasks)
            readings.pop(TASKS, None)
        for name, correction in part.corrections.items():
            yield _correction(correction, name, where, part)
            readings.pop(name, None)
        rows += _reading_rows(readings, where)
    yield Section("Metrics", ("metric", "trials", "rate or mean", "95% interval"), rows)


def _reading_rows(metrics: Mapping[str, MetricReport], where: str) -> Iterator[tuple[str, ...]]:
    for metric, found in metrics.items():
        for name, rate in found.events.items():
            yield f"{metric}.{name}{where}", *rate_cells(rate)
        for name, mean in found.values.items():
            span = "" if mean.low is None else f"{number(mean.low)} to {number(mean.high)}"
            partly = f", in the {percent(mean.share)} of faults that have one" if mean.share < 0.9995 else ""
            yield f"{metric}.{name}{where}{partly}", f"{mean.trials:,}", number(mean.estimate), span


def _generation(found: GenerationReport, where: str) -> Section:
    rates = {
        "diverges from the clean text": found.diverged,
        "diverges beyond the noise floor": found.beyond_floor,
        "is empty": found.empty,
        "loops": found.loops,
        "is empty or loops, yet no hard failure": found.missed_by_probe,
    }
    rows = [(what, point(rate), interval(rate)) for what, rate in rates.items()]
    token = found.median_divergence
    notes = (
        [] if token is None else [f"Half of those that diverge do so within {counted(token + 1, 'token')}."]
    )
    return Section("Generation", (f"a greedy continuation{where}", "rate", "95% interval"), rows, notes)


def _answers(tasks: TasksReport) -> Section:
    rates = {
        "changes an answer": (tasks.answer_changed_rate, tasks.harmless_changed_rate),
        "turns a right one wrong": (tasks.answer_spoiled_rate, tasks.harmless_spoiled_rate),
    }
    rows = [(what, *map(with_interval, both)) for what, both in rates.items()]
    meets = "strikes one of them" if tasks.per_item else "meets them all, and counts if it changes any"
    accuracy = f"Clean accuracy on {counted(tasks.n_tasks, 'task')}: {with_interval(tasks.accuracy)}."
    return Section(
        "Answers", ("a fault", "rate", "for harmless flips"), rows, [f"{accuracy} A fault {meets}."]
    )


def memory_words(cost: CorrectionCost | DefenceScore) -> str:
    parts = [percent(cost.overhead_share)] if cost.overhead_share else []
    if cost.overhead_bytes:
        parts.append(size(cost.overhead_bytes))
    return " and ".join(parts)


def _correction(defence: CorrectionReport, name: str, where: str, part: ModelReport | SweepPoint) -> Section:
    rows = [("hard failures", *map(with_interval, (part.hard_rate, defence.hard_rate, defence.hard_removed)))]
    if defence.answer_changed_rate and TASKS in part.metrics:
        changed = part.metrics[TASKS].events.get("answer_changed")
        rates = (changed, defence.answer_changed_rate, defence.changes_removed)
        rows.append(("changed answers", *(with_interval(rate or NOT_MEASURED) for rate in rates)))
    headers = (f"{name} defence{where}", "without", "with", "removed")
    return Section(f"The {name} defence", headers, rows, list(_cost_words(defence.cost)))


def _cost_words(cost: CorrectionCost) -> Iterator[str]:
    if memory := memory_words(cost):
        yield f"It takes {memory} more memory."
    if cost.time_ratio is None:
        return
    price = f"A pass takes {number(cost.time_ratio)} times as long."
    if cost.margin is not None:
        price = (
            f"It clamps {counted(cost.n_products, 'product')} to {cost.margin:g} times their ranges. {price}"
        )
    yield price
    harm = "leaves the probe's logits identical"
    if not cost.identical:
        harm = f"multiplies perplexity by {number(cost.ppl_ratio, 4)}, with KL {number(cost.kl_mean)}"
    if changes := cost.answer_changes:
        harm += f" and changes {changes.n_changed:,} of {counted(changes.n_items, 'answer')}"
    yield f"Without a fault it {harm}."
