"""Edited keys: told from flipped bits, with their tokens named and what llama.cpp makes of them."""

import struct

import gguf
import numpy as np
import pytest

from faultscope.compare.diff import diff
from faultscope.layout.container import open_model
from tests.support.ggufs import Raw, flipped, gguf_bytes
from tests.support.models import build_model
from tests.support.rewrite import rewrite

TYPES = "tokenizer.ggml.token_type"


@pytest.fixture
def compared(tmp_path, monkeypatch):
    """Two files that differ in one value. They are no models, so llama.cpp isn't asked about them."""
    monkeypatch.setattr("faultscope.compare.diff.header_findings", lambda model: [])

    def compare(key, old, new, *, padding="", tensor_bits=()):
        paths = tmp_path / "a.gguf", tmp_path / "b.gguf"
        for path, value in zip(paths, (old, new), strict=True):
            keys = {
                "pad": padding,
                "tokenizer.ggml.tokens": [f"<{index}>" for index in range(16)],
                key: value,
            }
            path.write_bytes(gguf_bytes(keys, [Raw("t", (4096,), 0, struct.pack("<f", 1) * 4096)]))
        start = 8 * open_model(paths[1]).tensors[0].byte_offset
        paths[1].write_bytes(flipped(paths[1].read_bytes(), *(start + bit for bit in tensor_bits)))
        return diff(*paths)

    return compare


@pytest.mark.parametrize("padding", ["", "x", "xx", "xxx"])
@pytest.mark.parametrize(
    ("key", "old", "new", "kind"),
    [
        ("x.context_length", 32768, 131072, "metadata"),
        ("x.context_length", 256, 1 << 24, "metadata"),
        ("x.block_count", 2, 3, "metadata"),
        ("x.attention.sliding_window", 0, 4096, "metadata"),
        ("x.rope.scaling.factor", 2.0, 4.0, "metadata"),
        ("general.name", "model-v1", "model-v3", "metadata"),
        ("tokenizer.ggml.add_bos_token", True, False, "tokenizer"),
        ("tokenizer.ggml.eos_token_id", 1, 9, "tokenizer"),
        (TYPES, [1, 3, 3, 1], [1, 1, 1, 3], "tokenizer"),
        (TYPES, [1, 3, 3, 1], [1, 4, 3, 1], "tokenizer"),
    ],
)
def test_a_plausible_value_is_an_edit_at_any_alignment(compared, key, old, new, kind, padding):
    result = compared(key, old, new, padding=padding)
    assert ([cause.kind for cause in result.causes], result.flipped_bits) == ([kind], [])


@pytest.mark.parametrize(
    ("key", "old", "new"),
    [
        ("x.context_length", 4096, 4096 + (1 << 30)),
        ("x.rope.freq_base", 10000.0, 10000.0 + 2**-10),
        ("x.rope.freq_base", 10000.0, -10000.0),
        ("general.name", b"tiny", b"t\xe9ny"),
        ("tokenizer.ggml.eos_token_id", 1, 17),
        (TYPES, [1, 3], [1, 3 + 64]),
        ("tokenizer.ggml.merges", ["a b"], ["a c"]),
    ],
)
def test_a_value_that_nobody_would_choose_is_a_flip(compared, key, old, new):
    result = compared(key, old, new)
    assert [flip.site.key for flip in result.flips] == [key]
    assert "bit_flips" in [cause.kind for cause in result.causes]


def test_an_edit_beside_a_flip_is_told_from_it_and_says_that_it_lies_one_bit_away(compared):
    result = compared("x.block_count", 2, 3, tensor_bits=[100])
    flips, keys = result.causes
    assert (flips.evidence.count, result.flips[0].site.tensor) == (1, "t")
    assert f"(2 in A, 3 in B; one bit apart, at address {result.metadata[0].bit})" in keys.message


def test_tokens_and_types_are_named(compared):
    message = compared(TYPES, [1, 1, 3], [1, 1, 1]).causes[0].message
    assert "token 2 '<2>' is CONTROL in A and NORMAL in B" in message
    assert "(1 '<1>' in A, 9 '<9>' in B" in compared("tokenizer.ggml.eos_token_id", 1, 9).causes[0].message


def test_an_inserted_token_is_not_buried_by_those_that_it_moves(compared):
    texts = [f"w{index}" for index in range(2000)]
    result = compared("tokenizer.ggml.tokens", texts, [*texts[1:1500], "w0", "<new>", *texts[1500:]])
    assert (
        "2,000 items in A and 2,001 in B, item 1500 is 'w1500' in A and '<new>' in B"
        in result.causes[0].message
    )


