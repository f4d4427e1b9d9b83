import numpy as np
import pytest

from faultscope.base.errors import FaultscopeError
from faultscope.engine import Settings
from faultscope.layout.container import open_model
from faultscope.llamacpp.runtime import Context, LoadedModel
from faultscope.zoo import build_file
from tests.support.checkpoints import (
    BYTE_LEVEL,
    CONVERTER_DIGESTS,
    content_digest,
    expected_logits,
    write_checkpoint,
    write_safetensors,
)

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
NEOX_OTHERWISE = {
    "use_parallel_residual": False,
    "tie_word_embeddings": True,
    "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 90, "partial_rotary_factor": 0.5},
}
CHECKPOINTS = [
    ("llama", {"dtype": "BF16", "shards": 3}),
    ("llama", {"config": {"tie_word_embeddings": False, "attention_bias": True, "head_dim": 32}}),
    ("llama", {"config": {"rope_scaling": {"type": "linear", "factor": 4.0}}}),
    ("llama", {"config": {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 90.0}}}),
    ("gpt2", {"dtype": "F16"}),
    ("gptneox", {"tokenizer": {"normalizer": {"type": "NFC"}}}),
    ("gptneox", {"config": NEOX_OTHERWISE}),
    ("granite", {}),
    ("granitemoe", {"dtype": "BF16"}),
]


@pytest.mark.real
@pytest.mark.parametrize("name", ["smollm2-135m", "gpt2"])
def test_f16_has_the_tensors_and_vocabulary_of_llama_cpps_own_converter(real, name):
    assert content_digest(real(name, "F16")) == CONVERTER_DIGESTS[name]


@pytest.mark.parametrize(("arch", "options"), CHECKPOINTS)
@pytest.mark.fast
def test_a_converted_model_gives_its_checkpoints_logits(folder, arch, options):
    config, tensors = write_checkpoint(folder, arch, **options)
    with (
        LoadedModel([build_file("mine", "f16")], Settings(threads=1)) as model,
        Context(model, 64) as context,
    ):
        tokens = model.tokenize("the river rises in the hills to the north")
        logits = context.decode(tokens).copy()
    assert tokens[:3] == [257, 220, 81]
    expected = expected_logits(arch, config, tensors, tokens)
    np.testing.assert_allclose(logits, expected, atol=0.01)


def test_llama_3s_tokenizer_keeps_its_splitter_and_its_bos(folder):
    pattern = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    )
    steps = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"},
        BYTE_LEVEL | {"use_regex": False},
    ]
    template = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<|end|>"}}, {"Sequence": {"id": "A"}}],
    }
    write_checkpoint(
        folder,
        tokenizer={"pre_tokenizer": {"type": "Sequence", "pretokenizers": steps}, "post_processor": template},
    )
    path = build_file("mine", "F16")
    assert open_model(path).get("tokenizer.ggml.pre") == "llama-bpe"
    with LoadedModel([path], Settings(threads=1)) as model:
        assert model.tokenize("the") == [258, 257]


def test_wide_formats_keep_what_f16_cannot_hold(folder):
    _, tensors = write_checkpoint(folder)
    tensors["model.embed_tokens.weight"][0, 0] = 2.0**20
    with np.errstate(over="ignore"):
        write_safetensors(folder / "model.safetensors", tensors)
    model = open_model(build_file("mine", "BF16"))
    assert model.read(model.head.byte_offset, 2) == np.float32(2**20).tobytes()[2:]
    with pytest.raises(FaultscopeError, match="not finite in F16"):
        build_file("mine", "F16")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"config": {"architectures": ["Qwen2ForCausalLM"]}}, "Qwen2ForCausalLM"),
        ({"config": {"rope_scaling": {"rope_type": "yarn", "factor": 4.0}}}, "yarn"),
        ({"config": {"rope_interleaved": True}}, "interleaved"),
        ({"config": {"hidden_act": "gelu"}}, "hidden_act"),
        ({"config": {"quantization_config": {"bits": 4}}}, "quantization_config"),
        ({"config": {"num_hidden_layers": 1}}, "no place"),
        ({"config": {"num_hidden_layers": 3}}, "blk.2"),
        ({"config": {"num_attention_heads": 3}}, "doesn't fit"),
        ({"config": {"vocab_size": 100}}, "token ids"),
        ({"arch": "gpt2", "config": {"scale_attn_by_inverse_layer_idx": True}}, "scaled"),
        ({"tokenizer": {"pre_tokenizer": {"type": "Metaspace"}}}, "no tokenizer that"),
        ({"tokenizer": {"pre_tokenizer": BYTE_LEVEL | {"add_prefix_space": True}}}, "no tokenizer that"),
        ({"tokenizer": {"normalizer": {"type": "Lowercase"}}}, "no tokenizer that"),
        ({"arch": "gptneox", "config": {"attention_bias": False}}, "without biases"),
        ({"dtype": "I32"}, "I32"),
    ],
)
def test_what_would_convert_wrongly_is_refused_and_leaves_no_file(folder, tmp_path, options, words):
    write_checkpoint(folder, **options)
    with pytest.raises(FaultscopeError, match=words):
        build_file("mine", "Q4_0")
    assert {path.suffix for path in (tmp_path / "cache").rglob("mine-*.*")} <= {".lock"}


def test_a_missing_head_is_not_silently_tied(folder):
    _, tensors = write_checkpoint(folder, config={"tie_word_embeddings": False})
    del tensors["lm_head.weight"]
    write_safetensors(folder / "model.safetensors", tensors)
    with pytest.raises(FaultscopeError, match=r"output\.weight"):
        build_file("mine", "F16")


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "model.safetensors"])
@pytest.mark.parametrize("keep", [None, 0, 40, -1])
def test_a_missing_or_cut_file_is_named(folder, name, keep):
    write_checkpoint(folder)
    path = folder / name
    path.unlink() if keep is None else path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(FaultscopeError, match=name):
        build_file("mine", "F16")
