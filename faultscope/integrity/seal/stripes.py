"""Reading a stripe's sectors, and folding them into the classes that its parity protects."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np

from faultscope.base.arrays import Bytes
from faultscope.integrity.seal.cauchy import parity_of
from faultscope.integrity.seal.geometry import FOLDS, Geometry
from faultscope.layout.container.overlay import View

# Small enough to stay in the processor's cache for the digest, the checksums and both folds.
_BATCH_BYTES = 1 << 19


def sector_batches(
    view: View, geometry: Geometry, stripe: range, digests: Sequence["hashlib._Hash"] = ()
) -> Iterator[Bytes]:
    """A stripe's sectors in order, one a row. The bytes also go into each shard's digest, if given."""
    size, end = geometry.sector_bytes, stripe.stop * geometry.sector_bytes
    for start in range(stripe.start * size, end, _BATCH_BYTES):
        n_bytes = min(_BATCH_BYTES, end - start)
        pieces = list(view.pieces(start, start + n_bytes))
        if digests:
            for index, piece in pieces:
                digests[index].update(piece)
        data = b"".join(piece for _, piece in pieces).ljust(n_bytes, b"\0")
        yield np.frombuffer(data, np.uint8).reshape(-1, size)


class Folds:
    """The XOR of the sectors of each class. In a fold of n, sector i is in row i mod (n * strands)."""

    def __init__(self, geometry: Geometry) -> None:
        self._geometry = geometry
        self._next = 0
        self._rows = [np.zeros((n * geometry.strands, geometry.sector_bytes), np.uint8) for n in FOLDS]

    def extend(self, sectors: Bytes) -> None:
        """Take in the stripe's next sectors."""
        for rows in self._rows:
            done = 0
            while done < len(sectors):
                target = rows[(self._next + done) % len(rows) :][: len(sectors) - done]
                target ^= sectors[done : done + len(target)]
                done += len(target)
        self._next += len(sectors)

    def strand(self, fold: int, strand: int) -> Bytes:
        return self._rows[fold][strand :: self._geometry.strands]

    def parity(self) -> Iterator[Bytes]:
        """Strand by strand, and within a strand fold by fold."""
        for strand in range(self._geometry.strands):
            for fold in range(len(FOLDS)):
                yield parity_of(self.strand(fold, strand), self._geometry.parity)
