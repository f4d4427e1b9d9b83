import hashlib

import gguf
import numpy as np
import psutil
import pytest

from faultscope import evaluate
from faultscope.llamacpp.hosted import Hosted
from faultscope.quality import scoring
from tests.support.models import build_model
from tests.support.requantize import requantize


def noisy(weights):
    return weights + np.random.default_rng(0).normal(0, weights.std(), weights.shape)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A base, two sound files, and a large one that the smallest beats."""
    folder = tmp_path_factory.mktemp("private folder")
    base = build_model(folder / "base.gguf", quant="F16", head_quant="F16")
    spoiled = requantize(base, folder / "[a](b).gguf", "Q5_0", edit={"token_embd.weight": noisy})
    return base, [requantize(base, folder / f"{kind}.gguf", kind) for kind in ("Q8_0", "Q4_0")] + [spoiled]


@pytest.mark.fast
def test_the_card_gives_each_files_facts_and_no_folder(cli, files, tmp_path):
    base, models = files
    table, page = tmp_path / "card.md", tmp_path / "card.html"
    options = ("--markdown", table, "--html", page, "--threads", 1, "--json")
    found = cli("eval", *models, "--against", base, *options).json
    rows = [line[2:-2].split(" | ") for line in table.read_text().splitlines() if line.startswith("|")][2:]
    assert [(row[0], row[5]) for row in rows] == [
        ("Q4_0.gguf", ""),
        (r"\[a\](b).gguf", "Q4_0.gguf"),
        ("Q8_0.gguf", ""),
    ]
    for row, index in zip(rows, (1, 2, 0), strict=True):
        scores, tensors = found["models"][index], gguf.GGUFReader(models[index]).tensors
        bits = 8 * sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors)
        kl = [float(word.strip("()")) for word in row[3].split() if word != "to"]
        assert float(row[2]) == pytest.approx(bits, abs=0.005)
        assert kl == pytest.approx([scores[key] for key in ("kl_mean", "kl_low", "kl_high")], rel=0.005)
        assert float(row[4][:-1]) == pytest.approx(100 * scores["top1_agreement"]["estimate"], rel=0.005)
        assert row[6] == hashlib.sha256(models[index].read_bytes()).hexdigest()
    for text in (table.read_text(), page.read_text()):
        assert "the built-in passage" in text and found["llama_cpp"]["build"] in text
        assert hashlib.sha256(base.read_bytes()).hexdigest() in text and "private" not in text
    assert "beaten on both" in page.read_text()


def test_a_model_alone_gets_its_perplexity(files, tmp_path):
    result = evaluate(files[0], markdown=tmp_path / "card.md", threads=1)
    assert f"| {result.bits_per_byte:.3f} |" in (tmp_path / "card.md").read_text()


def test_a_card_replaces_no_input_and_no_file_unasked(cli, files, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert "--force" in cli("eval", files[0], "--markdown", tmp_path / "README.md").err
    assert "never written to" in cli("eval", files[0], "--markdown", files[0], "--force").err
    assert (tmp_path / "README.md").read_text() == "mine"


def keeping_little(scorer):
    scorer._kept._max_size = 1000


@pytest.mark.skipif(not psutil.LINUX, reason="it reads the mappings of a process")
def test_one_model_is_held_at_a_time_and_logits_on_disk_score_the_same(files, monkeypatch):
    base, models = files
    in_memory, call, held = evaluate(models, against=base, threads=1), Hosted.call, []

    def watched(self, function, *arguments, **options):
        call(self, keeping_little)
        if function is scoring._Scorer.score:
            held.append([m.path for m in psutil.Process(self.pid).memory_maps() if m.path.endswith(".gguf")])
        return call(self, function, *arguments, **options)

    monkeypatch.setattr(Hosted, "call", watched)
    assert evaluate(models, against=base, threads=1) == in_memory
    assert held == [[str(path)] for path in (base, *models)]
