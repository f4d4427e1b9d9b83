"""Choosing, naming and proving a build. A copy of the default one stands in for a user's own."""

import shutil
from pathlib import Path
from unittest import mock

import pytest

import faultscope
from faultscope import BuildError, InputError, OutputError
from faultscope.base.errors import EngineError
from faultscope.llamacpp import bindings, builds, proof, runtime
from faultscope.llamacpp.builds import VARIABLE, library_folder, library_in, proved
from faultscope.llamacpp.process import Worker, run_isolated
from faultscope.llamacpp.settings import Settings

QUICK = {"tokens": 16, "workers": 1, "threads": 1}


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    """A conda prefix."""
    prefix = tmp_path_factory.mktemp("my prefix")
    (prefix / "lib").mkdir()
    for path in library_folder().iterdir():
        if path.name.startswith(("libllama.", "llama.", "libggml", "ggml")) and path.is_file():
            shutil.copy(path, prefix / "lib")
    touch(prefix / "conda-meta/llama.cpp-9000-cpu_0.json")
    return prefix


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(b"no library")
    return path


@pytest.mark.fast
@pytest.mark.parametrize(
    ("library", "named", "build"),
    [
        ("lib/libllama.so", "bin", None),
        ("lib64/libllama.so.0", "", None),
        ("Cellar/llama.cpp/8680/lib/libllama.0.dylib", "Cellar/llama.cpp/8680", "b8680"),
        ("Library/bin/llama.dll", "", None),
        ("build/bin/libllama.so.0.0.9100", "build", "b9100"),
        ("build/bin/libllama.so.0.0.188", "", None),
        ("build/bin/Release/llama.dll", "build", None),
        ("llama-b9222/libllama.dylib", "", "b9222"),
        ("llama-b8500-bin-win-cpu-x64/llama.dll", "llama-b8500-bin-win-cpu-x64/llama.dll", "b8500"),
    ],
)
def test_each_kind_of_folder_is_found_and_named(library, named, build, tmp_path):
    (tmp_path / "bin").mkdir()
    folder = touch(tmp_path / library).parent.resolve()
    assert (library_folder(tmp_path / named), builds._name(folder)) == (folder, build)


def test_the_option_outranks_the_variable_and_path_is_the_last_resort(own, tmp_path, monkeypatch):
    on_path = touch(tmp_path / "lib/libllama.so").parent.resolve()
    (tmp_path / "bin").mkdir()
    monkeypatch.setattr(builds, "packaged_folder", lambda: None)
    monkeypatch.delenv("LLAMA_CPP_LIB_PATH", raising=False)
    monkeypatch.setenv(VARIABLE, str(own))
    assert library_folder() == (own / "lib").resolve()
    with builds.using(tmp_path):
        assert library_folder() == Path(Settings().llama_cpp) == on_path
    monkeypatch.delenv(VARIABLE)
    monkeypatch.setattr(shutil, "which", lambda name: str(tmp_path / "bin" / name))
    assert library_folder() == on_path
    monkeypatch.setattr(shutil, "which", lambda name: None)
    with pytest.raises(BuildError, match=r"No llama\.cpp was found"):
        library_folder()


@pytest.mark.parametrize("command", ["check", "eval", "seal"])
def test_a_build_that_cannot_be_driven_gives_no_verdict(command, cli, tiny, tmp_path):
    def refusal(folder):
        ran = cli(command, tiny, "--llama-cpp", folder)
        assert (ran.status, ran.out) == (2, "")
        return " ".join(ran.err.split())

    assert "does not exist" in refusal(tmp_path / "absent")
    assert "holds no shared llama library" in refusal(tmp_path)
    touch(tmp_path / "libllama.so")
    assert "can't drive" in refusal(tmp_path)


def test_a_library_that_is_not_llama_cpp_is_refused(own, tmp_path):
    other = library_in(own / "lib", "ggml-base")
    shutil.copy(other, tmp_path / other.name.replace("ggml-base", "llama"))
    with pytest.raises(BuildError, match="has no function llama_"):
        proved(tmp_path)


def _proof_with_a_member_lost(member, scratch):
    start = bindings.llama().llama_init_from_model

    def start_without(model, params):
        setattr(params, member, getattr(bindings.llama().llama_context_default_params(), member))
        return start(model, params)

    with mock.patch.object(runtime.llama(), "llama_init_from_model", start_without):
        proof.prove(scratch)


def test_the_proof_fails_if_any_parameter_is_misplaced(tmp_path):
    with Worker() as worker:
        for member in (
            "n_ctx",
            "n_seq_max",
            "n_threads",
            "kv_unified",
            "type_v",
            "flash_attn_type",
            "cb_eval",
        ):
            with pytest.raises(EngineError, match=r"it (misread|ignored)"):
                worker.call(_proof_with_a_member_lost, member, tmp_path)


def _build_run(_):
    return bindings.loaded_build()


def test_settings_carry_their_build_so_two_can_run_at_once(own):
    with Worker() as first, Worker() as second:
        assert first.call(_build_run, Settings(llama_cpp=str(own))).build == "b9000"
        assert second.call(_build_run, Settings()) == proved() != proved(own)
        with pytest.raises(BuildError, match="can't load both"):
            second.call(_build_run, Settings(llama_cpp=str(own)))


def _inner_build():
    return run_isolated(_build_run, None)


def test_a_workers_own_workers_take_its_build(own):
    with builds.using(own):
        assert run_isolated(_inner_build).build == "b9000"


def test_results_and_the_version_name_the_build_but_results_not_its_folder(own, cli, tiny):
    for command in (["check"], ["eval"], ["inject", "--random", 1, "--tokens", 8], ["risk", "--tokens", 8]):
        ran = cli(*command, tiny, "--llama-cpp", own, "--json")
        assert ran.json["llama_cpp"]["build"] == "b9000"
        assert own.name not in ran.out
    assert "b9000" in cli("--version", "--llama-cpp", own).out
    assert "in llama.cpp b9000" in cli("eval", tiny, "--llama-cpp", own).out
    assert str(proved()) in cli("--version").out
    assert faultscope.check(tiny).llama_cpp == proved()


def test_a_run_is_resumed_only_on_its_build_wherever_that_lies(own, tiny, tmp_path, caplog):
    run = tmp_path / "run.db"
    report = faultscope.campaign_run(tiny, out=run, trials=20, llama_cpp=own, **QUICK)
    assert report.llama_cpp == report.models[0].workers[0].baseline.llama_cpp == proved(own)
    assert own.name.encode() not in run.read_bytes()
    with pytest.raises(OutputError, match=r"the engine was llama\.cpp b9000"):
        faultscope.campaign_run(tiny, out=run, trials=30, **QUICK)
    faultscope.inject(run=run, trial=0)
    assert "ran on llama.cpp b9000" in caplog.text
    moved = shutil.copytree(own, tmp_path / "moved")
    assert faultscope.campaign_run(tiny, out=run, trials=30, llama_cpp=moved, **QUICK).models[0].trials == 30
    with library_in(moved / "lib", "ggml-cpu").open("ab") as library:
        library.write(b"compiled again")
    with pytest.raises(OutputError, match="the engine was"):
        faultscope.campaign_run(tiny, out=run, trials=40, llama_cpp=moved, **QUICK)


def test_a_spec_cannot_load_a_library(own, tiny, tmp_path):
    (tmp_path / "spec.toml").write_text(f"models = ['{tiny}']\n[engine]\nllama_cpp = '{own}'")
    with pytest.raises(InputError, match="can't name a build"):
        faultscope.campaign_plan(tmp_path / "spec.toml")
