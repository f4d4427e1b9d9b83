"""Where a file came from, in words."""

from collections import Counter
from typing import TYPE_CHECKING

from faultscope.layout.bitmap.summary import Summary
from faultscope.report.text import Lines, counted, headline, more_line, percent, table

# Plain `inspect` imports this module, and should not pay for the comparison's.
if TYPE_CHECKING:
    from faultscope.compare.records import Mark, Provenance

HEADS = {
    "tied": "tied to the embedding",
    "copy": "a byte copy of the embedding",
    "separate": "its own tensor",
    None: "none",
}
_ROUTES = {
    "direct": "straight from the source",
    "requantized": "requantized",
    "other_weights": "not made from this source",
    "unknown": "can't tell",
}


def _answer(mark: "Mark") -> str:
    answer = "can't tell" if mark.answer == "unknown" else mark.answer
    return f"{answer}: {mark.evidence}"


def shown_facts(provenance: "Provenance") -> dict[str, str]:
    """What the bytes show, as against what the metadata claims."""
    fallbacks = Counter(
        (choice.expected, choice.type, choice.row_length) for choice in provenance.recipe.fallbacks
    )
    fell_back = "; ".join(
        f"{counted(count, 'tensor')} from {asked} to {got} (rows of {row:,})"
        for (asked, got, row), count in fallbacks.most_common()
    )
    facts = {
        "recipe": provenance.recipe.message,
        "shape fallback": fell_back or ("none" if provenance.recipe.nearest else "can't tell"),
        "head": HEADS[provenance.head],
        "importance matrix": _answer(provenance.imatrix),
        "BF16 origin": _answer(provenance.bf16_origin),
        "quantized up": _answer(provenance.quantized_up),
    }
    if route := provenance.route:
        through = f" through {' and '.join(route.through)}" if route.route == "requantized" else ""
        facts["route"] = f"{_ROUTES[route.route]}{through}: {route.message}"
        facts["error against source"] = percent(route.relative_error, 4)
    return facts


def provenance_lines(provenance: "Provenance", owner: str) -> Lines:
    yield ""
    yield headline(f"{owner} bytes show")
    yield from table(("", ""), shown_facts(provenance).items(), align="ll")
    if provenance.claims:
        yield headline(f"{owner} metadata claims")
        yield from table(
            ("", ""), ((key, str(value)[:200]) for key, value in provenance.claims.items()), align="ll"
        )


def provenance_section(summary: Summary, *, tensors: bool) -> Lines:
    """The lines on a summary's provenance, if it has one."""
    provenance: Provenance | None = getattr(summary, "provenance", None)
    if provenance is None:
        return
    yield from provenance_lines(provenance, "The")
    choices = [(choice, "departs") for choice in provenance.recipe.departures]
    choices += [(choice, "fell back") for choice in provenance.recipe.fallbacks]
    if choices:
        listed = choices if tensors else choices[:8]
        yield ""
        yield from table(
            ("tensor", "type", "recipe", "row", "why"),
            ((c.tensor, c.type, c.expected, f"{c.row_length:,}", why) for c, why in listed),
            align="lllrl",
        )
        yield from more_line(len(choices) - len(listed), "--tensors")
