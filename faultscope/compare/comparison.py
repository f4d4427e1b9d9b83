"""The whole comparison of two models: gather the differences, then name their causes."""

from collections.abc import Iterator
from typing import Literal, get_args

import numpy as np

from faultscope.compare import layout
from faultscope.compare.causes import arrangement, flips, types, weights
from faultscope.compare.causes.keys import key_causes
from faultscope.compare.causes.records import BitFlips
from faultscope.compare.causes.rounding import rounding_causes
from faultscope.compare.causes.types import Histories
from faultscope.compare.edits import header_bits
from faultscope.compare.metadata import key_changes, with_assumptions
from faultscope.compare.pair import Pair, same_structure
from faultscope.compare.provenance.history import history
from faultscope.compare.records import Cause, CauseKind, Comparison, Reason
from faultscope.compare.tensors import TensorDifferences, compare_tensors
from faultscope.layout.container import Model

# Errors against the source are estimated from samples, so a smaller lead may be chance.
_CLEAR_LEAD = 1.001


def compare(pair: Pair, *, layout_only: bool = False, source: Model | None = None) -> Comparison:
    """The differences and their causes, as yet without words."""
    a, b = pair.a, pair.b
    read_values = not layout_only
    identical = pair.bits is not None and not len(pair.bits) and not pair.borrower
    found = TensorDifferences() if identical else compare_tensors(pair, read_values=read_values)
    header = header_bits(pair)
    keys = []
    if not identical and _keys_are_known(pair):
        keys = with_assumptions(a, b, key_changes(a, b, header.lone_edits))
    related = layout.same_family(a, b)
    histories = None
    if source or (related and (found.named("rounded") or types.retyped_tensors(a, b))):
        histories = (
            history(a, read_values=read_values, source=source),
            history(b, read_values=read_values, source=source),
        )

    outside = flips.flips_outside_tensors(pair, header, found)
    flipped_bits, located = flips.locate_flips(pair, found, outside)
    reasons: list[Reason] = list(weights.weights_causes(a, b, found))
    if flipped := flips.bit_flips(pair, found, outside, located):
        reasons.append(flipped)
    if not len(outside):
        reasons += weights.damaged_sides(a, b)
    reasons += weights.damaged_tensors(found)
    if related and types.tying_differs(a, b):
        reasons.append(types.head_tying(a, b, read_values=read_values))
    if related and histories:
        reasons += _quantizer_causes(a, b, found, histories)
    reasons += list(key_causes(a, b, keys, reasons))
    if related and (moved := arrangement.rearranged(a, b, keys)):
        reasons.append(moved)
    if not reasons and not identical and (read_values or keys or not same_structure(a, b)):
        reasons.append(arrangement.only_bytes_differ(a, b))

    reasons.sort(key=lambda reason: get_args(CauseKind).index(reason.kind))
    ours, theirs = [each.provenance for each in histories] if histories else (None, None)
    return Comparison(
        same=not reasons,
        layout_only=layout_only,
        causes=[Cause(reason.kind, "", reason) for reason in reasons],
        a=layout.outline(a, ours, read_values=read_values),
        b=layout.outline(b, theirs, read_values=read_values),
        size_difference={} if identical else layout.size_difference(a, b),
        closer_to_source=_closer(histories) if histories else None,
        identical_tensors=None if layout_only else len(a.by_name | b.by_name) - len(found.tensors),
        tensors=found.tensors,
        metadata=keys,
        flipped_bits=flipped_bits,
        flips=located,
    )


def may_run_differently(pair: Pair, found: Comparison) -> bool:
    """Whether two sound headers of one family differ in something that llama.cpp reads."""
    flipped = any(
        isinstance(each.evidence, BitFlips) and each.evidence.outside_tensors for each in found.causes
    )
    if flipped or pair.a.problems or pair.b.problems or not layout.same_family(pair.a, pair.b):
        return False
    used = ("tokenizer.", "general.architecture", f"{pair.a.architecture}.")
    declared = any(tensor.change in ("only_a", "only_b", "reshaped") for tensor in found.tensors)
    return declared or any(change.key.startswith(used) for change in found.metadata)


def _keys_are_known(pair: Pair) -> bool:
    """Whether both files' keys can be compared. A borrowed header has only the other file's."""
    return not pair.borrower and _lacks_first_shard(pair.a) == _lacks_first_shard(pair.b)


def _lacks_first_shard(model: Model) -> bool:
    """Whether the shard with the set's metadata is gone, so that its keys are lost rather than different."""
    lost = any(problem.kind in ("missing_shard", "unreadable_shard") for problem in model.problems)
    return lost and bool(model.shards[0].get("split.no"))


def _quantizer_causes(a: Model, b: Model, found: TensorDifferences, histories: Histories) -> Iterator[Reason]:
    by_imatrix = types.chosen_by_imatrix(a, b, histories)
    yield from types.type_causes(a, b, histories, by_imatrix)
    yield from rounding_causes(a, b, found, (histories[0].provenance, histories[1].provenance), by_imatrix)


def _closer(histories: Histories) -> Literal["a", "b", "neither"] | None:
    errors = [route.relative_error for side in histories if (route := side.provenance.route)]
    if len(errors) < 2 or None in errors:
        return None
    ours, theirs = np.nan_to_num(np.array(errors, float), nan=np.inf, posinf=np.inf)
    if ours * _CLEAR_LEAD < theirs:
        return "a"
    return "b" if theirs * _CLEAR_LEAD < ours else "neither"
