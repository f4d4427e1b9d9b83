"""What a converter did, named through the noise of quantizing, and never where it didn't happen."""

import functools
import itertools
import shutil

import gguf
import numpy as np
import pytest

from faultscope.base.errors import EngineError
from faultscope.compare.conversions import records
from faultscope.compare.diff import diff
from faultscope.compare.pair import Pair
from faultscope.compare.provenance import history
from faultscope.compare.tensors import compare_tensors
from faultscope.layout.container import open_model
from faultscope.layout.quants import type_by_name
from faultscope.llamacpp.codec import encode
from tests.support.ggufs import Raw, gguf_bytes
from tests.support.models import build_model
from tests.support.requantize import requantize
from tests.support.rewrite import rewrite

Q, K, UP = (f"blk.0.{role}.weight" for role in ("attn_q", "attn_k", "ffn_up_exps"))
EMBEDDING, NORM = "token_embd.weight", "blk.0.attn_norm.weight"
HEAD_ROWS = 64
TYPES = [
    ("F16", "F16"),
    ("F16", "Q4_0"),
    ("Q8_0", "Q8_0"),
    ("Q4_K", "Q4_K"),
    ("IQ4_NL", "Q2_K"),
]


@pytest.fixture(autouse=True)
def no_dry_runs(monkeypatch):
    """Recipes play no part here, and each takes a worker."""

    def refuse(model):
        raise EngineError("not asked")

    monkeypatch.setattr(history, "plans", refuse)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("conversions") / "source.gguf"
    sizes = {"layers": 1, "width": 256, "ffn": 32, "heads": 4, "vocabulary": 264, "kv_heads": 2, "experts": 4}
    return build_model(path, quant="F16", head_quant="F16", **sizes)


@pytest.fixture(scope="module")
def converted(source):
    """Two files of one tensor in these types, which for the second was changed before quantizing."""
    weights = {tensor.name: tensor.data.astype(np.float32) for tensor in gguf.GGUFReader(source).tensors}
    keys = {"general.architecture": "llama", "llama.attention.key_length": HEAD_ROWS}
    keys["tokenizer.ggml.tokens"] = [f"<{index}>" for index in range(264)]
    numbers = itertools.count()

    @functools.cache
    def write(name, change, type_name):
        values, kind = change(weights[name].copy()), type_by_name(type_name)
        blocks = encode(kind, values.reshape(-1, values.shape[-1]))
        path = source.with_name(f"{next(numbers)}.gguf")
        path.write_bytes(gguf_bytes(keys, [Raw(name, values.shape[::-1], kind.id, blocks.tobytes())]))
        return path

    return lambda name, change, types: (write(name, np.asarray, types[0]), write(name, change, types[1]))


def differences(a, b):
    return compare_tensors(Pair(open_model(a), open_model(b)), read_values=True)


