"""What two headers say about where the bytes went: each file's outline, and the gap in size."""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from faultscope.compare.records import FileOutline, Head, Provenance, RoleInLayer
from faultscope.layout.bitmap import layer_of, regions, role_of
from faultscope.layout.bitmap.roles import streamed_bytes_per_token
from faultscope.layout.container import Model, Tensor
from faultscope.layout.container.model import EMBEDDING, bits_per_weight
from faultscope.layout.container.overlay import same_bytes

K = TypeVar("K", bound=Hashable)


def same_shape(ours: Tensor, theirs: Tensor) -> bool:
    """Whether two shapes are the same to ggml, which ignores ones at the end."""
    shared = all(x == y for x, y in zip(ours.shape, theirs.shape, strict=False))
    return shared and ours.n_weights == theirs.n_weights


def same_family(a: Model, b: Model) -> bool:
    """Whether types and order can be compared. Converters give one model's architecture several names."""
    alike = [
        ours for name, ours in a.by_name.items() if name in b.by_name and same_shape(ours, b.by_name[name])
    ]
    return a.architecture == b.architecture or len(alike) > len(a.by_name | b.by_name) / 2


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


def _grouped(tensors: Iterable[Tensor], key: Callable[[str], K]) -> dict[K, list[Tensor]]:
    groups = defaultdict(list)
    for tensor in tensors:
        groups[key(tensor.name)].append(tensor)
    return groups


def outline(model: Model, provenance: Provenance | None, *, read_values: bool) -> FileOutline:
    tensors = [tensor for tensor in model.tensors if tensor.n_weights]
    layers = _grouped(tensors, layer_of)
    return FileOutline(
        name=model.name,
        file_bytes=model.n_bytes,
        architecture=model.architecture,
        label=model.label.name if model.label else None,
        head=head_kind(model, read_values=read_values),
        tensor_count=len(model.tensors),
        types=dict(Counter(tensor.type.name for tensor in model.tensors).most_common()),
        bits_per_weight=bits_per_weight(tensors) if tensors else None,
        bits_by_role={role: bits_per_weight(group) for role, group in _grouped(tensors, role_of).items()},
        bits_by_layer={i: bits_per_weight(layers[i]) for i in sorted(i for i in layers if i is not None)},
        streamed_bytes_per_token=streamed_bytes_per_token(model),
        cells=[
            RoleInLayer(role, layer, "+".join(sorted({t.type.name for t in group})), bits_per_weight(group))
            for layer, members in layers.items()
            for role, group in _grouped(members, role_of).items()
        ],
        problems=list(model.problems),
        provenance=provenance,
    )


def size_difference(a: Model, b: Model) -> dict[str, int]:
    """B's bytes less A's, by part. Regions tile a file, so the parts add up to the whole difference."""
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
