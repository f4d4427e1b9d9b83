"""Intervals that need no campaign, held against scipy's and against a known truth."""

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.stats import binomtest

from faultscope.stats.interval import exact_rate
from faultscope.stats.serial import mean_interval

pytestmark = pytest.mark.fast


@pytest.mark.parametrize(("n_events", "n_trials"), [(0, 10), (1, 1000), (37, 80), (5, 5)])
def test_an_exact_rate_has_clopper_and_pearsons_interval(n_events, n_trials):
    rate, exact = exact_rate(n_events, n_trials), binomtest(n_events, n_trials).proportion_ci()
    assert (rate.estimate, rate.low, rate.high) == pytest.approx((n_events / n_trials, exact.low, exact.high))


def test_a_mean_is_covered_although_neighbouring_values_are_alike():
    """An interval for independent values would cover about two in three of these."""
    series = lfilter([1], [1, -0.6], np.random.default_rng(0).normal(size=(400, 2000)))
    assert np.mean([found.low <= 0 <= found.high for found in map(mean_interval, series)]) >= 0.92
