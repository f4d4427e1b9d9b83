"""Whatever way the engine runs a fault, the result is that of a fresh load of the faulty copy."""

import contextlib
from collections import Counter

import msgspec
import numpy as np
import pytest

from benchmarks.random_qwen import SHAPES, random_qwen
from faultscope.engine import Probe, probe_text
from faultscope.engine.client import Engine
from faultscope.faults import Fault, parse_fault_model
from faultscope.layout.bitmap import BitMap, BitSet, Selection, role_of, select
from faultscope.layout.container import open_model
from faultscope.llamacpp.process import Worker
from tests.engine.test_memory import decodes_clean
from tests.support import oracle
from tests.support.architectures import build_architecture
from tests.support.models import build_model

CLEAN = Fault.of([])


@contextlib.contextmanager
def held_against_fresh_loads(path, folder, *, tokens=24, windows=1, replays=True, **settings):
    """Yields the engine, and a function that checks one fault and returns the method that it took."""
    model = open_model(path)
    settings = msgspec.structs.replace(oracle.SETTINGS, **settings)
    probe = Probe(text=probe_text(None), tokens=tokens, windows=windows)
    with Engine(model, probe, settings) as engine, Worker() as worker:
        assert engine.baseline.replay or not replays
        texts = engine.call(oracle.windows_of)
        clean = oracle.fresh_logits(model, CLEAN, texts, settings, folder, worker)

        def check(fault):
            method, scores, logits = engine.call(oracle.trial_logits, fault)
            fresh = oracle.fresh_logits(model, fault, texts, settings, folder, worker)
            if method in ("replay", "full_pass") and windows == 1:
                np.testing.assert_array_equal(logits, fresh[0])
            for got, faulty, reference, text in zip(scores, fresh, clean, texts, strict=True):
                assert (got is not None) == np.isfinite(faulty).all()
                if got is not None:
                    nll, kl, changed = oracle.plain_scores(faulty, reference, text)
                    oracle.assert_close(got.nll, nll)
                    oracle.assert_close(got.kl, kl)
                    assert got.top_changed.tolist() == changed.tolist()
                    assert got.identical == np.array_equal(faulty, reference)
            return method

        yield engine, check


def exponent_flips(model, name, n, rng):
    classes = ("scale_exponent", "float_exponent")
    bits = BitSet(group.run for group in select(model, Selection(tensors=(name,), classes=classes)))
    return [Fault.of([bit]) for bit in bits.draw(n=n, rng=rng)]


def in_row(model, tensor, row, field_bit):
    per_row = tensor.shape[0] // tensor.type.layout.n_weights
    field = tensor.type.layout.floats[0].field
    return Fault.of([BitMap(model).address(tensor.name, row * per_row, field, field_bit)])


@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ({}, {}),
        ({"head_quant": "Q4_0"}, {}),
        ({"tied": False, "shard_tensors": 8}, {"repack": False}),
        ({"arch": "gpt2", "quant": "F16", "head_quant": "F16"}, {}),
        ({"arch": "qwen2", "width": 256, "ffn": 256, "quant": "Q4_K", "head_quant": "Q6_K"}, {}),
        ({"arch": "gemma2"}, {"kv_type": "f32"}),
        ({"arch": "gemma3", "kv_heads": 1, "metadata": {"gemma3.attention.sliding_window": 16}}, {}),
        ({"experts": 4}, {}),
        ({"width": 128}, {"flash_attention": True, "kv_type": "q8_0"}),
        ({}, {"windows": 3}),
    ],
    ids=str,
)
def test_a_fault_in_any_tensor_equals_a_fresh_load(recipe, settings, tmp_path):
    rng = np.random.default_rng(0)
    path = build_model(tmp_path / "model.gguf", **recipe)
    with held_against_fresh_loads(path, tmp_path, **settings) as (engine, check):
        model = engine.model
        methods = Counter(check(f) for t in model.tensors for f in exponent_flips(model, t.name, 2, rng))
        used = engine.call(oracle.windows_of)[0][3]
        methods[check(in_row(model, model.by_name["token_embd.weight"], used, 13))] += 1
        methods[check(in_row(model, model.head, 319, 14))] += 1
        assert methods["replay"] > 0
        assert methods["head"] > 0 or oracle.SETTINGS.gpu_layers


