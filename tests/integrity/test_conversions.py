"""Models that load, but were made wrongly, and the sound ones that look like them."""

import sys

import numpy as np
import pytest

from faultscope import InputError, check
from faultscope.integrity.rules import subject
from faultscope.layout.container import open_model
from tests.support import chat as tokens
from tests.support.chat import TYPES, WIDTH, projector, template

TEMPLATE, EOS = "tokenizer.chat_template", "tokenizer.ggml.eos_token_id"
ADD_BOS, ADD_EOS = "tokenizer.ggml.add_bos_token", "tokenizer.ggml.add_eos_token"
EACH = "{% for m in messages %}"
BETWEEN_TURNS = "{% if not loop.last %}<|over|>{% endif %}"
FINAL_EOS = "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}"
OWN_LAST_CLOSER = "{{ '<|over|>' if loop.last and m.role == 'assistant' else '<|spare|>' }}"
ONE_EXCHANGE = "{{ raise_exception('One exchange only') if messages | length > 2 }}"
UNPROMPTED = template().partition("{% if")[0]
INSTRUCTED = "{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + eos_token }}"
SYSTEM_TURN = "<|im_start|>system<|over|>"
OPEN_REPLY = "{{ '<|over|>' if m.role == 'user' or not loop.last }}"
EMBEDDING, SPARES = "token_embd.weight", [tokens.ODD_END, tokens.SPARE]
DOWN = "blk.1.ffn_down_exps.weight"


def typed(token_id, token_type):
    return {"tokenizer.ggml.token_type": np.array([*TYPES[:token_id], token_type, *TYPES[token_id + 1 :]])}


def setting(name, index, source=None):
    """An edit that zeroes some rows or experts of a tensor, or copies one over them."""

    def edit(weights):
        weights[name][index] = 0 if source is None else weights[name][source]

    return edit


def fade_the_turn_end(weights):
    weights[EMBEDDING][tokens.TURN_END] *= 1e-5


