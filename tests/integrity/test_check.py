import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from faultscope import check
from faultscope.integrity import differences
from faultscope.integrity.rules import scan
from faultscope.layout.bitmap import BitMap
from faultscope.layout.container import open_model
from tests.support.ggufs import Raw, flipped, gguf_bytes
from tests.support.models import build_model

# fmt: off
FP16_SCALED = [
    "Q1_0", "Q2_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ1_M",
    "IQ2_XXS", "IQ3_XXS", "IQ4_NL", "IQ4_XS", "TQ1_0", "TQ2_0",
]
# fmt: on
DOWN = "blk.1.ffn_down.weight"


def weights(rows=64, columns=1024):
    return 0.02 * np.random.default_rng(0).standard_t(6, (rows, columns))


def awkward_weights():
    """What trained models really hold: giant single weights, and rows and columns of every size."""
    values = weights()
    values[:, 300] *= 100
    values[:, 512:768] *= 20
    values[5] *= 100
    values[9] *= 1e-35
    values[10:14] = 0
    values[20] *= 1e-4
    values[20, 7] = 0.1
    values[30, 40] = -12
    values[40, 900], values[40, 901] = 6, -5
    values[50, ::2] = 0
    return values


def places(result):
    return [(finding.kind, finding.tensor, finding.block) for finding in result.findings]


@pytest.mark.parametrize("quant", [*FP16_SCALED, "MXFP4", "NVFP4", "F16", "BF16", "F32"])
def test_real_outliers_and_dead_rows_raise_no_alarm(one_tensor, quant):
    assert places(check(one_tensor(awkward_weights(), quant, "token_embd.weight").paths[0])) == []


@pytest.mark.parametrize("quant", ["Q4_0", "Q6_K"])
def test_one_attention_head_may_write_strongly_to_one_channel(one_tensor, quant):
    values = weights()
    values[3, 256:512] *= 40
    assert check(one_tensor(values, quant, "blk.0.attn_output.weight").paths[0]).sound


def test_huge_norms_and_biases_raise_no_alarm(one_tensor):
    norm = 1 + np.abs(weights(1)[0])
    norm[[3, 70]] = 900, 400
    bias = 20 * weights(1)[0]
    bias[:300], bias[500] = 0, -700
    assert check(one_tensor(norm, "F32", "blk.0.attn_norm.weight").paths[0]).sound
    assert check(one_tensor(bias, "F32", "blk.0.attn_k.bias").paths[0]).sound


@pytest.mark.parametrize("quant", FP16_SCALED)
def test_a_flipped_top_exponent_bit_is_named_in_every_format(one_tensor, saved, quant):
    model = one_tensor(weights(16), quant)
    name = model.tensors[0].name
    bits = [BitMap(model).address(name, block, "d", 14) for block in (0, 21, model.tensors[0].n_blocks - 1)]
    result = check(saved(flipped(model.paths[0].read_bytes(), *bits)))
    assert [finding.likely_bit for finding in result.findings] == bits
    assert places(result)[1] == ("scale_outlier", name, 21)


@pytest.mark.parametrize(("quant", "field"), [("Q4_1", "m"), ("Q4_K", "dmin"), ("Q2_K", "dmin")])
@pytest.mark.fast
def test_a_flipped_minimum_is_named(one_tensor, saved, quant, field):
    model = one_tensor(weights(16), quant)
    bit = BitMap(model).address(model.tensors[0].name, 9, field, 14)
    assert [
        found.likely_bit for found in check(saved(flipped(model.paths[0].read_bytes(), bit))).findings
    ] == [bit]


def test_a_subnormal_scale_of_the_head_is_found_when_lifted_eightfold(one_tensor, saved):
    model = one_tensor(weights() / 2, "Q6_K", "output.weight")
    bit = BitMap(model).address("output.weight", 50, "d", 11)
    assert abs(BitMap(model).locate(bit, with_value=True).value) < 2**-14
    assert [
        found.likely_bit for found in check(saved(flipped(model.paths[0].read_bytes(), bit))).findings
    ] == [bit]


def alike_rows():
    """A head like Pythia's: every row holds one large vector, but for some that were never trained."""
    values = weights(256, 512) + 0.12 * np.random.default_rng(1).standard_normal(512)
    values[200:230] *= 0.18
    return values


