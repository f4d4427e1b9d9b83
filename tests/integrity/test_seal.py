import hashlib
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, example, given, settings, strategies as st

from faultscope import check, repair, seal
from faultscope.base.errors import FaultscopeError, FormatError
from faultscope.integrity.seal import geometry
from faultscope.integrity.seal.armour import ArmourWriter
from faultscope.integrity.seal.file import SealWriter, open_seal
from faultscope.integrity.seal.origin import SealOrigin
from faultscope.integrity.seal.peeling import mends
from faultscope.layout.bitmap import BitMap
from faultscope.layout.container import open_model
from faultscope.layout.container.overlay import Changes, View
from faultscope.layout.sources import LocalFile
from tests.support.ggufs import Raw, flipped, gguf_bytes
from tests.support.models import build_model
from tests.support.seals import no_loader  # noqa: F401 (a fixture)

pytestmark = pytest.mark.usefixtures("no_loader")

# Of `fixture_model()`, in two stripes of two strands with three sectors of parity. Never write it again.
FIXTURE = Path(__file__).parent / "fixtures" / "version1.seal"
FIXTURE_2 = FIXTURE.with_name("version2.seal")

examples = settings(max_examples=20, suppress_health_check=[HealthCheck.function_scoped_fixture])
numbers = st.integers(0, 2**40)


def model_bytes(n_bytes, label=b"faultscope"):
    return gguf_bytes({}, [Raw("data", (n_bytes,), 24, hashlib.shake_256(label).digest(n_bytes))])


def fixture_model():
    return model_bytes(250_000)


def write_seal(model, shape, path):
    source = LocalFile.open(model)
    with path.open("wb") as file:
        writer = SealWriter(file)
        writer.add_model(View.of([source]), shape)
        writer.finish(SealOrigin.of([source], path, was_sound=True))


def overwritten(data, start, junk):
    return (data[:start] + junk + data[start + len(junk) :])[: len(data)]


def mimic(sector, rng):
    """Junk with the CRC that one flip would give the sector. Bytes that end in their own CRC all have one."""
    first, second = (
        part + struct.pack("<I", zlib.crc32(part)) for part in map(rng.bytes, [len(sector) - 4] * 2)
    )
    one_flip = flipped(sector, int(rng.integers(8 * len(sector))))
    junk = bytes(a ^ b ^ c for a, b, c in zip(one_flip, first, second, strict=True))
    assert zlib.crc32(junk) == zlib.crc32(one_flip)
    return junk


def with_mimics(damaged, data, starts, sector_bytes, seed, *, alike=False):
    """`alike` XORs the same junk into every sector, which hides them from a decoder that goes by rank."""
    for index, start in enumerate(starts):
        rng = np.random.default_rng([seed, 0 if alike else index])
        damaged = overwritten(damaged, start, mimic(data[start : start + sector_bytes], rng))
    return damaged


def with_a_flip_in_sectors(data, sector_bytes, share, rng):
    starts = np.arange(0, 8 * len(data), 8 * sector_bytes)
    bits = (starts + rng.integers(8 * sector_bytes, size=len(starts)))[rng.random(len(starts)) < share]
    return flipped(data, *bits[bits < 8 * len(data)].tolist())


def worst_promised(data, promise, seed, share, mimic_share, alike):
    """Flips, and the longest promised run of junk, with some of its sectors made to pass for flips."""
    rng, size = np.random.default_rng(seed), promise.sector_bytes
    start = int(rng.integers(len(data) - promise.burst_bytes + 1))
    damaged = with_a_flip_in_sectors(data, size, share, rng)
    damaged = overwritten(damaged, start, rng.bytes(promise.burst_bytes))
    inside = range(start + -start % size, start + promise.burst_bytes - size + 1, size)
    crafted = [at for at in inside if rng.random() < mimic_share]
    return with_mimics(damaged, data, crafted, size, seed, alike=alike)


