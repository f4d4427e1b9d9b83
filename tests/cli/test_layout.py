"""`inspect` and `locate` on the kinds of file that people have under a GGUF name."""

import gzip
import json
import os
import struct
import subprocess
import sys

import pytest

from tests.support.ggufs import Raw, flipped, gguf_bytes

KEYS = {
    "general.architecture": "llama",
    "general.file_type": 2,
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": ["one", "two"],
    "tokenizer.ggml.scores": [0.0, 1.0],
}
EMBEDDING = Raw("token_embd.weight", (32, 2), 8, b"\1" * 68)
MATRIX = Raw("blk.0.ffn_up.weight", (64, 4), 2, b"\2" * 144)
NORM = Raw("output_norm.weight", (3,), 0, struct.pack("<3f", 1, float("nan"), 1))
TENSORS = [EMBEDDING, MATRIX, NORM]
USUAL = {"Q8_0": 1, "Q4_0": 1, "F32": 1}, 224
CLEAN = gguf_bytes(KEYS, TENSORS)


def with_keys(changes):
    return gguf_bytes({key: value for key, value in (KEYS | changes).items() if value is not None}, TENSORS)


def with_matrix(**changes):
    return gguf_bytes(KEYS, [EMBEDDING, MATRIX._replace(**changes), NORM])


def shard(index, tensors):
    keys = {"split.no": index, "split.count": 2, "split.tensors.count": 3}
    return gguf_bytes(keys if index else KEYS | keys, tensors)


def saved(folder, content):
    """One file's bytes, or several by name. The first is the one that a user would pass."""
    named = content if isinstance(content, dict) else {"model.gguf": content}
    for name, data in named.items():
        (folder / name).write_bytes(data)
    return folder / next(iter(named))


