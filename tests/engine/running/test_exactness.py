"""Faults while running, held against a plain llama.cpp decode."""

import contextlib

import msgspec
import numpy as np
import pytest

from faultscope.engine import Probe, probe_text
from faultscope.engine.resident import Resident
from faultscope.engine.running import probe
from faultscope.engine.running.sites import find_sites
from faultscope.faults.running import ActivationFault, CacheFault, CombinedFault
from faultscope.faults.running_space import FaultSpace, Narrowing
from faultscope.layout.bitmap import Selection
from faultscope.layout.container import open_model
from faultscope.llamacpp.hosted import Hosted
from faultscope.llamacpp.settings import KV_TYPES
from tests.support.architectures import CAUSAL, build_architecture
from tests.support.models import build_model
from tests.support.oracle import SETTINGS, assert_close, plain_scores, windows_of
from tests.support.plain_decode import both_ways

N_TOKENS = 30


@pytest.fixture
def load():
    """Makes a model resident, and returns a function that calls others on it."""
    with contextlib.ExitStack() as workers:

        def load(path, *, tokens=N_TOKENS, windows=1, **settings):
            text = Probe(text=probe_text(None), tokens=tokens, windows=windows)
            hosted = Hosted(Resident, open_model(path), text, msgspec.structs.replace(SETTINGS, **settings))
            return workers.enter_context(hosted).call

        yield load


def drawn(call, where, n, seed=0, bits=()):
    lengths = [len(tokens) for tokens in call(windows_of)]
    space = FaultSpace(call(find_sites), where, lengths, Selection(field_bits=bits), Narrowing())
    return [space.fault_at(int(place)) for place in np.random.default_rng(seed).integers(space.size, size=n)]


def assert_exact(call, faults):
    """Returns the measurements."""
    windows, results = call(windows_of), call(both_ways, faults)
    for fault, (measured, ours, our_clean, theirs, their_clean) in zip(faults, results, strict=True):
        assert np.array_equal(our_clean, their_clean), fault
        assert np.array_equal(ours, theirs, equal_nan=True), fault
        step = min(upset.step for upset in fault.upsets)
        assert np.array_equal(ours[:step], their_clean[:step])
        assert measured.identical == np.array_equal(theirs, their_clean), fault
        assert (measured.nll is None) == (not np.isfinite(theirs).all()), fault
        if measured.nll is not None and len(windows) == 1:
            nll, kl, changed = plain_scores(theirs, their_clean, windows[0])
            assert_close(measured.nll, nll.mean())
            assert_close(measured.kl_mean, kl.mean())
            assert_close(measured.clean_nll, plain_scores(their_clean, their_clean, windows[0])[0].mean())
            assert measured.top1_changed == changed.sum()
    return [result[0] for result in results]


@pytest.mark.parametrize("name", CAUSAL)
def test_every_architecture_gives_the_plain_decodes_logits(load, tmp_path, name):
    call = load(build_architecture(tmp_path / "model.gguf", name))
    sites, n = call(find_sites), 3 if name == "gemma3n" else 8
    by_role = {product.role: product for product in sites.products}
    if name == "gemma3n":
        # Its graph is twenty times as long as the others, so only the products that they lack are struck.
        by_role = {role: product for role, product in by_role.items() if role.startswith("altup_")}
    faults = [
        ActivationFault(product.tensor, (0, 17, N_TOKENS - 1)[index % 3], product.n_elements - 1, 29)
        for index, product in enumerate(by_role.values())
    ]
    faults += drawn(call, "activation", n) + (drawn(call, "kv", n, bits=(3, 14)) if sites.caches else [])
    measured = assert_exact(call, faults)
    assert sum(not each.identical for each in measured) >= len(faults) // 3


