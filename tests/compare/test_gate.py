"""The release gate: it stops damage under another rounding and changed hyperparameters, and nothing sound."""

import numpy as np
import pytest

from faultscope.base.errors import EngineError
from faultscope.compare.diff import diff
from faultscope.compare.pair import Pair
from faultscope.compare.provenance import history
from faultscope.compare.tensors import compare_tensors
from faultscope.layout.bitmap import BitMap
from faultscope.layout.container import open_model
from faultscope.layout.quants import type_by_name
from faultscope.llamacpp.codec import decode, encode
from tests.support.ggufs import Raw, flipped, gguf_bytes
from tests.support.models import build_model
from tests.support.rewrite import rewrite

RELEASE_GATE = "tokenizer,chat_template,different_weights,bit_flips"
UP = "blk.0.ffn_up.weight"
ROWS, COLUMNS = 160, 512
# No sample of the tensor reaches this row, or the seven after it.
ROW = 32
WEIGHTS = (0.02 * np.random.default_rng(0).standard_t(6, (ROWS, COLUMNS))).astype(np.float32)
IMPORTANCE = np.exp(3 * np.random.default_rng(1).standard_normal(COLUMNS))


@pytest.fixture(autouse=True)
def no_workers(monkeypatch):
    """Recipes and the loader's verdicts play no part here."""

    def refuse(model):
        raise EngineError("not asked")

    monkeypatch.setattr(history, "plans", refuse)
    monkeypatch.setattr("faultscope.compare.diff.header_findings", refuse)


@pytest.fixture
def stored(tmp_path):
    """`stored("Q4_K>Q8_0")` is a file of one tensor that took that route. `+` adds an importance matrix."""

    def write(route, weights=WEIGHTS):
        for step in route.split(">"):
            kind = type_by_name(step.rstrip("+"))
            blocks = encode(kind, weights, IMPORTANCE if step.endswith("+") else None)
            weights = decode(kind, blocks).reshape(weights.shape)
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.gguf"
        tensor = Raw(UP, weights.shape[::-1], kind.id, blocks.tobytes())
        # llama-quantize hands this key on.
        claim = {"quantize.imatrix.file": "x"} if "+>" in route else {}
        path.write_bytes(gguf_bytes({"general.architecture": "llama"} | claim, [tensor]))
        return path

    return write


def flip(*ranks):
    """Of a scale, or in F16 of the largest weight of a block."""

    def damage(model, block):
        field = "d" if model.tensors[0].type.quantized else "value"
        block += int(np.abs(WEIGHTS[ROW, :32]).argmax()) if field == "value" else 0
        return flipped(
            model.read(0, model.n_bytes), *(BitMap(model).address(UP, block, field, r) for r in ranks)
        )

    return damage


