"""Showing from the probe's first tokens that a fault's drift is large.

No token depends on a later one, and no token's KL is negative. So their sum so far bounds the probe's mean.
"""

from functools import cache

from faultscope.engine.resident import Resident
from faultscope.faults import Fault
from faultscope.llamacpp.runtime import Context

# ggml's quickest kernels take this many tokens at a time.
_STEP_TOKENS = 16
# Some kernels round otherwise in a small batch.
_MARGIN = 1.1


@cache
def _context(resident: Resident) -> Context:
    return Context(resident.loaded, resident.probe.tokens, n_batch=min(_STEP_TOKENS, resident.probe.tokens))


def drift_past(resident: Resident, fault: Fault, enough_kl: float) -> float | None:
    """A lower bound on the mean KL that is over `enough_kl`, or None if only a whole pass can tell."""
    hits, n_scored = resident.weights.hit_by(fault), resident.probe.tokens - 1
    if hits is None:
        return None
    context, bound = _context(resident), 0.0
    with resident.weights.patched(hits):
        for window in resident.windows:
            context.clear()
            for first in range(0, n_scored, _STEP_TOKENS):
                end = min(first + _STEP_TOKENS, n_scored)
                logits = context.decode(window.tokens[first:end], position=first)
                if (scores := window.reference.rows(first, end).score(logits)) is None:
                    return None
                bound += float(scores.kl.sum()) / (n_scored * len(resident.windows))
                if bound > _MARGIN * enough_kl:
                    return bound
    return None
