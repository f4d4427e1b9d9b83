"""What a report says of the evidence behind a model's hard-failure rate."""

from typing import Literal

import msgspec

from faultscope.campaign.store.evidence import Obstacle
from faultscope.stats.interval import Rate


class EvidenceShare(msgspec.Struct, frozen=True, kw_only=True):
    """The bits whose rate rests on one kind of evidence."""

    kind: str
    """`construction`, `census`, `screens` or `single_trials`."""
    bits: int
    share_of_bits: float
    hard_failures: float
    """How many of its bits are one: a count for the census, and otherwise an estimate."""
    share_of_failures: float | None
    """None if no hard failure was seen anywhere."""


class CensusReport(msgspec.Struct, frozen=True, kw_only=True):
    bits: int
    hard_failures: int
    """At the usual collapse ratio."""
    doubtful: int
    """Flips within rounding of the threshold, which the engine judged."""
    audited: int
    """Other flips, on which the engine agreed."""


class ScreenReport(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    bits: int
    bits_screened: int
    largest_pool: int
    """1 where single bits replaced the pools."""
    hard_failures_found: int
    miss_rate: Rate
    """Its `trials` are the planted faults, and its `events` those that a pool hid."""
    used: bool
    """Else the single trials in its bits stand in for it."""


class Fallback(msgspec.Struct, frozen=True):
    """Evidence that could not be had, so that its bits were tried one at a time."""

    evidence: str
    reason: Obstacle | Literal["contradicted", "misses", "nothing_to_plant"]


class EvidenceReport(msgspec.Struct, frozen=True, kw_only=True):
    passes: int
    """Through the model: single trials, pools, and what planting took."""
    shares: list[EvidenceShare]
    census: CensusReport | None
    screens: list[ScreenReport]
    fallbacks: list[Fallback]
    collapse_ratio: float
    hard_rate_of_trials: Rate
    """From the exported single trials alone."""
