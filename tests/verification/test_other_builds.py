"""`verify` on conda-forge's builds of llama.cpp, and on their real llama-server."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from benchmarks.server_baseline import RunningServer, flip
from faultscope import open_model, verify
from tests.support.architectures import build_architecture
from tests.support.models import build_model

FOLDER = os.environ.get("FAULTSCOPE_TEST_BUILDS")
pytestmark = pytest.mark.skipif(not FOLDER, reason="`make test-builds` fetches the builds")
every_build = pytest.mark.parametrize("build", ["b8224", "b8646", "b9222"])


@every_build
@pytest.mark.real
def test_a_sound_build_agrees_where_blas_rounds_otherwise(real, build):
    result = verify(real("gpt2", "Q4_K_M"), runtime=Path(FOLDER, build))
    assert result.findings == []
    assert [(each.kind, each.tensor) for each in result.warnings] == [("rounding", "token_embd.weight")]


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35", "granitehybrid", "gemma4"])
def test_a_sound_build_agrees_where_its_graph_is_another(tmp_path, name):
    build_architecture(tmp_path / "model.gguf", name)
    assert verify(tmp_path / "model.gguf", runtime=Path(FOLDER, "b9222"), threads=1).findings == []


def test_a_build_whose_rope_calls_the_wrong_function_is_traced(tmp_path, tiny):
    for original in Path(FOLDER, "b9222", "lib").iterdir():
        copy = tmp_path / original.name
        if original.name.startswith(("libggml", "libllama")):
            shutil.copy(original, copy, follow_symlinks=False)
        else:
            copy.symlink_to(original)
    kernels = (tmp_path / "libggml-cpu.so").resolve()
    kernels.write_bytes(kernels.read_bytes().replace(b"\0powf\0", b"\0cosf\0"))
    result = verify(tiny, runtime=tmp_path, threads=1)
    assert (result.operations[0].op, result.operations[0].layer) == ("ROPE", 0)


@every_build
def test_a_real_server_that_loaded_a_flip_is_caught(tmp_path, build):
    model, baseline = build_model(tmp_path / "sound.gguf"), tmp_path / "baseline.json"
    bit = open_model(model).address("blk.0.ffn_down.weight", 0, "d", 14)
    program = str(Path(FOLDER, build, "bin", "llama-server"))
    with contextlib.closing(RunningServer(program, model, tmp_path, 1)) as server:
        server.load()
        assert verify(model, server=server.url, record=baseline, threads=1).agrees
        flip(server.file, bit)
        server.load()
        flip(server.file, bit)
        for options in ({}, {"baseline": baseline}):
            (finding,) = verify(server.file, server=server.url, threads=1, **options).findings
            assert finding.stage == "memory"
