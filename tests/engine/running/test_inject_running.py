"""Faults while running, as users give them to `inject` and to a session."""

import numpy as np
import pytest

from faultscope.base.errors import InputError
from faultscope.faults.running import ActivationFault, CacheFault, CombinedFault, TimedFault
from faultscope.trials.inject import inject
from faultscope.trials.session import Session
from tests.support.architectures import build_architecture
from tests.support.models import build_model
from tests.support.oracle import SETTINGS
from tests.support.plain_decode import timed_logits

QUICK = ("--tokens", 24, "--threads", 1)
ACTIVATION = ("--at", "activation", "--tensor", "blk.0.ffn_down.weight", "--position", 5, "--element", 7)
UP = "blk.0.ffn_up.weight"


def open_session(path, **options):
    return Session(path, tokens=24, threads=1, gpu_layers=SETTINGS.gpu_layers, **options)


@pytest.fixture(scope="module")
def session(tiny):
    with open_session(tiny) as session:
        yield session


def test_inject_says_what_it_hit_and_agrees_with_a_session(cli, tiny, session):
    result = cli("inject", tiny, *ACTIVATION, "--value-bit", 31, *QUICK, "--json").json
    (strike,) = result["strikes"]
    assert strike["value_after"] == -strike["value_before"] != 0 and strike["bit_class"] == "float_sign"
    if not SETTINGS.gpu_layers:
        (trial,) = session.measure([ActivationFault("blk.0.ffn_down.weight", 5, 7, 31)])
        assert (result["outcome"], result["ppl_ratio"]) == (trial.outcome, trial.ppl_ratio)
    assert result["kl_mean"] > 0


def test_a_quantized_cache_names_the_field(cli, tiny):
    site = ("--at", "value", "--layer", 1, "--position", 2, "--step", 9, "--element", 40, "--field", "d")
    ran = cli("inject", tiny, *site, "--value-bit", 14, "--kv-type", "q8_0", "--flash-attention", *QUICK)
    assert (
        "layer 1's cached value  position 2 at step 9, element 40 (KV head 1), Q8_0 scale d, exponent bit 4:"
        in ran.out
    )
    before, after = (float(each.replace(",", "")) for each in ran.out.split("bit 4: ")[1].split()[0:3:2])
    assert after == pytest.approx(65536 * before, rel=1e-3)


def test_random_sites_keep_to_what_narrows_them(tiny):
    options = {"at": "kv", "random": 12, "layer": [1], "position": "2-4", "step": "3,9", "tokens": 24}
    strikes = inject(tiny, **options, only="float_exponent", threads=1).strikes
    assert len({(s.at, s.position, s.step, s.element, s.bit) for s in strikes}) == 12
    assert {(s.position, s.step) for s in strikes} == {(2, 3), (2, 9), (3, 9), (4, 9)}
    assert {(s.at, s.layer, s.bit_class) for s in strikes} == {
        (at, 1, "float_exponent") for at in ("key", "value")
    }


def test_fault_models_change_the_bits_that_they_name(session):
    def patterns(bit, model, **options):
        (trial,) = session.measure([ActivationFault(UP, 3, 4, bit, model=model, **options)])
        before, after = np.array([trial.value_before, trial.value_after], np.float32).view(np.uint32).tolist()
        return before, after, trial

    before, after, _ = patterns(4, "burst:3")
    assert after == before ^ 0b111_0000
    assert patterns(0, "stuck1:8")[1] == before | 0xFF and patterns(0, "stuck0:8")[1] == before & ~0xFF
    changes = {before ^ patterns(1, "multi:3,2", seed=seed)[1] for seed in range(4)}
    assert len(changes) > 1 and all(each.bit_count() == 3 and each & 2 and each < 1 << 16 for each in changes)
    assert patterns(30, "burst:4")[2].strikes[0].n_bits_changed == 4
    assert patterns(4, f"stuck{before >> 4 & 1}")[2].outcome == "masked"


def test_a_weight_fault_is_seen_only_by_its_steps(session):
    bit = session.model.address("blk.0.ffn_down.weight", 5, "d", 14)
    for fault in (TimedFault(bit, 6, 3), TimedFault(bit, 10), TimedFault(bit, 0, 1)):
        logits = session.logits(fault)
        assert np.array_equal(logits, session._runner.engine.call(timed_logits, fault))
        assert np.allclose(logits[: fault.step], session.logits()[: fault.step], atol=0.2)
        assert not np.allclose(logits[fault.step], session.logits()[fault.step], atol=0.2)
    lasting, brief, empty = session.measure([TimedFault(bit, 6), TimedFault(bit, 6, 1), TimedFault((), 6)])
    assert lasting.kl_mean > brief.kl_mean > 0 and empty.outcome == "masked"


def test_generation_changes_from_the_fault_on(session):
    clean = session.generate("Once", tokens=5).tokens
    # The prompt has 6 tokens, so position 7 predicts the third. Its logit for token 100 is made large.
    sets = [ActivationFault("token_embd.weight", 7, 100, 23, model="stuck0:9")]
    sets.append(ActivationFault("token_embd.weight", 7, 100, 29, model="stuck1:2"))
    faulty = session.generate("Once", CombinedFault(sets), tokens=5).tokens
    assert faulty[:3] == (*clean[:2], 100) and clean[2] != 100
    with pytest.raises(InputError, match="positions 0 to 9"):
        session.generate("Once", ActivationFault(UP, 10, 0, 0), tokens=5)


