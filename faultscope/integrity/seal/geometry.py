"""How a seal spends its bytes: on a checksum for each sector, and on parity for each stripe of sectors."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from faultscope.base.errors import InputError
from faultscope.integrity.seal.armour import CELL_BYTES, CONTENT_BYTES, N_CLASSES, armoured_bytes

DEFAULT_OVERHEAD_PERCENT = 0.5
MIN_BUDGET_BYTES = 64 << 10
CHECKSUM_BYTES = 4
PAGE_BYTES = 4096

# Up to 4,096 bytes, CRC-32 tells every single flip from every other and from every pair of flips.
SECTOR_SIZES = (256, 512, 1024, 2048, 4096)
MAX_STRIPE_SECTORS = 1 << 18

# Reed-Solomon over bytes has at most 256 symbols, so sectors are first folded into classes by XOR, twice.
# The class counts are coprime: two sectors of one strand never share a class in both folds.
FOLDS = (197, 157)
MAX_PARITY = 256 - max(FOLDS)
MAX_STRAND_SECTORS = math.prod(FOLDS)

ORIGIN_BYTES = 320
_FIXED_FRAME_BYTES = 64
_SHARD_FRAME_BYTES = 40
_ENOUGH_SPARE = 32


@dataclass(frozen=True)
class Geometry:
    """Sectors run through the shards in order, and the last one is padded with zeros.

    The sectors of a stripe are dealt out to its strands in turn, and each strand is mended on its own.
    """

    shard_bytes: tuple[int, ...]
    sector_bytes: int
    stripe_sectors: int
    strands: int
    parity: int
    """Sectors of parity for each fold of each strand."""

    @property
    def n_bytes(self) -> int:
        return sum(self.shard_bytes)

    @property
    def n_sectors(self) -> int:
        return -(-self.n_bytes // self.sector_bytes)

    @property
    def stripe_parity_bytes(self) -> int:
        return len(FOLDS) * self.parity * self.strands * self.sector_bytes

    @property
    def code_bytes(self) -> int:
        """The size of the checksums, the parity and their frame, which is all that version 1 holds."""
        n_stripes = -(-self.n_sectors // self.stripe_sectors)
        frame_bytes = _FIXED_FRAME_BYTES + _SHARD_FRAME_BYTES * len(self.shard_bytes)
        return frame_bytes + CHECKSUM_BYTES * self.n_sectors + n_stripes * self.stripe_parity_bytes

    @property
    def seal_bytes(self) -> int:
        return armoured_bytes(self.code_bytes + ORIGIN_BYTES)

    @property
    def most_garbled_bytes(self) -> int:
        """A file in which more than this is other data is another file, even if parity could replace it."""
        return min(max(self.n_bytes // 2, PAGE_BYTES), self.n_bytes)

    @property
    def burst_bytes(self) -> int:
        """The longest run of damage that is always mended, wherever it starts."""
        return min((self.parity * self.strands - 1) * self.sector_bytes, self.most_garbled_bytes)

    @property
    def valid(self) -> bool:
        return (
            self.sector_bytes in SECTOR_SIZES
            and 1 <= self.parity <= MAX_PARITY
            and 1 <= self.strands <= -(-self.stripe_sectors // MAX_PARITY)
            and self.stripe_sectors <= min(MAX_STRIPE_SECTORS, self.strands * MAX_STRAND_SECTORS)
            and min(self.shard_bytes, default=0) > 0
        )

    def stripes(self) -> Iterator[range]:
        for first in range(0, self.n_sectors, self.stripe_sectors):
            yield range(first, min(first + self.stripe_sectors, self.n_sectors))


def plan(shard_bytes: Sequence[int], overhead_percent: float = DEFAULT_OVERHEAD_PERCENT) -> Geometry:
    """The geometry for a budget: the largest sectors that leave enough parity to spare after a lost page."""
    budget = max(int(sum(shard_bytes) * overhead_percent / 100), MIN_BUDGET_BYTES)

    def spare(geometry: Geometry) -> int:
        return geometry.parity * geometry.strands - PAGE_BYTES // geometry.sector_bytes - 1

    choices = (_fitted(tuple(shard_bytes), sector_bytes, budget) for sector_bytes in SECTOR_SIZES)
    best = max(choices, key=lambda geometry: (min(spare(geometry), _ENOUGH_SPARE), geometry.sector_bytes))
    if spare(best) < 0:
        raise InputError(f"An overhead of {overhead_percent:g} percent leaves no room for parity. Raise it.")
    return best


def _fitted(shard_bytes: tuple[int, ...], sector_bytes: int, budget: int) -> Geometry:
    n_sectors = -(-sum(shard_bytes) // sector_bytes)
    n_stripes = -(-n_sectors // MAX_STRIPE_SECTORS)
    stripe_sectors = -(-n_sectors // n_stripes)
    room = (budget // CELL_BYTES - N_CLASSES) * CONTENT_BYTES - ORIGIN_BYTES
    left = room - Geometry(shard_bytes, sector_bytes, stripe_sectors, strands=0, parity=0).code_bytes
    each_fold = left // (n_stripes * len(FOLDS) * sector_bytes)
    # More parity than data mends nothing more.
    strands = max(-(-stripe_sectors // MAX_STRAND_SECTORS), -(-min(each_fold, stripe_sectors) // MAX_PARITY))
    return Geometry(shard_bytes, sector_bytes, stripe_sectors, strands, min(each_fold // strands, MAX_PARITY))
