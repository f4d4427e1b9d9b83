"""How the study writes a figure. An estimate is rounded to what its interval can bear."""

from collections.abc import Iterable, Sequence

from faultscope.report.text import number
from faultscope.stats.interval import Rate, Ratio


def interval(found: Rate | Ratio, *, scale: float = 1, unit: str = "", digits: int = 3) -> str:
    estimate, low, high = (number(scale * end, digits) for end in (found.estimate, found.low, found.high))
    return f"{estimate}{unit} ({low} to {high})"


def rate(found: Rate) -> str:
    """A small rate. It has a third digit if it is known to a tenth of itself."""
    return interval(found, scale=100, unit="%", digits=3 if found.has_precision(0.1) else 2)


def share(found: Rate | Ratio) -> str:
    estimate, low, high = (f"{100 * end:.1f}" for end in (found.estimate, found.low, found.high))
    return f"{estimate}% ({low} to {high})"


def times(found: Ratio) -> str:
    decimals = 2 if found.estimate < 10 else 1
    estimate, low, high = (f"{end:.{decimals}f}" for end in (found.estimate, found.low, found.high))
    return f"{estimate} ({low} to {high})"


def millions(found: Rate) -> str:
    return interval(found, scale=1e-6, unit=" M")


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *rows))
