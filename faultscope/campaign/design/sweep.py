"""From runs at several bit-error rates to the rate at which half of them fail."""

import math

import numpy as np

from faultscope.base.arrays import Floats
from faultscope.stats.interval import Rate


def half_failure_rate(error_rates: Floats, trials: Floats, failures: Floats) -> Rate:
    """Fit `P(fail) = 1 - 2 ** -(rate / half) ** shape`, with a profile-likelihood interval for `half`.

    A shape of 1 is what independent fatal flips give. Damage that adds up makes the curve steeper.
    """
    from scipy.special import chdtri

    counts = round(trials.sum()), round(failures.sum())
    seen = failures[trials > 0] / trials[trials > 0]
    if not len(seen) or not seen.min() <= 0.5 <= seen.max() or len(seen) < 2:
        return Rate(None, 0.0, 1.0, *counts)
    logs = np.log(error_rates)
    halves = np.linspace(logs.min() - 5, min(logs.max() + 5, 0), 1501)
    shapes = np.geomspace(0.25, 16, 25)[:, None, None]
    hazard = math.log(2) * np.exp(np.clip(shapes * (logs - halves[:, None]), -300, 300))
    fits = np.log(-np.expm1(-hazard)) @ failures - hazard @ (trials - failures)
    plausible = np.flatnonzero(fits.max(axis=0) >= fits.max() - chdtri(1, 0.05) / 2)
    # The likelihood's median rather than its peak, which is flat when a sweep jumps from no failures to all.
    mass = np.exp(fits - fits.max()).sum(axis=0).cumsum()
    best = np.clip(np.searchsorted(mass, mass[-1] / 2), plausible[0], plausible[-1])
    # The true ends lie between two points of the grid.
    low = math.exp(halves[plausible[0] - 1]) if plausible[0] else 0.0
    high = math.exp(halves[plausible[-1] + 1]) if plausible[-1] < len(halves) - 1 else 1.0
    return Rate(math.exp(halves[best]), low, high, *counts)
