"""The memory of commands that run several large models, or one on several workers. It needs Linux.

Memory is the peak, over a command's processes together, of what the system can't drop and read again: all but
the pages of files on a disk.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.large_model import add_size_options, sized_model
from faultscope import inject

_TOKENS = ("--tokens", 32)
_HELD = ("Pss_Anon:", "Pss_Shmem:")


def _held_bytes(process: psutil.Process) -> int:
    with contextlib.suppress(OSError):
        lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines()
        return 1024 * sum(int(line.split()[1]) for line in lines if line.startswith(_HELD))
    return 0


def peak_gb(*arguments: object) -> float:
    command, peak = [sys.executable, "-m", "faultscope", *map(str, arguments)], 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, env=os.environ) as process:
        while process.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(map(_held_bytes, [process, *process.children(recursive=True)])))
            time.sleep(0.3)
    if process.returncode > 1:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_size_options(parser)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        base, other = sized_model(options, folder), Path(folder) / "other.gguf"
        inject(base, tensor="blk.9.*", only="payload", random=1, tokens=2, output=other)
        print(f"files of {base.stat().st_size / 1e9:.2f} GB (target: under that plus 1 GB)")
        for name, command in {
            "eval --against": ("eval", other, "--against", base),
            "a ranking": ("eval", other, base, "--against", base),
            "diff --eval": ("diff", base, other, "--eval"),
        }.items():
            print(f"  {name}: {peak_gb(*command, *_TOKENS):.2f} GB", flush=True)
        campaign = ("campaign", "run", base, *_TOKENS, "--trials", 16, "--layer", "28-29", "--threads", 1)
        one, two = (peak_gb(*campaign, "--workers", n, "--out", Path(folder) / f"{n}.db") for n in (1, 2))
        print(f"a campaign: {one:.2f} GB on one worker and {two:.2f} GB on two")
        print(f"  the second costs {two / one - 1:.0%} of the first (target: under 33%)")


if __name__ == "__main__":
    main()
