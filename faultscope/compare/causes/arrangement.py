"""The same contents in other places: order, alignment, shards and byte order."""

from typing import TypeVar

from faultscope.compare.causes.records import OnlyBytesDiffer, Rearranged
from faultscope.compare.records import KeyChange
from faultscope.layout.container import Model

T = TypeVar("T")


def rearranged(a: Model, b: Model, keys: list[KeyChange]) -> Rearranged | None:
    # A set that has lost a shard is damaged, not split another way.
    whole = not (a.problems or b.problems)
    orders = ["big-endian" if model.big_endian else "little-endian" for model in (a, b)]
    found = Rearranged(
        moved=_moved(a, b),
        alignment=_if_unequal(a.shards[0].alignment, b.shards[0].alignment),
        shards=_if_unequal(len(a.shards), len(b.shards)) if whole else None,
        byte_order=_if_unequal(*orders),
        keys=[change.key for change in keys if change.kind == "order_or_alignment"] or None,
    )
    return None if found == Rearranged() else found


def _if_unequal(ours: T, theirs: T) -> tuple[T, T] | None:
    return None if ours == theirs else (ours, theirs)


def _moved(a: Model, b: Model) -> list[str] | None:
    for ours, theirs in zip(_orders(a, b), _orders(b, a), strict=True):
        if moved := [name for name, other in zip(ours, theirs, strict=True) if name != other]:
            return moved
    return None


def _orders(model: Model, other: Model) -> tuple[list[str], list[str]]:
    """The shared tensors as the table lists them, and as their data lies."""
    shared = [tensor for tensor in model.by_name.values() if tensor.name in other.by_name]
    return [t.name for t in shared], [t.name for t in sorted(shared, key=lambda t: t.byte_offset)]


def only_bytes_differ(a: Model, b: Model) -> OnlyBytesDiffer:
    file_bytes = [a.n_bytes, b.n_bytes]
    if list(a.metadata) != list(b.metadata):
        return OnlyBytesDiffer("key order", file_bytes)
    if [t.shape for t in a.tensors] != [t.shape for t in b.tensors]:
        return OnlyBytesDiffer("dimensions", file_bytes)
    return OnlyBytesDiffer("padding", file_bytes)
