"""Which of several files is closer to their base.

The files are scored on the same tokens, so two are compared by their difference at each token. A passage that
is hard for both then cancels, and a pair can be decided even where the two files' own intervals overlap.
"""

import itertools
from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np

from faultscope.base.arrays import Floats
from faultscope.llamacpp.builds import Build
from faultscope.quality.perplexity import Evaluation
from faultscope.stats.interval import Interval
from faultscope.stats.serial import mean_interval

TIE_SHARE = 0.02
"""KLs this close are a tie, however long the text: another text would move them as much."""


class PairVerdict(msgspec.Struct, frozen=True, kw_only=True):
    a: str
    b: str
    better: Literal["a", "b"] | None
    """None for no measurable difference."""
    kl_difference: Interval | None
    """b's KL less a's. None if the logits of either are not finite."""


class Ranking(msgspec.Struct, frozen=True, kw_only=True):
    base: str
    best: str | None
    """The model that is measurably better than each of the others, if one is."""
    models: list[Evaluation]
    """In the order given."""
    pairs: list[PairVerdict]
    passed: bool
    """False if any model failed a gate."""
    llama_cpp: Build | None = None


def paired_verdict(a: str, b: str, kl_a: Floats, kl_b: Floats) -> PairVerdict:
    """Say which file is closer to the base, from their KL at the same tokens."""
    finite_a, finite_b = np.isfinite(kl_a).all(), np.isfinite(kl_b).all()
    better: Literal["a", "b"] | None = None
    if not (finite_a and finite_b):
        if finite_a or finite_b:
            better = "a" if finite_a else "b"
        return PairVerdict(a=a, b=b, better=better, kl_difference=None)
    difference = mean_interval(kl_b - kl_a)
    if not is_tie(float(kl_a.mean()), float(kl_b.mean())):
        if difference.low is not None and difference.low > 0:
            better = "a"
        elif difference.high is not None and difference.high < 0:
            better = "b"
    return PairVerdict(a=a, b=b, better=better, kl_difference=difference)


def is_tie(kl_a: float, kl_b: float) -> bool:
    return abs(kl_a - kl_b) <= TIE_SHARE * max(kl_a, kl_b)


def rank(base: str, models: Sequence[Evaluation], kls: Sequence[Floats]) -> Ranking:
    pairs, wins = [], [0] * len(models)
    for a, b in itertools.combinations(range(len(models)), 2):
        verdict = paired_verdict(models[a].model, models[b].model, kls[a], kls[b])
        pairs.append(verdict)
        if verdict.better:
            wins[a if verdict.better == "a" else b] += 1
    winners = [model.model for model, count in zip(models, wins, strict=True) if count == len(models) - 1]
    return Ranking(
        base=base,
        best=winners[0] if winners else None,
        models=list(models),
        pairs=pairs,
        passed=all(model.passed for model in models),
    )
