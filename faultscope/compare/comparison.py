"""The whole comparison of two models: gather the differences, then name their causes."""

from collections.abc import Iterator
from typing import Literal, get_args

import numpy as np

from faultscope.compare import layout
from faultscope.compare.causes import flips, types as type_causes, values as value_causes
from faultscope.compare.metadata import key_causes, key_changes
from faultscope.compare.provenance.history import History, history
from faultscope.compare.records import Cause, CauseKind, Comparison, KeyChange
from faultscope.compare.scan import Pair, same_structure
from faultscope.compare.tensors import Changes, compare_tensors
from faultscope.container import Model

# Errors against the source are estimated from samples, so a smaller lead names no winner.
_CLEAR_LEAD = 1.001


def compare(pair: Pair, *, layout_only: bool = False, source: Model | None = None) -> Comparison:
    a, b = pair.a, pair.b
    read_values = not layout_only
    identical = pair.bits is not None and not len(pair.bits) and not pair.borrower
    changes = Changes() if identical else compare_tensors(pair, read_values=read_values)
    # A borrowed header describes the other file, so its keys are not this one's.
    unknown_keys = pair.borrower or _lacks_first_shard(a) != _lacks_first_shard(b)
    keys = [] if identical or unknown_keys else key_changes(a, b)
    heads = layout.head_kind(a, read_values=read_values), layout.head_kind(b, read_values=read_values)
    related = a.architecture == b.architecture
    histories = None
    if source or (related and (changes.named("rounded") or type_causes.retyped_tensors(a, b))):
        histories = (
            history(a, read_values=read_values, source=source),
            history(b, read_values=read_values, source=source),
        )

    outside = flips.outside_tensors(pair, changes)
    flipped_bits, located = flips.gather(pair, changes, outside)
    causes = list(filter(None, [flips.flips_cause(pair, changes, outside, located)]))
    causes += value_causes.weights_causes(a, b, changes)
    causes += value_causes.damage_causes(a, b, changes, flips_explain_header=bool(len(outside)))
    if related and type_causes.tying_differs(a, b):
        causes.append(type_causes.tying_cause(a, b, heads, read_values=read_values))
    if related and histories:
        causes += _quantizer_causes(a, b, changes, histories)
    causes += key_causes(a, b, keys, causes)
    if related:
        causes += layout.arrangement_causes(a, b, keys)
    if not causes and not identical and (read_values or not _same_headers(a, b, keys)):
        causes.append(layout.residual_cause(a, b))
    causes.sort(key=lambda cause: get_args(CauseKind).index(cause.kind))

    ours, theirs = (side.provenance for side in histories) if histories else (None, None)
    return Comparison(
        same=not causes,
        verdict=_verdict(causes, changes, layout_only=layout_only),
        layout_only=layout_only,
        causes=causes,
        a=layout.outline(a, heads[0], ours),
        b=layout.outline(b, heads[1], theirs),
        size_difference={} if identical else layout.size_difference(a, b),
        closer_to_source=_closer(histories),
        identical_tensors=None if layout_only else len(a.by_name | b.by_name) - len(changes.tensors),
        tensors=changes.tensors,
        metadata=keys,
        flipped_bits=flipped_bits,
        flips=located,
    )


def _lacks_first_shard(model: Model) -> bool:
    """That shard holds a set's metadata, which is then lost rather than different."""
    lost = any(problem.kind in ("missing_shard", "unreadable_shard") for problem in model.problems)
    return lost and bool(model.shards[0].get("split.no"))


def _same_headers(a: Model, b: Model, keys: list[KeyChange]) -> bool:
    return not keys and same_structure(a, b)


def _quantizer_causes(
    a: Model, b: Model, changes: Changes, histories: tuple[History, History]
) -> Iterator[Cause]:
    by_imatrix = type_causes.chosen_by_imatrix(a, b, histories)
    yield from type_causes.type_causes(a, b, histories, by_imatrix)
    yield from value_causes.rounding_causes(a, b, changes, histories, by_imatrix)


def _closer(histories: tuple[History, History] | None) -> Literal["a", "b", "neither"] | None:
    routes = [side.provenance.route for side in histories or ()]
    errors = [route.relative_error for route in routes if route and route.relative_error is not None]
    if len(errors) < 2:
        return None
    ours, theirs = np.nan_to_num(errors, nan=np.inf, posinf=np.inf)
    return "a" if ours * _CLEAR_LEAD < theirs else "b" if theirs * _CLEAR_LEAD < ours else "neither"


def _verdict(causes: list[Cause], changes: Changes, *, layout_only: bool) -> str:
    if not causes:
        return (
            "same layout and metadata; values were not compared"
            if layout_only
            else "identical, byte for byte"
        )
    kinds = ", ".join(dict.fromkeys(cause.kind.replace("_", " ") for cause in causes))
    if changes.tensors or layout_only:
        return f"different: {kinds}"
    return f"same tensors, but different: {kinds}"
