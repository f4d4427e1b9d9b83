"""What differs between operating systems does the same job on each of them."""

import ast
import contextlib
import json
import mmap
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest

from faultscope.base.drafts import drafts_in
from faultscope.base.errors import FunctionError
from faultscope.base.files import atomic_output
from faultscope.base.functions import UserFunction
from faultscope.base.system import system
from faultscope.campaign.store.database import SCHEMA, Database
from faultscope.layout.sources import LocalFile
from faultscope.layout.sources.base import ChangedError
from faultscope.layout.sources.disk import DiskCopy, can_read_disk
from faultscope.llamacpp.process import Worker
from tests.support import workers
from tests.support.models import build_model

pytestmark = pytest.mark.fast

WINDOWS = sys.platform == "win32"
AWKWARD = ["plain", r"C:\my models\a.gguf", "it's", "$HOME `id` %PATH%", "a;b&c|d", "1,2", "@x", "$\u2019;猫"]


def faultscope(*arguments, **options):
    return subprocess.run([sys.executable, "-m", "faultscope", *arguments], capture_output=True, **options)


def test_both_systems_define_the_same_names():
    def public(name):
        tree = ast.parse(Path(system.__file__).with_name(name).read_text("utf-8"))
        names = {
            node.name: [arg.arg for arg in node.args.args] for node in tree.body if hasattr(node, "args")
        }
        names |= {getattr(node.targets[0], "id", "_"): [] for node in tree.body if hasattr(node, "targets")}
        return {name: arguments for name, arguments in names.items() if not name.startswith("_")}

    assert public("posix.py") == public("windows.py")


def test_a_command_line_splits_into_its_words():
    assert system.command_words(system.command_line(AWKWARD)) == AWKWARD


def test_the_shell_passes_on_each_word_as_it_was():
    shell = "pwsh" if WINDOWS else "sh"
    if not shutil.which(shell):
        pytest.skip(f"needs {shell}")
    show = "import json, os, sys; print(json.dumps([os.getenv('WORD'), *sys.argv[1:]]))"
    line = ("& " if WINDOWS else "") + system.command_line([sys.executable, "-c", show, *AWKWARD])
    ran = subprocess.run([shell, "-c", system.with_variable("WORD", "it's $a", line)], capture_output=True)
    assert json.loads(ran.stdout) == ["it's $a", *AWKWARD]


def test_a_write_shows_though_its_time_was_set_back(tmp_path):
    (path := tmp_path / "file").write_bytes(b"before")
    file, status = LocalFile.open(path), path.stat()
    assert file.read(0, 6) == b"before"
    # Longer than a tick of the file system's clock.
    time.sleep(0.05)
    path.write_bytes(b"after!")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(ChangedError):
        file.read(0, 6)


@pytest.mark.parametrize("platform", ["linux", "darwin"] if sys.platform == "linux" else [sys.platform])
def test_the_disks_copy_is_read_from_any_byte_to_the_last(tmp_path, monkeypatch, platform):
    # Linux takes macOS's calls too, though they drop nothing from its cache.
    monkeypatch.setattr(sys, "platform", platform)
    data = bytes(range(251)) * 1000
    (tmp_path / "file").write_bytes(data)
    file = LocalFile.open(tmp_path / "file")
    if not can_read_disk(file):
        assert platform != "darwin"
        pytest.skip("files are served only through the cache")
    for start, n_bytes in [(0, 10), (65_530, 20), (70_001, 1 << 20)]:
        assert DiskCopy.of(file).read(start, n_bytes) == data[start : start + n_bytes]


def is_open_to_all(path):
    if WINDOWS:
        return any(entry["user"] == "WD" for entry in system._entries(path))
    return bool(path.stat().st_mode & 0o004)


@pytest.fixture
def public_folder(tmp_path):
    if WINDOWS:
        subprocess.run(["icacls", tmp_path, "/grant", "*S-1-1-0:(OI)(CI)R"], capture_output=True)
    (tmp_path / "original").touch()
    if not is_open_to_all(tmp_path / "original"):
        pytest.skip("new files are private here")
    return tmp_path


@pytest.mark.parametrize("private", [False, True])
def test_a_copy_is_open_to_no_more_users_than_its_original(public_folder, private):
    original, copy = public_folder / "original", public_folder / "copy"
    if private:
        system.make_private(original)
    with atomic_output(copy, force=False, like=original) as draft:
        draft.write_bytes(b"weights")
    assert (is_open_to_all(copy), copy.read_bytes()) == (not private, b"weights")


