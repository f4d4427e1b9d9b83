"""How many trials a second one coordinator can draw, judge and store, and how long a huge report takes.

Workers here answer at once with made-up measurements, so that only the coordinator's own work is timed.
"""

import contextlib
import random
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from faultscope.campaign.commands import campaign_report
from faultscope.campaign.run.campaign import Campaign, run_model
from faultscope.campaign.run.resume import begin
from faultscope.campaign.run.targets import list_targets
from faultscope.campaign.run.workers.dask import LOOPBACK, connect, local_cluster
from faultscope.campaign.run.workers.local import LocalPool
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.spec import make_spec
from faultscope.campaign.store.opening import write_store
from faultscope.campaign.store.records import TrialBatch
from faultscope.campaign.supplied import Supplied
from faultscope.engine import Measurement
from faultscope.trials.runner import Result
from tests.support.models import build_model

LOCAL_TRIALS = 1_000_000
DASK_TRIALS = 60_000
# A worker claims this time for each trial, so that batches are as large as on a GPU.
GPU_TRIAL_S = 0.001


class InstantPool:
    def __init__(self, pool):
        self.pool = pool

    def __getattr__(self, name):
        return getattr(self.pool, name)

    def submit(self, task, *arguments):
        # Dask sends a nested function by value, so its workers need not import this module.
        def instant(worker, faults, sites, calibrated):
            clean = worker.calibrate()
            results = []
            for _ in faults:
                drift = 10 ** random.uniform(-6, 0)
                measured = Measurement(
                    method="replay", nll=clean.baseline.nll + drift, kl_mean=drift, top1_changed=3
                )
                results.append(Result(measured, dict.fromkeys(clean.defence_bytes, drift > 0.1)))
            return TrialBatch(clean.kind, results, GPU_TRIAL_S * len(faults), clean if calibrated else None)

        return self.pool.submit(instant if task is CampaignWorker.measure else task, *arguments)


def trials_per_s(model, run, trials, make_pool):
    spec = make_spec({"models": [str(model)], "trials": trials, "probe": {"tokens": 16}}, {})
    with write_store(run, force=False, inputs=()) as store:
        store, info = begin(store, spec, spec.probe.load(), list_targets(spec, Path()))
        started = time.perf_counter()
        supplied = Supplied().with_built_ins(spec)
        campaign = Campaign(store, info, supplied, lambda model, job: InstantPool(make_pool(model, job)))
        campaign.each_model(run_model)
        assert store.count(store.targets()[0]) == trials
        return trials / (time.perf_counter() - started)


@contextlib.contextmanager
def two_dask_workers(scratch):
    with local_cluster() as cluster:
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address]
        command += ["--host", LOOPBACK, "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]
        command += ["--no-nanny", "--nthreads", "1", "--local-directory", scratch]
        workers = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
        try:
            cluster.wait_for_workers(2, timeout=120)
            with connect(cluster.scheduler_address, workers=None) as make_pool:
                yield make_pool
        finally:
            for worker in workers:
                worker.kill()
                worker.wait()


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def scan(run):
    with contextlib.closing(sqlite3.connect(run)) as database:
        for _ in database.execute("SELECT * FROM trials"):
            pass


def main():
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = build_model(folder / "model.gguf", layers=24, width=256, ffn=512, vocabulary=4096)
        run = folder / "local.db"
        ceilings = {"local": trials_per_s(model, run, LOCAL_TRIALS, lambda m, job: LocalPool(m, job, 1))}
        with two_dask_workers(scratch) as make_pool:
            ceilings["through Dask"] = trials_per_s(model, folder / "dask.db", DASK_TRIALS, make_pool)
        for name, ceiling in ceilings.items():
            print(
                f"coordinator, {name}: {ceiling:,.0f} trials/s, start-up included, which feeds "
                f"{ceiling * GPU_TRIAL_S:.0f} GPUs at {1000 * GPU_TRIAL_S:g} ms a trial "
                "(target: over 1,000 trials/s)"
            )
        scan_s = seconds(lambda: scan(run))
        report_s = seconds(lambda: campaign_report(run))
        page_s = seconds(lambda: campaign_report(run, html=folder / "page.html"))
        print(
            f"report over {LOCAL_TRIALS:,} rows ({run.stat().st_size / 1e6:.0f} MB): {report_s:.1f} s, "
            f"{report_s / scan_s:.1f} times a bare read of them; "
            f"{page_s:.1f} s with its page (target: seconds)"
        )


if __name__ == "__main__":
    main()
