"""`open_model` against gguf-py's reader."""

import subprocess
import sys

import gguf
import numpy as np
import pytest

import faultscope
from faultscope import InputError

pytestmark = pytest.mark.fast

DOWN = "blk.1.ffn_down.weight"


@pytest.fixture(scope="module")
def model(tiny):
    return faultscope.open_model(tiny)


def test_metadata_tensors_and_values_are_those_that_gguf_py_reads(model, tiny):
    reader = gguf.GGUFReader(tiny)
    assert dict(model.metadata) == {
        key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")
    }
    assert [(t.name, t.byte_offset) for t in model.tensors] == [
        (t.name, t.data_offset) for t in reader.tensors
    ]
    for tensor in reader.tensors:
        assert np.array_equal(model.values(tensor.name), gguf.dequantize(tensor.data, tensor.tensor_type))
    assert np.array_equal(model.values(DOWN, 5), model.values(DOWN).ravel()[160:192])


def test_flipping_a_scales_sign_negates_its_block_and_nothing_else(model):
    bit = model.address(DOWN, 5, "d", 15)
    expected = model.values(DOWN).ravel()
    expected[160:192] *= -1
    assert np.array_equal(model.flipped(bit).values(DOWN).ravel(), expected)
    assert (model.locate(bit).bit_class, model.locate(f"{bit // 8}:7").block) == ("scale_sign", 5)


def test_bits_are_found_by_tensor_block_and_field(model):
    assert sorted(model.bits(tensor=DOWN, block="5-6", field="d")) == [
        model.address(DOWN, block, "d", bit) for block in (5, 6) for bit in range(16)
    ]
    top = model.bits(layer=[1], role="ffn_down,ffn_up", type="q4_0", field="d", field_bit=14)
    sites = [model.locate(bit) for bit in top]
    assert len(sites) == 2 * 64 * 128 // 32
    assert {(s.layer, s.role, s.rank) for s in sites} == {(1, "ffn_down", 4), (1, "ffn_up", 4)}
    assert len(set(top.sample(50)) & set(top)) == 50 and top[-1] == top[:][-1]
    assert len(model.bits()) == 8 * model.n_bytes


def test_every_spelling_of_a_selector_selects_the_same(model):
    spellings = [{"layer": 1}, {"layer": "1"}, {"layer": [1]}, {"layer": "1-1"}, {"layer": np.arange(1, 2)}]
    found = [model.bits(only="scale_sign", **spelling)[:] for spelling in spellings]
    assert found[0] and found == [found[0]] * 5


@pytest.mark.parametrize(
    ("selectors", "words"),
    [
        ({"layer": 1.5}, "`layer` takes a whole number"),
        ({"layer": "3-1"}, "`layer` takes numbers and rising ranges"),
        ({"role": 7}, "`role` takes a string"),
        ({"layer": 9}, "choices are: 0, 1"),
        ({"type": "Q6_K"}, "Q8_0, F32, Q4_0"),
        ({"type": "Q4_0", "field": "dmin"}, "choices are: d, qs"),
        ({"field": "d", "field_bit": 16}, "0 to 15 of d"),
        ({"tensor": "blk.1.ffn_dwn.weight"}, "closest are blk.1.ffn_down.weight"),
        ({"tensor": DOWN, "block": 256}, "blocks 0 to 255"),
    ],
)
def test_a_selection_that_is_wrong_or_empty_says_what_there_is(model, selectors, words):
    with pytest.raises(InputError, match=words):
        model.bits(**selectors)


def test_opening_and_locating_load_no_llama_cpp(tiny):
    script = (
        "import sys, faultscope; model = faultscope.open_model(sys.argv[1]); "
        "model.locate(8 * model.n_bytes - 99); dict(model.metadata); "
        "print('faultscope.llamacpp.bindings' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tiny], text=True) == "False\n"
