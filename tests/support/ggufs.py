"""GGUF bytes written by hand, for shapes that no well-behaved writer produces."""

import struct
from typing import NamedTuple

import numpy as np


class Raw(NamedTuple):
    """A tensor as the table declares it. `offset` overrides where it is said to lie."""

    name: str | bytes
    shape: tuple
    type_id: int
    data: bytes
    offset: int | None = None


def _string(text, order):
    data = text.encode() if isinstance(text, str) else text
    return struct.pack(f"{order}Q", len(data)) + data


def _type_id(value):
    return {bool: 7, int: 4, float: 6, str: 8, bytes: 8, list: 9, np.ndarray: 9, np.uint16: 2}[type(value)]


def _value(value, order):
    if isinstance(value, np.ndarray):
        return struct.pack(f"{order}IQ", 5, len(value)) + value.astype(f"{order}i4").tobytes()
    if isinstance(value, list):
        head = struct.pack(f"{order}IQ", _type_id(value[0]) if value else 4, len(value))
        return head + b"".join(_value(item, order) for item in value)
    if isinstance(value, str | bytes):
        return _string(value, order)
    return struct.pack(order + {bool: "?", int: "I", float: "f", np.uint16: "H"}[type(value)], value)


def gguf_bytes(metadata=(), tensors=(), *, version=3, order="<", alignment=32):
    """`metadata` is a dict, or pairs where a key should repeat. A numpy array is stored as INT32."""
    pairs = list(metadata.items() if isinstance(metadata, dict) else metadata)
    if alignment != 32:
        pairs.append(("general.alignment", alignment))
    header = b"GGUF" + struct.pack(f"{order}IQQ", version, len(tensors), len(pairs))
    for key, value in pairs:
        header += _string(key, order) + struct.pack(f"{order}I", _type_id(value)) + _value(value, order)
    data = b""
    for name, shape, type_id, content, offset in tensors:
        place = len(data) if offset is None else offset
        header += _string(name, order) + struct.pack(
            f"{order}I{len(shape)}QIQ", len(shape), *shape, type_id, place
        )
        data += content + bytes(-len(content) % alignment)
    return header + (bytes(-len(header) % alignment) + data if tensors else b"")


def flipped(data, *bits):
    changed = bytearray(data)
    for bit in bits:
        changed[bit // 8] ^= 1 << bit % 8
    return bytes(changed)
