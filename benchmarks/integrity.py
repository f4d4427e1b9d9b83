"""`seal`, `check --seal` and `repair` against SHA-256, and the seal against par2 at equal overhead.

Each command is timed in a fresh process, after its imports, with the file in the page cache. Its memory is
the growth of that process's peak. `seal` also checks the model, on a second core, and for that it starts
llama.cpp's loader: that fixed cost is the time to seal 1 MB. The comparison with par2 needs it on PATH.
"""

import argparse
import multiprocessing
import resource
import shutil
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.synthetic import big_model
from faultscope import check, repair, seal
from faultscope.base.errors import FaultscopeError
from faultscope.layout.container.model import sha256_of
from faultscope.layout.sources.local import LocalFile
from faultscope.zoo import build_file

MEMORY_TARGET_MB = 500


def _seal_of(path: Path) -> Path:
    return path.with_suffix(".seal")


def _seal(path: Path) -> None:
    seal(path, output=_seal_of(path), force=True)


def _check_sealed(path: Path) -> None:
    assert check(path, seal=_seal_of(path)).sound


def _repair(path: Path) -> None:
    assert repair(path, seal=_seal_of(path), output=path.with_name("mended.gguf"), force=True).bits_changed


def _seconds(job: Callable[[Path], object], path: Path) -> float:
    start = time.perf_counter()
    job(path)
    return time.perf_counter() - start


def _measured(job: Callable[[Path], None], path: Path, rounds: int) -> tuple[float, float, float]:
    """The best times of the job and of SHA-256, taken in turn, and the peak memory in MB."""
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    times = [(_seconds(job, path), _seconds(sha256_of, LocalFile.open(path))) for _ in range(rounds)]
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return *np.min(times, axis=0), grown * 1024 / 1e6


def measured(job: Callable[[Path], None], path: Path) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_measured, job, path, 5 if path.stat().st_size < 1e9 else 1).result()


def _report(name: str, job: Callable[[Path], None], path: Path, target: str, fixed_s: float = 0) -> None:
    ours, hashing, memory = measured(job, path)
    beyond = f", {max(ours - fixed_s, 0) / hashing:.1f} beyond the fixed cost" if fixed_s else ""
    print(
        f"  {name:12} {ours:6.2f} s, {ours / hashing:.1f} times SHA-256{beyond} ({target}), "
        f"{memory:.0f} MB (target {MEMORY_TARGET_MB})"
    )


def speed(path: Path, fixed_s: float) -> None:
    print(f"{path.stat().st_size / 1e6:,.0f} MB")
    _report("seal", _seal, path, "target 3", fixed_s)
    _report("check --seal", _check_sealed, path, "target 3")
    with path.open("rb+") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(4096))
    _report("repair", _repair, path, "a lost page, to a copy")
    path.with_name("mended.gguf").unlink()


def _par2(*arguments: object) -> bool:
    return subprocess.run(["par2", *map(str, arguments)], capture_output=True, check=False).returncode == 0


def _damaged(clean: bytes, *, flips: int, runs: int, run_bytes: int) -> np.ndarray:
    rng, data = np.random.default_rng(0), np.frombuffer(clean, np.uint8).copy()
    data[rng.choice(len(data), flips, replace=False)] ^= 1 << rng.integers(8, size=flips, dtype=np.uint8)
    for start in rng.integers((len(data) - run_bytes) // 4096, size=runs) * 4096:
        data[start : start + run_bytes] = 0
    return data


def against_par2(path: Path) -> None:
    """par2 gets the most recovery blocks that fit in the seal's bytes, each as large as it can be."""
    clean, digest, folder = path.read_bytes(), sha256_of(LocalFile.open(path)), path.parent
    made, index = seal(path, output=_seal_of(path), force=True), folder / "model.par2"

    # par2 stores 20 bytes for each block and 68 for each recovery block, and repeats the former in a volume
    # once for each bit of its block count. Its index file is left out of the size, being a copy.
    def n_recovery(block_bytes: int) -> int:
        counts = np.arange(1, 1024)
        copies = np.floor(np.log2(counts)) + 1
        sizes = counts * (block_bytes + 68) + copies * (20 * len(clean) / block_bytes + 512)
        return int(np.count_nonzero(sizes <= made.seal_bytes))

    block_bytes = max(range(4096, 1 << 17, 1024), key=lambda size: (n_recovery(size), size))
    options = f"-s{block_bytes}", f"-c{n_recovery(block_bytes)}", "-n1", "-t1"
    theirs = _seconds(lambda path: _par2("create", *options, index, path), path)
    par2_bytes = sum(volume.stat().st_size for volume in folder.glob("model.vol*.par2"))
    print(f"beside par2 {' '.join(options)}: {made.seal_bytes:,} bytes of seal, {par2_bytes:,} of par2")
    print(f"  {'create':32} seal {_seconds(_seal, path):.2f} s, par2 {theirs:.2f} s")
    theirs = _seconds(lambda path: _par2("verify", "-t1", index), path)
    print(f"  {'verify':32} seal {_seconds(_check_sealed, path):.2f} s, par2 {theirs:.2f} s")

    def by_seal() -> Path:
        return repair(path, seal=made.seal, output=folder / "mended.gguf", force=True).files[0]

    def by_par2() -> Path:
        _par2("repair", "-t1", index)
        Path(f"{path}.1").unlink(missing_ok=True)
        return path

    def outcome(mend: Callable[[], Path]) -> str:
        start = time.perf_counter()
        try:
            result = mend()
        except FaultscopeError:
            return "fails"
        seconds = time.perf_counter() - start
        return f"mends in {seconds:.2f} s" if sha256_of(LocalFile.open(result)) == digest else "fails"

    for name, flips, runs, run_bytes in (
        ("5 flips and a page", 5, 1, 4096),
        ("100 flips and a page", 100, 1, 4096),
        ("1,000 flips", 1000, 0, 0),
        ("40 pages", 0, 40, 4096),
        ("a run of 160 kB", 0, 1, 160_000),
        ("a run of 260 kB", 0, 1, 260_000),
    ):
        _damaged(clean, flips=flips, runs=runs, run_bytes=run_bytes).tofile(path)
        print(f"  {name:32} seal {outcome(by_seal)}, par2 {outcome(by_par2)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[100, 4000], metavar="MB")
    sizes = parser.parse_args().sizes
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.gguf"
        fixed_s = measured(_seal, big_model(path, 10**6))[0]
        print(f"seal's fixed cost: {fixed_s:.2f} s")
        for megabytes in sizes:
            speed(big_model(path, megabytes * 10**6), fixed_s)
        if shutil.which("par2"):
            # A synthetic file repeats itself, which misleads par2's search for moved blocks.
            against_par2(Path(shutil.copyfile(build_file("smollm2-135m", "Q4_0"), path)))
        else:
            print("par2 is not installed, so it was not compared.")


if __name__ == "__main__":
    main()
