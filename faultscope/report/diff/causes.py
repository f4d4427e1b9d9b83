"""The causes of a comparison in words. A sentence may draw on the comparison's other facts."""

from functools import singledispatch

from msgspec.structs import replace

from faultscope.compare.causes import records
from faultscope.compare.pair import MAX_FLIPS
from faultscope.compare.records import Comparison, FileOutline, Provenance, Reason, TensorChange, Which
from faultscope.report.diff.conversions import converted_message
from faultscope.report.diff.keys import key_detail, keys_message
from faultscope.report.diff.provenance import worded_provenance
from faultscope.report.lists import some, tally, tensor_list
from faultscope.report.text import counted, percent


def worded_comparison(found: Comparison) -> Comparison:
    a, b = (
        replace(side, provenance=side.provenance and worded_provenance(side.provenance))
        for side in (found.a, found.b)
    )
    metadata = [replace(change, detail=key_detail(change)) for change in found.metadata]
    result = replace(found, verdict=_verdict(found), a=a, b=b, metadata=metadata)
    return replace(
        result, causes=[replace(each, message=_message(each.evidence, result)) for each in found.causes]
    )


def _verdict(found: Comparison) -> str:
    if found.same:
        if found.layout_only:
            return "same layout and metadata; values were not compared"
        return "identical, byte for byte"
    kinds = ", ".join(dict.fromkeys(cause.kind.replace("_", " ") for cause in found.causes))
    if found.tensors or found.layout_only:
        return f"different: {kinds}"
    return f"same tensors, but different: {kinds}"


def _sides(result: Comparison, first: Which = "a") -> list[tuple[str, FileOutline]]:
    sides = [("A", result.a), ("B", result.b)]
    return sides if first == "a" else sides[::-1]


def _provenances(result: Comparison, first: Which = "a") -> list[tuple[str, Provenance]]:
    """Each file's letter and provenance. Both have one wherever a cause is laid to the quantizer."""
    return [(letter, side.provenance) for letter, side in _sides(result, first) if side.provenance]


def _changes(result: Comparison, names: list[str]) -> list[TensorChange]:
    wanted = set(names)
    return [tensor for tensor in result.tensors if tensor.name in wanted]


@singledispatch
def _message(reason: Reason, result: Comparison) -> str:
    raise NotImplementedError(type(reason))


_message.register(records.KeysDiffer, keys_message)
_message.register(records.Converted, lambda reason, _: converted_message(reason))


@_message.register
def _versions(reason: records.VersionsDiffer, result: Comparison) -> str:
    return f"A is GGUF version {reason.versions[0]} and B version {reason.versions[1]}."


@_message.register
def _foreign_shards(reason: records.ForeignShards, result: Comparison) -> str:
    shards = some(
        [f"shard {number} ({name})" for number, name in zip(reason.shards, reason.files, strict=True)]
    )
    owners = " or ".join(side.upper() for side in reason.sides)
    what = (
        "Other weights"
        if any(t.change == "different" for t in _changes(result, reason.tensors))
        else "Other bytes"
    )
    return (
        f"{what} fill {shards}, in {counted(len(reason.tensors), 'tensor')}, while the other shards agree. "
        f"So {owners} seems to mix two uploads. Download all shards from one revision."
    )


@_message.register
def _different_weights(reason: records.DifferentWeights, result: Comparison) -> str:
    parts = []
    if reason.other_weights:
        errors = [
            t.relative_error for t in _changes(result, reason.other_weights) if t.relative_error is not None
        ]
        size = f", by up to {percent(max(errors))} of their size" if errors else ""
        count = counted(len(reason.other_weights), "tensor")
        parts.append(f"more than rounding differs in {count} ({tensor_list(reason.other_weights)}){size}")
    if reason.reshaped:
        shapes = [
            f"{t.name} is {list(t.shape_a or ())} in A and {list(t.shape_b or ())} in B"
            for t in _changes(result, reason.reshaped)
        ]
        parts.append(f"the shape differs in {counted(len(shapes), 'tensor')} ({some(shapes, 2)})")
    for letter, change in (("A", "only_a"), ("B", "only_b")):
        if names := [t.name for t in _changes(result, reason.unmatched) if t.change == change]:
            parts.append(f"only {letter} has {tensor_list(names)}")
    lead = "The weights are not the same"
    if not reason.same_family:
        names = [side.architecture or "untyped" for side in (result.a, result.b)]
        lead = f"These are unrelated models, {names[0]} and {names[1]}"
    return f"{lead}: {'; '.join(parts)}."


