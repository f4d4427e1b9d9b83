"""The commands that compare files, under a closed pipe and a full disk."""

import os
import subprocess
import sys

import pytest

from tests.support.models import build_model
from tests.support.requantize import requantize


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Runs a command among a source and two files made from it, and holds it to leaving nothing there."""
    folder = tmp_path_factory.mktemp("comparing")
    source = build_model(folder / "f16.gguf", quant="F16", head_quant="F16", layers=1)
    for name, kind in (("a.gguf", "Q4_0"), ("b.gguf", "Q8_0")):
        requantize(source, folder / name, kind)

    def run_command(line, **options):
        command = [sys.executable, "-m", "faultscope", *line.split()]
        ran = subprocess.run(command, cwd=folder, stderr=subprocess.PIPE, text=True, **options)
        assert {path.name for path in folder.iterdir()} == {"a.gguf", "b.gguf", "f16.gguf"}
        return ran

    return run_command


@pytest.mark.parametrize(
    "line", ["diff a.gguf b.gguf --fail-on type_mix", "eval a.gguf b.gguf --against f16.gguf --max-kl 0"]
)
def test_a_failed_gate_survives_a_closed_pipe(run, line):
    reader, writer = os.pipe()
    os.close(reader)
    ran = run(line, stdout=writer)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (1, "")


@pytest.mark.posix
@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("diff a.gguf b.gguf --fail-on type_mix --html d.html", "Can't write d.html"),
        ("blame b.gguf --source f16.gguf --suggest recipe.txt", "make room there or set TMPDIR."),
    ],
)
def test_a_full_disk_is_named_and_leaves_no_output(run, line, words):
    import resource

    ran = run(line, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3000, 3000)))
    assert ran.returncode == 2
    assert words in ran.stderr
