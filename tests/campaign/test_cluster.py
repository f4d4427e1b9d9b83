"""A real Dask scheduler, on the loopback address."""

import shutil
import signal
import subprocess
import sys

import pytest

from faultscope.base.errors import SourceError
from faultscope.campaign.commands import campaign_export, campaign_run
from faultscope.campaign.run.targets import MODEL_FOLDERS, find_by_digest
from faultscope.campaign.run.workers import local
from faultscope.campaign.run.workers.dask import LOOPBACK, local_cluster
from faultscope.campaign.run.workers.dask_plugin import claim_gpu
from faultscope.campaign.store.records import WorkerJob
from faultscope.engine import Probe, Settings
from faultscope.layout.container import open_model
from tests.support.models import build_model

# Python reports each use of a socket before it happens, so this stops one that strays.
GUARDED = """
import os, sys
def guard(event, arguments):
    if event in ("socket.bind", "socket.connect", "socket.sendto"):
        host = arguments[1][0] if isinstance(arguments[1], tuple) else "127.0.0.1"
    else:
        host = arguments[0] if event in ("socket.getaddrinfo", "socket.gethostbyname") else "127.0.0.1"
    if host != "127.0.0.1":
        print("strayed:", event, arguments, file=sys.stderr, flush=True)
        os._exit(99)
sys.addaudithook(guard)
from faultscope.cli.main import main
main()
"""


def test_a_local_cluster_gives_the_local_rows_and_touches_no_other_address(tiny, unbroken, tmp_path):
    command = ["campaign", "run", tiny, "--out", tmp_path / "run.db", "--trials", "400", "--tokens", "16"]
    command += ["--cluster", "local", "--workers", "2"]
    ran = subprocess.run([sys.executable, "-c", GUARDED, *command], capture_output=True, text=True)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert list(campaign_export(tmp_path / "run.db")) == list(campaign_export(unbroken))


@pytest.mark.parametrize(
    ("named", "n_seen", "used"),
    [(None, 2, ["0", "1"]), ("3, 1", 2, ["3", "1"]), ("GPU-ab,-1,2", 1, ["GPU-ab"]), ("", 2, [])],
)
def test_workers_get_only_the_gpus_that_the_user_left_visible(named, n_seen, used, monkeypatch):
    monkeypatch.setattr(local, "free_gpu_bytes", lambda _: [1] * n_seen)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if named is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", named)
    assert local.visible_gpus(Settings()) == used


@pytest.mark.posix
def test_a_killed_workers_trials_are_redone_and_not_blamed_on_their_faults(tiny, quick, background, tmp_path):
    run = tmp_path / "run.db"
    with local_cluster() as cluster:
        joining = ("distributed.cli.dask_worker", cluster.scheduler_address, "--host", LOOPBACK, "--no-nanny")
        joining += ("--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0", "--nthreads", 1)
        workers = [
            background(*joining, "--local-directory", tmp_path, stderr=subprocess.DEVNULL) for _ in "ab"
        ]
        cluster.wait_for_workers(2, timeout=120)
        endless = ("campaign", "run", tiny, "--out", run, "--trials", 500_000, "--tokens", 16)
        campaign = background("faultscope", *endless, "--cluster", cluster.scheduler_address)
        campaign.wait_for_rows(run, 1)
        victim = next(worker for worker in workers if worker.process.children())
        victim.descendants.update(victim.process.children())
        victim.process.kill()
        for _ in range(3):
            campaign.wait_for_rows(run, len(list(campaign_export(run))) + 1)
        campaign.process.send_signal(signal.SIGINT)
        assert campaign.process.wait(60) == 130
        assert not victim.survivors()
        assert not any(worker.process.children() for worker in workers if worker is not victim)
    rows = list(campaign_export(run))
    campaign_run(tiny, out=tmp_path / "local.db", trials=len(rows), **quick)
    assert rows == list(campaign_export(tmp_path / "local.db"))


@pytest.mark.parametrize("address", ["", ":8786", "tcp://", "locale"])
def test_an_address_without_a_host_and_a_port_is_refused(tiny, cli, tmp_path, address):
    ran = cli("campaign", "run", tiny, "--out", tmp_path / "run.db", "--cluster", address)
    assert ran.status == 2 and "tcp://HOST:8786" in ran.err
    assert not list(tmp_path.iterdir())


def test_a_worker_finds_its_copy_by_digest_and_not_by_name(tiny, tmp_path, monkeypatch):
    impostor = str(build_model(tmp_path / "tiny.gguf", seed=1))
    job = WorkerJob(
        source=impostor,
        path=impostor,
        probe=Probe(text="text"),
        settings=Settings(),
    )
    wanted = open_model(tiny).sha256(), tiny.stat().st_size
    monkeypatch.setenv(MODEL_FOLDERS, str(tmp_path))
    with pytest.raises(SourceError, match=wanted[0]):
        find_by_digest(job, *wanted)
    copy = shutil.copy(tiny, tmp_path / "blob")
    assert find_by_digest(job, *wanted).paths == (copy,)


def test_workers_that_see_the_same_gpus_take_one_each(tmp_path, monkeypatch):
    monkeypatch.setattr("faultscope.campaign.run.workers.dask_plugin.visible_gpus", lambda _: ["2", "5"])
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    claims = [claim_gpu(None) for _ in range(3)]
    assert [env["CUDA_VISIBLE_DEVICES"] for env, _ in claims] == ["2", "5", "2"]