@_message.register
def _bit_flips(reason: records.BitFlips, result: Comparison) -> str:
    places = []
    if reason.tensors:
        places.append(some(reason.tensors))
    if reason.outside_tensors:
        places.append("the header or padding")
    sentences = [f"{counted(reason.count, 'bit')} flipped, in {' and in '.join(places)}."]
    if reason.header_borrowed_by:
        (side, _), (other, _) = _sides(result, reason.header_borrowed_by)
        sentences.append(f"That changes how {side}'s header parses, so it was read through {other}'s.")
    if reason.outside_tensors and len(result.a.problems) != len(result.b.problems):
        sentences.append(max(result.a.problems, result.b.problems, key=len)[0].message)
    if reason.count > MAX_FLIPS:
        sentences.append(f"Tensors past the limit of {MAX_FLIPS:,} addresses are left out of the list.")
    return " ".join(sentences)


@_message.register
def _head_tying(reason: records.HeadTying, result: Comparison) -> str:
    (tied, _), (untied, _) = _sides(result, reason.tied)
    relations = {
        "byte copy": "That head is a byte copy of its embedding, so it adds size and nothing else.",
        "byte copy of the other file's": f"That head is a byte copy of {tied}'s embedding.",
        "same weights": "That head holds the embedding's weights, rounded differently.",
        "other weights": "That head holds weights of its own, so the two files compute different logits.",
    }
    sentences = [
        f"{tied} ties its head to the embedding, while {untied} stores output.weight "
        f"({reason.head_type}, {reason.head_bytes:,} bytes)."
    ]
    if reason.head_and_embedding in relations:
        sentences.append(relations[reason.head_and_embedding])
    if reason.untied_embedding_type not in (None, reason.tied_embedding_type):
        sentences.append(
            f"The embedding is {reason.tied_embedding_type} in {tied} and "
            f"{reason.untied_embedding_type} in {untied}."
        )
    return " ".join(sentences)


@_message.register
def _type_mix(reason: records.TypeMix, result: Comparison) -> str:
    swaps = tally(f"{t.type_a} to {t.type_b}" for t in _changes(result, reason.tensors))
    count = counted(len(reason.tensors), "tensor")
    sentences = [
        f"The type differs in {count}, from A to B: {swaps}. They are {tensor_list(reason.tensors)}."
    ]
    same_label = reason.labels[0] == reason.labels[1]
    if not same_label:
        sentences.append(f"A is labelled {reason.labels[0]} and B {reason.labels[1]}.")
    for letter, provenance in _provenances(result):
        if provenance.recipe.nearest and (provenance.recipe.departures or same_label):
            sentences.append(f"{letter} {provenance.recipe.message}.")
    if all(t.change in ("retyped", "rounded") and t.rms_error is not None for t in result.tensors):
        sentences.append("As far as rounding lets it show, the weights are identical.")
    return " ".join(sentences)


@_message.register
def _shape_fallback(reason: records.ShapeFallback, result: Comparison) -> str:
    names, parts = set(reason.tensors), []
    for letter, provenance in _provenances(result):
        if choices := [choice for choice in provenance.recipe.fallbacks if choice.tensor in names]:
            swaps = tally(f"{c.expected} to {c.type} at {c.row_length:,}" for c in choices)
            parts.append(f"in {letter}, {swaps}")
    return f"Rows that the recipe's blocks don't divide fell back to other types: {'; '.join(parts)}."


@_message.register
def _imatrix(reason: records.ImatrixDiffers, result: Comparison) -> str:
    (user, provenance), (other, _) = _provenances(result, reason.side or "a")
    shown = provenance.imatrix.evidence
    claimed = f"an importance matrix in {user} only" if reason.side else "different importance matrices"
    message = {
        "in one only": f"{user} was quantized with an importance matrix and {other} without: {shown}.",
        "shown in one": (
            f"{user} was quantized with an importance matrix ({shown}), and {other} shows no sign of one."
        ),
        "different ones": (
            "Both took one route from the source with an importance matrix, so the matrices differ."
        ),
        "claimed": (
            f"The metadata claims {claimed}. The bytes fit that, since the layers are rounded differently "
            "and the embedding is not, but they don't prove it; --source can."
        ),
        "types": f"{user} has the types that llama.cpp chooses only when given an importance matrix.",
    }[reason.use]
    if reason.retyped:
        message += f" With one, the recipe gives {counted(len(reason.retyped), 'tensor')} another type."
    return message


