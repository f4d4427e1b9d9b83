"""The laws of `diff`, on files whose tensors were copied, damaged or moved but not quantized again."""

import shutil

import gguf
import numpy as np
import pytest

from faultscope.compare.diff import diff
from faultscope.layout.bitmap import regions
from faultscope.layout.container import Model, open_model
from faultscope.layout.quants import LIVE_TYPES
from tests.support.ggufs import Raw, flipped, gguf_bytes
from tests.support.models import build_model
from tests.support.rewrite import rewrite
from tests.support.server import Site

UP = "blk.1.ffn_up.weight"


def kinds(result):
    assert sum(result.size_difference.values()) == result.b.file_bytes - result.a.file_bytes
    return [cause.kind for cause in result.causes]


@pytest.fixture
def write(tmp_path):
    def write(data, name="b.gguf"):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return write


@pytest.mark.parametrize("options", [(), ("--layout-only",)])
@pytest.mark.fast
def test_a_file_against_itself_is_empty_and_exits_0(cli, tiny, options):
    ran = cli("diff", tiny, tiny, "--json", *options)
    assert ran.status == 0
    assert [ran.json[key] for key in ("causes", "tensors", "metadata", "flipped_bits")] == [[]] * 4


def test_a_file_with_nans_or_damage_equals_itself(write):
    odd = gguf_bytes({"x": float("nan")}, [Raw("t", (64,), 0, b"\xff" * 256), Raw("u", (8,), 99, b"x" * 32)])
    for data in (odd, odd[:-40], odd + b"tail" * 20):
        assert diff(write(data, "a"), write(data)).same
        assert diff(write(data, "a"), write(data), layout_only=True).same


def test_every_single_flip_of_a_small_file_is_found_from_either_side(write):
    metadata = {"general.architecture": "x", "n": 1, "tokenizer.ggml.tokens": ["a", "b"]}
    tensors = [
        Raw("q", (32, 1), 2, bytes(range(18))),
        Raw("f", (2,), 0, b"\0\0\x80?" * 2),
        Raw("u", (4,), 99, b"abcd"),
    ]
    data = gguf_bytes(metadata, tensors, alignment=8)
    clean = write(data, "a")
    for bit in range(8 * len(data)):
        pair = clean, write(flipped(data, bit))
        result = diff(*(pair if bit % 3 else pair[::-1]))
        edited = [change.bit for change in result.metadata if change.bit is not None]
        assert result.flipped_bits + edited == [bit]
        assert ("bit_flips" in kinds(result)) == (not edited)
        assert set(kinds(result)) <= {"bit_flips", "metadata", "tokenizer", "order_or_alignment"}


def test_a_flip_in_any_region_of_a_shard_set_is_found(tmp_path):
    (tmp_path / "a").mkdir()
    first = build_model(tmp_path / "a" / "m.gguf", shard_tensors=8)
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    model, rng = open_model(first), np.random.default_rng(0)
    for region in regions(model):
        bit, shard = int(rng.integers(8 * region.start, 8 * region.end)), model.shards[region.shard]
        data, copy = shard.source.path.read_bytes(), tmp_path / "b" / shard.source.file_name
        copy.write_bytes(flipped(data, bit - 8 * shard.start))
        result = diff(first, tmp_path / "b" / first.name)
        assert [bit] in (result.flipped_bits, [change.bit for change in result.metadata])
        copy.write_bytes(data)


@pytest.mark.parametrize("count", [2, 30, 300, 3000])
def test_random_flips_in_tensors_are_all_listed_and_are_the_only_cause(tiny, write, count):
    data, start = tiny.read_bytes(), open_model(tiny).shards[0].data_start
    bits = sorted(
        (8 * start + np.random.default_rng(count).choice(8 * (len(data) - start), count, False)).tolist()
    )
    result = diff(tiny, write(flipped(data, *bits)))
    assert (kinds(result), result.flipped_bits) == (["bit_flips"], bits)
    assert [flip.bit_b for flip in result.flips] == bits


