"""The README and the manual, held to what they say. Their commands run as written, on tiny stand-ins."""

import glob
import itertools
import re
import shlex
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats

import faultscope
from tests.support.chat import projector, template
from tests.support.checkpoints import write_checkpoint
from tests.support.models import build_model
from tests.support.stores import ollama_model

ROOT = Path(__file__).parent.parent
# The references are generated, and tests/test_study.py holds the study's page.
NOT_RUN = ("cli.md", "api-reference.md", "study.md")
PAGES = [ROOT / "README.md", *sorted(p for p in (ROOT / "docs").glob("*.md") if p.name not in NOT_RUN)]
NEEDS_OTHER_MACHINES = re.compile(r"--gpu-layers|--checkpoint|--runtime|--server|tcp://")
# A command is changed in only two ways: places that a tiny model lacks, and what a campaign may spend.
SMALLER = {
    "0x2faf081": "0xb081",
    "blk.12.": "blk.1.",
    "blk.3.": "blk.1.",
    "--block 1033": "--block 33",
    "--layer 12": "--layer 1",
    "--layer 0-5": "--layer 0-1",
}
FRUGAL = ["--workers", "1", "--threads", "1", "--tokens", "16", "--no-defences"]
FEW_TRIALS = ["--trials", "20"]
# The exit status is 0, but for these. `check --run` is right that random weights write garbage.
FINDS_SOMETHING = re.compile(r"faultscope (diff (?!.*--fail-on)|check damaged|check .*--run)")
COPIES = {
    "Q4_0": [
        "model.gguf",
        "sound.gguf",
        "q4.gguf",
        "ours.gguf",
        "released.gguf",
        "out/a-Q4_K_M.gguf",
        "gpt2-Q4_K_M.gguf",
        "models/model.gguf",
    ],
    "Q8_0": ["q8.gguf", "theirs.gguf", "candidate.gguf", "out/a-Q5_K_M.gguf"],
    "F16": ["f16.gguf", "gpt2-F16.gguf", "my-model-BF16.gguf"],
}
TERMS = ("hard failure", "loud", "probe", "head", "seal")


def examples_of(page):
    """Each fenced block, with its language."""
    return re.findall(r"^```(\w*)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def commands_in(block):
    lines = re.findall(r"^(?:\$ )?(faultscope .*)$", block.replace("\\\n", " "), re.MULTILINE)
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
    (folder / "mmproj.gguf").write_bytes(projector())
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


def run_line(line, cli):
    """As a shell would, but in this process, which saves a second of imports for each."""
    for large, small in SMALLER.items():
        line = line.replace(large, small)
    command, _, output = line.partition(" > ")
    _, *words = shlex.split(command, comments=True)
    words = [match for word in words for match in sorted(glob.glob(word)) or [word]]  # noqa: PTH207
    if words[:2] == ["campaign", "run"]:
        # A run that `fit-risk` learns from needs all its trials.
        words += FRUGAL if "scale_exponent" in words else FRUGAL + FEW_TRIALS
    ran = cli(*words)
    assert (ran.status, bool(ran.out)) == (int(bool(FINDS_SOMETHING.match(line))), True), f"{line}\n{ran}"
    if output:
        Path(output).write_text(ran.out)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(commands_in(block) for _, block in examples_of(page))],
    ids=lambda page: page.name,
)
def test_a_pages_examples_run_in_order(page, cli, stand_ins, tmp_path, monkeypatch):
    set_the_scene(page, tmp_path, stand_ins, monkeypatch)
    for language, block in examples_of(page):
        if language == "python" and '.gguf"' in block:
            exec(block, {"faultscope": faultscope})
        for line in commands_in(block):
            run_line(line, cli)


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


@pytest.mark.parametrize("page", [*PAGES, ROOT / "docs" / "study.md"], ids=lambda page: page.name)
def test_a_page_defines_its_terms_or_links_the_glossary_by_their_first_use(page):
    prose = re.sub(
        r"```.*?```|`[^`]*`|\]\((?!\S*glossary)[^)]*\)|^#.*?$", "", page.read_text(), flags=re.M | re.S
    )
    paragraphs = itertools.takewhile(lambda text: "glossary.md" not in text, prose.split("\n\n"))
    undefined, defined = [], set(TERMS if page.name == "glossary.md" else ())
    for paragraph in paragraphs:
        bold = " ".join(re.findall(r"\*\*(.+?)\*\*", paragraph.replace("\n", " ")))
        defined.update(term for term in TERMS if term in bold)
        used = re.findall(rf"(?<!attention )(?<!KV )\b({'|'.join(TERMS)})s?\b", paragraph.replace("\n", " "))
        undefined += [term for term in used if term not in defined]
    assert undefined == [], "Put each in bold where it is defined, or link glossary.md first."


def test_the_worked_example_of_an_interval():
    page = (ROOT / "docs" / "statistics.md").read_text()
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
