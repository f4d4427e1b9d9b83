"""Adapters, projectors and draft layers that llama.cpp can't use, and sound ones that look like them."""

import shutil

import numpy as np
import pytest

from faultscope import check
from faultscope.layout.container import open_model
from tests.support.chat import HIDDEN, TOKENS, WIDTH, adapter, projector, raw_tensors, stored_as
from tests.support.ggufs import gguf_bytes

A, B = "blk.1.ffn_up.weight.lora_a", "blk.1.ffn_up.weight.lora_b"


def adding(name, shape, value=1):
    return lambda weights: weights.update({name: np.full(shape, value)})


def dropping(prefix):
    return lambda weights: [weights.pop(name) for name in list(weights) if name.startswith(prefix)]


def adapt_the_embedding(weights):
    weights["token_embd.weight.lora_a"] = np.ones((len(TOKENS), 4))
    weights["token_embd.weight.lora_b"] = np.ones((WIDTH, 4))


@pytest.mark.parametrize(
    ("options", "fact"),
    [
        ({}, None),
        ({"keys": {"adapter.lora.alpha": None}}, None),
        ({"edit": adding("blk.0.attn_norm.weight", WIDTH)}, None),
        ({"edit": adapt_the_embedding}, None),
        ({"keys": {"adapter.type": None}}, "adapter.type must be 'lora'"),
        ({"keys": {"general.type": None}}, "general.type must be 'adapter'"),
        ({"keys": {"adapter.lora.alpha": 8}}, "must be a FLOAT32"),
        ({"edit": adding("rope_freqs.weight", 16)}, "rope_freqs.weight is no lora_a"),
        ({"edit": dropping(A)}, f"{A} is missing"),
        ({"edit": dropping(B)}, f"{B} is missing"),
        ({"edit": adding(B, (HIDDEN, 8))}, "rank 4 and lora_b rank 8"),
    ],
)
def test_an_adapter_alone_is_faulted_just_if_llama_cpp_refuses_it(chat, saved, loader, options, fact):
    path = saved(adapter(**options))
    assert (loader.attach(open_model(path), open_model(chat())) is None) == (fact is None)
    assert [fact in warning.message for warning in check(path).warnings] == ([True] if fact else [])


def test_an_adapter_that_changes_nothing_is_a_warning(saved):
    (warning,) = check(saved(adapter(edit=adding(B, (HIDDEN, 4), 0)))).warnings
    assert "no effect" in warning.message


def test_an_adapter_without_tensors_is_told_once(saved):
    result = check(saved(adapter(edit=dropping(""))))
    (finding,) = result.findings + result.warnings
    assert (finding.kind, result.sound) == ("no_tensors", False) and "no effect" in finding.message


@pytest.mark.parametrize(
    ("name", "sound"), [("direction.1", True), ("direction.0", False), ("layer.1", False)]
)
def test_a_control_vector_names_its_layers_from_one(saved, name, sound):
    data = gguf_bytes({"general.architecture": "controlvector"}, list(raw_tensors({name: np.ones(WIDTH)})))
    assert check(saved(data), strict=True).sound == sound


PROJECTORS = [
    ({}, None),
    ({"keys": {"clip.projector_type": None, "clip.vision.projector_type": "gemma3"}}, None),
    ({"edit": dropping("v.blk.1.ln2")}, None),
    ({"keys": {"clip.projector_type": None}}, "clip.projector_type"),
    ({"keys": {"clip.projector_type": "gemma9"}}, "'gemma9'"),
    ({"keys": {"clip.has_vision_encoder": False}}, "clip.has_vision_encoder"),
    ({"keys": {"clip.has_audio_encoder": True}}, "clip.audio.embedding_length"),
    ({"keys": {"clip.vision.patch_size": None}}, "clip.vision.patch_size"),
    ({"keys": {"clip.vision.image_size": 32.0}}, "image_size to be a UINT32"),
    ({"keys": {"clip.vision.image_std": [0.5]}}, "image_std to be three numbers"),
    ({"keys": {"clip.vision.block_count": 3}}, "v.blk.2.attn_q.weight is missing"),
    ({"keys": {"clip.vision.embedding_length": 48}}, "embedding_length = 48"),
    ({"edit": dropping("")}, "no tensors"),
    ({"edit": dropping("mm.input")}, "mm.input_projection.weight is missing"),
    ({"edit": dropping("v.blk.1.ffn_up")}, "v.blk.1.ffn_up.weight is missing"),
    ({"edit": stored_as("v.blk.0.ln1.weight", "F16")}, "v.blk.0.ln1.weight is F16"),
]


@pytest.mark.parametrize(("options", "fact"), PROJECTORS)
def test_a_projector_needs_what_its_loader_asks_for(saved, options, fact):
    warnings = check(saved(projector(**options))).warnings
    assert [fact in warning.message for warning in warnings] == ([True] if fact else [])


@pytest.mark.parametrize(
    ("companion", "fact"),
    [
        (projector(), None),
        (projector({"clip.vision.projection_dim": 768}), None),
        (projector(width=96), "96 wide, but"),
        (adapter(), None),
        (adapter(rows=128), "to be 64 x 128, but"),
        (adapter(target="blk.2.ffn_up.weight"), "no such tensor"),
        (adapter({"general.architecture": "qwen2"}), "for a qwen2 model"),
        (adapter({"adapter.alora.invocation_tokens": 7}), "invalid gguf type"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else None,
)
def test_a_companion_is_held_against_the_model_given_with_it(chat, saved, companion, fact):
    path = saved(companion, "companion.gguf")
    assert check(path, strict=True).sound
    warnings = check([chat(), path]).warnings
    assert [(warning.model, fact in warning.message) for warning in warnings] == (
        [(str(path), True)] if fact else []
    )


def test_a_projector_is_not_held_against_the_models_of_other_folders(chat, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "mmproj.gguf").write_bytes(projector(width=96))
    model = chat()
    assert check(tmp_path).warnings == ()
    shutil.copy(model, tmp_path / "other")
    assert [warning.kind for warning in check(tmp_path).warnings] == ["projector_mismatch"]


@pytest.mark.parametrize("absent", [None, "token_embd.weight", "blk.1.nextn.enorm.weight"])
def test_draft_layers_alone_are_loaded_as_for_drafting(chat, absent):
    def edit(weights):
        dropping("blk.0.")(weights)
        weights["blk.1.post_attention_norm.weight"] = weights.pop("blk.1.ffn_norm.weight")
        shapes = {"attn_q": (2 * WIDTH, WIDTH), "nextn.eh_proj": (WIDTH, 2 * WIDTH)}
        shapes |= {"attn_q_norm": 32, "attn_k_norm": 32, "nextn.enorm": WIDTH, "nextn.hnorm": WIDTH}
        weights |= {f"blk.1.{part}.weight": np.ones(shape) for part, shape in shapes.items()}
        weights.pop(absent, None)

    keys = {
        "nextn_predict_layers": 1,
        "rope.dimension_count": 16,
        "rope.dimension_sections": np.array([3, 3, 2, 0]),
    }
    keys |= {"ssm.conv_kernel": 4, "ssm.inner_size": 64, "ssm.state_size": 32}
    keys |= {"ssm.time_step_rank": 2, "ssm.group_count": 1}
    result = check(chat({f"qwen35.{key}": value for key, value in keys.items()}, edit, arch="qwen35"))
    found = [(warning.kind, absent in warning.message) for warning in result.warnings]
    assert (result.findings, found) == ((), [("draft_layers", True)] if absent else [])