@pytest.fixture(scope="module", params=[9_000, 300_000, 1_500_000])
def sealed(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("sealed") / "model.gguf"
    path.write_bytes(model_bytes(request.param))
    return path.read_bytes(), seal(path)


@pytest.fixture
def mended(saved, tmp_path):
    def mend(data, seal_path):
        repair(saved(data), seal=seal_path, output=tmp_path / "out.gguf", force=True)
        return (tmp_path / "out.gguf").read_bytes()

    return mend


shares = st.sampled_from([0, 0.02, 0.5, 1])


@given(st.integers(1, 70_000) | st.integers(1, 3_000_000), numbers, shares, shares, st.booleans())
@example(1, 0, 1, 0, False)
@example(9_000, 0, 1, 0, False)
@example(40_000, 0, 1, 0, False)
@example(90_000, 0, 0, 0, False)
@example(90_000, 0, 1, 1, True)
@examples
def test_the_promised_damage_is_mended_at_any_size(saved, mended, n_bytes, seed, share, mimic_share, alike):
    data = model_bytes(n_bytes)
    made = seal(saved(data, "model.gguf"), force=True, insist=True)
    assert mended(worst_promised(data, made, seed, share, mimic_share, alike), made.seal) == data


@given(st.integers(180, 1200), st.integers(1, 4), st.integers(1, 9), numbers, shares, shares, st.booleans())
@example(1200, 3, 1, 0, 1, 1, False)
@examples
def test_the_promised_damage_is_mended_across_stripes_and_strands(
    saved, mended, tmp_path, stripe_sectors, strands, parity, seed, share, mimic_share, alike
):
    data = fixture_model()
    shape = geometry.Geometry((len(data),), 256, stripe_sectors, strands, parity)
    write_seal(saved(data), shape, tmp_path / "seal")
    assert mended(worst_promised(data, shape, seed, share, mimic_share, alike), tmp_path / "seal") == data


@pytest.mark.parametrize(("share", "n_lost", "alike"), [(0, 0, False), (0, 4096, True), (1, 4096, False)])
def test_sectors_that_mimic_flips_far_apart_are_mended_and_truly_named(saved, mended, share, n_lost, alike):
    data = model_bytes(1_000_000)
    made = seal(saved(data, "model.gguf"))
    damaged = with_a_flip_in_sectors(data, made.sector_bytes, share, np.random.default_rng(0))
    damaged = overwritten(damaged, 500_000, bytes(n_lost))
    damaged = with_mimics(damaged, data, [8192, 819_200], made.sector_bytes, 0, alike=alike)
    assert mended(damaged, made.seal) == data
    named = [bit for finding in check(saved(damaged), seal=made.seal).findings for bit in finding.bits]
    assert flipped(damaged, *named) == data


def test_a_flip_that_parity_cannot_confirm_is_not_named(saved):
    data = model_bytes(1_000_000)
    made = seal(saved(data, "model.gguf"))
    damaged = with_mimics(overwritten(data, 204_800, bytes(204_800)), data, [8192], made.sector_bytes, 0)
    findings = check(saved(damaged), seal=made.seal).findings
    assert [(finding.byte_offset, finding.bits) for finding in findings] == [(8192, ()), (204_800, ())]


def test_the_forecast_of_a_repair_agrees_with_the_repair(saved):
    data, rng = model_bytes(600_000), np.random.default_rng(0)
    made = seal(saved(data, "model.gguf"))
    verdicts = []
    for n_flips, n_pages in [(1, 0), (700, 0), (2500, 0), (0, 5), (0, 12), (100, 3), (400, 9)]:
        damaged = flipped(data, *rng.choice(8 * len(data), n_flips, replace=False).tolist())
        for page in rng.choice(len(data) // 4096, n_pages, replace=False).tolist():
            damaged = overwritten(damaged, 4096 * page, bytes(4096))
        verdicts.append(check(saved(damaged), seal=made.seal).models[0].mendable is True)
        assert mends(open_seal(made.seal).geometry, Changes.between(damaged, data, 0)) == verdicts[-1]
    assert verdicts == [True, True, False, True, False, True, False]


@given(numbers, numbers)
@examples
@pytest.mark.fast
def test_a_hundred_flips_and_a_lost_page_are_mended(sealed, mended, seed, at):
    data, made = sealed
    bits = np.random.default_rng(seed).choice(8 * len(data), 100, replace=False).tolist()
    assert mended(overwritten(flipped(data, *bits), at % len(data), bytes(4096)), made.seal) == data


@given(numbers)
@examples
def test_any_one_flip_is_found_and_named(sealed, saved, number):
    data, made = sealed
    bit = number % (8 * len(data))
    result = check(saved(flipped(data, bit)), seal=made.seal)
    assert ([finding.bits for finding in result.findings], result.models[0].mendable) == ([(bit,)], True)


@given(numbers, st.integers(1, 400), st.integers(1, 3000))
@settings(examples, max_examples=10)
def test_any_damage_gives_the_original_or_no_file(sealed, saved, tmp_path, seed, n_runs, run_bytes):
    data, made = sealed
    rng, damaged, output = np.random.default_rng(seed), data, tmp_path / "out.gguf"
    output.unlink(missing_ok=True)
    for start in rng.integers(len(data), size=n_runs).tolist():
        damaged = overwritten(damaged, start, rng.bytes(run_bytes))
    mendable = check(saved(damaged), seal=made.seal).models[0].mendable
    try:
        repair(saved(damaged), seal=made.seal, output=output)
    except FaultscopeError:
        assert not output.exists()
        assert not mendable
    else:
        assert (output.read_bytes(), mendable) == (data, True)


@given(st.lists(st.integers(24, 10**12), min_size=1, max_size=40))
def test_a_default_seal_keeps_its_budget_and_can_mend_a_page(sizes):
    planned = geometry.plan(sizes)
    assert planned.valid
    assert planned.seal_bytes <= max(sum(sizes) // 200, 65536)
    assert planned.burst_bytes >= min(3 * 4096, max(sum(sizes) // 2, 4096), sum(sizes))


def test_sectors_that_share_classes_in_both_folds_are_freed_by_their_checksums(saved, mended):
    data = model_bytes(600_000)
    made = seal(saved(data, "model.gguf"))
    assert open_seal(made.seal).geometry.strands == 1
    first, second = geometry.FOLDS
    corners = [8 * made.sector_bytes * (3 + step) for step in (0, first, second, first + second)]
    bits = [corner + bit + index for index, corner in enumerate(corners) for bit in (10, 900)]
    assert mended(flipped(data, *bits), made.seal) == data


def test_damage_that_keeps_its_checksum_is_caught_by_sha256(cli, tiny, saved, tmp_path):
    made = seal(tiny, output=tmp_path)
    polynomial = 0x1DB710641
    damaged = saved(flipped(tiny.read_bytes(), *(8 * 20_480 + i for i in range(33) if polynomial >> i & 1)))
    assert zlib.crc32(damaged.read_bytes()) == zlib.crc32(tiny.read_bytes())
    checked = cli("check", damaged, "--seal", made.seal)
    assert (checked.status, "can't mend" in checked.out, "faultscope repair" in checked.out) == (
        1,
        True,
        False,
    )
    ran = cli("repair", damaged, "--seal", made.seal, "-o", tmp_path / "out.gguf")
    assert (ran.status, "SHA-256" in ran.err, (tmp_path / "out.gguf").exists()) == (2, True, False)


def test_no_repair_is_advised_when_only_sha256_shows_that_it_would_fail(cli, saved, tmp_path):
    data = fixture_model()
    silent = [8 * 20_480 + i for i in range(33) if 0x1DB710641 >> i & 1]
    checked = cli("check", saved(flipped(data, *silent, 8 * 200_000)), "--seal", FIXTURE)
    assert (checked.status, "can't mend" in checked.out, "faultscope repair" in checked.out) == (
        1,
        True,
        False,
    )


def test_a_last_sector_that_mimics_a_flip_in_its_padding_is_mended(mended):
    data = fixture_model()
    tail = data[len(data) // 256 * 256 :]
    wanted = zlib.crc32(flipped(tail.ljust(256, b"\0"), 8 * 255))
    # A CRC is linear, so some choice of flips in the tail's last four bytes gives any CRC.
    basis = []
    for bit in range(8 * len(tail) - 32, 8 * len(tail)):
        effect, bits = zlib.crc32(flipped(bytes(256), bit)) ^ zlib.crc32(bytes(256)), {bit}
        for other, others in basis:
            effect, bits = (effect ^ other, bits ^ others) if effect ^ other < effect else (effect, bits)
        basis.append((effect, bits))
    left, chosen = wanted ^ zlib.crc32(tail.ljust(256, b"\0")), set()
    for effect, bits in basis:
        left, chosen = (left ^ effect, chosen ^ bits) if left ^ effect < left else (left, chosen)
    assert zlib.crc32(flipped(tail, *chosen).ljust(256, b"\0")) == wanted
    assert mended(data[: -len(tail)] + flipped(tail, *chosen), FIXTURE) == data


def test_a_header_too_damaged_to_parse_is_mended_and_blocks_are_still_named(tiny, saved, mended, tmp_path):
    made = seal(tiny, output=tmp_path)
    bit = BitMap(open_model(tiny)).address("blk.1.ffn_down.weight", 7, "qs", 3)
    damaged = overwritten(flipped(tiny.read_bytes(), bit), 0, bytes(4096))
    last = check(saved(damaged), seal=made.seal).findings[-1]
    assert (last.tensor, last.block, last.bits) == ("blk.1.ffn_down.weight", 7, (bit,))
    assert mended(damaged, made.seal) == tiny.read_bytes()


@pytest.mark.parametrize(("change", "kind"), [(-3000, "truncated"), (-1, "truncated"), (9, "surplus_bytes")])
def test_a_wrong_length_is_found_and_mended_even_in_zeros(saved, mended, change, kind):
    data = model_bytes(100_001)
    made = seal(saved(data, "model.gguf"))
    damaged = (data + bytes(100))[: len(data) + change]
    assert [finding.kind for finding in check(saved(damaged), seal=made.seal).findings] == [kind]
    assert mended(damaged, made.seal) == data


def test_damage_beyond_capacity_is_located_and_refused(cli, saved, tmp_path):
    data = model_bytes(1_000_000)
    made = seal(saved(data, "model.gguf"))
    damaged = saved(overwritten(data, 204_800, bytes(204_800)))
    (finding,) = check(damaged, seal=made.seal).findings
    assert (finding.tensor, finding.byte_offset, finding.n_bytes) == ("data", 204_800, 204_800)
    ran = cli("repair", damaged, "--seal", made.seal, "-o", tmp_path / "out.gguf")
    assert (ran.status, "beyond" in ran.err) == (2, True)
    assert {path.name for path in tmp_path.iterdir()} == {"model.gguf", "model.gguf.seal", "damaged.gguf"}


def test_more_overhead_mends_more(saved, mended):
    data = model_bytes(3_000_000)
    made = seal(saved(data, "model.gguf"), overhead_percent=10)
    assert made.burst_bytes > 100_000
    assert mended(overwritten(data, 777, bytes(made.burst_bytes)), made.seal) == data


def test_a_foreign_seal_is_called_foreign(cli, sealed, saved, tmp_path):
    data, made = sealed
    other = saved(model_bytes(len(data), b"another"))
    ran = cli("repair", other, "--seal", made.seal, "-o", tmp_path / "out.gguf")
    assert (ran.status, "another file" in ran.err, (tmp_path / "out.gguf").exists()) == (2, True, False)
    assert "foreign_seal" in [finding.kind for finding in check(other, seal=made.seal).findings]


def test_the_seal_of_a_much_larger_file_is_foreign_and_no_sign_of_a_cut(saved):
    made = seal(saved(model_bytes(1_000_000), "model.gguf"))
    findings = check(saved(model_bytes(250_000, b"another")), seal=made.seal).findings
    assert [finding.kind for finding in findings] == ["foreign_seal"]


@given(numbers, st.booleans())
@examples
def test_a_damaged_seal_of_version_1_is_refused(saved, number, cut):
    data = FIXTURE.read_bytes()
    damaged = data[: number % len(data)] if cut else flipped(data, number % (8 * len(data)))
    with pytest.raises(FormatError, match="damaged"):
        open_seal(saved(damaged))


@pytest.mark.parametrize("field", range(6))
@pytest.mark.parametrize("value", [0, 7, 2**32 - 1])
def test_a_seal_with_a_right_digest_and_wrong_sizes_is_refused(saved, field, value):
    body = overwritten(FIXTURE.read_bytes()[:-32], 8 + 4 * field, struct.pack("<I", value))
    with pytest.raises(FormatError, match="version|damaged" if field == 0 else "damaged"):
        open_seal(saved(body + hashlib.sha256(body).digest()))


def test_a_version_1_seal_still_mends(mended):
    data = fixture_model()
    damaged = overwritten(overwritten(flipped(data, 3, 1_500_000), 5000, bytes(1200)), 200_000, b"junk" * 300)
    assert mended(damaged, FIXTURE) == data


def test_the_format_is_as_documented():
    data, stored = fixture_model(), FIXTURE.read_bytes()
    assert struct.unpack_from("<8s6IQ", stored) == (b"FSCPSEAL", 1, 1, 256, 489, 2, 3, len(data))
    assert stored[-64:-32] == hashlib.sha256(data).digest()
    assert stored[40:44] == zlib.crc32(data[:256]).to_bytes(4, "little")

    def times(a, b):
        return 0 if b == 0 else (a if b & 1 else 0) ^ times(a << 1 ^ (0x11D if a & 0x80 else 0), b >> 1)

    first_bytes = [0] * 197
    for sector in range(0, 489, 2):
        first_bytes[sector // 2 % 197] ^= data[256 * sector]
    for row in range(3):
        parity = 0
        for column, value in enumerate(first_bytes):
            parity ^= times(value, next(x for x in range(256) if times(x, (197 + row) ^ column) == 1))
        assert stored[40 + 4 * 489 + 256 * row] == parity


def test_a_seal_covers_every_shard_and_restores_a_small_missing_one(cli, tmp_path):
    first = build_model(tmp_path / "set.gguf", shard_tensors=3)
    paths = open_model(first).paths
    originals = [path.read_bytes() for path in paths]
    made = cli("seal", paths[2], "--json").json
    assert made["sha256"] == [hashlib.sha256(data).hexdigest() for data in originals]
    assert cli("check", first, "--seal", made["seal"]).status == 0
    paths[3].unlink()
    paths[-1].write_bytes(flipped(originals[-1], 5, 8 * len(originals[-1]) - 1))
    found = cli("check", first, "--seal", made["seal"], "--json")
    assert [finding["kind"] for finding in found.json["findings"]] == ["missing_shard", "changed", "changed"]
    assert cli("repair", first, "--seal", made["seal"], "-o", tmp_path / "out").status == 0
    assert [(tmp_path / "out" / path.name).read_bytes() for path in paths] == originals


def test_no_input_or_existing_file_is_overwritten(cli, tiny, saved):
    model = saved(tiny.read_bytes())
    made = seal(model)
    before = made.seal.read_bytes()
    assert cli("seal", model).status == 2
    assert cli("seal", model, "-o", model, "--force").status == 2
    for target in (model, made.seal):
        assert cli("repair", model, "--seal", made.seal, "-o", target, "--force").status == 2
    assert (model.read_bytes(), made.seal.read_bytes()) == (tiny.read_bytes(), before)


@pytest.mark.parametrize("overhead", ["0", "-1", "nan", "11"])
def test_an_impossible_overhead_is_refused(cli, tiny, tmp_path, overhead):
    assert cli("seal", tiny, "-o", tmp_path / "s", "--overhead", overhead).status == 2


def test_a_damaged_model_is_not_sealed(cli, tiny, saved):
    ran = cli("seal", saved(tiny.read_bytes()[:-100]))
    assert (ran.status, "truncated" in ran.err) == (2, True)


@pytest.mark.real
def test_a_real_model_is_mended(real, mended, tmp_path):
    path = real("smollm2-135m", "Q4_0")
    data, made = path.read_bytes(), seal(path, output=tmp_path)
    assert made.seal.stat().st_size <= len(data) // 200
    bits = np.random.default_rng(0).integers(8 * len(data), size=100).tolist()
    assert mended(overwritten(flipped(data, *bits), 4096, bytes(4096)), made.seal) == data


def content_of(path):
    """A seal of version 2 without its cells' checksums."""
    return np.frombuffer(path.read_bytes(), np.uint8).reshape(-1, 512)[:, :508].tobytes()


def test_version_2_holds_the_checksums_and_parity_of_version_1(saved, tmp_path):
    """ISA-L computed the fixture's parity."""
    write_seal(saved(fixture_model()), open_seal(FIXTURE).geometry, tmp_path / "seal")
    old = FIXTURE.read_bytes()[:-32]
    assert content_of(tmp_path / "seal")[: len(old)] == overwritten(old, 8, struct.pack("<I", 2))


def test_a_version_2_seal_still_mends(mended):
    data = fixture_model()
    assert mended(overwritten(flipped(data, 3, 1_500_000), 5000, bytes(1200)), FIXTURE_2) == data
    assert open_seal(FIXTURE_2).origin.path == "model.gguf"


@given(numbers, st.sampled_from(["zeros", "junk", "elsewhere", "cut"]), st.sampled_from([0, 0.1, 1]))
@example(0, "zeros", 0)
@examples
def test_a_seal_mends_its_own_flips_and_a_lost_page_and_keeps_its_promise(
    sealed, saved, mended, seed, loss, share
):
    data, made = sealed
    rng, whole = np.random.default_rng(seed), made.seal.read_bytes()
    worn, start = with_a_flip_in_sectors(whole, 512, share, rng), seed % len(whole)
    page = {"zeros": bytes(4096), "junk": rng.bytes(4096), "elsewhere": whole[512:4608]}.get(loss)
    path = saved(overwritten(worn, start, page) if page else worn[: -1 - seed % 4096], "worn.seal")
    assert open_seal(path).worn or path.read_bytes() == whole
    assert mended(worst_promised(data, made, seed, 0.5, 0, False), path) == data


def test_a_seal_that_has_lost_too_much_is_refused_and_a_newer_one_is_named(sealed, saved, tmp_path):
    _, made = sealed
    with pytest.raises(FormatError, match="damaged beyond mending"):
        open_seal(saved(overwritten(made.seal.read_bytes(), 1024, bytes(9000))))
    with (tmp_path / "newer").open("wb") as file:
        writer = ArmourWriter(file)
        writer.write(overwritten(content_of(made.seal), 8, struct.pack("<I", 3)))
        writer.finish()
    with pytest.raises(FormatError, match="version 3"):
        open_seal(tmp_path / "newer")


@pytest.mark.parametrize("lost", [0, 1])
def test_a_lost_shard_is_told_once_and_its_sound_neighbours_are_not_blamed(tmp_path, lost):
    for folder in "ab":
        (tmp_path / folder).mkdir()
    sound, copy = (build_model(tmp_path / folder / "m.gguf", width=128, shard_tensors=7) for folder in "ab")
    made, paths = seal(sound), open_model(copy).paths
    paths[lost].unlink()
    assert check(paths[2], seal=made.seal).models[0].mendable is False
    for baseline in ({"seal": made.seal}, {"against": sound}):
        assert [finding.kind for finding in check(paths[2], **baseline).findings] == ["missing_shard"]


def test_a_sound_set_is_not_called_truncated_beside_a_reference_in_one_file(tiny, tmp_path):
    with pytest.raises(FaultscopeError, match="is one file"):
        check(build_model(tmp_path / "m.gguf", shard_tensors=7), against=tiny)


def test_an_output_that_ends_in_a_slash_is_a_folder(tiny, tmp_path):
    assert seal(tiny, output=f"{tmp_path}/new/").seal == tmp_path / "new" / f"{tiny.name}.seal"
