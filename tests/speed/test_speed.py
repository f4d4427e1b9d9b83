import shutil

import numpy as np
import pytest
from scipy import stats

from faultscope.layout.inspect import inspect
from faultscope.llamacpp.process import Worker
from faultscope.report.bench import bench_lines
from faultscope.speed import timing
from faultscope.speed.bench import bench
from faultscope.speed.comparison import speed_ratio
from faultscope.speed.meters import memory_bytes_per_s
from tests.support.models import build_model

QUICK = {"rounds": 2, "prompt_tokens": 8, "decode_tokens": 4}


@pytest.fixture(scope="module")
def pair(tiny, tmp_path_factory):
    wider = build_model(tmp_path_factory.mktemp("speed") / "wider.gguf", quant="Q8_0")
    return bench([tiny, wider], **QUICK, threads=1)


@pytest.mark.fast
def test_the_interval_is_students_on_paired_logarithms():
    speeds, first = [30.0, 33.0, 15.5, 31.0], [20.0, 21.0, 10.0, 22.0]
    ratio = speed_ratio(speeds, first)
    expected = np.exp(stats.ttest_rel(np.log(speeds), np.log(first)).confidence_interval(0.99))
    assert (ratio.low, ratio.high) == pytest.approx(tuple(expected))
    assert (ratio.verdict, speed_ratio(first, speeds).verdict) == ("faster", "slower")


@pytest.mark.parametrize(
    ("truth", "verdict"), [(1.0, "no difference"), (1.01, "no difference"), (1.2, "faster")]
)
def test_verdicts_hold_on_a_machine_that_drifts(truth, verdict):
    rng = np.random.default_rng(0)
    runs = np.exp(rng.normal(0, 0.3, (1000, 1, 8)) + rng.normal(0, 0.03, (1000, 2, 8)))
    ratios = [speed_ratio(truth * ours, theirs) for ours, theirs in runs]
    assert np.mean([ratio.low <= truth <= ratio.high for ratio in ratios]) >= 0.98
    assert np.mean([ratio.verdict == verdict for ratio in ratios]) >= 0.99


@pytest.mark.fast
def test_the_figures_follow_from_the_seconds(tiny, tmp_path, monkeypatch):
    """A clock of known readings: the first file takes 1 s and 4 s a round to decode, the second half that."""
    decode_s = {tiny.name: iter([1.0, 4.0]), "copy.gguf": iter([0.5, 2.0])}

    def call(worker, function, *arguments, timeout_s=None):
        if function is timing.time_round:
            seconds = next(decode_s[arguments[0].files[0].file_name])
            return timing.Round(timing.Load(0.25, 0), 0.1, seconds, 8.0, {}, {}, 0.0, 1000)
        answers = {timing.time_cold_load: timing.Load(3.0, 10**9), memory_bytes_per_s: 1e6}
        return (answers | {timing.running_device: ("CPU", "a device")}).get(function, {})

    monkeypatch.setattr(Worker, "call", call)
    first, second = bench([tiny, shutil.copy(tiny, tmp_path / "copy.gguf")], **QUICK, threads=1).models
    assert (first.decode_samples, first.decode_ratio) == ([4.0, 1.0], None)
    assert (first.decode_tokens_per_s, first.prompt_tokens_per_s) == pytest.approx((2, 80))
    assert (second.decode_ratio.estimate, second.prompt_ratio.estimate) == pytest.approx((2, 1))
    assert (first.cold_load_s, first.warm_load_s, first.joules_per_token) == (3.0, 0.25, 2.0)
    # Five norms, a Q8_0 head and two layers of Q4_0, and the cache.
    streamed = 5 * 64 * 4 + 320 * 64 * 34 // 32 + 2 * (4 * 64 * 64 + 3 * 64 * 128) * 18 // 32 + 1000
    assert first.streamed_bytes_per_token == streamed
    assert first.bandwidth_share == pytest.approx(2 * streamed / 1e6)


def test_a_sweep_doubles_the_threads_up_to_those_of_the_main_run(tmp_path):
    path = build_model(tmp_path / "shallow.gguf", layers=1)
    (model,) = bench(path, rounds=2, prompt_tokens=1, decode_tokens=1, threads=2, sweep=True).models
    assert [point.threads for point in model.sweep] == [1, 2]
    assert model.sweep[-1].decode_tokens_per_s == model.decode_tokens_per_s


def test_a_gap_is_traced_to_the_matrices_whose_types_differ(pair):
    first, second = pair.models
    assert pair.backend == "CPU"
    assert {time.type: time.tensors for time in first.by_type} == {"Q4_0": 14, "Q8_0": 1}
    roles = {"attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_gate", "ffn_down"}
    assert {(g.role, g.first_type, g.type, g.tensors) for g in second.gaps} == {
        (r, "Q4_0", "Q8_0", 2) for r in roles
    }
    assert first.gaps == []
    assert any("Q4_0 -> Q8_0" in line for line in bench_lines(pair))


def test_only_active_experts_and_the_cache_at_depth_are_streamed(cli, tmp_path):
    path = build_model(tmp_path / "mixture.gguf", experts=4)
    options = ("--rounds", 2, "--prompt-tokens", 4, "--decode-tokens", 2, "--depth", 600, "--threads", 1)
    (model,) = cli("bench", path, *options, "--json").json["models"]
    # Two layers hold a key and a value of 64 half floats for each token, and llama.cpp its position.
    assert model["kv_bytes_per_token"] == pytest.approx(600 * 2 * 2 * 64 * 2, rel=0.03)
    weights = inspect(path).streamed_bytes_per_token
    assert model["streamed_bytes_per_token"] == weights + model["kv_bytes_per_token"]
    q4_0 = next(time for time in model["by_type"] if time["type"] == "Q4_0")
    assert q4_0["streamed_bytes"] == 2 * (4 * 64 * 64 + 2 * 3 * 64 * 128) * 18 // 32


@pytest.mark.real
def test_every_matrix_of_a_real_model_is_timed(real):
    path = real("smollm2-135m", "Q4_0")
    (model,) = bench(path, **QUICK, threads=1).models
    assert {time.type: time.tensors for time in model.by_type} == {"Q4_0": 210, "Q8_0": 1}
    norms = inspect(path).type_bytes["F32"]
    assert sum(time.streamed_bytes for time in model.by_type) == model.streamed_bytes_per_token - norms


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--rounds", 1], "--rounds"),
        (["--decode-tokens", 0], "--decode-tokens"),
        (["--depth", -1], "--depth"),
        (["--depth", 500], "512 positions"),
    ],
)
def test_a_workload_that_cannot_run_is_refused(cli, tmp_path, options, words):
    ran = cli("bench", build_model(tmp_path / "gpt2.gguf", arch="gpt2"), *options)
    assert ran.status == 2
    assert words in ran.err


def test_a_file_that_llama_cpp_refuses_is_named(cli, tiny, tmp_path):
    ran = cli("bench", tiny, build_model(tmp_path / "odd.gguf", arch="unheard_of"), "--threads", 1)
    assert ran.status == 2
    assert "odd.gguf can't be run" in ran.err
