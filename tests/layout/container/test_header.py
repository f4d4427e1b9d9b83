"""Any bytes give a model or a format error, and sound files read as the gguf package reads them."""

import struct
import sys
import tracemalloc
from dataclasses import dataclass

import gguf
import numpy as np
import pytest
from gguf.scripts import gguf_convert_endian
from hypothesis import given, settings, strategies as st

from faultscope.base.errors import FormatError
from faultscope.layout.bitmap import BitMap, regions
from faultscope.layout.bitmap.summary import summarize
from faultscope.layout.container import Array, cursor, header, load_model, open_model, read_array
from faultscope.report.jsonout import to_json
from faultscope.report.layout import site_lines, summary_lines
from tests.support.ggufs import Raw, flipped, gguf_bytes
from tests.support.models import build_model


@dataclass(frozen=True)
class InMemory:
    """A file's first bytes. Zeros follow them up to `n_bytes`."""

    data: bytes
    n_bytes: int
    name = file_name = "model.gguf"
    path = None

    def read(self, byte_offset, n_bytes):
        n_bytes = max(min(n_bytes, self.n_bytes - byte_offset), 0)
        return self.data[byte_offset : byte_offset + n_bytes].ljust(n_bytes, b"\0")

    def sibling(self, file_name):
        return None


def parse(data, n_bytes=None):
    return load_model(InMemory(data, n_bytes or len(data)))


METADATA = {
    "general.architecture": "llama",
    "general.file_type": 15,
    "llama.expert_count": 2,
    "llama.expert_used_count": 1,
    "tokenizer.ggml.tokens": ["a", b"\xff", ""],
    "nested": [[1, 2], [3]],
    "split.count": 1,
}
TENSORS = [
    Raw("token_embd.weight", (32, 2), 8, bytes(68)),
    Raw("blk.0.ffn_up_exps.weight", (32, 1, 2), 2, bytes(36)),
    Raw("blk.0.fork.weight", (7, 3), 99, bytes(9)),
    Raw("scalar", (), 0, bytes(4)),
]
SMALL = gguf_bytes(METADATA, TENSORS)


def survives(data):
    try:
        model = parse(data)
    except FormatError as error:
        assert str(error).startswith("model.gguf ")
        return False
    spans = regions(model)
    assert [0, *(span.end for span in spans)] == [*(span.start for span in spans), len(data)]
    summary, bitmap = summarize(model), BitMap(model)
    assert sum(summary.bits.values()) == 8 * len(data)
    assert to_json(summary) and list(summary_lines(summary, tensors=True))
    for span in spans:
        assert list(site_lines(bitmap.locate(8 * span.end - 1, with_value=True)))
    return True


def test_a_flip_or_a_cut_at_any_byte_of_a_header_gives_a_model_or_a_format_error():
    end = parse(SMALL).shards[0].table_end
    opened = [survives(flipped(SMALL, bit)) for bit in range(0, 8 * end, 5)]
    assert any(opened) and not all(opened)
    assert [survives(SMALL[:length]) for length in range(len(SMALL))] == [n >= end for n in range(len(SMALL))]


edges = st.sampled_from([0, 1, 9, 2**31, 2**32 - 1, 2**63, 2**64 - 1])
edits = st.tuples(st.integers(0, len(SMALL)), st.binary(max_size=8) | edges.map(struct.Struct("Q").pack))


@settings(max_examples=300)
@given(st.lists(edits, max_size=4), st.booleans(), st.sampled_from("<>"))
def test_any_edits_give_a_model_or_a_format_error(changes, insert, order):
    data = gguf_bytes(METADATA, TENSORS, order=order)
    for at, new in changes:
        data = data[:at] + new + data[at + (0 if insert else len(new)) :]
    assert survives(data) or changes


@settings(max_examples=200)
@given(st.sampled_from([b"", b"GGUF", SMALL[:8], SMALL[:24]]), st.binary(max_size=80))
def test_arbitrary_bytes_give_a_model_or_a_format_error(start, rest):
    assert not survives(start + rest) or (start + rest).startswith(b"GGUF")


