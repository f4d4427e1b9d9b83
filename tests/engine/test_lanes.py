"""Faults in lanes, held against single trials, which are held against fresh loads."""

import math
import os
import re

import msgspec
import numpy as np
import pytest

from faultscope.base.errors import InputError
from faultscope.engine import Probe, Settings, judge, probe_text
from faultscope.engine.client import Engine
from faultscope.engine.lanes.plan import NoLanesError
from faultscope.engine.lanes.width import lane_width
from faultscope.engine.running.sites import find_sites
from faultscope.engine.types import log_ppl_ratio
from faultscope.faults import Fault
from faultscope.faults.running import ActivationFault, CacheFault
from faultscope.faults.running_space import FaultSpace, Narrowing
from faultscope.layout.bitmap import BitMap, BitSet, Selection, select
from faultscope.layout.container import open_model
from tests.support import flawed_lanes as flawed
from tests.support.architectures import CAUSAL, build_architecture
from tests.support.models import build_model
from tests.support.oracle import SETTINGS

N_TOKENS = 24
RECURRENT = {"qwen35", "qwen35-mtp", "qwen35moe", "lfm2", "mamba2", "granitehybrid"}


def engine_of(path, lanes=5, *, tokens=N_TOKENS, windows=1, **settings):
    probe = Probe(text=probe_text(None), tokens=tokens, windows=windows)
    return Engine(open_model(path), probe, msgspec.structs.replace(SETTINGS, lanes=lanes, **settings))


def weight_faults(model, n, seed=0, classes=("scale_exponent", "float_exponent")):
    layers = tuple(range(model.hyperparameter("block_count")))
    bits = BitSet(group.run for group in select(model, Selection(layers=layers, classes=classes)))
    return [Fault.of([bit]) for bit in bits.draw(n=n, rng=np.random.default_rng(seed))]


def running_faults(engine, where, n, bits=()):
    lengths = [engine.probe.tokens] * engine.probe.windows
    space = FaultSpace(engine.call(find_sites), where, lengths, Selection(field_bits=bits), Narrowing())
    return [space.fault_at(int(place)) for place in np.random.default_rng(0).integers(space.size, size=n)]


def nan_fault(model, layer=0):
    """It sets every bit of a layer's first norm. A lone NaN can be lost when activations are rounded."""
    tensor = next(t for t in model.tensors if t.name.startswith(f"blk.{layer}.") and "norm.weight" in t.name)
    stored = np.frombuffer(model.read(tensor.byte_offset, tensor.n_bytes), np.uint8)
    return Fault.of(8 * tensor.byte_offset + np.flatnonzero(np.unpackbits(~stored, bitorder="little")))


def timeless(measurements):
    return [msgspec.json.encode(msgspec.structs.replace(each, seconds=0)) for each in measurements]


def assert_like_single_trials(engine, faults, *, at_least=0.6):
    """Returns the measurements of those that took a lane."""
    in_lanes, clean_nll = engine.measure_in_lanes(faults), engine.baseline.nll
    pairs = [
        (lane, engine.measure(fault), fault) for fault, lane in zip(faults, in_lanes, strict=True) if lane
    ]
    assert len(pairs) >= at_least * len(faults)
    for lane, single, fault in pairs:
        rises = [log_ppl_ratio(each, clean_nll) for each in (lane, single)]
        # A GPU picks its kernels by the batch's size. So may a CPU, where a single trial splits the probe.
        other_kernels = SETTINGS.gpu_layers or single.clean_nll not in (
            None,
            pytest.approx(clean_nll, abs=1e-7),
        )
        bound = 0.05 if other_kernels else 1e-6
        if not any(rise is not None and abs(rise - math.log(2)) < bound for rise in rises):
            verdicts = [judge(each, clean_nll=clean_nll, floor_kl=0).hard for each in (lane, single)]
            assert verdicts[0] == verdicts[1], fault
        if None not in rises:
            assert rises[0] == pytest.approx(rises[1], rel=bound, abs=bound), fault
            assert lane.kl_mean == pytest.approx(single.kl_mean, rel=bound, abs=bound), fault
        assert lane.depth == single.depth
        assert lane.clean_nll == pytest.approx(single.clean_nll or clean_nll, rel=bound / 5)
        places = [[(s.tensor, s.position, s.element, s.bit) for s in each.strikes] for each in (lane, single)]
        assert places[0] == places[1]
    return [lane for lane, _, _ in pairs]


