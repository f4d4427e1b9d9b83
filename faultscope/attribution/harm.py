"""From the KL that one tensor causes at each token to what it would add to a whole file."""

import math
from typing import NamedTuple

import numpy as np

from faultscope.attribution.search import badness
from faultscope.attribution.swap import Overview
from faultscope.base.arrays import Floats
from faultscope.quality.protocol import LONG_WINDOW_TOKENS

# The floor is only typical, so this share of a tensor's KL counts as its own even below the floor.
_LEAST_HARM = 0.25
# A token at which one tensor causes this many times the whole model's mean KL is no accident.
_SPIKE = 3


class Harm(NamedTuple):
    """A mean KL, in two parts."""

    later: float
    at_first: float = 0.0
    """That of a window's first token.

    A few neurons make its huge activations and cancel them again, so this part hangs on how a few weights
    happen to round. It is alike for all first tokens, but a finer type can be far worse than a coarser one.
    """

    @property
    def kl(self) -> float:
        return self.later + self.at_first

    def times(self, factor: float) -> "Harm":
        return Harm(self.later * factor, self.at_first * factor)


def harm_of(kl: Floats, overview: Overview) -> Harm:
    """A mean that a few tokens sway less, unless they would stand out in a whole file too.

    The least change sends some token to another expert, or rounds later values otherwise. A whole file pays
    for that once, and not once for each tensor.
    """
    if not np.isfinite(kl).all():
        return Harm(math.inf)
    windows = kl.reshape(overview.n_windows, -1).copy()
    # However short the probe is, a first token weighs no more than in the text that judges the recipe.
    at_first = float(windows[:, 0].mean()) / max(windows.shape[1], LONG_WINDOW_TOKENS - 1)
    windows[:, 0] = 0
    is_spike = windows > _SPIKE * badness(overview.kl)
    later = float(np.sqrt(windows * ~is_spike).mean() ** 2 + (windows * is_spike).mean())
    harm = Harm(later, at_first)
    return harm.times(max(1 - overview.kl_floor / harm.kl, _LEAST_HARM)) if harm.kl else harm