@pytest.mark.parametrize(
    ("options", "kind", "fact"),
    [
        ({"keys": {TEMPLATE: template(end="<|over|>")}}, "no_stop", "token 262 '<|over|>'"),
        ({"keys": {TEMPLATE: template(end=BETWEEN_TURNS)}}, "no_stop", "token 262 '<|over|>'"),
        ({"keys": {TEMPLATE: template(end="<|over|>") + FINAL_EOS}}, "no_stop", "token 262 '<|over|>'"),
        ({"keys": {TEMPLATE: template(end="<|spare|><|over|>")}}, "no_stop", "token 262 '<|over|>'"),
        ({"keys": {TEMPLATE: template(end=OWN_LAST_CLOSER)}}, "no_stop", "token 262 '<|over|>'"),
        ({"keys": {TEMPLATE: ONE_EXCHANGE + template()}}, "template", "it raises 'One exchange only'"),
        ({"keys": {TEMPLATE: "{{ ' '.join(['a']) }}" + template()}}, "template", "no method 'join'"),
        ({"keys": {TEMPLATE: UNPROMPTED}}, "no_opening", "<|im_start|>assistant"),
        ({"keys": {TEMPLATE: UNPROMPTED + "{{ eos_token }}"}}, "no_opening", "<|im_start|>assistant"),
        ({"keys": {TEMPLATE: template().replace("add_generation", "add")}}, "no_opening", "assistant's turn"),
        (
            {
                "keys": {
                    TEMPLATE: EACH + "{{ 'Q: ' if m.role == 'user' else 'A: ' }}{{ m.content }}\n{% endfor %}"
                }
            },
            "no_opening",
            "A: ",
        ),
        ({"keys": {TEMPLATE: SYSTEM_TURN + template(end=OPEN_REPLY)}}, "no_stop", "token 262 '<|over|>'"),
        ({"keys": {EOS: 264}}, "special_id", "264, which is out of range"),
        ({"keys": {EOS: 257}}, "special_id", "token 257 'the', which is ordinary text"),
        ({"keys": {EOS: None}}, "special_id", "is absent, so llama.cpp takes token 11 ','"),
        ({"keys": {ADD_EOS: True}}, "eos_flag", "ends with token 261 '<|im_end|>'"),
        ({"keys": {ADD_BOS: False}, "arch": "gemma"}, "bos_flag", "token 258 '<|begin|>'"),
        ({"keys": {"tokenizer.ggml.pre": None}}, "missing_pretokenizer", "tokenizer.ggml.pre"),
        ({"keys": typed(tokens.TURN_START, 1)}, "marker_as_text", "'<|im_start|>', has the type NORMAL"),
        ({"keys": typed(tokens.TURN_START, 5)}, "marker_as_text", "UNUSED"),
        ({"keys": {TEMPLATE: template("<start_of_turn>")}}, "marker_absent", "'<start_of_turn>'"),
        ({"keys": {TEMPLATE: "{{ range .Messages }}{{ .Content }}{{ end"}}, "template", "parse as Jinja"),
        ({"keys": {f"{TEMPLATE}.tool_use": "{% if %}"}}, "template", "tool_use does not parse"),
        ({"keys": {TEMPLATE: "{{ turns[0].content }}"}}, "template", "without the user's message"),
        ({"keys": {TEMPLATE: "[INST] {prompt} [/INST]"}}, "template", "without the user's message"),
        ({"keys": {TEMPLATE: "{{ messages.__class__.__mro__ }}"}}, "template", "without the user's message"),
        ({"keys": {TEMPLATE: "{{ messages[0].role * 1000000 }}"}}, "template", "characters"),
        pytest.param(
            {"keys": {TEMPLATE: "{{ messages[0].role * 1000000000 }}"}},
            "template",
            "MemoryError",
            marks=pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap"),
        ),
        ({"edit": setting("token_embd.weight", tokens.TURN_END)}, "marker_untrained", "'<|im_end|>', whose"),
        (
            {"edit": setting("token_embd.weight", tokens.TURN_END, tokens.TURN_START)},
            "marker_untrained",
            "are equal",
        ),
        ({"edit": setting(EMBEDDING, SPARES, tokens.TURN_END)}, "marker_untrained", "of unused tokens"),
        ({"edit": fade_the_turn_end}, "marker_untrained", "'<|im_end|>', whose"),
        ({"keys": {TEMPLATE: template(end="</s>")}}, "marker_absent", "'</s>'"),
        ({"experts": 4, "edit": setting(DOWN, 2)}, "empty_expert", f"{DOWN} has 4 experts"),
        ({"experts": 4, "edit": setting(DOWN, 3, 1)}, "copied_experts", "copies: expert 1, expert 3."),
    ],
)
def test_a_mistake_is_one_warning_that_names_its_facts(chat, options, kind, fact):
    result = check(chat(**options))
    messages = [warning.message for warning in result.warnings if warning.kind == kind]
    assert (result.findings, {warning.kind for warning in result.warnings}) == ((), {kind})
    assert fact in messages[0]


