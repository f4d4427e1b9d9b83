"""A parsed GGUF. Every offset is absolute, counted through the shards in order; spans are half-open."""

import bisect
import dataclasses
import difflib
import enum
import hashlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Protocol

import msgspec
import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import FormatError, InputError, SourceError
from faultscope.base.progress import progress_bar
from faultscope.layout.quants import GgmlType
from faultscope.layout.quants.labels import LABELS, Label
from faultscope.layout.sources import LocalFile, Source
from faultscope.layout.sources.origin import expected_digest, with_refetch_advice

LARGE_WEIGHTS = 10**9
CHUNK_BYTES = 4 << 20
EMBEDDING = "token_embd.weight"
HEAD = "output.weight"


class _Span(Protocol):
    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...


def overlapping(spans: Sequence[_Span], start: int, end: int) -> slice:
    """Those of some spans, which are in order and apart, that reach into the span from `start` to `end`."""
    first = bisect.bisect_right(spans, start, key=lambda span: span.end)
    return slice(first, bisect.bisect_left(spans, end, key=lambda span: span.start))


class ValueType(enum.IntEnum):
    UINT8 = 0
    INT8 = 1
    UINT16 = 2
    INT16 = 3
    UINT32 = 4
    INT32 = 5
    FLOAT32 = 6
    BOOL = 7
    STRING = 8
    ARRAY = 9
    UINT64 = 10
    INT64 = 11
    FLOAT64 = 12


@dataclass(frozen=True)
class Array:
    """An array value. Its items stay in the file until `read_array` is asked for them."""

    item_type: ValueType
    count: int


Value = int | float | bool | str | Array


