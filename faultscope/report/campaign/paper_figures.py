"""The figures of a paper: files, fault models and defences side by side. They also read in grey."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from faultscope.campaign.analysis.results import CampaignComparison, ModelReport
from faultscope.report.campaign.compare import quantity
from faultscope.report.campaign.figures import GRID, Chart, draw_dot, label_text, power_of_ten
from faultscope.report.campaign.metrics import parts_by_error_rate
from faultscope.report.campaign.paper import NO_DEFENCE, factors_of, in_order, varying
from faultscope.report.campaign.tables import defence_title
from faultscope.report.html import COLOURS
from faultscope.stats.interval import Interval

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MARKERS = "os^Dv<>PX"
_LINES = ("-", "--", ":", "-.")
# In inches. A journal's page has room for 7.
_WIDTH = 6.5
_LOG_SPAN = 100
_MAX_TICKS = 8
_LEGEND_CHARACTERS = 90


class _Dot(NamedTuple):
    row: str
    series: str
    found: Interval


def _style(index: int) -> dict[str, Any]:
    return {"marker": _MARKERS[index % len(_MARKERS)], "color": COLOURS[index % len(COLOURS)], "ms": 4.5}


def _ends(found: Interval) -> dict[str, float | None]:
    return {"estimate": found.estimate, "low": found.low, "high": found.high}


def _scale(axes: "Axes", which: str, points: Sequence[float], *, percent: bool) -> None:
    """Start an axis at 0, and make it logarithmic beyond that if the points span several powers of ten."""
    axis, positive = axes.xaxis if which == "x" else axes.yaxis, [point for point in points if point > 0]
    axis.set_major_formatter(lambda value, _: f"{value:g}")
    if min(points, default=0) < 0:
        return
    top = float(axis.get_view_interval()[1])
    if percent or not positive or max(positive) < _LOG_SPAN * min(positive):
        axes.set(**{f"{which}lim": (0, min(top, 100) if percent else top)})
        return
    first, last = math.floor(math.log10(min(positive))), math.ceil(math.log10(top))
    step = math.ceil((last - first) / _MAX_TICKS)
    powers = range(first, last + 1, step)
    (axes.set_xscale if which == "x" else axes.set_yscale)("symlog", linthresh=10.0**first, linscale=step)
    axis.set_ticks([0, *(10.0**power for power in powers)], ["0", *map(power_of_ten, powers)])
    axes.set(**{f"{which}lim": (0, 10.0**last)})


def _legend(figure: "Figure", handles: Sequence[Any], names: Sequence[str]) -> None:
    # Without the space, matplotlib would drop a name that starts with an underscore.
    labels = [f" {label_text(name)}" for name in names]
    n_columns = max(_LEGEND_CHARACTERS // (max(map(len, labels)) + 8), 1)
    figure.legend(handles, labels, loc="outside upper center", ncols=n_columns)


def _dot_chart(
    dots: Sequence[_Dot], title: str, *, percent: bool = False, even: float | None = None
) -> Chart:
    """Estimates with their intervals, in rows. `even` is where a line marks no difference."""
    rows, series = (list(dict.fromkeys(names)) for names in zip(*(dot[:2] for dot in dots), strict=True))
    scale = 100 if percent else 1
    points = [dot.found.estimate for dot in dots if dot.found.estimate is not None]
    ends = [end for dot in dots for end in _ends(dot.found).values() if end is not None]

    def draw(figure: "Figure") -> None:
        axes, step = figure.subplots(), 0.75 / len(series)
        heights = [
            rows.index(dot.row) + step * (series.index(dot.series) - (len(series) - 1) / 2) for dot in dots
        ]
        for dot, y in zip(dots, heights, strict=True):
            draw_dot(axes, dot.found.times(scale), y, _style(series.index(dot.series)))
        if even is not None:
            axes.axvline(even, color=COLOURS[5], lw=1, ls="--")
        if even is not None and min(ends, default=0) > 0:
            # Half and double then lie equally far from the line.
            axes.set_xscale("log")
            axes.locator_params(axis="x", subs=(1, 2, 5) if max(ends) < _LOG_SPAN * min(ends) else (1,))
            axes.xaxis.set_major_formatter(lambda value, _: f"{value:g}")
            axes.minorticks_off()
        else:
            _scale(axes, "x", points, percent=percent)
        for between in range(1, len(rows) if len(series) > 1 else 0):
            axes.axhline(between - 0.5, color=GRID, lw=1)
        axes.set_yticks(range(len(rows)), map(label_text, rows))
        axes.set(ylim=(len(rows) - 0.5, -0.5), xlabel=title)
        axes.tick_params(axis="y", length=0, pad=7)
        axes.grid(axis="x", color=GRID)
        if len(series) > 1:
            handles = [axes.plot([], [], **_style(index))[0] for index in range(len(series))]
            _legend(figure, handles, series)

    numbers = [{"row": dot.row, "series": dot.series, **_ends(dot.found)} for dot in dots]
    return Chart(draw, _WIDTH, 0.9 + 0.1 * len(series) + len(rows) * (0.1 + 0.17 * len(series)), numbers)


def _axis_title(comparison: CampaignComparison) -> str:
    unit = " (% of faults)" if comparison.is_event else " (nats)" if comparison.on == "kl_mean" else ""
    return f"{label_text(quantity(comparison))}{unit}, with 95% intervals"


def estimates(comparison: CampaignComparison) -> Chart:
    """A row for each file and fault model, with a marker for each defence."""
    arms = in_order(comparison)
    factors = [name for name in varying(arms) if name != "defence"] or ["file"]
    dots = [
        _Dot(", ".join(factors_of(arm, factors)), arm.defence or NO_DEFENCE, arm.measured) for arm in arms
    ]
    return _dot_chart(dots, _axis_title(comparison), percent=comparison.is_event)


def ratios(comparison: CampaignComparison) -> Chart | None:
    """Each file's hard failures over those of the first, per fault and per device."""
    arms = {arm.name: arm for arm in comparison.ranking}
    first = min(comparison.ranking, key=lambda arm: arm.position).file
    factors = [name for name in varying(comparison.ranking) if name != "defence"]
    dots = []
    for pair in comparison.pairs:
        a, b = arms[pair.a], arms[pair.b]
        if (
            pair.per_device
            and a.file == first != b.file
            and a.fault == b.fault
            and not (a.defence or b.defence)
        ):
            row = ", ".join(factors_of(b, factors))
            dots += [_Dot(row, "per fault", pair.per_flip), _Dot(row, "per device", pair.per_device)]
    title = f"hard failures, as a ratio to those of\n{label_text(first)}, with 95% intervals"
    return _dot_chart(dots, title, even=1) if dots else None


