"""The census of the head gives the engine's own verdicts, in numpy and in ggml's operations.

The second run on ggml's CPU back end, or on a GPU when FAULTSCOPE_TEST_GPU_LAYERS is set.
"""

from functools import partial

import gguf
import numpy as np
import pytest

from faultscope.campaign.design.shuffle import lottery, shuffled
from faultscope.campaign.run.census.numbers import families
from faultscope.layout.quants import LIVE_TYPES
from faultscope.llamacpp.codec import can_decode, decode
from faultscope.llamacpp.process import Worker
from tests.support.architectures import CAUSAL, build_architecture
from tests.support.every_flip import (
    arithmetic_by_default,
    census_and_engine,
    census_failures,
    obstacle_of,
    whole_census_both_ways,
)
from tests.support.models import build_model
from tests.support.oracle import SETTINGS
from tests.support.rewrite import rewrite

QUANTIZED = [kind for kind in LIVE_TYPES if kind.quantized and kind.name not in ("Q8_1", "Q8_K")]
WIDE = {"width": 256, "ffn": 32, "layers": 1}
HEADS = {
    "tied": {},
    "untied": {"tied": False, "head_quant": "Q4_0"},
    "soft cap": {"arch": "gemma2", "metadata": {"gemma2.final_logit_softcapping": 20.0}},
    "bias": {"arch": "qwen2", "tied": False},
    "scaled": {"metadata": {"llama.logit_scale": 2.0}, "head_quant": "IQ4_NL"},
    "Q6_K": {"head_quant": "Q6_K", **WIDE},
    "Q4_K": {"head_quant": "Q4_K", "tied": False, **WIDE},
    "Q4_1": {"head_quant": "Q4_1", "tied": False},
    "F16": {"head_quant": "F16", "tied": False},
    "BF16 under a cap": {"arch": "gemma2", "head_quant": "BF16"},
    "F32": {"head_quant": "F32"},
}


@pytest.fixture(scope="module")
def worker():
    with Worker() as started:
        yield started


def sharpened(tensors, *, bias):
    """Large logits and a few outlying inputs, as in a trained model, so that every class of bit can fail."""
    gains, kind = tensors["output_norm.weight"]
    tensors["output_norm.weight"] = (
        gains * np.where(np.arange(len(gains)) % 16, 1, 20).astype(np.float32),
        kind,
    )
    if bias:
        values = np.random.default_rng(0).normal(0, 8, 320).astype(np.float32)
        tensors["output.bias"] = (values, gguf.GGMLQuantizationType.F32)
    return tensors


def model_with(name, folder):
    built = build_model(folder / "built.gguf", **HEADS[name])
    return rewrite(built, folder / "m.gguf", tensors=lambda found: sharpened(found, bias=name == "bias"))


@pytest.mark.parametrize("name", HEADS)
def test_the_census_agrees_with_the_engine_on_every_bit_of_some_rows(name, worker, tmp_path):
    windows = 2 if name == "untied" else 1
    n_flips, engines, both_ways = worker.call(census_and_engine, model_with(name, tmp_path), 1000, windows)
    assert n_flips >= 1000 and len(engines) >= 3
    for hard, doubtful in both_ways:
        assert len(doubtful) <= n_flips / 100
        assert hard == engines - doubtful


@pytest.mark.parametrize("name", HEADS)
def test_the_device_and_the_host_agree_on_a_whole_head_in_uneven_chunks_and_pieces(name, worker, tmp_path):
    host, device = worker.call(whole_census_both_ways, model_with(name, tmp_path), 60_000, 20_000)
    (hard, survived, doubtful), (device_hard, device_survived, device_doubtful) = host, device
    assert min(len(hard), len(survived)) > 500
    in_doubt = doubtful | device_doubtful
    assert hard - in_doubt == device_hard - in_doubt
    # A flip at the very edge of a bound, or of the doubt, may fall on either side of it.
    assert len(survived ^ device_survived) <= len(survived) / 1000
    assert len(doubtful ^ device_doubtful) <= 2 + len(doubtful) / 10


