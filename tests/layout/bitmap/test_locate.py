from collections import Counter

import gguf
import numpy as np
import pytest

from faultscope.base.errors import InputError
from faultscope.layout.bitmap import (
    BitMap,
    BitSet,
    Selection,
    bit_groups,
    bits_by_class,
    parse_address,
    select,
)
from faultscope.layout.bitmap.summary import summarize
from faultscope.layout.container import open_model
from faultscope.layout.quants import LIVE_TYPES
from faultscope.llamacpp import codec
from tests.support.ggufs import Raw, flipped, gguf_bytes
from tests.support.models import build_model

pytestmark = pytest.mark.fast


def opened(tmp_path, data, name="model.gguf"):
    (tmp_path / name).write_bytes(data)
    return open_model(tmp_path / name)


def of_every_type(order):
    rng = np.random.default_rng(0)
    tensors = [
        Raw(kind.name, (kind.layout.n_weights, 2), kind.id, rng.bytes(2 * kind.layout.n_bytes))
        for kind in LIVE_TYPES
    ]
    return gguf_bytes({"key": "value"}, tensors, order=order)


@pytest.mark.parametrize("order", "<>")
def test_a_flip_in_a_file_changes_only_the_weights_that_locate_names(order, tmp_path):
    data, rng = of_every_type(order), np.random.default_rng(1)
    model = opened(tmp_path, data)
    bitmap = BitMap(model)
    for tensor in (tensor for tensor in model.tensors if codec.can_decode(tensor.type)):
        clean = codec.decode(tensor.type, model.read_blocks(tensor)).view(np.uint32)
        for bit in rng.integers(8 * tensor.byte_offset, 8 * tensor.end, 12).tolist():
            site, faulty = bitmap.locate(bit), opened(tmp_path, flipped(data, bit), "faulty.gguf")
            changed = codec.decode(tensor.type, faulty.read_blocks(tensor)).view(np.uint32) != clean
            assert set(np.flatnonzero(changed)) <= set(site.weight_indices)
            assert site.weights_reached == len(site.weight_indices)
            assert bitmap.address(site.tensor, site.block, site.field, site.field_bit) == bit


ODD_TENSORS = [
    Raw("a", (32, 3), 2, bytes(54)),
    Raw("inside_a", (32, 2), 8, b"", offset=9),
    Raw("fork", (5,), 77, bytes(7)),
    Raw("cut", (256, 2), 29, bytes(112)),
]


@pytest.mark.parametrize("order", "<>")
def test_groups_hold_every_bit_once_and_agree_with_locate(order, tmp_path):
    model = opened(tmp_path, gguf_bytes({"list": [1, 2]}, ODD_TENSORS, order=order)[:-45])
    assert {problem.kind for problem in model.problems} == {"truncated", "misaligned", "overlap"}
    bitmap, seen, classes = BitMap(model), [], Counter()
    for group in bit_groups(model):
        for bit in map(group.run.address, range(group.run.size)):
            site = bitmap.locate(bit)
            assert (site.bit_class, site.rank) == (group.bit_class, group.rank)
            seen.append(bit)
            classes[site.bit_class] += 1
    assert sorted(seen) == list(range(8 * model.n_bytes))
    assert Counter(bits_by_class(model)) == classes


@pytest.mark.parametrize("shape", [(), (4,), (2, 1, 2)])
def test_every_byte_of_a_header_has_its_field(shape, tmp_path):
    model = opened(tmp_path, gguf_bytes({"abc": 5}, [Raw(b"t\xff", shape, 0, bytes(16))]))
    sites = [BitMap(model).locate(8 * byte) for byte in range(model.shards[0].table_end)]
    expected = {"magic": 4, "version": 4, "tensor_count": 8, "key_count": 8}
    expected |= {"key_length": 8, "key": 3, "value_type": 4, "value": 4}
    expected |= {"name_length": 8, "name": 2, "n_dims": 4, "shape": 8 * len(shape), "type": 4, "offset": 8}
    assert [site.field for site in sites] == [name for name, size in expected.items() for _ in range(size)]


