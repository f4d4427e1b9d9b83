"""The routes that `risk` finds in a graph, held against what flips really do there."""

import pytest

import faultscope
from faultscope.layout.bitmap import BitMap, role_of
from faultscope.layout.bitmap.roles import unread_tensors
from faultscope.layout.container import open_model
from faultscope.llamacpp.process import Worker
from faultscope.llamacpp.settings import Settings
from tests.support import graphs, oracle
from tests.support.architectures import CAUSAL, build_architecture


@pytest.fixture(scope="module")
def worker():
    with Worker() as worker:
        yield worker


@pytest.mark.parametrize("name", [name for name in CAUSAL if name not in ("qwen35", "qwen3moe-array")])
def test_only_tensors_that_are_never_read_have_no_risk(name, worker, tmp_path):
    path = build_architecture(tmp_path / "m.gguf", name)
    least, fallbacks = worker.call(graphs.least_probabilities, path, oracle.SETTINGS)
    assert {tensor for tensor in least if not least[tensor] > 1e-9} == unread_tensors(open_model(path))
    traced = {"attn_k_b", "attn_v_b", "attn_v", "attn_output", "ffn_up_exps", "ffn_gate_up_exps", "ssm_out"}
    assert traced.isdisjoint(map(role_of, fallbacks))
    assert ("blk.0.ssm_a" in fallbacks) == ("blk.0.ssm_a" in least)


@pytest.mark.parametrize(
    ("name", "settings", "windows"),
    [
        *((name, oracle.SETTINGS, 1) for name in ("gptneox", "gpt-oss", "deepseek2", "gemma4", "gemma4-moe")),
        ("granitehybrid", oracle.SETTINGS, 2),
        ("gemma4", Settings(threads=1, flash_attention=True), 1),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_top_exponent_moves_the_stream_as_far_as_expected(name, settings, windows, worker, tmp_path):
    """Such a flip makes a scale 65,536 times too large, so a norm that was missed would show at once."""
    path = build_architecture(tmp_path / "m.gguf", name)
    ratios = worker.call(graphs.expected_over_measured_moves, path, settings, 4, windows)
    assert len(ratios) >= 4
    assert {role: ratio for role, ratio in ratios.items() if not 1 / 3 < ratio < 3} == {}


@pytest.mark.parametrize("name", ["llama", "deepseek2", "gemma4-moe"])
def test_a_low_exponent_moves_the_stream_as_far_as_expected(name, worker, tmp_path):
    """Here nothing saturates, so each gain along the way counts."""
    path = build_architecture(tmp_path / "m.gguf", name)
    ratios = worker.call(graphs.expected_over_measured_moves, path, oracle.SETTINGS, 1)
    assert len(ratios) >= 7
    assert {role: ratio for role, ratio in ratios.items() if not 1 / 4 < ratio < 4} == {}


def test_a_decay_that_becomes_nan_is_predicted_and_its_fallback_is_noted(tmp_path):
    path = build_architecture(tmp_path / "m.gguf", "mamba2")
    bitmap = BitMap(open_model(path))
    bits = [bitmap.address("blk.0.ssm_a", head, "value", 30) for head in range(8)]
    # Between 1 and 2, that bit makes a float32 infinite or NaN.
    bit = next(bit for bit in bits if 1 < abs(bitmap.locate(bit, with_value=True).value) < 2)
    assert faultscope.inject(path, bits=[bit], tokens=24, threads=1).outcome == "non_finite"
    risk = faultscope.predict_risk(path, bits=bit, passage="A short passage is used whole.", threads=1)
    assert risk.probabilities[0] > 0.8
    assert any("fallback" in note and "ssm_a" in note for note in risk.notes)


def test_clamped_experts_are_not_expected_to_overflow(worker, tmp_path):
    """The top bit of an MXFP4 scale multiplies it by 2 to the 128th, and the clamp still holds it."""
    path = build_architecture(tmp_path / "m.gguf", "gpt-oss")
    ratios = worker.call(graphs.expected_over_measured_moves, path, oracle.SETTINGS, 7)
    assert 1 / 3 < ratios["ffn_up_exps"] < 3 and 1 / 3 < ratios["ffn_gate_exps"] < 3
