"""The tables of a paper: files, fault models and defences side by side, as Markdown or LaTeX."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence

from faultscope.campaign.analysis.results import (
    CampaignComparison,
    CampaignReport,
    ComparisonWarning,
    ModelPair,
    ModelReport,
    RankedModel,
)
from faultscope.report.campaign.compare import estimate_words, has_ratio, quantity, ratio_words, warning_words
from faultscope.report.campaign.metrics import memory_words, parts_by_error_rate
from faultscope.report.campaign.rates import with_interval
from faultscope.report.campaign.tables import defence_title
from faultscope.report.latex import latex_table
from faultscope.report.markdown import markdown_table, markdown_text
from faultscope.report.text import Section, number

NO_DEFENCE = "no defence"

_FACTORS: dict[str, Callable[[RankedModel], str]] = {
    "file": lambda arm: arm.file,
    "fault model": lambda arm: arm.fault,
    "defence": lambda arm: arm.defence or NO_DEFENCE,
}


def in_order(comparison: CampaignComparison) -> list[RankedModel]:
    """What is compared, in the runs' order, with each defence after the same faults undefended."""
    arms = sorted(comparison.ranking, key=lambda arm: arm.position)
    groups = list(dict.fromkeys((arm.file, arm.fault) for arm in arms))
    return sorted(arms, key=lambda arm: groups.index((arm.file, arm.fault)))


def against_reference(comparison: CampaignComparison) -> dict[str, ModelPair]:
    """Each arm's pair with the one that a reader holds it against.

    A defence has the same faults undefended. A file has the first file under its fault model, and the first
    file has itself under the first fault model.
    """
    arms, pairs = in_order(comparison), {(pair.a, pair.b): pair for pair in comparison.pairs}
    found = {}
    for arm in arms:
        alike = (other for other in arms if other.fault == arm.fault)
        if arm.defence:
            alike = (other for other in arms if (other.file, other.fault) == (arm.file, arm.fault))
        reference = next(alike)
        if reference is arm:
            reference = arms[0]
        if reference is not arm:
            found[arm.name] = pairs[reference.name, arm.name]
    return found


def varying(arms: Sequence[RankedModel]) -> list[str]:
    """The factors in which they differ, or else the file."""
    return [name for name, of in _FACTORS.items() if len(set(map(of, arms))) > 1] or ["file"]


def factors_of(arm: RankedModel, factors: Sequence[str]) -> list[str]:
    return [_FACTORS[name](arm) for name in factors]


def named_models(reports: Sequence[CampaignReport]) -> dict[str, ModelReport]:
    """The models of several runs, with the run's number where two have one name."""
    names = [model.name for report in reports for model in report.models]
    return {
        model.name if names.count(model.name) == 1 else f"run {number}: {model.name}": model
        for number, report in enumerate(reports, 1)
        for model in report.models
    }


def paper_tables(
    comparisons: Sequence[CampaignComparison], reports: Sequence[CampaignReport]
) -> list[Section]:
    measures = [list(same) for _, same in itertools.groupby(comparisons, lambda comparison: comparison.on)]
    sections = [*(_estimates(each, reports) for each in measures), _costs(comparisons[0])]
    return [section for section in (*sections, _alarms(named_models(reports))) if section.rows]


def _estimates(comparisons: Sequence[CampaignComparison], reports: Sequence[CampaignReport]) -> Section:
    """One event or value, at each error rate if there are several."""
    first, what = comparisons[0], quantity(comparisons[0])
    factors = varying(first.ranking)
    by_ratio = first.is_event or any(has_ratio(pair) for each in comparisons for pair in each.pairs)
    per_device = any(pair.per_device and pair.per_device != pair.per_flip for pair in first.pairs)
    rows: list[list[str]] = []
    for comparison in comparisons:
        pairs, arms = against_reference(comparison), in_order(comparison)
        numbers = {arm.name: str(row) for row, arm in enumerate(arms, len(rows) + 1)}
        for arm in arms:
            row = [numbers[arm.name], *(f"{rate:g}" for rate in comparison.where.values())]
            row += [*factors_of(arm, factors), estimate_words(arm.measured)]
            if pair := pairs.get(arm.name):
                row += [
                    numbers[pair.a],
                    ratio_words(pair.per_flip) if by_ratio else estimate_words(pair.difference),
                ]
                row += [ratio_words(pair.per_device)] if per_device else []
            rows.append(row)
    labels = ["row", *("error rate" for _ in first.where), *factors]
    headers = [*labels, what]
    if first.pairs:
        headers += ["against row", "ratio" if by_ratio else "difference"]
        headers += ["ratio per device"] if per_device else []
    notes = dict.fromkeys(note for each in comparisons for note in _warnings(each))
    return Section(
        what[0].upper() + what[1:] if what != first.on.removeprefix("metrics.") else what,
        headers,
        [row + [""] * (len(headers) - len(row)) for row in rows],
        list(notes),
        caption=" ".join(_method(first, reports, per_device=per_device)),
        align=("l" * len(labels)).ljust(len(headers), "r"),
    )