@pytest.mark.parametrize("ggml_type", LIVE_TYPES, ids=lambda ggml_type: ggml_type.name)
def test_a_flip_is_located_in_every_type_and_across_byte_orders(write, ggml_type):
    layout = ggml_type.layout
    blocks = np.random.default_rng(0).integers(
        256, size=(512 // layout.n_weights, layout.n_bytes), dtype=np.uint8
    )
    little = write(gguf_bytes({}, [Raw("t", (256, 2), ggml_type.id, blocks.tobytes())]), "a")
    big = gguf_bytes({}, [Raw("t", (256, 2), ggml_type.id, blocks[:, layout.byte_swap].tobytes())], order=">")
    bit = 8 * (open_model(little).tensors[0].byte_offset + layout.n_bytes) + 3
    assert kinds(diff(little, write(big))) == ["order_or_alignment"]
    result = diff(little, write(flipped(big, bit)))
    assert (result.flipped_bits, result.flips[0].site.block) == ([bit], 1)


@pytest.mark.fast
def test_a_flip_is_found_in_a_reordered_copy_with_its_address_in_each(tiny, tmp_path, write):
    moved = rewrite(tiny, tmp_path / "moved.gguf", tensors=lambda found: dict(reversed(found.items())))
    bit_a, bit_b = (8 * open_model(path).by_name[UP].byte_offset + 14 for path in (tiny, moved))
    result = diff(tiny, write(flipped(moved.read_bytes(), bit_b)))
    assert kinds(result) == ["bit_flips", "order_or_alignment"]
    (flip,) = result.flips
    assert (flip.bit_a, flip.bit_b, flip.site.bit_class) == (bit_a, bit_b, "scale_exponent")
    assert flip.value_b == flip.value_a * 65536


def swap_layers(found):
    names = list(found)
    first, second = names.index("blk.0.ffn_up.weight"), names.index(UP)
    names[first], names[second] = names[second], names[first]
    return {name: found[name] for name in names}


@pytest.mark.parametrize("change", [{"tensors": swap_layers}, {"alignment": 256}, {"shard_tensors": 7}])
@pytest.mark.fast
def test_moving_tensors_is_only_that(tiny, tmp_path, change):
    result = diff(tiny, rewrite(tiny, tmp_path / "b.gguf", **change))
    assert (kinds(result), result.tensors, result.flipped_bits) == (["order_or_alignment"], [], [])


def test_unequal_bytes_never_give_an_empty_diff(write):
    tensor = Raw("t", (3,), 0, bytes(12))
    data = gguf_bytes({"a": 1, "b": 2}, [tensor])
    others = [
        (data[:-1], "order_or_alignment"),
        (data[:-24], "unexplained"),
        (data + bytes(1), "unexplained"),
        (data[:-8] + b"\xff" * 8, "order_or_alignment"),
        (gguf_bytes({"b": 2, "a": 1}, [tensor]), "order_or_alignment"),
        (gguf_bytes([("a", 1), ("b", 2), ("b", 3)], [tensor]), "unexplained"),
        (gguf_bytes({"a": 1, "b": 2}, [tensor._replace(shape=(3, 1))]), "order_or_alignment"),
        (gguf_bytes({"a": 1, "b": 2}, [tensor], version=2)[:-1], "metadata"),
        (bytes(40) + data[40:], "bit_flips"),
    ]
    for other, kind in others:
        assert kinds(diff(write(data, "a"), write(other))) == [kind]
        assert kinds(diff(write(other), write(data, "a"))) == [kind]


def test_tokenizer_and_template_come_first_with_their_details(tiny, tmp_path):
    tokens = gguf.GGUFReader(tiny).fields["tokenizer.ggml.tokens"].contents()
    a = rewrite(tiny, tmp_path / "a.gguf", keys={"tokenizer.chat_template": "{% if x %}hello{% endif %}"})
    keys = {
        "general.name": "theirs",
        "tokenizer.chat_template": "{% if x %}bye{% endif %}",
        "tokenizer.ggml.tokens": [*tokens[:300], "new", *tokens[301:]],
    }
    result = diff(a, rewrite(tiny, tmp_path / "b.gguf", keys=keys))
    assert (kinds(result), result.tensors) == (["tokenizer", "chat_template", "metadata"], [])
    assert "1 of 320 items differ, first item 300" in result.metadata[0].detail
    assert result.metadata[1].text_diff[3:6] == [" {% if x %}", "-hello{% endif %}", "+bye{% endif %}"]


def test_a_named_importance_matrix_is_only_a_claim(tiny, tmp_path):
    assert kinds(diff(tiny, rewrite(tiny, tmp_path / "b.gguf", keys={"quantize.imatrix.file": "x"}))) == [
        "metadata"
    ]


def test_a_head_that_copies_the_embedding_is_reported_as_such(tiny, tmp_path):
    copy = rewrite(tiny, tmp_path / "b.gguf", tensors=lambda t: t | {"output.weight": t["token_embd.weight"]})
    result = diff(tiny, copy)
    assert (kinds(result), result.b.head) == (["head_tying"], "copy")
    assert result.causes[0].evidence.head_and_embedding == "byte copy"


def test_errors_across_types_equal_those_of_gguf_pys_decoder(tmp_path):
    paths = [build_model(tmp_path / f"{quant}.gguf", quant=quant) for quant in ("Q8_0", "Q4_1")]
    x, y = (
        next(gguf.dequantize(t.data, t.tensor_type) for t in gguf.GGUFReader(path).tensors if t.name == UP)
        for path in paths
    )
    result = diff(*paths)
    change = next(tensor for tensor in result.tensors if tensor.name == UP)
    assert kinds(result) == ["type_mix"]
    assert change.relative_error == pytest.approx(np.linalg.norm(x - y) / np.linalg.norm(x), rel=1e-5)
    assert change.max_error == pytest.approx(np.abs(x - y).max())
    assert (result.a.bits_by_role["ffn_up"], result.b.bits_by_role["ffn_up"]) == (8.5, 5.0)


@pytest.mark.parametrize("other", [{"seed": 1}, {"layers": 3}, {"width": 96}, {"arch": "gpt2"}])
def test_other_models_have_different_weights_and_no_quantizer_is_blamed(tiny, tmp_path, other):
    found = kinds(diff(tiny, build_model(tmp_path / "b.gguf", **other)))
    assert "different_weights" in found
    assert set(found) <= {"different_weights", "metadata"}


def test_flips_all_over_a_file_are_listed_also_where_a_value_could_be_an_edit(tiny, write):
    model = open_model(tiny)
    token_type = 8 * (model.metadata["tokenizer.ggml.token_type"].end - 4) + 1
    bits = [token_type, *range(8 * model.shards[0].data_start, 8 * model.n_bytes, 5001)]
    assert diff(tiny, write(flipped(tiny.read_bytes(), *bits))).flipped_bits == bits


def test_damage_is_not_mistaken_for_other_weights(tiny, write):
    data = tiny.read_bytes()
    for damaged, word in (
        (data[:-9000], "truncated"),
        (data[:-9000] + bytes(9000), "zeros"),
        (data[:-9000] + data, "trailing"),
    ):
        result = diff(tiny, write(damaged))
        assert set(kinds(result)) == {"unexplained"}
        assert word in result.causes[0].message


def test_a_side_that_is_no_model_gets_a_clear_message(cli, tiny, write):
    ran = cli("diff", tiny, write(b"<!doctype html><html></html>"))
    assert (ran.status, ran.out) == (2, "")
    assert "web page" in ran.err


def test_layout_only_reads_no_tensor_data(tiny, tmp_path, monkeypatch):
    other, read = build_model(tmp_path / "b.gguf", quant="Q8_0", tied=False), Model.read

    def header_read(model, byte_offset, n_bytes):
        assert byte_offset + n_bytes <= model.shards[0].data_start
        return read(model, byte_offset, n_bytes)

    monkeypatch.setattr(Model, "read", header_read)
    assert kinds(diff(tiny, other, layout_only=True)) == ["head_tying", "type_mix"]


def test_layout_only_compares_urls_without_fetching_their_tensors(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    paths = [build_model(tmp_path / f"{q}.gguf", quant=q, width=512, ffn=4096) for q in ("Q8_0", "Q4_0")]
    with Site() as site:
        site.files = {f"/{path.name}": path.read_bytes() for path in paths}
        remote = diff(*(site.url + name for name in site.files), layout_only=True)
        assert site.bytes_sent < paths[1].stat().st_size / 2
    assert remote.causes == diff(*paths, layout_only=True).causes
    assert remote.b.provenance.recipe.nearest == "standard"


def test_text_from_a_file_stays_text_on_the_page_and_the_terminal(cli, tiny, tmp_path):
    text = "<script>alert(1)</script>\x1b[2J"
    keys = {text: text, "tokenizer.chat_template": text}
    other = rewrite(tiny, tmp_path / "b.gguf", keys=keys, tensors=lambda t: t | {text: t[UP]})
    ran = cli("diff", tiny, other, "--html", tmp_path / "d.html")
    page = (tmp_path / "d.html").read_text()
    assert ran.status == 1
    assert "\x1b" not in ran.out + page
    assert "<script" not in page
    assert "&lt;script" in page


def test_the_page_holds_no_folder_and_nothing_of_the_scored_text(tmp_path):
    folder = tmp_path / "secret project"
    folder.mkdir()
    keys = {"quantize.imatrix.file": "/home/some secret/im.dat", "general.source.url": "C:\\a secret\\m.bin"}
    source = build_model(folder / "source.gguf", quant="F16", head_quant="F16")
    a, b = build_model(folder / "a.gguf"), build_model(folder / "b.gguf", quant="Q8_0", metadata=keys)
    (folder / "text.txt").write_text("The secret of the passage is told here. " * 4)
    diff(a, b, source=source, evaluate=True, text=folder / "text.txt", threads=1, html=tmp_path / "d.html")
    page = (tmp_path / "d.html").read_text()
    assert all(name in page for name in ("a.gguf", "source.gguf", "im.dat", "m.bin", "perplexity"))
    assert not any(word in page for word in ("secret", str(tmp_path), "/home"))


def test_the_page_replaces_nothing_unasked_and_never_an_input(cli, tmp_path):
    first = build_model(tmp_path / "m.gguf", shard_tensors=8)
    last = sorted(tmp_path.iterdir())[-1]
    before = last.read_bytes()
    assert cli("diff", first, first, "--html", last, "--force").status == 2
    assert last.read_bytes() == before
    statuses = [
        cli("diff", first, first, "--html", tmp_path / "d", *force).status for force in ((), (), ["--force"])
    ]
    assert statuses == [0, 2, 0]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (("--layout-only", "--eval"), "--layout-only reads only headers"),
        (("--tokens", 9), "give --eval too"),
        (("--ctx", 64), "give --eval too"),
        (("--eval", "--tokens", -1), "tokens"),
        (("--eval", "--ctx", 1), "--ctx takes"),
        (("--eval", "--ctx", 64, "--chunks", 0), "--chunks takes"),
        (("--eval", "--ctx", 64, "--tokens", 9), "either --ctx or --tokens"),
        (("--fail-on", "tokeniser"), "not 'tokeniser'. They are: tokenizer, chat_template"),
        (("--fail-on", ""), "takes kinds of cause"),
        (("--fail-on", "bit_flips", "--layout-only"), "Headers can't show bit_flips"),
    ],
)
def test_options_that_make_no_sense_are_refused(cli, tiny, options, words):
    ran = cli("diff", tiny, tiny, *options)
    assert ran.status == 2
    assert words in ran.err