def interleave(weights):
    """As llama.cpp's converter does for a Llama."""
    return weights.reshape(-1, 2, HEAD_ROWS // 2, weights.shape[-1]).swapaxes(1, 2).reshape(weights.shape)


def shuffle_within_heads(weights):
    order = np.random.default_rng(0).permutation(HEAD_ROWS)
    return weights.reshape(-1, HEAD_ROWS, weights.shape[-1])[:, order].reshape(weights.shape)


def assign(place, value):
    def change(weights):
        weights[place] = value(weights)
        return weights

    return change


def noise(weights):
    return np.random.default_rng(1).normal(0, weights.std(), weights.shape).astype(np.float32)


STEPS = {
    "interleaved": (K, interleave, records.Permuted(K, True, "b")),
    "shuffled": (Q, shuffle_within_heads, records.Permuted(Q, True, None)),
    "halves swapped": (Q, lambda w: np.roll(w, 128, axis=0), records.Permuted(Q)),
    "transposed": (Q, np.transpose, records.Transposed(Q)),
    "transposed under its old shape": (K, lambda w: w.T.reshape(w.shape), records.Transposed(K)),
    "empty expert": (UP, assign(2, lambda w: 0), records.ChangedExperts(UP, [2], "zero", "b", None)),
    "copied expert": (
        UP,
        assign(np.s_[:], lambda w: w[3]),
        records.ChangedExperts(UP, [0, 1, 2], "copy", "b", 3),
    ),
    "other expert": (
        UP,
        assign(1, lambda w: noise(w[1])),
        records.ChangedExperts(UP, [1], "other", None, None),
    ),
    "reversed experts": (
        UP,
        lambda w: w[::-1],
        records.ChangedExperts(UP, [0, 1, 2, 3], "moved", None, None),
    ),
    "empty tokens": (
        EMBEDDING,
        assign([1, 262], lambda w: 0),
        records.ChangedTokenRows(EMBEDDING, [1, 262], "zero", "b", None),
    ),
    "equal tokens": (
        EMBEDDING,
        assign([7, 9], lambda w: noise(w[0])),
        records.ChangedTokenRows(EMBEDDING, [7, 9], "copy", "b", 7),
    ),
}


@pytest.mark.parametrize("types", TYPES, ids="-".join)
@pytest.mark.parametrize("step", STEPS)
def test_a_step_is_recognized_in_any_types(converted, step, types):
    name, change, expected = STEPS[step]
    assert differences(*converted(name, change, types)).steps == [expected]


@pytest.mark.parametrize("types", TYPES, ids="-".join)
@pytest.mark.parametrize("factor", [2, -1, 0.7, 16])
def test_a_factor_is_found_and_is_neither_rounding_nor_flips(converted, factor, types):
    found = differences(*converted(Q, lambda w: w * factor, types))
    assert found.steps == [records.Rescaled(Q, pytest.approx(factor, rel=0.05))]
    assert found.flips == []


@pytest.mark.parametrize("types", [*TYPES, ("F16", "TQ2_0"), ("Q8_0", "MXFP4")], ids="-".join)
@pytest.mark.parametrize("name", [Q, UP, EMBEDDING])
def test_rounding_training_and_other_weights_are_no_step(converted, name, types):
    assert differences(*converted(name, np.asarray, types)).steps == []
    for change in (noise, lambda w: w + 0.3 * noise(w)):
        found = differences(*converted(name, change, types))
        assert found.steps == []
    assert differences(*converted(name, noise, types)).named("different") == [name]


@pytest.mark.parametrize("name", [UP, EMBEDDING])
def test_a_pass_through_fewer_bits_singles_out_no_expert_or_token(converted, name):
    def through_q4_0(weights):
        coarse = gguf.GGMLQuantizationType.Q4_0
        weights[:2] = gguf.dequantize(gguf.quantize(weights[:2], coarse), coarse)
        return weights

    assert differences(*converted(name, through_q4_0, ("F16", "Q8_0"))).named("retyped") == [name]


def test_a_matrix_that_was_transposed_with_its_shape_is_named(converted):
    found = differences(*converted(K, np.transpose, ("F16", "Q4_0")))
    assert (found.steps, found.named("reshaped")) == ([records.Transposed(K)], [])


@pytest.mark.parametrize("name", [Q, UP])
def test_a_tensor_filled_with_one_value_is_neither_shifted_nor_copied(converted, name):
    found = differences(*converted(name, lambda w: np.full_like(w, 60), ("Q8_0", "Q8_0")))
    assert (found.steps, found.named("different")) == ([], [name])


def test_repeated_rows_are_no_permutation(converted):
    found = differences(*converted(K, lambda w: np.repeat(w[::2], 2, axis=0), ("Q8_0", "Q8_0")))
    assert (found.steps, found.named("different")) == ([], [K])


def test_light_training_of_a_few_weights_is_not_damage(converted):
    def train(weights):
        return weights + 0.05 * noise(weights) * (np.random.default_rng(2).random(weights.shape) < 0.1)

    assert [cause.kind for cause in diff(*converted(Q, train, ("BF16", "BF16"))).causes] == [
        "different_weights"
    ]


@pytest.mark.parametrize(
    ("name", "start", "n_bytes"), [(UP, 4096, 16384), (EMBEDDING, 4096, 16384), (EMBEDDING, 10, 2710)]
)
def test_a_hole_in_a_download_is_no_empty_expert_or_token(converted, name, start, n_bytes):
    a, b = converted(name, lambda w: w, ("Q8_0", "Q8_0"))
    with b.open("r+b") as file:
        file.seek(open_model(b).by_name[name].byte_offset + start)
        file.write(bytes(n_bytes))
    (cause,) = diff(a, b).causes
    assert (cause.kind, cause.evidence.zeroed) == ("unexplained", {name: "B"})


@pytest.mark.parametrize(
    ("step", "kind", "words"),
    [
        ("interleaved", "row_order", f"In {K}, the rows are permuted within each head: B interleaves"),
        ("transposed", "transposed", f"In {Q}, B holds A's weights transposed."),
        ("empty expert", "experts", f"In {UP}, B has only zeros for expert 2."),
        ("copied expert", "experts", "B has copies of expert 3 for expert 0, expert 1, expert 2."),
        ("empty tokens", "token_rows", "B has only zeros for tokens 1 '<1>', 262 '<262>'."),
    ],
)
def test_a_step_is_the_only_cause_and_is_told_from_either_side(converted, step, kind, words):
    name, change, _ = STEPS[step]
    a, b = converted(name, change, ("Q4_0", "Q4_0"))
    (cause,), (back,) = diff(a, b).causes, diff(b, a).causes
    assert (cause.kind, back.kind, cause.evidence.tensors) == (kind, kind, [name])
    assert words in cause.message
    assert kind == "transposed" or words.replace("B ", "A ") in back.message


def edited(source, out, name, change, **options):
    return rewrite(source, out, tensors=lambda t: t | {name: (change(t[name][0]), t[name][1])}, **options)


@pytest.mark.parametrize(("offset", "words"), [(1, "plus 1."), (-1, "minus 1."), (0.25, "plus 0.25.")])
def test_a_shifted_norm_is_named_with_its_offset(source, tmp_path, offset, words):
    (cause,) = diff(source, edited(source, tmp_path / "b.gguf", NORM, lambda w: w + offset)).causes
    assert (cause.kind, cause.evidence.tensors) == ("shifted", [NORM])
    assert words in cause.message


def test_a_permuted_vector_is_named_and_another_one_is_not(source, tmp_path):
    rolled = edited(source, tmp_path / "r.gguf", NORM, lambda w: np.roll(w, 5))
    other = edited(source, tmp_path / "o.gguf", NORM, lambda w: 1 + noise(w))
    assert (differences(source, rolled).steps, differences(source, other).steps) == (
        [records.Permuted(NORM)],
        [],
    )


@pytest.mark.parametrize(
    ("narrowed", "words"), [(np.inf, "became infinite"), (65504, "got clipped to the limit")]
)
def test_an_overflow_is_named_with_the_weight_that_was_lost(source, tmp_path, narrowed, words):
    wide = requantize(
        source, tmp_path / "a.gguf", "BF16", only=[Q], edit={Q: assign((200, 7), lambda w: 2**17)}
    )
    narrow = edited(source, tmp_path / "b.gguf", Q, assign((200, 7), lambda w: narrowed))
    cause = diff(wide, narrow).causes[0]
    assert cause.kind == "overflow"
    assert f"In {Q}, 1 weight {words} in B, where the other file has up to 131,072." in cause.message


@pytest.mark.parametrize("upload", [{"seed": 1}, {"quant": "Q8_0"}])
def test_a_shard_from_another_upload_is_named(tiny, tmp_path, upload):
    for folder in "abx":
        (tmp_path / folder).mkdir()
    a, b = (build_model(tmp_path / folder / "m.gguf", shard_tensors=10) for folder in "ab")
    foreign = open_model(build_model(tmp_path / "x" / "m.gguf", shard_tensors=10, **upload)).paths[1]
    shutil.copy(foreign, tmp_path / "b")
    for reference, sides in ((a, ["a", "b"]), (tiny, ["b"])):
        causes = {cause.kind: cause for cause in diff(reference, b).causes}
        assert "different_weights" not in causes
        assert causes["foreign_shard"].evidence.sides == sides
        assert "shard 2 (m-00002-of-00002.gguf)" in causes["foreign_shard"].message


def test_a_set_that_differs_in_every_shard_or_in_one_tensor_has_no_foreign_shard(tiny, tmp_path):
    other = build_model(tmp_path / "other.gguf", shard_tensors=10, seed=1)
    one = edited(tiny, tmp_path / "one.gguf", "blk.1.ffn_up.weight", np.zeros_like, shard_tensors=10)
    assert [cause.kind for cause in diff(tiny, other).causes] == ["different_weights", "order_or_alignment"]
    assert [cause.kind for cause in diff(tiny, one).causes] == ["unexplained", "order_or_alignment"]


@pytest.mark.real
def test_rows_of_a_real_model_are_found_through_quantizing(real, tmp_path):
    """Trained rows differ widely in size, which random ones don't."""
    kept = ("blk.0.attn_q.weight", "blk.0.attn_k.weight", "blk.29.attn_q.weight", "blk.29.attn_k.weight")

    def cut(name, change):
        def keep(tensors):
            return {key: (change(tensors[key][0]), tensors[key][1]) for key in kept}

        keys = dict.fromkeys(f"tokenizer.ggml.{key}" for key in ("tokens", "merges", "token_type"))
        return rewrite(real("smollm2-135m", name), tmp_path / f"{name}.gguf", tensors=keep, keys=keys)

    steps = differences(cut("F16", np.asarray), cut("Q4_0", interleave)).steps
    assert steps == [records.Permuted(name, True, "b") for name in kept]
