"""From logits to losses, and to scores against the clean logits, on the host."""

import copy
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Floats
from faultscope.engine.types import Measurement, Method

# Logits are scored in pieces that stay in the processor's cache through all the passes over them.
_PIECE_VALUES = 1 << 16
# KL is a sum of two terms. Where they are this much larger than it, float32 has too few digits for them.
_CANCELLATION = 32


class TokenScores(NamedTuple):
    """One value for each position whose next token is known."""

    nll: Floats
    kl: Floats
    top_changed: NDArray[np.bool_]
    identical: bool = False
    flat: bool = False
    """Of the scored rows, if there are any. The last row may take another kernel, and swallow less."""


def _exponentials(logits: NDArray[np.float32]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """Each row's largest logit, and the row's exponentials once that is taken off."""
    peak = logits.max(axis=-1)
    shifted = logits - peak[..., None]
    return peak, np.exp(shifted, out=shifted)


class Pass:
    """The model's output on the probe. Its arrays are read-only, and run through all the probe's windows.

    For a fault in a task's item, it has the positions that predict the tokens of the clean answer.
    """

    def __init__(self, windows: Sequence[Sequence[int]], logits: Sequence[NDArray[np.float32]]) -> None:
        """A window may have one more token than rows of logits, which its last row predicts."""
        self._windows = windows
        self.tokens: NDArray[np.int64] = np.concatenate([window[: len(logits[0])] for window in windows])
        """The probe's tokens, one for each position."""
        self.logits: NDArray[np.float32] = logits[0].view() if len(logits) == 1 else np.concatenate(logits)
        """Positions x vocabulary. A row predicts the token after its own."""
        self.tokens.flags.writeable = self.logits.flags.writeable = False

    @cached_property
    def losses(self) -> NDArray[np.float64]:
        """The log-loss of each token but a window's first, in nats. NaN where logits are not finite."""
        windows = zip(np.split(self.logits, len(self._windows)), self._windows, strict=True)
        losses = np.concatenate([list(map(_loss, rows, tokens[1:])) for rows, tokens in windows])
        losses.flags.writeable = False
        return losses


def _loss(row: NDArray[np.float32], token: int) -> float:
    """One token's log-loss, summed in float64 where a `Reference` sums in float32.

    Its last digits must stay: a campaign resumes only if a user's metric gives exactly the stored readings.
    """
    if not np.isfinite(row).all():
        return np.nan
    with np.errstate(over="ignore"):
        peak, exponentials = _exponentials(row)
    return float(peak) - float(row[token]) + float(np.log(exponentials.sum(dtype=np.float64)))


class Reference:
    """The clean side of a window, computed once. `targets[i]` is the token that row `i` should predict."""

    def __init__(self, logits: NDArray[np.float32], targets: Sequence[int]) -> None:
        self.logits = logits
        self.targets = np.asarray(targets, np.int64)
        self.scored = np.arange(len(targets))
        self.top = logits.argmax(axis=1)
        peak, self.probabilities = _exponentials(logits)
        total = self.probabilities.sum(axis=1)
        self.probabilities /= total[:, None]
        self.log_total = peak + np.log(total.astype(np.float64))
        nll = self.log_total[self.scored] - logits[self.scored, self.targets]
        self.clean = TokenScores(nll, np.zeros(len(nll)), np.zeros(len(nll), bool), identical=True)

    def rows(self, first: int, end: int | None = None) -> "Reference":
        """Some consecutive rows, in this reference's memory."""
        part, rows = copy.copy(self), slice(first, end)
        part.logits, part.probabilities = self.logits[rows], self.probabilities[rows]
        part.targets, part.top, part.log_total = self.targets[rows], self.top[rows], self.log_total[rows]
        part.scored = np.arange(len(part.targets))
        clean = self.clean
        part.clean = TokenScores(clean.nll[rows], clean.kl[rows], clean.top_changed[rows], identical=True)
        return part

    def scores(
        self,
        log_total: Floats,
        lowered: Floats,
        target: Floats,
        top_changed: NDArray[np.bool_],
        flat: bool,
        whole_row: Callable[[int], Floats],
    ) -> TokenScores:
        """Make scores from each row's log-sum-exp, its logits' expected fall, and its target's logit."""
        rise = log_total - self.log_total
        kl = lowered + rise
        for row in np.flatnonzero(np.abs(rise) > _CANCELLATION * np.maximum(kl, 1.0)).tolist():
            kl[row] = np.vecdot(self.probabilities[row], self.logits[row] - whole_row(row) + rise[row])
        kl = np.maximum(kl, 0.0)[self.scored]
        return TokenScores(log_total[self.scored] - target, kl, top_changed[self.scored], flat=flat)

    def score(self, logits: NDArray[np.float32]) -> TokenScores | None:
        """Score logits against the clean ones. None if any is not finite."""
        if all(map(np.array_equal, logits, self.logits)):
            return self.clean
        n_rows, width = logits.shape
        step = max(_PIECE_VALUES // width, 1)
        room = np.empty((step, width), np.float32)
        peak, total, lowered = np.empty((3, n_rows))
        flat = True
        n_judged = len(self.scored) or n_rows
        with np.errstate(all="ignore"):
            for first in range(0, n_rows, step):
                rows = slice(first, first + step)
                piece, work = logits[rows], room[: min(step, n_rows - first)]
                peak[rows] = highest = piece.max(axis=1)
                if not np.isfinite(highest).all():
                    return None
                judged = slice(max(n_judged - first, 0))
                flat = flat and np.array_equal(highest[judged], piece[judged].min(axis=1))
                total[rows] = np.exp(np.subtract(piece, highest[:, None], out=work), out=work).sum(axis=1)
                lowered[rows] = np.vecdot(
                    self.probabilities[rows], np.subtract(self.logits[rows], piece, out=work)
                )
        if not np.isfinite(lowered).all():
            return None
        target = logits[self.scored, self.targets].astype(np.float64)
        # A tie with the clean top token is no change, whichever of them an argmax would pick.
        top_changed = logits[np.arange(n_rows), self.top] < peak
        return self.scores(
            peak + np.log(total),
            lowered,
            target,
            top_changed,
            flat,
            lambda row: logits[row].astype(np.float64),
        )

    def score_columns(self, columns: NDArray[np.int64], change: Floats) -> TokenScores | None:
        """Score logits that differ from the clean ones by `change` in a few ascending columns."""
        if not np.isfinite(change).all():
            return None
        if not change.any():
            return self.clean
        old = self.logits[:, columns].astype(np.float64)
        new = old + change
        shares = np.exp(old - self.log_total[:, None])
        top_is_hit = (self.top[:, None] == columns).any(axis=1)
        others_peak = self.logits[np.arange(len(old)), self.top].astype(np.float64)
        others_log = self.log_total + np.log1p(-np.minimum(shares.sum(axis=1), 0.5))
        # Where the changed columns held most of the mass, subtracting it would leave only rounding error.
        for row in np.flatnonzero(top_is_hit | (shares.sum(axis=1) >= 0.5)):
            others = np.delete(self.logits[row], columns)
            others_peak[row] = highest = others.max()
            others_log[row] = float(highest) + np.log(float(np.exp(others - highest).sum()))
        log_total = np.logaddexp(others_log, np.logaddexp.reduce(new, axis=1))

        def faulty(tokens: NDArray[np.int64]) -> Floats:
            rows = np.arange(len(tokens))
            place = np.minimum(np.searchsorted(columns, tokens), len(columns) - 1)
            return np.where(columns[place] == tokens, new[rows, place], self.logits[rows, tokens])

        def whole_row(row: int) -> Floats:
            logits: Floats = self.logits[row].astype(np.float64)
            logits[columns] = new[row]
            return logits

        top_changed = faulty(self.top) < np.maximum(others_peak, new.max(axis=1))
        return self.scores(
            log_total, -np.vecdot(shares, change), faulty(self.targets), top_changed, False, whole_row
        )


def pooled(
    windows: Sequence[TokenScores | None], method: Method, *, retokenized: bool = False
) -> Measurement:
    finite = [scores for scores in windows if scores is not None]
    if len(finite) < len(windows):
        return Measurement(method=method, retokenized=retokenized)
    return Measurement(
        method=method,
        nll=float(np.concatenate([scores.nll for scores in finite]).mean()),
        kl_mean=float(np.concatenate([scores.kl for scores in finite]).mean()),
        top1_changed=sum(int(scores.top_changed.sum()) for scores in finite),
        identical=all(scores.identical for scores in finite),
        flat=all(scores.flat for scores in finite),
        retokenized=retokenized,
    )
