"""A tensor as equal slices, such as rows or experts, each known by the weights at its two ends."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from faultscope.base.arrays import Singles
from faultscope.compare.sample import TensorPair, read_weights
from faultscope.compare.values import PIECE_WEIGHTS
from faultscope.layout.container import Model, Tensor
from faultscope.llamacpp.codec import decode

_END_WEIGHTS = 64


@dataclass(frozen=True)
class Ends:
    """The first and last weights of each slice of a tensor, in arrays of the axes slice, end and weight."""

    model: Model
    tensor: Tensor
    n_slices: int
    end_weights: int

    @property
    def slice_weights(self) -> int:
        return self.tensor.n_weights // self.n_slices

    def at(self, indices: Iterable[int]) -> Singles:
        offsets = 0, self.slice_weights - self.end_weights
        runs = [
            read_weights(self.model, self.tensor, int(index) * self.slice_weights + offset, self.end_weights)
            for index in indices
            for offset in offsets
        ]
        return np.array(runs, np.float32).reshape(-1, 2, self.end_weights)

    def pieces(self) -> Iterator[Singles]:
        """The ends of all slices in order, a bounded number at a time."""
        if self.slice_weights > PIECE_WEIGHTS:
            yield self.at(range(self.n_slices))
            return
        layout = self.tensor.type.layout
        slice_blocks, end_blocks = (
            self.slice_weights // layout.n_weights,
            self.end_weights // layout.n_weights,
        )
        per_piece = 4 * PIECE_WEIGHTS // self.slice_weights
        for first in range(0, self.n_slices, per_piece):
            blocks = self.model.read_blocks(self.tensor, first * slice_blocks, per_piece * slice_blocks)
            slices = blocks.reshape(-1, slice_blocks, layout.n_bytes)
            ends = np.stack([slices[:, :end_blocks], slices[:, -end_blocks:]], axis=1)
            yield decode(self.tensor.type, ends).reshape(-1, 2, self.end_weights)


def ends_of(pair: TensorPair, n_slices: int) -> tuple[Ends, Ends]:
    """The ends of both tensors' slices, each of whole blocks of both types."""
    widest_block = max(kind.layout.n_weights for kind in pair.types)
    end_weights = min(max(_END_WEIGHTS, widest_block), pair.ours.n_weights // n_slices)
    return Ends(pair.a, pair.ours, n_slices, end_weights), Ends(pair.b, pair.theirs, n_slices, end_weights)


def squared_distances(ours: Singles, theirs: Singles) -> Singles:
    """The squared distance from each slice of the first array to each of the second."""
    left, right = ours.reshape(len(ours), -1), theirs.reshape(len(theirs), -1)
    with np.errstate(all="ignore"):
        sizes = np.add.outer(np.einsum("ij,ij->i", left, left), np.einsum("ij,ij->i", right, right))
        distances: Singles = sizes - 2 * (left @ right.T)
    return distances
