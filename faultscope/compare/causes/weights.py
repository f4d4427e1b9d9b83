"""Why tensors hold other weights: a converter's step, a shard from elsewhere, another model, or damage."""

from collections import defaultdict
from collections.abc import Iterator

from faultscope.compare.causes.records import (
    Converted,
    Damaged,
    DifferentWeights,
    ForeignShards,
    Overwritten,
    Undecoded,
)
from faultscope.compare.causes.types import tying_differs
from faultscope.compare.conversions.records import ChangedTokenRows, ConversionStep
from faultscope.compare.layout import same_family
from faultscope.compare.records import CauseKind, Reason, Which
from faultscope.compare.tensors import TensorDifferences
from faultscope.layout.bitmap import layer_of
from faultscope.layout.container import Model
from faultscope.layout.container.model import HEAD
from faultscope.layout.container.vocabulary import Vocabulary

# Another upload changes nearly every matrix of a shard, but perhaps not its norms or a frozen router.
_MOST_MATRICES = 0.75


def weights_causes(a: Model, b: Model, found: TensorDifferences) -> Iterator[Reason]:
    yield from _converted(a, b, found.steps)
    other_weights = found.named("different")
    foreign = _foreign_shards(a, b, other_weights)
    if not other_weights:
        foreign = _foreign_shards(a, b, found.named("rounded", "retyped"))
    if foreign:
        yield foreign
        other_weights = []
    # What a damaged file lacks is told with its damage.
    unmatched = []
    if not b.problems:
        unmatched += found.named("only_a")
    if not a.problems:
        unmatched += found.named("only_b")
    if tying_differs(a, b) and HEAD in unmatched:
        unmatched.remove(HEAD)
    reshaped = found.named("reshaped")
    if other_weights or reshaped or unmatched:
        yield DifferentWeights(other_weights, reshaped, unmatched, same_family(a, b))


def _converted(a: Model, b: Model, steps: list[ConversionStep]) -> Iterator[Converted]:
    by_kind: dict[CauseKind, list[ConversionStep]] = defaultdict(list)
    for step in steps:
        by_kind[step.kind].append(step)
    vocabulary = max(Vocabulary(b), Vocabulary(a), key=len)
    for alike in by_kind.values():
        ids = {index for step in alike if isinstance(step, ChangedTokenRows) for index in step.indices}
        tokens = {
            token.id: token.text for token in map(vocabulary.token, sorted(ids)) if token.text is not None
        }
        yield Converted(list(dict.fromkeys(step.tensor for step in alike)), alike, tokens)


def _foreign_shards(a: Model, b: Model, changed: list[str]) -> ForeignShards | None:
    in_a, in_b = _shards_changed_throughout(a, set(changed)), _shards_changed_throughout(b, set(changed))
    if not in_a and not in_b:
        return None
    model, indices = (b, in_b) if in_b else (a, in_a)
    sides: list[Which] = ["b"] if in_b else ["a"]
    if in_a == in_b:
        sides = ["a", "b"]
    files = [model.shards[index].source.file_name for index in indices]
    return ForeignShards(sides, [index + 1 for index in indices], files, changed)


def _shards_changed_throughout(model: Model, changed: set[str]) -> list[int]:
    """The shards that hold every change, if each changed throughout and others hold unchanged layers."""
    touched, layers_spared = [], False
    for index, shard in enumerate(model.shards):
        matrices = [tensor.name for tensor in shard.tensors if tensor.n_rows > 1]
        if not any(tensor.name in changed for tensor in shard.tensors):
            layers_spared = layers_spared or any(layer_of(name) is not None for name in matrices)
        elif len(changed.intersection(matrices)) >= max(_MOST_MATRICES * len(matrices), 2):
            touched.append(index)
        else:
            return []
    return touched if layers_spared and not model.problems else []


def damaged_sides(a: Model, b: Model) -> Iterator[Damaged]:
    """The damage to each file's structure that the other does not share."""
    sides: tuple[tuple[Which, Model, Model], ...] = (("a", a, b), ("b", b, a))
    for side, model, other in sides:
        shared = {(problem.kind, problem.tensor, problem.byte_offset) for problem in other.problems}
        if other.by_name.keys() - model.by_name.keys():
            # Two sets that each lack a shard need not lack the same one.
            shared = {(kind, tensor, offset) for kind, tensor, offset in shared if offset is not None}
        if own := [p for p in model.problems if (p.kind, p.tensor, p.byte_offset) not in shared]:
            yield Damaged(side, own)


def damaged_tensors(found: TensorDifferences) -> Iterator[Reason]:
    if names := found.named("overwritten"):
        yield Overwritten(names, found.zeroed, found.stray_rows)
    if names := found.named("undecoded"):
        yield Undecoded(names)