tensors = st.builds(
    Raw,
    st.sampled_from([tensor.name for tensor in TENSORS]) | st.binary(max_size=6),
    st.lists(st.sampled_from([0, 1, 3, 32, 256, 2**19]), max_size=3).map(tuple),
    st.integers(0, 45),
    st.binary(max_size=300),
    st.none() | st.integers(0, 400) | edges,
)


@settings(max_examples=200)
@given(st.lists(tensors, max_size=4), st.sampled_from([1, 3, 32, 64]), st.sampled_from("<>"))
def test_any_tensor_table_is_tiled(table, alignment, order):
    assert survives(gguf_bytes(METADATA, table, alignment=alignment, order=order))


def test_a_sound_file_reads_as_in_the_gguf_package(tiny):
    model, reader = open_model(tiny), gguf.GGUFReader(tiny)
    assert [(t.name, t.type.id, list(t.shape), t.byte_offset, t.n_bytes) for t in model.tensors] == [
        (t.name, t.tensor_type, t.shape.tolist(), t.data_offset, t.n_bytes) for t in reader.tensors
    ]
    assert list(model.metadata) == list(reader.fields)[3:]
    for key, entry in model.metadata.items():
        value = entry.value
        if isinstance(value, Array):
            value = [item.decode() if isinstance(item, bytes) else item for item in read_array(model, entry)]
        assert (value, entry.start) == (reader.fields[key].contents(), reader.fields[key].offset)


@pytest.mark.parametrize(("quant", "head_quant"), [("Q4_0", "Q8_0"), ("Q4_K", "Q6_K"), ("MXFP4", "F16")])
def test_a_file_swapped_by_the_gguf_package_holds_the_same_blocks(quant, head_quant, tmp_path, monkeypatch):
    recipe = {"quant": quant, "head_quant": head_quant, "width": 256, "ffn": 256, "layers": 1}
    little, big = (build_model(tmp_path / name, **recipe) for name in ("little", "big"))
    monkeypatch.setattr(sys, "argv", ["convert", str(big), "big"])
    monkeypatch.setattr("builtins.input", lambda prompt: "YES")
    gguf_convert_endian.main()
    little, big = open_model(little), open_model(big)
    assert big.big_endian and big.metadata == little.metadata
    for ours, theirs in zip(big.tensors, little.tensors, strict=True):
        np.testing.assert_array_equal(big.read_blocks(ours), little.read_blocks(theirs))


@pytest.mark.parametrize("window_bytes", [1, 8, 9, 23, 64])
def test_strings_read_alike_wherever_the_window_ends(window_bytes, monkeypatch):
    monkeypatch.setattr(cursor, "_WINDOW_BYTES", window_bytes)
    words = [bytes([length]) * length for length in range(40)]
    model = parse(gguf_bytes({"words": words, "nested": [["x"], ["y", ""]], "after": 7}))
    assert read_array(model, model.metadata["words"]) == words
    assert read_array(model, model.metadata["nested"]) == [[b"x"], [b"y", b""]]
    assert model.get("after") == 7


def start(n_tensors=0, n_keys=0):
    return b"GGUF" + struct.pack("<IQQ", 3, n_tensors, n_keys)


def key(value_type, *fields):
    return struct.pack("<Q", 1) + b"k" + struct.pack("<I", value_type) + b"".join(fields)


def array(item_type, count):
    return struct.pack("<IQ", item_type, count)


def u64(*numbers):
    return struct.pack(f"<{len(numbers)}Q", *numbers)


