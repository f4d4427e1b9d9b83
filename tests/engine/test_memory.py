"""Workers share their weights, and a job that can't fit says so before it starts."""

import mmap
import re
import shutil
import sys

import psutil
import pytest

from faultscope import Session, campaign_run, inject
from faultscope.base.errors import FaultscopeError, InputError, OutputError
from faultscope.base.system import system
from faultscope.engine import Settings
from faultscope.engine.client import Engine
from faultscope.engine.types import make_probe
from faultscope.faults import NO_FAULT, Fault
from faultscope.layout.container import open_model
from tests.support.models import build_model


@pytest.mark.parametrize("repack", [False, True])
def test_shared_weights_measure_as_private_ones_and_leave_the_file_alone(tmp_path, repack):
    path = build_model(tmp_path / "wide.gguf", layers=1, width=256, ffn=1024)
    model, before = open_model(path), path.read_bytes()
    faults = [Fault.of([8 * each.byte_offset + 14, 8 * each.end - 2]) for each in model.tensors]
    faults += [Fault.of([8 * each.byte_offset + 8 * (each.n_bytes // 2)]) for each in model.tensors]
    job = model, make_probe(tokens=12), Settings(threads=1, repack=repack)
    with Engine(*job) as private, Engine(*job, shares_weights=True) as shared:
        for fault in faults:
            ours, theirs = shared.measure(fault), private.measure(fault)
            assert (ours.status, ours.nll, ours.kl_mean) == ("ran", theirs.nll, theirs.kl_mean)
        assert shared.measure(NO_FAULT).identical and path.read_bytes() == before
        if sys.platform == "linux" and not repack:
            (mapping,) = (each for each in psutil.Process(shared.pid).memory_maps() if each.path == str(path))
            # Only the pages on which two tensors meet stay copied.
            assert mapping.anonymous <= mmap.PAGESIZE * (len(model.tensors) + 1) < mapping.rss / 2


def test_a_job_that_cannot_fit_in_memory_says_what_would(tiny, tmp_path, monkeypatch):
    def free(n_bytes):
        monkeypatch.setattr(system, "obtainable_memory_bytes", lambda: n_bytes)

    free(tiny.stat().st_size // 2)
    with pytest.raises(InputError, match="smaller quantization"):
        inject(tiny, bits=[0])
    free(tiny.stat().st_size + 500_000)
    with pytest.raises(InputError, match="would fit") as refusal:
        Session(tiny, tokens=120)
    n_tokens = int(re.search(r"up to (\d+)", str(refusal.value))[1])
    Session(tiny, tokens=n_tokens, threads=1).close()
    with pytest.raises(InputError, match="would fit"):
        Session(tiny, tokens=n_tokens + 1)
    with pytest.raises(FaultscopeError, match="`workers` to 1"):
        campaign_run(tiny, out=tmp_path / "run.db", tokens=n_tokens, workers=3, trials=5)


def test_a_copy_that_cannot_fit_on_its_disk_is_refused_before_the_model_runs(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**9, 10**9 - 1000, 1000))
    monkeypatch.delattr(Engine, "_first_start")
    with pytest.raises(OutputError, match="1,000 are free"):
        inject(tiny, bits=[0], output=tmp_path / "copy.gguf")
