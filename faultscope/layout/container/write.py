"""Writing a model's metadata and some tensors as one little-endian GGUF."""

import struct
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from faultscope.layout.container.header import DEFAULT_ALIGNMENT
from faultscope.layout.container.model import Model, Tensor, ValueType

_VERSION = 3


def write_model(
    path: Path,
    like: Model,
    tensors: Mapping[str, Tensor],
    data: Callable[[Tensor], Iterable[bytes]],
    values: Mapping[str, str | int] | None = None,
) -> None:
    """Write tensors under these names, with the keys of `like` and the default alignment.

    `data` gives a tensor's bytes. `values` add keys or replace them, as strings and unsigned 32-bit numbers.
    """
    values = values or {}
    kept = [
        entry
        for key, entry in like.metadata.items()
        if key not in values and not key.startswith(("split.", "general.alignment"))
    ]
    with path.open("wb") as file:
        file.write(b"GGUF" + struct.pack("<IQQ", _VERSION, len(tensors), len(kept) + len(values)))
        for entry in kept:
            file.writelines(like.chunks(entry.start, entry.end))
        for key, value in values.items():
            file.write(_string(key) + _typed(value))
        offset = 0
        for name, tensor in tensors.items():
            n_dims = len(tensor.shape)
            file.write(_string(name))
            file.write(struct.pack(f"<I{n_dims}QIQ", n_dims, *tensor.shape, tensor.type.id, offset))
            offset += tensor.n_bytes + -tensor.n_bytes % DEFAULT_ALIGNMENT
        for tensor in tensors.values():
            file.write(bytes(-file.tell() % DEFAULT_ALIGNMENT))
            file.writelines(data(tensor))
        file.write(bytes(-file.tell() % DEFAULT_ALIGNMENT))


def _typed(value: str | int) -> bytes:
    if isinstance(value, str):
        return struct.pack("<I", ValueType.STRING) + _string(value)
    return struct.pack("<II", ValueType.UINT32, value)


def _string(text: str) -> bytes:
    data = text.encode()
    return struct.pack("<Q", len(data)) + data