@pytest.mark.parametrize(
    ("quant", "experts"), [("Q4_0", 0), ("Q4_K", 3), ("IQ4_NL", 0), ("Q2_K", 3), ("MXFP4", 3)]
)
def test_rows_that_are_repacked_alone_equal_a_fresh_load(quant, experts, tmp_path):
    rng, sizes = np.random.default_rng(0), {"layers": 1, "width": 256, "ffn": 1024, "experts": experts}
    path = build_model(tmp_path / "model.gguf", quant=quant, head_quant=quant, **sizes)
    with held_against_fresh_loads(path, tmp_path, tokens=8) as (engine, check):
        harmless = Selection(classes=("payload",))
        bits = BitSet(group.run for group in select(engine.model, harmless))
        for n_bits in (1, 12, 100, 3000):
            check(Fault.of(bits.draw(n=n_bits, rng=rng)))
        check(
            Fault.of([8 * at + 3 for each in engine.model.tensors for at in (each.byte_offset, each.end - 4)])
        )
        assert engine.call(decodes_clean)


@pytest.mark.parametrize("name", ["granitehybrid", "gemma4"])
def test_recurrent_state_and_shared_caches_equal_a_fresh_load(name, tmp_path):
    rng, path = np.random.default_rng(0), build_architecture(tmp_path / "model.gguf", name)
    # On CUDA, replay fails its proof for this hybrid, and every trial takes a full pass.
    replays = name != "granitehybrid" or not oracle.SETTINGS.gpu_layers
    with held_against_fresh_loads(path, tmp_path, replays=replays) as (engine, check):
        faults = (exponent_flips(engine.model, tensor.name, 1, rng)[0] for tensor in engine.model.tensors)
        assert Counter(map(check, faults))["replay" if engine.baseline.replay else "full_pass"] > 10


