"""The defences that `defend` names. They use nothing that a user's own `Defence` can't."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arguments import as_names
from faultscope.base.errors import InputError, option
from faultscope.engine.defence import Defence
from faultscope.layout.model_file import ModelFile

DEFAULT_MARGIN = 2.0

_ODD = 128
_N_CODE_BITS = 72
# Each data bit's syndrome: its place in the Hamming code, where powers of two hold checks, and the parity.
_SYNDROMES = np.array([_ODD | place for place in range(_N_CODE_BITS) if place.bit_count() > 1])


@dataclass(frozen=True)
class RangeClamp(Defence):
    """Clamp each product to `margin` times its clean range, and zero NaN.

    It follows FT2 (doi 10.1145/3731545.3731570), which clamps four products a layer to twice the range that
    they have at the first token. Here every product is clamped, and the ranges are learned beforehand.
    """

    margin: float = DEFAULT_MARGIN
    name = "range"

    def __str__(self) -> str:
        return f"{self.name}:{self.margin:g}"

    @property
    def parameters(self) -> dict[str, float]:
        return {"margin": self.margin}

    def correct(
        self, tensor: str, values: NDArray[np.float32], low: float, high: float
    ) -> NDArray[np.float32] | None:
        low, high = self.margin * low, self.margin * high
        if low <= values.min() <= values.max() <= high:
            return None
        return np.where(np.isnan(values), np.float32(0), values).clip(low, high)


@dataclass(frozen=True)
class SecDed(Defence):
    """The extended Hamming (72, 64) code on each aligned word of 8 bytes, whose check bits stay sound.

    It mends one flip in a word and notices two. It can take three or more for another one, and flip that too.
    """

    name = "ecc"
    overhead_share = 1 / 8

    def __str__(self) -> str:
        return self.name

    def mend(self, clean: ModelFile, faulty: ModelFile, bits: NDArray[np.int64]) -> NDArray[np.int64]:
        words, syndromes = _syndromes(bits)
        which, bit = np.nonzero(syndromes[:, None] == _SYNDROMES)
        blamed = 64 * words[which] + bit
        return np.setxor1d(bits, blamed[blamed < 8 * clean.n_bytes])

    def alarm(self, clean: ModelFile, faulty: ModelFile, bits: NDArray[np.int64]) -> bool:
        """Report a word that it knows it can't mend."""
        _, syndromes = _syndromes(bits)
        return bool((((syndromes > 0) & (syndromes < _ODD)) | (syndromes >= _ODD + _N_CODE_BITS)).any())


def _syndromes(bits: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """The words that were struck, and their syndromes. The code is linear, so the data don't matter."""
    words, firsts = np.unique(bits // 64, return_index=True)
    return words, np.bitwise_xor.reduceat(_SYNDROMES[bits % 64], firsts)


def parse_defences(given: str | Iterable[str] | None) -> list[Defence]:
    """Read a list such as `ecc,range:1.5`. Each is scored by itself."""
    defences = [parse_defence(text) for text in as_names(given)]
    if len({defence.name for defence in defences}) < len(defences):
        raise InputError(f"{option('defend')} names a defence twice. Run a campaign for each margin.")
    return defences


def parse_defence(text: str) -> Defence:
    """Read `ecc`, `range` or `range:MARGIN`."""
    name, _, given = text.strip().lower().partition(":")
    if name == SecDed.name and not given:
        return SecDed()
    try:
        margin = float(given or DEFAULT_MARGIN)
    except ValueError:
        margin = math.nan
    if name != RangeClamp.name or not 0 < margin <= 1e6:
        raise InputError(
            f"{option('defend')} takes range, ecc, or range:MARGIN with a margin from above 0 to a million, "
            f"such as range:1.5, not {text!r}."
        )
    return RangeClamp(margin)
