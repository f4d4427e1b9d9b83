"""Outputs are whole or absent and never harm an input; text reads alike however it was saved."""

import codecs
import os
import tempfile
from pathlib import Path

import pytest

from faultscope.base import files
from faultscope.base.errors import InputError, OutputError
from faultscope.base.files import atomic_output, atomic_outputs, read_text


@pytest.fixture
def home(tmp_path, monkeypatch):
    """The working folder, with `model.gguf` and several other ways to reach it."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    Path("model.gguf").write_bytes(b"precious")
    Path("deep/er").mkdir(parents=True)
    Path("soft").symlink_to("model.gguf")
    Path("softer").symlink_to("soft")
    Path("hard").hardlink_to("model.gguf")
    Path("here").symlink_to(".")
    Path("jump").symlink_to("deep/er")
    return tmp_path


def write(path, **options):
    with atomic_output(path, **options) as draft:
        draft.write_bytes(b"new")


SPELLINGS = [
    *("model.gguf", "./model.gguf", "model.gguf/", "model.gguf/.", "~/model.gguf"),
    *("deep/../model.gguf", "absent/../model.gguf", "jump/../../model.gguf", "here/here/model.gguf"),
    *("soft", "softer", "hard"),
]


@pytest.mark.parametrize("output", SPELLINGS)
def test_no_spelling_of_an_input_is_written_to(output, home):
    for source in ("model.gguf", "softer", "hard", "~/here/soft"):
        with pytest.raises(OutputError, match="never written to"):
            write(output, force=True, inputs=[source])
    assert Path("softer").read_bytes() == b"precious"


@pytest.mark.parametrize("output", SPELLINGS)
def test_no_spelling_of_an_existing_file_is_replaced_without_force(output, home):
    with pytest.raises(OutputError, match="Pass `force`"):
        write(output, force=False)
    assert Path("softer").read_bytes() == b"precious"


@pytest.mark.parametrize("link", ["soft", "hard"])
def test_force_replaces_a_link_and_not_what_it_leads_to(link, home):
    write(link, force=True)
    assert (Path(link).read_bytes(), Path("model.gguf").read_bytes()) == (b"new", b"precious")


@pytest.mark.posix
@pytest.mark.parametrize("output", ["deep", "jump", "pipe", "", "..", "model.gguf/copy"])
def test_only_a_file_can_be_an_output(output, home):
    os.mkfifo("pipe")
    with pytest.raises(OutputError):
        write(output, force=True)
    assert Path("pipe").is_fifo() and Path("jump").is_symlink()


@pytest.mark.parametrize("name", ["new/folder/copy", "~nobody-at-all.gguf", "x" * 255])
def test_an_output_gets_its_name_and_its_folders(name, home):
    write(name, force=False)
    assert read_text(name) == Path(name).read_text() == "new"


@pytest.mark.posix
def test_a_write_that_runs_out_of_room_leaves_everything_as_it_was(home):
    import resource

    before, limits = sorted(home.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    with (
        pytest.raises(OutputError, match="Can't write"),
        atomic_outputs(["first", "model.gguf"], force=True) as (small, large),
    ):
        small.write_bytes(b"fits")
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
        try:
            large.write_bytes(bytes(5000))
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (sorted(home.iterdir()), Path("model.gguf").read_bytes()) == (before, b"precious")


@pytest.mark.parametrize("links", [True, False])
def test_of_two_writers_of_one_new_output_the_second_fails(tmp_path, monkeypatch, links):
    def refuse(*_):
        raise PermissionError

    if not links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    with (
        pytest.raises(OutputError, match="meanwhile"),
        atomic_outputs([tmp_path / "a", tmp_path / "b"], force=False),
    ):
        write(tmp_path / "b", force=False)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"b": b"new"}


def test_replacing_a_set_looks_at_each_file_a_few_times(tmp_path, monkeypatch):
    names = files.shard_names("m-00001-of-00200.gguf")
    for folder in "ab":
        (tmp_path / folder).mkdir()
        for name in names:
            (tmp_path / folder / name).touch()
    stat, looks = os.stat, []
    monkeypatch.setattr(os, "stat", lambda *given, **more: looks.append(given) or stat(*given, **more))
    with atomic_outputs(
        [tmp_path / "b" / name for name in names], force=True, inputs=[tmp_path / "a" / names[0]]
    ):
        pass
    assert len(names) <= len(looks) < 10 * len(names)


def test_an_interrupted_write_leaves_nothing(tmp_path):
    with pytest.raises(KeyboardInterrupt), atomic_output(tmp_path / "copy", force=False) as draft:
        draft.write_bytes(b"half")
        raise KeyboardInterrupt
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_text_reads_alike_however_an_editor_saved_it(mark, encoding, newline, tmp_path):
    (tmp_path / "text").write_bytes(mark + f"café{newline}猫{newline}".encode(encoding))
    assert read_text(tmp_path / "text") == "café\n猫\n"


@pytest.mark.parametrize(
    ("data", "words"),
    [("café x".encode("cp1252"), "byte 3"), ("text".encode("utf-16-le"), "UTF-16"), (None, "No such file")],
)
def test_text_that_cannot_be_read_says_why(data, words, tmp_path):
    if data:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(InputError, match=words):
        read_text(tmp_path / "text")


@pytest.mark.posix
def test_endless_text_stops_at_the_limit(monkeypatch):
    monkeypatch.setattr(files, "MAX_TEXT_BYTES", 1 << 20)
    with pytest.raises(InputError, match="1 MiB"):
        read_text("/dev/zero")


@pytest.mark.posix
def test_a_user_without_a_home_gets_a_private_cache(cli, tiny, home, monkeypatch):
    import pwd

    for name in ("HOME", "XDG_CACHE_HOME", "FAULTSCOPE_CACHE"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.setattr(tempfile, "tempdir", str(home))
    assert cli("inject", tiny, "--random", 1, "--tokens", 8, "--threads", 1).status == 0
    cache = files.cache_dir()
    assert cache.parent == home and any(cache.iterdir()) and not Path("~").exists()
    cache.chmod(0o777)
    with pytest.raises(OutputError, match="FAULTSCOPE_CACHE"):
        files.cache_dir()
