"""The real design, screens, estimator and stopping rule, on simulated files of known truth.

`python -m benchmarks.coverage` runs every case many more times.
"""

import dataclasses

import msgspec
import pytest

from faultscope.campaign.analysis.schedule import next_step
from faultscope.campaign.store.evidence import Abandonment
from faultscope.stats.interval import exact_rate
from tests.support.simulated_file import CASES, SimulatedFile, coverage, typical


@pytest.mark.parametrize(
    "name",
    ["failures that tend to go unseen", "a predictor that misses a third", "pools that hide many faults"],
)
def test_intervals_cover_the_truth_and_reach_the_precision(name):
    """An interval that covers 88% of the time would pass with a chance of 1 in 70."""
    found = coverage(CASES[name], 200)
    assert found.covered >= 0.93 and found.reached == 1
    assert abs(found.bias) < (0.05 if CASES[name].hides else 0.015)
    # So the case is hard enough for intervals that are too narrow to show.
    assert found.covered_by_a_third < 0.93


def test_a_screen_whose_pools_hide_every_fault_gives_way_to_single_bits():
    file = SimulatedFile(CASES["pools that hide every fault"])
    estimator = file.run(seed=0)
    rate = estimator.hard_rate()
    assert estimator.abandoned == set(estimator.screens_relied_on()) == {"screen_1"}
    assert all(screen.unpooled for screen in estimator.screens_relied_on().values())
    assert rate.low <= file.truth <= rate.high and rate.has_precision(0.5)


@pytest.mark.parametrize(("n_planted", "given_up"), [(6, False), (60, True)])
def test_a_screen_is_given_up_for_its_misses_only_once_they_are_beyond_bad_luck(n_planted, given_up):
    estimator = SimulatedFile(CASES["a predictor that misses a third"]).run(seed=0)
    screen = estimator.screens["screen_1"]
    screen.plantings, screen.n_missed = screen.plantings[:1] * n_planted, n_planted // 3
    tighter = msgspec.structs.replace(estimator.table.spec, precision=0.05)
    estimator.set_trials(dataclasses.replace(estimator.table, spec=tighter))
    assert (next_step(estimator) == Abandonment("screen_1")) == given_up


def test_with_no_hard_failure_in_the_layers_to_plant_no_pool_counts():
    file = SimulatedFile(
        CASES["a right predictor"]._replace(bits=typical(doubtful=0, middle=0, sure=0), max_passes=900)
    )
    file.survey = msgspec.structs.replace(file.survey, suspects=[])
    estimator = file.run(seed=0)
    assert "screen_1" in estimator.abandoned and estimator.pooled["screen_1"].n_screened > 4000
    assert estimator.hard_rate().high > file.truth + 1 / 900


def test_the_upper_limit_allows_for_what_the_pools_may_have_missed():
    estimator = SimulatedFile(CASES["a predictor that misses a third"]).run(seed=0)
    screen = estimator.screens["screen_1"]
    found, highest = estimator.screen_count(screen).estimate, screen.miss_rate.high
    assert found > 0 and 0 < highest < 1 and screen.n_missed == 0
    before = estimator.hard_rate()
    del screen.plantings[2:]
    assert (
        estimator.hard_rate().high - before.high
        > found * (1 / (1 - 0.84) - 1 / (1 - highest)) / estimator.population
    )


@pytest.mark.parametrize("max_passes", [1, 5, 64, 70, 100, 150])
def test_a_cap_counts_every_pass_and_a_higher_one_goes_on_from_it(max_passes):
    case = CASES["a predictor that misses a third"]
    short = SimulatedFile(case._replace(max_passes=max_passes)).run(seed=1)
    long = SimulatedFile(case._replace(max_passes=400)).run(seed=1)
    assert 0.75 * max_passes <= short.n_passes <= max_passes
    assert short.table.site.tolist() == long.table.site[: short.n_trials].tolist()
    for name, screen in short.screens.items():
        assert screen.failures == long.screens[name].failures[: len(screen.failures)]
        assert screen.plantings == long.screens[name].plantings[: len(screen.plantings)]


def test_the_classes_add_up_to_the_whole():
    estimator = SimulatedFile(
        CASES["a right predictor"]._replace(bits=typical(codes=1e-3), precision=0.3)
    ).run(seed=0)
    populations = {}
    for cell in estimator.cells:
        populations[cell.bit_class] = populations.get(cell.bit_class, 0) + cell.population
    by_class = [size * estimator.hard_rate(name).estimate for name, size in populations.items()]
    assert sum(part > 0 for part in by_class) == 2
    assert sum(by_class) == pytest.approx(estimator.population * estimator.hard_rate().estimate)


def test_a_miss_rate_has_the_published_exact_limits():
    # Clopper and Pearson's limits for 0 and for 3 of 10.
    assert exact_rate(0, 10).high == pytest.approx(0.3085, abs=1e-4)
    assert (exact_rate(3, 10).low, exact_rate(3, 10).high) == pytest.approx((0.0667, 0.6525), abs=1e-4)
