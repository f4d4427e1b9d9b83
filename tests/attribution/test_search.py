"""Spending a budget of runs: on finding the worst tensor, and on choosing types."""

import itertools
import os
from types import SimpleNamespace

import numpy as np
import pytest

from faultscope.attribution.fit import Observation, Unit, fit_types
from faultscope.attribution.harm import Harm, harm_of
from faultscope.attribution.search import coarse_to_fine
from faultscope.attribution.variety import carried_over, varied_probe
from faultscope.engine.types import long_passage, make_probe
from faultscope.layout.quants import type_by_name

pytestmark = pytest.mark.fast

NAMES = [f"blk.{layer}.{role}.weight" for layer in range(80) for role in ("q", "k", "v", "up", "down")]
Q4, Q5, Q6, Q8 = map(type_by_name, ("Q4_0", "Q5_0", "Q6_K", "Q8_0"))
BITS = {Q4: 4.5, Q5: 5.5, Q6: 6.5, Q8: 8.5}


@pytest.mark.parametrize("harm", [200.0, np.nan])
def test_one_bad_tensor_among_400_is_found_in_25_runs(harm):
    calls = []

    def measure(group):
        calls.append(group)
        return np.full(9, sum(harm if name == "blk.57.v.weight" else 1.0 for name in group))

    measured, n_runs = coarse_to_fine(NAMES, 25, measure)
    assert n_runs == len(calls) <= 25
    assert ("blk.57.v.weight",) in measured
    assert sorted(name for group in measured for name in group) == sorted(NAMES)


def unit(name, n_weights, kl_per_error):
    n_bytes = {kind: int(n_weights * bits / 8) for kind, bits in BITS.items()}
    errors = {kind: 4.0**-bits for kind, bits in BITS.items()}
    return Unit((name,), n_bytes, errors, Observation(Q4, errors[Q4], Harm(kl_per_error * errors[Q4])))


@pytest.mark.parametrize("seed", range(5))
def test_the_choice_is_the_best_of_all_that_fit(seed):
    rng = np.random.default_rng(seed)
    units = {name: unit(name, int(10 ** rng.uniform(4, 7)), rng.lognormal(0, 2)) for name in "abcdef"}
    limit = sum(each.n_bytes[Q5] for each in units.values()) + 1000

    def kl(names, kind):
        return units[names[0]].in_model.harm.times(4.0 ** (BITS[Q4] - BITS[kind]))

    def totals(kinds):
        pairs = list(zip(units.values(), kinds, strict=True))
        return sum(each.n_bytes[kind] for each, kind in pairs), sum(
            kl(each.names, kind).kl for each, kind in pairs
        )

    n_bytes, found = totals(fit_types(list(units.values()), [limit], 50, kl)[0][0])
    best = min(total for size, total in map(totals, itertools.product(BITS, repeat=6)) if size <= limit)
    assert n_bytes <= limit and found == pytest.approx(best, rel=0.005)


def test_a_type_that_does_more_harm_than_its_error_suggests_is_found_out():
    def kl(names, kind):
        return Harm(1.0 if kind == Q6 else 4.0 ** -BITS[kind])

    limit = unit("a", 1000, 1.0).n_bytes[Q6] + 10
    assert fit_types([unit("a", 1000, 1.0)], [limit], 0, kl) == ([[Q6]], 0)
    assert fit_types([unit("a", 1000, 1.0)], [limit], 10, kl) == ([[Q5]], 2)


@pytest.mark.parametrize(("n_units", "kind"), [(20, Q4), (200, Q5)])
def test_guesses_on_which_little_depends_take_no_runs(n_units, kind):
    units = [unit(str(index), 1000, 1.0) for index in range(n_units)]
    limit = sum(each.n_bytes[kind] for each in units) + 10
    assert fit_types(units, [limit], 300, None) == ([[kind] * n_units], 0)


def test_a_tensor_that_harms_the_first_token_gets_the_cheapest_type_that_does_not():
    at_first = {Q4: 0.02, Q5: 0.0, Q6: 0.05, Q8: 0.0}

    def harm(names, kind):
        return Harm(4.0 ** -BITS[kind], at_first[kind] if names == ("spiky",) else 0.0)

    def types(budget):
        spiky, other = unit("spiky", 1000, 1.0), unit("other", 1000, 1.0)
        spiky.in_model = Observation(Q4, spiky.errors[Q4], harm(spiky.names, Q4))
        return fit_types([spiky, other], [2 * other.n_bytes[Q5] + 10], budget, harm)[0][0]

    assert types(budget=20) == [Q5, Q5]
    # Without runs nothing is hoped for, and the harm is expected to fall with the error.
    assert types(budget=0) == [Q6, Q4]


def test_a_stray_token_counts_little_and_a_first_token_as_in_a_long_window():
    overview = SimpleNamespace(kl=np.full(200, 0.03), n_windows=2, kl_floor=0.0)
    stray, first = np.full((2, 200), 1e-4)
    stray[50] = first[100] = 0.05
    assert harm_of(stray, overview).kl < 0.4 * stray.mean()
    assert harm_of(first, overview) == pytest.approx((0.98e-4, 0.0501 / 2 / 255), rel=0.001)


def test_harm_is_carried_over_by_layer_and_a_layer_that_stands_out_is_split():
    names = NAMES[:40]
    on_probe = {(name,): Harm(1.0, 0.5) for name in names} | {("token_embd.weight",): Harm(np.inf)}
    truth = {name: 3.0 if name.startswith("blk.0.") else 1.0 for name in names} | {"blk.5.up.weight": 50.0}

    def measure(group):
        return Harm(sum(truth[name] for name in group))

    harms, n_runs = carried_over(on_probe, 13, measure)
    assert n_runs == 13 and harms == on_probe | {(name,): Harm(truth[name], 0.5) for name in names}
    assert carried_over(on_probe, 7, None) == (on_probe, 0)


def test_only_the_built_in_probe_gets_a_second_text_and_no_judge_reads_that():
    assert varied_probe(make_probe(passage="A text of the user's own.")) is None
    varied = varied_probe(make_probe())
    words = varied.text.split()
    # Then it is long enough even for a vocabulary that has every word.
    assert len(words) >= varied.tokens * varied.windows
    judging = " ".join(long_passage().split())
    assert not any(" ".join(words[at : at + 5]) in judging for at in range(len(words) - 4))


class ChattyUnit(Unit):
    def predicted(self, ggml_type, **options):
        # Only the solver asks about a type that is not chosen.
        if ggml_type == Q8:
            os.write(1, b"as HiGHS does on some problems")
        return super().predicted(ggml_type, **options)


def test_what_is_printed_while_solving_does_not_reach_standard_output(capfd):
    chatty = ChattyUnit(**vars(unit("a", 1000, 1.0)))
    assert fit_types([chatty], [chatty.n_bytes[Q5] + 10], 0, None) == ([[Q5]], 0)
    assert not capfd.readouterr().out
