import math
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from faultscope.engine import probe_text
from faultscope.engine.types import long_passage
from faultscope.quality import scoring
from faultscope.quality.evaluate import evaluate
from faultscope.report.evaluate import evaluation_lines
from tests.support.architectures import build_architecture
from tests.support.ggufs import flipped
from tests.support.models import build_model
from tests.support.oracle import log_softmax
from tests.support.requantize import requantize
from tests.support.rewrite import rewrite


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    """An F16 model, and files made from it."""
    folder = tmp_path_factory.mktemp("family")
    source = build_model(folder / "F16.gguf", quant="F16", head_quant="F16")
    files = {kind: requantize(source, folder / f"{kind}.gguf", kind) for kind in ("Q4_0", "Q5_0", "Q8_0")}
    nan = requantize(source, folder / "nan.gguf", "F16", edit={"blk.0.ffn_up.weight": lambda w: w * np.nan})
    flat = requantize(source, folder / "flat.gguf", "F16", edit={"token_embd.weight": lambda w: w * 0})
    return {"F16": source, "nan": nan, "flat": flat, **files}


@pytest.mark.parametrize(("ctx", "chunks"), [(32, 3), (1100, 2)])
def test_chunks_are_scored_as_llama_perplexity_scores_them(tmp_path, ctx, chunks):
    from llama_cpp import Llama

    path = build_model(tmp_path / "m.gguf", quant="F16", head_quant="F16")
    model = Llama(str(path), n_ctx=ctx, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)
    tokens, losses = model.tokenize(probe_text(None).encode()), []
    for start in range(0, chunks * ctx, ctx):
        chunk = [model.token_bos(), *tokens[start + 1 : start + ctx]]
        model.reset()
        model.eval(chunk)
        scores = log_softmax(model.scores[:ctx])
        losses += [-scores[position, chunk[position + 1]] for position in range(ctx // 2, ctx - 1)]
    result = evaluate(path, ctx=ctx, chunks=chunks, threads=1)
    assert result.tokens_scored == len(losses)
    assert result.ppl == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)
    assert result.ppl_error == pytest.approx(
        result.ppl * np.std(losses) / math.sqrt(len(losses) - 1), rel=1e-3
    )


@pytest.mark.fast
def test_a_model_against_itself_has_no_divergence(cli, tiny):
    result = cli("eval", tiny, "--against", tiny, "--threads", 1, "--json").json
    assert (result["kl_mean"], result["ppl_ratio"], result["tokens_scored"]) == (0, 1, 127)


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")]
)
def test_a_text_scores_the_same_however_it_was_saved(tiny, tmp_path, encoding, newline):
    text = "Caf\u00e9 au lait.\nSecond line.\n" * 3
    (tmp_path / "plain").write_text(text, "utf-8")
    (tmp_path / "saved").write_text(text, encoding, newline=newline)
    plain, saved = (evaluate(tiny, text=tmp_path / name, tokens=64, threads=1) for name in ("plain", "saved"))
    assert plain == saved


def test_the_help_for_ctx_says_that_crlf_is_read_otherwise_than_by_llama_perplexity(cli):
    assert "Unlike it, read CRLF as LF" in " ".join(cli("eval", "--help").out.split())


def test_the_long_probe_keeps_within_a_short_context(tmp_path):
    result = evaluate(build_model(tmp_path / "m.gguf", arch="gpt2", context=64), long=True, threads=1)
    assert result.tokens_scored == 16 * 63


def test_other_vocabularies_are_not_compared(cli, tiny, tmp_path):
    ran = cli("eval", tiny, "--against", build_model(tmp_path / "m.gguf", vocabulary=328), "--threads", 1)
    assert ran.status == 2 and "different vocabularies" in ran.err and "Bits per byte" in ran.err


def test_bits_per_byte_count_the_bytes_of_the_text(tiny):
    # BOS and a leading space come first, and then each of the 12 bytes is a token.
    result = evaluate(tiny, passage="Caf\u00e9-cr\u00e8me", threads=1)
    assert result.tokens_scored == 13
    assert result.bits_per_byte == pytest.approx(math.log2(result.ppl))


