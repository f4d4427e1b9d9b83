"""What two headers say about where the bytes went: each file's outline, the size gap, and arrangement."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TypeVar

from faultscope.bitmap import layer_of, regions, role_of
from faultscope.bitmap.roles import streamed_bytes_per_token
from faultscope.compare.records import Cause, Cell, Head, KeyChange, Provenance, Side
from faultscope.compare.scan import same_bytes
from faultscope.compare.wording import n_of, some
from faultscope.container import Model, Tensor

K = TypeVar("K", bound=Hashable)

HEAD = "output.weight"
EMBEDDING = "token_embd.weight"


def same_shape(ours: Tensor, theirs: Tensor) -> bool:
    """ggml doesn't tell a shape from the same one with more ones at its end."""
    shared = all(x == y for x, y in zip(ours.shape, theirs.shape, strict=False))
    return shared and ours.n_weights == theirs.n_weights


def is_copy(a: Model, ours: Tensor, b: Model, theirs: Tensor) -> bool:
    whole = ours.n_bytes == ours.n_bytes_present == theirs.n_bytes_present
    alike = whole and ours.type == theirs.type and same_shape(ours, theirs)
    return alike and same_bytes(a, ours.byte_offset, b, theirs.byte_offset, ours.n_bytes)


def head_kind(model: Model, *, read_values: bool) -> Head | None:
    head, embedding = model.head, model.by_name.get(EMBEDDING)
    if head is None:
        return None
    if head is embedding:
        return "tied"
    return "copy" if read_values and embedding and is_copy(model, head, model, embedding) else "separate"


def _bits_per_weight(tensors: Iterable[Tensor]) -> float:
    n_bytes, n_weights = map(sum, zip(*((t.n_bytes, t.n_weights) for t in tensors), strict=True))
    return 8 * n_bytes / n_weights


def _grouped(tensors: Iterable[Tensor], key: Callable[[str], K]) -> dict[K, list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[key(tensor.name)].append(tensor)
    return groups


def outline(model: Model, head: Head | None, provenance: Provenance | None) -> Side:
    tensors = [tensor for tensor in model.tensors if tensor.n_weights]
    layers = _grouped(tensors, layer_of)
    return Side(
        name=model.name,
        file_bytes=model.n_bytes,
        architecture=model.architecture,
        label=model.label.name if model.label else None,
        head=head,
        tensor_count=len(model.tensors),
        types=dict(Counter(tensor.type.name for tensor in model.tensors).most_common()),
        bits_per_weight=_bits_per_weight(tensors) if tensors else None,
        bits_by_role={role: _bits_per_weight(group) for role, group in _grouped(tensors, role_of).items()},
        bits_by_layer={i: _bits_per_weight(layers[i]) for i in sorted(i for i in layers if i is not None)},
        streamed_bytes_per_token=streamed_bytes_per_token(model),
        cells=[
            Cell(role, layer, "+".join(sorted({t.type.name for t in group})), _bits_per_weight(group))
            for layer, members in layers.items()
            for role, group in _grouped(members, role_of).items()
        ],
        problems=list(model.problems),
        provenance=provenance,
    )


def size_difference(a: Model, b: Model) -> dict[str, int]:
    """Regions tile a file, so the parts add up to the whole difference."""
    parts: Counter[str] = Counter()
    for model, other, sign, side in ((a, b, -1, "A"), (b, a, 1, "B")):
        for region in regions(model):
            part = region.kind.replace("_", " ")
            if region.kind == "tensor" and region.tensor:
                ours, theirs = a.by_name.get(region.tensor.name), b.by_name.get(region.tensor.name)
                if ours is None or theirs is None:
                    part = f"tensors only in {side}"
                elif not same_shape(ours, theirs):
                    part = "reshaped tensors"
                elif ours.type != theirs.type:
                    part = f"{ours.type.name} to {theirs.type.name}"
                else:
                    part = "missing or overlapping data" if model.problems or other.problems else "tensors"
            parts[part] += sign * (region.end - region.start)
    return {part: n for part, n in sorted(parts.items(), key=lambda item: -abs(item[1])) if n}


def _order(model: Model, other: Model) -> tuple[list[str], list[str]]:
    """The shared tensors as the table lists them, and as their data lies."""
    shared = [tensor for tensor in model.by_name.values() if tensor.name in other.by_name]
    return [t.name for t in shared], [t.name for t in sorted(shared, key=lambda t: t.byte_offset)]


def arrangement_causes(a: Model, b: Model, keys: list[KeyChange]) -> Iterator[Cause]:
    found, evidence = [], dict[str, object]()
    for ours, theirs in zip(_order(a, b), _order(b, a), strict=True):
        if moved := [name for name, other in zip(ours, theirs, strict=True) if name != other]:
            found.append(f"the tensors are in another order ({len(moved):,} of {len(ours):,} moved)")
            evidence["moved"] = moved
            break
    facts: dict[str, Callable[[Model], str]] = {
        "alignment": lambda model: f"aligned to {n_of(model.shards[0].alignment, 'byte')}",
        "shards": lambda model: f"in {n_of(len(model.shards), 'file')}",
        "byte_order": lambda model: "big-endian" if model.big_endian else "little-endian",
    }
    for name, fact in facts.items():
        if fact(a) != fact(b) and (name != "shards" or not (a.problems or b.problems)):
            found.append(f"A is {fact(a)} and B {fact(b)}")
            evidence[name] = [fact(a), fact(b)]
    if names := [change.key for change in keys if change.kind == "order_or_alignment"]:
        found = found or [f"the keys that describe it differ ({some(names)})"]
        evidence["keys"] = names
    if found:
        yield Cause("order_or_alignment", f"The arrangement differs: {'; '.join(found)}.", evidence)


def residual_cause(a: Model, b: Model) -> Cause:
    """For unequal files in which every key and every tensor is the same."""
    if list(a.metadata) != list(b.metadata):
        what = "the metadata keys are in another order"
    elif [t.shape for t in a.tensors] != [t.shape for t in b.tensors]:
        what = "some shapes are written with more dimensions of size 1"
    else:
        what = "the padding or the placement of the tensors differs"
    message = f"No key or tensor was found to differ, but {what}."
    return Cause("order_or_alignment", message, {"file_bytes": [a.n_bytes, b.n_bytes]})
