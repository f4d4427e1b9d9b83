"""Commands with and without offload. The GPU's cases run when FAULTSCOPE_TEST_GPU_LAYERS is set."""

import json

import pytest

from faultscope.engine import Outcome
from faultscope.layout.bitmap import BitMap
from faultscope.layout.container import open_model
from tests.support import oracle

needs_gpu = pytest.mark.skipif(not oracle.SETTINGS.gpu_layers, reason="needs a GPU")
each_offload = pytest.mark.parametrize(
    "layers", [0, pytest.param(2, marks=needs_gpu), pytest.param(-1, marks=needs_gpu)]
)


@pytest.fixture
def run(cli, layers):
    def with_offload(*arguments):
        ran = cli(*arguments, "--gpu-layers", layers, "--threads", 1, "--json")
        assert ran.status == 0, ran.err
        return ran.json

    return with_offload


@each_offload
def test_inject_agrees_with_eval_of_its_copy_and_both_name_their_back_end(layers, run, tiny, tmp_path):
    bit = BitMap(open_model(tiny)).address("blk.1.ffn_down.weight", 3, "d", 14)
    injected = run("inject", tiny, "--bit", bit, "-o", tmp_path / "copy.gguf", "--generate", "Once")
    scored = run("eval", tmp_path / "copy.gguf", "--against", tiny)
    for key in ("ppl", "ppl_ratio", "kl_mean"):
        assert injected[key] == pytest.approx(scored[key], rel=1e-4)
    assert injected["generated"]["clean"]["tokens"] != injected["generated"]["faulty"]["tokens"]
    assert [result["backend"] == "CPU" for result in (injected, scored)] == [layers == 0] * 2


@each_offload
def test_a_campaign_names_its_back_end_and_its_rows_do_not_depend_on_workers(
    layers, run, cli, tiny, tmp_path
):
    exports = []
    for workers in (1, 2):
        results = tmp_path / f"{workers}.db"
        report = run("campaign", "run", tiny, "--out", results, "--trials", 40, "--workers", workers)
        (kind,) = report["models"][0]["workers"]
        assert (kind["baseline"]["backend"] == "CPU") == (layers == 0)
        assert Outcome(kind["ruinous_control"]).hard
        exports.append(list(map(json.loads, cli("campaign", "export", results).out.splitlines())))
    assert len(exports[0]) == 40 and exports[0] == exports[1]


@needs_gpu
@pytest.mark.parametrize("layers", [2, -1])
def test_bench_risk_and_chunked_eval_run_with_offload(run, cli, tiny):
    speeds = run("bench", tiny, "--rounds", 2, "--prompt-tokens", 8, "--decode-tokens", 4)
    assert speeds["models"][0]["decode_tokens_per_s"] > 0
    on_cpu = cli("eval", tiny, "--ctx", 64, "--chunks", 2, "--json").json
    assert run("eval", tiny, "--ctx", 64, "--chunks", 2)["ppl"] == pytest.approx(on_cpu["ppl"], rel=0.01)
    on_cpu = cli("risk", tiny, "--json").json["hard_rate"]
    assert run("risk", tiny)["hard_rate"] == pytest.approx(on_cpu, rel=0.2, abs=1e-4)
