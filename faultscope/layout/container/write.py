"""Writing a GGUF's header, with other values for some keys."""

import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from faultscope.base.errors import InputError
from faultscope.layout.container.header import DEFAULT_ALIGNMENT, FIXED_HEADER_BYTES, STRUCT_CODES
from faultscope.layout.container.model import Model, Shard, Tensor, ValueType

_VERSION = 3
_FLOATS = (ValueType.FLOAT32, ValueType.FLOAT64)
_NEW_TYPES = {bool: ValueType.BOOL, int: ValueType.UINT32, float: ValueType.FLOAT32}
# The tensors' offsets follow from it.
_ALIGNMENT_KEY = "general.alignment"


def write_model(
    path: Path,
    like: Model,
    tensors: Mapping[str, Tensor],
    data: Callable[[Tensor], Iterable[bytes]],
    values: Mapping[str, str | int] | None = None,
) -> None:
    """Write tensors under these names, little-endian, with the keys of `like` and the default alignment.

    `data` gives a tensor's bytes. `values` add keys or replace them, as strings and unsigned 32-bit numbers.
    """
    values = values or {}
    kept = [
        entry
        for key, entry in like.metadata.items()
        if key not in values and not key.startswith(("split.", _ALIGNMENT_KEY))
    ]
    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", _VERSION, len(tensors), len(kept) + len(values)))
        for entry in kept:
            file.writelines(like.chunks(entry.start, entry.end))
        for key, value in values.items():
            file.write(_new_entry(key, value, "<"))
        offset = 0
        for name, tensor in tensors.items():
            n_dims = len(tensor.shape)
            file.write(_string(name, "<"))
            file.write(struct.pack(f"<I{n_dims}QIQ", n_dims, *tensor.shape, tensor.type.id, offset))
            offset += tensor.n_bytes + -tensor.n_bytes % DEFAULT_ALIGNMENT
        for tensor in tensors.values():
            file.write(bytes(-file.tell() % DEFAULT_ALIGNMENT))
            file.writelines(data(tensor))
        file.write(bytes(-file.tell() % DEFAULT_ALIGNMENT))


def header_with_keys(shard: Shard, values: Mapping[str, float]) -> bytes:
    """All that precedes the tensors' data. A key keeps its type, and a new one takes its value's.

    Tensors are never read, so they may be of any type.
    """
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
            added.append(_new_entry(key, value, order))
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


def _new_entry(key: str, value: str | float, order: str) -> bytes:
    if isinstance(value, str):
        value_type, packed = ValueType.STRING, _string(value, order)
    else:
        value_type = _NEW_TYPES[type(value)]
        packed = _packed(key, value, value_type, order)
    return _string(key, order) + struct.pack(f"{order}I", value_type) + packed


def _string(text: str, order: str) -> bytes:
    data = text.encode()
    return struct.pack(f"{order}Q", len(data)) + data