def test_candidates_are_ranked_and_score_as_they_do_alone(family, monkeypatch):
    options = {"against": family["F16"], "long": True, "chunks": 5, "threads": 1}
    alone = evaluate(family["Q5_0"], **options)
    # Room for two windows of the base's logits, so that the candidates take several turns.
    monkeypatch.setattr(scoring, "_KEPT_BYTES", 0)
    monkeypatch.setattr(scoring, "_SCRATCH_BYTES", 2 * 256 * 320 * 4)
    ranking = evaluate([family[kind] for kind in ("Q4_0", "Q8_0", "nan", "Q5_0")], **options)
    assert ranking.best == str(family["Q8_0"])
    assert [pair.better for pair in ranking.pairs] == ["b", "a", "b", "a", "a", "b"]
    assert ranking.models[3] == alone and alone.tokens_scored == 5 * 255
    assert alone.kl_low < alone.kl_mean < alone.kl_high < 1.2 * alone.kl_mean
    assert alone.kl_median < alone.kl_p90 < alone.kl_p99 < alone.kl_p999 < alone.kl_max
    assert alone.top1_agreement.estimate == pytest.approx(1 - alone.top1_changed / alone.tokens_scored)


def test_the_answer_comes_first(cli, family):
    ran = cli("eval", family["Q4_0"], family["Q8_0"], "--against", family["F16"], "--threads", 1)
    assert ran.status == 0 and ran.out.startswith(f"{family['Q8_0']} is better: KL from")
    ran = cli("eval", family["Q4_0"], family["Q4_0"], "--against", family["F16"], "--threads", 1)
    assert ran.out.startswith("no measurable difference") and "within 2%" in ran.out


def test_gates_set_the_exit_status(cli, family):
    models = (family["Q8_0"], family["Q4_0"], family["nan"])
    common = ("--against", family["F16"], "--threads", 1)
    ran = cli("eval", *models, *common, "--max-kl", 0.001, "--max-ppl-ratio", 2, "--json")
    assert ran.status == 1
    passes = [[gate["passed"] for gate in model["gates"]] for model in ran.json["models"]]
    assert passes == [[True, True], [False, True], [False, False]]
    q4 = ran.json["models"][1]
    assert cli("eval", family["Q4_0"], *common, "--max-kl", q4["kl_mean"]).status == 0
    ran = cli("eval", family["Q4_0"], *common, "--max-ppl-ratio", q4["ppl_ratio"] - 1e-6)
    assert ran.status == 1 and "FAILS: the perplexity ratio" in ran.out.splitlines()[0]


def test_a_gate_is_not_judged_against_a_broken_base(cli, family):
    ran = cli("eval", family["Q4_0"], "--against", family["nan"], "--max-kl", 1, "--threads", 1)
    assert ran.status == 2 and "faultscope check" in ran.err


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["--max-kl", 1], "--against"),
        (["other.gguf"], "--against"),
        (["--against", "b", "--max-kl", "nan"], "--max-kl takes"),
        (["--against", "b", "--max-ppl-ratio", 0], "--max-ppl-ratio takes"),
        (["--long", "--tokens", 64], "either --long or --tokens"),
        (["--long", "--tokens", 128], "either --long or --tokens"),
        (["--ctx", 64, "--tokens", 128], "either --ctx or --tokens"),
        (["--long", "--chunks", 0], "at least 1"),
        (["--chat", "--ctx", 64], "leave out --ctx"),
        (["--chat"], "has no chat template"),
        (["--min-accuracy", 0.5], "give --tasks too"),
        (["--tasks", "default", "--min-accuracy", 80], "such as 0.8"),
        (["--html", "page"], "--against"),
    ],
)
def test_options_that_make_no_sense_are_refused(cli, tiny, arguments, reason):
    ran = cli("eval", tiny, *arguments)
    assert ran.status == 2 and reason in ran.err


@pytest.mark.parametrize("name", ["bert", "noncausal", "llada"])
def test_a_model_that_predicts_no_next_token_is_refused(cli, tmp_path, name):
    ran = cli("eval", build_architecture(tmp_path / "m.gguf", name), "--threads", 1)
    assert ran.status == 2 and "no perplexity" in ran.err


