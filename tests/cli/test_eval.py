import math
import os
import re
import shutil
import subprocess

import numpy as np
import pytest

from faultscope.api.evaluate import evaluate
from faultscope.engine import probe_text
from faultscope.report.evaluate import evaluation_lines
from tests.support.ggufs import flipped
from tests.support.models import build_model
from tests.support.oracle import log_softmax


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


def test_other_vocabularies_are_not_compared(cli, tiny, tmp_path):
    ran = cli("eval", tiny, "--against", build_model(tmp_path / "m.gguf", vocabulary=328), "--threads", 1)
    assert ran.status == 2 and "different vocabularies" in ran.err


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


def test_one_scored_token_is_shown_without_an_error_bar(tiny):
    lines = list(evaluation_lines(evaluate(tiny, against=tiny, tokens=2, threads=1)))
    assert len(lines) == 4 and "+-" not in str(lines)
