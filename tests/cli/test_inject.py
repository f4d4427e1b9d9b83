import argparse
import os
import shutil
import signal

import gguf
import numpy as np
import pytest
from gguf.scripts.gguf_convert_endian import convert_byteorder

from faultscope.base.errors import EngineError, InputError
from faultscope.engine import Probe, Settings, probe_text
from faultscope.engine.client import Engine
from faultscope.faults import Fault
from faultscope.layout.bitmap import BitMap
from faultscope.layout.container import open_model
from faultscope.llamacpp.machine import gpu_devices
from faultscope.trials.inject import inject
from tests.support.ggufs import Raw, flipped, gguf_bytes
from tests.support.models import build_model

QUICK = ("--tokens", 24, "--threads", 1)
SCALE = ("--tensor", "blk.0.ffn_down.weight", "--block", 5, "--field", "d", "--field-bit")


def differing_bits(a, b):
    changed = np.frombuffer(a.read_bytes(), np.uint8) ^ np.frombuffer(b.read_bytes(), np.uint8)
    return np.flatnonzero(np.unpackbits(changed, bitorder="little")).tolist()


@pytest.mark.fast
def test_a_copy_differs_in_exactly_the_reported_bits(cli, tiny, tmp_path):
    before = tiny.read_bytes()
    ran = cli("inject", tiny, "--random", 50, "--seed", 3, "-o", tmp_path / "c.gguf", "--no-eval", "--json")
    assert differing_bits(tiny, tmp_path / "c.gguf") == ran.json["bits"]
    assert [site["bit"] for site in ran.json["sites"]] == ran.json["bits"]
    assert len(ran.json["bits"]) == 50 and ran.json["outcome"] is None
    assert tiny.read_bytes() == before
    assert (
        cli("inject", tiny, "--random", 50, "--seed", 3, "--no-eval", "--json").json["bits"]
        == ran.json["bits"]
    )


@pytest.mark.fast
def test_drift_equals_an_evaluation_of_the_copy(cli, tiny, tmp_path):
    hit = cli("inject", tiny, *SCALE, 14, "-o", tmp_path / "c.gguf", "--whole-floor", *QUICK, "--json").json
    fresh = cli("eval", tmp_path / "c.gguf", "--against", tiny, *QUICK, "--json").json
    for key in ("ppl", "ppl_ratio", "kl_mean", "top1_changed", "tokens_scored"):
        assert hit[key] == pytest.approx(fresh[key], rel=1e-5)
    assert hit["sites"][0]["value_after"] == 65536 * hit["sites"][0]["value"]
    assert hit["kl_mean"] > hit["noise_floor"]["kl_mean"] > 0


def test_random_bits_keep_to_their_selection(tiny):
    result = inject(tiny, random=20, role="ffn_up", layer=1, only="scale_sign", evaluate=False)
    assert {(site.tensor, site.bit_class) for site in result.sites} == {("blk.1.ffn_up.weight", "scale_sign")}


def test_continuations_show_side_by_side(cli, tiny):
    ran = cli("inject", tiny, *SCALE, 14, "--generate", "Once", "--generate-tokens", 6, *QUICK, "--json")
    clean, faulty = (ran.json["generated"][side]["tokens"] for side in ("clean", "faulty"))
    assert len(clean) == 6 and clean != faulty
    assert "faulty" in cli("inject", tiny, *SCALE, 14, "--generate", "Once", *QUICK).out


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ((), "exactly one way"),
        (("--bit", 1, "--random", 1), "exactly one way"),
        (("--bit", 1, "--bit", "0:1"), "given twice"),
        (("--bit", 10**12), "outside"),
        (("--bit", "7:9"), "no bit address"),
        (("--bit", 1, "--role", "ffn_up"), "--random"),
        (("--random", 0), "at least 1"),
        (("--random", 10**9), "at most"),
        (("--random", 1, "--role", "nose"), "ffn_down"),
        (("--random", 1, "--seed", -1), "at least 0"),
        (("--tensor", "blk.0.ffn_dwn.weight", *SCALE[2:], 1), "Did you mean blk.0.ffn_down.weight"),
        ((*SCALE, 16), "bits 0 to 15"),
        (("--block", 1), "needs all of"),
        (("--bit", 1, "--tokens", 1), "2 to"),
        (("--bit", 1, "--tokens", 8000), "too short"),
        (("--bit", 1, "--threads", 0), "threads"),
        (("--trial", 1), "--from"),
        (("--bit", "9-7"), "must rise"),
        (("--bit", "0-99999999999999999999999"), "at most"),
        (("--bit", 1, "--generate", "Once", "--generate-tokens", 10_000_000), "from 1 to 8,192"),
    ],
)
def test_a_mistake_is_named(cli, tiny, arguments, words):
    ran = cli("inject", tiny, *arguments)
    assert (ran.status, ran.out) == (2, "")
    assert words in ran.err


