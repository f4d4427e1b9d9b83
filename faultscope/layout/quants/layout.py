"""The vocabulary in which block formats are written down: bits, numbers, members and layouts."""

import enum
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray


class BitClass(enum.StrEnum):
    """What kind of thing a bit is part of. Every bit of a file has exactly one class."""

    SCALE_EXPONENT = "scale_exponent"
    SCALE_MANTISSA = "scale_mantissa"
    SCALE_SIGN = "scale_sign"
    SUBSCALE = "subscale"
    PAYLOAD = "payload"
    FLOAT_EXPONENT = "float_exponent"
    FLOAT_MANTISSA = "float_mantissa"
    FLOAT_SIGN = "float_sign"
    METADATA = "metadata"
    TENSOR_TABLE = "tensor_table"
    PADDING = "padding"
    UNKNOWN = "unknown"


@dataclass(frozen=True)
class FloatFormat:
    """A binary float, from the lowest bit up: mantissa, exponent, sign."""

    mantissa_bits: int
    exponent_bits: int
    flavour: Literal["ieee", "e4m3", "ue4m3", "e8m0"] = "ieee"

    @property
    def n_bits(self) -> int:
        return self.mantissa_bits + self.exponent_bits + (self.flavour != "e8m0")

    def decode(self, raw: ArrayLike) -> NDArray[np.float64]:
        """The values of raw bit patterns, as ggml reads them."""
        codes = np.asarray(raw, dtype=np.uint64)
        with np.errstate(invalid="ignore"):
            if self.flavour == "e8m0":
                return np.ldexp(1.0, codes.astype(np.int32) - 127)
            if self.flavour != "ieee":
                return _decode_e4m3(codes.astype(np.int64), signed=self.flavour == "e4m3")
            # bfloat16 is the top half of a float32.
            n_bytes = {5: 2, 8: 4, 11: 8}[self.exponent_bits]
            widened = (codes << np.uint64(8 * n_bytes - self.n_bits)).astype(f"u{n_bytes}")
            return widened.view(f"f{n_bytes}").astype(np.float64)


def _decode_e4m3(codes: NDArray[np.int64], *, signed: bool) -> NDArray[np.float64]:
    exponent, mantissa = codes >> 3 & 15, codes & 7
    size = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * np.exp2(exponent - 10.0))
    if not signed:
        return np.where(codes == 0x7F, 0.0, size)
    return np.where(codes & 0x7F == 0x7F, np.nan, np.where(codes >> 7, -size, size))


FP16 = FloatFormat(10, 5)
FP32 = FloatFormat(23, 8)
FP64 = FloatFormat(52, 11)
BF16 = FloatFormat(7, 8)
E4M3 = FloatFormat(3, 4, "e4m3")
UE4M3 = FloatFormat(3, 4, "ue4m3")
E8M0 = FloatFormat(0, 8, "e8m0")


class UnplacedBit(NamedTuple):
    """A bit that has no place yet. Cells with one `field` and `item` make up one stored number."""

    field: str
    item: int
    bit_class: BitClass
    rank: int
    weights: Sequence[int]
    float_format: FloatFormat | None = None


class BlockMember(NamedTuple):
    """Consecutive bits of a block, in words that a big-endian file stores reversed."""

    cells: Sequence[UnplacedBit]
    word_bytes: int = 1


