"""Each fault model's law, and copies that differ in exactly a fault's bits."""

import numpy as np
import pytest
from hypothesis import given, strategies as st

from faultscope.base.errors import InputError, OutputError
from faultscope.faults import Fault, copy, models, parse_fault_model, write_copy
from faultscope.layout.container import open_model
from tests.support.ggufs import flipped
from tests.support.models import build_model

pytestmark = pytest.mark.fast

SITE = 8 * 20_500 + 3


@pytest.fixture(scope="module")
def model(tiny):
    return open_model(tiny)


@pytest.fixture
def shard_set(tmp_path):
    (tmp_path / "set").mkdir()
    return open_model(build_model(tmp_path / "set" / "model.gguf", shard_tensors=8))


def strike(model, name, site=SITE, seed=0):
    return parse_fault_model(name).strike(model, site, rng=np.random.default_rng(seed)).bits.tolist()


def stored(model):
    return b"".join(path.read_bytes() for path in model.paths)


def as_bits(data):
    return np.unpackbits(np.frombuffer(data, np.uint8), bitorder="little")


@given(st.binary(min_size=12, max_size=12), st.sets(st.integers(0, 95)), st.integers(0, 12))
def test_undoing_a_fault_restores_every_byte(data, bits, cut):
    fault = Fault.of([*bits, *bits])
    faulty = fault.patched(data[:cut], 0).tobytes() + fault.patched(data[cut:], cut).tobytes()
    assert faulty == flipped(data, *bits)
    assert fault.patched(faulty, 0).tobytes() == data


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        ("flip", [SITE]),
        ("burst:11", range(SITE, SITE + 11)),
        ("column:3,1000", [SITE, SITE + 8000, SITE + 16000]),
        ("row:64,16", [8 * byte + 3 for byte in (20_484, 20_500, 20_516, 20_532)]),
    ],
)
def test_a_pattern_flips_its_bits(name, bits, model):
    assert strike(model, name) == list(bits)


@pytest.mark.parametrize(
    ("name", "span", "value"),
    [
        ("stuck0:21", slice(SITE, SITE + 21), 0),
        ("stuck1:21", slice(SITE, SITE + 21), 1),
        ("zero-page", slice(8 * 20_480, 8 * 24_576), 0),
    ],
)
def test_stuck_bits_read_their_value_and_nothing_else_changes(name, span, value, model):
    expected = as_bits(stored(model))
    expected[span] = value
    np.testing.assert_array_equal(as_bits(flipped(stored(model), *strike(model, name))), expected)


def test_several_bits_flip_within_the_sites_word(model):
    faults = [strike(model, "multi:3,4", seed=seed) for seed in range(200)]
    assert all(len(bits) == 3 and SITE in bits for bits in faults)
    assert set().union(*faults) == set(range(8 * 20_500, 8 * 20_504))


def test_a_garbled_page_has_half_its_bits_flipped(model):
    bits = strike(model, "garble-page")
    assert {bit // 8 // 4096 for bit in bits} == {SITE // 8 // 4096}
    assert len(bits) / (8 * 4096) == pytest.approx(0.5, abs=0.01)


def test_an_error_rate_is_binomial_and_even_over_the_file(model):
    faults = [strike(model, "ber:1e-4", seed=seed) for seed in range(400)]
    counts, mean = [len(bits) for bits in faults], 8e-4 * model.n_bytes
    assert (np.mean(counts), np.var(counts)) == (pytest.approx(mean, rel=0.02), pytest.approx(mean, rel=0.25))
    tenths = np.bincount(10 * np.concatenate(faults) // (8 * model.n_bytes)) / sum(counts)
    assert tenths.tolist() == pytest.approx([0.1] * 10, abs=0.01)


@pytest.mark.parametrize("kind", models.KINDS)
def test_a_fault_stays_in_the_file_and_follows_from_its_seed_and_name(kind, model):
    name = "ber:1e-3" if kind == "ber" else kind
    for site in (0, 8 * model.n_bytes - 1):
        bits = strike(model, name, site)
        assert all(0 <= bit < 8 * model.n_bytes for bit in bits)
        assert bits == strike(model, str(parse_fault_model(name.upper())), site)
    for site in (-1, 8 * model.n_bytes):
        with pytest.raises(InputError, match="outside"):
            strike(model, name, site)


def test_pages_count_from_their_own_shards_start(shard_set):
    start = shard_set.shards[1].start
    assert start % 4096
    assert strike(shard_set, "row:4096,1024", 8 * (start + 1024)) == [
        8 * (start + 1024 * i) for i in range(4)
    ]


@pytest.mark.parametrize(
    "text",
    ["", "flop", "flip:1", "burst:0", "burst:1.5", "burst:1,2", "multi:9,1", "ber", "ber:2", "ber:nan"],
)
def test_a_bad_fault_model_is_quoted_and_refused(text):
    with pytest.raises(InputError, match=repr(text)):
        parse_fault_model(text)


def test_a_fault_has_a_limit(model, monkeypatch):
    monkeypatch.setattr(models, "MAX_FAULT_BITS", 1000)
    for name in ("ber:0.5", "zero-page:126"):
        with pytest.raises(InputError, match=r"1,000|125"):
            strike(model, name)


def test_a_copy_differs_in_exactly_the_faults_bits(model, shard_set, tmp_path, monkeypatch):
    monkeypatch.setattr(copy, "CHUNK_BYTES", 1000)
    for source, output in ((model, tmp_path / "copy.gguf"), (shard_set, tmp_path / "copies")):
        before, seam = stored(source), 8 * source.shards[0].end
        bits = {0, 7999, 8000, 8001, seam - 1, seam % (8 * len(before)), 8 * len(before) - 1}
        written = write_copy(source, Fault.of(list(bits)), output)
        assert b"".join(path.read_bytes() for path in written) == flipped(before, *bits)
        assert stored(source) == before
    assert [path.name for path in written] == [path.name for path in shard_set.paths]


def test_a_sets_copy_never_lands_on_the_set(shard_set, tmp_path):
    before, folder = stored(shard_set), tmp_path / "set"
    (tmp_path / "link").symlink_to(folder)
    (tmp_path / "mixed").mkdir()
    (tmp_path / "mixed" / shard_set.paths[2].name).hardlink_to(shard_set.paths[0])
    for output in (folder, tmp_path / "link", tmp_path / "mixed", folder / "new" / "..", shard_set.paths[1]):
        with pytest.raises(OutputError):
            write_copy(shard_set, Fault.of([SITE]), output, force=True)
    assert stored(shard_set) == before
    assert len(list((tmp_path / "mixed").iterdir())) == 1


def test_a_sibling_too_damaged_to_read_is_not_written_over(shard_set):
    first, *others = shard_set.paths
    for path in others:
        path.write_bytes(b"damaged")
    with pytest.raises(OutputError, match="never written to"):
        write_copy(open_model(first), Fault.of([SITE]), others[0], force=True)
    assert others[0].read_bytes() == b"damaged"
