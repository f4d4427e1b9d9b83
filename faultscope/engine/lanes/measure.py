"""Measuring faults in lanes, on the worker's resident model."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import InputError, option
from faultscope.engine.lanes.columns import MOST_PADDED, is_dense_product
from faultscope.engine.lanes.entries import LaneEntries, LaneEntry
from faultscope.engine.lanes.passes import LanePasses
from faultscope.engine.lanes.plan import LanePlan
from faultscope.engine.lanes.proof import prove
from faultscope.engine.lanes.width import MAX_LANES, power_of_two_within
from faultscope.engine.metrics.device import DeviceScorer
from faultscope.engine.metrics.logits import Reference, TokenScores
from faultscope.engine.resident import Resident
from faultscope.engine.running.probe import struck_windows
from faultscope.engine.running.trial import StruckScores, measurement
from faultscope.engine.types import Measurement, Method
from faultscope.faults import Intervention
from faultscope.llamacpp.spans import allocate_parts

# CUDA's kernels count a tensor's bytes in 32 bits.
_MAX_TENSOR_BYTES = (1 << 31) - 1
# The scorer's: two for the window at hand, and up to four for its work. Each window adds two.
_SCORER_LOGITS = 6


class _LogitsNeededError(Exception):
    """A lane's figures have too few digits for its KL, and the next lane has overwritten its logits."""


def _row_is_gone(_: int) -> NoReturn:
    raise _LogitsNeededError


