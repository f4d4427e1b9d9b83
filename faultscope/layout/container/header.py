"""The walk over one file's header. It keeps byte spans, and any bytes give a shard or a FormatError."""

import bisect
import math
import struct
from typing import Any, NamedTuple

from faultscope.base.errors import FormatError
from faultscope.layout.container.cursor import Cursor
from faultscope.layout.container.identify import (
    JOIN_PIECES,
    describe_foreign,
    describe_text_transfer,
    piece_number,
)
from faultscope.layout.container.model import Array, Entry, Model, Shard, Tensor, Value, ValueType
from faultscope.layout.quants import GgmlType, type_by_id
from faultscope.layout.sources import Source

FIXED_HEADER_BYTES = 24
DEFAULT_ALIGNMENT = 32

MAX_KEYS = 1 << 16
MAX_TENSORS = 1 << 18
MAX_NAME_BYTES = 1 << 12
MAX_STRING_BYTES = 1 << 27
MAX_ARRAY_ITEMS = 1 << 26
MAX_STRINGS = 1 << 23
MAX_NESTED_ARRAYS = 1 << 17
MAX_NESTING = 16
MAX_DIMENSIONS = 16
MAX_WEIGHTS = 1 << 60

STRUCT_CODES = dict(zip(ValueType, "BbHhIif?  Qqd", strict=True))


class _Declared(NamedTuple):
    name: str
    shape: tuple[int, ...]
    type: GgmlType
    offset: int
    entry_start: int
    entry_end: int


def _text(data: bytes) -> str:
    return data.decode(errors="backslashreplace")


