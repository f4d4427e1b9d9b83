"""A file against its checkpoint, with transformers as the oracle and mistakes planted in tiny conversions."""

import functools
import importlib.util
import json
import shutil
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import pytest

import faultscope
from faultscope.layout.container import open_model
from faultscope.layout.quants.labels import label_by_name
from faultscope.verification.checkpoint.folder import source_tensors
from faultscope.verification.checkpoint.weights import compare_weights
from faultscope.zoo.convert import convert
from faultscope.zoo.manifest import ManifestEntry
from tests.support.checkpoints import (
    TEMPLATE,
    write_loadable,
    write_safetensors,
)
from tests.support.requantize import requantize
from tests.support.rewrite import rewrite

LINEAR_ROPE = {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}
LLAMA3_ROPE = {
    "max_position_embeddings": 131072,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "rope_theta": 500000.0,
}


class Converted(NamedTuple):
    folder: Path
    f16: Path


def converted(root, *arguments, **options):
    write_loadable(root / "checkpoint", *arguments, **options)
    entry = ManifestEntry(path=str(root / "checkpoint"))
    convert(entry, root / "f16.gguf", name="tiny", label=label_by_name("F16"), untie=False)
    return Converted(root / "checkpoint", root / "f16.gguf")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("llama"), dtype="BF16")


def verified(made, out, kind="Q4_0", **changes):
    """Verify a copy in that type, with keys or tensors changed before it is rounded."""
    changed = rewrite(made.f16, out / "changed.gguf", **changes)
    model = changed if kind == "F16" else requantize(changed, out / "rounded.gguf", kind)
    return faultscope.verify(model, checkpoint=made.folder, threads=1)


def places(result):
    return [(each.stage, each.kind, each.layer, each.tensor or each.key) for each in result.findings]


def parted(result):
    return [layer.layer for layer in result.layers if layer.parts]


def swapping(a, b):
    return lambda tensors: tensors | {a: tensors[b], b: tensors[a]}


def editing(edit, *names):
    return lambda tensors: tensors | {name: (edit(tensors[name][0]), tensors[name][1]) for name in names}


@pytest.mark.parametrize(
    ("arch", "options", "kind"),
    [
        ("llama", {"config": {"tie_word_embeddings": False, "attention_bias": True}, "shards": 3}, "Q4_K"),
        ("llama", {"config": LLAMA3_ROPE}, "F16"),
        ("llama", {"config": LINEAR_ROPE}, "Q2_K"),
        ("gpt2", {"dtype": "F16"}, "Q8_0"),
        ("gptneox", {}, "Q4_0"),
        ("granitemoe", {"dtype": "BF16"}, "Q4_0"),
    ],
)
def test_a_sound_conversion_agrees_however_it_is_rounded(tmp_path, arch, options, kind):
    result = verified(converted(tmp_path, arch, **options), tmp_path, kind)
    assert (result.agrees, result.findings, result.warnings) == (True, [], [])
    assert list(result.compared) == ["template", "tokens", "weights", "layer", "logits"]
    assert [0 < layer.error < 1e-3 for layer in result.layers] == [True, True]


@pytest.mark.parametrize(
    ("key", "value", "kind"),
    [
        ("llama.rope.freq_base", 50.0, "Q4_0"),
        ("llama.rope.freq_base", None, "F16"),
        ("llama.attention.layer_norm_rms_epsilon", 1e-3, "Q4_K"),
    ],
)
def test_a_wrong_key_is_named_with_the_flag_that_mends_it(llama, tmp_path, key, value, kind):
    result = verified(llama, tmp_path, kind, keys={key: value})
    assert places(result) == [("layer", "key", 0, key)]
    right = 500.0 if "rope" in key else 1e-5
    assert result.findings[0].advice.endswith(f"--override-kv {key}=float:{right}")


def test_lost_rope_scaling_is_named(tmp_path):
    keys = {"llama.rope.scaling.type": None, "llama.rope.scaling.factor": None}
    result = verified(converted(tmp_path, config=LINEAR_ROPE), tmp_path, keys=keys)
    assert places(result) == [("layer", "key", 0, "llama.rope.scaling.factor")]


def test_scaling_that_only_far_positions_feel_is_found(tmp_path):
    made = converted(tmp_path, config=LLAMA3_ROPE)
    result = verified(made, tmp_path, tensors=editing(np.ones_like, "rope_freqs.weight"))
    name = "rope_freqs.weight"
    assert places(result) == [("weights", "derived", None, name), ("layer", "parts", 0, name)]
    assert min(layer.error for layer in result.layers) > 0.05


