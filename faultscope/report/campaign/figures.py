"""Drawing a campaign's charts."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from faultscope.campaign.analysis.breakdowns import DRIFT_BINS
from faultscope.campaign.analysis.results import ModelReport, Sweep
from faultscope.campaign.run.plan import THIN_TRIALS
from faultscope.report.html import COLOURS, logarithmic, svg
from faultscope.report.text import printable
from faultscope.stats.interval import NOT_MEASURED, Interval, Rate

if TYPE_CHECKING:
    from markupsafe import Markup
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

GRID = "#e6eaef"
_MAX_LABEL = 48
# Four trials alone never give an interval as narrow as this.
_TIGHT_WIDTH = 0.2
# Many trials give one as wide as this if they all missed a large part of the cell.
_USELESS_WIDTH = 0.9
_QUARTILES = ("ppl_ratio_q1", "ppl_ratio_median", "ppl_ratio_q3")


class Chart(NamedTuple):
    draw: Callable[["Figure"], None]
    width: float
    height: float
    numbers: list[dict[str, Any]]
    """What it shows, as the rows of a table."""

    def inline(self) -> "Markup":
        return svg(self.draw, width=self.width, height=self.height)


class HeatRow(NamedTuple):
    role: str
    rates: Mapping[int, Rate]
    margin: Rate | None


class HeatMap(NamedTuple):
    key: str
    """What its columns count."""
    columns: list[int]
    rows: list[HeatRow]
    """The last holds the margins of the columns."""


def is_measured(rate: Rate | None) -> bool:
    """Whether a rate is known well enough to show.

    A cell of a few trials would paint noise, unless they were all of its bits or other evidence helps.
    """
    if rate is None or rate.estimate is None:
        return False
    width = rate.high - rate.low
    return width < _TIGHT_WIDTH or (rate.trials >= THIN_TRIALS and width < _USELESS_WIDTH)


def shade(rate: Rate) -> tuple[str, str]:
    """A cell's colour and its text's: yellow to dark red, by the square root so that a few percent show."""
    from matplotlib import colormaps
    from matplotlib.colors import to_hex

    depth = (rate.estimate or 0) ** 0.5
    background = to_hex(colormaps["YlOrRd"](0.1 + 0.8 * depth)) if depth else "#eef2f6"
    return background, "#fff" if depth > 0.62 else "#1d2733"


def cell_text(rate: Rate) -> str:
    return "<1" if rate.estimate and rate.estimate < 0.005 else f"{100 * (rate.estimate or 0):.0f}"


def label_text(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _MAX_LABEL else f"\u2026{text[-_MAX_LABEL:]}"


def _bars(rates: Sequence[Rate]) -> tuple[list[float], list[list[float]]]:
    """Estimates in percent, and their distances to the interval's ends. NaN is not drawn."""
    points = [math.nan if rate.estimate is None else 100 * rate.estimate for rate in rates]
    below = [max(point - 100 * rate.low, 0) for point, rate in zip(points, rates, strict=True)]
    above = [max(100 * rate.high - point, 0) for point, rate in zip(points, rates, strict=True)]
    return points, [below, above]


def draw_dot(
    axes: "Axes", found: Interval, y: float, style: dict[str, Any], absent: str = "not known"
) -> None:
    """Draw an estimate with its interval in a row, or say that it is `absent`."""
    if found.estimate is None:
        place = axes.get_yaxis_transform()
        axes.text(0.02, y, absent, transform=place, va="center", color=style["color"], style="italic")
        return
    axes.plot(found.estimate, y, clip_on=False, zorder=3, **style)
    if found.low is not None and found.high is not None:
        axes.plot([found.low, found.high], [y, y], "|-", ms=5, lw=1.2, color=style["color"])
    elif found.low is not None:
        # An interval without an upper end runs off the chart.
        edge = axes.get_yaxis_transform()
        axes.plot([found.low, found.estimate], [y, y], lw=1.2, color=style["color"])
        arrow = {"arrowstyle": "->", "color": style["color"], "ls": ":"}
        axes.annotate("", (1, y), (found.estimate, y), xycoords=edge, textcoords="data", arrowprops=arrow)


