import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gguf
import msgspec
import numpy as np
import pytest

from faultscope.base.errors import InputError
from faultscope.layout.container import open_model
from faultscope.llamacpp.codec import decode, encode
from faultscope.llamacpp.imatrix import read_imatrix
from faultscope.zoo import build_file
from faultscope.zoo.cache import fingerprint
from faultscope.zoo.commands import zoo_build
from faultscope.zoo.recipe import Recipe
from tests.support.checkpoints import WIDTH, write_checkpoint

MATRIX = "blk.0.ffn_gate.weight"


@pytest.fixture
def mine(folder):
    return write_checkpoint(folder)[1]


def build(quant, variant="plain", **options):
    return open_model(zoo_build("mine", quant=quant, variant=variant, threads=1, **options).files[0])


def types(model):
    return {tensor.name: tensor.type.name for tensor in model.tensors if len(tensor.shape) > 1}


def is_quantized_from(model, source, importance=None):
    tensor, origin = model.by_name[MATRIX], source.by_name[MATRIX]
    rows = decode(origin.type, source.read_blocks(origin)).reshape(-1, WIDTH)
    return np.array_equal(model.read_blocks(tensor), encode(tensor.type, rows, importance))


@pytest.mark.fast
def test_build_copies_each_format_out_with_its_record(cli, mine, tmp_path):
    ran = cli("zoo", "build", "Mine", "--quant", "q4_0, F16,Q4_0", "--out", tmp_path / "out", "--json")
    files, records = [Path(file) for file in ran.json["files"]], ran.json["records"]
    assert [file.name for file in files] == ["mine-Q4_0.gguf", "mine-F16.gguf"]
    assert [hashlib.sha256(f.read_bytes()).hexdigest() for f in files] == [r["sha256"] for r in records]
    assert records[0]["made_from"] == {"mine-F16.gguf": records[1]["sha256"]}
    assert gguf.GGUFReader(files[0]).fields["general.file_type"].contents() == gguf.LlamaFileType.MOSTLY_Q4_0
    assert not files[0].samefile(build_file("mine", "Q4_0"))
    listed = {model["name"]: len(model["files"]) for model in cli("zoo", "list", "--json").json["models"]}
    assert (listed["gpt2"], listed["mine"]) == (0, 2)
    assert "cached: F16, Q4_0" in cli("zoo", "list").out


def test_an_output_that_differs_needs_force(cli, mine, tmp_path):
    command, output = (
        ("zoo", "build", "mine", "--quant", "F16", "--out", tmp_path),
        tmp_path / "mine-F16.gguf",
    )
    assert cli(*command).status == cli(*command).status == 0
    output.write_text("precious")
    assert (cli(*command).status, output.read_text()) == (2, "precious")
    assert cli(*command, "--force").status == 0
    assert output.read_bytes() == build_file("mine", "F16").read_bytes()


def test_builders_at_once_build_a_file_once(mine, caplog):
    caplog.set_level("INFO", "faultscope")
    with ThreadPoolExecutor(3) as pool:
        assert len(set(pool.map(lambda _: build_file("mine", "F16"), range(3)))) == 1
    assert caplog.messages.count("Building mine-F16.gguf") == 1


def test_a_damaged_cache_is_built_again_with_the_same_bytes(mine):
    path = build_file("mine", "Q4_0")
    sound = path.read_bytes()
    path.write_bytes(sound[:-1] + bytes([sound[-1] ^ 1]))
    assert build_file("mine", "Q4_0").read_bytes() == sound
    path.with_suffix(".json").write_text("{")
    assert json.loads(build_file("mine", "Q4_0").with_suffix(".json").read_text())["n_bytes"] == len(sound)


def test_a_changed_checkpoint_is_not_served_from_the_cache(mine, folder):
    before = build("F16").sha256()
    write_checkpoint(folder, seed=1)
    assert build("F16").sha256() != before


@pytest.mark.real
def test_a_cached_model_needs_no_hub(real, monkeypatch):
    path = real("smollm2-135m", "Q4_0")
    monkeypatch.setattr("faultscope.zoo.checkpoint.download_snapshot", lambda *_: pytest.fail("it fetched"))
    assert real("SmolLM2-135M", "q4_0") == path


def test_each_variant_has_the_history_that_it_names(mine):
    source, plain = build("F16"), build("Q4_K_M")
    assert is_quantized_from(plain, source)
    requantized = build("Q4_K_M", "requantized")
    assert is_quantized_from(requantized, build("Q8_0"))
    assert not is_quantized_from(requantized, source)
    assert set(types(plain).values()) == {"Q4_K", "Q6_K"}
    assert set(types(build("Q4_K_M", "pure")).values()) == {"Q4_K"}
    raised = {f"blk.{layer}.ffn_up.weight": "Q8_0" for layer in range(2)}
    assert types(build("Q4_K_M", "overrides")) == types(plain) | raised
    assert types(build("Q4_K_M", "overrides+requantized")) == types(plain) | raised
    untied = build("Q4_K_M", "pure+untied")
    assert np.array_equal(
        *(untied.read_blocks(untied.by_name[f"{n}.weight"]) for n in ("output", "token_embd"))
    )