def test_a_key_of_the_head_is_placed_in_the_logits(tmp_path):
    result = verified(converted(tmp_path, "granite"), tmp_path, keys={"granite.logit_scale": 3.0})
    assert (places(result), parted(result)) == ([("logits", "key", None, "granite.logit_scale")], [])


def test_a_sliding_window_is_passed(llama, tmp_path):
    """llama.cpp's Llama has no window, so it parts from a Mistral only after that many tokens."""
    folder = shutil.copytree(llama.folder, tmp_path / "mistral")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "mistral", "sliding_window": 300}))
    assert parted(faultscope.verify(llama.f16, checkpoint=folder, threads=1)) == [0, 1]
    short = faultscope.verify(llama.f16, checkpoint=folder, threads=1, tokens=128)
    assert (short.agrees, [warning.kind for warning in short.warnings]) == (True, ["window"])


def test_swapped_tensors_are_named_as_clearly_in_q4_0_as_in_f16(llama, tmp_path):
    swap = swapping("blk.1.ffn_gate.weight", "blk.1.ffn_up.weight")
    f16, q4 = (verified(llama, tmp_path, kind, tensors=swap) for kind in ("F16", "Q4_0"))
    assert places(f16) == places(q4)
    assert {each.tensor for each in q4.findings} == {"blk.1.ffn_gate.weight", "blk.1.ffn_up.weight"}
    assert "holds the checkpoint's model.layers.1.mlp." in q4.findings[0].message
    assert (parted(q4), q4.findings[-1].stage, q4.findings[-1].layer) == ([1], "layer", 1)
    assert [layer.error for layer in q4.layers] == pytest.approx([layer.error for layer in f16.layers])


@pytest.mark.parametrize("part", ["attn_norm", "attn_q"])
def test_a_tensor_from_the_layer_before_is_named(llama, tmp_path, part):
    name = f"blk.1.{part}.weight"
    result = verified(llama, tmp_path, tensors=lambda found: found | {name: found[f"blk.0.{part}.weight"]})
    assert places(result) == [("weights", "other_tensor", 1, name), ("layer", "parts", 1, name)]
    assert "holds the checkpoint's model.layers.0." in result.findings[0].message


def test_swapped_halves_of_a_fused_tensor_of_experts_are_named(tmp_path):
    swap = swapping("blk.1.ffn_gate_exps.weight", "blk.1.ffn_up_exps.weight")
    result = verified(converted(tmp_path, "granitemoe"), tmp_path, tensors=swap)
    assert ("weights", "rearranged", 1, "blk.1.ffn_gate_exps.weight") in places(result)
    assert {finding.layer for finding in result.findings} == {1}


def test_dead_rows_of_one_layers_experts_do_not_mislead_the_next(tmp_path):
    folder, model = tmp_path / "checkpoint", tmp_path / "f16.gguf"
    tensors = write_loadable(folder, "granitemoe")
    tensors["model.layers.0.block_sparse_moe.input_linear.weight"][:, [0, 40, 300]] *= 1e-12
    write_safetensors(folder / "model.safetensors", tensors)
    convert(ManifestEntry(path=str(folder)), model, name="tiny", label=label_by_name("F16"), untie=False)
    report = compare_weights(open_model(model), source_tensors(folder))
    assert (report.findings, report.suspects) == ([], [])


def with_zeroed_block(values):
    values[17, 32:64] = 0
    return values


def with_noise(values):
    return values + (np.random.default_rng(0).standard_normal(values.shape) / 100).astype(values.dtype)


@pytest.mark.parametrize(
    ("edit", "kind", "found", "words"),
    [
        (with_zeroed_block, "Q4_0", "damaged", "first in row 17"),
        (with_zeroed_block, "F16", "damaged", "first in row 17"),
        (lambda values: values * np.float16(1.1), "Q4_0", "scaled", "1.1 times"),
        (with_noise, "Q4_0", "retrained", "no rounding of it"),
        (np.zeros_like, "Q4_0", "unrelated", "no rounding of any"),
    ],
)
def test_changed_values_are_not_hidden_by_taking_the_rounding_out(llama, tmp_path, edit, kind, found, words):
    result = verified(llama, tmp_path, kind, tensors=editing(edit, "blk.1.ffn_down.weight"))
    assert places(result)[0] == ("weights", found, 1, "blk.1.ffn_down.weight")
    assert words in result.findings[0].message