def test_an_output_never_replaces_an_input(cli, tiny, tmp_path):
    model, text = shutil.copy(tiny, tmp_path / "m.gguf"), tmp_path / "probe.txt"
    text.write_text("word " * 99)
    os.link(model, tmp_path / "hard")
    for output in (model, tmp_path / "hard", text):
        assert (
            cli("inject", model, "--bit", 9, "--text", text, "-o", output, "--force", "--no-eval").status == 2
        )
    assert model.read_bytes() == tiny.read_bytes() and text.read_text() == "word " * 99


def test_what_is_no_language_model_can_be_flipped_but_not_run(cli, tmp_path):
    path = tmp_path / "p.gguf"
    path.write_bytes(gguf_bytes({"general.architecture": "clip"}, [Raw("w", (8,), 0, bytes(32))]))
    assert "projector" in cli("inject", path, "--bit", 9).err
    assert cli("inject", path, "--bit", 9, "--no-eval", "-o", tmp_path / "c").status == 0
    assert (tmp_path / "c").read_bytes() == flipped(path.read_bytes(), 9)


@pytest.mark.skipif(bool(gpu_devices()), reason="this build has a GPU")
@pytest.mark.parametrize("command", [("inject", "--bit", 9), ("eval",), ("risk",)])
def test_asking_for_a_gpu_that_is_not_there_is_an_error(cli, tiny, command):
    ran = cli(*command, tiny, "--gpu-layers", 1)
    assert ran.status == 2 and "no GPU" in ran.err


@pytest.fixture(scope="module")
def engine(tiny):
    with Engine(open_model(tiny), Probe(text=probe_text(None), tokens=24), Settings(threads=1)) as engine:
        yield engine


def test_faults_in_the_header_are_outcomes_and_the_engine_goes_on(engine):
    metadata = engine.model.metadata

    def flip(key, bit):
        return engine.measure(Fault.of([8 * metadata[key].value_start + bit]))

    assert "magic" in engine.measure(Fault.of([0])).detail
    assert flip("llama.block_count", 30).status == "crashed"
    assert flip("tokenizer.ggml.scores", 32 + 32).status == "rejected"
    assert flip("general.file_type", 0).identical
    assert flip("llama.attention.layer_norm_rms_epsilon", 29).kl_mean > 0
    assert engine.measure(Fault.of([])).identical


def test_a_fault_that_changes_the_tokenization_says_so(engine, tiny):
    space = tiny.read_bytes().index(b"\x03" + bytes(7) + "\u2581".encode()) + 10
    measured = engine.measure(Fault.of([8 * space + 1]))
    assert measured.retokenized and measured.identical


@pytest.mark.posix
def test_a_worker_killed_from_outside_is_not_blamed_on_the_fault(engine):
    os.kill(engine.pid, signal.SIGKILL)
    assert engine.measure(Fault.of([])).identical


@pytest.mark.posix
def test_a_hang_is_a_timeout(tiny, monkeypatch):
    with Engine(open_model(tiny), Probe(text=probe_text(None), tokens=24), Settings(threads=1)) as engine:
        start = engine._require_worker

        def frozen():
            start()
            os.kill(engine.pid, signal.SIGSTOP)

        monkeypatch.setattr(engine, "_require_worker", frozen)
        monkeypatch.setattr(engine, "_timeout_s", 0.1)
        assert engine.measure(Fault.of([0])).status == "timeout"


def test_a_model_that_llama_cpp_refuses_unharmed_is_our_error(tmp_path):
    path = build_model(tmp_path / "m.gguf", metadata={"llama.rope.dimension_count": 7})
    with pytest.raises(EngineError, match="can't be run"):
        inject(path, bits=[9])