def _warnings(comparison: CampaignComparison) -> Iterator[str]:
    """The warnings, with each model called as the table calls it, which names no folder."""
    factors = varying(comparison.ranking)
    names = {arm.name: " / ".join(factors_of(arm, factors)) for arm in comparison.ranking}
    for kind, models in ((each.kind, each.models) for each in comparison.warnings):
        yield warning_words(ComparisonWarning(kind, {names[name]: value for name, value in models.items()}))


def _method(
    comparison: CampaignComparison, reports: Sequence[CampaignReport], *, per_device: bool
) -> Iterator[str]:
    files = list(dict.fromkeys(arm.file for arm in comparison.ranking))
    drawn = " or ".join(dict.fromkeys(report.drawn_from for report in reports))
    yield f"Per {drawn}{f' of {files[0]}' if len(files) == 1 else ''}."
    counts = sorted({model.trials for report in reports for model in report.models})
    trials = " to ".join(f"{count:,}" for count in dict.fromkeys((counts[0], counts[-1])))
    shared = "shared among the error rates" if comparison.where else "each"
    yield f"Weighted estimates from {trials} trials {shared}, with 95% intervals."
    if comparison.on in ("hard", "failed"):
        yield f"A hard failure multiplies perplexity by {reports[0].collapse_ratio:g} or more."
    if per_device:
        yield "The ratio per device allows for the number of bits that can be struck."


def _costs(comparison: CampaignComparison) -> Section:
    factors = [name for name in varying(comparison.ranking) if name == "file"] + ["defence"]
    rows: dict[tuple[str, ...], tuple[str, ...]] = {}
    for arm in in_order(comparison):
        if cost := arm.cost:
            time = "-" if cost.time_ratio is None else number(cost.time_ratio)
            harm = "none" if cost.identical else f"KL {number(cost.kl_mean)}"
            rows.setdefault(tuple(factors_of(arm, factors)), (memory_words(cost) or "none", time, harm))
    return Section(
        "What the defences cost",
        (*factors, "added memory", "time of a pass", "harm without a fault"),
        [(*names, *cells) for names, cells in rows.items()],
        caption="Memory is as each defence declares it. Time is the simulation's, over an undefended pass.",
        align="l" * len(factors) + "rrr",
    )


def _alarms(models: Mapping[str, ModelReport]) -> Section:
    rows = [
        (
            f"{model_name}{where}",
            defence_title(name),
            with_interval(score.recall),
            with_interval(score.harmless_alarms),
            memory_words(score) or "none",
        )
        for model_name, model in models.items()
        for where, part in parts_by_error_rate(model).items()
        for name, score in part.defences.items()
    ]
    headers = ("model", "alarm", "hard failures caught", "on harmless faults", "memory")
    caption = "Of the undefended faults, with 95% intervals. A fault that is mended need raise no alarm."
    return Section("Alarms", headers, rows, caption=caption, align="llrrr")


def _caption(section: Section) -> str:
    return " ".join((section.caption, *section.notes))


def as_markdown(sections: Sequence[Section]) -> str:
    return "\n".join(
        f"### {markdown_text(each.title)}\n\n{markdown_table(each.headers, each.rows, align=each.align)}\n"
        f"{markdown_text(_caption(each))}\n"
        for each in sections
    )


def as_latex(sections: Sequence[Section]) -> str:
    tables = (
        latex_table(each.headers, each.rows, align=each.align, caption=f"{each.title}. {_caption(each)}")
        for each in sections
    )
    return "\n".join(("% These tables need \\usepackage{booktabs,graphicx}.", *tables))