def test_an_importance_matrix_is_the_mean_square_of_each_input(mine, tmp_path):
    text = "abcdefg" * 80 + "xyz"
    (tmp_path / "text").write_text(text)
    model = build("Q4_K_M", imatrix_text=tmp_path / "text")
    imatrix = read_imatrix(model.paths[0].with_name(model.get("quantize.imatrix.file")))
    rows = mine["model.embed_tokens.weight"][[ord(letter) - 33 for letter in text]]
    inputs = (
        rows
        / np.sqrt(np.mean(rows**2, 1, keepdims=True) + 1e-5)
        * mine["model.layers.0.input_layernorm.weight"]
    )
    np.testing.assert_allclose(imatrix.importance["blk.0.attn_q.weight"], np.mean(inputs**2, 0), rtol=1e-4)
    assert (imatrix.importance.keys(), imatrix.n_chunks) == (types(model).keys() - {"token_embd.weight"}, 2)
    assert is_quantized_from(model, build("F16"), imatrix.importance[MATRIX])
    assert build("Q4_K_M", "imatrix").sha256() != model.sha256()


def test_a_format_that_needs_an_importance_matrix_gets_one(mine):
    assert set(types(build("iq2_xxs", "pure")).values()) == {"IQ2_XXS"}


def test_the_first_matching_tensor_type_holds(cli, mine):
    chosen = ("--tensor-type", "blk.0.ffn_up*=q5_1", "--tensor-type", "blk.0.*=F16")
    found = types(open_model(cli("zoo", "build", "mine", *chosen, "--json").json["files"][0]))
    assert [found[name] for name in ("blk.0.ffn_up.weight", MATRIX, "blk.1.ffn_up.weight")] == [
        "Q5_1",
        "F16",
        "Q4_0",
    ]


def test_a_tensor_type_file_is_read_as_llama_quantize_reads_it(cli, folder, tmp_path):
    write_checkpoint(folder, config={"head_dim": 32})
    recipe = tmp_path / "recipe.txt"
    lines = [r"^blk\.0\.ffn_up\.weight$=q5_1", "FFN_(up|gate)=F16  token_embd=q4_1", "attn_output=q6_k"]
    recipe.write_text("\n".join([*lines, "shexp=q8_0"]), "utf-8-sig", newline="\r\n")
    ran = cli("zoo", "build", "mine", "--tensor-type-file", recipe, "--json")
    found = types(open_model(ran.json["files"][0]))
    expected = {"blk.0.ffn_up": "Q5_1", "blk.1.ffn_up": "F16", "blk.0.ffn_gate": "F16", "token_embd": "Q4_1"}
    expected |= {"blk.0.attn_q": "Q4_0", "blk.0.attn_output": "Q8_0"}
    assert {name: found[f"{name}.weight"] for name in expected} == expected
    assert "shexp" in ran.err
    assert "Q8_0 for Q6_K" in ran.err
    recipe.write_text("ffn_up=q8_0")
    assert build("Q4_0", tensor_type_file=recipe).by_name["blk.0.ffn_up.weight"].type.name == "Q8_0"


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "0 entries"),
        ("ffn_up = q8_0", "not REGEX=TYPE"),
        ("*.ffn_up=q8_0", "no regular expression"),
        ("ffn_up=q4_k_m", "no type for a matrix"),
    ],
)
def test_a_bad_tensor_type_file_is_explained(mine, tmp_path, text, words):
    (tmp_path / "recipe.txt").write_text(text)
    with pytest.raises(InputError, match=words):
        build("Q4_0", tensor_type_file=tmp_path / "recipe.txt")


def test_files_of_the_first_release_keep_their_names_and_records():
    stored = """{"quant": "Q4_0", "variants": ["overrides"], "tensor_types": {"*": "Q8_0"},
        "imatrix_text_sha256": null}"""
    assert fingerprint(msgspec.json.decode(stored, type=Recipe).key) == fingerprint(json.loads(stored))


def test_a_tensor_type_that_cannot_be_had_is_refused(folder):
    write_checkpoint(folder, config={"head_dim": 32})
    with pytest.raises(InputError, match="rows of 128"):
        build("Q4_0", tensor_types={"*attn_output*": "Q6_K"})
    with pytest.raises(InputError, match="names no matrix"):
        build("Q4_0", tensor_types={"ffn_up": "Q6_K"})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nothing"], "smollm2-135m"),
        (["mine", "--quant", "Q4_0,Q9"], "Q4_K_M"),
        (["mine", "--quant", ","], "at least one"),
        (["mine", "--variant", "fancy"], "requantized"),
        (["mine", "--quant", "F16", "--variant", "pure"], "not quantized"),
        (["mine", "--tensor-type", "Q8_0"], "GLOB=TYPE"),
        (["mine", "--tensor-type", "*=I8"], "I8"),
        (["mine", "--imatrix-text", "absent.txt"], "absent.txt"),
        (["mine", "--out", __file__], "folder"),
    ],
)
def test_a_bad_request_is_refused_before_anything_is_built(cli, mine, tmp_path, arguments, words):
    ran = cli("zoo", "build", *arguments)
    assert (ran.status, (tmp_path / "cache").exists()) == (2, False)
    assert words in ran.err


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[models", "no zoo manifest"),
        ("version = 2", "version"),
        ('[models.a]\nfolder = "b"', "folder"),
        ('[models.a]\nrepo = "b/c"\nrevision = "main"', "40 hexadecimal"),
        ('[models.a]\nrepo = "b/c"\npath = "d"', "either"),
        ('[models."../a"]\npath = "b"', "needs a name"),
    ],
)
def test_a_bad_manifest_is_explained(cli, tmp_path, text, words):
    (tmp_path / "bad.toml").write_text(text)
    ran = cli("zoo", "list", "--manifest", tmp_path / "bad.toml")
    assert ran.status == 2
    assert words in ran.err