SET = {"m-00001-of-00002.gguf": shard(0, []), "m-00002-of-00002.gguf": shard(1, TENSORS)}
NORM_ONLY = {"F32": 1}, 12
OPENS = {
    "plain": (CLEAN, USUAL, None),
    "version 2": (gguf_bytes(KEYS, TENSORS, version=2), USUAL, None),
    "big-endian": (gguf_bytes(KEYS, TENSORS, order=">"), USUAL, "big-endian"),
    "aligned to pages": (gguf_bytes(KEYS, TENSORS, alignment=4096), USUAL, None),
    "no final padding": (CLEAN[:-20], USUAL, None),
    "no extension": ({"sha256-00ff": CLEAN}, USUAL, None),
    "raw byte tokens": (with_keys({"tokenizer.ggml.tokens": [b"\xe2\x96", b"\0"]}), USUAL, "UTF-8"),
    "empty array": (with_keys({"tags": []}), USUAL, None),
    "nested array": (with_keys({"groups": [[1, 2], [3]]}), USUAL, "nested"),
    "wrong label": (with_keys({"general.file_type": 1}), USUAL, "label"),
    "shape fallback": (with_keys({"general.file_type": 15}), USUAL, "fell back"),
    "no label": (with_keys({"general.file_type": None}), USUAL, None),
    "merged set": (with_keys({"split.no": 0, "split.count": 0}), USUAL, None),
    "set with a bare first shard": (SET, USUAL, None),
    "type newer than the gguf package": (
        gguf_bytes(KEYS, [EMBEDDING._replace(shape=(64, 2), type_id=42, data=bytes(36))]),
        ({"Q2_0": 1}, 36),
        None,
    ),
    "removed type": (with_matrix(type_id=31), ({"Q8_0": 1, "Q4_0_4_4": 1, "F32": 1}, 240), "removed"),
    "fork's type": (with_matrix(type_id=36), ({"Q8_0": 1, "TYPE_36": 1, "F32": 1}, 240), "fork"),
    "vocabulary": (gguf_bytes(KEYS), ({}, 0), "vocabulary"),
    "projector": (gguf_bytes({"general.architecture": "clip"}, [NORM]), NORM_ONLY, "projector"),
    "adapter": (with_keys({"general.type": "adapter"}), USUAL, "adapter"),
    "importance matrix": (gguf_bytes({"general.type": "imatrix"}, [NORM]), NORM_ONLY, "importance matrix"),
    "diffusion model": (
        gguf_bytes({}, [Raw("w" * 90, (2, 1, 2, 1, 3), 30, bytes(24)), Raw("none", (0,), 0, b""), NORM]),
        ({"BF16": 1, "F32": 2}, 36),
        "no architecture",
    ),
}
DAMAGED = {
    "cut in the data": (CLEAN[:-100], "truncated: blk.0.ffn_up.weight"),
    "first piece": ({"m.gguf.part1of2": CLEAN[:-100]}, "Join the pieces"),
    "resumed from the start": (CLEAN[:-100] + CLEAN, "extra trailing"),
    "shards glued": (b"".join(SET.values()), "concatenated"),
    "shard missing": (dict(list(SET.items())[:1]), "00002-of-00002.gguf is missing"),
    "repeated key": (gguf_bytes([*KEYS.items(), ("general.file_type", 2)], TENSORS), "duplicate key"),
    "repeated tensor": (with_matrix(name=NORM.name), "duplicate tensor"),
    "overlap": (with_matrix(data=bytes(100)), "overlap"),
    "misaligned": (with_matrix(offset=100), "alignment"),
    "ragged rows": (with_matrix(shape=(16, 16)), "don't divide"),
}
HEADER = json.dumps({"weight": {"dtype": "F32"}}).encode()
REFUSED = {
    "empty": (b"", "empty"),
    "LFS pointer": (b"version lfs/spec/v1\noid sha256:00ff\nsize 91\n", "LFS pointer"),
    "web page": (b"\xef\xbb\xbf\n<!DOCTYPE html><title>Model</title>", "web page"),
    "other text": (b"Entry not found\nTry again", "'Entry not found'"),
    "safetensors": (struct.pack("<Q", len(HEADER)) + HEADER, "safetensors"),
    "archive": (gzip.compress(CLEAN), "gzip"),
    "GGJT": (b"tjgg\3\0\0\0", "GGJT"),
    "version 1": (gguf_bytes(version=1), "version 1"),
    "future version": (gguf_bytes(version=4), "version 4"),
    "zeroed header": (bytes(300) + CLEAN[300:], "zeros"),
    "later piece": ({"m.gguf.part2of2": CLEAN[-100:]}, "later piece"),
    "cut in the tokens": (CLEAN[: CLEAN.index(b"two")], "truncated"),
    "flip in the magic": (flipped(CLEAN, 9), "magic"),
    "flip in a count": (flipped(CLEAN, 8 * (CLEAN.index(b"scores") + 18)), "tokenizer.ggml.scores"),
    "alignment of zero": (with_keys({"general.alignment": 0}), "general.alignment"),
}


@pytest.mark.parametrize("kind", OPENS)
@pytest.mark.fast
def test_a_sound_file_opens(kind, cli, tmp_path):
    content, (types, tensor_bytes), note = OPENS[kind]
    path = saved(tmp_path, content)
    ran = cli("inspect", path, "--json")
    assert (ran.status, ran.json["types"], ran.json["tensor_bytes"]) == (0, types, tensor_bytes)
    assert ran.json["tensor_count"] == sum(types.values())
    assert sum(ran.json["bits"].values()) == 8 * sum(file.stat().st_size for file in tmp_path.iterdir())
    assert note in ran.json["notes"][0] if note else not ran.json["notes"]
    shown = cli("inspect", path, "--tensors").out
    assert all(text in shown for text in (*types, *ran.json["notes"]))


@pytest.mark.parametrize("kind", DAMAGED)
def test_a_damaged_file_shows_what_it_can(kind, cli, tmp_path):
    content, words = DAMAGED[kind]
    ran = cli("inspect", saved(tmp_path, content))
    assert ran.status == 1 and words in ran.out and "bit class" in ran.out