@dataclass(frozen=True)
class Number:
    """One stored number: a scale, a sub-scale or a code. Its bits need not be adjacent."""

    field: str
    positions: tuple[int, ...]
    """Bit positions in a little-endian block, least significant first."""
    weights: Sequence[int]
    float_format: FloatFormat | None

    def raw(self, blocks: NDArray[np.uint8]) -> NDArray[np.uint64]:
        """This number's bit pattern in each row of an array of little-endian blocks."""
        first, n_bits = self.positions[0], len(self.positions)
        if first % 8 == 0 and n_bits in (8, 16, 32, 64) and self.positions[-1] == first + n_bits - 1:
            column = blocks[..., first // 8 : (first + n_bits) // 8]
            return column.view(f"<u{n_bits // 8}")[..., 0].astype(np.uint64)
        raw = np.zeros(blocks.shape[:-1], np.uint64)
        for rank, position in enumerate(self.positions):
            raw |= (blocks[..., position // 8] >> position % 8 & 1).astype(np.uint64) << np.uint64(rank)
        return raw

    def value(self, block: NDArray[np.uint8]) -> float | int:
        """A float's value, or else the stored unsigned code, in one little-endian block."""
        # Plain integers: on one block, numpy takes several times as long.
        stored = int.from_bytes(block.tobytes(), "little")
        raw = sum((stored >> position & 1) << rank for rank, position in enumerate(self.positions))
        return float(self.float_format.decode(np.uint64(raw))) if self.float_format else raw


class Bit(NamedTuple):
    """The meaning of one bit of a block."""

    field: str
    field_bit: int
    bit_class: BitClass
    rank: int
    """Significance within its class's part of the number: exponent bit 4, mantissa bit 0, code bit 3."""
    weights: Sequence[int]
    """The weights of the block that it can change."""
    number: Number


@dataclass(frozen=True, eq=False)
class BlockLayout:
    """Every bit of one block. `bits[8 * byte + bit]` describes the little-endian form."""

    n_weights: int
    members: tuple[BlockMember, ...]

    @cached_property
    def n_bytes(self) -> int:
        return sum(len(member.cells) for member in self.members) // 8

    @cached_property
    def bits(self) -> tuple[Bit, ...]:
        cells = [cell for member in self.members for cell in member.cells]
        positions = defaultdict(list)
        for position, cell in enumerate(cells):
            positions[cell.field, cell.item].append(position)
        numbers = {}
        for (field, item), places in positions.items():
            weights = sorted({weight for place in places for weight in cells[place].weights})
            form = cells[places[0]].float_format
            if form is None:
                places.sort(key=lambda place: cells[place].rank)
            numbers[field, item] = Number(field, tuple(places), weights, form)
        seen: Counter[str] = Counter()
        bits = []
        for field, item, bit_class, rank, reach, _ in cells:
            bits.append(Bit(field, seen[field], bit_class, rank, reach, numbers[field, item]))
            seen[field] += 1
        return tuple(bits)

    @cached_property
    def fields(self) -> dict[str, tuple[int, ...]]:
        """Each field's bit positions, in order."""
        names = dict.fromkeys(bit.field for bit in self.bits)
        return {name: tuple(i for i, bit in enumerate(self.bits) if bit.field == name) for name in names}

    @cached_property
    def floats(self) -> tuple[Number, ...]:
        """The floating-point numbers of a block: its scales and minimums, or the weight itself."""
        numbers = {bit.number.positions: bit.number for bit in self.bits if bit.number.float_format}
        return tuple(numbers.values())

    @cached_property
    def byte_swap(self) -> tuple[int, ...]:
        """Where each byte of a big-endian block lies in the little-endian one, and the reverse."""
        order: list[int] = []
        for cells, word_bytes in self.members:
            for _ in range(len(cells) // 8 // word_bytes):
                order.extend(reversed(range(len(order), len(order) + word_bytes)))
        return tuple(order)

    def position(self, stored_position: int, *, big_endian: bool) -> int:
        """Turn a bit's position as stored into its little-endian one, or back."""
        byte, bit = divmod(stored_position, 8)
        return 8 * self.byte_swap[byte] + bit if big_endian else stored_position


def block(n_weights: int, *members: BlockMember) -> BlockLayout:
    return BlockLayout(n_weights, members)


def span(group: int, size: int) -> range:
    """The weights of the `group`th run of `size`."""
    return range(group * size, (group + 1) * size)


def integer(
    field: str, item: int, n_bits: int, weights: Sequence[int], *, subscale: bool = False, first_rank: int = 0
) -> list[UnplacedBit]:
    bit_class = BitClass.SUBSCALE if subscale else BitClass.PAYLOAD
    return [UnplacedBit(field, item, bit_class, first_rank + i, weights) for i in range(n_bits)]


def floating(
    field: str, item: int, form: FloatFormat, weights: Sequence[int], *, kind: str = "scale"
) -> list[UnplacedBit]:
    parts = {
        "mantissa": form.mantissa_bits,
        "exponent": form.exponent_bits,
        "sign": form.n_bits - form.mantissa_bits - form.exponent_bits,
    }
    return [
        UnplacedBit(field, item, BitClass(f"{kind}_{part}"), rank, weights, form)
        for part, n_bits in parts.items()
        for rank in range(n_bits)
    ]


def scale(field: str, n_weights: int, form: FloatFormat = FP16) -> BlockMember:
    """A float that applies to the whole block."""
    return BlockMember(floating(field, 0, form, range(n_weights)), form.n_bits // 8)


def codes(
    field: str, count: int, n_bits: int, weight: Callable[[int], int] = int, *, first_rank: int = 0
) -> BlockMember:
    """`count` codes packed lowest bits first, of which code `i` belongs to `weight(i)`."""
    return repeat(count, lambda i: integer(field, i, n_bits, (weight(i),), first_rank=first_rank))


def groups(
    field: str, count: int, n_bits: int, size: int, *, subscale: bool = False, first_rank: int = 0
) -> BlockMember:
    """`count` packed numbers, each shared by the next `size` weights."""
    return repeat(
        count, lambda i: integer(field, i, n_bits, span(i, size), subscale=subscale, first_rank=first_rank)
    )


def repeat(count: int, cells: Callable[[int], Iterable[UnplacedBit]], *, word_bytes: int = 1) -> BlockMember:
    return BlockMember([cell for i in range(count) for cell in cells(i)], word_bytes)
