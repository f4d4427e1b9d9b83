"""Whole processes, timed from outside as a user would see them."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import psutil

_SAMPLE_EVERY_S = 0.5

# Linux starts a child's peak memory at its parent's, so a small process stands between us and the command.
_LAUNCH = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.executable, [sys.executable, *sys.argv[1:]], os.environ), 0)
print(f"\\n{time.perf_counter() - started} {usage.ru_utime + usage.ru_stime} {usage.ru_maxrss}")
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Timed(NamedTuple):
    seconds: float
    peak_bytes: int
    """The peak of the largest process, which is a worker if there are any."""
    samples: list[list[int]]
    """Each process's resident bytes, twice a second."""
    output: str
    cpu_seconds: float
    """Of the process and its workers."""
    status: int

    @property
    def total_peak_bytes(self) -> int:
        """Of all its processes together. The pages of a mapped file count in each process that maps it."""
        return max([self.peak_bytes, *map(sum, self.samples)])

    @property
    def json(self) -> Any:
        return json.loads(self.output)


def timed_python(*arguments: object, check: bool = True, cache: Path | None = None) -> Timed:
    """Run Python, by default with an empty faultscope cache, so that no run profits from an earlier one."""
    with tempfile.TemporaryDirectory() as empty, tempfile.TemporaryFile("w+") as output:
        command = [sys.executable, "-c", _LAUNCH, *map(str, arguments)]
        samples, env = [], os.environ | {"FAULTSCOPE_CACHE": str(cache or empty)}
        with psutil.Popen(command, stdout=output, env=env) as process:
            while process.poll() is None:
                with contextlib.suppress(psutil.NoSuchProcess):
                    samples.append([each.memory_info().rss for each in process.children(recursive=True)])
                time.sleep(_SAMPLE_EVERY_S)
        if check and process.returncode:
            raise subprocess.CalledProcessError(process.returncode, arguments)
        output.seek(0)
        text, _, figures = output.read().rstrip().rpartition("\n")
    seconds, cpu_seconds, peak = figures.split()
    peak_bytes = int(peak) * (1 if sys.platform == "darwin" else 1024)
    return Timed(float(seconds), peak_bytes, samples, text, float(cpu_seconds), process.returncode)


def timed(*arguments: object, cache: Path | None = None) -> Timed:
    """Run a faultscope command with `--json`."""
    return timed_python("-m", "faultscope", *arguments, "--json", cache=cache)