@pytest.mark.parametrize("flash_attention", [False, True])
@pytest.mark.parametrize("kv_type", KV_TYPES)
def test_every_kind_of_cache_is_struck_where_its_bytes_lie(load, tmp_path, kv_type, flash_attention):
    if SETTINGS.gpu_layers and kv_type not in ("f16", "q8_0", "q4_0"):
        pytest.skip("a default CUDA build has no kernels for it")
    path = build_model(tmp_path / "model.gguf", quant="F16", width=256, heads=4, kv_heads=2)
    call = load(path, kv_type=kv_type, flash_attention=flash_attention)
    faults = drawn(call, "key", 4) + drawn(call, "value", 4) + drawn(call, "key", 2, bits=(3,))
    if kv_type.startswith(("q", "iq")):
        faults += [CacheFault("key", 1, 4, 9, 70, 13, "d"), CacheFault("key", 0, 0, 1, 127, 3)]
    if kv_type.startswith("q5"):
        faults.append(CacheFault("key", 1, 4, 9, 53, 4))
    measured = assert_exact(call, faults)
    assert sum(not each.identical for each in measured) >= 4


def test_kernels_that_round_by_batch_size_get_a_baseline_for_each_split(load, tmp_path):
    call = load(build_model(tmp_path / "model.gguf", quant="Q4_K", head_quant="Q6_K", width=256, ffn=256))
    positions = (1, 2, 15, N_TOKENS - 3, N_TOKENS - 1)
    faults = [ActivationFault("blk.1.attn_q.weight", position, 5, 27) for position in positions]
    assert_exact(call, faults)
    assert len({call(probe.logits, fault, False)[0].tobytes() for fault in faults}) > 1
    empty = [CacheFault("key", 0, 0, step, 5, 15, model="stuck0") for step in positions]
    empty += [msgspec.structs.replace(fault, model="stuck1") for fault in empty]
    unchanged = [
        each for each in (call(probe.measure, f) for f in empty) if not each.strikes[0].n_bits_changed
    ]
    assert len(unchanged) == len(positions)
    assert all(each.identical and each.nll == each.clean_nll for each in unchanged)


def test_nothing_of_a_nan_outlives_its_trial(load, tmp_path):
    call = load(build_model(tmp_path / "model.gguf", quant="F16", head_quant="F16"))
    nans = [
        ActivationFault("blk.0.ffn_down.weight", 3, 0, 22, model="stuck1:9"),
        CacheFault("value", 0, 2, 5, 0, 9, model="stuck1:6"),
    ]
    after = [ActivationFault("blk.1.ffn_up.weight", 20, 1, 28), CacheFault("value", 1, 0, 1, 0, 13)]
    for nan in nans:
        measured = call(probe.measure, nan)
        assert measured.nll is None and np.isnan(measured.value_after)
        assert np.isfinite(call(probe.logits, nan)[0][: nan.step]).all()
        assert all(each.nll is not None for each in assert_exact(call, after))


@pytest.mark.fast
def test_faults_combine_and_strike_their_own_window(load, tiny):
    call = load(tiny, windows=3)
    combined = CombinedFault(
        [
            ActivationFault("blk.0.attn_v.weight", 4, 7, 30, window=1),
            CacheFault("key", 1, 2, 11, 40, 14, window=1),
            ActivationFault("token_embd.weight", 19, 300, 31, window=1),
        ]
    )
    single = CacheFault("value", 0, 3, 6, 9, 14, window=2)
    measured = assert_exact(call, [combined, single])
    assert [strike.at for strike in measured[0].strikes] == ["activation", "key", "activation"]
    struck, clean = (call(probe.logits, single, on) for on in (True, False))
    assert list(map(np.array_equal, struck, clean)) == [True, True, False]


@pytest.mark.real
@pytest.mark.parametrize(("name", "quant"), [("smollm2-135m", "Q4_0"), ("gpt2", "Q4_K_M")])
def test_a_real_model_gives_the_plain_decodes_logits(load, real, name, quant):
    call = load(real(name, quant), tokens=12)
    faults = drawn(call, "activation", 2, bits=(30,)) + drawn(call, "kv", 1, bits=(14,))
    faults.append(ActivationFault("blk.3.ffn_up.weight", 5, 100, 0))
    assert [each.identical for each in assert_exact(call, faults)] == [False, False, False, True]
