"""Decoding a sequence of tokens with faults that strike on the way."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import InputError
from faultscope.engine.defence import Defence
from faultscope.engine.running.memory import Snapshot
from faultscope.engine.running.striker import Striker
from faultscope.engine.weights import Hits, Weights
from faultscope.faults import Fault
from faultscope.faults.running import (
    ActivationFault,
    CacheFault,
    Strike,
    TimedFault,
    Upset,
)
from faultscope.llamacpp.runtime import BatchToken, batch_of

Logits = NDArray[np.float32]

Openings = dict[tuple[BatchToken, ...], tuple[Snapshot, Logits]]
"""First batches that no fault has reached, with what they leave in memory and their logits."""


class StruckSequence:
    """Decodes one sequence in an emptied context, with its batches split wherever a fault starts or ends.

    Batch size changes rounding, so the baseline is a sequence with the same faults that is not `struck`.
    Two such sequences decode their first batch only once if they share `openings`.
    """

    def __init__(
        self,
        striker: Striker,
        faults: Sequence[Upset] = (),
        *,
        struck: bool = True,
        defence: Defence | None = None,
        openings: Openings | None = None,
    ) -> None:
        self._striker, self._faults, self._struck, self._openings = striker, faults, struck, openings
        self._correcting = striker.correcting(defence)
        self._splits = sorted(
            {step for fault in faults for step in (fault.step, fault.end) if step is not None}
        )
        self._position = 0
        self.strikes: list[Strike] = []
        striker.context.clear()

    def feed(self, tokens: Sequence[int], logits_from: int = 0) -> Logits:
        """Decode the next tokens. Returns a row of logits for each from index `logits_from` on."""
        batch = batch_of(tokens, self._position, logits_from)
        inside = [split - self._position for split in self._splits if 0 < split - self._position < len(batch)]
        pieces = itertools.pairwise([0, *inside, len(batch)])
        return np.concatenate([self._decode(batch[start:end]) for start, end in pieces])

    def next_logits(self, tokens: Sequence[int]) -> Logits:
        """Decode the next tokens, and give the last one's logits."""
        logits: Logits = self.feed(tokens, len(tokens) - 1)[0]
        return logits

    def branch(self, endings: Sequence[Sequence[int]]) -> list[Logits]:
        """Decode several ways to go on, in one batch. Returns the logits of each. Nothing can follow."""
        context, batch = self._striker.context, []
        for sequence, tokens in enumerate(endings):
            if sequence:
                context.copy_sequence(0, sequence)
            batch += [entry._replace(sequence=sequence) for entry in batch_of(tokens, self._position)]
        logits = np.empty((0, context.model.vocabulary_size), np.float32)
        if batch:
            with self._with_timed_faults():
                logits = context.decode_watched(batch, self._correcting).copy()
        return np.split(logits, np.cumsum([len(tokens) for tokens in endings])[:-1])

    def _decode(self, batch: list[BatchToken]) -> Logits:
        memory, opening = self._striker.memory, tuple(batch)
        if self._openings is None or self._position or 0 in self._splits:
            logits = self._decode_struck(batch)
        elif opening in self._openings:
            snapshot, logits = self._openings[opening]
            memory.restore(snapshot)
        else:
            logits = self._decode_struck(batch)
            self._openings[opening] = memory.save([entry.token for entry in batch]), logits
        self._position += len(batch)
        return logits

    def _decode_struck(self, batch: list[BatchToken]) -> Logits:
        due = [fault for fault in self._faults if fault.step == self._position]
        watchers = []
        for fault in due:
            if self._struck and isinstance(fault, CacheFault):
                self.strikes.append(self._striker.strike_cache(fault))
            elif self._struck and isinstance(fault, ActivationFault):
                watchers.append(self._striker.striking(fault, self.strikes))
        n_wanted = sum(entry.wants_logits for entry in batch)
        # The last layer computes only tokens that want logits, and llama.cpp gives none back if none does.
        if not n_wanted or any(isinstance(fault, ActivationFault) for fault in due):
            batch = [batch[0]._replace(wants_logits=True), *batch[1:]]
        with self._with_timed_faults():
            logits = self._striker.context.decode_watched(batch, [*watchers, *self._correcting])
        return logits[len(logits) - n_wanted :].copy()

    @contextlib.contextmanager
    def _with_timed_faults(self) -> Iterator[None]:
        bits = [
            bit
            for fault in self._faults
            if self._struck and isinstance(fault, TimedFault) and fault.step <= self._position
            if fault.end is None or self._position < fault.end
            for bit in fault.bits
        ]
        with self._striker.weights.patched(hits_in_weights(self._striker.weights, bits) if bits else ()):
            yield


def hits_in_weights(weights: Weights, bits: Sequence[int]) -> Hits:
    hits = weights.hit_by(Fault.of(bits))
    if hits is None:
        raise InputError(
            "A fault that begins at a step must lie in the weights: the rest of the file is read only once, "
            "when it is loaded."
        )
    return hits