def not_a_number(model, block):
    data, field = model.read(0, model.n_bytes), "d" if model.tensors[0].type.quantized else "value"
    bits = [BitMap(model).address(UP, block, field, rank) for rank in range(9, 15)]
    return flipped(data, *(bit for bit in bits if not data[bit // 8] >> bit % 8 & 1))


def overwrite(new):
    def damage(model, block):
        data, tensor = model.read(0, model.n_bytes), model.tensors[0]
        at = tensor.byte_offset + block * tensor.type.layout.n_bytes
        return data[:at] + new + data[at + len(new) :]

    return damage


DAMAGE = {
    "top exponent bit": flip(14),
    "sign": flip(15),
    "NaN": not_a_number,
    "garbled": overwrite(np.random.default_rng(2).bytes(1000)),
    "zeros": overwrite(bytes(1000)),
}
PAIRS = [("Q8_0", "Q4_0"), ("F16", "Q4_K"), ("Q6_K", "F16"), ("Q4_0", "Q4_0+"), ("Q8_0", "IQ3_S")]


def damaged(path, damage):
    model = open_model(path)
    path.write_bytes(damage(model, ROW * model.tensors[0].n_blocks // ROWS))
    return path


@pytest.mark.parametrize("routes", PAIRS, ids="-".join)
@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_under_another_rounding_fails_the_gate_from_either_side(stored, routes, damage):
    a, b = stored(routes[0]), damaged(stored(routes[1]), DAMAGE[damage])
    for pair in (a, b), (b, a):
        result = diff(*pair, fail_on="different_weights,bit_flips")
        assert result.failed
        assert not any("identical" in cause.message for cause in result.causes)


@pytest.mark.parametrize("quant", ["Q8_0", "Q6_K", "Q4_0", "Q5_K"])
@pytest.mark.parametrize("factor", [0.5, 2])
def test_one_block_of_twice_or_half_its_size_is_found(stored, quant, factor):
    weights = WEIGHTS.copy()
    weights[ROW, : type_by_name(quant).layout.n_weights] *= factor
    cause = diff(stored("F16"), stored(quant, weights)).causes[-1]
    assert (cause.kind, cause.evidence.first_rows) == ("unexplained", {UP: ROW})


@pytest.mark.parametrize("route", ["Q4_0+", "Q5_0+", "Q6_K+", "Q4_K+", "IQ4_XS+", "Q3_K+", "IQ3_S"])
@pytest.mark.parametrize("step", [-2, 2])
def test_a_scale_changed_fourfold_fails_the_gate_though_scales_were_fitted(stored, route, step):
    def rescale(model, block):
        at = BitMap(model).address(UP, block, "d", 0) // 8
        data = model.read(0, model.n_bytes)
        scale = np.frombuffer(data, np.float16, 1, at) * np.float16(2.0**step)
        return data[:at] + scale.tobytes() + data[at + 2 :]

    result = diff(stored("F16"), damaged(stored(route), rescale), fail_on=RELEASE_GATE)
    assert (result.failed, result.causes[-1].evidence.first_rows) == (["unexplained"], {UP: ROW})


def test_zeros_are_laid_to_the_file_that_holds_them(stored):
    cause = diff(damaged(stored("Q4_0"), DAMAGE["zeros"]), stored("Q8_0")).causes[-1]
    assert cause.evidence.zeroed == {UP: "A"}
    assert f"{UP} (first in row {ROW})" in cause.message


def test_a_light_edit_of_a_row_outside_the_sample_fails_the_gate(stored):
    weights = WEIGHTS.copy()
    weights[ROW] += 0.1 * WEIGHTS[0]
    assert diff(stored("F16"), stored("Q8_0", weights), fail_on="different_weights").failed


SOUND_ROUTES = """BF16 Q8_0 Q6_K Q6_K+ Q5_1 Q4_0 Q4_0+ Q4_1+ Q4_K Q4_K+ IQ4_XS+ MXFP4 Q3_K+ Q2_K Q2_K+
IQ3_S TQ2_0 Q1_0 NVFP4 Q4_K+>Q8_0 Q2_K>F16 Q4_0>Q6_K"""


@pytest.mark.parametrize("route", SOUND_ROUTES.split())
def test_no_rounding_is_taken_for_damage(stored, route):
    weights = WEIGHTS[:64].copy()
    weights[:, 300] *= 100
    weights[5] *= 100
    weights[9] *= 1e-35
    weights[10] *= 1e-3
    weights[11] = 0
    weights[30, 40] = -12
    ours = open_model(stored(route, weights))
    for other in ("F32", "Q5_0"):
        found = compare_tensors(Pair(open_model(stored(other, weights)), ours), read_values=True)
        assert found.named("retyped") == [UP]


def test_a_type_that_cannot_be_decoded_fails_the_gate(stored, tmp_path):
    tensor = Raw(UP, (COLUMNS, ROWS), 99, bytes(range(256)))
    (tmp_path / "b.gguf").write_bytes(gguf_bytes({"general.architecture": "llama"}, [tensor]))
    assert diff(stored("Q8_0"), tmp_path / "b.gguf", fail_on="different_weights").failed == ["unexplained"]


def test_one_bad_weight_in_a_head_that_was_untied_fails_the_gate(tmp_path):
    def untie(tensors):
        head = tensors["token_embd.weight"][0].copy()
        head[17, 5] = 3000
        return tensors | {"output.weight": (head, tensors["token_embd.weight"][1])}

    tied = build_model(tmp_path / "a.gguf", head_quant="F16", vocabulary=1024)
    untied = rewrite(tied, tmp_path / "b.gguf", tensors=untie)
    assert diff(tied, untied, fail_on=RELEASE_GATE).failed == ["head_tying"]


@pytest.mark.parametrize(
    ("keys", "failed"),
    [
        ({"llama.rope.freq_base": 1000.0}, ["metadata"]),
        ({"llama.attention.layer_norm_rms_epsilon": 1e-3}, ["metadata"]),
        ({"llama.rope.scaling.type": "yarn"}, ["metadata"]),
        ({"llama.attention.head_count_kv": 1}, ["metadata"]),
        ({"llama.rope.freq_base": 10000.0, "llama.attention.key_length": 32}, []),
        ({"general.name": "theirs", "general.license": "mit", "publisher.note": "x"}, []),
    ],
)
def test_a_key_fails_the_gate_if_it_changes_what_the_model_computes(tiny, tmp_path, keys, failed):
    result = diff(tiny, build_model(tmp_path / "b.gguf", metadata=keys), fail_on=RELEASE_GATE)
    assert result.failed == failed
    assert result.causes[0].evidence.hyperparameters == (list(keys) if failed else [])