@pytest.mark.skipif(WINDOWS or os.getuid() != 0, reason="only root can give a file to any group")
def test_what_one_group_may_read_is_not_copied_for_another(public_folder):
    (original := public_folder / "original").chmod(0o640)
    os.chown(original, -1, 54321)
    system.create_like(public_folder / "copy", original)
    assert not (public_folder / "copy").stat().st_mode & 0o077


def test_a_private_results_files_journal_is_private_and_goes(public_folder):
    journal = public_folder / "run.db-journal"
    with contextlib.closing(Database(public_folder / "run.db", "rwc")) as database:
        database.query(SCHEMA[0])
        database.make_private()
        with database.transaction(writing=True):
            database.put("info", 0, 0, ["a user's text"])
            assert journal.stat().st_size and not is_open_to_all(journal)
        with database.transaction(writing=True):
            pass
        assert not journal.exists() and not is_open_to_all(public_folder / "run.db")


def test_only_dead_drafts_are_swept(tmp_path):
    for name in ("0123456789ab.lock", "0123456789ab-0.part"):
        (tmp_path / f".faultscope-{name}").touch()
    with drafts_in([tmp_path]) as (first,), drafts_in([tmp_path]):
        assert first.exists() and len(list(tmp_path.iterdir())) == 4
    assert not list(tmp_path.iterdir())


def test_a_worker_is_held_to_its_time_and_leaves_no_file():
    with Worker() as worker:
        path, n_bytes = worker.call(workers.keep_a_long_file, 1 << 33)
        assert n_bytes == 1 << 33
        for hang in (lambda: time.sleep(600), lambda: any(False for _ in iter(int, 1))):
            with pytest.raises(FunctionError, match="gave no answer"):
                worker.call(workers.call_user_function, UserFunction.of("metric", hang, 0.2))
    assert path.startswith("/dev/fd") or not Path(path).exists()


def test_the_memory_cap_leaves_room_for_a_mapped_file_and_ends(tmp_path):
    with (tmp_path / "large").open("wb+") as file:
        system.extend_sparsely(file, 1 << 30)
        with system.memory_cap(1 << 28, mapped_bytes=1 << 30):
            assert mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)[-1] == 0
    assert mmap.mmap(-1, 1 << 29, access=mmap.ACCESS_COPY)[-1] == 0


def test_a_pipe_gets_names_whole_and_a_pattern_reaches_the_files(tiny, tmp_path):
    shutil.copy(tiny, tmp_path / "猫 é.gguf")
    ran = faultscope("inspect", "*.gguf" if WINDOWS else "猫 é.gguf", cwd=tmp_path)
    assert ran.returncode == 0 and "猫 é.gguf".encode() in ran.stdout and b"\r" not in ran.stdout


@pytest.mark.skipif(not WINDOWS, reason="elsewhere a path is only bytes")
def test_a_user_whose_name_is_not_ascii_can_prove_a_build_and_quantize(tmp_path):
    (home := tmp_path / "José 猫").mkdir()
    source = build_model(home / "猫.gguf", quant="F16", head_quant="F16")
    env = os.environ | dict.fromkeys(("TMPDIR", "TEMP", "FAULTSCOPE_CACHE"), str(home))
    ran = faultscope("zoo", "build", source, "--quant", "Q8_0", "--json", env=env)
    assert ran.returncode == 0, ran.stderr
    assert Path(json.loads(ran.stdout)["files"][0]).stat().st_size < 0.6 * source.stat().st_size


def test_replacing_a_model_in_use_names_its_holder_and_loses_nothing(cli, tiny, tmp_path):
    sound, path = tiny.read_bytes(), Path(shutil.copy(tiny, tmp_path / "m.gguf"))
    assert cli("seal", path).status == 0
    damaged = sound[:-100] + bytes([sound[-100] ^ 4]) + sound[-99:]
    status = path.stat()
    path.write_bytes(damaged)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    path.chmod(0o444)
    before = sorted(tmp_path.iterdir())
    hold = "import sys; file = open(sys.argv[1], 'rb'); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys._base_executable, "-c", hold, path], **pipes) as holder:
        holder.stdout.readline()
        ran = faultscope("repair", path, "--replace")
    assert f"(pid {holder.pid})".encode() in ran.stdout + ran.stderr
    if WINDOWS:
        assert (ran.returncode, path.read_bytes(), sorted(tmp_path.iterdir())) == (2, damaged, before)
        ran = faultscope("repair", path, "--replace")
    assert (ran.returncode, path.read_bytes(), path.stat().st_mode & 0o222) == (0, sound, 0)
    assert cli("repair", path, "--undo").status == 0 and path.read_bytes() == damaged
