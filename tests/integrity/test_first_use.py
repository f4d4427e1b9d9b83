"""Models that llama.cpp loads and then fails on, and imports that Ollama can't use either."""

import gguf
import numpy as np
import pytest

from faultscope import check
from faultscope.layout.container import open_model
from faultscope.layout.quants import type_by_name
from faultscope.llamacpp.codec import encode
from tests.support.chat import TOKENS, TYPES, WIDTH, stored_as
from tests.support.ggufs import Raw

BYTES = [f"<0x{byte:02X}>" for byte in range(256)]
LETTERS = [*map(chr, range(33, 127)), "\u2581"]
OLLAMA = {"llama.vision.block_count": 1}


@pytest.mark.parametrize(
    ("name", "type_name", "aborts"),
    [
        ("blk.1.ffn_norm.weight", "F16", True),
        ("output_norm.weight", "BF16", True),
        ("blk.0.attn_norm.weight", "Q8_0", True),
        ("blk.0.ffn_up.weight", "BF16", False),
    ],
)
def test_a_norm_that_is_not_f32_aborts_the_first_token(chat, name, type_name, aborts):
    result = check(chat(edit=stored_as(name, type_name)), strict=not aborts)
    found = [(finding.kind, finding.tensor, finding.type) for finding in result.findings]
    assert (found, result.warnings) == ([("aborts", name, type_name)] if aborts else [], ())


def test_strict_decodes_a_model_whose_types_are_in_order(chat):
    path = chat({"qwen2vl.rope.dimension_sections": np.zeros(4)}, arch="qwen2vl")
    assert [finding.kind for finding in check(path, strict=True).findings] == ["aborts"]


def vocabulary(label, texts):
    """Keys that put these texts in place of the ordinary tokens."""
    padded = [*texts, *(f"w{index}" for index in range(258 - len(texts)))]
    types = [6 if text in BYTES else 1 for text in padded]
    keys = {"model": label, "tokens": padded + TOKENS[258:], "token_type": np.array(types + TYPES[258:])}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


@pytest.mark.parametrize(
    ("keys", "fact"),
    [
        (vocabulary("llama", [*BYTES, "\u2581"]), None),
        (vocabulary("llama", LETTERS), "256 of the 256 are missing"),
        (vocabulary("llama", [*BYTES[:128], "\u2581"]), "128 of the 256 are missing"),
        (vocabulary("llama", TOKENS[:258]), "byte tokens"),
        (vocabulary("gpt2", LETTERS), "thequickbrown"),
        (vocabulary("gpt2", TOKENS[:94] + TOKENS[188:221]), "more: caf, ."),
        (vocabulary("bert", TOKENS[:258]), "tokenizer"),
    ],
)
def test_a_vocabulary_must_take_any_text_and_give_it_back(chat, keys, fact):
    warnings = check(chat(keys | {"tokenizer.chat_template": None})).warnings
    assert [fact in w.message for w in warnings if w.kind == "tokenizer"] == ([True] if fact else [])


def test_a_tokenizer_that_aborts_is_not_also_blamed_for_not_stopping(chat):
    assert [warning.kind for warning in check(chat(vocabulary("llama", LETTERS))).warnings] == ["tokenizer"]


def with_encoder(**changes):
    def edit(weights):
        weights["v.norm"] = np.ones(8)
        for role, values in changes.items():
            weights.pop(f"blk.1.{role}.weight")
            weights |= {} if values is None else {f"blk.1.{role}.weight": values}

    return edit


def with_token(text):
    return {"tokenizer.ggml.tokens": [*TOKENS, text], "tokenizer.ggml.token_type": np.array([*TYPES, 3])}


@pytest.mark.parametrize(
    ("keys", "edit", "kinds"),
    [
        ({}, with_encoder(), []),
        (with_token("<image_soft_token>"), with_encoder(), []),
        (with_token("<pad>"), with_encoder(), ["vocabulary_mismatch"]),
        ({}, with_encoder(ffn_up=Raw("blk.1.ffn_up.weight", (0,), 0, b"")), ["empty_tensor"]),
        ({}, with_encoder(ffn_up=None), ["missing_tensor"]),
        ({}, with_encoder(ffn_up=np.ones((32, WIDTH))), ["shape_mismatch"]),
    ],
)
def test_ollamas_layout_excuses_only_what_ollama_can_run(chat, keys, edit, kinds):
    assert [finding.kind for finding in check(chat(OLLAMA | keys, edit)).findings] == kinds


@pytest.mark.parametrize(
    "keys",
    [
        {"tokenizer.ggml.add_eos_token": True},
        {"llama.attention.head_count_kv": 2},
        {"llama.attention.head_count_kv": None},
    ],
)
def test_the_advised_copy_is_made_of_a_type_that_gguf_py_lacks(chat, follow, keys):
    def edit(weights):
        kind = type_by_name("Q2_0")
        blocks = encode(kind, weights["blk.0.attn_q.weight"].astype("f4"))
        weights["blk.0.attn_q.weight"] = Raw("blk.0.attn_q.weight", (WIDTH, WIDTH), kind.id, blocks.tobytes())

    path = chat(keys, edit)
    result = check(path)
    follow((*result.findings, *result.warnings)[0].message)
    copy = path.with_stem(f"{path.stem}-fixed")
    assert check(copy, strict=True).sound
    before, after = (file.read_bytes()[open_model(file).shards[0].data_start :] for file in (path, copy))
    assert before == after


@pytest.mark.parametrize(
    ("setting", "fact"),
    [
        ("llama.block_count=-1", "UINT32, which can't hold -1"),
        ("llama.block_count=two", "a number"),
        ("llama.block_count=1.5", "UINT32, which can't hold 1.5"),
        ("general.architecture=1", "is a STRING"),
        ("general.alignment=64", "can't be set"),
    ],
)
def test_a_value_that_does_not_fit_its_key_is_refused(cli, chat, tmp_path, setting, fact):
    ran = cli("set-keys", chat(), setting, "-o", tmp_path / "copy.gguf")
    assert (ran.status, fact in ran.err, (tmp_path / "copy.gguf").exists()) == (2, True, False)


def test_a_float_is_set_as_gguf_py_reads_it(cli, chat, tmp_path):
    key = "llama.attention.layer_norm_rms_epsilon"
    cli("set-keys", chat(), f"{key}=1e-6", "llama.rope.freq_base=5e5", "-o", tmp_path / "copy.gguf")
    fields = gguf.GGUFReader(tmp_path / "copy.gguf").fields
    assert [fields[name].contents() for name in (key, "llama.rope.freq_base")] == pytest.approx([1e-6, 5e5])


def test_keys_are_never_set_in_the_model_itself(cli, chat):
    path = chat()
    before = path.read_bytes()
    assert cli("set-keys", path, "llama.block_count=1", "-o", path, "--force").status == 2
    assert path.read_bytes() == before
