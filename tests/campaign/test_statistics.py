"""Seeded simulations against known truth, through the real sampler, estimator and stopping rule."""

import itertools

import msgspec
import numpy as np
import pytest
from scipy.stats import binomtest

from faultscope.campaign.design.sampler import draws, sample_of, stratum_starts
from faultscope.campaign.design.stopping import StoppingRule
from faultscope.campaign.design.strata import DesignCell, with_shares
from faultscope.campaign.design.sweep import half_failure_rate
from faultscope.layout.quants import BitClass
from faultscope.stats.estimate import StratifiedSample
from faultscope.stats.interval import NOT_MEASURED, Mean

ROLES = {"attn_k": 1, "attn_q": 3, "ffn_down": 8, "ffn_up": 8, "token_embd": 10}
REPEATS = 1200
# Drawing is the slow part, so each order of draws is tried on several sets of outcomes. Uniform orders differ
# far more from one another than stratified ones do.
ORDERS = {True: 30, False: 200}


def world(rows, *, focused):
    """Cells and their true rates, from (class, band, rank, bits per role unit, assumed rate, true rate)."""
    found = [
        (
            DesignCell(
                bit_class=BitClass(bit_class),
                band=band,
                rank=rank,
                role=role,
                population=size * share,
                expected=assumed,
            ),
            true(role) if callable(true) else true,
        )
        for bit_class, band, rank, size, assumed, true in rows
        for role, share in ROLES.items()
    ]
    found.sort(key=lambda pair: pair[0].key)
    return with_shares([cell for cell, _ in found], focused=focused), np.array([true for _, true in found])


def whole_file(payload=0.0, exponent=lambda role: 0.0 if role == "attn_q" else 0.97):
    return [
        ("scale_exponent", None, 4, 10**5, 0.6, exponent),
        ("scale_exponent", None, 3, 10**5, 0.2, lambda role: 0.9 * (role == "token_embd")),
        ("scale_exponent", None, 0, 3 * 10**5, 0.03, 0.0),
        ("scale_mantissa", None, 0, 10**6, 0.002, 0.001),
        ("payload", None, 0, 128 * 10**5, 0.0, payload),
        ("float_exponent", None, 7, 300, 0.6, 0.5),
        ("padding", None, None, 1, 0.0, 0.0),
    ]


def banded(low, middle, high):
    return [
        ("scale_exponent", 0, 0, 76 * 10**4, 0.0005, low),
        ("scale_exponent", 3, 3, 4 * 10**4, 0.5, middle),
        ("scale_exponent", 5, 4, 20 * 10**4, 0.99, high),
    ]


