"""The generation metric: how greedy continuations with a fault differ from the clean ones.

Two tokens are often nearly tied, and then any rounding picks the other, so most harmless faults change the
text somewhere. The swing at the first difference tells those apart: it is how far the fault moved the new
token's logit against the old one's. The control flips set the swing that counts as noise.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import msgspec
import numpy as np

from faultscope.engine.client import Engine
from faultscope.engine.metrics.base import MeasuredFaults
from faultscope.engine.types import Continuation, Measurement, Readings
from faultscope.faults import NO_FAULT, Intervention
from faultscope.stats.interval import NOT_MEASURED, Rate

NAME = "generation"

_LOOP_TOKENS = 12
_LOOP_REPEATS = 3
_N_CONTROLS = 8


class CleanText(msgspec.Struct, frozen=True):
    continuations: list[Continuation]
    floor_swing: float | None = None
    """The most that a control flip moved one leading token's logit against another's."""
    controls: int = 0
    controls_diverged: int = 0


class GenerationReport(msgspec.Struct, frozen=True, kw_only=True):
    """Rates among the faults with which the model ran."""

    diverged: Rate
    empty: Rate
    loops: Rate
    missed_by_probe: Rate
    """Output that is empty or loops, from a fault that is no hard failure."""
    first_divergence: dict[int, float]
    """The share that first diverges at each token."""
    median_divergence: int | None
    beyond_floor: Rate = NOT_MEASURED
    """Divergence where the fault moved the choice of token more than harmless flips do."""


@dataclass(frozen=True)
class Generation:
    prompts: tuple[str, ...]
    n_tokens: int
    name: str = NAME
    field: ClassVar[str] = "generation"

    def calibrate(self, engine: Engine) -> CleanText:
        clean = engine.generate(NO_FAULT, self.prompts, self.n_tokens)
        earliest = next(iter(engine.controls.values()), [])[:_N_CONTROLS]
        harmless = [engine.generate(fault, self.prompts, self.n_tokens) for fault in earliest]
        pairs = [pair for texts in harmless for pair in zip(clean, texts, strict=True)]
        return CleanText(
            clean,
            floor_swing=max((_largest_swing(*pair) for pair in pairs), default=0.0),
            controls=len(harmless),
            controls_diverged=sum(bool(compare(CleanText(clean), texts)["diverged"]) for texts in harmless),
        )

    def measure(
        self, engine: Engine, fault: Intervention, measured: Measurement, clean: CleanText
    ) -> Readings:
        return compare(clean, engine.generate(fault, self.prompts, self.n_tokens))

    def summarize(self, faults: MeasuredFaults) -> GenerationReport:
        diverged, empty, loops = (faults.reading(NAME, name) for name in ("diverged", "empty", "loops"))
        ran, broken = ~np.isnan(diverged), (empty == 1) | (loops == 1)
        shares = faults.histogram(faults.reading(NAME, "diverged_at"), among=ran)
        halfway = np.searchsorted(np.cumsum(list(shares.values())), sum(shares.values()) / 2)
        return GenerationReport(
            diverged=faults.rate(diverged),
            empty=faults.rate(empty),
            loops=faults.rate(loops),
            missed_by_probe=faults.rate(np.where(ran, broken & (faults.column("hard") == 0), np.nan)),
            first_divergence=shares,
            median_divergence=list(shares)[halfway] if shares else None,
            beyond_floor=faults.rate(faults.reading(NAME, "beyond_floor")),
        )


def compare(clean: CleanText, faulty: Sequence[Continuation]) -> Readings:
    """The readings of faulty continuations against the clean ones.

    `empty` and `loops` count only for a prompt whose clean continuation is free of them.
    """
    pairs = list(zip(clean.continuations, faulty, strict=True))
    diverged = [(a, b, _shared_tokens(a, b)) for a, b in pairs if a.tokens != b.tokens]
    floor = clean.floor_swing
    return {
        "diverged": bool(diverged),
        "diverged_at": min((step for _, _, step in diverged), default=None),
        "beyond_floor": None if floor is None else any(_swing(*each) > floor for each in diverged),
        "empty": any(a.text.strip() and not b.text.strip() for a, b in pairs),
        "loops": any(loops(b.tokens) and not loops(a.tokens) for a, b in pairs),
        "texts": [b.text for b in faulty],
    }


def loops(tokens: Sequence[int]) -> bool:
    """Whether it ends in one phrase said three times or more, over at least twelve tokens."""
    for period in range(1, len(tokens) // _LOOP_REPEATS + 1):
        length = max(_LOOP_TOKENS, _LOOP_REPEATS * period)
        if length <= len(tokens) and tokens[-length:-period] == tokens[period - length :]:
            return True
    return False


def _shared_tokens(clean: Continuation, faulty: Continuation) -> int:
    pairs = zip(clean.tokens, faulty.tokens, strict=False)
    shorter = min(len(clean.tokens), len(faulty.tokens))
    return next((step for step, (a, b) in enumerate(pairs) if a != b), shorter)


def _swing(clean: Continuation, faulty: Continuation, step: int) -> float:
    """How far a fault moved the new choice against the old. Infinite unless each is among the leaders."""
    if step >= min(len(clean.leaders), len(faulty.leaders)):
        return math.inf
    before, after = dict(clean.leaders[step]), dict(faulty.leaders[step])
    return before.get(next(iter(after)), math.inf) + after.get(next(iter(before)), math.inf)


def _largest_swing(clean: Continuation, faulty: Continuation) -> float:
    """The largest swing among the leading tokens, over the steps that both take from the same text."""
    steps = list(zip(clean.leaders, faulty.leaders, strict=False))[: _shared_tokens(clean, faulty) + 1]
    largest = 0.0
    for before, after in ((dict(a), dict(b)) for a, b in steps):
        if moves := [after[token] - before[token] for token in before if token in after]:
            largest = max(largest, max(moves) - min(moves))
    return largest
