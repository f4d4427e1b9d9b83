"""A swapped tensor gives what a real file with that tensor gives, at every token."""

import numpy as np
import pytest

from faultscope.layout.bitmap.roles import unread_tensors
from faultscope.layout.container import open_model
from faultscope.llamacpp.process import Worker
from tests.support.architectures import CAUSAL, build_architecture
from tests.support.models import build_model
from tests.support.requantize import requantize
from tests.support.rewrite import rewrite
from tests.support.swaps import requantized_and_real, swapped_and_real


@pytest.fixture(scope="module")
def worker():
    with Worker() as shared:
        yield shared


def assert_same(swapped, real):
    assert np.max(real) > 1e-5
    assert np.abs(swapped - real).max() < 2e-6 + 1e-4 * np.max(real)


def assert_swaps(worker, source, folder, kind, on_device=False):
    """Try the embedding, a feed-forward matrix or experts, one from the middle of the file, and then all."""
    model = requantize(source, folder / "model.gguf", kind)
    opened = open_model(source)
    names = [t.name for t in opened.tensors if t.type.name == "F16" and t.name not in unread_tensors(opened)]
    feed_forward = [name for name in names if "ffn_up" in name or "gate_up" in name]
    sample = ["token_embd.weight", *feed_forward[:1], names[len(names) // 2]]
    files = {requantize(source, folder / name, kind, only=[name]): [name] for name in sample}
    for swapped, real in worker.call(swapped_and_real, model, source, files | {model: names}, on_device):
        assert_same(swapped, real)


@pytest.mark.parametrize("name", CAUSAL)
def test_in_every_architecture(worker, tmp_path, name):
    source = build_architecture(tmp_path / "source.gguf", name, quant="F16")
    assert_swaps(worker, source, tmp_path, "Q4_0")


@pytest.mark.parametrize(("arch", "experts"), [("gpt2", 0), ("llama", 4)])
def test_with_a_tied_embedding_and_k_quants(worker, tmp_path, arch, experts):
    sizes = {"width": 256, "ffn": 256, "experts": experts}
    source = build_model(tmp_path / "source.gguf", arch=arch, quant="F16", head_quant="F16", **sizes)
    assert_swaps(worker, source, tmp_path, "Q4_K")


@pytest.mark.parametrize("tied", [True, False])
def test_scored_with_ggmls_operations_as_on_a_gpu(worker, tmp_path, tied):
    source = build_model(tmp_path / "source.gguf", quant="F16", head_quant="F16", tied=tied)
    assert_swaps(worker, source, tmp_path, "Q4_0", on_device=True)


def test_a_head_that_is_tied_only_in_the_source(worker, tmp_path):
    source = build_model(tmp_path / "source.gguf", quant="F16", head_quant="F16")
    untied = rewrite(
        source, tmp_path / "untied", tensors=lambda t: t | {"output.weight": t["token_embd.weight"]}
    )
    model = requantize(untied, tmp_path / "model.gguf", "Q4_0")
    files = {
        requantize(untied, tmp_path / name, "Q4_0", only=[name]): [name]
        for name in ("output.weight", "token_embd.weight")
    }
    head, embedding = worker.call(swapped_and_real, model, source, files)
    assert_same(*head)
    assert_same(*embedding)


@pytest.mark.parametrize("name", ["token_embd.weight", "blk.0.ffn_up_exps.weight"])
def test_a_tensor_tried_in_another_type(worker, tmp_path, name):
    source = build_model(tmp_path / "source.gguf", quant="F16", head_quant="F16", experts=4)
    real = requantize(source, tmp_path / "real.gguf", "Q4_1", only=[name])
    assert_same(*worker.call(requantized_and_real, source, [real], name)[0])


def test_types_with_blocks_of_one_size_tried_in_turn(worker, tmp_path):
    """A GPU must not run the kernels that it captured for the first on the second."""
    source, name = build_model(tmp_path / "source.gguf", quant="F16", head_quant="F16"), "blk.1.ffn_up.weight"
    first, second = (requantize(source, tmp_path / kind, kind, only=[name]) for kind in ("Q4_0", "IQ4_NL"))
    pairs = worker.call(requantized_and_real, source, [first, first, second, first], name)
    assert len(pairs) == 4
    for tried, real in pairs:
        assert_same(tried, real)
