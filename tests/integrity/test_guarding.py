"""A folder that is checked from cron: protection is never lost in silence."""

import hashlib
import os
from pathlib import Path

import psutil
import pytest

import faultscope
from faultscope import SourceError, check, repair, seal
from faultscope.base.errors import FormatError
from faultscope.integrity.seal.file import open_seal
from faultscope.layout.sources import LocalFile
from faultscope.layout.sources.disk import DiskCopy, cached_pieces, can_read_disk
from tests.support.ggufs import flipped
from tests.support.models import build_model
from tests.support.seals import as_version_1, drop_from_cache, no_loader  # noqa: F401 (a fixture)
from tests.support.stores import ollama_model, sha256
from tests.support.versions import with_harmless_flip, with_visible_flip

pytestmark = pytest.mark.usefixtures("no_loader")


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "models").mkdir()
    for seed, name in enumerate("ab"):
        build_model(tmp_path / "models" / f"{name}.gguf", seed=seed)
    seal(tmp_path / "models")
    return tmp_path / "models"


def verdicts(*names, **options):
    return {Path(model.name).name: model.verdict for model in check(names, **options).models}


def test_all_is_quiet_until_something_fails(cli, folder):
    for command in (["check"], ["seal"], ["repair", "--replace"]):
        assert cli(*command, folder, "--quiet")[:] == (0, "", "")
    path = folder / "a.gguf"
    path.write_bytes(with_visible_flip(path.read_bytes(), path))
    ran = cli("check", folder, "--quiet")
    assert (ran.status, "a.gguf" in ran.out, "b.gguf" in ran.out) == (1, True, False)


@pytest.mark.parametrize("loss", ["empty", "ruined", "another's", "stale"])
def test_a_seal_that_no_longer_protects_fails_the_check_and_is_not_taken_for_done(cli, folder, loss):
    path = folder / "a.gguf.seal"
    if loss == "stale":
        build_model(folder / "a.gguf", seed=7)
    else:
        other = (folder / "b.gguf.seal").read_bytes()
        path.write_bytes({"empty": b"", "ruined": other[:9000], "another's": other}[loss])
    assert verdicts(folder) == {"a.gguf": "unprotected", "b.gguf": "sound"}
    result = seal(folder)
    assert [Path(each.name).name for each in result.skipped if "sealed already" in each.reason] == ["b.gguf"]
    if loss in ("another's", "stale"):
        assert len(result.refused) == 1
        seal(folder, force=True)
    assert cli("check", folder).out.count("\nverified: ") == 2


def test_a_worn_seal_still_protects_and_is_renewed(folder):
    path = folder / "a.gguf.seal"
    path.write_bytes(flipped(path.read_bytes(), 70))
    result = check(folder)
    assert (result.sound, [warning.kind for warning in result.warnings]) == (True, ["worn_seal"])
    assert (len(seal(folder).models), open_seal(path).worn) == (1, False)


@pytest.mark.parametrize("version", [1, 2])
def test_a_sealed_model_that_is_gone_fails_the_check(cli, folder, version):
    for name in "ab":
        if version == 1:
            as_version_1(folder / f"{name}.gguf.seal")
        (folder / f"{name}.gguf").unlink()
        assert verdicts(folder)[f"{name}.gguf"] == "missing"
    assert cli("check", folder / "..").status != 0


def test_a_folder_of_seals_misses_only_the_models_of_the_folders_checked(folder, tmp_path):
    (tmp_path / "others").mkdir()
    other = build_model(tmp_path / "others" / "c.gguf")
    seal([folder, other], output=tmp_path / "seals")
    assert set(verdicts(tmp_path).values()) == {"sound"}
    for path in (other, folder / "a.gguf", folder / "a.gguf.seal"):
        path.unlink()
    assert verdicts(folder, seal=tmp_path / "seals") == {"a.gguf": "missing", "b.gguf": "sound"}


def test_a_linked_subfolder_is_checked_once(folder, tmp_path, tiny):
    (tmp_path / "disk").mkdir()
    (tmp_path / "disk" / "c.gguf").write_bytes(with_visible_flip(tiny.read_bytes(), tiny))
    (folder / "more").symlink_to(tmp_path / "disk")
    (tmp_path / "disk" / "back").symlink_to(folder)
    assert [model.verdict for model in check(folder).models] == ["sound", "sound", "damaged"]


def test_an_empty_or_unreadable_folder_stops_no_other(folder, tmp_path, monkeypatch):
    for path in (tmp_path / "empty", folder / "lost+found"):
        path.mkdir()
    iterdir = Path.iterdir

    def denying(path):
        if path.name in ("lost+found", "private"):
            raise PermissionError(13, "Permission denied")
        return iterdir(path)

    monkeypatch.setattr(Path, "iterdir", denying)
    assert check([folder, folder / "lost+found"]).sound
    (folder / "private").mkdir()
    expected = {"empty": "refused", "private": "refused", "a.gguf": "sound", "b.gguf": "sound"}
    assert verdicts(tmp_path / "empty", folder) == expected


