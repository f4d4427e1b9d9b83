"""Whatever happens in a worker reaches its parent as an exception, and no worker outlives its parent."""

import ctypes
import os
import subprocess
import sys
import threading
import time

import psutil
import pytest

from faultscope.base.errors import EngineError, InputError
from faultscope.layout.quants import type_by_name
from faultscope.llamacpp.process import Worker, WorkerDiedError, run_isolated


@pytest.mark.fast
def test_a_worker_keeps_its_state_and_survives_exceptions(tmp_path):
    with Worker(env={"CHOSEN_GPU": "3"}) as worker:
        worker.call(os.chdir, tmp_path)
        with pytest.raises(InputError, match="no ggml type"):
            worker.call(type_by_name, "Q9")
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            worker.call(divmod, 1, 0)
        with pytest.raises(EngineError, match="out of memory"):
            worker.call(bytearray, 1 << 60)
        assert (worker.call(os.getcwd), worker.call(os.getenv, "CHOSEN_GPU")) == (str(tmp_path), "3")
    assert not psutil.pid_exists(worker.pid)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (
            (exec, "import os; os.write(2, b'failed'); os.abort()"),
            "(SIGABRT|abort..): failed",
        ),
        ((ctypes.string_at, 8), "SIGSEGV|access violation"),
        ((os._exit, 4), "status 4"),
    ],
)
@pytest.mark.fast
def test_a_death_is_reported_with_its_last_words(call, words):
    with pytest.raises(WorkerDiedError, match=words) as death:
        run_isolated(*call)
    assert not death.value.timed_out


def test_a_hang_is_ended_by_its_timeout():
    with Worker() as worker:
        with pytest.raises(WorkerDiedError) as death:
            worker.call(time.sleep, 600, timeout_s=0.2)
        assert death.value.timed_out and not psutil.pid_exists(worker.pid)


def test_another_thread_can_end_a_call():
    with Worker() as worker, pytest.raises(WorkerDiedError, match=r"SIGKILL|status 1") as death:
        threading.Timer(0.2, worker.kill).start()
        worker.call(time.sleep, 600)
    assert death.value.killed


def test_a_busy_worker_ends_when_its_parent_is_killed():
    hang = "import os, time; os.kill(os.getppid(), 9); time.sleep(600)"
    script = (
        "from faultscope.llamacpp.process import Worker\n"
        f"worker = Worker(); print(worker.pid, flush=True); input(); worker.call(exec, {hang!r})"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        worker = psutil.Process(int(parent.stdout.readline()))
        parent.communicate(b"\n")
    assert abs(parent.returncode) == 9
    deadline = time.monotonic() + 60
    try:
        while worker.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    except psutil.NoSuchProcess:
        pass


@pytest.mark.parametrize(
    ("own", "gives_way", "spins"),
    [
        ({}, True, "200"),
        ({}, False, None),
        ({"GOMP_SPINCOUNT": "7"}, True, "7"),
        ({"OMP_WAIT_POLICY": "active"}, True, None),
    ],
)
def test_waiting_threads_give_way_unless_the_user_has_chosen(monkeypatch, own, gives_way, spins):
    for name in ("GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    for name, value in own.items():
        monkeypatch.setenv(name, value)
    with Worker(gives_way=gives_way) as worker:
        assert worker.call(os.getenv, "GOMP_SPINCOUNT") == spins
