"""Why tensors have other types: head tying, the recipe, their shapes or an importance matrix."""

from collections.abc import Iterator

from faultscope.compare.layout import EMBEDDING, HEAD, is_copy, same_shape
from faultscope.compare.provenance.history import History
from faultscope.compare.records import Cause, Head
from faultscope.compare.sample import readable, same_origin, sample_values
from faultscope.compare.wording import n_of, tally
from faultscope.container import Model, Tensor

Retyped = list[tuple[Tensor, Tensor]]


def retyped_tensors(a: Model, b: Model) -> Retyped:
    shared = ((ours, b.by_name[name]) for name, ours in a.by_name.items() if name in b.by_name)
    return [(ours, theirs) for ours, theirs in shared if ours.type != theirs.type]


def tying_differs(a: Model, b: Model) -> bool:
    """A head that is in a missing shard is not tied."""
    whole = not any("shard" in problem.kind for problem in a.problems + b.problems)
    return whole and {a.head_tied, b.head_tied} == {True, False}


def tying_cause(a: Model, b: Model, heads: tuple[Head | None, Head | None], *, read_values: bool) -> Cause:
    tied, untied, (first, second) = (a, b, "AB") if a.head_tied else (b, a, "BA")
    head, shared, own = untied.by_name[HEAD], tied.by_name[EMBEDDING], untied.by_name.get(EMBEDDING)
    message = (
        f"{first} ties its head to the embedding, while {second} stores {HEAD} "
        f"({head.type.name}, {head.n_bytes:,} bytes)."
    )
    relation = "not compared"
    if "copy" in heads:
        relation = "byte copy"
        message += " That head is a byte copy of its embedding, so it adds size and nothing else."
    elif read_values and is_copy(untied, head, tied, shared):
        relation = "byte copy of the other file's"
        message += f" That head is a byte copy of {first}'s embedding."
    elif read_values and readable(head) and readable(shared) and same_shape(head, shared):
        same = same_origin(sample_values(untied, head), sample_values(tied, shared), (head.type, shared.type))
        relation = "same weights" if same else "other weights"
        message += " That head holds " + (
            "the embedding's weights, rounded differently."
            if same
            else "weights of its own, so the two files compute different logits."
        )
    if own and own.type != shared.type:
        message += f" The embedding is {shared.type.name} in {first} and {own.type.name} in {second}."
    evidence = {"tied": first.lower(), "head_type": head.type.name, "head_bytes": head.n_bytes}
    return Cause("head_tying", message, evidence | {"head_and_embedding": relation})


def _by_recipe(histories: tuple[History, History], ours: Tensor, theirs: Tensor) -> bool:
    return histories[0].asked(ours) is not None and histories[1].asked(theirs) is not None


def chosen_by_imatrix(a: Model, b: Model, histories: tuple[History, History]) -> list[str]:
    """The tensors whose types differ just as the recipe does with and without an importance matrix."""
    nearest = {history.provenance.recipe.nearest for history in histories}
    if a.label != b.label or nearest != {"standard", "imatrix"}:
        return []
    plans = histories[0].plans
    return [
        ours.name
        for ours, theirs in retyped_tensors(a, b)
        if _by_recipe(histories, ours, theirs)
        and plans["standard"].types.get(ours.name) != plans["imatrix"].types.get(ours.name)
    ]


def type_causes(
    a: Model, b: Model, histories: tuple[History, History], explained: list[str]
) -> Iterator[Cause]:
    """`explained` names tensors whose types another cause accounts for."""
    mixed: Retyped = []
    fallen: Retyped = []
    skip = set(explained)
    for ours, theirs in retyped_tensors(a, b):
        asked = histories[0].asked(ours), histories[1].asked(theirs)
        fell_back = any(
            wish not in (None, t.type.name) for wish, t in zip(asked, (ours, theirs), strict=True)
        )
        by_tying = ours.name == EMBEDDING and tying_differs(a, b) and _moved_by_tying(a, b, histories)
        if ours.name in skip or by_tying:
            continue
        if fell_back and (asked[0] == asked[1] or a.label != b.label):
            fallen.append((ours, theirs))
        if not (fell_back and asked[0] == asked[1]):
            mixed.append((ours, theirs))
    if mixed:
        yield _mix_cause(a, b, histories, mixed)
    if fallen:
        names = {ours.name for ours, _ in fallen}
        parts = []
        for side, history in zip("AB", histories, strict=True):
            choices = [choice for choice in history.provenance.recipe.fallbacks if choice.tensor in names]
            if choices:
                parts.append(
                    f"in {side}, " + tally(f"{c.expected} to {c.type} at {c.row_length:,}" for c in choices)
                )
        message = f"Rows that the recipe's blocks don't divide fell back to other types: {'; '.join(parts)}."
        yield Cause("shape_fallback", message, _evidence(fallen))


def _moved_by_tying(a: Model, b: Model, histories: tuple[History, History]) -> bool:
    """A tied embedding gets the head's type, and an untied one the recipe's own."""
    if a.label != b.label:
        return False
    if histories[0].plans and histories[1].plans:
        ours, theirs = a.by_name[EMBEDDING], b.by_name[EMBEDDING]
        return histories[0].follows("standard", ours) and histories[1].follows("standard", theirs)
    return a.head is not None and b.head is not None and a.head.type == b.head.type


def _evidence(pairs: Retyped) -> dict[str, object]:
    return {
        "tensors": [ours.name for ours, _ in pairs],
        "bytes": sum(theirs.n_bytes - ours.n_bytes for ours, theirs in pairs),
    }


def _mix_cause(a: Model, b: Model, histories: tuple[History, History], mixed: Retyped) -> Cause:
    labels = [model.label.name if model.label else "nothing" for model in (a, b)]
    swaps = tally(f"{ours.type.name} to {theirs.type.name}" for ours, theirs in mixed)
    message = f"The type differs in {n_of(len(mixed), 'tensor')}, from A to B: {swaps}."
    if labels[0] != labels[1]:
        message += f" A is labelled {labels[0]} and B {labels[1]}."
    recipes = [history.provenance.recipe for history in histories]
    for side, recipe in zip("AB", recipes, strict=True):
        if recipe.nearest and (recipe.departures or labels[0] == labels[1]):
            message += f" {side} {recipe.message}."
    return Cause(
        "type_mix", message, _evidence(mixed) | {"labels": labels, "recipes": [r.nearest for r in recipes]}
    )
