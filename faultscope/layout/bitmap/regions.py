"""The regions that tile a model, even one whose tensors overlap or are cut short."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from faultscope.layout.container import Entry, Model, Shard, Tensor
from faultscope.layout.container.header import FIXED_HEADER_BYTES
from faultscope.layout.quants import BitClass

RegionKind = Literal["header", "metadata", "tensor_table", "padding", "tensor"]

_CLASSES = {
    "header": BitClass.METADATA,
    "metadata": BitClass.METADATA,
    "tensor_table": BitClass.TENSOR_TABLE,
    "padding": BitClass.PADDING,
}


@dataclass(frozen=True)
class Region:
    kind: RegionKind
    start: int
    end: int
    shard: int
    tensor: Tensor | None = None
    entry: Entry | None = None

    @property
    def bit_class(self) -> BitClass | None:
        """The class of all its bits, or None for blocks, whose layout tells."""
        if self.kind == "tensor" and self.tensor and self.tensor.type.known:
            return None
        return _CLASSES.get(self.kind, BitClass.UNKNOWN)


def regions(model: Model) -> list[Region]:
    """Non-empty regions in file order. Bytes that two tensors claim go to the one that starts first."""
    found = (region for index, shard in enumerate(model.shards) for region in _of_shard(shard, index))
    return [region for region in found if region.start < region.end]


def _of_shard(shard: Shard, index: int) -> Iterator[Region]:
    # A token's values are read as a file of one tensor and no header.
    if shard.table_end > shard.start or not shard.tensors:
        yield Region("header", shard.start, shard.start + FIXED_HEADER_BYTES, index)
    for entry in shard.entries:
        yield Region("metadata", entry.start, entry.end, index, entry=entry)
    for tensor in shard.tensors:
        yield Region("tensor_table", tensor.entry_start, tensor.entry_end, index, tensor)
    reached = shard.table_end
    for tensor in sorted(shard.tensors, key=lambda tensor: tensor.byte_offset):
        end = tensor.byte_offset + tensor.n_bytes_present
        if tensor.n_bytes_present and end > reached:
            yield Region("padding", reached, tensor.byte_offset, index)
            yield Region("tensor", max(reached, tensor.byte_offset), end, index, tensor)
            reached = end
    yield Region("padding", reached, shard.end, index)
