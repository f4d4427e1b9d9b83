"""Why values differ: other weights, damage, an importance matrix, requantizing, or a reason not shown."""

from collections.abc import Iterator

from faultscope.bitmap import layer_of
from faultscope.compare.causes.types import tying_differs
from faultscope.compare.layout import EMBEDDING, HEAD
from faultscope.compare.metadata import IMATRIX_KEYS
from faultscope.compare.provenance.history import History
from faultscope.compare.provenance.routes import DIRECT, reproduced_share
from faultscope.compare.records import Cause, Provenance
from faultscope.compare.sample import sample_values
from faultscope.compare.tensors import Changes
from faultscope.compare.wording import n_of, some
from faultscope.container import Model

_MAX_DERIVED_TESTS = 24


def weights_causes(a: Model, b: Model, changes: Changes) -> Iterator[Cause]:
    # What a damaged file lacks is told with its damage.
    lone = changes.named("only_a") * (not b.problems) + changes.named("only_b") * (not a.problems)
    groups = {
        "more than rounding differs in": changes.named("different"),
        "the shape differs in": changes.named("reshaped"),
        "only one file has": [name for name in lone if name != HEAD or not tying_differs(a, b)],
    }
    total = n_of(len(a.by_name | b.by_name), "tensor")
    parts = [
        f"{what} {len(names):,} of {total} ({some(names, 2)})" for what, names in groups.items() if names
    ]
    if not parts:
        return
    if a.architecture != b.architecture:
        lead = f"These are unrelated models, {a.architecture or 'untyped'} and {b.architecture or 'untyped'}"
    else:
        lead = "The weights are not the same"
    evidence = dict(zip(("other_weights", "reshaped", "unmatched"), groups.values(), strict=True))
    yield Cause("different_weights", f"{lead}: {'; '.join(parts)}.", evidence)


def damage_causes(a: Model, b: Model, changes: Changes, *, flips_explain_header: bool) -> Iterator[Cause]:
    if not flips_explain_header:
        for side, model, other in (("A", a, b), ("B", b, a)):
            shared = {(problem.kind, problem.tensor, problem.byte_offset) for problem in other.problems}
            if other.by_name.keys() - model.by_name.keys():
                # Two sets that each lack a shard need not lack the same one.
                shared = {(kind, tensor, offset) for kind, tensor, offset in shared if offset is not None}
            own = [p for p in model.problems if (p.kind, p.tensor, p.byte_offset) not in shared]
            if own:
                yield Cause("unexplained", f"{side} is damaged. {own[0].message}", {"problems": own})
    if names := changes.named("overwritten"):
        n_blocks = sum(t.differing_blocks or 0 for t in changes.tensors if t.change == "overwritten")
        message = f"{n_of(n_blocks, 'block')} in {some(names)} were overwritten or edited, not rounded."
        for side in sorted(set(changes.zeroed.values())):
            message += f" {side} holds zeros there, as an unfinished download or a bad disk leaves."
        yield Cause("unexplained", message, {"tensors": names, "zeroed": changes.zeroed})
    if names := changes.named("undecoded"):
        message = f"The bytes of {some(names)} differ, and ggml can't decode them to say how."
        yield Cause("unexplained", message, {"tensors": names})


def rounding_causes(
    a: Model, b: Model, changes: Changes, histories: tuple[History, History], by_imatrix: list[str]
) -> Iterator[Cause]:
    """`by_imatrix` names the tensors whose types are those of a recipe with an importance matrix."""
    sides = histories[0].provenance, histories[1].provenance
    rounded = changes.named("rounded")
    weighted = _imatrix_cause(changes, sides, by_imatrix, _embedding_is_witness(a, changes))
    requantized = _route_cause(changes, sides) or _gaps_cause(changes, sides) or _derived_cause(a, b, changes)
    yield from filter(None, (weighted, requantized))
    if rounded and not weighted and not requantized:
        yield _undecided(changes, sides)


def _claims(side: Provenance) -> dict[str, object]:
    return {key: value for key, value in side.claims.items() if key.startswith(IMATRIX_KEYS)}


def _embedding_is_witness(a: Model, changes: Changes) -> bool:
    """Whether the embedding is the same in both, in a type that a pass through Q8_0 would have changed."""
    embedding = a.by_name.get(EMBEDDING)
    unchanged = all(tensor.name != EMBEDDING for tensor in changes.tensors)
    return unchanged and embedding is not None and embedding.type.name != "Q8_0"


