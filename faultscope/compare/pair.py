"""Two files as plain bytes: which bits differ, and whether one is the other with a damaged header."""

import dataclasses
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from faultscope.base.arrays import Ints
from faultscope.base.errors import FormatError, InputError
from faultscope.base.progress import progress_bar
from faultscope.compare.metadata import IMATRIX_KEYS
from faultscope.compare.provenance.marks import imatrix_mark, take_samples
from faultscope.layout.container import Model, Problem, load_model
from faultscope.layout.container.model import CHUNK_BYTES
from faultscope.layout.container.overlay import byte_diff
from faultscope.layout.container.shards import view_as
from faultscope.layout.sources import Source

MAX_FLIPS = 1 << 20
MAX_LOCATED = 4096
FEW_BITS = 64
# Independent flips seldom share a byte, while a code that moves by one step changes 1.7 bits on average.
LONE_BITS_PER_BYTE = 1.15
_APART_BITS = 16


@dataclass(frozen=True)
class Pair:
    """Two models to compare. A side whose header is damaged may be read through the other's header."""

    a: Model
    b: Model
    bits: Ints | None = None
    """Every address at which they differ, if they are equally long and at most MAX_FLIPS do."""
    borrower: Model | None = None
    """The side that is read so."""

    @cached_property
    def may_be_weighted(self) -> bool:
        return may_be_weighted(self.a) or may_be_weighted(self.b)


def may_be_weighted(model: Model) -> bool:
    """Whether an importance matrix may have had a part in a model, by its claim or by its scales."""
    claimed = any(key.startswith(IMATRIX_KEYS) for key in model.metadata)
    return claimed or imatrix_mark(take_samples(model)).answer != "no"


def differing_bits(a: Model, b: Model) -> Ints | None:
    """The addresses at which two models differ. None for other lengths, or more than MAX_FLIPS bits."""
    if [shard.end for shard in a.shards] != [shard.end for shard in b.shards]:
        return None
    found, count = [np.empty(0, np.int64)], 0
    with progress_bar("comparing bytes", total=a.n_bytes, unit="B") as bar:
        for start in range(0, a.n_bytes, CHUNK_BYTES):
            end = min(start + CHUNK_BYTES, a.n_bytes)
            for changes in byte_diff(a, b, start, end):
                count += changes.n_bits
                if count > MAX_FLIPS:
                    return None
                found.append(changes.bits)
            bar.update(end - start)
    return np.concatenate(found)


def scattered(bits: Ints) -> bool:
    """Whether ascending bits lie apart, as independent flips do and edits don't."""
    n_close = int(np.count_nonzero(np.diff(bits) < _APART_BITS))
    return len(bits) <= LONE_BITS_PER_BYTE * (len(bits) - n_close)


def same_structure(a: Model, b: Model) -> bool:
    """Whether every key and tensor lies at the same place in both."""

    def structure(model: Model) -> list[object]:
        return [
            (shard.end, shard.tensors, [(e.key, e.value_type, e.end) for e in shard.entries])
            for shard in model.shards
        ]

    return structure(a) == structure(b)


def pair_up(source_a: Source, source_b: Source) -> Pair:
    """Parse and scan two files. One that can't be parsed is an error unless it is as long as the other."""
    a, b = _parsed(source_a), _parsed(source_b)
    a_lends = _damage(a) <= _damage(b)
    lender, other, source = (a, b, source_b) if a_lends else (b, a, source_a)
    if isinstance(lender, FormatError):
        raise lender
    own_header = isinstance(other, Model) and (
        same_structure(lender, other) or renamed_architecture(lender, other)
    )
    borrower = None if own_header else _lend(lender, source)
    if borrower is None:
        if isinstance(other, FormatError):
            raise other
        bits = differing_bits(lender, other)
    else:
        bits = differing_bits(lender, borrower)
        if isinstance(other, FormatError):
            problems: tuple[Problem, ...] = (Problem("unreadable_header", str(other)),)
        elif bits is not None and (scattered(bits) or (other.problems and len(bits) <= FEW_BITS)):
            problems = other.problems
        else:
            return Pair(lender, other) if a_lends else Pair(other, lender)
        other = borrower = dataclasses.replace(borrower, problems=problems)
    return Pair(lender, other, bits, borrower) if a_lends else Pair(other, lender, bits, borrower)


def renamed_architecture(a: Model, b: Model) -> bool:
    """Whether each has its keys under an architecture's name of its own.

    From qwen2 to qwen3 that changes one bit in each key, which would otherwise pass for scattered flips.
    """
    return a.architecture != b.architecture and all(
        any(key.startswith(f"{model.architecture}.") for key in model.metadata) for model in (a, b)
    )


def _parsed(source: Source) -> Model | FormatError:
    try:
        return load_model(source)
    except FormatError as error:
        return error


def _damage(side: Model | FormatError) -> tuple[bool, int, int]:
    """A sort key that is less for the side whose header can be trusted more."""
    if isinstance(side, FormatError):
        return True, 0, 0
    return False, len(side.problems), sum(not tensor.type.known for tensor in side.tensors)


def _lend(lender: Model, source: Source) -> Model | None:
    """The bytes of `source` and its siblings under the lender's header, if they are just as long."""
    try:
        view = view_as(source, tuple(file.n_bytes for file in lender.sources), lender.name)
    except InputError:
        return None
    shards = []
    for shard, file in zip(lender.shards, view.files, strict=True):
        if file.stored is None or file.n_bytes_stored != file.n_bytes:
            return None
        shards.append(dataclasses.replace(shard, source=file.stored))
    return Model(source.name, tuple(shards), ())
