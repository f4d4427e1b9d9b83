"""`diff --source --eval`: which file drifts less from the source."""

import functools
import os
import shutil

import gguf
import pytest

from faultscope.base.errors import InputError
from faultscope.compare import diff as diff_module
from faultscope.compare.diff import diff
from faultscope.compare.provenance import history
from faultscope.layout.sources.base import ChangedError
from faultscope.quality.evaluate import evaluate
from faultscope.report.diff.summary import verdict_lines
from tests.support.models import build_model
from tests.support.requantize import requantize
from tests.support.rewrite import rewrite


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("better")
    source = build_model(folder / "F16.gguf", quant="F16", head_quant="F16")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(history, "plans", functools.cache(history.plans))
        yield source, *(requantize(source, folder / f"{kind}.gguf", kind) for kind in ("Q4_0", "Q8_0"))


def test_the_finer_file_is_better_and_the_released_figures_keep_their_meaning(cli, files, tmp_path):
    source, coarse, fine = files
    options = "--source", source, "--eval", "--chunks", 3, "--threads", 1, "--html", tmp_path / "d.html"
    evaluation = cli("diff", coarse, fine, *options, "--json").json["evaluation"]
    assert evaluation["better"] == "b"
    assert [model["chunks"] for model in evaluation["against_source"]["models"]] == [3, 3]
    assert evaluation["kl_mean"] == evaluate(fine, against=coarse, threads=1).kl_mean
    assert evaluation["tokens_scored"] == 127
    assert "B is better: KL from the source is" in (tmp_path / "d.html").read_text()


def test_equal_weights_show_no_measurable_difference(cli, files, tmp_path):
    source, coarse, _ = files
    twin = rewrite(coarse, tmp_path / "twin.gguf", keys={"general.name": "twin"})
    out = cli(
        "diff", coarse, twin, "--source", source, "--eval", "--ctx", 64, "--chunks", 2, "--threads", 1
    ).out
    assert "No measurable difference: KL from the source" in out
    assert out.count("62 tokens scored in 2 windows") == 2


def test_a_quantized_source_works_with_a_note(files):
    _, coarse, fine = files
    result = diff(fine, coarse, source=fine, evaluate=True, chunks=2, threads=1)
    assert result.evaluation.better == "a"
    assert "is itself quantized" in result.notes[0]


@pytest.mark.parametrize(
    ("other", "words"),
    [({"seed": 1}, "another model"), ({"ffn": 96}, "shape"), ({"vocabulary": 300}, "vocabulary")],
)
def test_the_source_of_neither_file_is_refused(files, tmp_path, other, words):
    stranger = build_model(tmp_path / "x.gguf", quant="F16", head_quant="F16", **other)
    with pytest.raises(InputError, match=words):
        diff(*files[1:], source=stranger, evaluate=True)


def test_with_another_tokenizer_what_can_still_be_compared_is_said(files, tmp_path):
    source, coarse, fine = files
    tokens = gguf.GGUFReader(fine).fields["tokenizer.ggml.tokens"].contents()
    other = rewrite(fine, tmp_path / "b.gguf", keys={"tokenizer.ggml.tokens": [*tokens[:-1], "th"]})
    result = diff(coarse, other, source=source, evaluate=True, threads=1)
    assert (result.causes[0].kind, result.evaluation) == ("tokenizer", None)
    assert "Bits per byte" in result.notes[-1]


def test_a_file_replaced_between_comparing_and_scoring_stops_the_command(files, tmp_path, monkeypatch):
    source, coarse, fine = files
    ours = shutil.copy(coarse, tmp_path / "a.gguf")

    def replace_it(*_):
        shutil.copy(fine, tmp_path / "new.gguf").replace(ours)
        return None, []

    monkeypatch.setattr(diff_module, "_evaluate_pair", replace_it)
    with pytest.raises(ChangedError, match=r"a\.gguf changed"):
        diff(ours, coarse, source=source, evaluate=True, html=tmp_path / "d.html")
    assert not (tmp_path / "d.html").exists()


@pytest.mark.posix
def test_a_piped_text_is_scored_and_blame_is_advised_only_where_it_runs(files, tmp_path):
    source, coarse, fine = files
    stranger = build_model(tmp_path / "x.gguf", seed=1)
    for worse, advised in ((coarse, True), (stranger, False)):
        reader, writer = os.pipe()
        os.write(writer, b"The quick brown fox jumps over the lazy dog. " * 4)
        os.close(writer)
        result = diff(fine, worse, source=source, evaluate=True, text=f"/dev/fd/{reader}", threads=1)
        os.close(reader)
        assert result.evaluation.better == "a"
        assert (f"faultscope blame {worse} --source {source}" in str(list(verdict_lines(result)))) == advised


def test_a_truncated_file_is_still_compared(files, tmp_path):
    source, coarse, fine = files
    (tmp_path / "cut.gguf").write_bytes(fine.read_bytes()[:-5000])
    result = diff(coarse, tmp_path / "cut.gguf", source=source, evaluate=True)
    assert any("B is damaged" in cause.message for cause in result.causes)
    assert "Perplexity was not measured" in result.notes[-1]