def test_a_site_gives_its_layer_expert_row_and_value(tmp_path):
    path = build_model(tmp_path / "experts.gguf", experts=4)
    stored = next(t for t in gguf.GGUFReader(path).tensors if t.name == "blk.1.ffn_up_exps.weight")
    block = stored.data[2, 5, 18:]
    bit = 8 * (stored.data_offset + block.ctypes.data - stored.data.ctypes.data) + 14
    site = BitMap(open_model(path)).locate(bit, with_value=True)
    assert (site.role, site.layer, site.expert, site.row) == ("ffn_up_exps", 1, 2, 2 * 128 + 5)
    assert (site.field, site.bit_class, site.rank) == ("d", "scale_exponent", 4)
    assert site.value == block[:2].view(np.float16)[0]


@pytest.mark.parametrize("tied", [True, False])
def test_a_token_streams_the_head_and_its_experts_but_no_lookup_table(tied, tmp_path):
    path = build_model(tmp_path / "experts.gguf", experts=8, tied=tied)
    sizes = {tensor.name: tensor.n_bytes for tensor in gguf.GGUFReader(path).tensors}
    idle = sum(size * 6 // 8 for name, size in sizes.items() if "_exps" in name)
    summary = summarize(open_model(path))
    assert summary.head_tied == tied
    assert summary.streamed_bytes_per_token == sum(sizes.values()) - idle - sizes.get("output.weight", 0)


def test_draws_are_distinct_uniform_and_inside_the_selection(tiny):
    model = open_model(tiny)
    selection = Selection(
        tensors=("blk.*",), roles=("ffn_up", "attn_q"), layers=(1,), classes=("scale_sign",)
    )
    bits, rng = BitSet(group.run for group in select(model, selection)), np.random.default_rng(0)
    sites = [BitMap(model).locate(bit) for bit in set(bits.draw(n=bits.size, rng=rng))]
    assert Counter((site.tensor, site.bit_class) for site in sites) == {
        ("blk.1.ffn_up.weight", "scale_sign"): 256,
        ("blk.1.attn_q.weight", "scale_sign"): 128,
    }
    ffn_up = model.by_name["blk.1.ffn_up.weight"]
    drawn = [bits.draw(n=1, rng=rng)[0] // 8 for _ in range(3000)]
    assert np.mean([ffn_up.byte_offset <= byte < ffn_up.end for byte in drawn]) == pytest.approx(
        2 / 3, abs=0.03
    )
    with pytest.raises(InputError, match="holds 384"):
        bits.draw(n=385, rng=rng)


@pytest.mark.parametrize(
    ("selection", "words"),
    [
        (Selection(tensors=("ffn*",)), "inspect --tensors"),
        (Selection(roles=("fnn_up",)), "ffn_up"),
        (Selection(roles=("output",)), "head is tied"),
        (Selection(layers=(2,)), "0, 1"),
        (Selection(classes=("subscale",)), "scale_exponent"),
    ],
)
def test_an_empty_selection_says_what_there_is(selection, words, tiny):
    with pytest.raises(InputError, match=words):
        select(open_model(tiny), selection)


@pytest.mark.parametrize(
    ("place", "words"),
    [
        (("blk.0.ffn_up", 0, "d", 0), r"Did you mean blk\.0\.ffn_up\.weight"),
        (("blk.0.ffn_up.weight", 256, "d", 0), "0 to 255"),
        (("blk.0.ffn_up.weight", -1, "d", 0), "0 to 255"),
        (("blk.0.ffn_up.weight", 0, "m", 0), "d, qs"),
        (("blk.0.ffn_up.weight", 0, "d", 16), "0 to 15"),
    ],
)
def test_a_place_that_does_not_exist_says_what_does(place, words, tiny):
    with pytest.raises(InputError, match=words):
        BitMap(open_model(tiny)).address(*place)


@pytest.mark.parametrize(
    "text", [8195, "8195", " 8,195 ", "8_195", "0x2003", "1024:3", "0X400 : 3", "01024:3"]
)
def test_every_spelling_of_an_address_is_the_same_bit(text):
    assert parse_address(text) == 8195


@pytest.mark.parametrize("text", ["", "-1", "1.5", "1e3", "12:8", "0x", "_", "1,2", "1:2:3", "9" * 5000])
def test_other_text_is_no_address(text):
    with pytest.raises(InputError, match="BYTE:BIT"):
        parse_address(text)