@pytest.mark.parametrize("name", CAUSAL)
def test_every_architecture_gives_the_verdicts_of_single_trials_with_a_nan_beside_them(name, tmp_path):
    with engine_of(build_architecture(tmp_path / "model.gguf", name)) as engine:
        faults, nan = weight_faults(engine.model, 40), nan_fault(engine.model)
        if name in RECURRENT:
            assert engine.baseline.lanes == 1
            assert "can't take lanes" in engine.baseline.notes[-1]
            assert timeless(engine.measure_all(faults[:3])) == timeless(map(engine.measure, faults[:3]))
            return
        assert (engine.baseline.lanes, engine.baseline.notes) == (5, [])
        faults += running_faults(engine, "activation", 10, bits=(24, 27, 30))
        faults += running_faults(engine, "kv", 6, bits=(13, 14))
        measured = assert_like_single_trials(engine, [*faults, nan])
        assert measured[-1].nll is None
        assert sum(not each.identical for each in measured) > 20
        beside = engine.measure_all([each for fault in faults[:12] for each in (fault, nan)])
        assert timeless(beside[::2]) == timeless(engine.measure_all(faults[:12]))


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ({}, {"repack": False}),
        ({"arch": "gpt2", "quant": "F16", "head_quant": "F16"}, {}),
        ({"arch": "qwen2", "width": 256, "ffn": 256, "quant": "Q4_K", "head_quant": "Q6_K"}, {}),
        ({"arch": "gemma2", "vocabulary": 321}, {"kv_type": "f32"}),
        ({"experts": 4}, {}),
        ({"width": 128}, {"kv_type": "q8_0"}),
        ({"width": 128}, {"flash_attention": True}),
        ({"layers": 3}, {"windows": 3}),
    ],
    ids=str,
)
def test_a_lanes_result_depends_on_neither_its_place_nor_its_neighbours(recipe, settings, tmp_path):
    with engine_of(build_model(tmp_path / "model.gguf", **recipe), 7, tokens=25, **settings) as engine:
        faults = [*weight_faults(engine.model, 30), nan_fault(engine.model), nan_fault(engine.model, 1)]
        faults += running_faults(engine, "activation", 12) + running_faults(engine, "kv", 12)
        assert_like_single_trials(engine, faults)
        together = timeless(engine.measure_all(faults))
        order = np.random.default_rng(1).permutation(len(faults))
        assert timeless(engine.measure_all([faults[i] for i in order])) == [together[i] for i in order]
        assert timeless(engine.measure_all([fault])[0] for fault in faults) == together
        assert len(set(timeless(engine.measure_all(faults[:1] * 7)))) == 1


@pytest.mark.parametrize("tokens", [14, 16])
def test_overflows_give_one_result_in_every_lane(tmp_path, tokens):
    """A CPU's kernel for the last few columns treats them otherwise than the one for the rest."""
    with engine_of(build_model(tmp_path / "model.gguf", arch="qwen3"), 3, tokens=tokens) as engine:
        start = 8 * engine.model.by_name["blk.0.attn_norm.weight"].byte_offset
        for fault in (Fault.of([start + 32 * gain + 30]) for gain in range(24)):
            assert len(set(timeless(engine.measure_in_lanes([fault] * 3)))) == 1