def test_for_an_absent_key_llama_cpps_own_value_is_given(tiny, tmp_path):
    keys = {
        "llama.rope.freq_base": 5e5,
        "tokenizer.ggml.add_bos_token": False,
        "tokenizer.ggml.eos_token_id": 1,
    }
    result = diff(build_model(tmp_path / "a.gguf", metadata=keys | {"llama.attention.key_length": 32}), tiny)
    assert {change.key: change.assumed for change in result.metadata} == {
        "llama.rope.freq_base": "10000.0",
        "llama.attention.key_length": "32",
        "tokenizer.ggml.add_bos_token": "True",
        "tokenizer.ggml.eos_token_id": "2 '</s>'",
    }
    assert "(only in A, as 500000; for B llama.cpp assumes 10000.0)" in result.causes[-1].message


def test_what_an_edit_breaks_is_told_for_the_file_that_it_breaks(cli, tiny, tmp_path):
    broken = build_model(tmp_path / "b.gguf")
    gguf.GGUFReader(broken, "r+").fields["llama.attention.head_count_kv"].parts[-1][0] = 1
    result = cli("diff", broken, tiny, "--json").json
    assert [cause["evidence"]["keys"] for cause in result["causes"]] == [["llama.attention.head_count_kv"]]
    (consequence,) = result["consequences"]
    assert consequence["side"] == "a"
    assert "attn_k" in consequence["message"]


@pytest.mark.parametrize(
    ("fail_on", "failed"),
    [("tokenizer,bit_flips", []), ("tokenizer, Metadata", ["metadata"]), ("different_weights", ["shifted"])],
)
def test_a_gate_fails_only_on_its_kinds(cli, tiny, tmp_path, fail_on, failed):
    def shift(tensors):
        tensors["output_norm.weight"][0][:] += 1
        return tensors

    other = rewrite(tiny, tmp_path / "b.gguf", keys={"general.name": "theirs"}, tensors=shift)
    ran = cli("diff", tiny, other, "--fail-on", fail_on, "--json")
    assert (ran.status, ran.json["failed"], ran.json["same"]) == (int(bool(failed)), failed, False)
    assert cli("diff", tiny, other, "--fail-on", fail_on).out.startswith("FAILS on" if failed else "passes")


def test_a_damaged_file_fails_any_gate(tiny, tmp_path):
    for damaged, kind in (
        (tiny.read_bytes()[:-100], "unexplained"),
        (flipped(tiny.read_bytes(), 0), "bit_flips"),
    ):
        (tmp_path / "b.gguf").write_bytes(damaged)
        assert diff(tiny, tmp_path / "b.gguf", fail_on=["tokenizer"]).failed == [kind]


@pytest.mark.parametrize(
    ("name", "weights", "kind"),
    [("blk.1.ffn_up.weight", np.zeros_like, "unexplained"), ("output.weight", np.flipud, "head_tying")],
)
def test_a_gate_on_the_weights_stops_a_zeroed_tensor_and_another_head(tiny, tmp_path, name, weights, kind):
    def change(tensors):
        data, stored = tensors.get(name, tensors["token_embd.weight"])
        return tensors | {name: (weights(data).copy(), stored)}

    other = rewrite(tiny, tmp_path / "b.gguf", tensors=change)
    assert diff(tiny, other, fail_on="different_weights").failed == [kind]
    assert diff(tiny, other, fail_on="tokenizer").failed == []


def test_a_gate_on_headers_says_that_it_saw_no_weights(tiny):
    (note,) = diff(tiny, tiny, layout_only=True, fail_on="different_weights").notes
    assert "not their weights" in note


@pytest.mark.parametrize(("after", "kind"), [(b"", "metadata"), (b".context_length", "bit_flips")])
def test_a_rename_by_one_bit_is_an_edit_in_every_key_and_a_flip_in_one(tmp_path, after, kind):
    a, b = build_model(tmp_path / "a.gguf", arch="qwen2"), tmp_path / "b.gguf"
    b.write_bytes(a.read_bytes().replace(b"qwen2" + after, b"qwen3" + after))
    assert [cause.kind for cause in diff(a, b).causes] == [kind]


def test_many_edits_in_one_key_make_no_flip_of_an_edit_in_another(tmp_path, monkeypatch):
    monkeypatch.setattr("faultscope.compare.diff.header_findings", lambda model: [])
    paths = tmp_path / "a.gguf", tmp_path / "b.gguf"
    for path, token_type, eos in zip(paths, (3, 1), (1, 9), strict=True):
        tokens = [f"<{index}>" for index in range(256)]
        keys = {
            "tokenizer.ggml.tokens": tokens,
            TYPES: [token_type] * 256,
            "tokenizer.ggml.eos_token_id": eos,
        }
        path.write_bytes(gguf_bytes(keys, [Raw("t", (64,), 0, bytes(256))]))
    assert [cause.kind for cause in diff(*paths).causes] == ["tokenizer"]