@pytest.mark.parametrize("quant", ["Q4_0", "Q8_0", "Q6_K"])
def test_a_scale_that_doubles_or_halves_is_named_in_a_head_of_alike_rows(one_tensor, saved, quant):
    model = one_tensor(alike_rows(), quant, "output.weight")
    assert check(model.paths[0]).sound
    per_row = model.tensors[0].n_blocks // 256
    bits = [BitMap(model).address("output.weight", row * per_row + 1, "d", 10) for row in range(3, 190, 9)]
    result = check(saved(flipped(model.paths[0].read_bytes(), *bits)))
    assert [finding.likely_bit for finding in result.findings] == bits


def test_fused_experts_are_held_to_the_limit_of_other_experts(one_tensor, saved):
    name = "blk.0.ffn_gate_up_exps.weight"
    model = one_tensor(weights(), "Q4_0", name)
    data, blocks = bytearray(model.paths[0].read_bytes()), list(range(7, 2000, 200))
    for at in (model.tensors[0].byte_offset + 18 * block for block in blocks):
        data[at : at + 2] = (16 * np.frombuffer(data[at : at + 2], "<f2")).tobytes()
    assert places(check(saved(data))) == [("scale_outlier", name, block) for block in blocks]


def test_an_overflow_is_no_flip_and_no_guess_undoes_it(cli, one_tensor, tmp_path):
    values = weights()
    values[1, 5] = -1e5
    path = one_tensor(values, "F16").paths[0]
    (finding,) = check(path).findings
    assert (finding.kind, finding.block, finding.likely_bit) == ("non_finite", 1029, None)
    assert "overflow" in finding.message and "Download" not in finding.message
    assert cli("repair", path, "--guess", "-o", tmp_path / "out.gguf").status == 2


def test_an_infinity_among_ones_is_a_flip(one_tensor, saved):
    model = one_tensor(np.ones(256), "F16", "output_norm.weight")
    bit = BitMap(model).address("output_norm.weight", 9, "value", 14)
    (finding,) = check(saved(flipped(model.paths[0].read_bytes(), bit))).findings
    assert (finding.likely_bit, "overflow" in finding.message) == (bit, False)


def test_a_scale_that_fell_is_found(one_tensor, saved):
    model = one_tensor(4 * weights(), "Q4_0")
    bit = BitMap(model).address(model.tensors[0].name, 70, "d", 13)
    (finding,) = check(saved(flipped(model.paths[0].read_bytes(), bit))).findings
    assert (finding.likely_bit, "too small" in finding.message) == (bit, True)


@pytest.mark.parametrize(("quant", "field_bit"), [("F16", 14), ("BF16", 14), ("F32", 30)])
def test_a_flipped_unquantized_weight_is_named(one_tensor, saved, quant, field_bit):
    values = weights()
    values[1, 5] = 0.02
    model = one_tensor(values, quant)
    bit = BitMap(model).address(model.tensors[0].name, 1029, "value", field_bit)
    (finding,) = check(saved(flipped(model.paths[0].read_bytes(), bit))).findings
    assert (finding.kind, finding.block, finding.likely_bit) == ("weight_outlier", 1029, bit)


def test_hundreds_of_faults_in_one_tensor_are_each_named(one_tensor, saved):
    model = one_tensor(weights(256), "Q4_0")
    blocks = sorted(np.random.default_rng(1).choice(model.tensors[0].n_blocks, 300, replace=False).tolist())
    bits = [BitMap(model).address(model.tensors[0].name, block, "d", 14) for block in blocks]
    result = check(saved(flipped(model.paths[0].read_bytes(), *bits)))
    assert [finding.block for finding in result.findings] == blocks


def test_hundreds_of_faults_in_a_tiny_model_are_each_named(tiny, saved):
    model, rng = open_model(tiny), np.random.default_rng(2)
    blocks = [(t.name, block) for t in model.tensors if t.type.quantized for block in range(t.n_blocks)]
    struck = [blocks[index] for index in rng.choice(len(blocks), 200, replace=False)]
    bits = [BitMap(model).address(name, block, "d", 14) for name, block in struck]
    named = {place[1:] for place in places(check(saved(flipped(tiny.read_bytes(), *bits))))}
    assert named == set(struck)


def test_a_big_endian_flip_is_named_by_its_stored_address(one_tensor, saved):
    model = one_tensor(weights(), "Q8_0")
    tensor = model.tensors[0]
    swapped = model.read_blocks(tensor)[:, tensor.type.layout.byte_swap].tobytes()
    data = gguf_bytes({}, [Raw(tensor.name, tensor.shape, tensor.type.id, swapped)], order=">")
    bit = 8 * (tensor.byte_offset + 34 * 3) + 6
    assert check(saved(data)).sound
    assert [finding.likely_bit for finding in check(saved(flipped(data, bit))).findings] == [bit]