def test_flat_logits_are_refused_unless_a_sound_base_is_given(cli, family):
    ran = cli("eval", family["flat"], "--threads", 1)
    assert ran.status == 2 and "flat logits" in ran.err
    assert evaluate(family["flat"], against=family["F16"], threads=1).ppl == pytest.approx(320)


def test_a_missing_pre_tokenizer_is_warned_of(tiny, tmp_path):
    tokens = ["a", "b", "ab", *(f"w{index}" for index in range(317))]
    keys = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.tokens": tokens, "tokenizer.ggml.merges": ["a b"]}
    keys["tokenizer.ggml.token_type"] = [1] * len(tokens)
    options = {"passage": "abbaabba", "threads": 1}
    without = evaluate(rewrite(tiny, tmp_path / "without.gguf", keys=keys), **options)
    assert "missing pre-tokenizer" in str(list(evaluation_lines(without)))
    keys["tokenizer.ggml.pre"] = "gpt-2"
    assert evaluate(rewrite(tiny, tmp_path / "with.gguf", keys=keys), **options).notes == []


def test_positions_past_a_learned_table_are_refused(cli, tmp_path):
    ran = cli("eval", build_model(tmp_path / "m.gguf", arch="gpt2", context=64))
    assert ran.status == 2 and "only 64 positions" in ran.err


def test_logits_that_are_not_finite_give_no_perplexity(cli, tiny, tmp_path):
    head = cli("inspect", tiny, "--json").json["tensors"][0]["byte_offset"]
    data = tiny.read_bytes()
    zeros = [8 * head + bit for bit in range(16) if not data[head + bit // 8] >> bit % 8 & 1]
    (tmp_path / "nan.gguf").write_bytes(flipped(data, *zeros))
    assert cli("eval", tmp_path / "nan.gguf", "--threads", 1, "--json").json["ppl"] is None
    assert "faultscope check" in cli("inject", tmp_path / "nan.gguf", "--bit", 9, "--threads", 1).err


@pytest.mark.real
@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama-perplexity is not on PATH")
@pytest.mark.parametrize("name", ["smollm2-135m", "gpt2"])
def test_f16_perplexity_is_llama_perplexitys(real, tmp_path, name):
    (tmp_path / "text").write_text(probe_text(None))
    path = real(name, "F16")
    command = [
        "llama-perplexity",
        "-m",
        os.fspath(path),
        "-f",
        "text",
        "-c",
        "256",
        "-b",
        "256",
        "--chunks",
        "3",
    ]
    peer = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    theirs = float(re.search(r"Final estimate: PPL = ([\d.]+)", peer.stdout + peer.stderr)[1])
    assert evaluate(path, ctx=256, chunks=3).ppl == pytest.approx(theirs, rel=0.002)


@pytest.mark.real
@pytest.mark.skipif(not shutil.which("llama-perplexity"), reason="llama-perplexity is not on PATH")
def test_kl_is_that_of_llama_perplexity_without_blas(real, tmp_path):
    (tmp_path / "text").write_text(long_passage())
    base, model = real("gpt2", "F16"), real("gpt2", "Q4_K_M")

    def peer(*arguments):
        options = ["-f", "text", "-c", "256", "-b", "256", "--chunks", "2", "-fa", "off"]
        command = ["llama-perplexity", *options, "--kl-divergence-base", "logits", *arguments]
        ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        return ran.stdout + ran.stderr

    if "blas" in subprocess.getoutput("llama-perplexity --list-devices").lower():
        pytest.skip("this llama-perplexity multiplies with BLAS")
    peer("-m", base)
    printed = peer("-m", model, "--kl-divergence")
    ours = evaluate(model, against=base, long=True, ctx=256, chunks=2)
    figures = {
        "Mean +KLD": ours.kl_mean,
        "Median +KLD": ours.kl_median,
        "99.0% +KLD": ours.kl_p99,
        "Maximum KLD": ours.kl_max,
        "Same top p": 100 * ours.top1_agreement.estimate,
    }
    for label, value in figures.items():
        assert value == pytest.approx(float(re.search(rf"{label}: +([\d.]+)", printed)[1]), rel=0.001)


def test_one_scored_token_is_shown_without_an_error_bar(tiny):
    lines = list(evaluation_lines(evaluate(tiny, against=tiny, tokens=2, threads=1)))
    assert len(lines) == 4 and "+-" not in str(lines)
