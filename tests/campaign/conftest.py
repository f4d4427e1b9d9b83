import subprocess
import sys
import time

import psutil
import pytest

from faultscope.base.errors import FaultscopeError
from faultscope.campaign.commands import campaign_export, campaign_run


@pytest.fixture(scope="session")
def quick():
    """Options that keep a campaign on the tiny model short."""
    return {"tokens": 16, "workers": 1, "threads": 1}


@pytest.fixture(scope="session")
def unbroken(tiny, quick, tmp_path_factory):
    """A finished run of 400 trials, which tests only read."""
    path = tmp_path_factory.mktemp("unbroken") / "run.db"
    campaign_run(tiny, out=path, trials=400, **quick)
    return path


class Background:
    """A command in a process of its own, and every process that it was seen to start."""

    def __init__(self, arguments, **options):
        self.process = psutil.Popen(list(map(str, arguments)), stdout=subprocess.DEVNULL, **options)
        self.descendants = set()

    def wait_for_rows(self, run, at_least):
        deadline = time.monotonic() + 120
        while time.monotonic() < deadline and self.process.poll() is None:
            self.descendants.update(self.process.children(recursive=True))
            try:
                if sum(1 for _ in campaign_export(run)) >= at_least:
                    return
            except FaultscopeError:
                pass
            time.sleep(0.05)
        pytest.fail(f"The campaign ended or stalled before it had {at_least} rows.")

    def survivors(self):
        alive = psutil.wait_procs(list(self.descendants), timeout=0)[1]
        deadline = time.monotonic() + 20
        while alive and time.monotonic() < deadline:
            time.sleep(0.05)
            alive = [process for process in alive if _is_alive(process)]
        return alive


def _is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def background():
    """`background("faultscope", "campaign", ...)` starts `python -m faultscope campaign ...`."""
    started = []

    def start(*arguments, **options):
        started.append(Background([sys.executable, "-m", *arguments], **options))
        return started[-1]

    yield start
    for command in started:
        if command.process.poll() is None:
            command.process.kill()
        command.process.wait()
