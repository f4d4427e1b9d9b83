"""The error bars and the verdict, on made-up texts whose true means are known."""

import numpy as np
import pytest
from scipy.signal import lfilter
from scipy.stats import binomtest

from faultscope.quality.ranking import paired_verdict
from faultscope.stats.serial import positive_interval, share_interval, standard_error

N_TEXTS = 600


def alike(rng, n_tokens, likeness=0.8):
    """Unit normal values for each text, correlated with their neighbours."""
    noise = rng.standard_normal((N_TEXTS, n_tokens + 50)) * np.sqrt(1 - likeness**2)
    return lfilter([1], [1, -likeness], noise)[:, 50:]


def drifts(rng, n_tokens):
    """Two files' KL with a mean of 1, long tails, and hard passages in common."""
    shared = alike(rng, n_tokens)
    return [np.exp(0.6 * shared + 0.8 * alike(rng, n_tokens) - 0.5) for _ in "ab"]


def test_the_error_is_the_scatter_between_texts():
    texts, _ = drifts(np.random.default_rng(0), 2000)
    scatter = texts.mean(axis=1).std()
    assert np.sqrt(np.mean([standard_error(kl) ** 2 for kl in texts])) == pytest.approx(scatter, rel=0.1)
    assert texts.std() / np.sqrt(2000) < scatter / 2, "taking tokens as independent would pass too"
    assert 0.94 < np.mean([i.low < 1 < i.high for i in map(positive_interval, texts)]) < 0.99


@pytest.mark.parametrize("n_tokens", [500, 4080])
def test_equal_files_are_seldom_told_apart(n_tokens):
    pairs = zip(*drifts(np.random.default_rng(1), n_tokens), strict=True)
    assert 0.005 < np.mean([paired_verdict("a", "b", *pair).better is not None for pair in pairs]) < 0.05


def test_equal_files_are_seldom_told_apart_when_whole_windows_favour_one():
    rng = np.random.default_rng(4)
    favours = np.repeat(rng.normal(0, 0.08, (N_TEXTS, 4)), 255, axis=1)
    kls = rng.exponential(size=(2, *favours.shape))
    pairs = zip(kls[0] * np.exp(favours), kls[1] * np.exp(-favours), strict=True)
    assert np.mean([paired_verdict("a", "b", *pair).better is not None for pair in pairs]) < 0.07


def test_a_worse_file_is_found_out():
    pairs = zip(*drifts(np.random.default_rng(2), 4080), strict=True)
    assert np.mean([paired_verdict("a", "b", 1.6 * a, b).better == "b" for a, b in pairs]) > 0.95


@pytest.mark.parametrize(("factor", "better"), [(1.019, None), (1.022, "a"), (0.981, None), (0.978, "b")])
def test_a_certain_difference_within_two_percent_is_a_tie(factor, better):
    kl = np.random.default_rng(3).exponential(size=4000)
    assert paired_verdict("a", "b", kl, kl * factor).better == better


def test_agreement_has_a_binomial_interval_that_widens_when_changes_come_in_runs():
    exact = binomtest(400, 400).proportion_ci()
    assert share_interval(np.ones(400)).low == pytest.approx(exact.low)
    scattered, in_runs = np.arange(400) % 10 > 0, np.arange(400) % 200 >= 20
    assert share_interval(scattered * 1.0).low == pytest.approx(binomtest(360, 400).proportion_ci().low)
    assert share_interval(in_runs * 1.0).low < 0.75
