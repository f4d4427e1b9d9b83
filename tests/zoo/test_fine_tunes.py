"""Checkpoint folders as trainers leave them, and the cache when they change."""

import json
import os
import shutil

import gguf
import numpy as np
import pytest

from faultscope.base.errors import InputError
from faultscope.engine import Settings
from faultscope.layout.container import open_model
from faultscope.llamacpp.bindings import llama
from faultscope.llamacpp.runtime import Context, LoadedModel
from faultscope.zoo import build_file
from tests.support.checkpoints import VOCABULARY, expected_logits, write_checkpoint, write_safetensors

EMBEDDING, UP = "model.embed_tokens.weight", "model.layers.0.mlp.up_proj.weight"


def field(key):
    return gguf.GGUFReader(build_file("mine", "F16")).fields[key].contents()


def embedding():
    tensors = gguf.GGUFReader(build_file("mine", "F32")).tensors
    return next(tensor.data for tensor in tensors if tensor.name == "token_embd.weight")


def test_a_trained_head_is_kept_although_the_configuration_says_tied(folder):
    config, tensors = write_checkpoint(folder, config={"tie_word_embeddings": False})
    (folder / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    with LoadedModel([build_file("mine", "F16")], Settings(threads=1)) as model, Context(model, 8) as context:
        logits = context.decode([5, 6, 7]).copy()
    np.testing.assert_allclose(logits, expected_logits("llama", config, tensors, [5, 6, 7]), atol=0.01)


def test_a_head_that_was_saved_twice_stays_tied(folder):
    _, tensors = write_checkpoint(folder)
    write_safetensors(folder / "model.safetensors", tensors | {"lm_head.weight": tensors[EMBEDDING]})
    assert open_model(build_file("mine", "F16")).head_tied


@pytest.mark.parametrize("adapter", ["adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_is_refused_even_with_its_base_in_the_cache_but_its_leftovers_are_not(folder, adapter):
    write_checkpoint(folder)
    (folder / "adapter_config.json").write_text("{}")
    assert build_file("mine", "F16").is_file()
    (folder / adapter).write_bytes(b"weights")
    with pytest.raises(InputError, match=r"LoRA adapter.*without it"):
        build_file("mine", "F16")
    for name in ("config.json", "model.safetensors"):
        (folder / name).unlink()
    with pytest.raises(InputError, match=r"LoRA adapter.*Merge"):
        build_file("mine", "F16")


@pytest.mark.parametrize(
    ("name", "shape", "words"),
    [(UP.replace("weight", "lora_A.default.weight"), (4, 4), "not merged"), (UP, (0,), "up_proj.*ZeRO-3")],
)
def test_what_a_trainer_left_in_place_of_a_weight_is_named(folder, name, shape, words):
    _, tensors = write_checkpoint(folder)
    write_safetensors(folder / "model.safetensors", tensors | {name: np.ones(shape, np.float32)})
    with pytest.raises(InputError, match=words):
        build_file("mine", "F16")


def test_a_single_file_beside_shards_is_refused_unless_they_agree_or_the_shards_are_gone(folder):
    write_checkpoint(folder, seed=0)
    _, sharded = write_checkpoint(folder, seed=1, shards=2)
    with pytest.raises(InputError, match="two different models"):
        build_file("mine", "F32")
    write_checkpoint(folder, seed=1)
    assert np.array_equal(embedding(), sharded[EMBEDDING])
    _, single = write_checkpoint(folder, seed=2)
    for shard in folder.glob("model-*"):
        shard.unlink()
    assert np.array_equal(embedding(), single[EMBEDDING])


def test_the_index_decides_which_shard_holds_a_tensor(folder, caplog):
    write_checkpoint(folder, seed=1, shards=3)
    _, tensors = write_checkpoint(folder, shards=2)
    homes = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    second = {name: tensors[name] for name, home in homes.items() if home != homes[EMBEDDING]}
    write_safetensors(folder / "model-00002-of-00002.safetensors", second | {EMBEDDING: -tensors[EMBEDDING]})
    assert np.array_equal(embedding(), tensors[EMBEDDING])
    assert "not from model-00001-of-00003" in caplog.text
    write_safetensors(folder / "model-00002-of-00002.safetensors", dict(list(second.items())[1:]))
    with pytest.raises(InputError, match="different saves"):
        build_file("mine", "F32")


@pytest.mark.parametrize("older", [None, {"chat_template": "old"}])
def test_a_template_with_a_file_of_its_own_is_the_one_that_counts(folder, older):
    write_checkpoint(folder)
    if older:
        (folder / "tokenizer_config.json").write_text(json.dumps(older))
        assert field("tokenizer.chat_template") == "old"
    (folder / "chat_template.jinja").write_text("new\r\none", "utf-8-sig")
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("tools")
    assert [field(f"tokenizer.chat_template{name}") for name in ("", ".tool_use")] == ["new\none", "tools"]


def test_the_licence_is_that_of_the_model_card(folder, caplog):
    write_checkpoint(folder)
    card = "---\nlicense: [mit, other]\nlicense_name: mine\nlicense_link: LICENSE.txt\n---\n# Mine\n"
    (folder / "README.md").write_text(card, "utf-8-sig", newline="\r\n")
    found = [field(f"general.license{part}") for part in ("", ".name", ".link")]
    assert found == ["mit,other", "mine", "LICENSE.txt"]
    (folder / "README.md").write_text("---\nlicense: [\n---\n")
    assert "general.license" not in open_model(build_file("mine", "F16")).metadata
    assert "licence" in caplog.text


@pytest.mark.parametrize(
    ("files", "ends"),
    [
        ({"generation_config.json": {"eos_token_id": [258, 259, 260]}}, {258, 259, 260}),
        ({"generation_config.json": {"eos_token_id": 260}}, {258, 260}),
        ({"generation_config.json": {"eos_token_id": [261, 258, 259, 260]}}, {258, 259, 260, 261}),
        ({"tokenizer_config.json": {"eos_token": "<done>"}}, {258, 259}),
        ({}, {258}),
    ],
)
def test_llama_cpp_stops_where_transformers_does_even_at_tokens_added_later(folder, files, ends):
    write_checkpoint(folder)
    added = {"added_tokens.json": {"<done>": 259, "<call>": 260, "<|im_end|>" if 261 in ends else "<x>": 261}}
    for name, content in (added | files).items():
        (folder / name).write_text(json.dumps(content))
    with LoadedModel([build_file("mine", "F16")], Settings(threads=1)) as model:
        assert {t for t in range(VOCABULARY) if llama().llama_vocab_is_eog(model.vocabulary, t)} == ends
        assert model.tokenize("<done>") == [259]


def rewrite_unseen(path, write):
    """Change a file's content, and leave its size and time of modification as they were."""
    before = path.stat()
    write()
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


def as_version_1(built):
    """A folder of version 1 differs only in having no note of its origin."""
    (built.parent / "origin.json").unlink()


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("from_gguf", [False, True])
def test_other_weights_of_the_same_size_and_time_are_built_anew(folder, tmp_path, from_gguf, version):
    write_checkpoint(folder)
    source = shutil.copy(build_file("mine", "F16"), tmp_path) if from_gguf else folder
    built = build_file(source, "Q8_0")
    before, path = (
        built.read_bytes(),
        tmp_path / "mine-F16.gguf" if from_gguf else folder / "model.safetensors",
    )
    if version == 1:
        as_version_1(built)
    data = bytearray(path.read_bytes())
    data[-1001] ^= 0x80
    rewrite_unseen(path, lambda: path.write_bytes(data))
    assert build_file(source, "Q8_0").read_bytes() != before


@pytest.mark.parametrize("from_gguf", [False, True])
def test_sound_files_of_version_1_are_served_as_they_are(folder, tmp_path, from_gguf, cli):
    write_checkpoint(folder)
    source = shutil.copy(build_file("mine", "F16"), tmp_path) if from_gguf else folder
    built = build_file(source, "Q8_0")
    as_version_1(built)
    (folder / "README.md").write_text("---\nlicense: mit\n---\n")
    before = built.stat()
    assert str(built) in cli("zoo", "list", "--json").json["files"]
    assert build_file(source, "Q8_0").stat().st_ctime_ns == before.st_ctime_ns