@pytest.mark.parametrize("quant", ["Q4_0", "Q8_0", "Q4_K", "Q6_K", "F16", "F32"])
@pytest.mark.parametrize("start", [4096, 12288, 5003])
def test_a_lost_page_is_found(one_tensor, saved, quant, start):
    model = one_tensor(weights(), quant)
    data = bytearray(model.paths[0].read_bytes())
    data[start : start + 4096] = bytes(4096)
    (zeroed,) = [finding for finding in check(saved(data)).findings if finding.kind == "zeroed"]
    assert abs(zeroed.byte_offset - start) < 4
    assert (
        zeroed.block
        == (zeroed.byte_offset - model.tensors[0].byte_offset) // model.tensors[0].type.layout.n_bytes
    )


@pytest.mark.parametrize("quant", ["Q8_0", "Q6_K", "F16"])
def test_unused_rows_padded_columns_and_sparse_matrices_are_not_lost_pages(one_tensor, quant):
    padded = weights(32, 4096)
    padded[20:], padded[:, 2048:] = 0, 0
    assert check(one_tensor(padded, quant).paths[0]).sound
    assert check(one_tensor(np.eye(1024)[:64], "F32").paths[0]).sound


@pytest.mark.parametrize("quant", ["Q6_K", "Q4_K"])
def test_zeros_that_end_near_the_edges_of_blocks_are_found_in_a_head(one_tensor, saved, quant):
    model = one_tensor(weights(32, 512), quant, "output.weight")
    data, block_bytes = model.paths[0].read_bytes(), model.tensors[0].type.layout.n_bytes
    n_bytes = 12 * block_bytes + 16
    for overhang in (*range(17), *range(block_bytes, block_bytes + 17)):
        start = model.tensors[0].byte_offset + 10 * block_bytes - overhang
        result = check(saved(data[:start] + bytes(n_bytes) + data[start + n_bytes :]))
        assert "zeroed" in {finding.kind for finding in result.findings}, overhang


def test_whole_rows_of_a_head_are_lost_if_they_fill_a_large_page(saved):
    head = Raw("output.weight", (1024, 128), 1, weights(128).astype("<f2").tobytes())
    data = gguf_bytes({}, [head], alignment=4096)
    for start, sound in ((65536, False), (65536 + 4096, True)):
        assert check(saved(data[:start] + bytes(65536) + data[start + 65536 :])).sound == sound


def test_lost_pages_that_end_with_the_scales_of_a_rows_last_block_are_found(one_tensor, saved):
    model = one_tensor(weights(256, 512), "Q4_K", "token_embd.weight")
    data, start = model.paths[0].read_bytes(), model.tensors[0].byte_offset + 288
    (finding,) = check(saved(data[:start] + bytes(65536) + data[start + 65536 :])).findings
    assert finding.kind == "zeroed"


@pytest.mark.parametrize("quant", ["Q6_K", "Q4_K", "Q2_K", "Q3_K", "IQ4_XS"])
def test_rows_that_decayed_to_nearly_nothing_are_no_lost_pages(one_tensor, quant):
    values = weights(200, 512)
    values[20:180] *= np.repeat(10 ** np.random.default_rng(1).uniform(-15, -13, (8, 1)), 20, axis=0)
    assert check(one_tensor(values, quant, "token_embd.weight").paths[0]).sound


PAGE = "<html><head><title>502 Bad Gateway</title></head>\n<body>Retry. 稍后再试</body></html>\n".encode()


@pytest.mark.parametrize("quant", ["F16", "BF16", "F32", "Q8_0", "Q4_K"])
@pytest.mark.parametrize("n_copies", [3, 150, 600])
def test_an_error_page_is_one_finding_that_blames_no_bit(one_tensor, saved, quant, n_copies):
    data, text = one_tensor(weights(128), quant).paths[0].read_bytes(), PAGE * n_copies
    (finding,) = check(saved(data[:5003] + text + data[5003 + len(text) :])).findings
    assert (finding.kind, finding.likely_bit, "502 Bad" in finding.message) == ("foreign_text", None, True)
    assert 0 <= 5003 - finding.byte_offset <= finding.n_bytes - len(text) < 16


