"""The processes that use a file. They go on with the old one if it is replaced, or prevent that."""

import contextlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec
import psutil

from faultscope.base.system import system


class Holder(msgspec.Struct, frozen=True):
    """A process that has a file open or mapped, or was started with its name."""

    pid: int
    name: str


def holders_of(paths: Iterable[Path]) -> tuple[Holder, ...]:
    """Those that this user may look at. Call it before the swap, while the files have their names."""
    wanted = {os.path.realpath(path) for path in paths}
    ours = psutil.Process()
    family = {process.pid for process in (ours, *ours.parents(), *ours.children(recursive=True))}
    holders = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            # Whoever started this command has the model's name among its arguments too.
            by_name = process.pid not in family and any(name in wanted for name in _named_files(process))
            if process.pid != ours.pid and (by_name or any(name in wanted for name in _held_files(process))):
                holders.append(Holder(process.pid, _name(process)))
    return tuple(holders)


def _name(process: psutil.Process) -> str:
    try:
        return process.name()
    except (psutil.AccessDenied, OSError):
        return Path(process.cmdline()[0]).name


def _held_files(process: psutil.Process) -> Iterator[str]:
    yield from (file.path for file in process.open_files())
    yield from system.mapped_paths(process)


def _named_files(process: psutil.Process) -> Iterator[str]:
    """A server that has read the model into its own memory shows only by its arguments."""
    folder = process.cwd()
    return (os.path.realpath(Path(folder, word.rpartition("=")[2])) for word in process.cmdline()[1:])
