"""What people pass on holds neither their folders nor their text."""

import pytest

from tests.support.models import build_model
from tests.support.requantize import requantize

SECRET = "Zanzibar"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp(f"in {SECRET}")
    source = build_model(folder / "f16.gguf", quant="F16", head_quant="F16")
    requantize(source, folder / "q.gguf", "Q5_0")
    (folder / "text").write_text(f"{SECRET} is where the money went. " * 9)
    return folder


@pytest.mark.parametrize("command", ["risk", "blame"])
def test_a_page_has_no_folder_and_no_text(cli, folder, tmp_path, command):
    more = (
        ["--source", folder / "f16.gguf", "--suggest", folder / "recipe", "--budget", 8]
        if command == "blame"
        else []
    )
    probe = ["--text", folder / "text", "--tokens", 32, "--threads", 1]
    assert cli(command, folder / "q.gguf", *more, *probe, "--html", tmp_path / "page").status == 0
    page = (tmp_path / "page").read_text()
    assert "q.gguf" in page and SECRET not in page


@pytest.mark.parametrize(
    "command",
    [
        "eval --against f16.gguf",
        "inject --random 1 -o copy",
        "risk",
        "blame --source f16.gguf --suggest r --budget 8",
    ],
)
def test_json_has_no_more_folders_than_were_typed(cli, folder, monkeypatch, command):
    monkeypatch.chdir(folder)
    ran = cli(*command.split(), "q.gguf", "--text", "text", "--tokens", 32, "--threads", 1, "--json")
    assert ran.status == 0 and SECRET not in ran.out