def test_a_blob_that_has_its_digest_is_never_called_damaged(cli, tiny, tmp_path):
    ollama_model(tmp_path, "m:latest", [("model", with_visible_flip(tiny.read_bytes(), tiny))])
    ran = cli("check", tmp_path)
    assert (ran.status, ran.out.startswith("misbuilt"), "damaged" in ran.out) == (1, True, False)


def test_bytes_that_were_published_after_the_last_tensor_are_no_damage(tiny, tmp_path):
    ollama_model(tmp_path, "m:latest", [("model", tiny.read_bytes() + b"a signature" * 9)])
    result = check(tmp_path)
    assert (result.sound, [warning.kind for warning in result.warnings]) == (True, ["surplus_bytes"])
    assert "published so" in result.warnings[0].message


def test_a_file_that_was_published_with_trailing_bytes_is_sealed_mended_and_run(tiny, tmp_path):
    data = tiny.read_bytes() + b"a signature" * 9
    digest, plain = hashlib.sha256(data).hexdigest(), tmp_path / "plain.gguf"
    named = tmp_path / f"sha256-{digest}.gguf"
    for path in (plain, named):
        path.write_bytes(data)
    with pytest.raises(FormatError, match="trailing bytes"):
        seal(plain)
    assert (seal(named).findings, seal(plain, sha256=digest).findings) == ((), ())
    assert check(plain).sound
    assert faultscope.evaluate(named, tokens=8).ppl == faultscope.evaluate(tiny, tokens=8).ppl
    plain.write_bytes(data[:-1] + b"?")
    assert repair(plain, replace=True).verified and plain.read_bytes() == data
    named.write_bytes(data + b"more")
    with pytest.raises(FormatError, match="trailing bytes"):
        faultscope.evaluate(named, tokens=8)


@pytest.fixture
def on_a_disk(folder):
    path = folder / "a.gguf"
    drop_from_cache(path)
    if not can_read_disk(LocalFile.open(path)) or cached_pieces(LocalFile.open(path)):
        pytest.skip("The temporary folder is in memory.")
    return path


def test_the_disk_is_read_although_the_file_is_cached(on_a_disk):
    data, file = on_a_disk.read_bytes(), LocalFile.open(on_a_disk)
    assert cached_pieces(file)
    assert DiskCopy.of(file).read(1001, 70_000) == data[1001:71_001]
    check(on_a_disk)
    before = psutil.Process().io_counters().read_bytes
    assert check(on_a_disk).models[0].proofs
    assert psutil.Process().io_counters().read_bytes - before >= len(data)


def put_on_disk(monkeypatch, path, data):
    """Direct reads of this version of the file give `data`, while the cache keeps what was written."""
    inode, read = os.stat(path).st_ino, DiskCopy.read  # noqa: PTH116

    def direct(file, start, n_bytes):
        return data[start : start + n_bytes] if file.version.inode == inode else read(file, start, n_bytes)

    monkeypatch.setattr(DiskCopy, "read", direct)


def test_a_flip_in_the_cache_alone_is_blamed_on_the_memory(cli, on_a_disk, monkeypatch):
    sound = on_a_disk.read_bytes()
    on_a_disk.write_bytes(cached := with_visible_flip(sound, on_a_disk))
    put_on_disk(monkeypatch, on_a_disk, sound)
    result = check(on_a_disk)
    assert (result.models[0].verdict, [f.kind for f in result.findings]) == ("bad_memory", ["bad_memory"])
    assert "iflag=nocache" in result.findings[0].message
    with pytest.raises(SourceError, match="memory and not the file"):
        repair(on_a_disk, replace=True)
    assert cli("seal", on_a_disk, "--force").status == 2
    assert on_a_disk.read_bytes() == cached


@pytest.mark.parametrize("proof", ["seal", "sha256"])
def test_a_flip_on_the_disk_alone_is_found_and_mended_from_the_cache(on_a_disk, monkeypatch, proof):
    sound, inode = on_a_disk.read_bytes(), on_a_disk.stat().st_ino
    options = {"sha256": sha256(sound)} if proof == "sha256" else {}
    if options:
        Path(f"{on_a_disk}.seal").unlink()
    put_on_disk(monkeypatch, on_a_disk, with_harmless_flip(sound, on_a_disk))
    result = check(on_a_disk, **options)
    assert ([f.kind for f in result.findings], result.models[0].proofs) == (["bad_disk"], ())
    assert repair(on_a_disk, replace=True, **options).replaced
    assert (on_a_disk.stat().st_ino != inode, check(on_a_disk, **options).sound) == (True, True)


def test_only_a_proof_makes_a_model_verified(folder, cli):
    (folder / "a.gguf.seal").unlink()
    lines = cli("check", folder).out.splitlines()
    assert lines[0] == "2 models: 1 sound, 1 verified"
    assert [line.partition(":")[0] for line in lines[1:3]] == ["sound", "verified"]
    lines = cli("repair", folder, "--guess", "--replace").out.splitlines()
    assert lines[0].startswith("0 mended, 1 sound, 1 verified, 0 refused")
    assert [line.partition(":")[0] for line in lines[1:3]] == ["sound", "verified"]
