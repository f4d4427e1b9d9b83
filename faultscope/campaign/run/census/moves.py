"""How a family's numbers move the logits, and the losses that follow. It runs in the worker.

This is the part of a census whose work grows with the probe. Here it is done in numpy, and `device.py` does
the same on a GPU. A **slot** is one number of one block of a row.
"""

from typing import NamedTuple, Protocol

import numpy as np

from faultscope.base.arrays import Ints
from faultscope.campaign.run.census.logits import Columns, ProvenHead
from faultscope.campaign.run.census.numbers import Family
from faultscope.engine.head import Values

_PIECE_VALUES = 1 << 16


class Extent(NamedTuple):
    """Over the positions, how far the product moves when a level rises by 1. Arrays are slots x rows.

    All are sizes. They serve as divisors, so none may be a negative zero.
    """

    highest: Values
    deepest: Values
    mean_up: Values
    mean_down: Values


class Losses(NamedTuple):
    """What each of some flips does to the loss."""

    rise: Values
    """In the mean log-loss. It is NaN or infinite if a logit is."""
    mean_up: Values
    """The mean of the logit's move, with each fall counted as 0."""


class Arithmetic(Protocol):
    """How the numbers of one family at a time move the logits of some rows."""

    def load(self, columns: Columns, family: Family, directions: Values | None) -> Extent:
        """Take up a family, for which `losses` then answers. `directions` is rows x slots x reach.

        A number that reaches a single weight moves the product along that weight's inputs, which all rows
        share. Its `directions` are None, and its extent has one column.
        """

    def losses(self, slots: Ints, rows: Ints, steps: Values) -> Losses:
        """The losses of flips that change the level in these slots of these rows by these steps."""

    def close(self) -> None: ...


def inputs_reached(head: ProvenHead, family: Family) -> Values:
    """Slots x positions x reach: the inputs of the weights that each number can change."""
    n_positions, n_reached = len(head.inputs), family.reach.shape[1]
    by_block = head.inputs.reshape(n_positions, -1, head.tensor.type.layout.n_weights)
    return by_block[:, :, family.reach].reshape(n_positions, -1, n_reached).swapaxes(0, 1)


class HostArithmetic:
    def __init__(self, head: ProvenHead) -> None:
        self._head = head

    def load(self, columns: Columns, family: Family, directions: Values | None) -> Extent:
        head, self._columns = self._head, columns
        inputs = inputs_reached(head, family)
        by_position = inputs if directions is None else inputs @ directions.transpose(1, 2, 0)
        n_slots, n_positions, _ = by_position.shape
        self._along = np.broadcast_to(by_position.swapaxes(1, 2), (n_slots, len(columns.rows), n_positions))
        return Extent(
            highest=np.abs(by_position.max(axis=1, initial=0)),
            deepest=np.abs(by_position.min(axis=1, initial=0)),
            mean_up=np.abs(head.mean @ np.maximum(by_position, 0)),
            mean_down=np.abs(head.mean @ np.minimum(by_position, 0)),
        )

    def losses(self, slots: Ints, rows: Ints, steps: Values) -> Losses:
        head, found = self._head, Losses(*np.empty((2, len(steps)), np.float32))
        piece_size = max(_PIECE_VALUES // len(head.inputs), 1)
        for first in range(0, len(steps), piece_size):
            piece = slice(first, first + piece_size)
            product_moves = steps[piece, None] * self._along[slots[piece], rows[piece]]
            moves = head.logit_moves(self._columns, rows[piece], product_moves)
            rises = head.loss_rises(self._columns, rows[piece], moves)
            found.rise[piece] = np.where(np.isfinite(moves).all(axis=1), rises, np.nan)
            found.mean_up[piece] = np.maximum(moves, 0) @ head.mean
        return found

    def close(self) -> None:
        pass
