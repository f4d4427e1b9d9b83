"""A command uses one version of each file throughout, or stops and keeps nothing."""

import itertools
import os
import shutil

import pytest

from faultscope.engine import Probe
from faultscope.engine.client import Engine
from faultscope.faults import Fault
from faultscope.layout.container import open_model
from faultscope.layout.sources import ChangedError, LocalFile
from faultscope.llamacpp.process import Worker
from faultscope.llamacpp.settings import Settings
from tests.support.ggufs import flipped
from tests.support.models import build_model
from tests.support.stores import names_in


def other_bytes(path):
    return flipped(path.read_bytes(), 8 * path.stat().st_size - 1)


def rename_over(path):
    before, new = path.stat(), path.with_name("incoming")
    new.write_bytes(other_bytes(path))
    os.utime(new, ns=(before.st_atime_ns, before.st_mtime_ns))
    new.replace(path)


def write_in_place(path):
    """As `rsync --inplace --times` does. A coarse clock may need a moment to tell the write from the last."""
    before, data = path.stat(), other_bytes(path)
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("rb+") as file:
            file.write(data)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copyfile(tiny, tmp_path / "model.gguf")


@pytest.mark.parametrize("change", [rename_over, write_in_place, os.unlink])
def test_no_shard_is_read_after_it_changed(tmp_path, change):
    opened = open_model(build_model(tmp_path / "set.gguf", shard_tensors=8))
    change(opened.paths[1])
    with pytest.raises(ChangedError, match="00002-of-00003"):
        opened.sha256()


@pytest.mark.parametrize("change", [rename_over, write_in_place])
@pytest.mark.parametrize(
    "command",
    [
        "seal -o out",
        "inject --bit 400000 --no-eval -o out",
        "inject --at activation --random 1 --tokens 8",
        "check",
        "eval --tokens 8",
        "blame --source {sound} --tokens 8 --suggest out",
        "risk --tokens 8",
        "diff {sound}",
    ],
)
def test_a_command_whose_model_changes_fails_and_writes_nothing(
    cli, tiny, model, monkeypatch, change, command
):
    read, changed = LocalFile.read, []

    def read_then_change(file, *span):
        data = read(file, *span)
        if not changed:
            changed.append(change(model))
        return data

    monkeypatch.chdir(model.parent)
    monkeypatch.setattr(LocalFile, "read", read_then_change)
    name, *arguments = (word.format(sound=tiny) for word in command.split())
    ran = cli(name, model, *arguments)
    assert (ran.status, "changed while" in ran.err, names_in(model.parent)) == (2, True, ["model.gguf"]), (
        ran.err
    )


def test_what_a_worker_read_by_path_does_not_count_after_a_change(model):
    file = LocalFile.open(model)
    with Worker() as worker:
        assert worker.call(os.path.getsize, file) == file.n_bytes
        rename_over(model)
        for call in ((os.path.getsize, file), (os.getpid,), (os.abort,)):
            with pytest.raises(ChangedError):
                worker.call(*call)


def test_an_engine_neither_measures_nor_restarts_on_another_version(model):
    with Engine(
        open_model(model), Probe(text="one two three " * 20, tokens=16), Settings(threads=1)
    ) as engine:
        write_in_place(model)
        for _ in ("running", "restarted"):
            with pytest.raises(ChangedError):
                engine.measure(Fault.of([]))
            engine.close()


def test_a_campaign_stops_when_its_model_is_replaced_and_resumes_on_the_first(
    cli, model, tiny, tmp_path, monkeypatch
):
    call, calls = Worker.call, itertools.count()
    other = build_model(tmp_path / "other.gguf", seed=1)

    def replace_midway(worker, *arguments, **options):
        if next(calls) == 80:
            other.replace(model)
        return call(worker, *arguments, **options)

    def run(name):
        small = "--trials", 100, "--only", "scale_exponent", "--tokens", 16, "--workers", 1, "--threads", 1
        return cli("campaign", "run", model, *small, "-o", tmp_path / name)

    assert run("clean.db").status == 0
    monkeypatch.setattr(Worker, "call", replace_midway)
    stopped = run("run.db")
    assert (stopped.status, "changed while" in stopped.out + stopped.err) == (2, True)
    shutil.copyfile(tiny, model)
    assert run("run.db").status == 0
    assert (
        cli("campaign", "export", tmp_path / "run.db").out
        == cli("campaign", "export", tmp_path / "clean.db").out
    )
