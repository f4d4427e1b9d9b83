"""What is stored beside the single trials. Raw measurements are judged when they are read."""

from typing import Literal

import msgspec

from faultscope.engine.types import COLLAPSE_RATIO, Measurement, Status, judge
from faultscope.layout.quants import BitClass

CONSTRUCTION, CENSUS = "construction", "census"
SCREENS = ("screen_1", "screen_2")
"""With the two above, the values of a cell's `evidence`. A cell without one rests on single trials."""

QUIET_NATS = 0.3
"""A pool is quiet if its change in log-loss and its KL are both less. A hard failure adds at least 0.69."""

Obstacle = Literal["head_graph", "no_replay", "head_logits", "audit"]
"""Why a model has no census."""


class Effect(msgspec.Struct, frozen=True, omit_defaults=True):
    """What one pass measured."""

    log_ppl_ratio: float | None
    kl_mean: float | None
    """Both are None unless it ran and its logits are finite. A planting that was stopped as soon as it could
    not be quiet has only this, as a lower bound."""
    status: Status = "ran"
    flat: bool = False

    @staticmethod
    def of(measured: Measurement, clean_nll: float) -> "Effect":
        log_ppl_ratio = None if measured.nll is None else measured.nll - clean_nll
        return Effect(log_ppl_ratio, measured.kl_mean, measured.status, measured.flat)

    def is_hard(self, collapse_ratio: float = COLLAPSE_RATIO) -> bool:
        measured = Measurement(status=self.status, nll=self.log_ppl_ratio, flat=self.flat)
        return judge(measured, clean_nll=0.0, floor_kl=0.0, collapse_ratio=collapse_ratio).hard

    @property
    def is_quiet(self) -> bool:
        if self.log_ppl_ratio is None or self.kl_mean is None or self.flat:
            return False
        return max(abs(self.log_ppl_ratio), self.kl_mean) < QUIET_NATS


class LoneFlip(msgspec.Struct, frozen=True, omit_defaults=True):
    """One bit, tried alone."""

    site: int
    bit_class: BitClass
    effect: Effect
    alarms: dict[str, bool] = {}
    """Each defence's verdict, for a hard failure."""


class CensusCount(msgspec.Struct, frozen=True, kw_only=True):
    bit_class: BitClass
    field: str | None
    rank: int | None
    bits: int
    hard: int


class Census(msgspec.Struct, frozen=True, kw_only=True):
    counts: list[CensusCount]
    failures: list[LoneFlip]
    """Within each class, a simple random sample of the hard failures, run in the engine."""
    n_doubtful: int
    """Flips within rounding of the threshold, which the engine judged."""
    n_audited: int
    """Other flips, on which the engine agreed with it."""


class ModelSurvey(msgspec.Struct, frozen=True, kw_only=True):
    """What was learnt of a model before its first trial."""

    census: Census | None = None
    obstacle: Obstacle | None = None
    suspects: list[int] = []
    """Bits that may be borderline hard failures, and so fit to plant, the likeliest first."""


class PoolPass(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """`size` bits flipped together, from place `first` in a screen's random order."""

    screen: str
    first: int
    size: int
    effect: Effect
    flip: LoneFlip | None = None
    """For a pool of one."""
    unpooled: bool = False
    """It belongs to the sample of single bits that replaced an abandoned screen."""


class Planting(msgspec.Struct, frozen=True, kw_only=True):
    """A known hard failure, put in a pool of a screen and in each part that the screen would split off."""

    screen: str
    site: int
    size: int
    effects: list[Effect]

    @property
    def missed(self) -> bool:
        return any(effect.is_quiet for effect in self.effects)


class Scouting(msgspec.Struct, frozen=True):
    """A suspect, tried alone."""

    flip: LoneFlip


class Abandonment(msgspec.Struct, frozen=True):
    """A screen can't reach the precision, so its bits are tried one at a time from here on."""

    screen: str


class Goal(msgspec.Struct, frozen=True):
    """The count of single trials at which the run next looks at its interval."""

    trials: int


EvidenceRecord = PoolPass | Planting | Scouting | Abandonment | Goal