@dataclass(frozen=True)
class Entry:
    """One metadata key. Bytes that aren't UTF-8 show as backslash escapes."""

    key: str
    value_type: ValueType
    value: Value
    start: int
    value_start: int
    end: int


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    """In ggml's order: the row length first."""
    type: GgmlType
    byte_offset: int
    n_bytes: int
    """As declared, without padding; for an unknown type, the distance to the next tensor."""
    n_bytes_present: int
    """Less than `n_bytes` when the file is cut short."""
    big_endian: bool
    entry_start: int
    entry_end: int
    """With `entry_start`, its span in the tensor table."""
    n_dims: int
    """As declared. A scalar has none, and the shape (1,)."""

    @property
    def end(self) -> int:
        return self.byte_offset + self.n_bytes

    @property
    def n_weights(self) -> int:
        return math.prod(self.shape)

    @property
    def n_rows(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def n_blocks(self) -> int:
        """The whole blocks that are present. The type must be known."""
        return self.n_bytes_present // self.type.layout.n_bytes

    def require_block(self, block: int) -> None:
        if not 0 <= block < self.n_blocks:
            raise InputError(f"{self.name} has blocks 0 to {self.n_blocks - 1:,}, not {block:,}.")


@dataclass(frozen=True)
class Shard:
    source: Source
    start: int
    version: int
    big_endian: bool
    alignment: int
    entries: tuple[Entry, ...]
    tensors: tuple[Tensor, ...]
    table_end: int
    data_start: int

    @property
    def end(self) -> int:
        return self.start + self.source.n_bytes

    def get(self, key: str) -> Value | None:
        return next((entry.value for entry in self.entries if entry.key == key), None)


class Problem(msgspec.Struct, frozen=True):
    """Damage that the header alone shows."""

    kind: str
    message: str
    tensor: str | None = None
    byte_offset: int | None = None


@dataclass(frozen=True)
class Model:
    name: str
    shards: tuple[Shard, ...]
    problems: tuple[Problem, ...]

    @property
    def n_bytes(self) -> int:
        return self.shards[-1].end

    @property
    def big_endian(self) -> bool:
        return self.shards[0].big_endian

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(shard.source for shard in self.shards)

    @property
    def files(self) -> tuple[LocalFile, ...]:
        """The shards' files, for work that needs more than a remote header. Each serves as a path."""
        files = tuple(source for source in self.sources if isinstance(source, LocalFile))
        if len(files) < len(self.shards):
            raise SourceError(f"Only the header of {self.name} can be read remotely. Download it first.")
        return files

    @property
    def paths(self) -> tuple[Path, ...]:
        return tuple(file.path for file in self.files)

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for shard in self.shards for tensor in shard.tensors)

    @cached_property
    def by_name(self) -> dict[str, Tensor]:
        return {tensor.name: tensor for tensor in self.tensors}

    def tensor(self, name: str) -> Tensor:
        """The tensor that a user has named."""
        if name not in self.by_name:
            close = difflib.get_close_matches(name, self.by_name, 1)
            hint = f"Did you mean {close[0]}?" if close else "`inspect --tensors` lists them."
            raise InputError(f"{self.name} has no tensor {name!r}. {hint}")
        return self.by_name[name]

    def require_bit(self, bit: int) -> None:
        if not 0 <= bit < 8 * self.n_bytes:
            raise InputError(
                f"Bit {bit:,} is outside {self.name}, whose bits are 0 to {8 * self.n_bytes - 1:,}."
            )

    @cached_property
    def metadata(self) -> dict[str, Entry]:
        """The first entry of each key."""
        first: dict[str, Entry] = {}
        for shard in self.shards:
            for entry in shard.entries:
                first.setdefault(entry.key, entry)
        return first

    def get(self, key: str) -> Value | None:
        entry = self.metadata.get(key)
        return entry.value if entry else None

    @property
    def architecture(self) -> str | None:
        value = self.get("general.architecture")
        return value if isinstance(value, str) else None

    def hyperparameter(self, name: str) -> int | None:
        """An integer such as `block_count`, under the architecture's own prefix."""
        value = self.get(f"{self.architecture}.{name}")
        return value if isinstance(value, int) else None

    @property
    def label(self) -> Label | None:
        value = self.get("general.file_type")
        if not isinstance(value, int):
            return None
        return LABELS.get(value) or Label(value, f"FTYPE_{value}", "")

    @property
    def is_projector(self) -> bool:
        """Whether it is the encoder that a multimodal model is given beside its own file."""
        return self.architecture == "clip" or self.get("general.type") in ("mmproj", "clip-vision")

    @property
    def causal(self) -> bool:
        """Whether each position attends only to earlier ones, as it does unless a key says otherwise."""
        return self.get(f"{self.architecture}.attention.causal") is not False

    @property
    def has_all_shards(self) -> bool:
        """Whether its files are a whole set, so that a tensor which they lack is one that the model lacks."""
        broken = ("missing_shard", "unreadable_shard", "wrong_shard", "concatenated_shards")
        return not any(problem.kind in broken for problem in self.problems)

    @property
    def head(self) -> Tensor | None:
        """The tensor that turns the last activations into logits: the embedding, when it is tied."""
        tied = None if self._is_encoder else self.by_name.get(EMBEDDING)
        return self.by_name.get(HEAD) or tied

    @cached_property
    def _is_encoder(self) -> bool:
        """Whether it ends in embeddings, pooled or not, and never multiplies by its table of tokens."""
        if "enc.output_norm.weight" in self.by_name:
            return "dec.output_norm.weight" not in self.by_name
        pooled = self.hyperparameter("pooling_type") is not None
        return not self.causal and (pooled or "output_norm.weight" not in self.by_name)

    @property
    def head_tied(self) -> bool | None:
        return self.head.name == EMBEDDING if self.head else None

    def over(self, sources: Iterable[Source]) -> "Model":
        """The same header over other bytes, with a source for each shard."""
        shards = (
            dataclasses.replace(s, source=source) for s, source in zip(self.shards, sources, strict=True)
        )
        return dataclasses.replace(self, shards=tuple(shards))

    def require_sound(self) -> None:
        """Refuse a model whose structure is damaged. Trailing bytes that were published with it are not."""
        if self.problems and not (self.has_only_surplus and all(map(_is_as_published, self.sources))):
            raise FormatError(with_refetch_advice(self.problems[0].message, self.sources[0]))

    @property
    def has_only_surplus(self) -> bool:
        """Whether nothing is amiss but bytes after the last tensor, which runtimes pass over."""
        return all(problem.kind == "surplus_bytes" for problem in self.problems)

    def read(self, byte_offset: int, n_bytes: int) -> bytes:
        """Bytes as stored. Fewer come back only at the end of the model."""
        end = byte_offset + n_bytes
        return b"".join(
            shard.source.read(max(byte_offset - shard.start, 0), end - max(byte_offset, shard.start))
            for shard in self.shards[overlapping(self.shards, byte_offset, end)]
        )

    def chunks(self, start: int = 0, end: int | None = None) -> Iterator[bytes]:
        end = self.n_bytes if end is None else min(end, self.n_bytes)
        for byte_offset in range(start, end, CHUNK_BYTES):
            yield self.read(byte_offset, min(CHUNK_BYTES, end - byte_offset))

    def read_blocks(self, tensor: Tensor, first: int = 0, count: int | None = None) -> NDArray[np.uint8]:
        """A tensor's blocks, one a row, little-endian whatever the file is. Stops at the last whole one."""
        layout = tensor.type.layout
        left = max(tensor.n_blocks - first, 0)
        count = left if count is None else min(count, left)
        data = self.read(tensor.byte_offset + first * layout.n_bytes, count * layout.n_bytes)
        blocks = np.frombuffer(data, np.uint8).reshape(count, layout.n_bytes)
        return np.ascontiguousarray(blocks[:, layout.byte_swap]) if tensor.big_endian else blocks

    @property
    def n_weights(self) -> int:
        return sum(tensor.n_weights for tensor in self.tensors)

    @property
    def is_large(self) -> bool:
        """Whether it has a billion weights, from where a pass on the CPU takes seconds."""
        return self.n_weights >= LARGE_WEIGHTS

    def sha256(self) -> str:
        """The digest of all the shards in order. For a single file it is the file's own."""
        return sha256_of(self)


def bits_per_weight(tensors: Sequence[Tensor]) -> float:
    return 8 * sum(tensor.n_bytes for tensor in tensors) / sum(tensor.n_weights for tensor in tensors)


def _is_as_published(source: Source) -> bool:
    digest = expected_digest(source)
    return digest is not None and digest.sha256 == sha256_of(source)


def sha256_of(source: Source | Model) -> str:
    digest = hashlib.sha256()
    with progress_bar("hashing", total=source.n_bytes, unit="B") as bar:
        for byte_offset in range(0, source.n_bytes, CHUNK_BYTES):
            chunk = source.read(byte_offset, CHUNK_BYTES)
            digest.update(chunk)
            bar.update(len(chunk))
    return digest.hexdigest()


def sha256_of_chunks(chunks: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()
