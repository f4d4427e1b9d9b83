"""What every HTML report is made of: one file that opens offline, with every value escaped."""

import io
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

from faultscope.report import text

if TYPE_CHECKING:
    from markupsafe import Markup
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

COLOURS = ("#2563a8", "#d1495b", "#2a9d8f", "#e9a03b", "#7b5ea7", "#66727f", "#8c5a3c", "#d46fb0")

_STYLE = {
    # Labels come from models: they stay text, and a dollar sign in one is no formula.
    "svg.fonttype": "none",
    "text.parse_math": False,
    "svg.hashsalt": "faultscope",
    # TrueType, since journals refuse Type 3 fonts.
    "pdf.fonttype": 42,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#66727f",
    "legend.frameon": False,
}
_METADATA_LEFT_OUT = {
    "svg": ("Creator", "Date", "Format", "Type"),
    "pdf": ("CreationDate", "Creator", "Producer"),
}


def render(template: str, **values: Any) -> str:
    """Fill a template that extends `base.html`. Its filters are the terminal's number formats."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("faultscope.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    for format_ in (text.number, text.percent, text.size, text.duration, text.printable):
        environment.filters[format_.__name__] = format_
    environment.filters["commas"] = "{:,}".format
    return environment.get_template(template).render(**values)


def svg(draw: "Callable[[Figure], None]", *, width: float = 7.5, height: float = 3.0) -> "Markup":
    """A figure as inline SVG."""
    from markupsafe import Markup

    document = figure_bytes(draw, "svg", width=width, height=height).decode()
    return Markup(document[document.index("<svg") :])


def figure_bytes(
    draw: "Callable[[Figure], None]", format: Literal["svg", "pdf"], *, width: float, height: float
) -> bytes:
    """A figure's file, the same on every run."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        matplotlib.rcParams.update(_STYLE)  # type: ignore[arg-type]
        matplotlib.rcParams["axes.prop_cycle"] = f"cycler(color={list(COLOURS)})"
        figure = Figure((width, height), layout="constrained")
        draw(figure)
        out = io.BytesIO()
        for axes in figure.axes:
            # Long names at the left would otherwise push an axis's title off the figure.
            axes.xaxis.label.set_wrap(True)
        figure.savefig(out, format=format, metadata=dict.fromkeys(_METADATA_LEFT_OUT[format]))
    return out.getvalue()


def logarithmic(
    axes: "Axes", which: Literal["x", "y"], label: "Callable[[float], str]" = "{:g}".format
) -> None:
    """Give an axis a log scale with plain labels, since mathtext is off."""
    axes.set(**{f"{which}scale": "log"})
    axis = axes.xaxis if which == "x" else axes.yaxis
    axis.set_major_formatter(lambda value, _: label(value))
    axis.set_minor_formatter(lambda *_: "")
