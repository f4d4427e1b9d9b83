"""Which charts a campaign has, and writing them as files with their numbers."""

import csv
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from faultscope.base.errors import OutputError
from faultscope.base.files import StrPath, atomic_outputs, expanded
from faultscope.campaign.analysis.results import CampaignComparison, CampaignReport, ClassReport, ModelReport
from faultscope.report.campaign import figures, paper_figures
from faultscope.report.campaign.export import spreadsheet_text
from faultscope.report.campaign.figures import Chart, HeatMap
from faultscope.report.campaign.paper import named_models
from faultscope.report.html import figure_bytes

_MAX_NAME = 80


def overview(report: CampaignReport) -> Chart | None:
    models = report.models
    if len(models) < 2 or len(report.spec.faults.sweep) > 1:
        return None
    panels = {f"hard failures per {report.drawn_from}": {model.name: model.hard_rate for model in models}}
    exponents = {m.name: m.by_class["scale_exponent"] for m in models if "scale_exponent" in m.by_class}
    if exponents and any(len(model.by_class) > 1 for model in models):
        panels["per flip of a scale's exponent"] = exponents
    return figures.forest(panels, groups={model.name: model.label or "" for model in models})


def sweeps(*reports: CampaignReport) -> Chart | None:
    models = named_models(reports)
    curves = {name: each.sweep for name, each in models.items() if each.sweep and len(each.sweep.points) > 1}
    return figures.sweeps(curves, reports[0].collapse_ratio) if curves else None


def classes(model: ModelReport) -> Chart | None:
    if len(model.classes) < 2 or not model.trials:
        return None
    return figures.forest({"hard failures per fault in the class": model.by_class})


def groups(report: CampaignReport, model: ModelReport) -> Chart | None:
    rates = {name: group.hard_rate for name, group in model.groups.items()}
    return figures.forest({f"hard failures by {report.spec.by}": rates}) if rates and model.trials else None


def heat_map(model: ModelReport, found: ClassReport, key: str) -> HeatMap | None:
    """A class's rates by role and `bit` or `layer`, if it has a hard failure and enough trials.

    A run with screens never has enough: it aims its single trials at the bits that are likeliest to fail.
    """
    by_bit = key == "bit"
    cells, margins = (
        (found.by_role_and_bit, found.by_bit) if by_bit else (found.by_role_and_layer, found.by_layer)
    )
    if model.evidence or not any(rate.events for rate in margins.values()):
        return None
    if not any(map(figures.is_measured, margins.values())):
        return None
    columns = list(range(min(margins), max(margins) + 1))
    if by_bit or len(columns) > 4 * len(margins):
        columns = sorted(margins, reverse=by_bit)
    rows = [
        figures.HeatRow(role, cells[role], found.by_role[role] if by_bit else None) for role in sorted(cells)
    ]
    return HeatMap(
        key, columns, [*rows, figures.HeatRow("all roles", margins, found.hard_rate if by_bit else None)]
    )


def _plain(name: str) -> str:
    """A name as part of a file's."""
    return re.sub(r"[^\w.]+", "-", name, flags=re.ASCII)[-_MAX_NAME:].strip("-.")


def _charts_across(
    reports: Sequence[CampaignReport], comparisons: Sequence[CampaignComparison]
) -> Iterator[tuple[str, Chart | None]]:
    if len(reports) > 1:
        yield "sweep", sweeps(*reports)
    yield "alarms", paper_figures.alarms(named_models(reports))
    for on, same in itertools.groupby(comparisons, lambda comparison: comparison.on):
        first, *at_other_rates = same
        name = f"compare-{_plain(on.removeprefix('metrics.'))}"
        if at_other_rates:
            yield name, paper_figures.curves([first, *at_other_rates])
        elif first.pairs or on.startswith("metrics."):
            yield name, paper_figures.estimates(first)
            if on == "hard":
                yield "compare-per-device", paper_figures.ratios(first)


def _named_charts(report: CampaignReport) -> Iterator[tuple[str, Chart | None]]:
    yield from (("models", overview(report)), ("sweep", sweeps(report)))
    for number, model in enumerate(report.models, 1):
        stem = _plain(model.name.replace(".gguf", ""))
        prefix = f"{number}-{stem}-" if len(report.models) > 1 else ""
        yield f"{prefix}classes", classes(model)
        yield f"{prefix}by-{report.spec.by}", groups(report, model)
        yield f"{prefix}drift", figures.drift(model)
        for name, found in model.classes.items():
            for key in ("bit", "layer"):
                if grid := heat_map(model, found, key):
                    yield f"{prefix}{name}-by-role-and-{key}", figures.heat(grid)


def write_figures(
    reports: Sequence[CampaignReport],
    comparisons: Sequence[CampaignComparison],
    folder: StrPath,
    *,
    force: bool,
    inputs: Sequence[StrPath],
) -> list[Path]:
    """Write each chart as SVG and PDF, with its numbers as CSV."""
    if expanded(folder).exists() and not expanded(folder).is_dir():
        raise OutputError(f"{folder} is a file. Name a folder for the figures.")
    named = list(_charts_across(reports, comparisons))
    for number, report in enumerate(reports, 1):
        prefix = f"run{number}-" if len(reports) > 1 else ""
        named += [(prefix + name, chart) for name, chart in _named_charts(report)]
    charts: dict[str, Chart] = {}
    for name, chart in named:
        if chart and chart.numbers:
            # Two readings can differ only in what a file's name can't hold, or in case.
            taken = name.lower() in map(str.lower, charts)
            charts[f"{name}-{len(charts)}" if taken else name] = chart
    paths = [expanded(folder) / f"{name}.{suffix}" for name in charts for suffix in ("svg", "pdf", "csv")]
    with atomic_outputs(paths, force=force, inputs=inputs) as drafts:
        contents = (content for chart in charts.values() for content in _files(chart))
        for draft, content in zip(drafts, contents, strict=True):
            draft.write_bytes(content)
    return paths


def _files(chart: Chart) -> Iterator[bytes]:
    yield figure_bytes(chart.draw, "svg", width=chart.width, height=chart.height)
    yield figure_bytes(chart.draw, "pdf", width=chart.width, height=chart.height)
    out = io.StringIO()
    writer = csv.DictWriter(out, chart.numbers[0], lineterminator="\n")
    writer.writeheader()
    for row in chart.numbers:
        writer.writerow({name: spreadsheet_text(v) if isinstance(v, str) else v for name, v in row.items()})
    yield out.getvalue().encode()