@pytest.mark.skipif(SETTINGS.gpu_layers, reason="a GPU's kernels round by the batch's size")
def test_where_kernels_round_alike_lanes_give_the_figures_of_single_trials(tmp_path):
    with engine_of(build_model(tmp_path / "model.gguf", layers=3), repack=False) as engine:
        faults = weight_faults(engine.model, 60, classes=()) + running_faults(engine, "activation", 30)
        faults += running_faults(engine, "kv", 30)
        lanes, singles = engine.measure_all(faults), list(map(engine.measure, faults))
    assert {each.identical for each in lanes} == {True, False}
    for lane, single in zip(lanes, singles, strict=True):
        assert (lane.identical, lane.top1_changed) == (single.identical, single.top1_changed)
        assert (lane.nll, lane.kl_mean) == pytest.approx((single.nll, single.kl_mean), rel=1e-5, abs=1e-6)
        assert msgspec.json.encode(lane.strikes) == msgspec.json.encode(single.strikes)


@pytest.mark.fast
def test_a_fault_that_changes_nothing_gives_the_clean_lane(tiny):
    with engine_of(tiny) as engine:
        stuck = [
            ActivationFault("blk.0.ffn_up.weight", 3, 5, 31, model=kind) for kind in ("stuck0", "stuck1")
        ]
        measured = engine.measure_in_lanes(stuck)
    assert sorted(each.identical for each in measured) == [False, True]
    assert all((each.nll == each.clean_nll) == each.identical for each in measured)


def test_a_nan_in_the_cache_is_a_single_trial(tiny):
    with engine_of(tiny) as engine:
        assert engine.measure_in_lanes([CacheFault("value", 0, 2, 5, 7, 9, model="stuck1:6")]) == [None]


@pytest.mark.parametrize(
    ("tensor", "is_logit"), [("blk.1.attn_q.weight", False), ("token_embd.weight", True)]
)
def test_an_activation_beyond_half_precision_is_a_single_trial_unless_it_is_a_logit(tiny, tensor, is_logit):
    with engine_of(tiny) as engine:
        faults = [ActivationFault(tensor, 20, element, bit) for element in range(6) for bit in (20, 30)]
        huge = [not abs(engine.measure(fault).value_after) < 1e5 for fault in faults]
        single = [measured is None for measured in engine.measure_in_lanes(faults)]
    assert any(huge) and single == [each and not is_logit for each in huge]


def test_a_nan_that_would_reach_earlier_tokens_is_a_single_trial(tmp_path):
    with engine_of(build_model(tmp_path / "model.gguf", quant="F16", head_quant="F16")) as engine:
        first, last = (CacheFault("value", layer, 2, 9, 7, 9, model="stuck1:6") for layer in (0, 1))
        spreading, contained = engine.call(flawed.measured_despite_overflows, [first, last])
    assert spreading is None and contained.nll is None


def test_logits_that_all_shift_far_are_scored_in_a_single_trial(tiny):
    with engine_of(tiny, 1) as engine:
        faults = weight_faults(engine.model, 3)
        assert engine.call(flawed.measured_with_shifted_logits, faults, 0.0).count(None) == 0
        assert engine.call(flawed.measured_with_shifted_logits, faults, 1e4).count(None) > 0


def test_faults_outside_one_stretch_of_the_layers_are_single_trials(tiny):
    with engine_of(tiny) as engine:
        address = BitMap(engine.model).address
        in_layers = [address(f"blk.{layer}.ffn_up.weight", 1, "d", 13) for layer in (0, 1)]
        faults = [
            Fault.of(bits) for bits in ([], [0], [address("token_embd.weight", 600, "d", 13)], in_layers)
        ]
        assert engine.measure_in_lanes(faults) == [None] * 4
        assert timeless(engine.measure_all(faults)) == timeless(map(engine.measure, faults))


class Deadly:
    """It ends the worker that is given it."""

    def __reduce_ex__(self, protocol):
        return os.abort, ()


def test_a_crash_is_traced_to_its_fault_and_the_others_keep_their_results(tiny):
    with engine_of(tiny, 3) as engine:
        faults = weight_faults(engine.model, 5)
        expected = timeless(engine.measure_all(faults))
        measured = engine.measure_all([*faults[:2], Deadly(), *faults[2:]])
    assert measured.pop(2).status == "crashed"
    assert timeless(measured) == expected


