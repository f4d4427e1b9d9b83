"""Range restriction: learn each product's range on clean text, clamp the product to it, and zero NaN.

It follows FT2 (doi 10.1145/3731545.3731570), which clamps four products a layer to twice the range that they
have at the first token. Here every product is clamped, and the ranges are learned beforehand.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import InputError, option
from faultscope.engine.defence import Corrector, Defence
from faultscope.engine.resident import Resident
from faultscope.engine.running.striker import Striker
from faultscope.engine.types import MAX_WINDOWS, Probe, long_passage
from faultscope.engine.windows import token_windows
from faultscope.llamacpp.graph import read_bytes
from faultscope.llamacpp.runtime import batch_of

RANGE = "range"
DEFAULT_MARGIN = 2.0

_N_WINDOWS = 8
_WINDOW_TOKENS = 128


@dataclass(frozen=True)
class RangeClamp(Defence):
    margin: float = DEFAULT_MARGIN
    """The limits are this many times the lowest and the highest value that was seen."""

    corrects = True

    @property
    def name(self) -> str:
        return RANGE

    @property
    def parameters(self) -> dict[str, float]:
        return {"margin": self.margin}

    def __str__(self) -> str:
        return f"{RANGE}:{self.margin:g}"

    def corrector(self, resident: Resident) -> Corrector:
        limits = _learned_limits(resident, self.margin)

        def clamp(name: str, values: NDArray[np.float32]) -> NDArray[np.float32] | None:
            low, high = limits[name]
            if not values.size or low <= values.min() <= values.max() <= high:
                return None
            values[np.isnan(values)] = 0
            return values.clip(low, high)

        return clamp


def _learned_limits(resident: Resident, margin: float) -> dict[str, tuple[float, float]]:
    """Each product's limits, from another text than the probe's, or no clean value would ever be clamped."""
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
    return {name: (margin * lowest[name], margin * highest[name]) for name in lowest}


def parse_defence(text: str) -> RangeClamp:
    """Read `range` or `range:MARGIN`."""
    name, _, given = text.strip().lower().partition(":")
    try:
        margin = float(given or DEFAULT_MARGIN)
    except ValueError:
        margin = math.nan
    if name != RANGE or not 0 < margin <= 1e6:
        raise InputError(
            f"{option('defend')} takes range, or range:MARGIN with a margin from above 0 to a million, such "
            f"as range:1.5, not {text!r}."
        )
    return RangeClamp(margin)
