"""Why the same weights are rounded differently: an importance matrix, requantizing, or a reason not shown."""

import math
from collections.abc import Iterator
from typing import Literal

from faultscope.compare.causes.records import (
    ImatrixDiffers,
    ImatrixUse,
    MadeFromOther,
    OtherRoute,
    QuantizedUp,
    RoundedDifferently,
)
from faultscope.compare.metadata import IMATRIX_KEYS
from faultscope.compare.provenance.routes import reproduced_share
from faultscope.compare.records import Provenance, Reason, Which
from faultscope.compare.sample import sample_values
from faultscope.compare.tensors import TensorDifferences
from faultscope.layout.bitmap import layer_of
from faultscope.layout.container import Model
from faultscope.layout.container.model import EMBEDDING

_MAX_DERIVED_TESTS = 24
_SIDES: tuple[Which, Which] = ("a", "b")

Provenances = tuple[Provenance, Provenance]


def rounding_causes(
    a: Model, b: Model, found: TensorDifferences, provenances: Provenances, by_imatrix: list[str]
) -> Iterator[Reason]:
    """Why weights are rounded differently. `by_imatrix` names tensors that an importance matrix retyped."""
    weighted = _imatrix_differs(a, found, provenances, by_imatrix)
    if weighted:
        yield weighted
    requantized = (
        _other_route(found, provenances) or _quantized_up(found, provenances) or _made_from_other(a, b, found)
    )
    if requantized:
        yield requantized
    if found.named("rounded") and not weighted and not requantized:
        yield RoundedDifferently(found.named("rounded"), _suspects(provenances))


def _imatrix_differs(
    a: Model, found: TensorDifferences, provenances: Provenances, retyped: list[str]
) -> ImatrixDiffers | None:
    answers = [each.imatrix.answer for each in provenances]
    claims = [{k: v for k, v in each.claims.items() if k.startswith(IMATRIX_KEYS)} for each in provenances]
    rounded = [name for name in found.named("rounded") if layer_of(name) is not None]
    layers_differ = any(layer_of(name) is not None for name in found.named("rounded", "retyped"))
    use: ImatrixUse
    side: Which | None = None
    basis: Literal["bytes", "metadata", "types"] = "bytes"
    if sorted(answers) == ["no", "yes"] and layers_differ:
        use, side = "in one only", _SIDES[answers.index("yes")]
    elif sorted(answers) == ["unknown", "yes"] and rounded:
        use, side = "shown in one", _SIDES[answers.index("yes")]
    elif answers == ["yes", "yes"] and rounded and _one_known_route(provenances):
        use = "different ones"
    elif rounded and claims[0] != claims[1] and "no" not in answers and _embedding_is_witness(a, found):
        use, basis = "claimed", "metadata"
        if not all(claims):
            side = "a" if claims[0] else "b"
    elif retyped:
        use, basis = "types", "types"
        side = "a" if provenances[0].recipe.nearest == "imatrix" else "b"
    else:
        return None
    return ImatrixDiffers(use, side, basis, answers, claims, rounded, retyped)


def _one_known_route(provenances: Provenances) -> bool:
    ours, theirs = provenances[0].route, provenances[1].route
    if not ours or not theirs or ours.route == "unknown":
        return False
    return (ours.route, ours.through) == (theirs.route, theirs.through)


def _embedding_is_witness(a: Model, found: TensorDifferences) -> bool:
    """Whether the embedding is the same in both, in a type that a pass through Q8_0 would have changed."""
    embedding = a.by_name.get(EMBEDDING)
    unchanged = all(tensor.name != EMBEDDING for tensor in found.tensors)
    return unchanged and embedding is not None and embedding.type.name != "Q8_0"


def _other_route(found: TensorDifferences, provenances: Provenances) -> OtherRoute | None:
    ours, theirs = provenances[0].route, provenances[1].route
    if not ours or not theirs or ours.through == theirs.through:
        return None
    if "other_weights" in (ours.route, theirs.route) or not found.named("rounded", "retyped"):
        return None
    return OtherRoute([ours.through, theirs.through])


def _quantized_up(found: TensorDifferences, provenances: Provenances) -> QuantizedUp | None:
    for side, each, other in zip(_SIDES, provenances, reversed(provenances), strict=True):
        marked = set(each.quantized_up.tensors)
        names = [name for name in found.named("rounded", "retyped") if name in marked]
        # A model trained on few levels skips them in both files, wherever the type lets that show.
        if names and other.quantized_up.answer == "no":
            return QuantizedUp(side, names)
    return None


def _made_from_other(a: Model, b: Model, found: TensorDifferences) -> MadeFromOther | None:
    """Which file is the other quantized again, if most of its matrices are."""
    names = [tensor.name for tensor in found.having("retyped") if tensor.rms_error is not None]
    if len(names) <= sum(tensor.type.quantized for tensor in a.tensors) / 2:
        return None
    names = names[:: math.ceil(len(names) / _MAX_DERIVED_TESTS)]
    if not all(model.by_name[name].type.quantized for model in (a, b) for name in names):
        return None
    if _made_from(a, b, names):
        return MadeFromOther("b", names)
    return MadeFromOther("a", names) if _made_from(b, a, names) else None


def _made_from(parent: Model, child: Model, names: list[str]) -> bool:
    if not all(_reproduces(parent, child, name) for name in names):
        return False
    # Going up and back down can restore a tensor, so of two directions that fit, up is the true one.
    narrower = all(child.by_name[name].n_bytes < parent.by_name[name].n_bytes for name in names)
    return not (narrower and all(_reproduces(child, parent, name) for name in names))


def _reproduces(parent: Model, child: Model, name: str) -> bool:
    old, new = parent.by_name[name], child.by_name[name]
    return reproduced_share(sample_values(parent, old), sample_values(child, new), new.type) > 0.98


def _suspects(provenances: Provenances) -> list[str]:
    answers = {each.imatrix.answer for each in provenances}
    suspects = ["requantizing", "a source of another precision", "another build of the quantizer"]
    if answers == {"no"}:
        return suspects
    return ["different importance matrices" if answers == {"yes"} else "an importance matrix", *suspects]
