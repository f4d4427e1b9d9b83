"""A defence's recall over all the hard failures that the evidence holds or samples."""

from collections.abc import Sequence

import numpy as np

from faultscope.campaign.analysis.findings import Findings
from faultscope.campaign.store.evidence import LoneFlip
from faultscope.layout.quants import BitClass
from faultscope.stats.estimate import Flags, stratified_rate
from faultscope.stats.interval import Rate


def recall(findings: Findings, defence: str, alarms: Flags, bit_class: BitClass | None = None) -> Rate:
    """`alarms` are the defence's on the single trials.

    A screen's failures may each stand for more than their share, by as much as it may have missed. The
    interval spans both cases.
    """
    sample, hard = findings.sample, findings.trials.hard
    if not findings.separable:
        among = findings.trials_of(bit_class)
        return sample.rate(alarms, hard & among, within=among)

    def stratum(weight: float, n_drawn: float, flips: Sequence[LoneFlip]) -> list[float]:
        failures = [flip for flip in flips if flip.effect.is_hard(findings.collapse_ratio)]
        return [weight, n_drawn, len(failures), sum(flip.alarms.get(defence, False) for flip in failures)]

    screens = findings.screens_relied_on()
    n_alarms = np.bincount(sample.stratum, alarms & hard, minlength=len(sample.drawn))
    trials = np.column_stack([sample.weights, sample.drawn, findings.strata.hard, n_alarms])
    strata = trials[findings.left_to_trials(screens, bit_class)].tolist()
    strata += [
        stratum(n_hard / len(flips), len(flips), flips)
        for n_hard, flips in findings.census_samples(bit_class)
    ]
    present = findings.stratum_evidence[findings.strata_of(bit_class)]

    def rate(*, missing: bool) -> Rate:
        screened = [
            stratum(
                screen.population / screen.n_screened / (1 - screen.miss_rate.high if missing else 1),
                screen.n_screened,
                findings.failures_found(screen, bit_class),
            )
            for screen in screens.values()
            if screen.name in present
        ]
        weight, drawn, counted, events = np.array(strata + screened, np.float64).reshape(-1, 4).T
        return stratified_rate(weight, drawn, counted, events, possible=weight > 1)

    found, widest = rate(missing=False), rate(missing=True)
    return Rate(
        found.estimate, min(found.low, widest.low), max(found.high, widest.high), found.trials, found.events
    )
