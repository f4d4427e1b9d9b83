"""Scoring with ggml's own operations, where the logits lie. Only per-token figures leave the device."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Floats
from faultscope.engine.metrics.logits import Reference, TokenScores
from faultscope.llamacpp.backend import F32, I32, Backend, Workspace
from faultscope.llamacpp.bindings import ggml
from faultscope.llamacpp.spans import Span, allocate_parts, leaf_like

# A row's sum is taken in this many pieces at once, since a probe has too few rows to keep a GPU busy.
_PIECES = 4


class _Figures(NamedTuple):
    """One value for each row of logits."""

    peak: Floats
    target: Floats
    clean_top: Floats
    total: Floats
    """The sum of the exponentials, once the peak is taken off."""
    lowered: Floats
    """How far the logits fell, weighted by the clean probabilities."""
    distance: Floats


class DeviceScorer:
    def __init__(self, logits_address: int, references: Sequence[Reference], backend: Backend) -> None:
        self._references, self._backend = references, backend
        n_rows, width = self._shape = references[0].logits.shape
        self._pieces = 1 if width % 2 else math.gcd(width // 2, _PIECES)
        # A leaf over the same memory: naming the node itself would pull in the whole model's graph.
        self._logits = leaf_like(logits_address)
        self._clean, clean_parts = self._allocate_clean()
        sizes = [4 * n_rows * count for count in (1, 2, self._pieces, self._pieces, self._pieces)]
        self.figures, self._outputs = allocate_parts(backend, sizes)
        """Where `queue` leaves what `scores` needs."""
        self._graph = self._build(clean_parts).stretch()
        self._stored = [self._store(reference) for reference in references]
        self._window: int | None = None

    def _allocate_clean(self) -> tuple[Span, list[Span]]:
        """A window's logits, its probabilities, and each row's target and top token."""
        n_rows, width = self._shape
        return allocate_parts(self._backend, [4 * n_rows * length for length in (width, width, 2)])

    def _store(self, reference: Reference) -> Span:
        whole, (logits, probabilities, picks) = self._allocate_clean()
        logits.write(reference.logits)
        probabilities.write(reference.probabilities)
        targets = np.resize(reference.targets, len(reference.top))
        picks.write(np.stack([targets, reference.top], axis=1).astype(np.int32))
        return whole

    def _build(self, clean_parts: Sequence[Span]) -> Workspace:
        op, space, (n_rows, width) = ggml(), Workspace(), self._shape
        at, logits = space.context, ctypes.addressof(self._logits)
        clean = clean_parts[0].hold(space.matrix(F32, width, n_rows))
        probabilities = clean_parts[1].hold(space.matrix(F32, width, n_rows))
        picks = clean_parts[2].hold(space.matrix(I32, 2, n_rows))

        def picked(values: int, columns: int) -> int:
            return int(op.get_rows(at, op.reshape_3d(at, values, 1, width, n_rows), columns))

        def in_pieces(values: int) -> int:
            return int(op.reshape_3d(at, values, width // self._pieces, 1, self._pieces * n_rows))

        def dot(left: int, right: int) -> int:
            # CUDA multiplies vectors in full precision only if their length is even.
            if width % 2:
                return int(op.sum_rows(at, op.mul(at, left, right)))
            return int(op.mul_mat(at, in_pieces(left), in_pieces(right)))

        peak, picks_out, lowered, distance, total = self._outputs
        # The argmax of NaNs is no valid index.
        top = op.cast(at, op.clamp(at, op.cast(at, op.argmax(at, logits), F32), 0, width - 1), I32)
        highest = peak.hold(picked(logits, op.reshape_2d(at, top, 1, n_rows)))
        shifted = op.sub(at, logits, op.reshape_2d(at, highest, 1, n_rows))
        fall = op.sub(at, clean, logits)
        space.add(
            picks_out.hold(picked(logits, picks)),
            lowered.hold(dot(probabilities, fall)),
            distance.hold(dot(fall, fall)),
            total.hold(op.sum_rows(at, in_pieces(op.exp_inplace(at, shifted)))),
        )
        space.allocate(self._backend.buffer_type)
        return space

    def score(self, window: int) -> TokenScores | None:
        """Score the logits that the model's graph has just produced. None if any is not finite."""
        self.queue(window)
        self._backend.wait()
        return self.scores(window, self.figures.read(), self._row)[0]

    def queue(self, window: int) -> None:
        if window != self._window:
            self._stored[window].copy_to(self._clean, self._backend)
            self._window = window
        self._backend.queue(self._graph)

    def _row(self, index: int) -> Floats:
        row = np.empty(self._shape[1], np.float32)
        ggml().backend_tensor_get(
            ctypes.addressof(self._logits), row.ctypes.data, index * row.nbytes, row.nbytes
        )
        return row.astype(np.float64)

    def scores(
        self, window: int, data: NDArray[np.uint8], whole_row: Callable[[int], Floats], first_row: int = 0
    ) -> tuple[TokenScores | None, NDArray[np.bool_]]:
        """From a copy of `figures`: the scores, and which rows changed. Flat counts from `first_row` on.

        `whole_row` is asked for a row of logits only if all of them have moved far in one direction.
        """
        reference, figures = self._references[window], self._unpacked(data)
        changed = figures.distance != 0
        if not np.isfinite(figures.lowered).all():
            return None, changed
        if not changed.any():
            return reference.clean, changed
        log_total = np.where(changed, figures.peak + np.log(figures.total), reference.log_total)
        judged = slice(first_row, max(len(reference.scored), first_row + 1))
        flat = bool((figures.total[judged] > self._shape[1] * (1 - 1e-6)).all())
        target, top_changed = figures.target[reference.scored], figures.clean_top < figures.peak
        return reference.scores(log_total, figures.lowered, target, top_changed, flat, whole_row), changed

    def _unpacked(self, data: NDArray[np.uint8]) -> _Figures:
        def part(span: Span) -> Floats:
            values = np.frombuffer(data, np.float32, span.n_bytes // 4, span.start - self.figures.start)
            return values.astype(np.float64).reshape(self._shape[0], -1)

        with np.errstate(invalid="ignore"):
            peak, picks, lowered, distance, total = map(part, self._outputs)
            return _Figures(
                peak[:, 0], picks[:, 0], picks[:, 1], total.sum(1), lowered.sum(1), distance.sum(1)
            )