def simulate(cells, truth, *, trials, stratified=True, repeats=REPEATS, among=None):
    """The reported rates of many campaigns with a fixed budget, and the true rate."""
    rng = np.random.default_rng(1)
    picked = np.array([among is None or among(cell) for cell in cells])
    rates = []
    for seed in range(ORDERS[stratified]):
        drawn = list(itertools.islice(draws(cells, seed=seed, stratified=stratified), trials))
        cell = np.array([draw.cell for draw in drawn])
        sample = sample_of(cells, stratum_starts(draw.cut for draw in drawn), cell)
        for _ in range(repeats // ORDERS[stratified]):
            rates.append(sample.rate(rng.random(trials) < truth[cell], among and picked[cell]))
    populations = np.array([cell.population for cell in cells]) * picked
    return rates, float(populations @ truth / populations.sum())


def simulate_stopping(cells, truth, *, limit, precision, repeats):
    """The same for campaigns that the stopping rule ends."""
    rng, rates = np.random.default_rng(1), []
    for seed in range(ORDERS[True]):
        drawn = list(itertools.islice(draws(cells, seed=seed, stratified=True), limit))
        chances = truth[[draw.cell for draw in drawn]]
        for _ in range(repeats // ORDERS[True]):
            rule = StoppingRule(cells)
            rule.aim(limit=limit, precision=precision)
            for draw, hard in zip(drawn, (rng.random(limit) < chances).tolist(), strict=True):
                rule.add(draw.cell, draw.cut, hard=hard)
                if rule.done:
                    break
            rates.append(rule.hard_rate())
    return rates, np.average(truth, weights=[cell.population for cell in cells])


def mean_width(rates):
    return np.mean([rate.high - rate.low for rate in rates])


def coverage(rates, truth):
    return np.mean([rate.low <= truth <= rate.high for rate in rates])


FIXED = {
    "fewer trials than classes": (whole_file(), 3),
    "fewer trials than cells": (whole_file(), 20),
    "small budget": (whole_file(), 200),
    "large budget": (whole_file(), 2000),
    "no failures at all": ([(*row[:-1], 0.0) for row in whole_file()], 200),
    "rare everywhere": ([(*row[:-1], 0.001) for row in whole_file()], 1000),
    "even odds everywhere": ([(*row[:-1], 0.5) for row in whole_file()], 60),
    "nearly all fail": ([(*row[:-1], 0.995) for row in whole_file()], 500),
    **{f"payload fails at {rate}": (whole_file(payload=rate), 1000) for rate in (0.003, 0.008, 0.012, 0.03)},
}


@pytest.mark.parametrize(
    ("case", "stratified"),
    [
        *((case, True) for case in FIXED),
        ("small budget", False),
        ("large budget", False),
        ("nearly all fail", False),
    ],
)
def test_intervals_cover_the_truth_at_a_fixed_budget(case, stratified):
    rows, trials = FIXED[case]
    rates, truth = simulate(*world(rows, focused=False), trials=trials, stratified=stratified)
    assert coverage(rates, truth) >= 0.93
    if trials >= 60:
        # Twice what uniform sampling of half as many trials would give.
        plain = binomtest(round(truth * trials / 2), trials // 2).proportion_ci()
        assert mean_width(rates) < 2 * (plain.high - plain.low)


STOPPED = {
    "right predictor": banded(0.0005, 0.5, 0.99),
    "reversed predictor": banded(0.3, 0.5, 0.0),
    "useless predictor": banded(0.2, 0.2, 0.2),
    "one role fails unforeseen": banded(lambda role: 0.4 * (role == "attn_k"), 0.5, 1.0),
    "the sure band is not": banded(0.0, 0.5, 0.9),
    # The hardest kind: failures in the safe band that are just rare enough to go unseen until the stop.
    **{f"safe band fails at {rate}": banded(rate, 0.5, 1.0) for rate in (0.01, 0.02, 0.03, 0.04, 0.06)},
}


@pytest.mark.parametrize("case", STOPPED)
def test_intervals_cover_the_truth_when_stopping_at_a_precision(case):
    precision = 0.2 if case in ("reversed predictor", "useless predictor") else 0.1
    rates, truth = simulate_stopping(
        *world(STOPPED[case], focused=True), limit=1000, precision=precision, repeats=900
    )
    assert coverage(rates, truth) >= 0.93
    # As narrow as was asked for, and not much narrower, which would mean that it stopped late.
    assert 0.85 < mean_width(rates) / (2 * precision * truth) < 1.05
    assert np.mean([rate.estimate for rate in rates]) == pytest.approx(truth, rel=0.03)


def test_a_good_predictor_reaches_a_precision_in_a_tenth_of_the_uniform_trials():
    rates, truth = simulate_stopping(
        *world(STOPPED["right predictor"], focused=True), limit=2000, precision=0.05, repeats=60
    )
    assert np.mean([rate.trials for rate in rates]) < 0.1 * 1.96**2 * (1 - truth) / (truth * 0.05**2)


@pytest.mark.parametrize("trials", [1, 2, 5, 12, 40])
def test_the_estimate_is_unbiased_at_any_budget_whatever_was_assumed(trials):
    cells, truth = world(
        banded(lambda role: 0.9 * (role == "ffn_up"), 1.0, 0.0) + whole_file()[3:4], focused=True
    )
    estimates = []
    for seed in range(800):
        drawn = list(itertools.islice(draws(cells, seed=seed, stratified=True), trials))
        cell = [draw.cell for draw in drawn]
        sample = sample_of(cells, stratum_starts(draw.cut for draw in drawn), cell)
        estimates.append(np.average(truth[cell], weights=sample.weights[sample.stratum]))
    exact = np.average(truth, weights=[cell.population for cell in cells])
    assert abs(np.mean(estimates) - exact) < 3 * np.std(estimates) / len(estimates) ** 0.5


@pytest.mark.parametrize("trials", [60, 600])
@pytest.mark.parametrize("role", ["attn_k", "ffn_up"])
def test_intervals_cover_the_truth_in_a_part_of_the_file(role, trials):
    cells, truth = world(banded(0.02, 0.5, 0.95), focused=True)
    assert coverage(*simulate(cells, truth, trials=trials, among=lambda cell: cell.role == role)) >= 0.93


def test_a_defences_interval_allows_for_failures_that_no_trial_met():
    """It catches every failure but those in the payload, which are half of all and too rare to be seen."""
    cells, truth = world(whole_file(payload=0.01), focused=False)
    caught = np.array([cell.bit_class != "payload" for cell in cells])
    drawn = list(itertools.islice(draws(cells, seed=0, stratified=True), 300))
    cell = [draw.cell for draw in drawn]
    sample, rng = sample_of(cells, stratum_starts(d.cut for d in drawn), cell), np.random.default_rng(0)
    everywhere = np.ones(300, bool)
    rates = [sample.rate(caught[cell], rng.random(300) < truth[cell], within=everywhere) for _ in range(1000)]
    recall = np.average(caught, weights=truth * [cell.population for cell in cells])
    assert recall < 0.6 and coverage(rates, recall) >= 0.93


@pytest.mark.parametrize(("events", "trials"), [(0, 1), (0, 40), (1, 40), (20, 40), (40, 40), (404, 1866)])
@pytest.mark.fast
def test_one_stratum_gives_clopper_and_pearsons_interval_or_a_slightly_wider_one(events, trials):
    rate = StratifiedSample(np.zeros(trials, np.int64), np.array([1e9])).rate(np.arange(trials) < events)
    exact = binomtest(events, trials).proportion_ci()
    assert rate.estimate == pytest.approx(events / trials)
    assert exact.low - 0.005 <= rate.low <= exact.low + 1e-9
    assert exact.high - 1e-9 <= rate.high <= exact.high + 0.005


@pytest.mark.fast
def test_strata_are_pooled_by_population_and_not_by_quota():
    rate = StratifiedSample(np.repeat([0, 1], 50), np.array([1e3, 99e3])).rate(np.arange(100) < 50)
    assert (rate.estimate, rate.events, rate.trials) == (pytest.approx(0.01), 50, 100)
    assert rate.high > 0.01 + 0.99 * 3 / 50


@pytest.mark.fast
def test_what_was_not_sampled_is_not_measured():
    sample = StratifiedSample(np.zeros(9, np.int64), np.array([100.0]))
    assert sample.rate(np.ones(9, bool), among=np.zeros(9, bool)) == NOT_MEASURED
    assert not NOT_MEASURED.has_precision(1)


@pytest.mark.parametrize("stratified", [True, False])
def test_every_prefix_of_the_draws_has_no_empty_stratum_and_ends_in_a_census(stratified):
    cells, _ = world(whole_file(), focused=False)
    cells = [msgspec.structs.replace(cell, population=1 + index % 9) for index, cell in enumerate(cells)]
    total = sum(cell.population for cell in cells)
    drawn = list(draws(cells, seed=3, stratified=stratified))
    assert sorted(draw.place for draw in drawn) == list(range(total))
    for n in range(1, total + 1):
        sample = sample_of(cells, stratum_starts(d.cut for d in drawn[:n]), [d.cell for d in drawn[:n]])
        assert sample.drawn.min() >= 1
        assert sample.weights[sample.stratum].sum() == pytest.approx(total)


def test_the_first_trials_go_one_to_each_class():
    cells, _ = world(whole_file(), focused=True)
    classes = {cell.bit_class for cell in cells}
    for seed in range(20):
        first = itertools.islice(draws(cells, seed=seed, stratified=True), len(classes))
        assert {cells[draw.cell].bit_class for draw in first} == classes


@pytest.mark.parametrize("shape", [1, 3])
def test_a_sweeps_interval_covers_the_rate_at_which_half_the_runs_fail(shape):
    rng, error_rates, half = np.random.default_rng(0), np.geomspace(1e-9, 1e-6, 7), 4e-8
    chance = 1 - 2.0 ** -((error_rates / half) ** shape)
    rates = [
        half_failure_rate(error_rates, np.full(7, 20.0), rng.binomial(20, chance) * 1.0) for _ in range(400)
    ]
    assert coverage(rates, half) >= 0.93
    assert np.median([rate.estimate for rate in rates]) == pytest.approx(half, rel=0.15)


def test_a_sweep_that_never_reaches_half_gives_no_such_rate():
    assert half_failure_rate(np.array([1e-9, 1e-8]), np.full(2, 20.0), np.array([0.0, 3.0])).estimate is None


def test_a_means_interval_covers_the_truth_and_is_not_far_wider_than_the_estimates_vary():
    cells, levels = world(banded(1.0, 5.0, lambda role: 20.0 * len(role)), focused=False)
    rng, means = np.random.default_rng(0), []
    for seed in range(30):
        drawn = list(itertools.islice(draws(cells, seed=seed, stratified=True), 300))
        cell = [draw.cell for draw in drawn]
        sample = sample_of(cells, stratum_starts(draw.cut for draw in drawn), cell)
        means += [sample.mean(rng.exponential(levels[cell])) for _ in range(30)]
    assert coverage(means, np.average(levels, weights=[cell.population for cell in cells])) >= 0.93
    assert mean_width(means) < 1.7 * 2 * 1.96 * np.std([mean.estimate for mean in means])


def test_a_means_interval_allows_for_rare_values_and_says_what_share_has_one():
    sample, rng = StratifiedSample(np.repeat([0, 1], 100), np.array([9e6, 1e6])), np.random.default_rng(0)
    means = [sample.mean(7.0 * (rng.random(200) < np.repeat([0.005, 0.05], 100))) for _ in range(500)]
    assert coverage([mean for mean in means if mean.low is not None], 7 * 0.0095) >= 0.93
    assert sample.mean(np.repeat([3.0, np.nan], 100)) == Mean(3.0, None, None, 100, pytest.approx(0.9))