@pytest.mark.real
def test_a_real_model_shrugs_off_a_small_flip_and_collapses_on_a_large_one(real):
    site = {"tensor": "blk.12.ffn_down.weight", "block": 1033, "field": "d", "tokens": 24}
    assert not inject(real("smollm2-135m", "Q4_0"), field_bit=0, **site).outcome.hard
    ruined = inject(
        real("smollm2-135m", "Q4_0"),
        field_bit=14,
        generate="The largest planet in the solar system is",
        **site,
    )
    assert ruined.outcome == "collapsed"
    assert "Jupiter" in ruined.generated.clean.text and "Jupiter" not in ruined.generated.faulty.text


def test_an_error_rate_keeps_to_its_selection(tiny):
    sites = inject(tiny, fault="ber:1e-2", layer=0, field="d", evaluate=False).sites
    assert {(site.layer, site.field) for site in sites} == {(0, "d")} and 130 < len(sites) < 280


def test_selectors_take_lists_commas_and_ranges(cli, tiny):
    drawn = inject(tiny, random=40, role=["ffn_up", "attn_q"], layer=range(2), evaluate=False)
    assert {(site.role, site.layer) for site in drawn.sites} == {
        (r, n) for r in ("ffn_up", "attn_q") for n in (0, 1)
    }
    typed = cli(
        "inject", tiny, "--random", 40, "--role", "ffn_up,attn_q", "--layer", "0-1", "--no-eval", "--json"
    )
    assert typed.json["bits"] == drawn.bits
    named = inject(tiny, tensor=SCALE[1], block=[5, 6], field="d", field_bit="13-14", evaluate=False)
    assert [(site.block, site.field_bit) for site in named.sites] == [(5, 13), (5, 14), (6, 13), (6, 14)]
    assert inject(tiny, bits=9, evaluate=False).bits == [9]
    assert inject(tiny, bits=["9,0x2:0-0x2:2", "1,034"], evaluate=False).bits == [9, 16, 17, 18, 1034]
    with pytest.raises(InputError, match="`random` takes a whole number"):
        inject(tiny, random="3")
    with pytest.raises(TypeError, match="layr"):
        inject(tiny, random=3, layr=1)


def test_a_short_passage_is_used_whole(tiny):
    assert inject(tiny, bits=9, passage="Short", threads=1).tokens_scored == 6


def test_many_bits_have_the_values_that_the_faulty_copy_holds(cli, tiny, tmp_path):
    result = inject(tiny, fault="ber:2e-2", seed=1, layer="0-1", output=tmp_path / "c.gguf", evaluate=False)
    clean, faulty = BitMap(open_model(tiny)), BitMap(open_model(tmp_path / "c.gguf"))
    for site in result.sites[::20]:
        values = [bitmap.locate(site.bit, with_value=True).value for bitmap in (clean, faulty)]
        assert repr([site.value, site.value_after]) == repr(values)
    assert len(result.sites) > 5000
    printed = cli("inject", tiny, "--fault", "ber:2e-2", "--seed", 1, "--layer", "0-1", "--no-eval").out
    assert f"and {len(result.bits) - 20:,} more bits" in printed


def test_a_trial_of_more_bits_than_are_described_can_be_replayed(cli, tmp_path):
    path, run = build_model(tmp_path / "m.gguf", quant="F16"), tmp_path / "run.db"
    options = ("--sweep", 0.9, "--layer", "0-1", "--trials", 1, "--no-defences", "--workers", 1)
    assert cli("campaign", "run", path, "--out", run, *options, *QUICK).status == 0
    replayed = inject(run=run, trial=0, output=tmp_path / "c.gguf", max_sites=3)
    assert len(replayed.bits) > 1 << 20 and len(replayed.sites) == 3 and replayed.outcome.hard
    assert differing_bits(path, tmp_path / "c.gguf") == replayed.bits


def test_a_file_of_the_other_byte_order_is_refused_as_such(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda _: "YES")
    path = shutil.copy(tiny, tmp_path / "big.gguf")
    convert_byteorder(gguf.GGUFReader(path, "r+"), argparse.Namespace(order="big", dry_run=False))
    with pytest.raises(InputError, match="is big-endian"):
        inject(path, random=1)
