"""The meaning of one bit, and the address of a named one."""

import bisect
from typing import Any

import msgspec

from faultscope.base.errors import InputError
from faultscope.layout.bitmap.regions import Region, regions
from faultscope.layout.bitmap.roles import expert_of, layer_of, role_of
from faultscope.layout.container import Model, Tensor
from faultscope.layout.quants import BitClass


class Site(msgspec.Struct, frozen=True, kw_only=True):
    """What one bit of a model is."""

    bit: int
    byte_offset: int
    shard: int
    region: str
    """`header`, `metadata`, `tensor_table`, `padding` or `tensor`."""
    bit_class: BitClass
    key: str | None = None
    tensor: str | None = None
    type: str | None = None
    role: str | None = None
    layer: int | None = None
    expert: int | None = None
    block: int | None = None
    row: int | None = None
    field: str | None = None
    field_bit: int | None = None
    rank: int | None = None
    """The bit's significance within its class: 4 is the top exponent bit of an fp16 scale."""
    weights_reached: int = 0
    weight_indices: tuple[int, ...] = ()
    """The weights that a flip can change, as flat indices into the tensor."""
    value: float | int | None = None
    """The number that the bit is part of: a float's value, or an unsigned code."""


class BitMap:
    """A model's regions, indexed for looking up many bits."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.regions = regions(model)
        self._starts = [region.start for region in self.regions]

    def region_at(self, bit: int) -> Region:
        self.model.require_bit(bit)
        return self.regions[bisect.bisect_right(self._starts, bit // 8) - 1]

    def locate(self, bit: int, *, with_value: bool = False) -> Site:
        """Say what one bit is. Only `with_value` reads anything from the file."""
        region = self.region_at(bit)
        tensor = region.tensor
        facts: dict[str, Any] = {"bit_class": region.bit_class, "key": region.entry and region.entry.key}
        if tensor:
            facts |= {"tensor": tensor.name, "type": tensor.type.name}
            facts |= {"role": role_of(tensor.name), "layer": layer_of(tensor.name)}
        if tensor and region.bit_class is None:
            facts |= self._in_block(tensor, bit, with_value=with_value)
        for field, start, end in reversed(_header_fields(region)):
            if start <= bit // 8 < end:
                facts |= {"field": field, "field_bit": bit - 8 * start}
        return Site(bit=bit, byte_offset=bit // 8, shard=region.shard, region=region.kind, **facts)

    def _in_block(self, tensor: Tensor, bit: int, *, with_value: bool) -> dict[str, Any]:
        layout = tensor.type.layout
        block, stored = divmod(bit - 8 * tensor.byte_offset, 8 * layout.n_bytes)
        meaning = layout.bits[layout.position(stored, big_endian=tensor.big_endian)]
        first = block * layout.n_weights
        readable = with_value and block < tensor.n_blocks
        return {
            "bit_class": meaning.bit_class,
            "expert": expert_of(tensor, first),
            "block": block,
            "row": first // tensor.shape[0],
            "field": meaning.field,
            "field_bit": meaning.field_bit,
            "rank": meaning.rank,
            "weights_reached": len(meaning.weights),
            "weight_indices": tuple(first + weight for weight in meaning.weights),
            "value": meaning.number.value(self.model.read_blocks(tensor, block, 1)[0]) if readable else None,
        }

    def address(self, tensor_name: str, block: int, field: str, field_bit: int) -> int:
        tensor = self.model.tensor(tensor_name)
        if not tensor.type.known:
            raise InputError(f"{tensor_name} has no known fields: {tensor.type.why_unknown}. Give addresses.")
        layout = tensor.type.layout
        tensor.require_block(block)
        if field not in layout.fields:
            raise InputError(f"{tensor.type.name} has the fields {', '.join(layout.fields)}, not {field!r}.")
        positions = layout.fields[field]
        if not 0 <= field_bit < len(positions):
            raise InputError(
                f"{tensor.type.name}'s {field} has bits 0 to {len(positions) - 1}, not {field_bit}."
            )
        stored = layout.position(positions[field_bit], big_endian=tensor.big_endian)
        return 8 * (tensor.byte_offset + block * layout.n_bytes) + stored


def _header_fields(region: Region) -> list[tuple[str, int, int]]:
    """The named parts of a region of the header, as byte spans."""
    start, end = region.start, region.end
    if region.kind == "header":
        starts = {"magic": start, "version": start + 4, "tensor_count": start + 8, "key_count": start + 16}
    elif region.entry:
        value = region.entry.value_start
        starts = {"key_length": start, "key": start + 8, "value_type": value - 4, "value": value}
    elif region.kind == "tensor_table" and region.tensor:
        shape = end - 12 - 8 * region.tensor.n_dims
        starts = {"name_length": start, "name": start + 8, "n_dims": shape - 4, "shape": shape}
        starts |= {"type": end - 12, "offset": end - 8}
    else:
        return []
    return list(zip(starts, starts.values(), [*list(starts.values())[1:], end], strict=True))
