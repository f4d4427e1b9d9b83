"""Restoring one strand's sectors from its parity. Sectors are counted within the strand, as places.

A checksum can take a garbled sector for one with a single flip. So a solution counts only if it accounts for
the parity of both folds, and when it doesn't, the sectors that were taken for flips come under suspicion.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from faultscope.base.arrays import Bytes
from faultscope.integrity.seal.cauchy import eliminated, errors_of, factors, product
from faultscope.integrity.seal.crc import syndromes_of
from faultscope.integrity.seal.geometry import FOLDS, MAX_PARITY
from faultscope.integrity.seal.peeling import plan_for

_SKETCH_COLUMNS = MAX_PARITY + 21


@dataclass(frozen=True)
class Strand:
    n_sectors: int
    parity: int
    garbled: dict[int, int]
    """The syndrome of each sector that no single flip explains."""
    flipped: Collection[int]
    """The sectors that one does explain. Those flips are already undone."""
    mismatch: dict[int, Bytes]
    """For each fold, by its number of rows, the XOR of its stored and found parity."""
    pair_at: Callable[[int], list[int]]

    def errors(self) -> dict[int, Bytes] | None:
        """What each sector that is still damaged is off by, or None if parity can't tell."""
        solutions = (self._solved({*self.garbled, *suspects}) for suspects in self._suspects())
        return next((errors for errors in solutions if errors is not None), None)

    def _suspects(self) -> Iterator[Collection[int]]:
        yield ()
        yield self.flipped
        yield self._located()
        yield from self._runs()

    def _solved(self, places: set[int]) -> dict[int, Bytes] | None:
        plan = plan_for(places, self.parity, self.pair_at)
        if plan is None:
            return None
        errors: dict[int, Bytes] = {}
        mismatch = dict(self.mismatch)

        def account_for(found: list[int], rows: Bytes) -> None:
            errors.update(zip(found, rows, strict=True))
            for n_rows in FOLDS:
                columns = factors(n_rows, self.parity)[:, [place % n_rows for place in found]]
                mismatch[n_rows] = mismatch[n_rows] ^ product(columns, rows)

        every_bit = np.arange(8 * mismatch[FOLDS[0]].shape[1])
        for place, bits in plan.pairs.items():
            account_for([place], np.packbits(np.isin(every_bit, bits), bitorder="little")[None])
        for n_rows, damaged_rows, alone in plan.steps:
            rows = errors_of(damaged_rows, n_rows, mismatch[n_rows])
            account_for(alone, rows[[damaged_rows.index(place % n_rows) for place in alone]])
        if any(rest.any() for rest in mismatch.values()):
            return None
        agree = (syndromes_of(error[None])[0] == self.garbled.get(at, 0) for at, error in errors.items())
        return errors if all(agree) else None

    @cached_property
    def _sketch(self) -> dict[int, Bytes]:
        """The mismatch with its columns mixed into a few. The code is linear, so the same rows are wrong."""
        sector_bytes = self.mismatch[FOLDS[0]].shape[1]
        mixes = np.random.default_rng(0).random((_SKETCH_COLUMNS, sector_bytes)) < 0.5
        return {
            n_rows: np.stack([np.bitwise_xor.reduce(mismatch[:, mix], axis=1) for mix in mixes], axis=1)
            for n_rows, mismatch in self.mismatch.items()
        }

    def _located(self) -> list[int]:
        """The supposed flips that spare parity points at.

        The mismatch is a sum of the wrong rows' factors. Unless their errors are linearly dependent, those
        factors lie in the span of its columns (Metzner and Kapturowski's decoder for interleaved codes).
        """
        known = {n_rows: {place % n_rows for place in self.garbled} for n_rows in FOLDS}
        suspects = [at for at in self.flipped if any(at % n_rows not in known[n_rows] for n_rows in FOLDS)]
        for n_rows, sketch in self._sketch.items():
            matrix = factors(n_rows, self.parity)
            rest, rank = eliminated(np.hstack([matrix[:, list(known[n_rows])], sketch]), matrix)
            in_span = np.count_nonzero(rest[rank:], axis=0) == 0
            suspects = [place for place in suspects if in_span[place % n_rows]]
        return suspects

    def _runs(self) -> Iterator[range]:
        """The runs, as long as parity can restore, to which both folds ascribe the same errors.

        This needs no spare parity and trusts no checksum, so it is what keeps the seal's guarantee.
        """
        length = min(self.parity, self.n_sectors)

        @cache
        def ascribed(n_rows: int, first_row: int) -> bytes:
            columns = factors(n_rows, length)[:, np.arange(first_row, first_row + length) % n_rows]
            return eliminated(columns, self._sketch[n_rows][:length])[0].tobytes()

        earliest = max(max(self.garbled, default=0) - length + 1, 0)
        latest = min([*self.garbled, self.n_sectors - length])
        for first in range(earliest, latest + 1):
            if len({ascribed(n_rows, first % n_rows) for n_rows in FOLDS}) == 1:
                yield range(first, first + length)
