import json
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from faultscope import InputError, OutputError, evaluate, zoo_build
from faultscope.attribution.blame import blame
from faultscope.attribution.recipe import patterns, possible_types, quantize_command
from faultscope.engine import probe_text
from faultscope.layout.container import open_model
from faultscope.layout.quants import type_by_name
from faultscope.layout.quants.labels import label_by_name
from faultscope.llamacpp.imatrix import write_imatrix
from faultscope.llamacpp.process import run_isolated
from faultscope.report.blame import blame_lines, blame_page
from faultscope.report.jsonout import to_json
from tests.support.models import build_model
from tests.support.oracle import SETTINGS
from tests.support.requantize import requantize
from tests.support.rewrite import rewrite

ENGINE = {"threads": 1, "gpu_layers": SETTINGS.gpu_layers}
# `eval` scores on the host, and on a GPU the sums of a swap round differently.
ROUNDING = {"rel": 1e-4, "abs": 2e-6} if SETTINGS.gpu_layers else {}
SPOILED = "blk.1.attn_v.weight"


def noisy(weights):
    return weights + np.random.default_rng(0).normal(0, weights.std(), weights.shape)


def f16_model(path, **options):
    return build_model(path, quant="F16", head_quant="F16", **{"layers": 3, **options})


def text_of(result):
    return "\n".join(line if isinstance(line, str) else line.text for line in blame_lines(result))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return f16_model(tmp_path_factory.mktemp("source") / "source.gguf")


@pytest.fixture(scope="module")
def spoiled(source):
    return requantize(source, source.with_name("spoiled&b.gguf"), "Q4_0", edit={SPOILED: noisy})


@pytest.fixture(scope="module")
def result(source, spoiled):
    return blame(spoiled, source=source, **ENGINE)


def test_the_whole_and_a_part_are_what_eval_gives_for_real_files(result, source, spoiled, tmp_path):
    alone = requantize(source, tmp_path / "alone.gguf", "Q4_0", only=["token_embd.weight"])
    whole, part = evaluate([spoiled, alone], against=source, **ENGINE).models
    assert (result.kl_mean, result.kl_error) == pytest.approx((whole.kl_mean, whole.kl_error))
    assert result.kl_all_swapped == pytest.approx(whole.kl_mean, **ROUNDING)
    embedding = next(tensor for tensor in result.tensors if tensor.name == "token_embd.weight")
    assert (embedding.kl_mean, embedding.kl_error) == pytest.approx((part.kl_mean, part.kl_error), **ROUNDING)
    saved = source.stat().st_size - alone.stat().st_size
    assert embedding.kl_per_mb == pytest.approx(embedding.kl_mean / saved * 1e6)


@pytest.mark.fast
def test_a_tensor_made_worse_comes_first_and_is_called_edited(result):
    assert len(result.tensors) == 22 and result.tensors[0].name == SPOILED
    assert result.by_role[0].role == "attn_v"
    assert max(result.by_layer, key=lambda each: each.kl_mean).layer == 1
    assert text_of(result).startswith(f"{SPOILED} causes")
    assert result.notes == [
        f"Rounding the source doesn't give {SPOILED}. Those weights were edited or damaged."
    ]


def test_roles_or_layers_and_the_remainder_make_the_whole(result):
    for parts in (result.by_role, result.by_layer):
        assert sum(part.kl_mean for part in parts) + result.remainder.kl_mean == pytest.approx(result.kl_mean)
        assert sum(part.n_tensors for part in parts) == 22


def test_the_page_has_a_square_for_each_tensor_of_a_layer_and_escapes_names(result):
    page = blame_page(result)
    assert len(re.findall(r'<td title="blk\.', page)) == 21
    assert "spoiled&amp;b" in page and "spoiled&b" not in page


def test_a_short_budget_still_finds_the_worst_tensor(cli, result, source, spoiled, tmp_path):
    options = ("--threads", 1, "--gpu-layers", SETTINGS.gpu_layers, "--html", tmp_path / "page.html")
    found = cli("blame", spoiled, "--source", source, "--budget", 11, *options, "--json").json
    assert found["n_runs"] == 11 and len(found["groups"]) == 6
    assert found["tensors"][0] == json.loads(to_json(result.tensors[0]))
    assert "--budget 22 measures each alone" in (tmp_path / "page.html").read_text()


def test_a_tensor_that_makes_nan_is_named(source, tmp_path):
    name = "blk.1.ffn_down.weight"
    broken = requantize(source, tmp_path / "nan.gguf", "F16", edit={name: lambda weights: weights * np.nan})
    found = blame(broken, source=source, html=tmp_path / "page.html", **ENGINE)
    assert [(tensor.name, tensor.kl_mean) for tensor in found.tensors] == [(name, None)]
    assert text_of(found).startswith(f"With {name}")


