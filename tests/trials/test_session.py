"""`Session` against fresh loads of faulty copies, campaigns and `inject`."""

import gc

import numpy as np
import psutil
import pytest

import faultscope
from faultscope import EngineError, InputError, Session
from faultscope.faults import Fault
from faultscope.layout.container import open_model
from faultscope.llamacpp.process import Worker
from tests.support.models import build_model
from tests.support.oracle import SETTINGS, assert_close, fresh_logits, plain_scores


@pytest.fixture(scope="module")
def session(tiny):
    with Session(tiny, tokens=16, threads=1, gpu_layers=SETTINGS.gpu_layers, metrics="worst_token") as opened:
        yield opened


def header_bit(session, key, bit):
    return 8 * open_model(session.model.name).metadata[key].value_start + bit


@pytest.mark.fast
def test_logits_losses_and_trials_are_those_of_a_fresh_load(session, tiny, tmp_path):
    address = session.model.address
    faults = [
        [address("blk.0.attn_v.weight", 3, "d", 12)],
        [address("blk.1.ffn_up.weight", 9, "qs", 3), address("blk.0.ffn_up.weight", 1, "d", 15)],
        [address("token_embd.weight", 2 * 300, "d", 12)],
        [header_bit(session, "llama.attention.layer_norm_rms_epsilon", 26)],
    ]
    trials = session.measure(faults)
    assert [trial.method for trial in trials] == ["replay", "replay", "head", "reload"]
    with Worker() as worker:
        clean, *fresh = (
            fresh_logits(open_model(tiny), Fault.of(bits), [session.tokens], SETTINGS, tmp_path, worker)[0]
            for bits in ([], *faults)
        )
    assert np.array_equal(session.logits(), clean)
    for bits, trial, logits in zip(faults, trials, fresh, strict=True):
        losses, kl, _ = plain_scores(logits, clean, session.tokens)
        rise = losses - plain_scores(clean, clean, session.tokens)[0]
        assert np.array_equal(session.logits(bits), logits) and not np.array_equal(logits, clean)
        assert_close(session.losses(bits), losses)
        assert_close(
            np.array([trial.kl_mean, trial.ppl_ratio, trial.metrics["worst_token"]["loss_rise"]]),
            np.array([kl.mean(), np.exp(rise.mean()), rise.max()]),
        )
    assert trials[0].value_after / trials[0].value_before in (2.0**4, 2.0**-4)


def test_a_session_gives_a_campaigns_rows(session, tiny, tmp_path):
    faultscope.campaign_run(tiny, out=tmp_path / "run.db", trials=60, tokens=16, workers=1, defences=False)
    rows = list(faultscope.campaign_export(tmp_path / "run.db"))
    trials = session.measure(row.site for row in rows)
    for name in ("bits", "outcome", "ppl_ratio", "kl_mean", "floor_kl", "value_before"):
        assert [getattr(trial, name) for trial in trials] == [getattr(row, name) for row in rows]
    assert len({row.outcome for row in rows}) >= 4


def test_it_outlives_faults_that_stop_llama_cpp_and_a_killed_worker(session):
    clean = session.logits()
    no_heads = header_bit(session, "llama.attention.head_count_kv", 0)
    too_deep = header_bit(session, "llama.block_count", 20)
    outcomes = [trial.outcome for trial in session.measure([0, no_heads, too_deep, []])]
    assert outcomes[0] == "rejected" and "crashed" in outcomes and outcomes[-1] == "masked"
    with pytest.raises(EngineError, match="no output"):
        session.logits(0)
    psutil.Process(session._runner.engine.pid).kill()
    assert np.array_equal(session.logits(), clean)


def test_generation_is_greedy_and_shows_the_fault(session):
    ruinous = session.model.bits(tensor="output_norm.weight", only="float_sign")[:]
    clean, faulty = session.generate("ab", tokens=3), session.generate("ab", ruinous, tokens=3)
    assert len(clean.tokens) == 3 and faulty.tokens[0] != clean.tokens[0]
    assert session.generate("ab", tokens=3) == clean


def test_a_named_fault_model_strikes_at_each_given_bit(session):
    site = session.model.address("blk.0.ffn_up.weight", 0, "qs", 0)
    assert session.measure([site], fault="burst:3")[0].bits == [site, site + 1, site + 2]


@pytest.mark.parametrize(
    ("faults", "words"),
    [
        (5, "`faults` takes a list"),
        ([1.5], "`faults` takes"),
        ([-1], "outside"),
        ([[7, 7]], "twice"),
        (["seven"], "no bit address"),
        (iter([None, 2.5]), "`fault` takes"),
    ],
)
def test_faults_of_the_wrong_kind_are_refused(session, faults, words):
    with pytest.raises(InputError, match=words):
        session.measure(faults)


def test_a_short_text_is_used_whole_whether_file_or_string_unless_tokens_are_asked_for(tiny, tmp_path):
    (tmp_path / "short.txt").write_bytes(b"abc de\r\n")
    with Session(tiny, text=tmp_path / "short.txt") as from_file, Session(tiny, passage="abc de") as given:
        # BOS, the space that the tokenizer puts first, and a token for each character.
        assert len(from_file.tokens) == 8 and from_file.baseline.nll == given.baseline.nll
    with pytest.raises(InputError, match="closed"):
        given.logits()
    with pytest.raises(InputError, match=r"has 8 tokens, and 128 are needed\. Give a longer `text`"):
        Session(tiny, passage="abc de", tokens=128)


def test_a_session_that_is_dropped_ends_its_worker(tiny):
    session = Session(tiny, tokens=4)
    pid = session._runner.engine.pid
    del session
    gc.collect()
    assert not psutil.pid_exists(pid)


def test_few_fresh_code_flips_are_degraded_at_any_depth(tmp_path):
    with Session(build_model(tmp_path / "deep.gguf", layers=6), tokens=32, threads=1) as deep:
        floors = list(deep.noise_floor.kl_by_depth.values())
        assert floors == sorted(floors, reverse=True) and floors[-1] < floors[0]
        for layer in range(6):
            trials = deep.measure(deep.model.bits(layer=layer, only="payload").sample(60))
            assert sum(trial.outcome == "degraded" for trial in trials) <= 6
        scales = deep.measure(deep.model.bits(only="scale_sign", layer="0-5").sample(40))
        assert sum(trial.outcome == "degraded" for trial in scales) >= 20


def test_after_ctrl_c_each_fault_still_gets_its_own_result(session, monkeypatch):
    faults = [[], session.model.bits(tensor="output_norm.weight", only="float_sign")[:]]
    before = session.measure(faults)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("multiprocessing.connection.Connection.poll", interrupt)
        session.measure(faults[1:])
    assert session.measure(faults) == before and before[0].outcome != before[1].outcome
