"""conda-forge's builds, which have BLAS and older structs, on a real model. `make test-builds` runs these."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import faultscope
from faultscope.engine import Probe, probe_text, server
from faultscope.engine.client import Engine
from faultscope.faults import Fault
from faultscope.layout.container import open_model
from faultscope.llamacpp.builds import using
from faultscope.llamacpp.process import Worker
from faultscope.llamacpp.recipe import quantizable_names
from faultscope.llamacpp.settings import Settings
from tests.support import oracle
from tests.support.models import build_model

FOLDER = os.environ.get("FAULTSCOPE_TEST_BUILDS")
pytestmark = [
    pytest.mark.real,
    pytest.mark.skipif(not FOLDER, reason="`make test-builds` fetches the builds"),
]


@pytest.fixture(params=["b8224", "b8646", "b9222"])
def build(request):
    return Path(FOLDER, request.param)


@pytest.fixture
def model(real):
    return real("smollm2-135m", "Q4_K_M")


def test_replayed_logits_equal_a_fresh_load(build, model, tmp_path):
    opened, settings = open_model(model), Settings(threads=1, llama_cpp=str(build))
    # BLAS takes batches from 32 tokens on.
    with Engine(opened, Probe(text=probe_text(None), tokens=40), settings) as engine, Worker() as worker:
        assert (engine.baseline.replay, engine.baseline.backend) == (True, "CPU")
        windows = engine.call(oracle.windows_of)
        clean = engine.call(server.logits, Fault.of([]))
        for name in ("blk.3.attn_v.weight", "blk.20.ffn_down.weight"):
            fault = Fault.of([8 * opened.by_name[name].byte_offset + 12])
            replayed = engine.call(server.logits, fault)
            (fresh,) = oracle.fresh_logits(opened, fault, windows, settings, tmp_path, worker)
            assert np.array_equal(replayed, fresh) and not np.array_equal(replayed, clean)


def test_eval_agrees_with_the_builds_llama_perplexity(build, model, tmp_path):
    text = tmp_path / "text"
    text.write_text(probe_text(None))
    options = ["-m", model, "-f", text, "-c", "128", "-b", "128", "--chunks", "2", "-fa", "off", "-t", "1"]
    peer = subprocess.run(
        [build / "bin/llama-perplexity", *options], capture_output=True, text=True, check=True
    )
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", peer.stdout + peer.stderr)[1])
    ours = faultscope.evaluate(model, text=text, ctx=128, chunks=2, threads=1, llama_cpp=build)
    print(build.name, ours.ppl, theirs)
    assert (ours.llama_cpp.build, ours.backend) == (build.name, "CPU+BLAS")
    assert ours.ppl == pytest.approx(theirs, rel=1e-4)


def test_check_finds_what_inject_ruined(build, model, tmp_path):
    site = {"tensor": "blk.12.ffn_up.weight", "block": 1033, "field": "d", "field_bit": 14}
    ruined = faultscope.inject(
        model, **site, tokens=16, threads=1, output=tmp_path / "m.gguf", llama_cpp=build
    )
    assert (ruined.method, ruined.llama_cpp.build) == ("full_pass", build.name) and ruined.kl_mean > 0
    assert faultscope.check(model, run=True, threads=1, llama_cpp=build).sound
    assert not faultscope.check(tmp_path / "m.gguf", llama_cpp=build).sound


def test_blame_and_a_campaign_run(build, model, real, tmp_path):
    options = {"tokens": 16, "threads": 1, "llama_cpp": build}
    blamed = faultscope.blame(model, source=real("smollm2-135m", "F16"), windows=1, budget=16, **options)
    report = faultscope.campaign_run(model, out=tmp_path / "run.db", trials=20, workers=1, **options)
    assert blamed.llama_cpp.build == report.llama_cpp.build == build.name
    assert report.models[0].trials == 20


def test_the_quantizers_dry_run_is_understood(build, tiny):
    model = open_model(tiny)
    with using(build):
        assert quantizable_names(model) == {tensor.name for tensor in model.tensors if tensor.n_rows > 1}


def test_a_type_that_came_after_the_build_is_no_damage(build, tmp_path):
    checked = faultscope.check(build_model(tmp_path / "new.gguf", quant="Q2_0"), llama_cpp=build)
    assert checked.sound and [warning.kind for warning in checked.warnings] == ["unknown_type"]