def test_drift_that_no_tensor_causes_is_put_down_to_metadata(source, tmp_path):
    edited = rewrite(source, tmp_path / "edited.gguf", keys={"llama.rope.freq_base": 50.0})
    found = blame(edited, source=source, html=tmp_path / "page.html", **ENGINE)
    assert found.tensors == [] and found.kl_all_swapped == 0 and found.remainder.share == 1
    assert "llama.rope.freq_base" in found.notes[0] and text_of(found).startswith("No tensor")


def test_a_quantized_source_works_with_a_note(result, source, spoiled, tmp_path):
    q8 = requantize(source, tmp_path / "q8.gguf", "Q8_0")
    found = blame(spoiled, source=q8, **ENGINE)
    assert found.tensors[0].name == SPOILED and "source is itself quantized" in found.notes[0]
    assert found.kl_floor > 10 * result.kl_floor > 0
    assert "--allow-requantize" in quantize_command(
        open_model(q8), label_by_name("Q4_0"), tmp_path / "recipe", None
    )
    with pytest.raises(InputError, match="more coarsely"):
        blame(q8, source=spoiled)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ({"seed": 1}, "22 of 22 matrices hold other weights"),
        ({"ffn": 96}, "has the shape"),
        ({"layers": 2}, "it lacks blk.2."),
        ({"layers": 4}, "the model lacks its blk.3."),
        ({"vocabulary": 328}, "another vocabulary, of 328 tokens against 320"),
        ({"arch": "qwen2"}, "architecture is qwen2"),
    ],
)
def test_a_source_that_is_another_model_is_refused(cli, spoiled, tmp_path, other, reason):
    ran = cli("blame", spoiled, "--source", f16_model(tmp_path / "other.gguf", **other))
    assert ran.status == 2 and reason in ran.err


def test_a_source_with_other_tokens_is_refused(cli, source, spoiled, tmp_path):
    keys = {"tokenizer.ggml.tokens": [f"t{index}" for index in range(320)]}
    ran = cli("blame", spoiled, "--source", rewrite(source, tmp_path / "other.gguf", keys=keys))
    assert ran.status == 2 and "another vocabulary" in ran.err


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--size", 1000], "give --suggest too"),
        (["--suggest", "r", "--size", "4,5GB"], "--size takes bytes"),
        (["--suggest", "r", "--size", "1.5 KiB"], "fits in 1,536 bytes"),
        (["--suggest", "r", "--html", "./r"], "name one file"),
        (["--budget", 0], "at least 1"),
        (["--budget", 7], "the 8 roles take a run each"),
    ],
)
def test_bad_options_are_refused_and_leave_nothing(
    cli, source, spoiled, tmp_path, monkeypatch, arguments, reason
):
    monkeypatch.chdir(tmp_path)
    ran = cli("blame", spoiled, "--source", source, "--threads", 1, *arguments)
    assert ran.status == 2 and reason in ran.err
    assert list(tmp_path.iterdir()) == []


def test_a_disk_too_full_to_judge_a_recipe_is_refused_before_the_work(source, spoiled, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=50_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OutputError, match="50,000 are free"):
        blame(spoiled, source=source, suggest=tmp_path / "recipe", size="1MB", threads=1)
    assert list(tmp_path.iterdir()) == []


def test_no_input_is_written_to(cli, source, spoiled):
    ran = cli("blame", spoiled, "--source", source, "--suggest", source, "--force")
    assert ran.status == 2 and "never written to" in ran.err


@pytest.fixture(scope="module")
def suggested(tmp_path_factory):
    """For a model that spends its bytes on the wrong tensors. Only ffn_down's rows can take a K-quant."""
    folder = tmp_path_factory.mktemp("suggested")
    source = f16_model(folder / "source.gguf", ffn=256, experts=4, layers=2)
    wasted = [
        tensor.name
        for tensor in open_model(source).tensors
        if "attn_q" in tensor.name or "gate_exps" in tensor.name
    ]
    model = requantize(
        requantize(source, folder / "half", "Q8_0", only=wasted), folder / "recipe.gguf", "Q4_0"
    )
    return source, model, blame(model, source=source, suggest=folder / "recipe.txt", **ENGINE)


def test_the_recipe_builds_to_what_was_promised(suggested, tmp_path):
    source, model, found = suggested
    suggestion = found.suggestion
    label = shlex.split(suggestion.command)[-1]
    zoo_build(source, quant=label, tensor_type_file=suggestion.path, out=tmp_path, threads=1)
    (built,) = tmp_path.glob("*.gguf")
    matrices = [tensor for tensor in open_model(built).tensors if tensor.type.name != "F32"]
    assert {tensor.name: tensor.type.name for tensor in matrices} == suggestion.types
    assert built.stat().st_size == suggestion.n_bytes <= model.stat().st_size
    ranking = evaluate([model, built], against=source, long=True, windows=suggestion.recipe.chunks, **ENGINE)
    assert [each.kl_mean for each in ranking.models] == [suggestion.model.kl_mean, suggestion.recipe.kl_mean]
    assert suggestion.better == "recipe" and suggestion.recipe.kl_mean < 0.7 * suggestion.model.kl_mean
    assert "The recipe is better" in blame_page(found)


