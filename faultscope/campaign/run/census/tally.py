"""A census of some of the head's rows, in memory that doesn't grow with them. It runs in the worker."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from faultscope.base.arrays import Flags, Ints
from faultscope.base.errors import EngineError
from faultscope.campaign.design.shuffle import hashed, lottery
from faultscope.campaign.run.census.device import DeviceArithmetic
from faultscope.campaign.run.census.logits import ProvenHead
from faultscope.campaign.run.census.moves import Arithmetic, HostArithmetic
from faultscope.campaign.run.census.verdicts import RowJudge, Verdicts
from faultscope.engine.resident import Resident
from faultscope.layout.container import Tensor
from faultscope.layout.quants import BitClass

FAILURES_SAMPLED = 256
"""In each class."""
_SURVIVORS_SAMPLED = 128

# Rows are judged in chunks whose largest array has about this many values.
_CHUNK_VALUES = 1 << 21
_CLEARED_A_CHUNK = 16


class Scope(NamedTuple):
    """The bits of the head that are counted, and the seed of its samples."""

    selected: Flags
    """By position in a block."""
    rows_left_out: Ints
    seed: int


class Tally:
    """Counts, and random samples of addresses. Tallies of parts merge into that of the whole."""

    def __init__(self, tensor: Tensor, seed: int) -> None:
        self.tensor, self.seed = tensor, seed
        self.hard: Ints = np.zeros(len(tensor.type.layout.bits), np.int64)
        """By position in a block."""
        self.failures: dict[BitClass, Ints] = {}
        self.survivors: Ints = np.empty(0, np.int64)
        """Flips whose loss was computed and is under the threshold."""
        self.cleared: Ints = np.empty(0, np.int64)
        """Flips that a bound cleared."""

    def add_failures(self, sites: Ints) -> None:
        positions = (sites - 8 * self.tensor.byte_offset) % len(self.hard)
        self.hard += np.bincount(positions, minlength=len(self.hard))
        for bit_class, of_class in _class_masks(self.tensor).items():
            self._sample_failures(bit_class, sites[of_class[positions]])

    def add_harmless(self, survivors: Ints, cleared: Ints) -> None:
        self.survivors = lottery(np.append(self.survivors, survivors), _SURVIVORS_SAMPLED, self.seed)
        self.cleared = lottery(np.append(self.cleared, cleared), _SURVIVORS_SAMPLED, self.seed)

    def merge(self, other: "Tally") -> None:
        self.hard += other.hard
        for bit_class, sites in other.failures.items():
            self._sample_failures(bit_class, sites)
        self.add_harmless(other.survivors, other.cleared)

    def _sample_failures(self, bit_class: BitClass, sites: Ints) -> None:
        held = self.failures.get(bit_class, sites[:0])
        self.failures[bit_class] = lottery(np.append(held, sites), FAILURES_SAMPLED, self.seed)


def _class_masks(tensor: Tensor) -> dict[BitClass, Flags]:
    classes = [bit.bit_class for bit in tensor.type.layout.bits]
    return {name: np.array([each is name for each in classes]) for name in dict.fromkeys(classes)}


@cache
def _head(resident: Resident) -> ProvenHead:
    return ProvenHead(resident)


def _arithmetic(resident: Resident, n_rows: int, on_device: bool | None) -> Arithmetic:
    head = _head(resident)
    if on_device:
        return DeviceArithmetic(head, resident.backend, n_rows)
    if on_device is None and not resident.backend.on_host:
        # The host gives the same counts, so a GPU that lacks the memory or an operation costs only time.
        with contextlib.suppress(EngineError):
            return DeviceArithmetic(head, resident.backend, n_rows)
    return HostArithmetic(head)


def judged_chunks(
    resident: Resident, scope: Scope, rows: range, on_device: bool | None = None
) -> Iterator[tuple[Ints, Verdicts]]:
    """Each chunk's rows, and the verdicts on their flips.

    `on_device` chooses between ggml's operations and numpy. By default a GPU takes the first.
    """
    head = _head(resident)
    tensor, n_positions = head.tensor, len(head.inputs)
    blocks_a_row = tensor.n_blocks // tensor.n_rows
    # A sub-scale's outputs are the largest array: one for each position and each 16 weights.
    step = max(_CHUNK_VALUES // (tensor.shape[0] * max(n_positions // 16, 8)), 1)
    with contextlib.closing(_arithmetic(resident, min(step, len(rows)), on_device)) as arithmetic:
        for first in range(rows.start, rows.stop, step):
            chunk = np.arange(first, min(first + step, rows.stop))
            blocks = resident.model.read_blocks(tensor, first * blocks_a_row, len(chunk) * blocks_a_row)
            counted = ~np.isin(chunk, scope.rows_left_out)
            if counted.any():
                own = blocks[counted.repeat(blocks_a_row)]
                with np.errstate(all="ignore"):
                    verdicts = RowJudge(head, arithmetic, chunk[counted], own, scope.selected).verdicts()
                yield chunk[counted], verdicts


def tally_rows(
    resident: Resident, scope: Scope, rows: range, on_device: bool | None = None
) -> tuple[Tally, Sequence[int]]:
    """The tally, and the doubtful flips that it leaves out. It may raise UnprovenError."""
    tensor = resident.model.head
    assert tensor
    tally, doubtful = Tally(tensor, scope.seed), []
    for chunk, verdicts in judged_chunks(resident, scope, rows, on_device):
        tally.add_failures(verdicts.hard)
        drawn = _some_flips(tensor, chunk, scope)
        judged = np.concatenate(verdicts)
        cleared = drawn[(drawn[:, None] != judged).all(axis=1)]
        tally.add_harmless(verdicts.survived, cleared)
        doubtful += verdicts.doubtful.tolist()
    return tally, doubtful


def _some_flips(tensor: Tensor, rows: Ints, scope: Scope) -> Ints:
    """Draw flips in some rows, evenly among the classes, or the audit would see little but codes."""
    masks = (mask & scope.selected for mask in _class_masks(tensor).values())
    classes = [np.flatnonzero(mask) for mask in masks if mask.any()]
    tickets = hashed(np.arange(3 * _CLEARED_A_CHUNK), scope.seed, int(rows[0])).reshape(-1, 3).tolist()
    blocks_a_row, sites = tensor.n_blocks // tensor.n_rows, []
    for number, (row, block, position) in enumerate(tickets):
        positions = classes[number % len(classes)]
        index = rows[row % len(rows)] * blocks_a_row + block % blocks_a_row
        sites.append(
            8 * tensor.byte_offset + index * len(scope.selected) + positions[position % len(positions)]
        )
    return np.unique(sites)
