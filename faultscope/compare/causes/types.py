"""Why tensors have other types: head tying, the recipe, their shapes or an importance matrix."""

from collections.abc import Iterator

from faultscope.compare.causes.records import HeadRelation, HeadTying, ShapeFallback, TypeMix
from faultscope.compare.layout import head_kind, is_copy, same_shape
from faultscope.compare.pair import Pair
from faultscope.compare.provenance.history import History
from faultscope.compare.records import Reason
from faultscope.compare.sample import TensorPair, readable
from faultscope.compare.values import gap_between_roundings
from faultscope.layout.container import Model, Tensor
from faultscope.layout.container.model import EMBEDDING, HEAD

Histories = tuple[History, History]
Retyped = list[tuple[Tensor, Tensor]]


def retyped_tensors(a: Model, b: Model) -> Retyped:
    shared = ((ours, b.by_name[name]) for name, ours in a.by_name.items() if name in b.by_name)
    return [(ours, theirs) for ours, theirs in shared if ours.type != theirs.type]


def tying_differs(a: Model, b: Model) -> bool:
    """Whether just one file ties its head. A head that is in a missing shard is not tied."""
    return a.has_all_shards and b.has_all_shards and {a.head_tied, b.head_tied} == {True, False}


def head_tying(a: Model, b: Model, *, read_values: bool) -> HeadTying:
    tied, untied = (a, b) if a.head_tied else (b, a)
    head, own = untied.by_name[HEAD], untied.by_name.get(EMBEDDING)
    return HeadTying(
        tied="a" if a.head_tied else "b",
        head_type=head.type.name,
        head_bytes=head.n_bytes,
        head_and_embedding=_head_relation(tied, untied) if read_values else "not compared",
        tied_embedding_type=tied.by_name[EMBEDDING].type.name,
        untied_embedding_type=own.type.name if own else None,
    )


def _head_relation(tied: Model, untied: Model) -> HeadRelation:
    head, shared = untied.by_name[HEAD], tied.by_name[EMBEDDING]
    if head_kind(untied, read_values=True) == "copy":
        return "byte copy"
    if is_copy(untied, head, tied, shared):
        return "byte copy of the other file's"
    if not same_shape(head, shared):
        return "other weights"
    if not (readable(head) and readable(shared)):
        return "not compared"
    gap, strays = gap_between_roundings(Pair(untied, tied), TensorPair(untied, head, tied, shared))
    return "same weights" if gap.same_origin and not strays.share else "other weights"


def _by_recipe(histories: Histories, ours: Tensor, theirs: Tensor) -> bool:
    return histories[0].asked(ours) is not None and histories[1].asked(theirs) is not None


def chosen_by_imatrix(a: Model, b: Model, histories: Histories) -> list[str]:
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


def type_causes(a: Model, b: Model, histories: Histories, explained: list[str]) -> Iterator[Reason]:
    """Why tensors have other types, leaving out those in `explained`, which have another cause."""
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
        only_by_fallback = fell_back and asked[0] == asked[1]
        if only_by_fallback or (fell_back and a.label != b.label):
            fallen.append((ours, theirs))
        if not only_by_fallback:
            mixed.append((ours, theirs))
    if mixed:
        yield TypeMix(
            tensors=[ours.name for ours, _ in mixed],
            bytes=_added_bytes(mixed),
            labels=[model.label.name if model.label else "nothing" for model in (a, b)],
            recipes=[history.provenance.recipe.nearest for history in histories],
        )
    if fallen:
        yield ShapeFallback(tensors=[ours.name for ours, _ in fallen], bytes=_added_bytes(fallen))


def _moved_by_tying(a: Model, b: Model, histories: Histories) -> bool:
    """Whether tying explains the embeddings' types: a tied one gets the head's, an untied one its own."""
    if a.label != b.label:
        return False
    if histories[0].plans and histories[1].plans:
        ours, theirs = a.by_name[EMBEDDING], b.by_name[EMBEDDING]
        return histories[0].follows("standard", ours) and histories[1].follows("standard", theirs)
    return a.head is not None and b.head is not None and a.head.type == b.head.type


def _added_bytes(pairs: Retyped) -> int:
    return sum(theirs.n_bytes - ours.n_bytes for ours, theirs in pairs)