def forest(panels: Mapping[str, Mapping[str, Rate]], *, groups: Mapping[str, str] | None = None) -> Chart:
    """Rates with their intervals, a row each, in panels that share their rows. A group has one colour."""
    names = list(dict.fromkeys(name for rates in panels.values() for name in rates))
    kinds = list(dict.fromkeys((groups or {}).values()))

    def draw(figure: "Figure") -> None:
        every_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, rates) in zip(every_axes, panels.items(), strict=True):
            for name, rate in rates.items():
                colour = COLOURS[kinds.index(groups[name]) % len(COLOURS) if groups else 0]
                shown = rate.times(100) if is_measured(rate) else NOT_MEASURED
                style = {"marker": "o", "ms": 4.5, "color": colour if is_measured(rate) else COLOURS[5]}
                draw_dot(axes, shown, names.index(name), style, absent="too few trials")
            axes.set_xlim(0, min(axes.get_xlim()[1], 100))
            axes.set_xlabel(f"{title} (%)")
            axes.grid(axis="x", color=GRID)
        every_axes[0].set_yticks(range(len(names)), map(label_text, names))
        every_axes[0].set_ylim(len(names) - 0.4, -0.6)

    numbers = [
        {"rate_of": title, "name": name, **msgspec.structs.asdict(rate)}
        for title, rates in panels.items()
        for name, rate in rates.items()
    ]
    return Chart(draw, 9 if len(panels) > 1 else 7.5, 0.7 + 0.25 * len(names), numbers)


def heat(grid: HeatMap) -> Chart:
    """Hard failures in percent, by role. A cell with too few trials is hatched."""

    def draw(figure: "Figure") -> None:
        from matplotlib.patches import Rectangle

        axes = figure.subplots()
        for y, row in enumerate(grid.rows):
            for x, rate in enumerate(map(row.rates.get, grid.columns)):
                corner = (x - 0.47, y - 0.45)
                if rate and is_measured(rate):
                    background, ink = shade(rate)
                    axes.add_patch(Rectangle(corner, 0.94, 0.9, color=background, lw=0))
                    axes.text(x, y, cell_text(rate), ha="center", va="center", color=ink, fontsize=7)
                else:
                    axes.add_patch(Rectangle(corner, 0.94, 0.9, fill=False, hatch="////", ec="#ccd3db", lw=0))
        axes.set(xlim=(-0.5, len(grid.columns) - 0.5), ylim=(len(grid.rows) - 0.5, -0.5), xlabel=grid.key)
        axes.set_xticks(range(len(grid.columns)), map(str, grid.columns))
        axes.set_yticks(range(len(grid.rows)), [label_text(row.role) for row in grid.rows])
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
        figure.suptitle(f"hard failures (%); hatched: under {THIN_TRIALS} trials", fontsize=9)

    numbers = [
        {"role": row.role, grid.key: column, **msgspec.structs.asdict(rate), "shown": is_measured(rate)}
        for row in grid.rows
        for column, rate in row.rates.items()
    ]
    return Chart(draw, max(1.6 + 0.27 * len(grid.columns), 3.4), 0.9 + 0.24 * len(grid.rows), numbers)