@_message.register
def _other_route(reason: records.OtherRoute, result: Comparison) -> str:
    routes = {letter: provenance.route for letter, provenance in _provenances(result) if provenance.route}
    ways = []
    for letter, route in routes.items():
        if route.through:
            ways.append(f"{letter} went through {' and '.join(route.through)}")
        elif route.route == "direct":
            ways.append(f"{letter} came straight from the source")
        else:
            ways.append(f"{letter} took a route that was not found")
    shown = "B" if reason.through[1] else "A"
    return f"{' and '.join(ways)}. For {shown}, {routes[shown].message}."


@_message.register
def _quantized_up(reason: records.QuantizedUp, result: Comparison) -> str:
    letter, provenance = _provenances(result, reason.side)[0]
    return f"{letter} was quantized up from fewer bits: {provenance.quantized_up.evidence}."


@_message.register
def _made_from_other(reason: records.MadeFromOther, result: Comparison) -> str:
    (child, _), (parent, _) = _sides(result, reason.side)
    return (
        f"{child} was made from the already quantized weights of {parent}: quantizing those again "
        f"reproduces all {counted(len(reason.tensors), 'sampled tensor')}."
    )


@_message.register
def _damaged(reason: records.Damaged, result: Comparison) -> str:
    return f"{reason.side.upper()} is damaged. {reason.problems[0].message}"


@_message.register
def _overwritten(reason: records.Overwritten, result: Comparison) -> str:
    sentences = []
    if names := [name for name in reason.tensors if name not in reason.first_rows]:
        n_blocks = sum(tensor.differing_blocks or 0 for tensor in _changes(result, names))
        sentences.append(
            f"{counted(n_blocks, 'block')} in {some(names)} were overwritten or edited, not rounded."
        )
    if places := [f"{name} (first in row {row:,})" for name, row in reason.first_rows.items()]:
        sentences.append(
            f"Some weights of {some(places)} differ by more than any rounding: one file has flipped bits "
            "there, or was overwritten or edited."
        )
    for side in sorted(set(reason.zeroed.values())):
        sentences.append(f"{side} holds zeros there, as an unfinished download or a bad disk leaves.")
    return " ".join(sentences)


@_message.register
def _undecoded(reason: records.Undecoded, result: Comparison) -> str:
    return f"The bytes of {some(reason.tensors)} differ, and ggml can't decode them to say how."


@_message.register
def _rounded_differently(reason: records.RoundedDifferently, result: Comparison) -> str:
    rounded = _changes(result, reason.tensors)
    share = sum(t.differing_blocks or 0 for t in rounded) / sum(t.blocks or 0 for t in rounded)
    provenances = [provenance for _, provenance in _provenances(result)]
    sentences = [
        f"The same weights are rounded differently in {counted(len(rounded), 'tensor')} "
        f"({percent(share)} of their blocks), and the bytes don't show why."
    ]
    if all(provenance.imatrix.answer == "no" for provenance in provenances):
        sentences.append("Neither file used an importance matrix.")
    sentences.append(f"It could be {', '.join(reason.suspects[:-1])} or {reason.suspects[-1]}.")
    if not provenances[0].route:
        sentences.append("Give --source to test the routes.")
    return " ".join(sentences)


@_message.register
def _rearranged(reason: records.Rearranged, result: Comparison) -> str:
    respects = (
        [f"aligned to {counted(n_bytes, 'byte')}" for n_bytes in reason.alignment or ()],
        [f"in {counted(n_files, 'file')}" for n_files in reason.shards or ()],
        list(reason.byte_order or ()),
    )
    parts = [f"A is {ours} and B {theirs}" for ours, theirs in filter(None, respects)]
    if reason.moved:
        parts.insert(0, f"the tensors are in another order ({len(reason.moved):,} moved)")
    if reason.keys and not parts:
        parts.append(f"the keys that describe it differ ({some(reason.keys)})")
    return f"The arrangement differs: {'; '.join(parts)}."


@_message.register
def _only_bytes_differ(reason: records.OnlyBytesDiffer, result: Comparison) -> str:
    what = {
        "key order": "the metadata keys are in another order",
        "dimensions": "some shapes are written with more dimensions of size 1",
        "padding": "the padding or the placement of the tensors differs",
    }[reason.what]
    return f"No key or tensor was found to differ, but {what}."
