"""A campaign's answers, range defence and faults while running, as tables for the terminal and the page."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from faultscope.campaign.analysis.results import ModelReport, PartRates, RunningReport
from faultscope.engine.metrics.correction import CorrectionReport
from faultscope.engine.metrics.tasks import TasksReport
from faultscope.report.campaign.rates import with_interval
from faultscope.report.text import Lines, counted, number, table
from faultscope.stats.interval import NOT_MEASURED, Rate


class Section(NamedTuple):
    title: str
    headers: tuple[str, ...]
    rows: list[tuple[str, ...]]
    notes: tuple[str, ...] = ()


def running_sections(model: ModelReport) -> Iterator[Section]:
    if model.tasks:
        yield _answers(model.tasks)
    if model.range_defence:
        yield _range_defence(model, model.range_defence)
    if model.running:
        yield from _breakdowns(model.running)


def running_lines(model: ModelReport) -> Lines:
    for index, section in enumerate(running_sections(model)):
        if index:
            yield ""
        yield from table(section.headers, section.rows)
        yield from (f"  {note}" for note in section.notes)


def _answers(tasks: TasksReport) -> Section:
    meets = "strikes one of them" if tasks.per_item else "meets them all, and counts if it changes any"
    return Section(
        "Answers",
        ("a fault", "rate", "for harmless flips"),
        [
            ("changes an answer", _share(tasks.answer_changed_rate), _share(tasks.harmless_changed_rate)),
            (
                "turns a right one wrong",
                _share(tasks.answer_spoiled_rate),
                _share(tasks.harmless_spoiled_rate),
            ),
        ],
        (f"Clean accuracy on {counted(tasks.n_tasks, 'task')}: {_share(tasks.accuracy)}. A fault {meets}.",),
    )


def _range_defence(model: ModelReport, defence: CorrectionReport) -> Section:
    rows: list[tuple[str, ...]] = [
        ("hard failures", *map(_share, (model.hard_rate, defence.hard_rate, defence.hard_removed)))
    ]
    if model.tasks:
        rates = (model.tasks.answer_changed_rate, defence.answer_changed_rate, defence.changes_removed)
        rows.append(("changed answers", *map(_share, rates)))
    cost = defence.cost
    harm = "leaves the probe's logits identical"
    if not cost.identical:
        harm = f"multiplies perplexity by {number(cost.ppl_ratio, 4)}, with KL {number(cost.kl_mean)}"
    if changes := cost.answer_changes:
        harm += f" and changes {changes.n_changed:,} of {counted(changes.n_items, 'answer')}"
    return Section(
        "The range defence",
        ("range defence", "without", "with", "removed"),
        rows,
        (
            f"It clamps {counted(cost.n_products, 'product')} to {cost.margin:g} times their ranges. "
            f"A pass takes {number(cost.time_ratio)} times as long.",
            f"Without a fault it {harm}.",
        ),
    )


def _breakdowns(running: RunningReport) -> Iterator[Section]:
    """Classes of bits have a table of their own, so single bits show only where they changed an answer."""
    bits = {
        name: rates
        for name, rates in running.by_bit.items()
        if rates.answer_changed_rate and rates.answer_changed_rate.events
    }
    parts = {
        "bits that changed answers": bits,
        "role": running.by_role,
        "layers": running.by_layer_band,
        "positions": running.by_position_band,
    }
    return (_breakdown(title, rates) for title, rates in parts.items() if rates)


def _breakdown(title: str, parts: Mapping[str, PartRates]) -> Section:
    has_answers = any(rates.answer_changed_rate for rates in parts.values())
    rows: list[tuple[str, ...]] = [
        (
            name,
            f"{rates.hard_rate.trials:,}",
            _share(rates.hard_rate),
            _share(rates.answer_changed_rate if has_answers else rates.degraded_rate),
        )
        for name, rates in parts.items()
    ]
    return Section(
        f"By {title}", (title, "trials", "hard", "answer changed" if has_answers else "degraded"), rows
    )


def _share(rate: Rate | None) -> str:
    return with_interval(rate or NOT_MEASURED)
