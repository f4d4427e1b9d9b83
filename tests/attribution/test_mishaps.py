"""A `blame` that is killed, or whose disk fills, leaves no half of an output and keeps the old ones."""

import signal
import subprocess
import sys

import psutil
import pytest

from faultscope.attribution import judge
from faultscope.llamacpp.process import Worker
from tests.support.models import build_model
from tests.support.requantize import requantize
from tests.support.stores import names_in

OLD = {"page.html": "an old page", "recipe.txt": "an old recipe"}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "source.gguf"
    source = build_model(path, quant="F16", head_quant="F16", layers=1)
    return requantize(source, path.with_name("model.gguf"), "Q4_0"), source


@pytest.fixture
def command(files, tmp_path):
    """It would replace the outputs of an earlier run."""
    for name, text in OLD.items():
        (tmp_path / name).write_text(text)
    options = ["--tokens=16", "--threads=1", "--force", "--html", tmp_path / "page.html"]
    return [sys.executable, "-m", "faultscope", "blame", files[0], "--source", files[1], *options]


def suggesting(folder):
    return ["--suggest", folder / "recipe.txt", "--size=1MB"]


def outputs(folder):
    return {name: (folder / name).read_text() for name in names_in(folder) if not name.startswith(".")}


def stopped_while_judging(command, signal_number):
    """The exit status, and whichever of its workers outlive it."""
    with psutil.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        assert any("building the recipe" in line for line in process.stderr)
        while not (workers := process.children(recursive=True)):
            with pytest.raises(psutil.TimeoutExpired):
                process.wait(0.01)
        process.send_signal(signal_number)
        assert "Traceback" not in process.stderr.read()
        status = process.wait()
    _, left = psutil.wait_procs(workers, timeout=5)
    return status, [worker for worker in left if worker.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.posix
def test_a_kill_keeps_the_old_outputs_and_the_next_run_clears_its_drafts(command, tmp_path):
    command += suggesting(tmp_path)
    assert stopped_while_judging(command, signal.SIGKILL) == (-signal.SIGKILL, [])
    assert outputs(tmp_path) == OLD and len(names_in(tmp_path)) > len(OLD)
    subprocess.run(command, check=True, capture_output=True)
    assert names_in(tmp_path) == list(OLD)
    assert all(text != OLD[name] for name, text in outputs(tmp_path).items())


@pytest.mark.posix
@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_leaves_nothing_behind(command, signal_number, tmp_path):
    status, workers = stopped_while_judging([*command, *suggesting(tmp_path)], signal_number)
    assert status != 0 and not workers
    assert outputs(tmp_path) == OLD and names_in(tmp_path) == list(OLD)


@pytest.mark.posix
def test_a_disk_that_fills_at_the_page_keeps_the_old_one(command, tmp_path):
    import resource

    ran = subprocess.run(
        command,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2048, 2048)),
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 2 and f"Can't write {tmp_path / 'page.html'}" in ran.stderr, ran.stderr
    assert outputs(tmp_path) == OLD and names_in(tmp_path) == list(OLD)


@pytest.mark.posix
def test_a_disk_that_fills_while_the_recipe_is_built_is_named(cli, command, tmp_path, monkeypatch):
    import resource

    def with_little_room():
        worker = Worker()
        worker.call(resource.setrlimit, resource.RLIMIT_FSIZE, (2048, 2048))
        return worker

    monkeypatch.setattr(judge, "Worker", with_little_room)
    ran = cli(*command[3:], *suggesting(tmp_path))
    assert ran.status == 2 and f"beside {tmp_path / 'recipe.txt'}" in ran.err, ran.err
    assert outputs(tmp_path) == OLD and names_in(tmp_path) == list(OLD)
