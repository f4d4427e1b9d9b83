"""The tables of fields, held against ggml's own sizes and decoders."""

import ctypes

import gguf
import numpy as np
import pytest

from faultscope.base.errors import InputError
from faultscope.layout.quants import LIVE_TYPES, OLLAMA_MXFP4, BitClass, type_by_id, type_by_name
from faultscope.layout.quants.labels import LABELS, label_by_name
from faultscope.llamacpp import codec
from faultscope.llamacpp.bindings import find_function, ggml

every_type = pytest.mark.parametrize("kind", LIVE_TYPES, ids=lambda kind: kind.name)
N_BLOCKS = 48


def ggml_weights(kind, blocks):
    """ggml's traits decode neither of its activation formats, and float32 can't hold every wide number."""
    if kind.name in ("F64", "I32", "I64"):
        return blocks.view(f"<{kind.name[0].lower()}{kind.layout.n_bytes}")
    if kind.name == "Q8_1":
        return codec.decode(type_by_name("Q8_0"), np.delete(blocks, [2, 3], axis=1))
    if kind.name == "Q8_K":
        weights = np.empty((len(blocks), 256), np.float32)
        find_function("dequantize_row_q8_K", None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)(
            blocks.ctypes.data, weights.ctypes.data, weights.size
        )
        return weights
    return codec.decode(kind, blocks)


def random_blocks(kind):
    """Random bytes whose scales are ordinary numbers, so that no weight hides behind a zero or a NaN."""
    layout = kind.layout
    blocks = np.random.default_rng(kind.id).integers(0, 256, (200 * N_BLOCKS, layout.n_bytes), np.uint8)
    for number in layout.floats:
        size = np.abs(number.float_format.decode(number.raw(blocks)))
        blocks = blocks[(size > 2.0**-8) & (size < 2.0**8)]
    assert len(blocks) >= N_BLOCKS
    return blocks[:N_BLOCKS].copy()


