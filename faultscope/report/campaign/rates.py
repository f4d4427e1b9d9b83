"""A rate and its interval in words."""

from faultscope.report.text import percent
from faultscope.stats.interval import Rate

# A lower end this far under the upper one is shown as 0.
_NEGLIGIBLE = 1e-4
_CLOSE = 0.95


def interval(rate: Rate) -> str:
    if rate.estimate is None:
        return ""
    if rate.low == rate.high:
        return "exact"
    digits = 3 if rate.high < 2 * rate.low else 2
    low = rate.low if rate.low > _NEGLIGIBLE * rate.high else 0
    # Rounded more coarsely than the estimate, an end that is close to it could land on its other side.
    low_digits = 3 if low > _CLOSE * rate.estimate else digits
    return f"{percent(low, low_digits)} to {percent(rate.high, digits)}"


def point(rate: Rate) -> str:
    return "not measured" if rate.estimate is None else percent(rate.estimate)


def with_interval(rate: Rate) -> str:
    return point(rate) if rate.estimate is None else f"{point(rate)} ({interval(rate)})"


def rate_cells(rate: Rate) -> tuple[str, str, str]:
    """A table's cells for its trials, its estimate and its interval."""
    return f"{rate.trials:,}", point(rate), interval(rate)