PAST_A_LIMIT = {
    "keys": (header.MAX_KEYS, start(0, header.MAX_KEYS + 1)),
    "tensors": (header.MAX_TENSORS, start(header.MAX_TENSORS + 1)),
    "key name": (header.MAX_NAME_BYTES, start(0, 1) + u64(header.MAX_NAME_BYTES + 1)),
    "tensor name": (header.MAX_NAME_BYTES, start(1) + u64(header.MAX_NAME_BYTES + 1)),
    "string": (header.MAX_STRING_BYTES, start(0, 1) + key(8, u64(header.MAX_STRING_BYTES + 1))),
    "token": (header.MAX_STRING_BYTES, start(0, 1) + key(9, array(8, 1), u64(header.MAX_STRING_BYTES + 1))),
    "items": (header.MAX_ARRAY_ITEMS, start(0, 1) + key(9, array(0, header.MAX_ARRAY_ITEMS + 1))),
    "strings": (header.MAX_STRINGS, start(0, 1) + key(9, array(8, header.MAX_STRINGS + 1))),
    "arrays": (header.MAX_NESTED_ARRAYS, start(0, 1) + key(9, array(9, header.MAX_NESTED_ARRAYS + 1))),
    "nesting": (header.MAX_NESTING, start(0, 1) + key(9, array(9, 1) * 5000)),
    "dimensions": (header.MAX_DIMENSIONS, start(1) + u64(0) + struct.pack("<I", header.MAX_DIMENSIONS + 1)),
    "weights": (header.MAX_WEIGHTS, start(1) + u64(0) + struct.pack("<I", 2) + u64(2**40, 2**40)),
}


@pytest.mark.parametrize("what", PAST_A_LIMIT)
def test_a_claim_past_a_limit_is_refused_by_that_limit_in_little_memory(what):
    limit, data = PAST_A_LIMIT[what]
    tracemalloc.start()
    try:
        with pytest.raises(FormatError, match=rf"limit.* {limit:,}\b"):
            parse(data, 1 << 40)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()


def test_a_header_has_a_limit_of_its_own(monkeypatch):
    monkeypatch.setattr(cursor, "MAX_HEADER_BYTES", 100)
    with pytest.raises(FormatError, match="limit of 100 bytes"):
        parse(SMALL)


def test_a_terabyte_of_tensors_is_summarized_without_reading_it():
    data = gguf_bytes({}, [Raw("huge", (2**20, 2**21), 2, b"")])
    summary = summarize(parse(data, len(data) + 18 * 2**36))
    assert not summary.problems
    assert (summary.bits["scale_exponent"], summary.bits["payload"]) == (5 * 2**36, 128 * 2**36)


@pytest.mark.parametrize(
    "as_text",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: data.replace(b"\r\n", b"\n"),
        lambda data: data.decode(errors="replace").encode(),
    ],
)
@pytest.mark.parametrize("name", ["a", "ten_letter"])
def test_a_transfer_in_text_mode_is_named(tmp_path, as_text, name):
    data = gguf_bytes({}, [Raw(name, (1 << 22,), 24, np.random.default_rng(0).bytes(1 << 22))])
    (tmp_path / "sent.gguf").write_bytes(as_text(data))
    with pytest.raises(FormatError, match="text mode"):
        open_model(tmp_path / "sent.gguf").require_sound()
    (tmp_path / "cut.gguf").write_bytes(data[:-64])
    assert [problem.kind for problem in open_model(tmp_path / "cut.gguf").problems] == ["truncated"]


@pytest.mark.parametrize(("index", "bytes_from_entry_end"), [(0, 4), (1, 4), (2, 4), (1, 18)])
def test_an_offset_or_a_size_that_leads_past_the_end_is_no_truncation(tmp_path, index, bytes_from_entry_end):
    data = bytearray(gguf_bytes({}, [Raw(name, (10,), 0, bytes(40)) for name in "abc"]))
    data[parse(bytes(data)).tensors[index].entry_end - bytes_from_entry_end] ^= 1
    (tmp_path / "flipped.gguf").write_bytes(data)
    first = open_model(tmp_path / "flipped.gguf").problems[0]
    assert (first.kind, first.tensor) == ("past_the_end", "abc"[index])


def test_type_id_4_is_mxfp4_only_in_gpt_oss():
    tensors = [Raw("a", (64,), 4, bytes(34))]
    files = (gguf_bytes({"general.architecture": name}, tensors) for name in ("gptoss", "llama"))
    assert [parse(data).tensors[0].type.name for data in files] == ["MXFP4", "Q4_2"]