def test_a_kernel_that_rounds_coarsely_leaves_more_flips_to_the_engine_and_no_wrong_verdict(worker, tmp_path):
    path = model_with("untied", tmp_path)
    _, engines, both_ways = worker.call(census_and_engine, path, 6000, 1, 3e-3)
    for hard, doubtful in both_ways:
        assert doubtful and hard == engines - doubtful
    assert worker.call(partial(obstacle_of, input_error=0.02), path, 12) == "head_logits"


def test_a_kernel_that_sums_in_half_precision_gets_no_census(worker, tmp_path):
    path = model_with("F16", tmp_path)
    assert worker.call(obstacle_of, path, 12) is None
    assert worker.call(partial(obstacle_of, sums_in_half=True), path, 12) == "head_logits"
    # Past 16 tokens CUDA really does.
    assert worker.call(obstacle_of, path, 32) == ("head_logits" if SETTINGS.gpu_layers else None)


@pytest.mark.parametrize(("memory_left", "taken"), [(True, "DeviceArithmetic"), (False, "HostArithmetic")])
def test_a_gpu_takes_the_census_unless_it_lacks_the_memory(memory_left, taken, worker, tiny):
    assert worker.call(arithmetic_by_default, tiny, memory_left) == taken


@pytest.mark.parametrize("name", CAUSAL)
def test_the_census_reproduces_the_logits_of_each_architecture(name, worker, tmp_path):
    n_failures = worker.call(census_failures, build_architecture(tmp_path / "m.gguf", name))
    if n_failures is None:
        pytest.skip("its graph is split between the GPU and the CPU, so it has no replay")
    assert n_failures > 100


@pytest.mark.parametrize("kind", QUANTIZED, ids=lambda kind: kind.name)
def test_each_flip_moves_the_weights_by_a_step_along_its_numbers_direction(kind):
    assert can_decode(kind)
    layout, rng = kind.layout, np.random.default_rng(0)
    block = rng.integers(256, size=(1, layout.n_bytes), dtype=np.uint8)
    for position, bit in enumerate(layout.bits):
        if (
            bit.number.float_format
            and position == bit.number.positions[bit.number.float_format.mantissa_bits + 1]
        ):
            block[0, position // 8] &= ~np.uint8(1 << position % 8)
    clean, seen = decode(kind, block)[0], []
    for family in families(kind):
        numbers = np.arange(len(family.positions))
        codes, directions = family.codes(block, 0 * numbers, numbers), family.directions(block)[0]
        for rank in range(family.n_bits):
            steps = family.levels(codes ^ np.uint32(1 << rank)) - family.levels(codes)
            positions = family.positions[:, rank]
            faulty = block.repeat(len(numbers), axis=0)
            faulty[numbers, positions // 8] ^= (1 << positions % 8).astype(np.uint8)
            actual, expected = decode(kind, faulty) - clean, np.zeros((len(numbers), len(clean)), np.float32)
            expected[numbers[:, None], family.reach] = steps[:, None] * directions
            finite = np.isfinite(actual).all(axis=1)
            assert finite.tolist() == np.isfinite(expected).all(axis=1).tolist()
            largest = np.abs([*clean, *actual[finite].ravel()]).max()
            np.testing.assert_allclose(expected[finite], actual[finite], atol=1e-4 * largest)
            seen += positions.tolist()
    assert sorted(seen) == list(range(len(layout.bits)))


@pytest.mark.parametrize("population", [1, 2, 5, 64, 1000])
def test_a_shuffle_holds_every_item_once_however_it_is_cut(population):
    pieces = [shuffled(population, first, 7, "key") for first in range(0, population, 7)]
    assert sorted(np.concatenate(pieces).tolist()) == list(range(population))


def test_a_shuffle_and_a_lottery_favour_no_item():
    firsts = np.concatenate([shuffled(40, 0, 5, seed) for seed in range(800)])
    winners = np.concatenate([lottery(np.arange(40) * 272, 5, seed) // 272 for seed in range(800)])
    for drawn in (firsts, winners):
        # Chi-squared with 39 degrees of freedom passes 73 once in a thousand.
        assert ((np.bincount(drawn, minlength=40) - 100) ** 2 / 100).sum() < 73
