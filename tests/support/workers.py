"""Functions that tests of the operating system run in a worker."""

import contextlib
from pathlib import Path

from faultscope.base.system import system

_kept = contextlib.ExitStack()


def keep_a_long_file(n_bytes):
    """Its path, and its length as one who opens that path finds it."""
    file, path = _kept.enter_context(system.worker_file())
    system.extend_sparsely(file, n_bytes)
    with Path(path).open("rb") as again:
        return path, again.seek(0, 2)


def call_user_function(function):
    return function.call(convert=float)
