import numpy as np
import pytest
from hypothesis import example, given, settings, strategies as st

from faultscope.engine import Measurement, Outcome, Probe, judge, probe_text
from faultscope.engine.client import Engine
from faultscope.engine.metrics.logits import Reference
from faultscope.faults import Fault, parse_fault_model
from faultscope.layout.bitmap import BitSet, Selection, select
from faultscope.layout.container import open_model
from faultscope.llamacpp.process import run_isolated
from tests.support import oracle

pytestmark = pytest.mark.fast


@settings(max_examples=60)
@example(94, 1e6, 20.0)
@given(st.integers(0, 1000), st.sampled_from([1e-3, 1.0, 30.0, 1e6]), st.sampled_from([1.0, 20.0]))
def test_scoring_whole_rows_or_changed_columns_equals_plain_float64(seed, size, sharpness):
    rng = np.random.default_rng(seed)
    clean = (sharpness * rng.standard_normal((9, 50)) - 100).astype(np.float32)
    tokens = rng.integers(0, 50, 9)
    columns = np.unique([clean[0].argmax(), tokens[2], rng.integers(50)])
    faulty = clean.copy()
    faulty[:, columns] += size * rng.standard_normal((9, len(columns)))
    nll, kl, changed = oracle.plain_scores(faulty, clean, tokens)
    reference = Reference(clean, tokens[1:])
    change = faulty[:, columns].astype(np.float64) - clean[:, columns]
    for scores in (reference.score(faulty), reference.score_columns(columns, change)):
        oracle.assert_close(scores.nll, nll)
        oracle.assert_close(scores.kl, kl)
        assert scores.top_changed.tolist() == changed.tolist()


def test_device_scoring_loses_no_digits_when_every_logit_rises_alike():
    rng = np.random.default_rng(0)
    clean = 5 * rng.standard_normal((9, 50), np.float32)
    tokens, faulty = rng.integers(0, 50, 9), clean + np.float32(1e6)
    scores = run_isolated(oracle.scored_on_device, faulty, Reference(clean, tokens[1:]))
    nll, kl, _ = oracle.plain_scores(faulty, clean, tokens)
    oracle.assert_close(scores.nll, nll)
    oracle.assert_close(scores.kl, kl)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_logit_that_is_not_finite_leaves_no_scores(value):
    clean = 60 * np.random.default_rng(0).standard_normal((4, 50), np.float32)
    faulty = clean.copy()
    faulty[3, clean[3].argmin()] = value
    assert Reference(clean, [1, 2, 3]).score(faulty) is None


def test_device_scoring_agrees_with_numpy(tiny):
    model, rng = open_model(tiny), np.random.default_rng(0)
    bits = BitSet(group.run for group in select(model, Selection(classes=("scale_exponent",))))
    norm = model.by_name["output_norm.weight"]
    faults = [Fault.of([bit]) for bit in bits.draw(n=25, rng=rng)] + [
        Fault.of([]),
        parse_fault_model(f"stuck0:{8 * norm.n_bytes}").strike(model, 8 * norm.byte_offset, rng=rng),
        parse_fault_model("stuck1:16").strike(model, 8 * model.head.byte_offset, rng=rng),
    ]
    with Engine(model, Probe(text=probe_text(None), tokens=24, windows=2), oracle.SETTINGS) as engine:
        pairs = engine.call(oracle.scored_both_ways, faults)
    for device, host in pairs:
        assert (device is None) == (host is None)
        if host is not None:
            oracle.assert_close(device.nll, host.nll)
            oracle.assert_close(device.kl, host.kl)
            assert device.top_changed.tolist() == host.top_changed.tolist()
            assert (device.identical, device.flat) == (host.identical, host.flat)
    assert pairs[-5][0].identical and pairs[-3][0].flat and pairs[-1][0] is None


@pytest.mark.parametrize(
    ("measured", "outcome"),
    [
        (Measurement(nll=3.0, kl_mean=0.0, identical=True), "masked"),
        (Measurement(nll=3.0, kl_mean=0.0, identical=True, retokenized=True), "degraded"),
        (Measurement(nll=3.0, kl_mean=0.01), "benign"),
        (Measurement(nll=3.69, kl_mean=0.011), "degraded"),
        (Measurement(nll=3.70, kl_mean=0.5), "collapsed"),
        (Measurement(nll=3.0, kl_mean=0.5, flat=True), "collapsed"),
        (Measurement(), "non_finite"),
        (Measurement(status="timeout"), "timeout"),
    ],
)
def test_outcomes_follow_their_definitions(measured, outcome):
    assert judge(measured, clean_nll=3.0, floor_kl=0.01) is Outcome(outcome)