def test_eval_and_bench_measure_b_against_a(cli, tiny, tmp_path):
    other = build_model(tmp_path / "b.gguf", quant="Q8_0")
    probe = "--tokens", 16, "--threads", 1, "--json"
    result = cli("diff", tiny, other, "--eval", "--bench", "--html", tmp_path / "d.html", *probe).json
    assert (
        result["evaluation"]["kl_mean"] == cli("eval", other, "--against", tiny, *probe).json["kl_mean"] > 0
    )
    assert [model["name"] for model in result["benchmark"]["models"]] == [str(tiny), str(other)]
    assert "tokens/s" in (tmp_path / "d.html").read_text()


def test_a_side_that_cannot_run_still_gets_its_diff(tiny, write):
    result = diff(tiny, write(tiny.read_bytes()[:-100]), evaluate=True, threads=1)
    assert (kinds(result), result.evaluation) == (["unexplained"], None)
    assert "truncated" in result.notes[0]


@pytest.mark.parametrize("layout_only", [False, True])
@pytest.mark.parametrize("lost", [{"b": 0}, {"a": 1, "b": 2}])
def test_lost_shards_are_damage_and_no_other_cause(tmp_path, lost, layout_only):
    entries = []
    for side in "ab":
        (tmp_path / side).mkdir()
        paths = open_model(build_model(tmp_path / side / "m.gguf", shard_tensors=5)).paths
        entries.append(paths[-1])
        if side in lost:
            paths[lost[side]].unlink()
    result = diff(*entries, layout_only=layout_only)
    assert kinds(result) == ["unexplained"] * len(lost)
    assert [cause.evidence.side for cause in result.causes if "is missing" in cause.message] == list(lost)