@pytest.mark.parametrize(
    "name",
    [
        "multi:3",
        "burst:40",
        "stuck0:64",
        "stuck1:3",
        "zero-page:512",
        "garble-page:64",
        "row:512",
        "column:5,999",
    ],
)
@pytest.mark.fast
def test_each_fault_model_in_memory_equals_its_written_copy(name, tiny, tmp_path):
    rng = np.random.default_rng(1)
    with held_against_fresh_loads(tiny, tmp_path) as (engine, check):
        for tensor in ("token_embd.weight", "blk.0.ffn_up.weight", "blk.1.attn_v.weight"):
            target = engine.model.by_name[tensor]
            site = 8 * (target.byte_offset + target.n_bytes // 2) + 3
            check(parse_fault_model(name).strike(engine.model, site, rng=rng))


def test_an_error_rate_over_the_whole_file_equals_its_written_copy(tiny, tmp_path):
    model = open_model(tiny)
    with (
        Engine(model, Probe(text=probe_text(None), tokens=24), oracle.SETTINGS) as engine,
        Worker() as worker,
    ):
        texts, methods = engine.call(oracle.windows_of), set()
        for seed in range(20):
            fault = parse_fault_model("ber:1e-5").strike(model, 0, rng=np.random.default_rng(seed))
            measured = engine.measure(fault)
            if measured.nll is not None:
                (fresh,) = oracle.fresh_logits(model, fault, texts, oracle.SETTINGS, tmp_path, worker)
                oracle.assert_close(measured.nll, oracle.plain_scores(fresh, fresh, texts[0])[0].mean())
                methods.add(measured.method)
        assert "reload" in methods and len(methods) > 1


def test_a_head_fault_in_a_predicted_or_unread_row_takes_no_pass(tmp_path):
    with held_against_fresh_loads(build_model(tmp_path / "m.gguf", tied=False), tmp_path) as (engine, check):
        model, tokens = engine.model, engine.call(oracle.windows_of)[0]
        assert check(in_row(model, model.by_name["token_embd.weight"], 319, 14)) == "unread"
        for row in sorted(set(tokens))[:6]:
            assert {check(in_row(model, model.head, row, bit)) for bit in (0, 12, 14, 15)} == {"head"}
        many = np.concatenate([in_row(model, model.head, row, 11).bits for row in range(300)])
        assert check(Fault.of(many[:40])) == "head"
        assert check(Fault.of(many)) == "replay"


@pytest.mark.parametrize(("tokens", "quant"), [(31, "Q4_0"), (32, "F16"), (97, "Q8_0")])
def test_overflows_in_attention_spread_as_in_a_fresh_load(tokens, quant, tmp_path):
    path = build_model(tmp_path / "m.gguf", quant=quant, kv_heads=1)
    with held_against_fresh_loads(path, tmp_path, tokens=tokens) as (engine, check):
        for role in ("attn_q", "attn_k", "attn_v"):
            start = 8 * engine.model.by_name[f"blk.0.{role}.weight"].byte_offset
            stuck = parse_fault_model("stuck1:5").strike(engine.model, start + 10, rng=None)
            for fault in (Fault.of([start + 14]), stuck, Fault.of(stuck.bits[stuck.bits > start + 10])):
                check(fault)


@pytest.mark.fast
def test_a_nan_does_not_outlive_its_trial(tmp_path):
    path = build_model(tmp_path / "m.gguf", quant="F16")
    with held_against_fresh_loads(path, tmp_path) as (engine, check):
        model = engine.model
        start = 8 * model.by_name["blk.0.attn_v.weight"].byte_offset
        nan = parse_fault_model("stuck1:16").strike(model, start, rng=np.random.default_rng(0))
        for name in ("blk.0.attn_q.weight", "blk.1.ffn_up.weight"):
            assert engine.measure(nan).nll is None
            check(Fault.of([8 * model.by_name[name].byte_offset]))
        assert engine.measure(CLEAN).identical


@pytest.mark.skipif(oracle.SETTINGS.gpu_layers != -1, reason="needs a GPU with every layer on it")
def test_a_model_of_real_size_equals_a_fresh_load_through_captured_gpu_graphs(tmp_path):
    rng, path = np.random.default_rng(3), random_qwen(tmp_path / "model.gguf", SHAPES["0.5B"])
    with held_against_fresh_loads(path, tmp_path, tokens=97) as (engine, check):
        for name in ("blk.0.attn_k.bias", "blk.11.ffn_down.weight", "blk.23.attn_v.weight"):
            *earlier, last = exponent_flips(engine.model, name, 4, rng)
            # CUDA captures a graph on its second run, and only launches it from then on.
            assert {engine.measure(fault).method for fault in earlier} == {check(last)} == {"replay"}
        assert check(in_row(engine.model, engine.model.head, 150_000, 14)) == "head"


@pytest.mark.real
@pytest.mark.parametrize(("name", "quant"), [("smollm2-135m", "Q4_0"), ("gpt2", "Q4_K_M")])
def test_real_models_equal_a_fresh_load_in_every_role(name, quant, real, tmp_path):
    rng = np.random.default_rng(2)
    with held_against_fresh_loads(real(name, quant), tmp_path) as (engine, check):
        model, tokens = engine.model, engine.call(oracle.windows_of)[0]
        shuffled = [model.tensors[index].name for index in rng.permutation(len(model.tensors))]
        for tensor in {role_of(name): name for name in shuffled}.values():
            check(*exponent_flips(model, tensor, 1, rng))
        assert check(in_row(model, model.head, tokens[5], 13)) != "head"
        assert {check(in_row(model, model.head, 4000, bit)) for bit in (11, 14, 15)} == {"head"}
