"""Scoring with ggml's own operations, where the logits lie. Only per-token figures leave the device."""

from collections.abc import Sequence

import numpy as np

from faultscope.engine.metrics.logits import Floats, Reference, TokenScores
from faultscope.llamacpp.backend import F32, I32, Backend, Workspace
from faultscope.llamacpp.bindings import GgmlTensor, ggml
from faultscope.llamacpp.graph import read_bytes, write_bytes

# Keeps the sum of a row's finite differences finite, without rounding the smallest of them to zero.
_SHRINK = 2.0**-24


class DeviceScorer:
    def __init__(self, logits_address: int, references: Sequence[Reference], backend: Backend) -> None:
        self._references, self._backend = references, backend
        n_rows, width = references[0].logits.shape
        op, space = ggml(), Workspace()
        at = space.context
        # A leaf over the same memory: naming the node itself would pull in the whole model's graph.
        logits = self._logits = space.matrix(F32, width, n_rows)
        alias, real = GgmlTensor.from_address(logits), GgmlTensor.from_address(logits_address)
        alias.data, alias.buffer = real.data, real.buffer
        self._current = self._clean_side(space, width, n_rows)
        clean, probabilities, picks = self._current

        fall = op.sub(at, clean, logits)
        self._lowered = op.sum_rows(at, op.mul(at, fall, probabilities))
        self._distance = op.sum_rows(at, op.scale_inplace(at, op.abs_inplace(at, fall), _SHRINK))
        # The argmax of NaNs is no valid index, so the lookups run only once the logits prove finite.
        n_safe = space.add(self._lowered, self._distance)
        top = op.reshape_2d(at, op.argmax(at, logits), 1, n_rows)
        cells = op.reshape_3d(at, logits, 1, width, n_rows)
        self._peak, self._picked = op.get_rows(at, cells, top), op.get_rows(at, cells, picks)
        self._peak_share = op.get_rows(at, op.reshape_3d(at, op.soft_max(at, logits), 1, width, n_rows), top)
        space.add(self._peak, self._picked, self._peak_share)
        space.allocate(backend.buffer_type)
        self._checks, self._lookups = space.stretch(0, n_safe), space.stretch(n_safe)

        self._stored = [self._store(reference) for reference in references]
        self._window: int | None = None

    @staticmethod
    def _clean_side(space: Workspace, width: int, n_rows: int) -> tuple[int, int, int]:
        return (
            space.matrix(F32, width, n_rows),
            space.matrix(F32, width, n_rows),
            space.matrix(I32, 2, n_rows),
        )

    def _store(self, reference: Reference) -> tuple[int, int, int]:
        space = Workspace()
        tensors = self._clean_side(space, *reference.logits.shape[::-1])
        space.allocate(self._backend.buffer_type)
        picks = np.stack([np.resize(reference.targets, len(reference.top)), reference.top], axis=1)
        values = (reference.logits, reference.probabilities, picks.astype(np.int32))
        for tensor, value in zip(tensors, values, strict=True):
            write_bytes(tensor, value)
        return tensors

    def score(self, window: int) -> TokenScores | None:
        """Score the logits that the model's graph has just produced. None if any is not finite."""
        reference = self._references[window]
        if window != self._window:
            for stored, current in zip(self._stored[window], self._current, strict=True):
                ggml().backend_tensor_copy(stored, current)
            self._window = window
        self._backend.run(self._checks)
        distance = _fetch(self._distance)
        if not np.isfinite(distance).all():
            return None
        if not distance.any():
            return reference.clean
        self._backend.run(self._lookups)
        peak, peak_share = _fetch(self._peak), _fetch(self._peak_share)
        target, clean_top = _fetch(self._picked).reshape(-1, 2).T
        flat = bool((peak_share * reference.logits.shape[1] < 1 + 1e-6).all())
        log_total = peak - np.log(peak_share)
        return reference.scores(
            log_total, _fetch(self._lowered), target[reference.scored], clean_top < peak, flat, self._row
        )

    def _row(self, index: int) -> Floats:
        row = np.empty(self._references[0].logits.shape[1], np.float32)
        ggml().backend_tensor_get(self._logits, row.ctypes.data, index * row.nbytes, row.nbytes)
        return row.astype(np.float64)


def _fetch(address: int) -> Floats:
    return read_bytes(address).view(np.float32).astype(np.float64)