def with_flip(blocks, position):
    faulty = blocks.copy()
    faulty[:, position // 8] ^= 1 << position % 8
    return faulty


def test_the_live_types_are_ggmls():
    theirs = {i: traits for i in range(44) if (traits := ggml().get_type_traits(i).contents).blck_size}
    assert len(theirs) == 36
    assert {kind.id: (kind.name, kind.layout.n_weights, kind.layout.n_bytes) for kind in LIVE_TYPES} == {
        i: (traits.type_name.decode().upper(), traits.blck_size, ggml().type_size(i))
        for i, traits in theirs.items()
    }


@every_type
def test_fields_cover_each_bit_once(kind):
    positions = sorted(position for field in kind.layout.fields.values() for position in field)
    assert positions == list(range(8 * ggml().type_size(kind.id)))
    assert all(position in bit.number.positions for position, bit in enumerate(kind.layout.bits))


@pytest.mark.parametrize("kind", [*LIVE_TYPES, OLLAMA_MXFP4], ids=lambda kind: f"{kind.name}-{kind.id}")
def test_a_flip_changes_only_the_weights_that_its_bit_names_and_none_is_named_idly(kind):
    blocks = random_blocks(kind)
    if kind.name == "NVFP4":
        # A scale's top bit matters for one code only.
        blocks[0, :4] = 0x7F
        blocks[0, 4:] = 0x11
    clean = ggml_weights(kind, blocks)
    changed = [
        set(np.flatnonzero((ggml_weights(kind, with_flip(blocks, position)) != clean).any(axis=0)))
        for position in range(8 * kind.layout.n_bytes)
    ]
    for position, bit in enumerate(kind.layout.bits):
        # A grid index or a byte of trits stands for its weights as a whole, and one bit may spare some.
        shared_code = bit.field in ("qs", "qh") and len(bit.weights) > 1
        together = bit.number.positions if shared_code else [position]
        assert changed[position] <= set(bit.weights), (position, bit.field)
        assert set().union(*(changed[each] for each in together)) == set(bit.weights), (position, bit.field)


@pytest.mark.parametrize("kind", [k for k in LIVE_TYPES if len(k.layout.floats) == 1], ids=lambda k: k.name)
def test_weights_follow_their_float_through_each_of_its_bits(kind):
    blocks, (number,) = random_blocks(kind), kind.layout.floats
    clean, before = ggml_weights(kind, blocks), number.float_format.decode(number.raw(blocks))
    for position in number.positions:
        faulty, bit = with_flip(blocks, position), kind.layout.bits[position]
        with np.errstate(all="ignore"):
            ratio = number.float_format.decode(number.raw(faulty)) / before
        usable = (np.abs(ratio) > 1e-20) & (np.abs(ratio) < 1e20)
        expected = clean[usable] * ratio[usable, None]
        np.testing.assert_allclose(ggml_weights(kind, faulty)[usable], expected, rtol=1e-5)
        assert (ratio == -1).all() == bit.bit_class.endswith("sign")
        if bit.bit_class.endswith("exponent") and usable.any():
            assert np.median(np.abs(np.log2(ratio[usable]))) == pytest.approx(2**bit.rank)


@pytest.mark.parametrize("name", ["Q2_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q3_K", "Q5_K", "Q6_K"])
def test_a_codes_bit_of_rank_r_moves_its_weight_by_two_to_the_r_steps(name):
    kind = type_by_name(name)
    blocks = random_blocks(kind)
    clean, steps = ggml_weights(kind, blocks), []
    for position, bit in enumerate(kind.layout.bits):
        if bit.bit_class is BitClass.PAYLOAD and tuple(bit.weights) == (5,):
            moved = np.abs(ggml_weights(kind, with_flip(blocks, position)) - clean)[:, 5]
            steps.append(moved / 2**bit.rank)
    assert len(steps) == int(name[1])
    for step in steps:
        assert np.median(step[steps[0] > 0] / steps[0][steps[0] > 0]) == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("name", ["F16", "BF16", "F8_E4M3"])
def test_every_code_of_a_small_float_reads_as_in_ggml(name):
    kind = type_by_name(name)
    codes = np.arange(256**kind.layout.n_bytes).astype(f"<u{kind.layout.n_bytes}")
    ours = kind.layout.floats[0].float_format.decode(codes)
    np.testing.assert_array_equal(ours, codec.decode(kind, codes.view(np.uint8)).ravel())


@every_type
def test_swapping_byte_order_twice_changes_nothing(kind):
    order = np.array(kind.layout.byte_swap)
    assert order[order].tolist() == list(range(kind.layout.n_bytes))


def test_names_are_read_in_any_case_and_unknown_ids_survive():
    assert type_by_name(" q4_k ").id == 12
    assert label_by_name("q4_k_m").base_type == "Q4_K"
    assert [(type_by_id(i).name, type_by_id(i).known) for i in (31, 140)] == [
        ("Q4_0_4_4", False),
        ("TYPE_140", False),
    ]
    for lookup in (type_by_name, label_by_name):
        with pytest.raises(InputError, match="Q8_0"):
            lookup("Q9")


def test_labels_have_the_ids_of_the_gguf_package():
    theirs = {t.value: t.name.partition("_")[2] for t in gguf.LlamaFileType if t.name != "GUESSED"}
    assert {i: LABELS[i].name for i in theirs} == theirs


def test_ollamas_mxfp4_keeps_its_weights_in_sequence_and_exists_only_in_gpt_oss():
    kind = type_by_id(4, "gptoss")
    assert (kind.name, kind.known, type_by_id(4, "llama").known) == ("MXFP4", True, False)
    # The scale 2^1, then the E2M1 codes 0 to 15, twice.
    block = np.array([[128, *bytes.fromhex("1032547698badcfe" * 2)]], np.uint8)
    sizes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    assert codec.decode(kind, block)[0].tolist() == 2 * [*(2 * sizes), *(-2 * sizes)]
    assert not codec.passes_check_tensors(kind, block | 127)