def test_rows_that_were_not_reordered_for_rope_are_explained(llama, tmp_path):
    def unpaired(rows):
        return rows.reshape(-1, 32, 2, rows.shape[1]).swapaxes(1, 2).reshape(rows.shape)

    names = [f"blk.{layer}.attn_{part}.weight" for layer in (0, 1) for part in "qk"]
    result = verified(llama, tmp_path, tensors=editing(unpaired, *names))
    assert places(result) == [("layer", "conversion", 0, None)]
    assert "rope" in result.findings[0].message


def test_a_head_that_was_left_out_is_named(tmp_path):
    made = converted(tmp_path, config={"tie_word_embeddings": False})
    result = verified(
        made, tmp_path, tensors=lambda found: {k: v for k, v in found.items() if k != "output.weight"}
    )
    assert places(result) == [
        ("weights", "left_out", None, "output.weight"),
        ("logits", "parts", None, "output.weight"),
    ]


def test_a_file_that_llama_cpp_refuses_still_gets_its_findings(llama, tmp_path):
    name = "blk.1.ffn_up.weight"
    result = verified(llama, tmp_path, tensors=lambda found: {k: v for k, v in found.items() if k != name})
    assert places(result) == [("weights", "left_out", 1, name)]
    assert "refused" in result.not_compared["layer"]


def stored(made, key):
    return gguf.GGUFReader(made.f16).fields[key].contents()


@pytest.mark.parametrize(
    ("key", "edit", "stage", "text"),
    [
        ("tokenizer.ggml.pre", lambda _: "smollm", "tokens", "33"),
        ("tokenizer.ggml.merges", lambda merges: [merges[0], merges[2]], "tokens", "the"),
        ("tokenizer.ggml.tokens", lambda texts: [texts[1], texts[0], *texts[2:]], "tokens", None),
        ("tokenizer.ggml.add_bos_token", lambda _: True, "tokens", None),
        ("tokenizer.chat_template", lambda text: text.replace("assistant:", "assistant: "), "template", None),
        (
            "tokenizer.chat_template",
            lambda text: text.replace("tools[0].function.name", "''"),
            "template",
            None,
        ),
        ("tokenizer.chat_template", lambda _: None, "template", None),
    ],
)
def test_a_mistake_in_the_tokenizer_or_the_template_is_placed(llama, tmp_path, key, edit, stage, text):
    before = None if key.endswith("add_bos_token") else stored(llama, key)
    result = verified(llama, tmp_path, "F16", keys={key: edit(before)})
    assert [(each.stage, each.key, each.text) for each in result.findings] == [(stage, key, text)]


def test_a_token_that_no_longer_ends_generation_is_named(llama, tmp_path):
    folder = shutil.copytree(llama.folder, tmp_path / "checkpoint")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [259, 257]}))
    result = faultscope.verify(llama.f16, checkpoint=folder, threads=1)
    assert places(result) == [("template", "end", None, "tokenizer.ggml.eos_token_id")]
    assert "257 'the'" in result.findings[0].message


def test_a_template_that_is_only_written_otherwise_agrees(llama, tmp_path):
    result = verified(llama, tmp_path, "F16", keys={"tokenizer.chat_template": "{# note #}" + TEMPLATE})
    assert (result.agrees, result.warnings) == (True, [])


def test_unicode_that_llama_cpp_does_not_normalize_is_a_warning(tmp_path):
    result = verified(
        converted(tmp_path, "gptneox", tokenizer={"normalizer": {"type": "NFC"}}), tmp_path, "F16"
    )
    assert result.agrees
    assert [(each.kind, len(each.text)) for each in result.warnings] == [("normalization", 2)]


def test_only_one_layer_has_weights_at_a_time(llama, monkeypatch):
    from faultscope.verification.checkpoint import side

    load, held = side.convert_and_load_state_dict_in_model, []

    def loading(model, *arguments):
        report = load(model, *arguments)
        held.append([any(not p.is_meta for p in layer.parameters()) for layer in model.model.layers])
        return report

    monkeypatch.setattr(side, "convert_and_load_state_dict_in_model", loading)
    assert faultscope.verify(llama.f16, checkpoint=llama.folder, threads=1).agrees
    assert held == [[False, False], [True, False], [False, True]]


