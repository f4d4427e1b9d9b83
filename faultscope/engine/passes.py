"""One pass over the probe, as a metric sees it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


class Pass:
    """The model's output on the probe. Its arrays are read-only, and run through all the probe's windows.

    For a fault in a task's item, it has the positions that predict the tokens of the clean answer.
    """

    def __init__(self, windows: Sequence[Sequence[int]], logits: Sequence[NDArray[np.float32]]) -> None:
        """A window may have one more token than rows of logits, which its last row predicts."""
        self._windows, self._n_rows = windows, len(logits[0])
        self.tokens: NDArray[np.int64] = np.concatenate([window[: self._n_rows] for window in windows])
        """The probe's tokens, one for each position."""
        self.logits: NDArray[np.float32] = logits[0].view() if len(logits) == 1 else np.concatenate(logits)
        """Positions x vocabulary. A row predicts the token after its own."""
        self.tokens.flags.writeable = self.logits.flags.writeable = False

    @cached_property
    def losses(self) -> NDArray[np.float64]:
        """The log-loss of each token but a window's first, in nats. NaN where logits are not finite."""
        predicted = [
            (number * self._n_rows + position, token)
            for number, window in enumerate(self._windows)
            for position, token in enumerate(window[1:])
        ]
        losses = np.full(len(predicted), np.nan)
        for index, (position, token) in enumerate(predicted):
            row = self.logits[position]
            if np.isfinite(row).all():
                with np.errstate(over="ignore"):
                    total = np.exp(row - row.max()).sum(dtype=np.float64)
                losses[index] = float(row.max()) - float(row[token]) + np.log(total)
        losses.flags.writeable = False
        return losses
