"""A user's text is scored whole, or the result says how much of it was."""

import math

import numpy as np
import pytest

import faultscope
from faultscope.engine import Settings, probe_text, windows
from faultscope.engine.types import long_passage
from faultscope.llamacpp.process import run_isolated
from faultscope.llamacpp.runtime import LoadedModel
from tests.support.models import build_model
from tests.support.oracle import log_softmax
from tests.support.requantize import requantize

TEXT = probe_text(None)[:700]


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("exact") / "F16.gguf", quant="F16", head_quant="F16")


def peer_losses(path, text, *, special):
    """The loss of every token but the first, in windows of 256 that each begin with BOS."""
    from llama_cpp import Llama

    model = Llama(str(path), n_ctx=256, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)
    _, *tokens = model.tokenize(text.encode(), special=special)
    losses = []
    for start in range(0, len(tokens), 255):
        targets = tokens[start : start + 255]
        model.reset()
        model.eval([model.token_bos(), *targets])
        scores = log_softmax(model.scores[: len(targets)])
        losses += [-scores[position, token] for position, token in enumerate(targets)]
    return losses


def test_eval_scores_every_token_of_a_text(exact):
    losses = peer_losses(exact, TEXT, special=False)
    result = faultscope.evaluate(exact, passage=TEXT, threads=1)
    assert result.tokens_scored == len(losses) > 2 * 255 and len(losses) % 255
    assert result.ppl == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)
    assert result.text_used.n_characters == len(TEXT) and result.notes == []
    assert faultscope.evaluate(exact, passage=TEXT, long=True, threads=1) == result


@pytest.mark.parametrize(
    ("arguments", "n_tokens"),
    [
        (["eval", "--tokens", 128], 128),
        (["eval", "--chunks", 2], 511),
        (["eval", "--ctx", 64, "--chunks", 3], 192),
        (["inject", "--random", 1], 128),
        (["risk", "--tokens", 16], 16),
        (["blame", "--source", "SOURCE", "--budget", 8], 128),
    ],
    ids=str,
)
def test_a_command_that_cuts_a_text_says_so(cli, exact, tmp_path, arguments, n_tokens):
    (tmp_path / "text").write_text(TEXT)
    model = requantize(exact, tmp_path / "m.gguf", "Q8_0")
    arguments = [exact if word == "SOURCE" else word for word in arguments]
    command = [*arguments, model, "--text", tmp_path / "text", "--threads", 1]
    assert f"Only the first {n_tokens} tokens of the text were used" in cli(*command).out
    used = cli(*command, "--json").json["text_used"]
    assert used["n_tokens"] == n_tokens and used["n_characters_total"] == len(TEXT)
    assert n_tokens / 3 < used["n_characters"] <= n_tokens


def test_check_says_so_too(tiny):
    (checked,) = faultscope.check(tiny, run=True, passage=TEXT, threads=1).models
    assert "Only the first 128 tokens" in str(checked.unchecked)


@pytest.mark.parametrize(
    ("text", "reason"),
    [(" \n\n\t" * 200, "is blank"), ("Hello there", "at least 100"), ("a" + " " * 300, "blank")],
)
def test_next_to_no_text_passes_no_gate(cli, tiny, tmp_path, text, reason):
    (tmp_path / "text").write_text(text)
    ran = cli("eval", tiny, "--against", tiny, "--text", tmp_path / "text", "--max-kl", 1, "--threads", 1)
    assert ran.status == 2 and reason in ran.err


def test_markers_are_control_tokens_except_in_llama_perplexitys_protocol(exact):
    text = "one</s>two</s>three"
    losses = peer_losses(exact, text, special=True)
    assert len(losses) < len(peer_losses(exact, text, special=False))
    for passage in (text, f"<s>{text}"):
        result = faultscope.evaluate(exact, passage=passage, threads=1)
        assert result.ppl == pytest.approx(math.exp(np.mean(losses)), rel=1e-4)
        assert result.text_used.markers == "as_tokens"
    with faultscope.Session(exact, passage=text, threads=1) as session:
        assert session.losses() == pytest.approx(losses, rel=1e-3)
    assert "spelled out" in faultscope.evaluate(exact, passage=text, ctx=16, threads=1).notes[-1]


def test_so_they_are_in_a_task(tmp_path):
    # Spelled out, these markers would not fit the context.
    model = build_model(tmp_path / "m.gguf", context=64)
    (tmp_path / "tasks").write_text(f"prompt,choices,answer\n{'</s>' * 20},a|b,a\n")
    assert faultscope.evaluate(model, tasks=tmp_path / "tasks", threads=1).n_tasks == 1
    assert "longer than the context" in faultscope.evaluate(model, tokens=65, threads=1).notes[0]


def streamed_and_whole(path, text):
    windows._PIECE = 600
    with LoadedModel([path], Settings(), vocabulary_only=True) as model:
        return list(windows.token_stream(model, text, reads_markers=True)), model.tokenize(text, special=True)


AWKWARD = long_passage() + "  two \n\n\n  blanks</s> <|endoftext|>\n" * 90 + "\u6771\u4eac\u306f\u3001" * 900


def test_a_text_in_pieces_has_the_tokens_of_the_whole(tiny):
    streamed, whole = run_isolated(streamed_and_whole, tiny, AWKWARD)
    assert streamed == whole


@pytest.mark.real
@pytest.mark.parametrize("name", ["smollm2-135m", "gpt2", "pythia-70m"])
def test_so_it_has_in_real_vocabularies(real, name):
    streamed, whole = run_isolated(streamed_and_whole, real(name, "F16"), AWKWARD)
    assert streamed == whole


@pytest.mark.parametrize(
    "command", [["eval"], ["inject", "--random", 1], ["check", "--run"], ["risk"]], ids=str
)
def test_every_command_is_told_in_one_way_how_much_to_score(cli, tiny, tmp_path, command):
    text = tmp_path / "text.txt"
    text.write_text("The river runs to the sea. " * 40)
    ran = cli(*command, tiny, "--text", text, "--tokens", 12, "--windows", 3, "--threads", 1)
    assert "Only the first 36 tokens" in ran.out


def test_eval_scores_the_windows_that_inject_does(tiny):
    amount = {"tokens": 12, "windows": 3, "threads": 1}
    injected = faultscope.inject(tiny, at="key", random=20, **amount)
    assert faultscope.evaluate(tiny, **amount).ppl == pytest.approx(injected.ppl_clean, rel=0.01)
