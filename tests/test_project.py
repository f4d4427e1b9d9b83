"""The public face of the project: its API, its help and its docs."""

import ast
import re
import shlex
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import click
import msgspec
import pytest

import faultscope
from docs import reference
from faultscope.campaign.options import SPEC_KEYS
from faultscope.campaign.spec import make_spec
from faultscope.cli import campaign
from faultscope.cli.main import main

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").rglob("*.md"))]


@pytest.mark.fast
def test_type_checkers_and_programs_see_the_same_api():
    tree = ast.parse(Path(faultscope.__file__).with_suffix(".pyi").read_text())
    declared = {node.asname for node in ast.walk(tree) if isinstance(node, ast.alias) and node.asname}
    assert declared == set(faultscope.__all__)
    assert all(getattr(faultscope, name).__name__ == name for name in declared)


@pytest.mark.fast
def test_no_two_classes_share_a_name():
    homes = defaultdict(list)
    for path in (ROOT / "faultscope").rglob("*.py"):
        for name in re.findall(r"^class (\w+)", path.read_text("utf-8"), re.MULTILINE):
            homes[name].append(path.relative_to(ROOT).as_posix())
    assert homes["ModelFile"] == ["faultscope/layout/model_file.py"]
    assert {name: paths for name, paths in homes.items() if len(paths) > 1} == {}


def test_the_generated_references_are_current():
    assert reference.API_PAGE.read_text("utf-8") == reference.api_reference()
    assert reference.PAGE.read_text("utf-8") == reference.reference()


@pytest.mark.fast
def test_every_key_of_a_spec_has_an_option_and_a_place_in_the_manual():
    def keys(table, prefix=""):
        for name, value in table.items():
            yield from keys(value, f"{name}.") if isinstance(value, dict) else [prefix + name]

    spec = msgspec.to_builtins(make_spec({"models": ["m.gguf"], "generation": {}}, {}))
    implied = {
        "models",
        "zoo",
        "probe.allow_short",
        "faults.models",
        "engine.llama_cpp",
        *keys(spec["functions"], "functions."),
    }
    assert set(keys(spec)) - implied == set(SPEC_KEYS.values())
    flags = [each.opts + each.secondary_opts for each in campaign.run.params if each.name in SPEC_KEYS]
    assert len(flags) == len(SPEC_KEYS.keys() - {"passage"})
    manual = (ROOT / "docs" / "reference" / "campaigns.md").read_text("utf-8")
    assert [key for key in SPEC_KEYS.values() if f"`{key.rpartition('.')[2]}`" not in manual] == []


@pytest.mark.fast
def test_every_command_has_examples_and_json():
    for context in reference.contexts():
        if not isinstance(context.command, click.Group):
            assert "Examples:" in context.get_help() and "--json" in context.get_help(), context.command_path


def test_the_help_lists_commands_under_their_jobs(cli):
    sections = {part.split(":")[0]: part for part in cli("--help").out.split("\n\n")}
    assert re.findall(r"^  (\S+)", sections["Protect and mend files"], re.M) == ["seal", "repair"]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere_and_shown_commands_parse(page):
    text = page.read_text("utf-8")
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (path, anchor)
    for line in re.findall(r"^(?:\$ |  )?faultscope ([a-z].*)$", text.replace("\\\n", " "), re.MULTILINE):
        if line.split()[0] in main.list_commands(None):
            command, arguments = main, shlex.split(re.split(r" [|>]", line)[0], comments=True)
            while isinstance(command, click.Group):
                command = command.get_command(None, arguments.pop(0))
            assert command.make_context(command.name, arguments)


def test_shell_completion_offers_commands_and_options(monkeypatch):
    def complete(words):
        script = "from faultscope.cli.main import main; main(prog_name='faultscope')"
        monkeypatch.setenv("_FAULTSCOPE_COMPLETE", "bash_complete")
        monkeypatch.setenv("COMP_WORDS", words)
        monkeypatch.setenv("COMP_CWORD", str(len(words.split()) - 1))
        return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout.split()

    assert complete("faultscope in") == ["plain,inspect", "plain,inject"]
    assert complete("faultscope inject --only scale_e") == ["plain,scale_exponent"]


@pytest.mark.real
def test_the_demo_answers_its_three_questions_and_writes_a_page(cli, tmp_path, monkeypatch):
    monkeypatch.setattr("faultscope.tour._PRECISION", None)
    monkeypatch.setattr("faultscope.tour._MAX_PASSES", 12)
    ran = cli("demo", "--out", tmp_path)
    answers = (
        r"damaged: .*exponent bit 4 flipped",
        r"smollm2-135m-Q4_K_M.gguf is better",
        r"requantized$",
        r"(benign|masked):",
        r"collapsed:",
        r"smollm2-135m-Q4_0.gguf: hard failures per random flip",
    )
    assert re.search(".*".join(f"^{answer}" for answer in answers), ran.out, re.MULTILINE | re.DOTALL)
    assert "<svg" in (tmp_path / "demo.html").read_text()
