"""A search builds what llama.cpp's quantizer would, and quantizes nothing twice."""

import os
import sys

import numpy as np
import psutil
import pytest

from faultscope.attribution import shelf as shelves
from faultscope.attribution.client import SwapClient
from faultscope.attribution.inputs import inputs_of
from faultscope.attribution.recipe import patterns, possible_types
from faultscope.attribution.shelf import Shelf
from faultscope.engine.types import make_probe, probe_text
from faultscope.layout.container import open_model
from faultscope.layout.quants import type_by_name
from faultscope.layout.quants.labels import label_by_name
from faultscope.llamacpp.codec import decode, encode
from faultscope.llamacpp.imatrix import read_imatrix, write_imatrix
from faultscope.llamacpp.process import run_isolated
from faultscope.llamacpp.quantize import QuantizeJob, quantize
from faultscope.llamacpp.settings import Settings
from tests.support.models import build_model
from tests.support.requantize import requantize

SETTINGS = Settings(threads=1)
DOWN = "blk.0.ffn_down_exps.weight"
Q4_K, Q5_K = type_by_name("Q4_K"), type_by_name("Q5_K")


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTSCOPE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """A source with experts, its importances, and a function that has llama.cpp quantize it."""
    folder = tmp_path_factory.mktemp("shelf")
    source = build_model(folder / "source.gguf", quant="F16", head_quant="F16", layers=1, ffn=256, experts=4)
    imatrix = folder / "imatrix.gguf"
    run_isolated(write_imatrix, source, imatrix, probe_text(None)[:200], "text", SETTINGS)

    def by_llama_cpp(path, recipe, imatrix=imatrix):
        options = {"label": label_by_name("Q4_K_M"), "pure": False, "imatrix": imatrix, "threads": 1}
        run_isolated(
            quantize, QuantizeJob(source=source, output=path, tensor_types=patterns(recipe), **options)
        )
        return open_model(path)

    return open_model(source), read_imatrix(imatrix).importance, by_llama_cpp


@pytest.fixture
def quantized(monkeypatch):
    """The types that tensors have been quantized to."""
    seen, requantized = [], shelves.requantized
    monkeypatch.setattr(shelves, "requantized", lambda *given: seen.append(given[2]) or requantized(*given))
    return seen


def contents(model):
    return {each.name: (each.type, each.shape, model.read_blocks(each).tobytes()) for each in model.tensors}


@pytest.mark.parametrize("seed", range(3))
def test_a_built_recipe_has_the_tensors_of_llama_cpps_own(files, tmp_path, seed):
    source, importance, by_llama_cpp = files
    model, rng = by_llama_cpp(tmp_path / "model", {}), np.random.default_rng(seed)
    recipe = {
        each.name: rng.choice(
            [each.type, *possible_types(source.by_name[each.name], each.type, has_importance=False)]
        )
        for each in model.tensors
        if each.type.quantized
    }
    Shelf.of(source, model, importance, SETTINGS).build(tmp_path / "ours", recipe, {})
    assert contents(open_model(tmp_path / "ours")) == contents(by_llama_cpp(tmp_path / "theirs", recipe))


@pytest.mark.parametrize("flaw", [None, "no matrix", "a flipped scale"])
def test_the_models_tensor_is_taken_only_if_quantizing_would_give_it(files, tmp_path, quantized, flaw):
    source, importance, by_llama_cpp = files
    model = sound = by_llama_cpp(tmp_path / "sound", {DOWN: Q4_K})
    if flaw == "no matrix":
        model = by_llama_cpp(tmp_path / "model", {DOWN: Q4_K}, None)
    elif flaw:
        data = bytearray(sound.paths[0].read_bytes())
        data[sound.by_name[DOWN].byte_offset + 5 * Q4_K.layout.n_bytes + 1] ^= 4
        (tmp_path / "model").write_bytes(data)
        model = open_model(tmp_path / "model")
    blocks = Shelf.of(source, model, importance, SETTINGS).blocks(DOWN, Q4_K)
    assert blocks.tobytes() == contents(sound)[DOWN][2] and quantized == ([Q4_K] if flaw else [])


def test_a_tensor_is_quantized_again_only_if_it_is_damaged_or_its_matrix_differs(files, quantized):
    source, importance, _ = files
    first = Shelf.of(source, source, importance, SETTINGS).blocks(DOWN, Q5_K)
    resumed = Shelf.of(source, source, importance, SETTINGS)
    assert np.array_equal(resumed.blocks(DOWN, Q5_K), first) and len(quantized) == 1
    (path,) = resumed.folder.iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert np.array_equal(resumed.blocks(DOWN, Q5_K), first) and len(quantized) == 2
    assert not np.array_equal(Shelf.of(source, source, {}, SETTINGS).blocks(DOWN, Q5_K), first)
    assert path.exists()
    os.utime(resumed.folder, (0, 0))
    Shelf.of(source, source, {}, SETTINGS)
    assert not resumed.folder.exists()


def test_inputs_are_rounded_as_ggml_rounds_them_and_one_loud_token_does_not_decide():
    values = np.random.default_rng(0).normal(size=(64, 512)).astype(np.float32)
    values[:, 7] = 60
    q8_0 = type_by_name("Q8_0")
    by_ggml = np.square(decode(q8_0, encode(q8_0, values)).reshape(values.shape) - values).mean(axis=0)
    found = inputs_of(values, on_host=True)
    assert found.errors[32].sum() == pytest.approx(by_ggml.sum(), rel=0.01)
    assert found.errors[256].sum() > 7 * found.errors[32].sum()
    values[0, 300] = 1e5
    assert inputs_of(values, on_host=True).squares[300] < 0.1 * found.squares[7]


def test_a_type_whose_blocks_spoil_the_input_is_known_for_it_without_a_run(tmp_path):
    def one_loud_column(weights):
        weights[7] *= 100
        return weights

    def deaf_to_it(weights):
        weights[:, 7] = 0
        return weights

    edits = {"blk.0.ffn_up.weight": one_loud_column, "blk.0.ffn_down.weight": deaf_to_it}
    plain = build_model(tmp_path / "plain.gguf", quant="F16", head_quant="F16", layers=1, ffn=256)
    source = open_model(requantize(plain, tmp_path / "source.gguf", "F32", only=edits, edit=edits))
    name, kinds = "blk.0.ffn_down.weight", [type_by_name("Q6_K"), type_by_name("Q5_0")]
    with SwapClient(source, source, make_probe(tokens=64), SETTINGS, keeps=False) as client:
        errors = client.rounding_errors({name: kinds}, {})[name].by_type
        shelf = Shelf.of(source, source, {}, SETTINGS)
        finer, coarser = (client.kl_requantized([name], kind, shelf).mean() for kind in kinds)
    assert finer > coarser and errors[kinds[0]] / errors[kinds[1]] == pytest.approx(finer / coarser, rel=0.4)


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's account of memory")
def test_the_source_takes_no_private_memory(tmp_path):
    def private_bytes(layers):
        options = {"quant": "F16", "head_quant": "F16", "width": 512, "ffn": 2048, "layers": layers}
        source = open_model(build_model(tmp_path / f"{layers}.gguf", **options))
        with SwapClient(source, source, make_probe(tokens=8), SETTINGS, keeps=False) as client:
            memory = psutil.Process(client.pid).memory_info()
            return np.array([memory.rss - memory.shared, source.n_bytes])

    added, added_weights = private_bytes(6) - private_bytes(1)
    assert added < 0.3 * added_weights
