"""`diff` against hashing both files, and its memory: python -m benchmarks.diff [SIZE_IN_MB...]"""

import importlib
import resource
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.synthetic import big_model
from faultscope.compare.diff import diff
from faultscope.layout.container import open_model
from faultscope.layout.container.model import sha256_of
from faultscope.layout.sources.local import LocalFile
from faultscope.llamacpp.process import run_isolated
from faultscope.zoo import build_file

SIZES_MB = (100, 4000)
FEW_FLIPS, MANY_FLIPS = 20, 1000


def _best_s(job: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        job()
        times.append(time.perf_counter() - started)
    return min(times)


def _hash(*paths: Path) -> None:
    for path in paths:
        sha256_of(LocalFile.open(path))


def measure(a: Path, b: Path, repeats: int) -> tuple[float, float, list[str]]:
    """Seconds, peak MB and causes. It runs in a fresh process, whose peak includes the interpreter."""
    causes: list[str] = []
    seconds = _best_s(lambda: causes.extend(cause.kind for cause in diff(a, b).causes), repeats)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return seconds, peak / 1e6, sorted(set(causes))


def _flip(n_flips: int, path: Path) -> None:
    data = np.memmap(path, np.uint8, "r+", offset=open_model(path).shards[0].data_start)
    rng = np.random.default_rng(n_flips)
    data[rng.integers(len(data), size=n_flips)] ^= 1 << rng.integers(8, size=n_flips, dtype=np.uint8)
    data.flush()


def _replace_weights(path: Path) -> None:
    """Move every block one place on, so that every tensor has to be decoded."""
    tensors, data = open_model(path).tensors, np.memmap(path, np.uint8, "r+")
    for tensor in tensors:
        blocks = data[tensor.byte_offset : tensor.end].reshape(-1, tensor.type.layout.n_bytes)
        blocks[:] = np.roll(blocks, 1, axis=0)
    data.flush()


def _report(a: Path, b: Path, changes: dict[str, Callable[[Path], None] | None]) -> None:
    """Each change is made on top of the one before."""
    repeats = 5 if a.stat().st_size < 1e9 else 1
    shutil.copyfile(a, b)
    hash_s = _best_s(partial(_hash, a, b), repeats)
    print(f"{a.name}, {a.stat().st_size / 1e6:,.0f} MB: SHA-256 of both takes {hash_s:.2f} s")
    for name, change in changes.items():
        if change:
            run_isolated(change, b)
        seconds, peak_mb, causes = run_isolated(measure, a, b, 1 if change is _replace_weights else repeats)
        print(f"  {name:12} {seconds:6.2f} s  {seconds / hash_s:5.2f} x {peak_mb:4.0f} MB  {causes}")


def main() -> None:
    print(
        f"targets: up to {MANY_FLIPS:,} flips apart in at most 2 x the time of SHA-256; any diff under 500 MB"
    )
    flips = {
        "equal": None,
        f"{FEW_FLIPS} flips": partial(_flip, FEW_FLIPS),
        f"{MANY_FLIPS:,} flips": partial(_flip, MANY_FLIPS - FEW_FLIPS),
    }
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder) / "copy.gguf"
        _report(build_file("smollm2-135m", "Q4_0"), copy, flips)
        for size_mb in [int(argument) for argument in sys.argv[1:]] or SIZES_MB:
            synthetic = run_isolated(big_model, Path(folder) / "synthetic.gguf", size_mb * 10**6)
            _report(synthetic, copy, flips | {"all other": _replace_weights})


if __name__ == "__main__":
    # A worker finds a function by its module's name, which __main__ is not.
    importlib.import_module("benchmarks.diff").main()
