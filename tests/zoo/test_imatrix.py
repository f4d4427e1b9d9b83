import struct
from pathlib import Path

import numpy as np
import pytest

from faultscope.base.errors import InputError, SourceError
from faultscope.engine import Settings, probe_text
from faultscope.engine.types import long_passage
from faultscope.layout.container import open_model
from faultscope.llamacpp.codec import decode, encode
from faultscope.llamacpp.imatrix import CHUNK_TOKENS, read_imatrix, write_imatrix
from faultscope.zoo import build_file
from faultscope.zoo.commands import zoo_build
from faultscope.zoo.recipe import Calibration
from tests.support.architectures import CAUSAL, WITHOUT_PERPLEXITY, build_architecture
from tests.support.checkpoints import WIDTH, write_checkpoint, write_safetensors

TEXT = "abcdefghijklmnopqrstuvwxyzABCDEFGIJKLMNOPQRSUVWXYZ"


def computed(source):
    output = source.with_name("matrix.gguf")
    write_imatrix(source, output, TEXT, "letters", Settings(threads=1))
    return output


def write_older(path, importance, n_calls=4, dataset=b"wiki"):
    with path.open("wb") as file:
        file.write(struct.pack("<i", len(importance)))
        for name, values in importance.items():
            file.write(struct.pack(f"<i{len(name)}sii", len(name), name.encode(), n_calls, values.size))
            file.write((values * n_calls).astype("<f4").tobytes())
        file.write(struct.pack("<ii", 7, len(dataset)) + dataset)
    return path


@pytest.mark.parametrize("architecture", [*CAUSAL, *WITHOUT_PERPLEXITY])
def test_every_matrix_that_a_layer_reads_gets_importances_of_its_shape(tmp_path, architecture):
    model = open_model(build_architecture(tmp_path / "m.gguf", architecture, quant="F16"))
    importance = read_imatrix(computed(model.paths[0]), model).importance
    # The first two layers are neither drafts nor users of another's cache.
    matrices = [t for t in model.tensors if t.name.startswith(("blk.0.", "blk.1.")) and t.type.name == "F16"]
    assert matrices
    assert [importance[t.name].size for t in matrices] == [t.n_weights // t.shape[1] for t in matrices]


def test_an_expert_is_weighted_by_the_tokens_that_were_sent_to_it(folder):
    _, tensors = write_checkpoint(folder, "granitemoe")
    layer = "model.layers.0"
    # Without attention, the experts' input follows from the token alone. The last expert never wins.
    tensors[f"{layer}.self_attn.o_proj.weight"][:] = 0
    tensors["model.embed_tokens.weight"][:, 0] = 1
    router = tensors[f"{layer}.block_sparse_moe.router.layer.weight"]
    router[:, 0] = 0, 0, 0, -8
    write_safetensors(folder / "model.safetensors", tensors)
    rows = tensors["model.embed_tokens.weight"][[ord(letter) - 33 for letter in TEXT]]
    inputs = (
        rows
        / np.sqrt(np.mean(rows**2, 1, keepdims=True))
        * tensors[f"{layer}.post_attention_layernorm.weight"]
    )
    chosen = np.argsort(inputs @ router.T)[:, -2:]
    importance = read_imatrix(computed(build_file("mine", "F32"))).importance
    ups, downs = (importance[f"blk.0.ffn_{part}_exps.weight"].reshape(4, WIDTH) for part in ("up", "down"))
    for expert in range(3):
        own = inputs[(chosen == expert).any(axis=1)]
        assert 0 < len(own) < len(inputs)
        gate, up = np.split(
            own @ tensors[f"{layer}.block_sparse_moe.input_linear.weight"][expert].T, 2, axis=1
        )
        np.testing.assert_allclose(ups[expert], np.mean(own**2, 0), rtol=1e-3)
        np.testing.assert_allclose(
            downs[expert], np.mean((gate / (1 + np.exp(-gate)) * up) ** 2, 0), rtol=1e-3
        )
    assert set(ups[3]) == {1}


def test_a_users_matrix_weights_each_expert_and_what_it_lacks_is_weighted_evenly(folder, tmp_path):
    write_checkpoint(folder, "granitemoe")
    source, name = open_model(build_file("mine", "F16")), "blk.1.ffn_down_exps.weight"
    importance = np.random.default_rng(0).exponential(size=4 * WIDTH).astype(np.float32)
    older = write_older(tmp_path / "imatrix.dat", {name: importance})
    built = zoo_build("mine", quant="Q4_K_S", imatrix=older, tensor_types={"blk.0.attn_k.*": "IQ3_XXS"})
    made, rows = open_model(built.files[0]), source.by_name[name]
    weights = decode(rows.type, source.read_blocks(rows)).reshape(-1, WIDTH)
    assert np.array_equal(
        made.read_blocks(made.by_name[name]), encode(made.by_name[name].type, weights, importance)
    )
    assert (made.get("quantize.imatrix.dataset"), made.get("quantize.imatrix.chunks_count")) == ("wiki", 7)
    assert list(built.records[0].made_from) == ["mine-F16.gguf", "imatrix.dat"]


@pytest.mark.parametrize("dataset", [b"/home/secret/notes.txt", rb"C:\Users\secret\notes.txt"])
def test_a_built_model_does_not_tell_where_the_matrix_or_its_text_lay(folder, tmp_path, dataset):
    write_checkpoint(folder)
    (tmp_path / "secret").mkdir()
    matrix = write_older(tmp_path / "secret/m.dat", {"blk.0.attn_q.weight": np.ones(WIDTH)}, dataset=dataset)
    (built,) = zoo_build("mine", imatrix=matrix).files
    assert open_model(built).get("quantize.imatrix.dataset") == "notes.txt"
    assert b"secret" not in Path(built).read_bytes()


def test_the_default_matrix_is_not_fitted_to_a_text_that_is_scored():
    words = Calibration.of().text.split()
    scored = " ".join(f"{probe_text(None)} {long_passage()}".split())
    assert len(words) > 2 * CHUNK_TOKENS * 3 // 4
    assert [at for at in range(len(words) - 6) if " ".join(words[at : at + 7]) in scored] == []


def test_a_matrix_that_is_replaced_during_the_build_is_not_recorded_as_the_first(
    folder, tmp_path, monkeypatch
):
    source = build_architecture(tmp_path / "m.gguf", "llama", quant="F16")
    matrix = computed(source)
    monkeypatch.setattr("faultscope.zoo.build.confirm_types", lambda *_: matrix.write_text("another"))
    with pytest.raises(SourceError, match="changed"):
        zoo_build(source, imatrix=matrix)


def test_a_matrix_that_is_damaged_or_for_another_model_is_refused(tmp_path, tiny):
    name, model = "blk.0.attn_q.weight", open_model(tiny)
    sound = write_older(tmp_path / "sound", {name: np.ones(3)})
    (tmp_path / "cut").write_bytes(sound.read_bytes()[:40])
    cases = {
        sound: "for another model",
        tmp_path / "cut": "cut short",
        write_older(tmp_path / "nan", {name: np.array([np.nan])}): "not finite",
        tiny: "no importances",
        Path(__file__): "another kind of file",
    }
    for path, words in cases.items():
        with pytest.raises(InputError, match=words):
            read_imatrix(path, model)