def test_the_command_gives_json_a_page_and_status_1(cli, llama, tmp_path):
    keys = {"llama.rope.freq_base": 50.0, "tokenizer.chat_template": "<script>alert(1)</script>"}
    model, page = rewrite(llama.f16, tmp_path / "wrong.gguf", keys=keys), tmp_path / "page.html"
    ran = cli("verify", model, "--checkpoint", llama.folder, "--threads", 1, "--json", "--html", page)
    assert (ran.status, ran.json["agrees"]) == (1, False)
    assert [finding["stage"] for finding in ran.json["findings"]] == ["template", "layer"]
    assert ran.json["llama_cpp"]["build"]
    html = page.read_text("utf-8")
    assert "<svg" in html and "&lt;script&gt;" in html
    assert "<script" not in html and str(tmp_path) not in html
    ran = cli("verify", llama.f16, "--checkpoint", llama.folder, "--threads", 1)
    assert (ran.status, "agrees with" in ran.out, ran.err) == (0, True, "")


def with_own_code(folder):
    write_loadable(folder, config={"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}})
    (folder / "own.py").write_text(f"open({str(folder / 'ran')!r}, 'w')")


def without(folder, *names):
    write_loadable(folder)
    for name in names:
        (folder / name).unlink()


def lightly_trained(folder):
    tensors = write_loadable(folder)
    trained = {name: values + (with_noise(values) - values) / 20 for name, values in tensors.items()}
    write_safetensors(folder / "model.safetensors", trained)


def with_a_tensor_missing(folder):
    tensors = write_loadable(folder)
    del tensors["model.layers.1.mlp.up_proj.weight"]
    write_safetensors(folder / "model.safetensors", tensors)


@pytest.mark.parametrize(
    ("write", "words"),
    [
        (functools.partial(write_loadable, seed=1), "of another model"),
        (functools.partial(write_loadable, config={"num_hidden_layers": 3}), "of another model"),
        (functools.partial(write_loadable, arch="gpt2", seed=1), "of another model"),
        (lightly_trained, "another fine-tune"),
        (with_own_code, "never runs"),
        (with_a_tensor_missing, "mlp.up_proj.weight"),
        (lambda folder: without(folder, "config.json"), "has no config.json"),
        (lambda folder: without(folder, "model.safetensors"), "model.safetensors"),
        (lambda folder: without(folder, "tokenizer.json", "tokenizer_config.json"), "tokenizer"),
        (lambda folder: None, "is no folder"),
    ],
)
def test_a_checkpoint_that_will_not_do_is_refused_with_the_cause(cli, llama, tmp_path, write, words):
    folder = tmp_path / "other"
    write(folder)
    ran = cli("verify", llama.f16, "--checkpoint", folder, "--threads", 1)
    assert (ran.status, ran.out) == (2, "")
    assert words in ran.err.replace(str(tmp_path), "")
    assert not (folder / "ran").exists()


def test_without_the_extra_the_answer_is_how_to_install_it(cli, llama, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: name != "torch" and find(name, *rest)
    )
    ran = cli("verify", llama.f16, "--checkpoint", llama.folder)
    assert ran.status == 2 and 'pip install ".[verify]"' in ran.err


def test_with_no_side_the_answer_lists_the_sides(cli, llama, tmp_path):
    keys = {"general.source.repo_url": "https://huggingface.co/owner/repo"}
    ran = cli("verify", rewrite(llama.f16, tmp_path / "told.gguf", keys=keys))
    assert ran.status == 2
    assert all(
        words in ran.err for words in ("--checkpoint hf:owner/repo", "--runtime", "--server", "--gpu-layers")
    )


@pytest.mark.real
def test_a_real_q4_0_file_agrees_with_its_repository_until_its_epsilon_is_wrong(real, tmp_path):
    checkpoint = "hf:HuggingFaceTB/SmolLM2-135M-Instruct@12fd25f77366fa6b3b4b768ec3050bf629380bac"
    key, model = "llama.attention.layer_norm_rms_epsilon", real("smollm2-135m", "Q4_0")
    assert faultscope.verify(model, checkpoint=checkpoint).agrees
    result = faultscope.verify(
        rewrite(model, tmp_path / "wrong.gguf", keys={key: 1e-3}), checkpoint=checkpoint
    )
    assert places(result) == [("layer", "key", 0, key)]
