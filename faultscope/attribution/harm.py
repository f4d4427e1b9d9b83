"""From the KL that one tensor causes at each token to what it would add to a whole file."""

import math
from typing import NamedTuple

import numpy as np

from faultscope.attribution.search import badness
from faultscope.attribution.swap import Overview
from faultscope.base.arrays import Floats

# The floor is only typical, so this share of a tensor's KL counts as its own even below the floor.
_LEAST_HARM = 0.25
# A token at which one tensor causes this many times the whole model's mean KL is no accident.
_SPIKE = 3


class Harm(NamedTuple):
    kl: float
    at_first: float = 0.0
    """The part of it at the first token of each window. Its huge activations follow rules of their own."""

    def times(self, factor: float) -> "Harm":
        return Harm(self.kl * factor, self.at_first * factor)


def harm_of(kl: Floats, overview: Overview) -> Harm:
    """A mean that a few tokens sway less, unless they would stand out in a whole file too.

    The least change sends some token to another expert, or rounds later values otherwise. A whole file pays
    for that once, and not once for each tensor.
    """
    if not np.isfinite(kl).all():
        return Harm(math.inf)
    is_first = np.arange(len(kl)) % (len(kl) // overview.n_windows) == 0
    in_full = is_first | (kl > _SPIKE * badness(overview.kl))
    steady = float(np.sqrt(kl * ~in_full).mean() ** 2 + (kl * in_full).mean())
    harm = Harm(steady, float((kl * is_first).mean()))
    return harm.times(max(1 - overview.kl_floor / steady, _LEAST_HARM)) if steady else harm
