"""Two files as plain bytes: which bits differ, and whether one is the other with a damaged header."""

import dataclasses
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from faultscope.container import Model, Problem, load_model, shard_names
from faultscope.errors import FormatError
from faultscope.progress import progress_bar
from faultscope.sources import Source

MAX_FLIPS = 1 << 20
FEW_BITS = 64
# Independent flips seldom share a byte, while a code that moves by one step changes 1.7 bits on average.
LONE_BITS_PER_BYTE = 1.15
# Both pieces stay in the processor's cache.
_PIECE_BYTES = 1 << 18

Bits = NDArray[np.int64]


@dataclass(frozen=True)
class Pair:
    """Two models to compare. A side whose header is damaged may be read through the other's header."""

    a: Model
    b: Model
    bits: Bits | None = None
    """Every address at which they differ, if they are equally long and at most MAX_FLIPS do."""
    borrower: Model | None = None
    """The side that is read so."""


def set_bits(data: NDArray[np.uint8]) -> Bits:
    """The addresses of the ones in a run of bytes, in order."""
    places = np.flatnonzero(data != 0)
    which, bit = np.nonzero(np.unpackbits(data[places, None], axis=1, bitorder="little"))
    return (8 * places[which] + bit).astype(np.int64)


def same_bytes(a: Model, start_a: int, b: Model, start_b: int, n_bytes: int) -> bool:
    pieces = zip(a.chunks(start_a, start_a + n_bytes), b.chunks(start_b, start_b + n_bytes), strict=False)
    return all(ours == theirs for ours, theirs in pieces)


def differing_bits(a: Model, b: Model) -> Bits | None:
    if [shard.end for shard in a.shards] != [shard.end for shard in b.shards]:
        return None
    found, count = [np.empty(0, np.int64)], 0
    with progress_bar("comparing bytes", total=a.n_bytes, unit="B") as bar:
        for start in range(0, a.n_bytes, _PIECE_BYTES):
            ours, theirs = a.read(start, _PIECE_BYTES), b.read(start, _PIECE_BYTES)
            bar.update(len(ours))
            if ours != theirs:
                changed = np.frombuffer(ours, np.uint8) ^ np.frombuffer(theirs, np.uint8)
                found.append(8 * start + set_bits(changed))
                count += len(found[-1])
                if count > MAX_FLIPS:
                    return None
    return np.concatenate(found)


def scattered(bits: Bits) -> bool:
    """Whether bits lie apart, as independent flips do and edits don't."""
    return len(bits) <= LONE_BITS_PER_BYTE * len(np.unique(bits // 16))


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
    borrower = None if isinstance(other, Model) and same_structure(lender, other) else _lend(lender, source)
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


def _parsed(source: Source) -> Model | FormatError:
    try:
        return load_model(source)
    except FormatError as error:
        return error


def _damage(side: Model | FormatError) -> tuple[bool, int, int]:
    if isinstance(side, FormatError):
        return True, 0, 0
    return False, len(side.problems), sum(not tensor.type.known for tensor in side.tensors)


def _lend(lender: Model, source: Source) -> Model | None:
    """The bytes of `source` and its siblings under the lender's header, if they are just as long."""
    names = shard_names(source.file_name) if len(lender.shards) > 1 else [source.file_name]
    if len(names) != len(lender.shards):
        return None
    shards = []
    for shard, name in zip(lender.shards, names, strict=True):
        sibling = source if name == source.file_name else source.sibling(name)
        if sibling is None or sibling.n_bytes != shard.source.n_bytes:
            return None
        shards.append(dataclasses.replace(shard, source=sibling))
    return Model(source.name, tuple(shards), ())
