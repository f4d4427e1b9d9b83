"""The commands on today's architectures, and on models that have no perplexity."""

import json

import numpy as np
import pytest

from faultscope.engine import Probe, probe_text
from faultscope.engine.client import Engine
from faultscope.faults import Fault
from faultscope.layout.bitmap import BitMap
from faultscope.layout.bitmap.roles import streamed_by_tensor
from faultscope.layout.container import open_model
from faultscope.llamacpp.process import Worker
from tests.support import graphs, oracle
from tests.support.architectures import CAUSAL, WITHOUT_PERPLEXITY, build_architecture

QUICK = ("--tokens", 16, "--threads", 1)
# Each of these is part of a model that is tested: a variant of it, or a hybrid.
COVERED = ("llama", "qwen3moe", "qwen35", "mamba2")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    return {name: build_architecture(folder / f"{name}.gguf", name) for name in CAUSAL + WITHOUT_PERPLEXITY}


@pytest.mark.parametrize("name", [name for name in CAUSAL if name not in COVERED])
def test_every_command_gives_an_answer(name, built, cli, tmp_path):
    path = built[name]
    assert cli("inspect", path, "--json").json["problems"] == []
    assert cli("check", path, "--json").json["findings"] == []
    assert 0 < cli("risk", path, *QUICK, "--json").json["hard_rate"]["estimate"] < 0.05
    options = ("--only", "scale_exponent", "--layer", 1, "--no-risk", "--no-defences", "--workers", 1, *QUICK)
    assert cli("campaign", "run", path, "--out", tmp_path / "run.db", "--trials", 12, *options).status == 0
    rows = [json.loads(line) for line in cli("campaign", "export", tmp_path / "run.db").out.splitlines()]
    assert len(rows) == 12 and {row["method"] for row in rows} == {"replay"}
    row = max(rows, key=lambda row: row["kl_mean"] or 0)
    injected = cli("inject", path, "--bit", row["site"], *QUICK, "--json").json
    assert injected["kl_mean"] == pytest.approx(row["kl_mean"]) and row["kl_mean"] > 0


def test_the_header_tells_the_bytes_that_the_graph_reads(built):
    with Worker() as worker:
        for name in CAUSAL:
            read = worker.call(graphs.bytes_read_for_a_token, built[name], oracle.SETTINGS)
            assert streamed_by_tensor(open_model(built[name])) == read, name


def test_each_layer_streams_its_own_count_of_experts(tmp_path):
    model = open_model(
        build_architecture(tmp_path / "m.gguf", "qwen3moe", keys={"expert_used_count": [3, 1]})
    )
    experts = [model.by_name[f"blk.{layer}.ffn_up_exps.weight"] for layer in (0, 1)]
    assert [streamed_by_tensor(model)[each.name] / each.n_bytes for each in experts] == [3 / 4, 1 / 4]


@pytest.mark.parametrize(("variant", "plain"), [("qwen35-mtp", "qwen35"), ("qwen3moe-array", "qwen3moe")])
def test_a_variant_streams_the_bytes_of_its_plain_model(variant, plain, built, cli):
    first, second = (cli("inspect", built[name], "--json").json for name in (variant, plain))
    assert first["streamed_bytes_per_token"] == second["streamed_bytes_per_token"] > 0
    assert any("does not read" in note for note in first["notes"]) == (variant == "qwen35-mtp")


@pytest.mark.parametrize(("name", "tensor"), [("qwen35-mtp", "ffn_up"), ("gemma4", "attn_v")])
def test_a_tensor_that_nothing_reads_costs_no_reload(name, tensor, built, tmp_path):
    model = open_model(built[name])
    unread, read = (BitMap(model).address(f"blk.{n}.{tensor}.weight", 0, "d", 14) for n in (2, 1))
    with (
        Engine(model, Probe(text=probe_text(None), tokens=16), oracle.SETTINGS) as engine,
        Worker() as worker,
    ):
        alone, beside = engine.measure(Fault.of([unread])), engine.measure(Fault.of([read, unread]))
        assert (alone.method, alone.identical, beside.identical) == ("unread", True, False)
        assert beside.method != "reload"
        texts = engine.call(oracle.windows_of)
        clean, faulty = (
            oracle.fresh_logits(model, Fault.of(bits), texts, oracle.SETTINGS, tmp_path, worker)
            for bits in ([], [unread])
        )
    np.testing.assert_array_equal(faulty, clean)


def scoring_commands(path, folder):
    yield "eval", path, *QUICK
    yield "risk", path, *QUICK
    yield "inject", path, "--random", 1, *QUICK
    yield "campaign", "run", path, "--out", folder / "run.db", "--trials", 5, "--workers", 1, *QUICK


@pytest.mark.parametrize(
    ("name", "reason"), [("bert", "an encoder"), ("noncausal", "non-causal"), ("llada", "non-causal")]
)
def test_a_model_without_a_perplexity_is_refused_but_its_bytes_are_read(name, reason, built, cli, tmp_path):
    path = built[name]
    for command in scoring_commands(path, tmp_path):
        ran = cli(*command)
        assert ran.status == 2 and reason in ran.err, command
    assert cli("inspect", path, "--json").json["head_tied"] == (None if name == "bert" else False)
    assert cli("check", path).status == 0
    assert cli("inject", path, "--random", 1, "--no-eval", "-o", tmp_path / "copy.gguf").status == 0
    assert cli("diff", path, tmp_path / "copy.gguf").status == 1


def test_flat_clean_logits_are_refused(built, cli, tmp_path):
    gain, data = (
        open_model(built["llama"]).by_name["output_norm.weight"],
        bytearray(built["llama"].read_bytes()),
    )
    data[gain.byte_offset : gain.end] = bytes(gain.n_bytes)
    (tmp_path / "flat.gguf").write_bytes(data)
    for command in scoring_commands(tmp_path / "flat.gguf", tmp_path):
        ran = cli(*command)
        assert ran.status == 2 and "flat logits" in ran.err, command