def test_an_expert_is_named(tmp_path):
    with open_session(build_model(tmp_path / "m.gguf", experts=4)) as session:
        faults = [ActivationFault("blk.1.ffn_up_exps.weight", 3, element, 29) for element in (0, 127, 128)]
        first, same, second = (trial.strikes[0].expert for trial in session.measure(faults))
        assert first == same != second and {first, second} <= {0, 1, 2, 3}


def test_the_range_defence_removes_a_ruinous_value_and_nothing_else(tmp_path):
    path = build_model(tmp_path / "m.gguf", quant="F16", head_quant="F16")
    site = ("blk.0.ffn_down.weight", 2, 7)
    nan, zero = ActivationFault(*site, 22, model="stuck1:9"), ActivationFault(*site, 0, model="stuck0:32")
    with open_session(path, defend="range", lanes=1) as session:
        ruined, zeroed, scaled = session.measure([nan, zero, session.model.address(UP, 3, "value", 14)])
    assert ruined.outcome == "non_finite" and not ruined.metrics["range"]["hard"]
    assert ruined.metrics["range"]["kl_mean"] == zeroed.kl_mean == zeroed.metrics["range"]["kl_mean"] > 0
    assert scaled.metrics["range"]["kl_mean"] < scaled.kl_mean / 2


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (ActivationFault(UP, 24, 0, 0), "positions 0 to 23"),
        (ActivationFault(UP, -1, 0, 0), "positions 0 to 23"),
        (ActivationFault(UP, 0, 128, 0), "elements 0 to 127"),
        (ActivationFault(UP, 0, 0, 32), "bits 0 to 31"),
        (ActivationFault(UP, 0, 0, 0, window=1), "windows 0 to 0"),
        (ActivationFault(UP, 0, 0, 0, item=0), "give `tasks`"),
        (ActivationFault("blk.0.ffn_norm.weight", 0, 0, 0), "No product .* reads"),
        (CacheFault("key", 2, 0, 1, 0, 0), "layers 0 to 1"),
        (CacheFault("key", 0, 23, 24, 0, 0), "positions 0 to 22"),
        (CacheFault("key", 0, 5, 5, 0, 0), "steps 6 to 23"),
        (CacheFault("value", 0, 0, 1, 64, 0), "elements 0 to 63"),
        (CacheFault("value", 0, 0, 1, 0, 16), "bits 0 to 15"),
        (CacheFault("value", 0, 0, 1, 0, 0, "d"), "has the fields value"),
        (TimedFault(9, 3), "must lie in the weights"),
        (TimedFault((), 24), "steps 0 to 23"),
    ],
)
def test_a_site_out_of_range_names_the_range(session, fault, words):
    with pytest.raises(InputError, match=words):
        session.measure([fault])


@pytest.mark.parametrize(
    ("name", "part", "words"),
    [("mamba2", "key", "no KV cache in any layer"), ("deepseek2", "value", "no value cache")],
)
def test_a_model_without_that_cache_says_so(tmp_path, name, part, words):
    with pytest.raises(InputError, match=words):
        inject(build_architecture(tmp_path / "m.gguf", name), at=part, random=1, layer=0, tokens=8, threads=1)


def test_a_recurrent_layer_has_no_cache(tmp_path):
    path = build_architecture(tmp_path / "m.gguf", "lfm2")
    with pytest.raises(InputError, match=r"no KV cache in layer 0. These layers have one: 1"):
        inject(path, at="key", layer=0, position=0, step=1, element=0, value_bit=0, tokens=8, threads=1)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (ACTIVATION, "needs all of --tensor, --position, --element and --value-bit"),
        (("--at", "key", "--layer", 0, "--position", 1), "needs all of --layer, --step"),
        ((*ACTIVATION, "--value-bit", 1, "--step", 3), "leave out --step"),
        ((*ACTIVATION, "--value-bit", 1, "--role", "ffn_up"), "--random"),
        ((*ACTIVATION, "--value-bit", 1, "--no-eval"), "only while the model runs"),
        ((*ACTIVATION, "--value-bit", 1, "-o", "copy.gguf"), "only while the model runs"),
        ((*ACTIVATION, "--value-bit", 1, "--fault", "zero-page"), "flip, multi, burst"),
        ((*ACTIVATION, "--value-bit", 1, "--tasks", "default"), "--item"),
        (("--at", "kv", "--bit", 9), "are for the weights"),
        (("--at", "kv", "--random", 10**6), "at most 4,096"),
        (("--bit", 9, "--position", 1), "give --at"),
        (("--bit", 9, "--duration", 1), "needs one --step"),
        (("--bit", 9, "--defend", "range:0"), "range:MARGIN"),
        (("--bit", 9, "--chat"), "--tasks"),
    ],
)
def test_options_that_do_not_go_together_are_named(cli, tiny, arguments, words):
    ran = cli("inject", tiny, *arguments)
    assert ran.status == 2 and words in ran.err


def test_values_are_struck_in_the_type_that_was_asked_for(cli, tiny):
    command = ("inject", tiny, "--at", "value", "--random", 1, "--kv-type", "q4_0", *QUICK)
    assert cli(*command, "--json").json["strikes"][0]["type"] == "Q4_0"
    assert "only with flash attention" in cli(*command, "--no-flash-attention").err
    with Session(tiny, tokens=8, kv_type="q8_0", threads=1) as session:
        fault = CacheFault("value", layer=1, position=2, step=4, element=5, bit=3)
        assert session.measure([fault])[0].strikes[0].type == "Q8_0"
