"""Repairs from a reference, in place, by a digest, and of whole folders and stores."""

import os
import shutil

import numpy as np
import pytest

from faultscope import check, repair, seal
from faultscope.base.errors import FaultscopeError, InputError, OutputError
from faultscope.integrity.repair import destination
from faultscope.layout.bitmap import BitMap
from faultscope.layout.container import open_model
from faultscope.layout.sources import ChangedError
from tests.support.ggufs import Raw, flipped, gguf_bytes
from tests.support.models import build_model
from tests.support.seals import no_loader  # noqa: F401 (a fixture)
from tests.support.server import Site
from tests.support.stores import hub_file, names_in, ollama_model, sha256

pytestmark = pytest.mark.usefixtures("no_loader")


@pytest.fixture(scope="module")
def sound(tiny):
    return tiny.read_bytes()


@pytest.fixture(scope="module")
def bits(tiny):
    """A flip that a check finds, and one that it can't."""
    address = BitMap(open_model(tiny)).address
    return address("blk.1.ffn_down.weight", 7, "d", 14), address("blk.0.ffn_up.weight", 3, "qs", 0)


@pytest.fixture(scope="module")
def large():
    values = np.random.default_rng(0).normal(size=(4096, 1024)).astype(np.float32)
    return gguf_bytes({}, [Raw("blk.0.ffn_up.weight", (1024, 4096), 0, values.tobytes())])


