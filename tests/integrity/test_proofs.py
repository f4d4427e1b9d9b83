"""`check` with the digests, seals and references that are given or lie at hand, and in whole stores."""

import shutil
import zlib
from collections import Counter

import numpy as np
import pytest

from faultscope import InputError, check, seal
from faultscope.integrity import copies
from faultscope.layout.bitmap import BitMap
from faultscope.layout.container import open_model
from faultscope.layout.sources import LocalFile
from tests.support.ggufs import flipped
from tests.support.models import build_model
from tests.support.seals import no_loader  # noqa: F401 (a fixture)
from tests.support.stores import hub_file, ollama_model, sha256

pytestmark = pytest.mark.usefixtures("no_loader")


@pytest.fixture(scope="module")
def flips(tiny):
    """Bits of `tiny`: one that no rule can see, and one that makes an outlier."""
    address = BitMap(open_model(tiny)).address
    return address("blk.1.ffn_up.weight", 5, "qs", 0), address("blk.1.ffn_up.weight", 9, "d", 14)


def kinds(result):
    return [finding.kind for finding in result.findings]


def test_only_a_proof_makes_a_file_verified(cli, tiny, saved, flips):
    digest = sha256(tiny.read_bytes())
    assert "verified" not in cli("check", tiny).out
    assert "verified" in cli("check", tiny, "--sha256", f"SHA256:{digest.upper()}").out
    assert "verified" in cli("check", saved(tiny.read_bytes(), f"sha256-{digest}")).out
    bad = saved(flipped(tiny.read_bytes(), flips[0]))
    assert cli("check", bad).status == 0
    for ran in (
        cli("check", bad, "--sha256", digest),
        cli("check", bad.rename(bad.with_name(f"sha256-{digest}"))),
    ):
        assert (ran.status, "verified" in ran.out, digest in ran.out) == (1, False, True)


def test_each_shard_has_a_digest_of_its_own(tmp_path):
    paths = open_model(build_model(tmp_path / "set.gguf", shard_tensors=8)).paths
    digests = [sha256(path.read_bytes()) for path in paths]
    assert check(paths[1], sha256=digests).models[0].proofs
    (finding,) = check(paths[0], sha256=[*digests[:2], digests[0]]).findings
    assert finding.file == str(paths[2])
    with pytest.raises(InputError, match="one digest for each"):
        check(paths[0], sha256=digests[0])


def test_a_file_that_was_published_broken_is_not_to_be_downloaded_again(tiny, saved, flips):
    data = flipped(tiny.read_bytes(), flips[1])
    (finding,) = check(saved(data), sha256=sha256(data)).findings
    assert ("made like this" in finding.message, "Download" in finding.message) == (True, False)


@pytest.mark.parametrize("proof", ["seal", "against", "sha256"])
def test_the_advice_mends_the_file_as_printed(tiny, saved, flips, follow, proof):
    clean = tiny.read_bytes()
    path = saved(clean, "a user's model.gguf")
    if proof == "seal":
        seal(path)
    path.write_bytes(flipped(clean, flips[1]))
    (model,) = check(
        path, **{"seal": {}, "against": {proof: tiny}, "sha256": {proof: sha256(clean)}}[proof]
    ).models
    follow(model.advice)
    assert path.read_bytes() == clean


def test_a_seal_beside_the_file_is_used_unasked_and_hides_nothing(tiny, saved, flips):
    path = saved(flipped(tiny.read_bytes(), flips[1]))
    made = seal(path, insist=True)
    for result in (check(path), check(path, seal=made.seal)):
        assert (kinds(result), result.models[0].proofs) == (["scale_outlier"], ())
    path.write_bytes(flipped(path.read_bytes(), flips[0]))
    assert [finding.bits for finding in check(path).findings] == [(flips[0],)]


def test_repair_is_not_advised_when_the_seal_can_not_mend(cli, tiny, saved):
    path = saved(tiny.read_bytes())
    made, data = seal(path), bytearray(tiny.read_bytes())
    # A multiple of CRC-32's polynomial changes a sector without changing its checksum.
    for at in range(40 * made.sector_bytes, len(data) - 5, made.sector_bytes):
        data[at : at + 5] = bytes(np.uint8(data[at : at + 5]) ^ np.uint8([0x41, 6, 0x71, 0xDB, 1]))
    assert zlib.crc32(data) == zlib.crc32(tiny.read_bytes())
    path.write_bytes(flipped(data, 8 * 30 * made.sector_bytes))
    ran = cli("check", path, "--seal", made.seal)
    assert (ran.status, "can't mend" in ran.out, "faultscope repair" in ran.out) == (1, True, False)


