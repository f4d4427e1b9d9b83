import json
import math

import numpy as np
import pytest

from faultscope import InputError, evaluate
from faultscope.quality.conversations import replies_in
from tests.support.chat import chat_model, stored_as, template
from tests.support.oracle import log_softmax

TEMPLATE = "tokenizer.chat_template"
TURNS = ["Name a bird.", "The wren.", "And another?", "A robin, or else a thrush."]
MESSAGES = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(TURNS)]
CHATML = template().replace("{% endif %}", "assistant\n{% endif %}")
NO_SYSTEM = "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"


def model(path, chat_template=CHATML, edit=None):
    return chat_model(path, {TEMPLATE: chat_template}, edit)


def lines(*conversations):
    return "".join(json.dumps({"messages": messages}) + "\n" for messages in conversations)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return model(tmp_path_factory.mktemp("chat") / "base.gguf")


def reply_log_probabilities(path, prompt, reply):
    from llama_cpp import Llama

    llama = Llama(str(path), n_ctx=1024, logits_all=True, n_threads=1, n_threads_batch=1, verbose=False)
    given = llama.tokenize(prompt.encode(), special=True)
    targets = llama.tokenize(f"{reply}<|im_end|>".encode(), add_bos=False, special=True)
    llama.eval(given + targets)
    return log_softmax(llama.scores[len(given) - 1 : len(given) + len(targets) - 1]), targets


def test_replies_are_scored_after_each_files_own_prompt(base, tmp_path):
    # Long enough that the two files' batches end at different tokens of a reply.
    preamble = "Be brief. " * 44
    other = model(tmp_path / "other.gguf", preamble + CHATML, stored_as("blk.0.ffn_up.weight", "Q8_0"))
    kls, losses, prompt = [], [], ""
    for question, reply in zip(TURNS[::2], TURNS[1::2], strict=True):
        prompt += f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
        theirs, targets = reply_log_probabilities(base, prompt, reply)
        ours, _ = reply_log_probabilities(other, preamble + prompt, reply)
        kls += list((np.exp(theirs) * (theirs - ours)).sum(axis=1))
        losses += list(-ours[np.arange(len(targets)), targets])
        prompt += f"{reply}<|im_end|>\n"
    result = evaluate(other, against=base, chat=True, passage=lines(MESSAGES), threads=1)
    assert (result.tokens_scored, result.chunks) == (len(kls), 2)
    assert result.kl_mean == pytest.approx(np.mean(kls), rel=0.01)
    assert result.ppl == pytest.approx(math.exp(np.mean(losses)), rel=0.01)
    assert any("for 2 of 2 replies" in note and "Be brief" in note for note in result.notes)


@pytest.mark.fast
def test_a_broken_template_fails_the_gate_that_the_same_weights_pass(cli, base, tmp_path):
    templates = {"same": CHATML, "other": template("[", "]"), "unparsed": "{% for", "none": None}
    files = [model(tmp_path / name, text) for name, text in templates.items()]
    ran = cli("eval", *files, "--against", base, "--chat", "--max-kl", 0.001, "--threads", 1, "--json")
    same, other, unparsed, none = ran.json["models"]
    assert ran.status == 1 and [each["passed"] for each in ran.json["models"]] == [True, False, False, False]
    assert same["kl_mean"] == 0 < other["kl_mean"] and same["text_used"]["built_in"]
    assert "its template raises" in unparsed["template_error"]
    assert "has no chat template" in none["template_error"]


@pytest.mark.parametrize(
    ("lost", "text"),
    [
        (
            "the system turn",
            "{% set messages = messages | rejectattr('role', 'eq', 'system') | list %}" + CHATML,
        ),
        ("the system turn", NO_SYSTEM + CHATML),
        ("the generation prompt", "{% set add_generation_prompt = false %}" + CHATML),
        ("an earlier question", "{% set messages = messages[-2:] %}" + CHATML),
    ],
)
def test_a_template_that_drops_a_part_of_the_prompt_fails_any_gate(base, tmp_path, lost, text):
    lossy = model(tmp_path / "lossy.gguf", text)
    options = {"chat": True, "windows": 2, "max_kl": 100, "threads": 1}
    found = evaluate(lossy, against=base, **options)
    assert not found.passed and lost in found.template_error
    assert evaluate(lossy, against=lossy, **options).passed


def test_a_conversation_that_a_template_rejects_gets_its_line_and_the_cause(cli, base, tmp_path):
    strict = model(tmp_path / "strict.gguf", NO_SYSTEM + CHATML)
    (tmp_path / "c.jsonl").write_text(lines(MESSAGES * 3, [{"role": "system", "content": "Hi"}, *MESSAGES]))
    options = ("--chat", "--text", tmp_path / "c.jsonl", "--threads", 1)
    for arguments, status in [((), 2), (("--against", base), 2), (("--against", base, "--max-kl", 1), 1)]:
        ran = cli("eval", strict, *arguments, *options)
        assert ran.status == status
        assert "c.jsonl, line 2: its template raises 'No system role'" in ran.err + ran.out


def test_a_prompt_that_opens_a_thought_is_still_followed_by_the_reply(base, tmp_path):
    thinking = model(tmp_path / "m.gguf", CHATML.replace("{% endif %}", "<think>{% endif %}"))
    plain, found = (
        evaluate(each, chat=True, passage=lines(MESSAGES), threads=1) for each in (base, thinking)
    )
    assert found.tokens_scored == plain.tokens_scored and found.ppl != plain.ppl


def test_conversations_read_the_same_however_they_were_exported():
    in_parts = [
        {**m, "content": [{"type": "text", "text": m["content"]}], "tool_calls": None} for m in MESSAGES
    ]
    for text in (lines(in_parts), json.dumps([{"messages": MESSAGES, "id": 1}])):
        assert replies_in(text, "c") == replies_in(lines(MESSAGES), "c")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("Plain prose.", "a conversation on each line"),
        (lines(MESSAGES) + '{"messages": [', "c, line 2: this is not JSON"),
        ('{"conversations": []}', "no list of `messages`"),
        (lines([{"from": "human"}]), "no `role`"),
        (lines([{"role": "user", "content": [{"type": "image_url"}]}]), "is not text"),
        (lines(MESSAGES[:1]), "no `assistant` message"),
    ],
)
def test_what_is_no_conversation_gets_the_cause(text, reason):
    with pytest.raises(InputError, match=reason):
        replies_in(text, "c")


def test_the_least_accuracy_is_a_gate(cli, base, tmp_path):
    # Of one question with each answer, any model gets exactly one right.
    items = [{"prompt": "Pick one.", "choices": ["yes", "no"], "answer": answer} for answer in ("yes", "no")]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, items)))
    options = ("eval", base, "--tasks", tmp_path / "tasks.jsonl", "--threads", 1, "--min-accuracy")
    met, missed = cli(*options, 0.5, "--json"), cli(*options, 0.51)
    assert (met.status, met.json["passed"], missed.status) == (0, True, 1)
    assert "FAILS: accuracy is 0.50000, below the limit of 0.51" in missed.out
