"""The activation and cache populations, without a model."""

import numpy as np
import pytest

from faultscope.campaign.design.populations.running import RunningExtent, RunningValues
from faultscope.campaign.design.sampler import draws
from faultscope.campaign.design.stopping import StoppingRule
from faultscope.campaign.spec import make_spec
from faultscope.faults.running_sites import Cache, Product, Sites, bit_in_row

pytestmark = pytest.mark.fast

LAYERS = range(3)
SITES = Sites(
    "made up",
    len(LAYERS),
    tuple(
        Product(f"blk.{n}.{role}.weight", size, 1)
        for n in LAYERS
        for role, size in (("attn_v", 64), ("ffn_up", 256))
    ),
    tuple(
        Cache(f"cache_{role[0]}_l{n}", role, n, kind, 32, 32, False)
        for n in LAYERS
        for role, kind in (("key", "Q5_1"), ("value", "F16"))
    ),
)


def population(at, lengths, *, in_items=False, **options):
    found = RunningValues(make_spec({"models": "m.gguf", "faults": {"at": at}}, options))
    return found, found.design_of(RunningExtent(SITES, lengths, in_items))


@pytest.mark.parametrize("by", [None, "role"])
def test_every_stored_bit_is_drawn_once_at_every_step_that_it_is_cached(by):
    found, design = population("kv", [2, 3], in_items=True, by=by, **{"faults.layers": 1})
    with found.striker(None, design, None) as drawn:
        order = list(StoppingRule(design.cells).grouped_draws(0) if by else found.draws(design.cells))
        faults = [drawn(draw, 0).fault for draw in order]
    types = {"key": "Q5_1", "value": "F16"}
    struck = [(f.item, f.position, f.step, f.part, bit_in_row(types[f.part], f)[0]) for f in faults]
    moments = [(0, 0, 1), (1, 0, 1), (1, 0, 2), (1, 1, 2)]
    bits = [("key", bit) for bit in range(8 * 24)] + [("value", bit) for bit in range(32 * 16)]
    assert sorted(struck) == [(*moment, *bit) for moment in moments for bit in bits]
    for draw, fault in zip(order, faults, strict=True):
        cell, meaning = design.cells[draw.cell], bit_in_row(types[fault.part], fault)[1]
        assert (cell.role, cell.bit_class, cell.rank) == (fault.part, meaning.bit_class, meaning.rank)


def fails(place):
    """The top exponent bit fails early in the text. One layer also fails where no guess expects it."""
    top = place.field_bit == (30 if place.role in ("attn_v", "ffn_up") else 14)
    return (top and place.position < 4) or (place.layer == 2 and place.field_bit == 3 and place.position == 0)


# Of 8 positions, 4 are early and 1 is first. Of the 28 pairs of a position and a step, 22 and 7 are.
TRUTHS = {
    "activation": (4 + 1 / 3) / 8 / 32,
    "kv": ((2 + 32) * 22 + (2 + 32 + 32) * 7 / 3) / 28 / (192 + 512),
}


@pytest.mark.parametrize("at", TRUTHS)
@pytest.mark.parametrize(("trials", "precision"), [(100, None), (1000, 0.8)])
def test_intervals_cover_the_truth(at, trials, precision):
    (found, design), rates = population(at, [8], precision=precision), []
    with found.striker(None, design, None) as drawn:
        for seed in range(100):
            rule, order = StoppingRule(design.cells), draws(design.cells, seed=seed, stratified=True)
            rule.aim(limit=trials, precision=precision)
            while not rule.done:
                draw = next(order)
                rule.add(draw.cell, draw.cut, hard=fails(drawn(draw, 0).place))
            rates.append(rule.hard_rate())
    truth, estimates = TRUTHS[at], [rate.estimate for rate in rates]
    assert np.mean([rate.low <= truth <= rate.high for rate in rates]) >= 0.93
    assert np.mean(estimates) == pytest.approx(truth, abs=3 * np.std(estimates) / 10)
    if precision:
        assert all(rate.has_precision(precision) and rate.trials < trials for rate in rates)
    else:
        assert np.median([rate.high - rate.low for rate in rates]) < 0.2
