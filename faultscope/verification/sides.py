"""What the two sides of a comparison are given, and what they give back."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Conversation(NamedTuple):
    name: str
    """What messages call it, such as `a system message`."""
    messages: Sequence[Mapping[str, object]]
    opens_reply: bool = True
    tools: Sequence[Mapping[str, object]] = ()


class Stimulus(NamedTuple):
    """The one batch that both sides compute."""

    tokens: Sequence[int]
    logits_from: int = 0
    """Earlier tokens get no logits."""
    positions: Sequence[int] | None = None
    """Where the position encoding puts each token, if not at its index. Masks still go by the index."""


class Activations(NamedTuple):
    """What a side computed, with a row for each token. The last layer may keep only rows that have logits."""

    layers: Sequence[NDArray[np.float32]]
    """Each layer's output: llama.cpp's `l_out-N`."""
    logits: NDArray[np.float32]


class TokenSide(Protocol):
    @property
    def name(self) -> str:
        """What messages call it, such as `the checkpoint`."""

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        """Markers are read as their control tokens, and neither BOS nor EOS is added."""
