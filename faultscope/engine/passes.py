"""One pass over the probe, as a metric sees it."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


class Pass:
    """The model's output on the probe. Its arrays are read-only, and run through all the probe's windows."""

    def __init__(self, windows: Sequence[Sequence[int]], logits: Sequence[NDArray[np.float32]]) -> None:
        self.tokens: NDArray[np.int64] = np.concatenate(windows)
        """The probe's tokens, one for each position."""
        self.logits: NDArray[np.float32] = logits[0].view() if len(logits) == 1 else np.concatenate(logits)
        """Positions x vocabulary. A row predicts the token after its own."""
        self.tokens.flags.writeable = self.logits.flags.writeable = False
        self._window_tokens = len(windows[0])

    @cached_property
    def losses(self) -> NDArray[np.float64]:
        """The log-loss of each token but a window's first, in nats. NaN where logits are not finite."""
        positions = np.flatnonzero(np.arange(len(self.tokens)) % self._window_tokens)
        losses = np.full(len(positions), np.nan)
        for index, position in enumerate(positions.tolist()):
            row = self.logits[position - 1]
            if np.isfinite(row).all():
                with np.errstate(over="ignore"):
                    total = np.exp(row - row.max()).sum(dtype=np.float64)
                losses[index] = float(row.max()) - float(row[self.tokens[position]]) + np.log(total)
        losses.flags.writeable = False
        return losses
