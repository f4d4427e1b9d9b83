"""`risk` in the terminal and as a page."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from faultscope.base.paths import by_file_name, shared_path
from faultscope.report.html import render, svg
from faultscope.report.text import (
    Lines,
    headline,
    note_lines,
    number,
    percent,
    size,
    table,
)
from faultscope.risk import Coefficients
from faultscope.risk.summary import Risk, RiskCell
from faultscope.stats.interval import Interval

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_FLOOR = 1e-4


def risk_lines(risk: Risk) -> Lines:
    rate = risk.hard_rate
    odds = f", 1 in {number(1 / rate.estimate)}" if rate.estimate else ""
    yield headline(f"predicted: {percent(rate.estimate)} of random flips ruin {risk.model}{odds}")
    yield f"  {percent(rate.low)} to {percent(rate.high)} if faults move the activations half or twice as far"
    yield ""
    yield from table(
        ("bit class", "predicted hard rate"),
        ((name, percent(r.estimate)) for name, r in _predicted_classes(risk).items()),
    )
    yield ""
    yield from table(
        ("role", "predicted hard rate", "share of the risk"),
        ((cell.role, percent(cell.hard_rate), percent(cell.risk_share)) for cell in risk.by_role),
    )
    yield ""
    yield from table(
        ("protecting", "of the file", "removes"),
        ((size(p.n_bytes), percent(p.byte_share), percent(p.risk_removed)) for p in risk.protection),
    )
    if risk.bits and risk.probabilities:
        yield ""
        rows = zip(map(str, risk.bits), map(number, risk.probabilities), strict=True)
        yield from table(("bit", "predicted probability"), rows)
    yield ""
    yield from note_lines(risk.notes)


def _predicted_classes(risk: Risk) -> dict[str, Interval]:
    """The header's classes count as 0 without being predicted, so a table would mislead with them."""
    of_weights = {cell.bit_class for cell in risk.by_bit}
    return {name: rate for name, rate in risk.by_class.items() if name in of_weights}


def coefficient_lines(fitted: Coefficients) -> Lines:
    yield headline(
        f"fitted on {fitted.trials:,} trials outside the head, {fitted.hard_failures:,} of them hard"
    )
    yield from table(
        ("feature", "weight"), ((name, f"{value:.3f}") for name, value in fitted.weights.items())
    )


def risk_page(risk: Risk) -> str:
    risk = replace(by_file_name(risk, "model"), fitted_on=list(map(shared_path, risk.fitted_on)))
    layered = [cell for cell in risk.by_layer if cell.layer is not None]
    floats = [
        cell for cell in risk.by_bit if cell.bit_class and cell.bit_class.endswith(("exponent", "sign"))
    ]
    return render(
        "risk.html",
        risk=risk,
        classes=_predicted_classes(risk),
        by_layer=_heat_map(layered, lambda cell: (cell.layer, str(cell.layer)), "layer"),
        by_bit=_heat_map(floats, _bit_column, ""),
        protection=svg(lambda figure: _draw_protection(figure, risk), height=2.8),
    )


def _bit_column(cell: RiskCell) -> tuple[object, str]:
    kind, _, part = str(cell.bit_class).partition("_")
    return (
        kind != "scale",
        part,
        cell.rank,
    ), f"{kind} sign" if part == "sign" else f"{kind} exponent {cell.rank}"


def _heat_map(cells: Sequence[RiskCell], column: Callable[[RiskCell], tuple[object, str]], label: str) -> str:
    if not cells:
        return ""
    rows = {role: index for index, role in enumerate(dict.fromkeys(cell.role for cell in cells))}
    columns = {key: index for index, key in enumerate(sorted({column(cell) for cell in cells}))}
    grid = np.full((len(rows), len(columns)), np.nan)
    for cell in cells:
        grid[rows[cell.role], columns[column(cell)]] = max(cell.hard_rate, _FLOOR)

    def draw(figure: "Figure") -> None:
        from matplotlib.colors import LogNorm

        axes = figure.subplots()
        mesh = axes.pcolormesh(
            grid, cmap="YlOrRd", norm=LogNorm(_FLOOR, 1), edgecolors="white", linewidth=0.5
        )
        axes.set_yticks(np.arange(len(rows)) + 0.5, list(rows))
        step = len(columns) // 40 + 1
        names = [name for _, name in columns][::step]
        axes.set_xticks(np.arange(0, len(columns), step) + 0.5, names, rotation=0 if label else 90)
        axes.set(xlabel=label, ylim=(len(rows), 0))
        bar = figure.colorbar(mesh, label="predicted hard rate", format=lambda value, _: f"{100 * value:g}%")
        bar.minorticks_off()

    return svg(draw, width=10, height=1.4 + 0.22 * len(rows) + (0 if label else 0.9))


def _draw_protection(figure: "Figure", risk: Risk) -> None:
    axes = figure.subplots()
    curve = risk.protection_curve
    axes.plot([0, *(100 * p.byte_share for p in curve)], [0, *(100 * p.risk_removed for p in curve)])
    axes.set(xlabel="bytes protected (% of the file)", ylabel="predicted risk removed (%)", ylim=(0, 102))
    axes.set_xlim(0, 150 * risk.protection[-2].byte_share if risk.protection else 100)
    axes.grid(alpha=0.25)