def _imatrix_cause(
    changes: Changes, sides: tuple[Provenance, Provenance], retyped: list[str], witness: bool
) -> Cause | None:
    answers = [side.imatrix.answer for side in sides]
    claims = [_claims(side) for side in sides]
    routes = [side.route and (side.route.route, side.route.through) for side in sides]
    layers = [t for t in changes.tensors if layer_of(t.name) is not None]
    rounded = [t.name for t in layers if t.change == "rounded"]
    basis = "bytes"
    if sorted(answers) == ["no", "yes"] and any(t.change in ("rounded", "retyped") for t in layers):
        user = answers.index("yes")
        message = (
            f"{'AB'[user]} was quantized with an importance matrix and {'BA'[user]} without: "
            f"{sides[user].imatrix.evidence}."
        )
    elif sorted(answers) == ["unknown", "yes"] and rounded:
        user = answers.index("yes")
        message = (
            f"{'AB'[user]} was quantized with an importance matrix ({sides[user].imatrix.evidence}), "
            f"and {'BA'[user]} shows no sign of one."
        )
    elif (
        answers == ["yes", "yes"]
        and rounded
        and routes[0] == routes[1]
        and routes[0]
        and routes[0][0] != "unknown"
    ):
        message = "Both took one route from the source with an importance matrix, so the matrices differ."
    elif rounded and claims[0] != claims[1] and "no" not in answers and witness:
        basis = "metadata"
        named = (
            "different importance matrices"
            if all(claims)
            else f"an importance matrix in {'AB'[not claims[0]]} only"
        )
        message = (
            f"The metadata claims {named}. The bytes fit that, since the layers are rounded differently "
            "and the embedding is not, but they don't prove it; --source can."
        )
    elif retyped:
        basis = "types"
        user = [side.recipe.nearest for side in sides].index("imatrix")
        message = f"{'AB'[user]} has the types that llama.cpp chooses only when given an importance matrix."
    else:
        return None
    if retyped:
        message += f" With one, the recipe gives {n_of(len(retyped), 'tensor')} another type."
    evidence = {"basis": basis, "bytes_show": answers, "metadata_claims": claims}
    return Cause("imatrix", message, evidence | {"tensors": rounded, "retyped": retyped})


def _route_cause(changes: Changes, sides: tuple[Provenance, Provenance]) -> Cause | None:
    ours, theirs = sides[0].route, sides[1].route
    if not ours or not theirs or ours.through == theirs.through:
        return None
    if "other_weights" in (ours.route, theirs.route) or not changes.named("rounded", "retyped"):
        return None
    ways = [
        f"went through {' and '.join(route.through)}"
        if route.through
        else "came straight from the source"
        if route.route == DIRECT
        else "took a route that was not found"
        for route in (ours, theirs)
    ]
    side, shown = ("B", theirs) if theirs.through else ("A", ours)
    message = f"A {ways[0]} and B {ways[1]}. For {side}, {shown.message}."
    return Cause("requantized", message, {"basis": "source", "through": [ours.through, theirs.through]})


def _gaps_cause(changes: Changes, sides: tuple[Provenance, Provenance]) -> Cause | None:
    differing = changes.named("rounded", "retyped")
    for index, side in enumerate(sides):
        # A model trained on few levels skips them in both files, wherever the type lets that show.
        if sides[1 - index].quantized_up.answer == "no":
            marked = set(side.quantized_up.tensors)
            if names := [name for name in differing if name in marked]:
                message = f"{'AB'[index]} was quantized up from fewer bits: {side.quantized_up.evidence}."
                return Cause("requantized", message, {"basis": "bytes", "tensors": names})
    return None


def _derived_cause(a: Model, b: Model, changes: Changes) -> Cause | None:
    """One file may have been made from the other. That takes most of its matrices, not an odd one."""
    names = [t.name for t in changes.tensors if t.change == "retyped" and t.rms_error is not None]
    if len(names) <= sum(tensor.type.quantized for tensor in a.tensors) / 2:
        return None
    names = names[:: -(-len(names) // _MAX_DERIVED_TESTS)]
    for parent, child, (first, second) in ((a, b, "AB"), (b, a, "BA")):
        pairs = [(parent.by_name[name], child.by_name[name]) for name in names]
        if all(
            old.type.quantized
            and new.type.quantized
            and reproduced_share(sample_values(parent, old), sample_values(child, new), new.type) > 0.98
            for old, new in pairs
        ) and not all(old.n_bytes > new.n_bytes and _widened(child, parent, new.name) for old, new in pairs):
            message = (
                f"{second} was made from the already quantized weights of {first}: quantizing those again "
                f"reproduces all {n_of(len(names), 'sampled tensor')}."
            )
            return Cause("requantized", message, {"basis": "bytes", "tensors": names})
    return None


def _widened(narrow: Model, wide: Model, name: str) -> bool:
    """Going up and back down can restore a tensor, so of two directions that fit, up is the true one."""
    old, new = narrow.by_name[name], wide.by_name[name]
    return reproduced_share(sample_values(narrow, old), sample_values(wide, new), new.type) > 0.98


def _undecided(changes: Changes, sides: tuple[Provenance, Provenance]) -> Cause:
    rounded = [tensor for tensor in changes.tensors if tensor.change == "rounded"]
    share = sum(t.differing_blocks or 0 for t in rounded) / sum(t.blocks or 0 for t in rounded)
    message = (
        f"The same weights are rounded differently in {n_of(len(rounded), 'tensor')} "
        f"({100 * share:.3g}% of their blocks), and the bytes don't show why."
    )
    answers = {side.imatrix.answer for side in sides}
    suspects = ["requantizing", "a source of another precision", "another build of the quantizer"]
    if answers == {"no"}:
        message += " Neither file used an importance matrix."
    else:
        suspects.insert(0, "different importance matrices" if answers == {"yes"} else "an importance matrix")
    message += f" It could be {', '.join(suspects[:-1])} or {suspects[-1]}."
    if not sides[0].route:
        message += " Give --source to test the routes."
    return Cause(
        "unexplained", message, {"tensors": [tensor.name for tensor in rounded], "suspects": suspects}
    )
