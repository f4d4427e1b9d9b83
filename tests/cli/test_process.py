"""The command as a process: pipes, signals, and what reaches the terminal."""

import os
import signal
import subprocess
import sys

import pytest

from faultscope.base.system import system
from tests.support.ggufs import flipped
from tests.support.stores import names_in

# Each stops at a known point, says so, and waits there for the test's signal.
WHILE_WRITING = """
import sys, time, faultscope.faults.copy as copy
copy.copy_shard = lambda *_: (print(flush=True), time.sleep(60))
"""
WHILE_STARTING = """
import sys, time
class Slow:
    def find_spec(self, name, *_):
        if name == {module!r}:
            print(flush=True), time.sleep(60)
sys.meta_path.insert(0, Slow())
"""
RUN = "from faultscope.__main__ import run; run()"


def paused(script, *arguments):
    command = [sys.executable, "-c", script + RUN, *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert process.stdout.readline() == "\n"
    return process


def copying(tiny, output):
    return "inject", tiny, "--bit", 400_000, "--no-eval", "-o", output


@pytest.mark.parametrize(("name", "flag"), [("check", "--against"), ("diff", "--json")])
def test_a_closed_pipe_keeps_the_exit_status(tiny, tmp_path, name, flag):
    (tmp_path / "bad.gguf").write_bytes(flipped(tiny.read_bytes(), 400_000))
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "faultscope", name, tmp_path / "bad.gguf", flag, tiny]
    ran = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (ran.returncode, ran.stderr) == (1, b"")


@pytest.mark.posix
@pytest.mark.parametrize("number", system.STOP_SIGNALS)
def test_a_signal_leaves_no_draft(tiny, tmp_path, number):
    if signal.getsignal(number) is signal.SIG_IGN:
        pytest.skip("the tests run with that signal ignored")
    process = paused(WHILE_WRITING, *copying(tiny, tmp_path / "copy.gguf"))
    assert list(tmp_path.glob(".*.part"))
    process.send_signal(number)
    assert (process.communicate()[1], process.returncode) == ("interrupted\n", 128 + number)
    assert names_in(tmp_path) == []


def test_the_next_writer_removes_a_killed_commands_draft_but_not_a_live_one(cli, tiny, tmp_path):
    process = paused(WHILE_WRITING, *copying(tiny, tmp_path / "never.gguf"))
    assert cli(*copying(tiny, tmp_path / "a.gguf")).status == 0
    process.kill()
    process.communicate()
    assert list(tmp_path.glob(".*.part"))
    assert cli(*copying(tiny, tmp_path / "b.gguf")).status == 0
    assert names_in(tmp_path) == ["a.gguf", "b.gguf"]


@pytest.mark.posix
@pytest.mark.parametrize("module", ["click", "faultscope.cli.layout"])
def test_ctrl_c_during_start_up_prints_no_traceback(tiny, module):
    process = paused(WHILE_STARTING.format(module=module), "inspect", tiny)
    process.send_signal(signal.SIGINT)
    assert process.communicate()[1] in ("", "interrupted\n")
    assert process.returncode in (-signal.SIGINT, 128 + signal.SIGINT)


@pytest.mark.parametrize(
    "arguments", [("{}",), ("--{}",), ("inspect", "a", "{}"), ("seal", "a", "--{}"), ("inspect", "{}")]
)
def test_an_error_shows_an_arguments_escapes_as_text(cli, arguments):
    ran = cli(*(argument.format("\x1b]0;title\x07") for argument in arguments))
    assert (ran.status, "title" in ran.err, "\x1b" in ran.err or "\x07" in ran.err) == (2, True, False)


@pytest.mark.parametrize(
    "arguments",
    [("check", "{0}", "{0}2", "--json"), ("seal", "{0}", "{0}2", "--json"), ("inspect", "a", "{0}")],
)
def test_a_urls_secrets_are_never_printed(cli, arguments):
    """None of these opens the address."""
    ran = cli(*(argument.format("http://me:secret@127.0.0.1/m.gguf?key=secret") for argument in arguments))
    assert (ran.status, "127.0.0.1/m.gguf" in ran.out + ran.err, "secret" in ran.out + ran.err) == (
        2,
        True,
        False,
    )
