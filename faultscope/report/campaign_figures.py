"""The figures of a campaign's page."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from faultscope.campaign import Rate
from faultscope.campaign.breakdowns import DRIFT_BINS
from faultscope.campaign.results import ModelReport, Sweep
from faultscope.report.html import COLOURS, svg
from faultscope.report.text import printable

if TYPE_CHECKING:
    from markupsafe import Markup
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_GRID = "#e6eaef"
_MAX_LABEL = 48


def _label(text: str) -> str:
    text = printable(text)
    return text if len(text) <= _MAX_LABEL else f"\u2026{text[-_MAX_LABEL:]}"


def _bars(rates: Sequence[Rate], scale: float = 100) -> tuple[list[float], list[list[float]]]:
    """Estimates and their distances to the interval's ends. What was not measured is not drawn."""
    points = [math.nan if rate.estimate is None else scale * rate.estimate for rate in rates]
    below = [max(point - scale * rate.low, 0) for point, rate in zip(points, rates, strict=True)]
    above = [max(scale * rate.high - point, 0) for point, rate in zip(points, rates, strict=True)]
    return points, [below, above]


def forest(panels: Mapping[str, Mapping[str, Rate]], *, groups: Mapping[str, str] | None = None) -> "Markup":
    """Rates with their intervals, a row each, in panels that share their rows. A group has one colour."""
    names = list(dict.fromkeys(name for rates in panels.values() for name in rates))
    kinds = list(dict.fromkeys((groups or {}).values()))

    def draw(figure: "Figure") -> None:
        every_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, rates) in zip(every_axes, panels.items(), strict=True):
            for name, rate in rates.items():
                colour = COLOURS[kinds.index(groups[name]) % len(COLOURS) if groups else 0]
                point, ends = _bars([rate])
                axes.errorbar(
                    point,
                    names.index(name),
                    xerr=ends,
                    fmt="o",
                    ms=4.5,
                    capsize=2.5,
                    color=colour,
                    clip_on=False,
                )
            axes.set_xlim(0, min(axes.get_xlim()[1], 100))
            axes.set_xlabel(f"{title} (%)")
            axes.grid(axis="x", color=_GRID)
        every_axes[0].set_yticks(range(len(names)), map(_label, names))
        every_axes[0].set_ylim(len(names) - 0.4, -0.6)

    return svg(draw, width=9 if len(panels) > 1 else 7.5, height=0.7 + 0.25 * len(names))


def drift(model: ModelReport) -> "Markup | None":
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
                axes.axvspan(powers[0], math.log10(floor), color=_GRID, zorder=0, lw=0)
                axes.axvline(math.log10(floor), color=COLOURS[1], lw=1, ls="--")
            axes.text(1.01, 0.5, name, transform=axes.transAxes, va="center")
        for floor in sorted(floors)[-1:]:
            place = every_axes[0].get_xaxis_transform()
            every_axes[0].text(
                math.log10(floor), 1.04, "noise floor", transform=place, ha="center", color=COLOURS[1]
            )
        every_axes[-1].set_xticks(powers, [_power(power) for power in powers])
        every_axes[-1].set_xlim(powers[0], powers[-1])
        every_axes[-1].set_xlabel("mean KL divergence from the clean model (nats)")
        figure.supylabel("faults (%)", fontsize=9)

    return svg(draw, height=1.0 + 0.55 * len(classes))


def _power(power: int) -> str:
    return "10" + str(power).translate(str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹"))


def _logarithmic(axes: "Axes", which: str) -> None:
    from matplotlib.ticker import NullFormatter

    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_formatter(lambda value, _: _power(round(math.log10(value))))
    axis.set_minor_formatter(NullFormatter())


def sweeps(curves: Mapping[str, Sweep], collapse_ratio: float) -> "Markup":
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
                rates, failed, ends, fmt="o-", ms=4, capsize=2.5, color=colour, label=f" {_label(name)}"
            )
            if sweep.half_failure_rate.estimate:
                right.plot(sweep.half_failure_rate.estimate, 50, "D", ms=6, mfc="white", color=colour)
        left.axhline(collapse_ratio, color=COLOURS[5], lw=1, ls="--")
        right.axhline(50, color=COLOURS[5], lw=1, ls="--")
        _logarithmic(left, "x")
        _logarithmic(left, "y")
        left.set(xlabel="bit-error rate", ylabel="perplexity, faulty over clean")
        right.set(xlabel="bit-error rate", ylabel="failed runs (%)", ylim=(-3, 103))
        if len(curves) > 1:
            figure.legend(loc="outside lower center", ncols=3)

    return svg(draw, width=9, height=3.3)
