"""How a seal spends its bytes: on a checksum for each sector, and on parity for each stripe of sectors."""

from collections.abc import Iterator
from dataclasses import dataclass

from faultscope.container import Model
from faultscope.errors import InputError

DEFAULT_OVERHEAD_PERCENT = 0.5
MAX_OVERHEAD_PERCENT = 50.0
MIN_BUDGET_BYTES = 64 << 10
CHECKSUM_BYTES = 4
PAGE_BYTES = 4096

# Up to 4,096 bytes, CRC-32 tells every single flip from every other and from every pair of flips.
SECTOR_SIZES = (64, 128, 256, 512, 1024, 2048, 4096)
# The erasure code holds a whole stripe in memory, and takes this many sectors of data and of parity.
MAX_STRIPE_BYTES = 1 << 26
MAX_STRIPE_SECTORS = 1 << 15

_FIXED_BYTES = 512
_SHARD_BYTES = 128


@dataclass(frozen=True)
class Geometry:
    """Sectors run through the shards in order, and the last one is padded with zeros."""

    n_bytes: int
    sector_bytes: int
    stripe_sectors: int
    parity_sectors: int
    """For each stripe."""

    @property
    def n_sectors(self) -> int:
        return -(-self.n_bytes // self.sector_bytes)

    @property
    def n_stripes(self) -> int:
        return -(-self.n_sectors // self.stripe_sectors)

    @property
    def body_bytes(self) -> int:
        return CHECKSUM_BYTES * self.n_sectors + self.n_stripes * self.parity_sectors * self.sector_bytes

    @property
    def spare_sectors(self) -> int:
        """The parity that a stripe has left after a lost page, wherever that page lies."""
        return self.parity_sectors - PAGE_BYTES // self.sector_bytes - 1

    def stripes(self) -> Iterator[range]:
        for first in range(0, self.n_sectors, self.stripe_sectors):
            yield range(first, min(first + self.stripe_sectors, self.n_sectors))


def frame_allowance(model: Model) -> int:
    """An upper bound for all of a seal that is neither checksum nor parity. JSON may escape any byte."""
    return _FIXED_BYTES + sum(_SHARD_BYTES + 6 * len(shard.source.file_name) for shard in model.shards)


def plan(n_bytes: int, *, frame_bytes: int, overhead_percent: float = DEFAULT_OVERHEAD_PERCENT) -> Geometry:
    """The geometry within the budget that mends the most, with sectors as large as that allows."""
    if not 0 < overhead_percent <= MAX_OVERHEAD_PERCENT:
        raise InputError(
            f"The overhead must be above 0 and at most {MAX_OVERHEAD_PERCENT:g} percent, "
            f"not {overhead_percent:g}."
        )
    budget = max(int(n_bytes * overhead_percent / 100), MIN_BUDGET_BYTES) - frame_bytes
    choices = []
    for sector_bytes in SECTOR_SIZES:
        n_sectors = -(-n_bytes // sector_bytes)
        n_stripes = -(-n_sectors // min(MAX_STRIPE_BYTES // sector_bytes, MAX_STRIPE_SECTORS))
        stripe_sectors = -(-n_sectors // n_stripes)
        parity_sectors = (budget - CHECKSUM_BYTES * n_sectors) // (n_stripes * sector_bytes)
        # More parity than data mends nothing more.
        choices.append(Geometry(n_bytes, sector_bytes, stripe_sectors, min(parity_sectors, stripe_sectors)))

    def merit(geometry: Geometry) -> tuple[int, int]:
        # With 50 to spare, 100 flips can't do harm however they lie. Larger sectors are faster to check.
        return min(geometry.spare_sectors, 50), geometry.sector_bytes

    if whole := [choice for choice in choices if choice.parity_sectors == choice.n_sectors]:
        return whole[0]
    best = max(choices, key=merit)
    if best.spare_sectors < 0:
        raise InputError(
            f"An overhead of {overhead_percent:g} percent leaves too little room for parity. Raise it."
        )
    return best
