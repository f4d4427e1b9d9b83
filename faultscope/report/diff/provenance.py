"""Where a file came from, in words."""

from collections import Counter

from msgspec.structs import replace

from faultscope.compare.provenance import records
from faultscope.compare.provenance.routes import DIRECT
from faultscope.compare.records import Mark, Provenance, RecipeMatch, RouteFromSource
from faultscope.report.lists import tally
from faultscope.report.text import Lines, counted, headline, more_line, percent, table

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


def worded_provenance(found: Provenance) -> Provenance:
    marks = {"imatrix": found.imatrix, "bf16_origin": found.bf16_origin, "quantized_up": found.quantized_up}
    return replace(
        found,
        recipe=replace(found.recipe, message=_recipe_phrase(found.recipe)),
        route=found.route and replace(found.route, message=_route_phrase(found.route)),
        **{name: replace(mark, evidence=_evidence(mark)) for name, mark in marks.items()},
    )


def _recipe_phrase(fit: RecipeMatch) -> str:
    if fit.failure:
        return f"can't tell llama.cpp's recipe: {fit.failure}"
    departing = counted(len(fit.departures), "tensor")
    if fit.nearest == "pure":
        return f"is {fit.label} as --pure makes it, unlike the recipe in {departing}"
    recipe = f"llama.cpp's recipe for {fit.label}"
    if fit.nearest == "imatrix":
        recipe += " with an importance matrix"
    if not fit.departures:
        return f"follows {recipe}"
    swaps = tally(f"{choice.type} for {choice.expected}" for choice in fit.departures)
    return f"departs from {recipe} in {departing}: {swaps}"


def _evidence(mark: Mark) -> str:
    marked = counted(len(mark.tensors), "tensor")
    match mark:
        case records.Unread():
            return "only the header was read"
        case records.TypeNeedsImatrix():
            return f"llama.cpp makes {mark.type} only with one"
        case records.NoWeightedType():
            return "no layer has a type that an importance matrix affects"
        case records.SearchedScales(n_blocks=0):
            return "the file's types keep no mark of one"
        case records.SearchedScales():
            blocks = counted(mark.n_blocks, "sampled block")
            return f"{mark.n_searched:,} of {blocks} have a scale that only a weighted search gives"
        case records.PlainlyReproduced():
            return "quantizing the source without one reproduces every sampled tensor"
        case records.OnlyEmbeddingReproduced():
            return "the plain quantizer reproduces the embedding, which takes none, but not the layers"
        case records.OnlyBf16Bits():
            return f"the values or scales of {marked} ({', '.join(mark.types)}) have only BF16's 8 bits"
        case records.MoreBitsThanBf16():
            return f"the values of {counted(mark.n_tensors, 'unquantized tensor')} have more bits than BF16"
        case records.SkippedLevels():
            few = (
                f", with at most {mark.most_levels} different values in 32" if mark.most_levels <= 16 else ""
            )
            return f"the weights of {marked} skip levels that their type offers{few}"
        case records.NoSkippedLevels():
            tested = counted(mark.n_tensors, "tensor")
            return f"none of {tested} skips levels (a pass through more bits leaves no mark)"
    return "no tensor would keep the mark"


def _route_phrase(trace: RouteFromSource) -> str:
    sampled = counted(len(trace.tensors), "sampled tensor")
    if trace.route == "other_weights":
        return f"{trace.n_unrelated:,} of {sampled} are no rounding of the source's"
    routes = [route for route in trace.tensors.values() if route]
    phrase = f"ggml reproduces {len(routes):,} of {sampled}"
    if routes:
        phrase += ": " + tally(route if route == DIRECT else f"through {route}" for route in routes)
    if trace.through and trace.through[0] not in routes:
        return f"{phrase}; in the rest, weights that {trace.through[0]} makes equal stay equal"
    if trace.route == "direct" and trace.n_missed:
        return f"{phrase}; the rest took an importance matrix and show no other type on the way"
    return phrase


def _answer(mark: Mark) -> str:
    answer = "can't tell" if mark.answer == "unknown" else mark.answer
    return f"{answer}: {mark.evidence}"


def shown_facts(provenance: Provenance) -> dict[str, str]:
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


def provenance_lines(provenance: Provenance, owner: str) -> Lines:
    yield ""
    yield headline(f"{owner} bytes show")
    yield from table(("", ""), shown_facts(provenance).items(), align="ll")
    if provenance.claims:
        yield headline(f"{owner} metadata claims")
        yield from table(
            ("", ""), ((key, str(value)[:200]) for key, value in provenance.claims.items()), align="ll"
        )


def provenance_section(provenance: Provenance, *, tensors: bool) -> Lines:
    """What `inspect --provenance` adds."""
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