@pytest.mark.posix
@pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama-quantize is not on PATH")
def test_the_printed_command_builds_it(suggested):
    suggestion = suggested[2].suggestion
    subprocess.run(suggestion.command, shell=True, check=True, capture_output=True)
    built = open_model(shlex.split(suggestion.command)[-2])
    assert {name: built.by_name[name].type.name for name in suggestion.types} == suggestion.types
    assert built.n_bytes == suggestion.n_bytes


def test_the_printed_command_would_not_overwrite_the_model(suggested):
    _, model, found = suggested
    assert model.name == "recipe.gguf"
    assert Path(shlex.split(found.suggestion.command)[-2]) == model.with_name("recipe-2.gguf")


def test_the_smallest_size_is_named_exactly_and_its_recipe_is_called_worse(suggested, tmp_path):
    source, model, _ = suggested
    options = {"source": source, "suggest": tmp_path / "recipe", **ENGINE}
    with pytest.raises(InputError, match="smallest takes") as refusal:
        blame(model, size=1000, **options)
    least = int(re.search(r"to (\d+) or more", str(refusal.value))[1])
    found = blame(model, size=least, **options)
    assert found.suggestion.n_bytes == least
    assert found.suggestion.types["blk.0.ffn_down_exps.weight"] == "Q2_K"
    assert "worse than the model" in text_of(found)
    assert [path.name for path in tmp_path.iterdir()] == ["recipe"]


def test_an_importance_matrix_allows_smaller_types(suggested):
    down = open_model(suggested[0]).by_name["blk.0.ffn_down_exps.weight"]
    without, with_one = (
        {kind.name for kind in possible_types(down, down.type, has_importance=has)} for has in (False, True)
    )
    assert with_one - without == {"IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS"}


def test_types_are_tried_and_built_with_the_importance_matrix(tmp_path):
    source, imatrix = f16_model(tmp_path / "source.gguf", experts=4, layers=1), tmp_path / "imatrix.gguf"
    run_isolated(write_imatrix, source, imatrix, probe_text(None)[:200], "text", SETTINGS)
    model = requantize(source, tmp_path / "model.gguf", "Q5_0")
    suggestion = blame(model, source=source, suggest=tmp_path / "r", imatrix=imatrix, **ENGINE).suggestion
    assert suggestion.n_bytes <= model.stat().st_size and f"--imatrix {imatrix}" in suggestion.command
    options = {"tensor_type_file": tmp_path / "r", "imatrix": imatrix, "out": tmp_path / "built"}
    zoo_build(source, quant="Q5_0", threads=1, **options)
    (built,) = options["out"].glob("*.gguf")
    real = evaluate(built, against=source, long=True, windows=suggestion.recipe.chunks, **ENGINE)
    assert (built.stat().st_size, real.kl_mean) == (suggestion.n_bytes, suggestion.recipe.kl_mean)


def test_a_recipe_from_nothing_but_the_source_keeps_to_its_budget_and_size(suggested, tmp_path):
    source, model, _ = suggested
    size = model.stat().st_size
    suggestion = blame(
        source, source=source, suggest=tmp_path / "r", size=size, budget=12, **ENGINE
    ).suggestion
    assert suggestion.n_runs <= 12 and 0.9 * size < suggestion.n_bytes <= size
    assert suggestion.recipe.kl_mean < suggested[2].suggestion.model.kl_mean


def test_a_pattern_matches_only_its_own_name_even_in_lower_case():
    names = ["output.weight", "blk.1.attn_output.weight", "blk.11.attn_output.weight", "blk.1.A b=(c).weight"]
    found = patterns(dict.fromkeys(names, type_by_name("Q4_0")))
    for name, pattern in zip(names, found, strict=True):
        assert [other for other in names if re.search(pattern.lower(), other)] == [name]
        assert not re.search(r"[\s=]", pattern)


@pytest.mark.real
def test_gpt2s_embedding_causes_nearly_all_of_q4_k_ms_drift(real):
    found = blame(real("gpt2", "Q4_K_M"), source=real("gpt2", "F16"), budget=5, tokens=64)
    assert found.tensors[0].name == "token_embd.weight" and 0.8 < found.tensors[0].share < 1
    assert found.kl_all_swapped == found.kl_mean