class _ValueReader:
    """Reads values, and counts the items that take time to walk across the whole header."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._strings = 0
        self._arrays = 0

    def value_type(self) -> ValueType:
        type_id = self._cursor.scalar("I")
        if type_id >= len(ValueType):
            self._cursor.fail(f"has the unknown value type {type_id}")
        return ValueType(type_id)

    def value(self, value_type: ValueType) -> Value:
        if value_type is ValueType.ARRAY:
            return self.array()
        if value_type is ValueType.STRING:
            return _text(self._cursor.string(MAX_STRING_BYTES))
        scalar: Value = self._cursor.scalar(STRUCT_CODES[value_type])
        return scalar

    def array(self, into: list[Any] | None = None, depth: int = 1) -> Array:
        cursor = self._cursor
        item_type = self.value_type()
        count = cursor.count("Q", MAX_ARRAY_ITEMS, "array items")
        if item_type is ValueType.STRING:
            self._strings += count
            if self._strings > MAX_STRINGS:
                cursor.fail(f"takes the header's arrays past the limit of {MAX_STRINGS:,} strings")
            cursor.strings(count, MAX_STRING_BYTES, into)
        elif item_type is ValueType.ARRAY:
            self._arrays += count
            if depth == MAX_NESTING or self._arrays > MAX_NESTED_ARRAYS:
                cursor.fail(f"passes the limit of {MAX_NESTED_ARRAYS:,} nested arrays, {MAX_NESTING} deep")
            for _ in range(count):
                inner: list[Any] | None = None if into is None else []
                self.array(inner, depth + 1)
                if into is not None:
                    into.append(inner)
        else:
            items = struct.Struct(f"{cursor.order}{count}{STRUCT_CODES[item_type]}")
            if into is None:
                cursor.skip(items.size)
            else:
                into.extend(items.unpack(cursor.take(items.size)))
        return Array(item_type, count)


def read_array(model: Model, entry: Entry) -> list[Any]:
    """The items of an array entry. Strings come as bytes, since tokens need not be UTF-8."""
    shard = next(shard for shard in model.shards if shard.start <= entry.start < shard.end)
    items: list[Any] = []
    _ValueReader(Cursor(shard.source, entry.value_start - shard.start, big_endian=shard.big_endian)).array(
        items
    )
    return items


def read_shard(source: Source, start: int = 0) -> Shard:
    """Parse one file, as the shard that begins at byte `start` of its model."""
    if source.read(0, 4) != b"GGUF":
        raise FormatError(f"{source.name} {describe_foreign(source)}")
    try:
        return _walk(source, start)
    except FormatError as error:
        if piece_number(source.file_name):
            raise FormatError(
                f"{source.name} is one piece of a file cut up for upload. {JOIN_PIECES}"
            ) from error
        if transfer := describe_text_transfer(source):
            raise FormatError(f"{source.name} {transfer}") from error
        raise


def _walk(source: Source, start: int) -> Shard:
    stored_version = Cursor(source, 4).take(4)
    big_endian = stored_version[:3] == bytes(3) and stored_version[3] != 0
    cursor = Cursor(source, 4, big_endian=big_endian)
    version = cursor.scalar("I")
    if version == 1:
        raise FormatError(
            f"{source.name} is GGUF version 1, which llama.cpp no longer loads. Convert it again."
        )
    if version not in (2, 3):
        cursor.fail(f"gives version {version}, and only versions 2 and 3 are known")
    n_tensors = cursor.count("Q", MAX_TENSORS, "tensors")
    n_keys = cursor.count("Q", MAX_KEYS, "metadata keys")
    values = _ValueReader(cursor)
    entries = tuple(_read_entry(cursor, values, index, start) for index in range(n_keys))
    architecture = next((str(entry.value) for entry in entries if entry.key == "general.architecture"), None)
    declared = [_read_declared(cursor, index, architecture) for index in range(n_tensors)]

    cursor.subject = "general.alignment"
    alignment = next((entry.value for entry in entries if entry.key == cursor.subject), DEFAULT_ALIGNMENT)
    if not isinstance(alignment, int) or alignment < 1:
        cursor.fail("is not a positive whole number")
    data_start = -(-cursor.offset // alignment) * alignment
    offsets = sorted({tensor.offset for tensor in declared})
    tensors = []
    for name, shape, ggml_type, offset, entry_start, entry_end in declared:
        room = max(source.n_bytes - data_start - offset, 0)
        if ggml_type.known:
            n_bytes = math.prod(shape) // ggml_type.layout.n_weights * ggml_type.layout.n_bytes
        else:
            following = bisect.bisect_right(offsets, offset)
            n_bytes = offsets[following] - offset if following < len(offsets) else room
        tensors.append(
            Tensor(
                name=name,
                shape=shape or (1,),
                type=ggml_type,
                byte_offset=start + data_start + offset,
                n_bytes=n_bytes,
                n_bytes_present=min(n_bytes, room),
                big_endian=big_endian,
                entry_start=start + entry_start,
                entry_end=start + entry_end,
                n_dims=len(shape),
            )
        )
    table_end = start + cursor.offset
    return Shard(
        source, start, version, big_endian, alignment, entries, tuple(tensors), table_end, start + data_start
    )


def _read_entry(cursor: Cursor, values: _ValueReader, index: int, start: int) -> Entry:
    entry_start = cursor.offset
    cursor.subject = f"metadata key {index}"
    key = _text(cursor.string(MAX_NAME_BYTES))
    cursor.subject = f"the key {key[:100]!r}"
    value_type = values.value_type()
    value_start = cursor.offset
    value = values.value(value_type)
    return Entry(key, value_type, value, start + entry_start, start + value_start, start + cursor.offset)


def _read_declared(cursor: Cursor, index: int, architecture: str | None) -> _Declared:
    entry_start = cursor.offset
    cursor.subject = f"entry {index} of the tensor table"
    name = _text(cursor.string(MAX_NAME_BYTES))
    cursor.subject = f"the tensor {name[:100]!r}"
    shape = tuple(cursor.scalar("Q") for _ in range(cursor.count("I", MAX_DIMENSIONS, "dimensions")))
    if math.prod(size or 1 for size in shape) > MAX_WEIGHTS:
        cursor.fail(f"has the shape {list(shape)}, past the limit of {MAX_WEIGHTS:,} weights")
    ggml_type = type_by_id(cursor.scalar("I"), architecture)
    offset = cursor.scalar("Q")
    return _Declared(name, shape, ggml_type, offset, entry_start, cursor.offset)
