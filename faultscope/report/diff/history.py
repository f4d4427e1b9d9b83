"""A file's history, from facts to the sentences of a `Provenance`."""

from msgspec.structs import replace

from faultscope.compare.provenance import records
from faultscope.compare.provenance.routes import DIRECT
from faultscope.compare.records import Mark, Provenance, RecipeMatch, RouteFromSource
from faultscope.report.lists import tally
from faultscope.report.text import counted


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