def alarms(models: Mapping[str, ModelReport]) -> Chart | None:
    """The hard failures that each alarm catches. A sweep has no one such share."""
    dots = [
        _Dot(defence_title(name), model_name, score.recall)
        for model_name, model in models.items()
        for name, score in model.defences.items()
        if score.recall.estimate is not None and len(parts_by_error_rate(model)) == 1
    ]
    return (
        _dot_chart(dots, "hard failures that raise its alarm (%), with 95% intervals", percent=True)
        if dots
        else None
    )


def curves(comparisons: Sequence[CampaignComparison]) -> Chart:
    """An event or a value against the error rate, with a colour for each defence if there are any."""
    first = comparisons[0]
    factors, scale = varying(first.ranking), 100 if first.is_event else 1
    lines: dict[tuple[str, ...], list[tuple[float, Interval]]] = {}
    for comparison in comparisons:
        for arm in in_order(comparison):
            points = lines.setdefault(tuple(factors_of(arm, factors)), [])
            if arm.measured.estimate is not None:
                points.append((comparison.where["error_rate"], arm.measured))
    colours, dashes = (
        list(dict.fromkeys(names[part] for names in lines)) for part in (slice(-1, None), slice(-1))
    )

    def draw(figure: "Figure") -> None:
        axes, handles = figure.subplots(), []
        for index, (names, points) in enumerate(lines.items()):
            style, dash = _style(colours.index(names[-1:])), _LINES[dashes.index(names[:-1]) % len(_LINES)]
            # Each line is moved aside a little, so that no interval hides another.
            rates = [rate * 1.04 ** (index - (len(lines) - 1) / 2) for rate, _ in points]
            scaled = [found.times(scale) for _, found in points]
            heights = [found.estimate or 0 for found in scaled]
            handles += axes.plot(rates, heights, ls=dash, clip_on=False, **style)
            for rate, found in zip(rates, scaled, strict=True):
                if found.low is not None and found.high is not None:
                    axes.plot([rate, rate], [found.low, found.high], "_-", lw=0.8, color=style["color"])
        axes.set_xscale("log")
        swept = [comparison.where["error_rate"] for comparison in comparisons]
        axes.set_xticks(
            swept, [np.format_float_scientific(rate, 2, trim="-", exp_digits=1) for rate in swept]
        )
        every = [found.estimate or 0 for points in lines.values() for _, found in points]
        _scale(axes, "y", every, percent=first.is_event)
        axes.minorticks_off()
        axes.set(xlabel="bit-error rate", ylabel=_axis_title(first).replace(", with", ",\nwith"))
        axes.grid(axis="y", color=GRID)
        if len(lines) > 1:
            _legend(figure, handles, [", ".join(names) for names in lines])

    numbers = [
        {**dict(zip(factors, names, strict=True)), "error_rate": rate, **_ends(found)}
        for names, points in lines.items()
        for rate, found in points
    ]
    return Chart(draw, _WIDTH, 3.4, numbers)
