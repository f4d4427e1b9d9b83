"""A campaign as one HTML page."""

from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec

from faultscope.campaign import Rate
from faultscope.campaign.plan import THIN_TRIALS
from faultscope.campaign.results import CampaignReport, ClassReport
from faultscope.report import campaign as words, campaign_figures as figures
from faultscope.report.html import render

# Beyond this many models, each one's section starts folded.
_OPEN_MODELS = 3
_MARK = "<!-- A campaign's page, written by faultscope. -->\n"


class HeatMap(NamedTuple):
    columns: list[int]
    rows: list[tuple[str, Mapping[int, Rate], Rate | None]]
    """Each role's cells and its margin, and last the margins of the columns."""


def _heat_map(found: ClassReport, *, by_bit: bool) -> HeatMap | None:
    cells, margins = (
        (found.by_role_and_bit, found.by_bit) if by_bit else (found.by_role_and_layer, found.by_layer)
    )
    if not any(rate.events for rate in margins.values()):
        return None
    columns = list(range(min(margins), max(margins) + 1))
    if by_bit or len(columns) > 4 * len(margins):
        columns = sorted(margins, reverse=by_bit)
    rows: list[tuple[str, Mapping[int, Rate], Rate | None]] = [
        (role, cells[role], found.by_role[role] if by_bit else None) for role in sorted(cells)
    ]
    return HeatMap(columns, [*rows, ("all roles", margins, found.hard_rate if by_bit else None)])


def _shade(rate: Rate) -> str:
    """From pale yellow to dark red, by the square root so that a rate of a few percent shows."""
    from matplotlib import colormaps
    from matplotlib.colors import to_hex

    depth = (rate.estimate or 0) ** 0.5
    background = to_hex(colormaps["YlOrRd"](0.1 + 0.8 * depth)) if depth else "#eef2f6"
    return f"background:{background};color:{'#fff' if depth > 0.62 else '#1d2733'}"


def is_campaign_page(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - len(_MARK), 0))
        return file.read() == _MARK.encode()


def campaign_page(report: CampaignReport) -> str:
    models = report.models
    curves = {model.name: model.sweep for model in models if model.sweep and len(model.sweep.points) > 1}
    classes = list(dict.fromkeys(name for model in models for name in model.by_class))
    panels = {f"hard failures per {report.drawn_from}": {m.name: m.hard_rate for m in models}}
    if len(classes) > 1 and "scale_exponent" in classes:
        with_scales = (model for model in models if "scale_exponent" in model.by_class)
        panels["per flip of a scale's exponent"] = {m.name: m.by_class["scale_exponent"] for m in with_scales}
    labels = {model.name: model.label or "" for model in models}
    page = render(
        "campaign.html",
        report=report,
        words=words,
        figures=figures,
        classes=classes,
        overview=figures.forest(panels, groups=labels) if len(models) > 1 and not curves else None,
        sweep_figure=figures.sweeps(curves, report.collapse_ratio) if curves else None,
        heat_map=_heat_map,
        shade=_shade,
        thin=THIN_TRIALS,
        folded=len(models) > _OPEN_MODELS,
        spec_json=msgspec.json.format(msgspec.json.encode(report.spec)).decode(),
    )
    return page + _MARK
