"""Workers share their weights, and a job that can't fit says so before it starts."""

import contextlib
import itertools
import mmap
import operator
import os
import re
import shutil
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from benchmarks.large_model import large_model
from faultscope import Session, campaign_plan, campaign_run, evaluate, inject
from faultscope.base.errors import EngineError, FaultscopeError, InputError, OutputError
from faultscope.base.system import system
from faultscope.campaign.run.workers.local import LocalPool, workers_that_fit
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.store.records import WorkerJob
from faultscope.engine import Settings
from faultscope.engine.client import Engine
from faultscope.engine.types import Sharing, make_probe
from faultscope.faults import NO_FAULT, Fault
from faultscope.faults.running import CombinedFault, TimedFault
from faultscope.layout.container import open_model
from tests.support.models import build_model


@pytest.mark.parametrize(
    ("repack", "recipe"),
    [
        (False, {}),
        (True, {}),
        (True, {"quant": "Q4_K", "head_quant": "Q4_K", "experts": 3, "shard_tensors": 5}),
    ],
    ids=str,
)
def test_shared_weights_measure_as_private_ones_and_leave_the_file_and_each_other_alone(
    tmp_path, repack, recipe
):
    path = build_model(tmp_path / "wide.gguf", layers=1, width=256, ffn=1024, **recipe)
    model, before = open_model(path), path.read_bytes()
    faults = [Fault.of([8 * each.byte_offset + 14, 8 * each.end - 2]) for each in model.tensors]
    faults += [Fault.of([8 * each.byte_offset + 8 * (each.n_bytes // 2)]) for each in model.tensors]
    job = model, make_probe(tokens=12), Settings(threads=1, repack=repack)
    with (
        system.memory_file() as repacked,
        Engine(*job) as private,
        Engine(*job, sharing=Sharing(repacked)) as first,
        Engine(*job, sharing=Sharing(repacked)) as second,
    ):
        for fault, shared in itertools.product(faults, (first, second)):
            ours, theirs = shared.measure(fault), private.measure(fault)
            assert (ours.status, ours.nll, ours.kl_mean) == ("ran", theirs.nll, theirs.kl_mean)
        first.call(leave_in, Fault.joined(faults[: len(model.tensors)]))
        assert second.call(decodes_clean) and not first.call(decodes_clean)
        first.interrupt()
        assert first.call(decodes_clean) and path.read_bytes() == before


def test_faults_while_running_and_generation_are_alike_on_shared_weights(tmp_path):
    model = open_model(build_model(tmp_path / "wide.gguf", layers=1, width=256, ffn=1024))
    start, end = (
        8 * at for at in operator.attrgetter("byte_offset", "end")(model.by_name["blk.0.ffn_up.weight"])
    )
    bits = list(range(start + 13, end, 144 * 301))
    overlapping = CombinedFault((TimedFault(tuple(bits[::2]), 2, 3), TimedFault(tuple(bits[1::2]), 4)))
    job = model, make_probe(tokens=12), Settings(threads=1)

    def results(engine):
        faults = (overlapping, Fault.of(bits), NO_FAULT)
        return [(engine.measure(each).kl_mean, engine.generate(each, ["The cat sat"], 6)) for each in faults]

    with (
        system.memory_file() as repacked,
        Engine(*job) as private,
        Engine(*job, sharing=Sharing(repacked)) as shared,
    ):
        expected = results(private)
        assert results(shared) == expected and len({drift for drift, _ in expected}) == 3


def leave_in(resident, fault):
    resident.struck = resident.weights.patched(resident.weights.hit_by(fault))
    resident.struck.__enter__()


def decodes_clean(resident):
    (window,) = resident.windows
    return np.array_equal(resident.context.decode_window(window.tokens), window.reference.logits)


needs_memory_files = pytest.mark.skipif(not system.has_memory_files(), reason="needs files in memory")


@needs_memory_files
def test_what_a_killed_worker_had_repacked_is_not_trusted(tmp_path):
    model = open_model(build_model(tmp_path / "wide.gguf", layers=1, width=256, ffn=1024))
    job = model, make_probe(tokens=8), Settings(threads=1)
    with system.memory_file() as repacked, Engine(*job) as private:
        repacked.write_bytes(bytes(mmap.PAGESIZE) + b"\xff" * (model.n_bytes // 2))
        for _ in range(2):
            with Engine(*job, sharing=Sharing(repacked)) as shared:
                assert shared.baseline.logits_sha256 == private.baseline.logits_sha256


@needs_memory_files
def test_a_pool_that_is_closed_does_not_wait_for_its_workers_to_load(tiny, monkeypatch):
    job = WorkerJob(
        source=str(tiny), path=str(tiny), probe=make_probe(tokens=8), settings=Settings(threads=1)
    )
    loading, start = threading.Event(), Engine.start
    monkeypatch.setattr(Engine, "start", lambda engine: (loading.set(), start(engine)))
    with system.memory_file() as repacked, ThreadPoolExecutor(1) as thread, system.locked_file(repacked):
        monkeypatch.setattr(system, "memory_file", lambda: contextlib.nullcontext(repacked))
        pool = LocalPool(open_model(tiny), job, 2)
        task = pool.submit(CampaignWorker.baseline)
        assert loading.wait(60)
        thread.submit(pool.close).result(60)
        assert "stopped" in str(task.exception())


@needs_memory_files
def test_workers_run_where_files_in_memory_are_forbidden(tiny, tmp_path, monkeypatch):
    def forbidden(_):
        raise PermissionError

    monkeypatch.setattr(os, "memfd_create", forbidden)
    options = {"tokens": 8, "workers": 2, "trials": 16, "defences": False}
    assert campaign_run(tiny, out=tmp_path / "run.db", **options).models[0].trials == 16


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's account of memory")
@pytest.mark.parametrize("repack", [False, True])
def test_a_second_worker_holds_no_weights_of_its_own(tiny, tmp_path, repack):
    model = open_model(large_model(tiny, tmp_path / "large.gguf", 48))
    everywhere = Fault.of(range(8 * model.tensors[0].byte_offset, 8 * model.tensors[-1].end, 99_991))
    job = model, make_probe(tokens=4), Settings(threads=1, repack=repack)

    def own_bytes(engine):
        engine.measure(everywhere)
        return sum(each.anonymous for each in psutil.Process(engine.pid).memory_maps())

    with (
        system.memory_file() as repacked,
        Engine(*job) as private,
        Engine(*job, sharing=Sharing(repacked)),
        Engine(*job, sharing=Sharing(repacked)) as second,
    ):
        assert own_bytes(private) - own_bytes(second) > 0.8 * model.n_bytes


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
    with pytest.raises(FaultscopeError, match="`workers` to 1"):
        campaign_plan(tiny, tokens=n_tokens, workers=3, trials=5)


@pytest.mark.parametrize("command", [("eval",), ("bench",), ("check", "--run")], ids=str)
def test_a_mapped_model_must_fit_only_where_it_is_repacked(tiny, tmp_path, monkeypatch, cli, command):
    monkeypatch.setattr(system, "obtainable_memory_bytes", lambda: tiny.stat().st_size // 4)
    refused = cli(*command, tiny)
    assert refused.status == 2 and "would fit" in refused.err
    assert evaluate(build_model(tmp_path / "f16.gguf", quant="F16"), tokens=8).ppl > 1


def test_a_copy_that_cannot_fit_on_its_disk_is_refused_before_the_model_runs(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**9, 10**9 - 1000, 1000))
    monkeypatch.delattr(Engine, "_first_start")
    with pytest.raises(OutputError, match="1,000 are free"):
        inject(tiny, bits=[0], output=tmp_path / "copy.gguf")


def test_a_campaign_without_room_for_a_scratch_copy_is_refused_before_the_model_runs(
    tiny, tmp_path, monkeypatch
):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**9, 10**9 - 1000, 1000))
    options = {"tokens": 8, "trials": 4, "defences": False}
    assert campaign_run(tiny, out=tmp_path / "weights.db", tensor="*", **options).models[0].complete
    monkeypatch.delattr(Engine, "_first_start")
    with pytest.raises(OutputError, match=r"scratch copy.*1,000 are free"):
        campaign_run(tiny, out=tmp_path / "all.db", **options)


@pytest.mark.parametrize(("n_copies", "workers"), [(0.5, 1), (3.5, 3), (100, 8)])
def test_no_more_workers_start_than_have_room_for_a_scratch_copy(tiny, monkeypatch, n_copies, workers):
    job = WorkerJob(source=str(tiny), path=str(tiny), probe=make_probe(tokens=8), settings=Settings())
    monkeypatch.setattr("faultscope.campaign.run.workers.local.usable_cores", lambda: 8)
    monkeypatch.setattr(system, "free_memory_bytes", lambda: 10**12)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**12, 0, int(n_copies * tiny.stat().st_size)))
    assert workers_that_fit(open_model(tiny), job) == workers


def test_a_trial_has_time_to_write_a_scratch_copy(tiny, monkeypatch):
    limits = []
    monkeypatch.setattr("faultscope.engine.client._SLOWEST_COPY_BYTES_PER_S", 1)
    with Engine(open_model(tiny), make_probe(tokens=8), Settings(threads=1)) as engine:
        monkeypatch.setattr(engine, "call", lambda *_, timeout_s: limits.append(timeout_s))
        engine.survived(None, die)
    assert limits[0] > tiny.stat().st_size


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.posix
def test_a_kill_is_a_faults_doing_only_if_a_clean_copy_survives(tiny, monkeypatch):
    with Engine(open_model(tiny), make_probe(tokens=8), Settings(threads=1)) as engine:
        assert engine.survived(lambda status, _: status, die) == "crashed"
        monkeypatch.setattr("faultscope.engine.server.prove_reloading", die)
        with pytest.raises(EngineError, match="Even a clean copy"):
            engine.survived(lambda status, _: status, die)


@pytest.mark.posix
def test_a_run_that_is_killed_is_no_verdict_on_the_file(tiny, monkeypatch, cli):
    monkeypatch.setattr("faultscope.integrity.trial_run._run", die)
    ran = cli("check", tiny, "--run")
    assert ran.status == 2 and "lack of memory" in ran.err