def test_a_seal_of_another_model_fails_if_named_and_warns_if_found(tiny, saved, tmp_path):
    path = saved(tiny.read_bytes())
    made = seal(build_model(tmp_path / "other.gguf", quant="Q8_0"), output=f"{path}.seal")
    assert kinds(check(path, seal=made.seal)) == ["foreign_seal"]
    found = check(path)
    assert (found.sound, [w.kind for w in found.warnings], found.models[0].proofs) == (
        True,
        ["foreign_seal"],
        (),
    )
    made.seal.write_bytes(made.seal.read_bytes()[:-9000])
    assert [warning.kind for warning in check(path).warnings] == ["unusable_seal"]


def test_a_folder_of_seals_serves_a_folder_of_models(tiny, tmp_path, flips):
    (tmp_path / "models").mkdir()
    first, _ = shutil.copy(tiny, tmp_path / "models"), build_model(tmp_path / "models" / "z.gguf", seed=1)
    seal(tmp_path / "models", output=f"{tmp_path}/seals/")
    (tmp_path / first).write_bytes(flipped(tiny.read_bytes(), flips[0]))
    result = check(tmp_path / "models", seal=tmp_path / "seals")
    assert [(model.verdict, model.mendable) for model in result.models] == [
        ("damaged", True),
        ("sound", None),
    ]


@pytest.mark.parametrize("options", [{"quant": "Q8_0"}, {"quant": "IQ4_NL"}, {"seed": 1}, {"layers": 3}])
def test_a_reference_of_another_model_is_said_to_be_that(cli, tiny, tmp_path, options):
    other = build_model(tmp_path / "other.gguf", **options)
    ran = cli("check", tiny, "--against", other, "--json")
    assert (ran.status, [finding["kind"] for finding in ran.json["findings"]]) == (1, ["foreign_reference"])
    assert cli("check", tiny, "--against", other).out.startswith("no match:")


def test_a_cut_copy_is_still_truncated_against_its_reference(tiny, saved):
    assert set(kinds(check(saved(tiny.read_bytes()[:-5000]), against=tiny))) == {"truncated"}


@pytest.mark.parametrize(
    ("damage", "first_kind"),
    [
        (lambda blob, data: blob.write_bytes(flipped(data, 8 * len(data) - 900)), "digest_mismatch"),
        (lambda blob, data: blob.write_bytes(flipped(data, 3)), "digest_mismatch"),
        (lambda blob, data: blob.write_bytes(bytes(len(data))), "digest_mismatch"),
        (lambda blob, _: blob.unlink(), "missing_blob"),
    ],
)
@pytest.mark.parametrize(("index", "name"), [(0, "ollama:tiny:latest"), (1, "ollama:tiny:latest#template")])
def test_any_harm_to_a_blob_of_a_store_is_damage(cli, tiny, tmp_path, damage, first_kind, index, name):
    blobs = ollama_model(
        tmp_path, "tiny:latest", [("model", tiny.read_bytes()), ("template", b"{{ . }}" * 40)]
    )
    assert [(m.name, len(m.proofs)) for m in check(tmp_path).models] == [("ollama:tiny:latest", 1)]
    damage(blobs[index], blobs[index].read_bytes())
    ran = cli("check", tmp_path, "--json")
    first = ran.json["findings"][0]
    assert (ran.status, first["kind"], first["model"]) == (1, first_kind, name)
    assert "ollama pull tiny:latest" in first["message"]


def test_stores_are_read_once_and_what_they_skip_is_named(cli, tmp_path, monkeypatch):
    first = build_model(tmp_path / "set.gguf", shard_tensors=8, width=512, ffn=4096, quant="F16")
    shards = {path.name: path.read_bytes() for path in open_model(first).paths}
    for name, data in shards.items():
        hub_file(tmp_path / "stores" / "hub", name, data)
    layers = [("model", data) for data in shards.values()]
    blobs = ollama_model(tmp_path / "stores" / "ollama", "big:latest", layers)
    blobs[0].with_name(f"sha256-{'0' * 64}-partial").write_bytes(b"GGUF")
    # Only what was cached is compared with the disk, and these files have just been written.
    monkeypatch.setattr(copies, "cached_pieces", lambda file: [])
    n_read, read = Counter(), LocalFile.read

    def counted(file, *span):
        n_read["bytes"] += len(data := read(file, *span))
        return data

    monkeypatch.setattr(LocalFile, "read", counted)
    ran = cli("check", tmp_path / "stores", "--strict")
    assert (ran.status, ran.out.count("\nverified: "), "-partial (a partial download)" in ran.out) == (
        0,
        2,
        True,
    )
    assert 1 < n_read["bytes"] / (2 * sum(map(len, shards.values()))) < 1.3


def test_no_secret_of_a_url_is_printed(cli, tiny):
    ran = cli("check", tiny, "https://me:hunter2@localhost/m.gguf?signature=abc", "--json")
    assert ran.json["models"][1]["name"] == "https://localhost/m.gguf"
    assert "hunter2" not in ran.out + ran.err and "abc" not in ran.out + ran.err