def test_each_width_has_its_own_baseline_and_noise_floor(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTSCOPE_CACHE", str(tmp_path))
    digests = set()
    for width in (1, 2, 3):
        with engine_of(tiny, width) as engine:
            assert engine.noise_floor().controls > 0
            digests.add(engine.baseline.logits_sha256)
    assert len(digests) == len(list((tmp_path / "noise-floors").iterdir())) == 3


def test_a_width_that_does_not_fit_is_refused_with_one_that_does(tiny):
    with pytest.raises(InputError, match=r"1,000,000 lanes of .*tiny") as refusal:
        engine_of(tiny, 1_000_000)
    advised = int(re.search(r"`lanes` to (\d+)", str(refusal.value))[1])
    with engine_of(tiny, advised) as engine:
        assert engine.baseline.lanes == advised > 1
    with pytest.raises(InputError, match="at least 1"):
        Settings(lanes=0)


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        (flawed.softer_attention, "don't reproduce"),
        (flawed.uneven_lanes, "by its place"),
        (flawed.shared_memory, "don't reproduce|keep them apart"),
    ],
)
def test_a_flawed_copy_of_the_graph_fails_its_proof(tiny, flaw, reason):
    with engine_of(tiny, 1) as engine, pytest.raises(NoLanesError, match=reason):
        engine.call(flawed.lanes_with, flaw)


def test_the_advised_width_follows_from_free_memory(tiny):
    with engine_of(tiny, 1) as engine:
        with pytest.raises(InputError, match="memory that is free") as refusal:
            engine.call(flawed.lanes_within, 10 << 20, 200)
        advised = int(re.search(r"`lanes` to (\d+)", str(refusal.value))[1])
        assert 1 < advised < 200
        engine.call(flawed.lanes_within, 10 << 20, advised)


def test_a_crash_in_setting_up_lanes_leaves_single_trials(tiny, monkeypatch):
    monkeypatch.setattr("faultscope.engine.server.start_lanes", Deadly())
    with engine_of(tiny) as engine:
        assert engine.baseline.lanes == 1 and "SIGABRT" in engine.baseline.notes[-1]
        assert engine.measure_all([nan_fault(engine.model)])[0].status == "ran"


def test_idle_lanes_hold_clean_values_and_not_an_earlier_faults(tiny):
    with engine_of(tiny, 1) as engine:
        harmless, nan = weight_faults(engine.model, 1, classes=("payload",)), nan_fault(engine.model)
        assert engine.call(flawed.finite_lanes_after, [[nan] * 3]) == [False] * 3
        assert engine.call(flawed.finite_lanes_after, [[nan] * 3, harmless]) == [True] * 3


@pytest.mark.parametrize(("n_tokens", "width"), [(25, 64), (2048, 32), (8192, 8)])
def test_the_default_width_follows_from_the_model_and_the_probe_and_is_1_on_the_cpu(tiny, n_tokens, width):
    model = open_model(tiny)
    assert lane_width(model, n_tokens, Settings(gpu_layers=-1, lanes=None)) == width
    assert lane_width(model, n_tokens, Settings(lanes=None)) == 1


@pytest.mark.real
def test_a_real_model_gives_the_verdicts_of_single_trials(real):
    with engine_of(real("smollm2-135m", "Q4_0"), 4, tokens=16) as engine:
        assert engine.baseline.lanes == 4
        faults = weight_faults(engine.model, 12, classes=("scale_exponent",))
        faults += running_faults(engine, "activation", 3, bits=(30,)) + running_faults(engine, "kv", 3)
        lanes, singles = engine.measure_all(faults), list(map(engine.measure, faults))
        verdicts = [
            [judge(each, clean_nll=engine.baseline.nll, floor_kl=0).hard for each in way]
            for way in (lanes, singles)
        ]
    assert verdicts[0] == verdicts[1] and len(set(verdicts[0])) == 2
