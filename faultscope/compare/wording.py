"""Phrases that the messages of causes and provenance share."""

from collections import Counter
from collections.abc import Iterable, Sequence


def n_of(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def some(names: Sequence[str], limit: int = 3) -> str:
    shown = ", ".join(name[:80] for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def tally(items: Iterable[str]) -> str:
    """`Q4_K to Q5_0 (166), Q6_K to Q8_0 (15)`, the commonest first."""
    return some([f"{item} ({count:,})" for item, count in Counter(items).most_common()], 4)