@pytest.mark.parametrize("kind", REFUSED)
def test_any_other_file_is_named_for_what_it_is(kind, cli, tmp_path):
    content, words = REFUSED[kind]
    path = saved(tmp_path, content)
    for ran in (cli("inspect", path, "--json"), cli("locate", path, "--bit", 0)):
        assert (ran.status, ran.out) == (2, "")
        assert words in ran.err.partition(str(path))[2]


@pytest.mark.posix
@pytest.mark.parametrize(
    ("name", "words"),
    [("absent", "No such file"), ("~nobody-at-all", "No such file"), (".", "folder"), ("pipe", "pipe")],
)
def test_a_path_that_is_no_file_is_refused_without_waiting(name, words, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkfifo("pipe")
    ran = cli("inspect", name)
    assert ran.status == 2 and words in ran.err


@pytest.mark.fast
def test_locate_names_a_bit_and_refuses_one_outside_the_file(cli, tmp_path):
    path = saved(tmp_path, CLEAN)
    byte = CLEAN.index(MATRIX.data) + 3 * 18 + 1
    site = cli("locate", path, "--bit", f"{byte:#x}:6", "--json").json
    expected = {"region": "tensor", "tensor": MATRIX.name, "role": "ffn_up", "block": 3, "field": "d"}
    assert site.items() >= (expected | {"bit_class": "scale_exponent", "weights_reached": 32}).items()
    assert "scale d, exponent bit 4" in cli("locate", path, "--bit", 8 * byte + 6).out
    assert cli("locate", path, "--bit", f"{CLEAN.index(NORM.data) + 4}:0", "--json").json["value"] is None
    beyond = cli("locate", path, "--bit", 8 * len(CLEAN))
    assert beyond.status == 2 and f"0 to {8 * len(CLEAN) - 1:,}" in beyond.err


def test_names_stay_text_in_the_terminal(cli, tmp_path):
    name = "[red]x\x1b]0;title\x07\r\n\u202e\x9b"
    data = gguf_bytes([("general.architecture", name), (name, 1), (name, 1)], [NORM._replace(name=name)])
    path = saved(tmp_path, {os.fsdecode(b"\x1b[2J\xff.gguf"): data})
    for ran in (
        cli("inspect", path, "--tensors"),
        cli("locate", path, "--bit", 8 * data.index(NORM.data)),
        cli("inspect", saved(tmp_path, name.encode())),
    ):
        shown = ran.out + ran.err
        assert r"[red]x\x1b]0;title\x07" in shown and shown.replace("\n", "").isprintable()
    assert cli("inspect", path, "--json").json["architecture"] == name


def test_header_commands_load_no_heavy_library(tiny):
    script = (
        "import sys; from faultscope.cli.main import main\n"
        "for command in (['inspect'], ['locate', '--bit=9']):\n"
        "    main([*command, sys.argv[1]], standalone_mode=False)\n"
        "print(*sys.modules, file=sys.stderr)"
    )
    ran = subprocess.run([sys.executable, "-c", script, tiny], capture_output=True, text=True, check=True)
    heavy = {"gguf", "scipy", "matplotlib", "jinja2", "huggingface_hub", "dask", "requests"}
    heavy.add("faultscope.llamacpp.bindings")
    assert "labelled Q4_0" in ran.stdout and not heavy & set(ran.stderr.split())


@pytest.mark.parametrize(("offsets", "noted"), [((0, 32), False), ((32, 0), True)])
def test_tensors_that_llama_cpp_would_not_find_in_place_are_noted(cli, tmp_path, offsets, noted):
    tensors = [Raw(name, (8,), 0, bytes(32), offset) for name, offset in zip("ab", offsets, strict=True)]
    (tmp_path / "m").write_bytes(gguf_bytes({"general.architecture": "llama"}, tensors))
    ran = cli("inspect", tmp_path / "m")
    assert (ran.status, "another order" in ran.out) == (0, noted)