@pytest.mark.parametrize(
    "options",
    [
        {"keys": {TEMPLATE: template(end="<|over|>"), "tokenizer.ggml.eot_token_id": tokens.ODD_END}},
        {"keys": {EOS: tokens.END_OF_TEXT}},
        {"keys": {TEMPLATE: template(end="<|over|>{{ eos_token }}")}},
        {"keys": {TEMPLATE: template("<|spare|>", "")}},
        {"keys": {TEMPLATE: template("<|spare|>", "") + "<|spare|>"}},
        {"keys": {TEMPLATE: template("<|spare|>", "") + FINAL_EOS}},
        {"keys": {TEMPLATE: template(end=OWN_LAST_CLOSER.replace("<|over|>", "<|im_end|>"))}},
        {"keys": {TEMPLATE: "{{ bos_token }}" + template()}},
        {"keys": {TEMPLATE: template("### ", "\n")}},
        {
            "keys": {
                TEMPLATE: EACH
                + "<|{{ m.role }}|>[INST]{{ m.content }}{{ eos_token }}{% endfor %}<|assistant|>"
            }
        },
        {"keys": {TEMPLATE: UNPROMPTED + "<|im_start|>assistant"}},
        {"keys": {TEMPLATE: EACH + INSTRUCTED + "{% endfor %}"}},
        {
            "keys": {
                TEMPLATE: EACH + "{{ '<think></think>' if m.role != 'user' }}" + INSTRUCTED + "{% endfor %}"
            }
        },
        {
            "keys": {
                TEMPLATE: EACH + "{% generation %}{{ m.content }}{% endgeneration %}{% break %}{% endfor %}"
            }
        },
        {"keys": {TEMPLATE: EACH + "{% for part in m.content %}{{ part.text }}{% endfor %}{% endfor %}"}},
        {"keys": {TEMPLATE: "{{ raise_exception('No') if messages[0].role != 'system' }}" + template()}},
        {"keys": {TEMPLATE: "chatml"}},
        {"keys": {TEMPLATE: None}},
        {"keys": typed(tokens.TURN_START, 4)},
        {"keys": typed(tokens.TURN_END, 1)},
        {"keys": {ADD_BOS: False}},
        {"keys": {ADD_EOS: True, "llama.pooling_type": 3}},
        {"edit": setting("token_embd.weight", [tokens.ODD_END, tokens.SPARE])},
        {"edit": setting(EMBEDDING, tokens.TURN_END, tokens.END_OF_TEXT)},
        {"experts": 4, "edit": setting(DOWN, (slice(None), WIDTH // 2))},
    ],
)
def test_a_sound_look_alike_raises_nothing(chat, options):
    result = check(chat(**options), strict=True)
    assert (result.findings, result.warnings, result.sound) == ((), (), True)


@pytest.mark.parametrize(("eot", "stops"), [(None, False), (tokens.SPARE, True)])
def test_a_glm_must_stop_at_the_marker_that_opens_the_next_turn(chat, eot, stops):
    keys = {TEMPLATE: template("<|spare|>", ""), "tokenizer.ggml.eot_token_id": eot}
    warnings = check(chat(keys, arch="chatglm")).warnings
    assert [warning.token.id for warning in warnings] == ([] if stops else [tokens.SPARE])


def test_a_template_that_runs_for_ever_is_a_warning(chat, monkeypatch):
    monkeypatch.setattr(subject, "RENDER_TIMEOUT_S", 0.3)
    endless = 3 * "{% for i in range(99999) %}" + 3 * "{% endfor %}"
    (warning,) = check(chat({TEMPLATE: endless})).warnings
    assert "did not finish" in warning.message


@pytest.mark.parametrize("keys", [{TEMPLATE: template(end="<|over|>")}, {ADD_EOS: True}])
def test_the_advised_copy_has_no_warning(chat, follow, keys):
    path = chat(keys)
    follow(check(path).warnings[0].message)
    assert check(path.with_stem(f"{path.stem}-fixed"), strict=True).sound


def test_a_run_finds_random_weights_to_be_garbage_and_skips_what_can_not_run(chat, saved):
    result = check([chat(), saved(projector())], run=True, passage="the other one " * 9, threads=1)
    assert [(finding.kind, finding.ppl > 100) for finding in result.findings] == [("garbage", True)]
    assert any("projector" in text for text in result.models[1].unchecked)


def test_a_probe_without_a_run_is_refused(tiny):
    with pytest.raises(InputError, match="`run`"):
        check(tiny, tokens=20)


@pytest.mark.real
def test_a_run_tells_a_real_model_from_one_whose_rotary_rows_were_not_reordered(real, saved):
    model = open_model(real("smollm2-135m", "Q4_0"))
    data = np.fromfile(model.paths[0], np.uint8)
    for tensor in model.tensors:
        if tensor.name.endswith(("attn_q.weight", "attn_k.weight")):
            rows = data[tensor.byte_offset : tensor.end].reshape(tensor.n_rows // 64, 32, 2, -1)
            rows[:] = rows.swapaxes(1, 2).reshape(rows.shape)
    result = check([model.paths[0], saved(data)], run=True, tokens=64, threads=1, strict=True)
    assert [checked.verdict for checked in result.models] == ["sound", "damaged"]
    assert [finding.kind for finding in result.findings] == ["garbage"]
    assert 10 < result.models[0].ppl < 30
