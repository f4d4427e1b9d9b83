"""A file's header with other values for some keys. Tensors are never read, so they may be of any type."""

import struct
from collections.abc import Mapping

from faultscope.base.errors import InputError
from faultscope.layout.container.header import FIXED_HEADER_BYTES, STRUCT_CODES
from faultscope.layout.container.model import Shard, ValueType

_FLOATS = (ValueType.FLOAT32, ValueType.FLOAT64)
_NEW_TYPES = {bool: ValueType.BOOL, int: ValueType.UINT32, float: ValueType.FLOAT32}
# The tensors' offsets follow from it.
_ALIGNMENT_KEY = "general.alignment"


def header_with_keys(shard: Shard, values: Mapping[str, float]) -> bytes:
    """All that precedes the tensors' data. A key keeps its type, and a new one takes its value's."""
    order = ">" if shard.big_endian else "<"
    header = bytearray(shard.source.read(0, shard.table_end - shard.start))
    entries = {entry.key: entry for entry in shard.entries}
    added = []
    for key, value in values.items():
        if key == _ALIGNMENT_KEY or not key.isprintable() or not key:
            raise InputError(f"{key!r} can't be set, since the file would no longer load.")
        if entry := entries.get(key):
            place = slice(entry.value_start - shard.start, entry.end - shard.start)
            header[place] = _packed(key, value, entry.value_type, order)
        else:
            name, value_type = key.encode(), _NEW_TYPES[type(value)]
            start = struct.pack(f"{order}Q{len(name)}sI", len(name), name, value_type)
            added.append(start + _packed(key, value, value_type, order))
    end = shard.entries[-1].end - shard.start if shard.entries else FIXED_HEADER_BYTES
    header[end:end] = b"".join(added)
    struct.pack_into(f"{order}Q", header, FIXED_HEADER_BYTES - 8, len(shard.entries) + len(added))
    return bytes(header + bytes(-len(header) % shard.alignment))


def _packed(key: str, value: float, value_type: ValueType, order: str) -> bytes:
    if value_type in (ValueType.STRING, ValueType.ARRAY):
        raise InputError(f"{key} is a {value_type.name}, and only numbers and flags can be set.")
    try:
        packed = struct.pack(order + STRUCT_CODES[value_type], value)
        if value_type in _FLOATS or struct.unpack(order + STRUCT_CODES[value_type], packed) == (value,):
            return packed
    except (struct.error, OverflowError):
        pass
    raise InputError(f"{key} is a {value_type.name}, which can't hold {value}.")
