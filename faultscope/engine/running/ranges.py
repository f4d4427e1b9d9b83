"""Range restriction: learn each product's range on clean text, clamp the product to it, and zero NaN.

It follows FT2 (doi 10.1145/3731545.3731570), which clamps four products a layer to twice the range that they
have at the first token. Here every product is clamped, and the ranges are learned beforehand.
"""

import math
import time
from functools import cache

import numpy as np

from faultscope.engine.metrics.logits import Reference, pooled
from faultscope.engine.resident import Resident
from faultscope.engine.running.sequence import StruckSequence
from faultscope.engine.running.striker import Limits, Striker
from faultscope.engine.types import MAX_WINDOWS, Measurement, Probe, long_passage
from faultscope.engine.windows import token_windows
from faultscope.llamacpp.graph import read_bytes
from faultscope.llamacpp.runtime import batch_of

_N_WINDOWS = 8
_WINDOW_TOKENS = 128
_TIMINGS = 3


@cache
def learned_limits(resident: Resident, margin: float) -> Limits:
    """From windows spread over a text that is not the probe's, or no clean value could ever be clamped."""
    length = min(_WINDOW_TOKENS, resident.model.hyperparameter("context_length") or _WINDOW_TOKENS)
    whole = Probe(text=long_passage(), tokens=length, windows=MAX_WINDOWS)
    windows = token_windows(resident.loaded, whole, at_least=1)
    lowest: dict[str, float] = {}
    highest: dict[str, float] = {}

    def learn(name: str, address: int) -> None:
        values = read_bytes(address).view(np.float32)
        lowest[name] = min(lowest.get(name, 0.0), float(values.min()))
        highest[name] = max(highest.get(name, 0.0), float(values.max()))

    with Striker(resident, length) as striker:
        for tokens in windows[:: math.ceil(len(windows) / _N_WINDOWS)]:
            striker.context.clear()
            striker.context.decode_watched(batch_of(tokens), [striker.watch_products(learn)])
    return tuple((name, margin * lowest[name], margin * highest[name]) for name in lowest)


@cache
def clamped_references(resident: Resident, striker: Striker, limits: Limits) -> list[Reference]:
    """The clean model's windows with the defence on, which defended faults are judged against."""
    references = []
    for window in resident.windows:
        logits = StruckSequence(striker, limits=limits).feed(window.tokens)
        unharmed = np.array_equal(logits, window.reference.logits)
        references.append(window.reference if unharmed else Reference(logits, window.tokens[1:]))
    return references


def harm_to_clean(resident: Resident, references: list[Reference]) -> Measurement:
    pairs = zip(resident.windows, references, strict=True)
    return pooled([window.reference.score(clamped.logits) for window, clamped in pairs], "full_pass")


def time_ratio(resident: Resident, striker: Striker, limits: Limits) -> float:
    """A clean pass's time with the clamps over that without: the best of a few of each, taken in turn."""

    def seconds(clamps: Limits | None) -> float:
        sequence = StruckSequence(striker, limits=clamps)
        started = time.perf_counter()
        sequence.feed(resident.windows[0].tokens)
        return time.perf_counter() - started

    defended, plain = np.min([(seconds(limits), seconds(None)) for _ in range(_TIMINGS)], axis=0)
    return float(defended / plain)
