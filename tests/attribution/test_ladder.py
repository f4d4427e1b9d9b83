"""Several sizes from one search, which resumes, and which must beat llama-quantize's own mixes."""

import shlex

import numpy as np
import pytest

from faultscope import blame, evaluate, zoo_build
from faultscope.attribution import judge, suggest
from faultscope.attribution.client import SwapClient
from faultscope.attribution.kept import KeptRuns
from faultscope.attribution.swap import Swapper
from faultscope.engine.types import long_passage
from faultscope.layout.container import open_model
from faultscope.quality.scoring import Scoring
from faultscope.report.blame import blame_page
from tests.support.models import build_model

QUICK = {"threads": 1, "tokens": 32}


def built(source, label, folder, **options):
    zoo_build(source, quant=label, out=folder, threads=1, **options)
    return next(folder.glob("*.gguf"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A source whose ffn_down can take K-quants, and two of llama.cpp's own mixes of it."""
    folder = tmp_path_factory.mktemp("ladder")
    source = build_model(folder / "source.gguf", quant="F16", head_quant="F16", layers=1, ffn=256)
    return source, {label: built(source, label, folder / label) for label in ("Q4_K_M", "Q3_K_M")}


def test_each_size_gets_a_recipe_and_a_label_that_fit_it(cli, files, tmp_path):
    source, plain = files
    sizes = [path.stat().st_size for path in plain.values()]
    options = ["--suggest", tmp_path / "r.txt", *(f"--size={size}" for size in sizes), "--threads=1"]
    found = cli("blame", plain["Q4_K_M"], "--source", source, *options, "--json").json
    assert {path.name for path in tmp_path.iterdir()} == {f"r-{size}.txt" for size in sizes}
    for label, size, each in zip(plain, sizes, found["suggestions"], strict=True):
        rival = evaluate(plain[label], against=source, long=True, windows=each["recipe"]["chunks"], threads=1)
        assert shlex.split(each["command"])[-1] == each["plain"]["label"] == label
        assert (each["plain"]["n_bytes"], each["plain"]["scores"]["kl_mean"]) == (size, rival.kl_mean)
        assert each["recipe"]["kl_mean"] <= rival.kl_mean
        file = built(source, label, tmp_path / label, tensor_type_file=each["path"])
        assert file.stat().st_size == each["n_bytes"] <= size


def test_a_recipe_that_loses_to_the_plain_mix_gives_way_to_it(files, tmp_path, monkeypatch):
    def smallest(units, sizes, *_):
        return [[min(unit.n_bytes, key=unit.n_bytes.get) for unit in units] for _ in sizes], 0

    source, plain = files
    monkeypatch.setattr(suggest, "fit_types", smallest)
    size = plain["Q4_K_M"].stat().st_size
    found = blame(plain["Q3_K_M"], source=source, suggest=tmp_path / "r", size=size, **QUICK)
    assert not found.suggestion.plain.beaten and found.suggestion.plain.kl_difference.low > 0
    assert "No recipe was found that measurably beats plain Q4_K_M" in blame_page(found)
    file = built(source, "Q8_0", tmp_path / "built", tensor_type_file=tmp_path / "r")
    ours, theirs = ([t.type for t in open_model(path).tensors] for path in (file, plain["Q4_K_M"]))
    assert ours == theirs


def test_a_stopped_search_resumes_and_other_conditions_start_afresh(files, tmp_path, monkeypatch):
    source, plain = files
    runs, call = [], SwapClient.call

    def counted(self, function, *arguments, **options):
        if function in (Swapper.kl_swapped, Swapper.kl_requantized):
            if len(runs) == stop_at:
                raise KeyboardInterrupt
            runs.append(arguments[:2])
        return call(self, function, *arguments, **options)

    def search(cache, **options):
        runs.clear()
        monkeypatch.setenv("FAULTSCOPE_CACHE", str(tmp_path / cache))
        return blame(plain["Q4_K_M"], source=source, suggest=tmp_path / "r", force=True, **QUICK | options)

    monkeypatch.setattr(SwapClient, "call", counted)
    stop_at = None
    whole, all_runs = search("a"), list(runs)
    stop_at = len(all_runs) - 1
    with pytest.raises(KeyboardInterrupt):
        search("b")
    assert search("b") == whole and runs == all_runs[-1:]
    stop_at = 1
    with pytest.raises(KeyboardInterrupt):
        search("b", tokens=33)
    assert runs == all_runs[:1]


def test_files_that_were_judged_are_not_run_again_and_no_tensors_stay_in_the_cache(
    files, tmp_path, monkeypatch
):
    source, plain = files
    scored, scores = [], Scoring.scores

    def counted(self, candidates, **options):
        scored.extend(each.name for each in candidates)
        return scores(self, candidates, **options)

    monkeypatch.setenv("FAULTSCOPE_CACHE", str(tmp_path))
    monkeypatch.setattr(Scoring, "scores", counted)
    options = {"source": source, "suggest": tmp_path / "r", "force": True, **QUICK}
    first = blame(plain["Q4_K_M"], **options)
    assert len(set(scored)) > 1 and not list(tmp_path.glob("blame/*.tensors"))
    scored.clear()
    assert blame(plain["Q4_K_M"], **options) == first and set(scored) == {first.model}


def test_a_close_contest_takes_the_whole_text_and_a_clear_one_does_not(files, tmp_path, monkeypatch):
    source, plain = files
    options = {"source": source, "suggest": tmp_path / "r", "force": True, **QUICK}
    types = {each.name: each.type for each in open_model(plain["Q4_K_M"]).tensors}
    for choose, n_windows in [
        (lambda unit: types[unit.names[0]], 16),
        (lambda unit: min(unit.n_bytes, key=unit.n_bytes.get), 4),
    ]:
        monkeypatch.setattr(
            suggest, "fit_types", lambda units, *_, choose=choose: ([list(map(choose, units))], 0)
        )
        found = blame(plain["Q4_K_M"], **options).suggestion
        assert found.recipe.chunks == n_windows and not found.plain.beaten
        in_one_go = evaluate(plain["Q4_K_M"], against=source, long=True, windows=n_windows, threads=1)
        assert found.model == in_one_go


def test_a_text_that_ends_just_after_a_stretch_is_judged_whole(files, tmp_path, monkeypatch):
    source, plain = files
    text = long_passage()[:1200]
    whole = evaluate(plain["Q4_K_M"], against=source, passage=text, threads=1)
    n_full = whole.tokens_scored // 255
    assert 1 < n_full < whole.chunks < 16
    monkeypatch.setattr(judge, "long_passage", lambda: text)
    monkeypatch.setattr(judge, "_is_clear", lambda *_: False)
    monkeypatch.setattr(judge, "_EARLY_ENDS", (1, n_full, n_full + 1))
    found = blame(plain["Q4_K_M"], source=source, suggest=tmp_path / "r", **QUICK).suggestion
    assert (found.recipe.chunks, found.recipe.tokens_scored) == (n_full, 255 * n_full)


@pytest.mark.fast
def test_kept_runs_that_are_damaged_or_cut_short_are_measured_again(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTSCOPE_CACHE", str(tmp_path))
    first = KeptRuns("conditions")
    for key, value in enumerate([0.0, np.nan, 0.5]):
        first.kl(key, lambda value=value: np.full(9, value))
    (path,) = tmp_path.glob("blame/*")
    path.write_bytes(path.read_bytes().replace(b"AAAAAAAAAAAA", b"AAAAAAAAAAAB", 1)[:-5])
    for again in (1.0, 2.0):
        kept = KeptRuns("conditions")
        found = [kept.kl(key, lambda again=again: np.full(9, again))[0] for key in range(3)]
        np.testing.assert_equal(found, [1.0, np.nan, 1.0])
