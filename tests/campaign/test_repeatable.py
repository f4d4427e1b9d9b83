"""One command gives one run, whatever the workers' pace and the host's processor."""

import random
import time

import pytest

from faultscope import EngineError, campaign_evidence, campaign_export, campaign_run
from faultscope.campaign.run.workers.local import LocalPool
from faultscope.engine import Settings
from faultscope.engine.client import Engine
from faultscope.engine.portable import portable_numpy
from faultscope.engine.types import make_probe
from faultscope.layout.container import open_model
from faultscope.risk import score_bits


@pytest.mark.parametrize(
    "aim", [{"precision": 0.2}, {"precision": 0.5, "by": "bit", "only": "scale_exponent"}]
)
def test_slow_workers_whose_results_come_out_of_order_change_nothing(tiny, tmp_path, monkeypatch, aim):
    options = {"tokens": 16, "threads": 1, "lanes": 4, "defences": False, "trials": 500, **aim}
    campaign_run(tiny, out=tmp_path / "a.db", workers=1, **options)
    rng, submit = random.Random(0), LocalPool.submit

    def erratic(pool, task, *arguments):
        delay_s = rng.choice([0, 0, 0, 0.05])

        def late(worker, *arguments):
            time.sleep(delay_s)
            return task(worker, *arguments)

        return submit(pool, late, *arguments)

    monkeypatch.setattr(LocalPool, "submit", erratic)
    monkeypatch.setattr(LocalPool, "batch_s", 1e-4)
    campaign_run(tiny, out=tmp_path / "b.db", workers=3, **options)
    for export in (campaign_export,) if "by" in aim else (campaign_export, campaign_evidence):
        assert list(export(tmp_path / "a.db")) == list(export(tmp_path / "b.db")) != []


@pytest.mark.skipif(not portable_numpy(), reason="This processor lacks AVX2.")
def test_risk_scores_do_not_depend_on_the_kernels_that_the_host_would_choose(tiny, monkeypatch):
    model = open_model(tiny)

    def gains(host, env):
        with monkeypatch.context() as patch:
            patch.setenv("OPENBLAS_CORETYPE", host)
            with Engine(model, make_probe(tokens=32), Settings(threads=1), env=env) as engine:
                sheets = score_bits(engine)._seen.sheets
        return [sheet.gain2.tobytes() for own in sheets.values() for sheet in own]

    assert gains("Nehalem", None) != gains("Haswell", None)
    assert gains("Nehalem", portable_numpy()) == gains("Haswell", portable_numpy())


def test_an_engine_on_a_gpu_keeps_to_the_portable_kernels(tiny, monkeypatch):
    def no_worker(env, **_):
        raise EngineError(repr(env))

    monkeypatch.setattr("faultscope.llamacpp.hosted.Worker", no_worker)
    with pytest.raises(EngineError) as raised:
        Engine(open_model(tiny), make_probe(), Settings(gpu_layers=-1), env={"CUDA_VISIBLE_DEVICES": "1"})
    assert repr(portable_numpy() | {"CUDA_VISIBLE_DEVICES": "1"}) in str(raised.value)
