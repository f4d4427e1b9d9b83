"""The README and the manual, held to what they say. Their commands run as written, on tiny stand-ins."""

import glob
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace
from typing import get_args

import numpy as np
import pytest
from scipy import stats

import faultscope
from faultscope.compare.records import CauseKind
from faultscope.integrity.findings import Verdict
from faultscope.llamacpp.builds import library_folder
from faultscope.verification.records import Stage
from tests.support.chat import template
from tests.support.checkpoints import write_checkpoint, write_loadable
from tests.support.model_server import MockLlamaServer
from tests.support.models import build_model
from tests.support.stores import ollama_model

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"
MANUAL = sorted(DOCS.glob("*/*.md"))
# The examples of `--help` are only parsed, and tests/test_guide.py runs the Python guide.
PAGES = [ROOT / "README.md", *(page for page in MANUAL if page.name not in ("cli.md", "experiment.md"))]
NEEDS_OTHER_MACHINES = re.compile(r"--gpu-layers|tcp://")
# A command is changed only in the places and sides that it names, and in what a campaign may spend.
SMALLER = {
    "0x2faf081": "0xb081",
    "blk.12.": "blk.1.",
    "blk.3.": "blk.1.",
    "--block 1033": "--block 33",
    "--layer 12": "--layer 1",
    "--layer 0-5": "--layer 0-1",
    "model.gguf --checkpoint": "my-model-F16.gguf --checkpoint",
    "hf:HuggingFaceTB/SmolLM2-135M-Instruct": "my-model",
}
FRUGAL = ["--workers", "1", "--threads", "1", "--tokens", "16", "--no-defences"]
FEW_TRIALS = ["--trials", "20"]
# The exit status is 0, but for these.
FINDS_SOMETHING = re.compile(r"faultscope (diff (?!.*--fail-on)|check damaged)")
COPIES = {
    "Q4_0": ["model.gguf", "released.gguf", "models/model.gguf"],
    "Q8_0": ["candidate.gguf"],
    "F16": ["f16.gguf"],
}


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def examples_of(page):
    """Each fenced block, with its language."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def commands_in(block):
    script = block.replace("\\\n", " ").replace(" || ", "\n")
    lines = re.findall(r"^(?:\$ )?(faultscope .*)$", script, re.MULTILINE)
    return [line for line in lines if not NEEDS_OTHER_MACHINES.search(line)]


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """A tiny model in each format, a manifest by which the zoo builds from one, and a cache."""
    folder = tmp_path_factory.mktemp("stand-ins")
    sizes = {
        "ffn": 64,
        "context": 1024,
        "metadata": {"tokenizer.chat_template": template("> ", "{{ eos_token }}")},
    }
    for quant in COPIES:
        build_model(
            folder / f"{quant}.gguf", quant=quant, head_quant="F16" if quant == "F16" else "Q8_0", **sizes
        )
    (folder / "zoo.toml").write_text('models.smollm2-135m.path = "F16.gguf"\nmodels.gpt2.path = "F16.gguf"')
    return folder


def set_the_scene(page, folder, stand_ins, monkeypatch):
    """Put a stand-in wherever the manual supposes a file, a store or a model of the zoo."""
    for quant, names in COPIES.items():
        for name in names:
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(stand_ins / f"{quant}.gguf", folder / name)
    # Damage can make random weights predict better, so only a proof shows that this is the intact copy.
    faultscope.seal(folder / "model.gguf")
    (folder / "addresses.txt").write_text("400000\n")
    write_checkpoint(folder / "EleutherAI" / "pythia-160m", "gptneox")
    ollama_model(folder / "store", "tiny:latest", [("model", (folder / "model.gguf").read_bytes())])
    for _, block in examples_of(page):
        if block.startswith('{"prompt"'):
            (folder / "questions.jsonl").write_text(block)
    monkeypatch.setenv("FAULTSCOPE_ZOO_MANIFEST", str(stand_ins / "zoo.toml"))
    monkeypatch.setenv("FAULTSCOPE_CACHE", str(stand_ins / "cache"))
    monkeypatch.setenv("OLLAMA_MODELS", str(folder / "store"))
    monkeypatch.chdir(folder)
    if "--checkpoint" in page.read_text("utf-8"):
        write_loadable(folder / "my-model")
        faultscope.zoo_build("./my-model", quant="F16", out=folder)


def run_line(line, cli, sides):
    """As a shell would, but in this process, which saves a second of imports for each."""
    for large, small in (SMALLER | sides).items():
        line = line.replace(large, small)
    command, _, output = line.partition(" > ")
    _, *words = shlex.split(command, comments=True)
    words = [match for word in words for match in sorted(glob.glob(word)) or [word]]  # noqa: PTH207
    if words[:2] == ["campaign", "run"]:
        # A run that `fit-risk` learns from needs all its trials.
        words += FRUGAL if "scale_exponent" in words else FRUGAL + FEW_TRIALS
    ran = cli(*words)
    expected = int(bool(FINDS_SOMETHING.match(line))), "--quiet" not in words
    assert (ran.status, bool(ran.out)) == expected, f"{line}\n{ran}"
    if output:
        Path(output).write_text(ran.out)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(commands_in(block) for _, block in examples_of(page))],
    ids=name_of,
)
def test_a_pages_examples_run_in_order(page, cli, stand_ins, tmp_path, monkeypatch):
    set_the_scene(page, tmp_path, stand_ins, monkeypatch)
    with MockLlamaServer(tmp_path / "model.gguf") as server:
        sides = {"http://localhost:8080": server.url, "./llama.cpp/build": shlex.quote(str(library_folder()))}
        for language, block in examples_of(page):
            if language == "python" and '.gguf"' in block:
                exec(block, {"faultscope": faultscope})
            for line in commands_in(block):
                run_line(line, cli, sides)


@pytest.mark.real
def test_the_readme_shows_what_check_really_prints(real, cli, tmp_path, monkeypatch):
    [example] = [block for _, block in examples_of(ROOT / "README.md") if "$ faultscope check" in block]
    inject, check = commands_in(example)
    monkeypatch.chdir(tmp_path)
    Path("smollm2-135m-Q4_0.gguf").symlink_to(real("smollm2-135m", "Q4_0"))
    assert cli(*inject.split()[1:], "--no-eval").status == 0
    # A file that an earlier release built has a shorter header, which moves the addresses.
    shown, printed = (
        re.sub(r"(byte|bit) [\d,]{9,}", r"\1", text).split()
        for text in (example.partition(check)[2], cli(*check.split()[1:]).out)
    )
    assert len(shown) > 20 and printed[: len(shown)] == shown


@pytest.mark.parametrize("page", MANUAL, ids=name_of)
def test_a_page_links_the_glossary_and_is_in_the_index(page):
    index = (DOCS / "README.md").read_text("utf-8")
    assert f"({page.relative_to(DOCS).as_posix()})" in index
    assert page.name == "glossary.md" or "glossary.md)" in page.read_text("utf-8")


def test_the_guides_stay_short():
    assert sum(len(page.read_text("utf-8").split()) for page in DOCS.glob("guides/*.md")) <= 8000


def test_every_kind_of_cause_and_every_verdict_is_in_the_reference():
    for name, kinds in (("causes.md", CauseKind), ("findings.md", Verdict), ("findings.md", Stage)):
        page = (DOCS / "reference" / name).read_text("utf-8")
        assert [kind for kind in get_args(kinds) if f"`{kind}`" not in page] == []


def test_the_worked_example_of_an_interval():
    page = (DOCS / "method" / "statistics.md").read_text("utf-8")
    strata = [
        [int(cell.replace(",", "")) for cell in row]
        for row in re.findall(r"^\| (?:Exponents|Codes)" + r" \| ([\d,]+)" * 4, page, re.MULTILINE)
    ]
    n_bits, n_trials, n_hard, weights = np.array(strata).T
    assert list(weights) == list(n_bits / n_trials)

    def ours(n_trials):
        rows = [
            SimpleNamespace(
                model="m",
                trial_id=(h, i),
                stratum=h,
                population=n_bits[h],
                weight=n_bits[h] / n,
                hard=i < n_hard[h],
            )
            for h, n in enumerate(n_trials)
            for i in range(n)
        ]
        rate = faultscope.estimate_rate(rows, "hard")
        assert rate.estimate == pytest.approx(0.002)
        return rate.low, rate.high

    # The two published intervals, from their own formulas.
    shares, rates = weights / n_bits.sum(), n_hard / n_trials
    estimate = shares @ n_hard
    n_effective = (
        estimate * (1 - estimate) / (shares**2 @ (n_trials**2 * rates * (1 - rates) / (n_trials - 1)))
    )
    hits, misses = estimate * n_effective, (1 - estimate) * n_effective
    means = np.array([estimate, estimate + shares.max()])
    variances = shares**2 @ n_hard + np.array([0, shares.max() ** 2])
    intervals = {
        "faultscope": ours(n_trials),
        "Korn and Graubard": stats.beta.ppf([0.025, 0.975], [hits, hits + 1], [misses + 1, misses]),
        "Fay and Feuer": stats.gamma.ppf([0.025, 0.975], means**2 / variances, scale=variances / means),
        "faultscope, after 10,000 trials among the codes with no failure": ours([100, 10_000]),
    }
    shown = [
        f"| {name} | {100 * low:#.3g}% to {100 * high:#.3g}% |" for name, (low, high) in intervals.items()
    ]
    assert re.findall(r"^\|.*% to .*", page, re.MULTILINE) == shown