class Lanes:
    """Runs many faults in one pass.

    Raises NoLanesError if the graph can't take lanes, and InputError if it can't take so many.
    """

    def __init__(self, resident: Resident, width: int) -> None:
        self._resident, self._width = resident, width
        self._plan = plan = LanePlan(resident)
        if width > (widest := _widest(plan, len(resident.windows))):
            # A power of two leaves room for the memory that is free to change before the next try.
            advised = power_of_two_within(widest)
            room = f"the limit of {MAX_LANES}" if widest == MAX_LANES else "the memory that is free"
            raise InputError(
                f"{width:,} lanes of {resident.model.name} on a probe of {resident.probe.tokens:,} tokens "
                f"don't fit {room}. Set {option('lanes')} to {advised:,}, which does."
            )
        self._passes = passes = LanePasses(plan, width)
        self._references, self._recordings = [], []
        for window in resident.windows:
            self._references.append(Reference(passes.record(window.inputs), window.tokens[1:]))
            if len(resident.windows) > 1:
                self._recordings.append(passes.recording.read())
        self._window = len(resident.windows) - 1
        prove(passes, resident.windows[self._window])
        self._entries = LaneEntries(resident, passes)
        (logits,) = passes.tail.operations[plan.logits]
        self._scorer = DeviceScorer(logits.address, self._references, passes.tail.backend)
        self._figures, self._lane_figures = allocate_parts(
            plan.backend, width * [self._scorer.figures.n_bytes]
        )

    def digest(self) -> str:
        """A SHA-256 of the width and a clean lane's logits."""
        digest = hashlib.sha256(str(self._width).encode())
        for reference in self._references:
            digest.update(reference.logits.data)
        return digest.hexdigest()

    def measure(self, faults: Sequence[Intervention]) -> list[Measurement | None]:
        """Measure faults in lanes. One that needs a single trial gives None."""
        entries = [self._entries.of(fault) for fault in faults]
        # Faults of one layer join a pass together, which then skips all the layers before it.
        waiting = sorted(filter(None, entries), key=lambda entry: entry.stretch)
        scores: dict[LaneEntry, list[TokenScores | None]] = defaultdict(list)
        for window in range(len(self._references)):
            for entry, scored in self._scored(window, [e for e in waiting if e.window in (None, window)]):
                scores[entry].append(scored)
        return [
            self._measurement(fault, entry, scores[entry]) if entry else None
            for fault, entry in zip(faults, entries, strict=True)
        ]

    def _scored(
        self, window: int, entries: Sequence[LaneEntry]
    ) -> Iterator[tuple[LaneEntry, TokenScores | None]]:
        """Score faults on one window, in a pipeline.

        While one pass is in the layers, the last is in the tail, and the host works on the one before.
        """
        if not entries:
            return
        if window != self._window:
            self._passes.recording.write(self._recordings[window])
            self._window = window
        # The pass that is not full gets the last layers' faults, for which it is shortest.
        groups = [entries[first : first + self._width] for first in range(0, len(entries), self._width)]
        # Each group goes through the three stages, one step behind the group before it.
        for in_layers, in_tail, done in zip(
            [*groups, (), ()], [(), *groups, ()], [(), (), *groups], strict=True
        ):
            figures = self._figures.read().reshape(self._width, -1)
            self._queue_tail(window, in_tail)
            self._queue_layers([entry for entry in in_layers if entry.stretch < self._plan.tail])
            yield from self._sound_scores(window, done, figures)
            self._passes.wait()
            self._passes.set_aside()

    def _queue_layers(self, group: Sequence[LaneEntry]) -> None:
        if not group:
            return
        passes, first_cut, lane = self._passes, group[0].stretch + 1, 0
        for cut in range(first_cut, self._plan.tail + 1):
            while lane < len(group) and group[lane].stretch + 1 == cut:
                passes.alone.load(0, passes.clean[cut - 1])
                group[lane].run_alone()
                passes.join(cut, lane)
                lane += 1
            if cut == first_cut:
                # What an earlier fault left in an idle lane could crash this pass.
                for idle in range(lane, self._width):
                    passes.wide.load(idle, passes.clean[cut])
            if cut < self._plan.tail:
                passes.wide.queue(cut)

    def _queue_tail(self, window: int, group: Sequence[LaneEntry]) -> None:
        passes = self._passes
        for lane, entry in enumerate(group):
            if entry.stretch < self._plan.tail:
                passes.finish(lane)
            else:
                passes.tail.load(0, passes.clean[entry.stretch])
                entry.run_alone()
            self._scorer.queue(window)
            self._scorer.figures.copy_to(self._lane_figures[lane], passes.tail.backend)

    def _sound_scores(
        self, window: int, group: Sequence[LaneEntry], figures: NDArray[np.uint8]
    ) -> Iterator[tuple[LaneEntry, TokenScores | None]]:
        """Score a group's lanes, but for the faults that turn out to need a single trial."""
        for entry, own in zip(group, figures, strict=False):
            try:
                scores, changed = self._scorer.scores(window, own, _row_is_gone, entry.first_row)
            except _LogitsNeededError:
                continue
            # A single trial decodes the earlier tokens first, where no NaN can reach them through masked
            # attention. And its shorter batch takes other kernels, which overflow at other values.
            if not changed[: entry.first_row].any() and not entry.overflows_halves:
                yield entry, scores

    def _measurement(
        self, fault: Intervention, entry: LaneEntry, scores: list[TokenScores | None]
    ) -> Measurement | None:
        if len(scores) < len(struck_windows(self._resident, fault)):
            return None
        clean = dict(enumerate(reference.clean for reference in self._references))
        struck = [
            StruckScores(own, clean.pop(window).nll, entry.strikes)
            for window, own in zip(struck_windows(self._resident, fault), scores, strict=True)
        ]
        method: Method = "head" if entry.stretch == self._plan.tail else "replay"
        return measurement(self._resident, fault, struck, method, list(clean.values()))


def _widest(plan: LanePlan, n_windows: int) -> int:
    """The most lanes that fit.

    With room for idle columns, and as much again as the temporaries for the kernels' own work.
    """
    shared = (
        plan.temporary_bytes(plan.before_tail) + plan.temporary_bytes(plan.only_tail) + plan.cache_bytes()
    )
    shared += 2 * sum(plan.sizes[tensor] for tensors in plan.carried for tensor in tensors)
    shared += (_SCORER_LOGITS + 2 * n_windows) * plan.sizes[plan.logits.base]
    each = (MOST_PADDED + 1) * plan.temporary_bytes(plan.before_tail) + plan.cache_bytes()
    largest = max(
        plan.sizes.get(tensor.base, 0) * (MOST_PADDED if is_dense_product(node) else 1)
        for node in plan.nodes_in(plan.before_tail)
        for tensor in (node, *node.sources)
    )
    fitting = min((plan.backend.free_bytes() - shared) // each, _MAX_TENSOR_BYTES // largest, MAX_LANES)
    return max(fitting, 1)