def test_an_error_page_across_tiles_and_tensors_is_told_once(one_tensor, tiny, saved):
    large = one_tensor(weights(512), "F16")
    for model, start in (
        (large, large.n_bytes // 2 - 999),
        (open_model(tiny), open_model(tiny).by_name[DOWN].end - 999),
    ):
        data, text = model.paths[0].read_bytes(), PAGE * 20
        (finding,) = check(saved(data[:start] + text + data[start + len(text) :])).findings
        assert len(finding.tensors) == (1 if model is large else 2)


def test_numbers_whose_bytes_are_printable_are_no_text(one_tensor):
    norm = np.random.default_rng(0).uniform(0.625, 0.98, 4096)
    model = one_tensor(norm, "BF16", "output_norm.weight")
    assert model.read_blocks(model.tensors[0]).tobytes().decode().isprintable()
    assert check(model.paths[0]).sound


def test_wide_damage_does_not_set_the_limit_of_its_own_band(one_tensor):
    values = weights()
    values[10:16] = np.random.default_rng(1).uniform(100, 60000, (6, 1024))
    assert len(check(one_tensor(values, "F16").paths[0]).findings) == 6 * 1024


def test_a_header_without_tensors_is_no_model(saved):
    assert places(check(saved(gguf_bytes({}, [])))) == [("no_tensors", None, None)]
    vocabulary = gguf_bytes({"tokenizer.ggml.tokens": ["a"]}, [])
    for name, warned in (("model.gguf", True), ("ggml-vocab-a.gguf", False)):
        result = check(saved(vocabulary, name))
        assert ("no_tensors" in {warning.kind for warning in result.warnings}) == warned


def test_a_zeroed_tail_names_every_tensor_in_it(tiny, saved):
    tail = open_model(tiny).tensors[-3:]
    data = tiny.read_bytes()
    result = check(saved(data[: tail[0].byte_offset].ljust(len(data), b"\0")))
    assert places(result) == [("zeroed", tensor.name, 0) for tensor in tail]


def test_branches_that_a_merge_zeroed_are_idle_and_no_damage(tiny, saved):
    def zeroed(*names, n_more=0):
        data = bytearray(tiny.read_bytes())
        for tensor in map(open_model(tiny).by_name.get, names):
            data[tensor.byte_offset : tensor.end + n_more] = bytes(tensor.n_bytes + n_more)
        return saved(data)

    outputs = ["blk.1.attn_output.weight", "blk.1.ffn_down.weight"]
    result = check(zeroed(*outputs))
    assert result.sound
    assert sorted((each.kind, each.tensor) for each in result.warnings) == [
        ("idle_branch", n) for n in outputs
    ]
    assert check(zeroed(*outputs), against=tiny).models[0].verdict == "differs"
    for lost in (zeroed(outputs[1]), zeroed(outputs[0], "blk.1.attn_q.weight"), zeroed(*outputs, n_more=64)):
        assert "zeroed" in {finding.kind for finding in check(lost).findings}


def test_every_problem_of_a_file_is_reported(tiny, saved):
    model = open_model(tiny)
    data = bytearray(flipped(tiny.read_bytes(), BitMap(model).address(DOWN, 5, "d", 14)))
    at = model.by_name["output_norm.weight"].byte_offset + 8
    data[at : at + 4] = np.float32("nan").tobytes()
    assert {place[:2] for place in places(check(saved(data[:-100])))} == {
        ("truncated", model.tensors[-1].name),
        ("non_finite", "output_norm.weight"),
        ("scale_outlier", DOWN),
    }


def test_a_missing_layer_is_damage_but_not_in_an_adapter(saved):
    tensors = [Raw(name, (8,), 0, np.ones(8, "<f4").tobytes()) for name in ("token_embd.weight", "blk.0.a")]
    keys = {"general.architecture": "llama", "llama.block_count": 4_000_000_000}
    (finding,) = check(saved(gguf_bytes(keys, tensors))).findings
    assert (finding.kind, "blk.1, blk.2" in finding.message) == ("missing_layer", True)
    assert check(saved(gguf_bytes(keys | {"general.type": "adapter"}, tensors))).sound


def test_what_was_not_checked_is_said(saved):
    (model,) = check(saved(gguf_bytes({}, [Raw("a", (64,), 99, b"x" * 64)]))).models
    assert any("TYPE_99" in text for text in model.unchecked)


@given(st.lists(st.integers(0, 2**40), min_size=1, max_size=30))
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
def test_a_reference_gives_exactly_the_flipped_bits_wherever_they_lie(tiny, saved, numbers):
    bits = {number % (8 * tiny.stat().st_size) for number in numbers}
    result = check(saved(flipped(tiny.read_bytes(), *bits)), against=tiny)
    assert {bit for finding in result.findings for bit in finding.bits} == bits
    locate = BitMap(open_model(tiny)).locate
    for finding in result.findings:
        for site in map(locate, finding.bits):
            assert (site.tensor, site.block) == (finding.tensor, finding.block)


def test_past_the_listing_limit_damage_is_told_by_the_span(tiny, saved, monkeypatch):
    monkeypatch.setattr(scan, "MAX_LISTED", 10)
    monkeypatch.setattr(differences, "MAX_LISTED", 10)
    model = open_model(tiny)
    start = model.shards[0].data_start
    path = saved(tiny.read_bytes()[:start] + np.random.default_rng(0).bytes(model.n_bytes - start))
    alone, compared = check(path), check(path, against=tiny)
    assert "garbled" in {finding.kind for finding in alone.findings}
    assert len(alone.findings) <= 10 + len(model.tensors)
    assert {finding.tensor for finding in compared.findings} == set(model.by_name)


def test_a_folder_is_checked_by_content_with_each_set_once(cli, tiny, tmp_path):
    (tmp_path / "deep").mkdir()
    build_model(tmp_path / "deep" / "set.gguf", shard_tensors=8)
    shutil.copy(tiny, tmp_path / "blob")
    (tmp_path / "README.md").write_text("hello")
    ran = cli("check", tmp_path, "--json")
    assert (ran.status, len(ran.json["models"])) == (0, 2)
    (tmp_path / "cut.gguf").write_bytes(tiny.read_bytes()[:-50])
    assert cli("check", tmp_path).status == 1
    (tmp_path / "empty.gguf").touch()
    ran = cli("check", tmp_path, "--json")
    assert ran.status == 2
    assert [model["verdict"] for model in ran.json["models"]] == ["sound", "damaged", "sound", "refused"]


def test_an_empty_folder_is_an_error(cli, tmp_path):
    ran = cli("check", tmp_path)
    assert (ran.status, "no GGUF" in ran.err) == (2, True)


def test_a_guess_undoes_likely_flips_and_says_that_it_is_a_guess(cli, tiny, saved, tmp_path):
    bits = [BitMap(open_model(tiny)).address(DOWN, block, "d", 14) for block in (5, 90)]
    ran = cli("repair", saved(flipped(tiny.read_bytes(), *bits)), "--guess", "-o", tmp_path / "out.gguf")
    assert (ran.status, "guess" in ran.out) == (0, True)
    assert (tmp_path / "out.gguf").read_bytes() == tiny.read_bytes()


def test_a_guess_reports_the_damage_that_it_leaves(cli, tiny, saved, tmp_path):
    data = bytearray(flipped(tiny.read_bytes(), BitMap(open_model(tiny)).address(DOWN, 5, "d", 14)))
    data[16384:20480] = bytes(4096)
    ran = cli("repair", saved(data), "--guess", "-o", tmp_path / "out.gguf", "--json")
    assert (ran.status, ran.json["verified"]) == (1, False)
    assert "zeroed" in {finding["kind"] for finding in ran.json["remaining"]}


def test_a_guess_with_nothing_to_undo_writes_nothing(cli, tiny, tmp_path):
    assert cli("repair", tiny, "--guess", "-o", tmp_path / "out.gguf").status == 2
    assert list(tmp_path.iterdir()) == []


@pytest.mark.real
@pytest.mark.parametrize("name", ["smollm2-135m", "gpt2"])
@pytest.mark.parametrize("quant", ["F16", "Q4_0", "Q4_K_M"])
def test_clean_zoo_files_raise_no_alarm(real, name, quant):
    result = check(real(name, quant))
    assert (result.findings, result.warnings) == ((), ())


@pytest.mark.real
def test_top_exponent_flips_in_a_real_model_are_named(real, saved):
    model, rng = open_model(real("smollm2-135m", "Q4_0")), np.random.default_rng(0)
    struck = {(t.name, int(rng.integers(t.n_blocks))) for t in model.tensors if t.type.quantized}
    address = BitMap(model).address
    bits = [address(name, block, "d", 14) for name, block in struck]
    assert {
        place[1:] for place in places(check(saved(flipped(model.paths[0].read_bytes(), *bits))))
    } == struck