@pytest.fixture
def site(large, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Site() as server:
        server.files["/m.gguf"], server.headers = large, {"ETag": '"opaque"'}
        yield server


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    return tmp_path / "store"


def zeroed(data, start, n_bytes):
    return data[:start] + bytes(n_bytes) + data[start + n_bytes :]


DAMAGE = {
    "cut": lambda data: data[:-500_000],
    "hole": lambda data: zeroed(data, 9_000_000, 500_000),
    "header": lambda data: zeroed(data, 0, 40),
    "surplus": lambda data: data + b"again",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("proof", ["sha256", "etag"])
def test_with_a_digest_only_what_a_check_suspects_is_fetched(site, large, saved, damage, proof):
    site.headers = {} if proof == "etag" else site.headers
    path, digest = saved(DAMAGE[damage](large)), sha256(large) if proof == "sha256" else None
    result = repair(path, against=f"{site.url}/m.gguf", sha256=digest, replace=True)
    assert (path.read_bytes() == large, result.verified) == (True, True)
    assert result.bytes_fetched < 520_000
    assert site.bytes_sent < 2_000_000


def test_a_seal_says_what_to_fetch_even_beyond_its_capacity(site, large, saved):
    seal(saved(large))
    path = saved(flipped(zeroed(large, 4096, 409_600), 8 * 12_000_000))
    result = repair(path, against=f"{site.url}/m.gguf", replace=True)
    assert (path.read_bytes() == large, result.bytes_fetched) == (True, 409_600 + 4096)


@pytest.mark.parametrize("with_digest", [False, True])
def test_an_invisible_flip_is_searched_for(site, large, saved, with_digest):
    path = saved(flipped(zeroed(large, 9_000_000, 8192), 8 * 3_000_000))
    result = repair(
        path, against=f"{site.url}/m.gguf", sha256=sha256(large) if with_digest else None, replace=True
    )
    assert path.read_bytes() == large
    assert result.bytes_fetched < len(large) / 3 if with_digest else result.bytes_fetched == len(large)


@pytest.mark.fast
def test_a_local_reference_mends_and_the_work_is_counted(cli, tiny, sound, bits, saved, tmp_path):
    ran = cli(
        "repair", saved(flipped(sound, *bits)[:-100]), "--against", tiny, "-o", tmp_path / "out", "--json"
    )
    assert (ran.status, ran.json["bits_changed"], ran.json["bytes_added"]) == (0, 2, 100)
    assert ((tmp_path / "out").read_bytes(), ran.json["sha256"]) == (sound, [sha256(sound)])


@pytest.mark.parametrize(
    ("reference", "words"),
    [
        ("quant", "another model"),
        ("tuned", "another model"),
        ("damaged", "shows damage"),
        ("cut", "truncated"),
    ],
)
def test_a_sound_model_is_never_replaced_by_a_wrong_reference(sound, bits, saved, tmp_path, reference, words):
    other = {
        "quant": lambda: build_model(tmp_path / "ref.gguf", quant="Q8_0"),
        "tuned": lambda: build_model(tmp_path / "ref.gguf", seed=5),
        "damaged": lambda: saved(flipped(sound, bits[0]), "ref.gguf"),
        "cut": lambda: saved(sound[:-1000], "ref.gguf"),
    }[reference]()
    path = saved(sound)
    with pytest.raises(FaultscopeError, match=words):
        repair(path, against=other, replace=True)
    assert (path.read_bytes(), names_in(tmp_path)) == (sound, ["damaged.gguf", "ref.gguf"])


@pytest.mark.parametrize("tuned", ["blk.0.attn_q.weight", "weight"])
@pytest.mark.parametrize("n_flips", [0, 1])
def test_a_fine_tune_is_not_mended_into_its_base(tiny, sound, bits, saved, tmp_path, tuned, n_flips):
    other, data = open_model(build_model(tmp_path / "other.gguf", seed=5)), bytearray(sound)
    for tensor in other.tensors:
        if tensor.name.endswith(tuned):
            data[tensor.byte_offset : tensor.end] = other.read(tensor.byte_offset, tensor.n_bytes)
    path = saved(flipped(bytes(data), *bits[:n_flips]))
    assert [finding.kind for finding in check(path, against=tiny).findings] == [
        "foreign_reference",
        *["scale_outlier"] * n_flips,
    ]
    with pytest.raises(InputError, match="another model"):
        repair(path, against=tiny, replace=True)
    seal(tiny, output=f"{path}.seal")
    with pytest.raises(InputError, match="another model"):
        repair(path, against=tiny, replace=True)


@pytest.mark.parametrize("means", ["seal", "against", "sha256"])
def test_a_proof_of_one_file_is_for_the_weights_of_a_model_with_a_projector(tiny, sound, bits, store, means):
    projector = gguf_bytes({"general.architecture": "clip"}, [])
    weights, _ = ollama_model(store, "eyes:latest", [("model", sound), ("projector", projector)])
    given = {
        "seal": {"seal": seal(weights).seal},
        "against": {"against": tiny},
        "sha256": {"sha256": sha256(sound), "guess": True},
    }
    weights.write_bytes(flipped(sound, bits[0]))
    assert repair("ollama:eyes", replace=True, **given[means]).files == (weights,)
    assert weights.read_bytes() == sound


@pytest.mark.parametrize("fill", [bytes, np.random.default_rng(0).bytes])
def test_a_matrix_that_is_lost_whole_is_mended(tiny, sound, saved, fill):
    tensor = open_model(tiny).by_name["blk.0.attn_q.weight"]
    path = saved(sound[: tensor.byte_offset] + fill(tensor.n_bytes) + sound[tensor.end :])
    repair(path, against=tiny, replace=True)
    assert path.read_bytes() == sound


def test_a_file_that_is_no_model_is_not_replaced_by_a_reference(tiny, saved):
    with pytest.raises(InputError, match="another model"):
        repair(saved(b"my notes"), against=tiny, replace=True)


def test_a_reference_that_fails_the_digest_is_refused(sound, bits, saved):
    with pytest.raises(InputError, match="damaged too"):
        reference = saved(flipped(sound, bits[1]), "ref.gguf")
        repair(saved(flipped(sound, *bits)), against=reference, sha256=sha256(sound), replace=True)


@pytest.mark.posix
def test_replace_swaps_the_file_behind_a_link_and_keeps_its_owner_and_mode(sound, bits, tmp_path):
    link = hub_file(tmp_path, "m.gguf", sound)
    seal(link)
    payload, owner = link.resolve(), (1234, 5678) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    payload.write_bytes(flipped(sound, *bits))
    os.chown(payload, *owner)
    payload.chmod(0o440)
    with payload.open("rb") as reader:
        assert repair(link, replace=True).replaced
        assert reader.read() == flipped(sound, *bits)
    after = payload.stat()
    assert (link.resolve(), link.read_bytes()) == (payload, sound)
    assert (after.st_uid, after.st_gid, after.st_mode & 0o7777) == (*owner, 0o440)
    assert (repair(link, replace=True).files, payload.stat().st_ino) == ((), after.st_ino)


@pytest.mark.parametrize("means", ["seal", "against"])
def test_replace_touches_only_the_damaged_shards_and_restores_a_missing_one(tmp_path, means):
    (tmp_path / "a").mkdir()
    first = build_model(tmp_path / "a" / "set.gguf", shard_tensors=3)
    paths = [tmp_path / "b" / path.name for path in open_model(first).paths]
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    given = {means: seal(first).seal if means == "seal" else first}
    paths[3].unlink()
    paths[-1].write_bytes(flipped(paths[-1].read_bytes(), 5))
    inode = paths[0].stat().st_ino
    assert repair(paths[0], replace=True, **given).files == (paths[3], paths[-1])
    assert (open_model(paths[0]).sha256(), paths[0].stat().st_ino) == (open_model(first).sha256(), inode)


def test_replace_keeps_a_newer_version_that_arrived_meanwhile(sound, bits, saved, monkeypatch):
    seal(saved(sound))
    path, write_file = saved(flipped(sound, *bits)), destination.write_file
    monkeypatch.setattr(destination, "write_file", lambda *given: (write_file(*given), saved(b"newer"))[0])
    with pytest.raises(ChangedError):
        repair(path, replace=True)
    assert path.read_bytes() == b"newer"


@pytest.mark.posix
def test_replace_on_a_full_disk_leaves_the_model_as_it_was(sound, bits, saved, tmp_path):
    import resource

    seal(saved(sound))
    path, limits = saved(flipped(sound, *bits)), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(sound) // 2, limits[1]))
    try:
        with pytest.raises(OutputError, match="Can't write"):
            repair(path, replace=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (path.read_bytes(), len(names_in(tmp_path))) == (flipped(sound, *bits), 2)


@pytest.mark.parametrize("source", ["name", "flag"])
def test_a_digest_proves_a_guess(cli, sound, bits, saved, source):
    path = saved(flipped(sound, bits[0]), f"sha256-{sha256(sound)}" if source == "name" else "m.gguf")
    ran = cli(
        "repair", path, "--guess", "--replace", *(("--sha256", sha256(sound)) if source == "flag" else ())
    )
    assert (ran.status, "verified" in ran.out, path.read_bytes()) == (0, True, sound)


@pytest.mark.parametrize(("with_digest", "status"), [(False, 0), (True, 1)])
def test_a_guess_that_is_not_proved_replaces_nothing(cli, sound, bits, saved, tmp_path, with_digest, status):
    command = "repair", saved(flipped(sound, *bits)), "--guess", *(("--sha256", sha256(sound)) * with_digest)
    assert cli(*command, "--replace").status == 2
    assert command[1].read_bytes() == flipped(sound, *bits)
    ran = cli(*command, "-o", tmp_path / "copy")
    assert (ran.status, "verified" in ran.out) == (status, False)
    assert (tmp_path / "copy").read_bytes() == flipped(sound, bits[1])


def test_seal_refuses_a_file_that_fails_its_digest(cli, sound, bits, saved, tmp_path):
    path = saved(flipped(sound, bits[1]), f"sha256-{sha256(sound)}")
    ran = cli("seal", path)
    assert (ran.status, "fails the SHA-256" in ran.err, names_in(tmp_path)) == (2, True, [path.name])
    assert cli("seal", saved(sound), "--sha256", "0" * 64).status == 2
    assert "verified" in cli("seal", saved(sound), "--sha256", sha256(sound)).out


def test_a_seal_of_a_damaged_copy_does_not_outrank_the_digest(sound, bits, saved):
    made = seal(saved(flipped(sound, bits[1])))
    with pytest.raises(InputError, match="already damaged"):
        repair(saved(sound, f"sha256-{sha256(sound)}"), seal=made.seal, replace=True)


def test_a_store_is_sealed_outside_its_blobs_and_mended_in_one_command(cli, store, sound, bits, large):
    blob, params = ollama_model(store, "tiny:latest", [("model", sound), ("params", b"{}")])
    ollama_model(store, "large:1b", [("model", large)])
    blobs = names_in(store / "blobs")
    sealed = cli("seal", "ollama:", "--json").json
    assert [one["model"] for one in sealed["models"]] == ["ollama:large:1b", "ollama:tiny:latest"]
    again = cli("seal", store, "--json")
    assert (again.status, again.json["models"], len(again.json["skipped"])) == (0, [], 3)
    blob.write_bytes(zeroed(flipped(sound, *bits), 0, 4096))
    ran = cli("repair", store, "--replace")
    assert (ran.status, ran.out.splitlines()[0]) == (0, "1 mended, 2 verified, 0 refused, 0 skipped")
    assert (blob.read_bytes(), names_in(store / "blobs")) == (sound, blobs)
    params.write_bytes(b"{]")
    ran = cli("repair", "ollama:", "--replace")
    assert (ran.status, "ollama pull tiny:latest" in ran.out) == (2, True)


@pytest.mark.parametrize("means", ["seal", "against"])
def test_of_several_models_only_the_damaged_are_copied_and_a_refusal_stops_no_other(
    sound, bits, tmp_path, means
):
    models, backup = tmp_path / "models", tmp_path / "backup"
    models.mkdir()
    for name in ("a.gguf", "b.gguf"):
        (models / name).write_bytes(sound)
    if means == "seal":
        seal(models, output=backup)
    else:
        shutil.copytree(models, backup)
    for name in ("0-new.gguf", "b.gguf"):
        (models / name).write_bytes(flipped(sound, *bits))
    result = repair(models, output=tmp_path / "out", **{means: backup})
    assert [refusal.model for refusal in result.refused] == [str(models / "0-new.gguf")]
    assert {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()} == {"b.gguf": sound}


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ((), "--replace"),
        (("--replace", "-o", "out"), "either"),
        (("--replace",), "no seal"),
        (("--replace", "--guess", "--against", "ref"), "either"),
        (("--replace", "--sha256", "abc"), "64 hex"),
    ],
)
def test_options_that_make_no_repair_are_refused(cli, sound, saved, options, words):
    ran = cli("repair", saved(sound), *options)
    assert (ran.status, words in ran.err) == (2, True)
