"""What `repair --replace` takes away can be put back, and those who still use it are named."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from faultscope import FormatError, InputError, inject, repair, seal
from faultscope.layout.container import open_model
from tests.support.ggufs import flipped
from tests.support.models import build_model
from tests.support.seals import no_loader  # noqa: F401 (a fixture)
from tests.support.stores import names_in, ollama_model
from tests.support.versions import with_visible_flip

pytestmark = pytest.mark.usefixtures("no_loader")

# Of a file that held `OLD` and was replaced by `NEW`. Never write it again.
FIXTURE = Path(__file__).parent / "fixtures" / "version1.undo"
OLD, NEW = b"GGUF, as the user had it" * 20, b"GGUF, as it was mended" * 10


@pytest.fixture
def damaged(tiny, saved):
    seal(path := saved(tiny.read_bytes()))
    path.write_bytes(with_visible_flip(tiny.read_bytes(), tiny))
    return path


def test_the_printed_command_undoes_a_repair_once(cli, damaged, follow):
    before = damaged.read_bytes()
    follow(cli("repair", damaged, "--replace").out)
    assert damaged.read_bytes() == before
    ran = cli("repair", damaged, "--undo")
    assert (ran.status, "no repair" in ran.err) == (2, True)


def test_an_undo_file_of_version_1_still_applies(saved):
    shutil.copy(FIXTURE, f"{saved(NEW)}.1.undo")
    assert repair(saved(NEW), undo=True).files[0].read_bytes() == OLD


def test_repairs_that_were_insisted_on_are_undone_in_turn(saved, tmp_path):
    versions = [build_model(tmp_path / f"{quant}.gguf", quant=quant) for quant in ("Q8_0", "Q4_0", "F16")]
    path = saved(versions[0].read_bytes())
    for version in versions[1:]:
        repair(path, against=version, replace=True, insist=True)
    for version in versions[1::-1]:
        repair(path, undo=True)
        assert path.read_bytes() == version.read_bytes()


def test_an_undo_takes_no_later_change_away_and_needs_a_whole_record(damaged):
    record = repair(damaged, replace=True).undo_file
    mended, kept = damaged.read_bytes(), record.read_bytes()
    damaged.write_bytes(later := flipped(mended, 8 * 30_000))
    with pytest.raises(InputError, match="has changed since"):
        repair(damaged, undo=True)
    assert damaged.read_bytes() == later
    damaged.write_bytes(mended)
    record.write_bytes(flipped(kept, 8 * 70))
    with pytest.raises(FormatError, match="is damaged"):
        repair(damaged, undo=True)
    assert damaged.read_bytes() == mended


def test_a_set_is_undone_by_any_of_its_names(tmp_path):
    paths = open_model(build_model(tmp_path / "set.gguf", shard_tensors=3)).paths
    seal(paths[0])
    paths[3].unlink()
    paths[-1].write_bytes(paths[-1].read_bytes() + b"surplus")
    before = {name: (tmp_path / name).read_bytes() for name in names_in(tmp_path)}
    repair(paths[1], replace=True)
    assert len(repair(paths[2], undo=True).files) == 2
    assert {name: (tmp_path / name).read_bytes() for name in names_in(tmp_path)} == before


def test_a_repair_that_stopped_before_a_missing_shard_is_undone(tmp_path):
    paths = open_model(build_model(tmp_path / "set.gguf", shard_tensors=3)).paths
    seal(paths[0])
    paths[0].write_bytes(before := paths[0].read_bytes() + b"surplus")
    paths[3].unlink()
    repair(paths[0], replace=True)
    paths[3].unlink()
    repair(paths[0], undo=True)
    assert (paths[0].read_bytes(), paths[3].exists()) == (before, False)


def test_a_store_is_undone_in_one_command(cli, tiny, tmp_path):
    blob, _ = ollama_model(tmp_path, "m:latest", [("model", tiny.read_bytes()), ("params", b"{}")])
    seal(tmp_path)
    blob.write_bytes(before := with_visible_flip(tiny.read_bytes(), tiny))
    assert repair(tmp_path, replace=True).models[0].undo_file.parent.name == "seals"
    assert (cli("repair", tmp_path, "--undo").status, blob.read_bytes()) == (0, before)


def test_whatever_holds_a_private_models_bytes_is_private_too(tiny, saved, tmp_path):
    (path := saved(tiny.read_bytes())).chmod(0o600)
    seal(path)
    inject(path, bits=400_000, output=tmp_path / "faulty", evaluate=False)
    path.write_bytes(with_visible_flip(tiny.read_bytes(), tiny))
    repair(path, output=tmp_path / "copy")
    repair(path, replace=True)
    assert [each.stat().st_mode & 0o777 for each in tmp_path.iterdir()] == [0o600] * 5


def test_a_process_that_maps_the_old_file_is_named(cli, damaged):
    code = "import mmap, os; m = mmap.mmap(os.open(os.getenv('M'), 0), 0, prot=1); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"M": str(damaged)}}
    with subprocess.Popen([sys.executable, "-c", code], **pipes) as server:
        server.stdout.readline()
        ran = cli("repair", damaged, "--replace", "--quiet")
        server.communicate(b"\n")
    assert (ran.out.count("pid "), f"pid {server.pid}" in ran.out, "Restart" in ran.out) == (1, True, True)