def drift(model: ModelReport) -> Chart | None:
    """For each class, how far its faults move the output, beside the noise floor."""
    classes = {name: found.drift for name, found in model.classes.items() if found.drift}
    floors = {worker.noise_floor.kl_mean for worker in model.workers} - {0}
    if not classes:
        return None
    used = [*(key for shares in classes.values() for key in shares), *(2 * math.log10(f) for f in floors)]
    powers = range(math.floor(max(min(used), DRIFT_BINS[0]) / 2), math.floor(max(used) / 2) + 2)

    def draw(figure: "Figure") -> None:
        every_axes = figure.subplots(len(classes), sharex=True, sharey=True, squeeze=False)[:, 0]
        for axes, (name, shares) in zip(every_axes, classes.items(), strict=True):
            lefts, heights = [key / 2 + 0.02 for key in shares], [100 * share for share in shares.values()]
            axes.bar(lefts, heights, width=0.46, align="edge", color=COLOURS[0])
            for floor in floors:
                axes.axvspan(powers[0], math.log10(floor), color=GRID, zorder=0, lw=0)
                axes.axvline(math.log10(floor), color=COLOURS[1], lw=1, ls="--")
            axes.text(1.01, 0.5, name, transform=axes.transAxes, va="center")
        for floor in sorted(floors)[-1:]:
            place = every_axes[0].get_xaxis_transform()
            every_axes[0].text(
                math.log10(floor), 1.04, "noise floor", transform=place, ha="center", color=COLOURS[1]
            )
        every_axes[-1].set_xticks(powers, [power_of_ten(power) for power in powers])
        every_axes[-1].set_xlim(powers[0], powers[-1])
        every_axes[-1].set_xlabel("mean KL divergence from the clean model (nats)")
        figure.supylabel("faults (%)", fontsize=9)

    numbers = [
        {"class": name, "kl_from": 10 ** (key / 2), "kl_to": 10 ** ((key + 1) / 2), "share": share}
        for name, shares in classes.items()
        for key, share in shares.items()
    ]
    return Chart(draw, 7.5, 1.0 + 0.55 * len(classes), numbers)


def power_of_ten(power: int) -> str:
    return "10" + str(power).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))


def sweeps(curves: Mapping[str, Sweep], collapse_ratio: float) -> Chart:
    """Perplexity and the share of failed runs against the bit-error rate."""
    ceiling = 1e6

    def draw(figure: "Figure") -> None:
        left, right = figure.subplots(1, 2, sharex=True)
        for index, (name, sweep) in enumerate(curves.items()):
            colour, rates = COLOURS[index % len(COLOURS)], [point.error_rate for point in sweep.points]
            quartiles = (point.ppl_ratio_quartiles or [math.nan] * 3 for point in sweep.points)
            low, median, high = zip(
                *([min(q or ceiling, ceiling) for q in three] for three in quartiles), strict=True
            )
            left.plot(rates, median, "o-", ms=4, color=colour)
            left.fill_between(rates, low, high, color=colour, alpha=0.15, lw=0)
            failed, ends = _bars([point.failure_rate for point in sweep.points])
            right.errorbar(
                rates, failed, ends, fmt="o-", ms=4, capsize=2.5, color=colour, label=f" {label_text(name)}"
            )
            if sweep.half_failure_rate.estimate:
                right.plot(sweep.half_failure_rate.estimate, 50, "D", ms=6, mfc="white", color=colour)
        left.axhline(collapse_ratio, color=COLOURS[5], lw=1, ls="--")
        right.axhline(50, color=COLOURS[5], lw=1, ls="--")
        for which in ("x", "y"):
            logarithmic(left, which, lambda value: power_of_ten(round(math.log10(value))))
        left.set(xlabel="bit-error rate", ylabel="perplexity, faulty over clean")
        right.set(xlabel="bit-error rate", ylabel="failed runs (%)", ylim=(-3, 103))
        if len(curves) > 1:
            figure.legend(loc="outside lower center", ncols=3)

    numbers = [
        {
            "model": name,
            "error_rate": point.error_rate,
            **msgspec.structs.asdict(point.failure_rate),
            **dict(zip(_QUARTILES, point.ppl_ratio_quartiles or [None] * 3, strict=True)),
        }
        for name, sweep in curves.items()
        for point in sweep.points
    ]
    return Chart(draw, 9, 3.3, numbers)
