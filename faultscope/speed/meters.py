"""Instruments for the machine itself: memory bandwidth, energy, and the disk's cache."""

import contextlib
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from faultscope.base.system import system

POWERCAP = Path("/sys/class/powercap")

# Well beyond a processor's caches.
_BUFFER_BYTES = 1 << 30
_PASSES = 5


def memory_bytes_per_s(threads: int) -> float:
    """How fast threads can read memory together, at the best of a few passes. Decoding only reads."""
    n_words = min(_BUFFER_BYTES, psutil.virtual_memory().available // 4) // 4 // threads
    with ThreadPoolExecutor(threads) as pool:
        # Untouched pages would all be the one page of zeros. numpy fills and scans without holding the GIL.
        parts = list(pool.map(lambda _: np.ones(n_words, np.int32), range(threads)))
        seconds = []
        for _ in range(_PASSES):
            started = time.perf_counter()
            list(pool.map(np.max, parts))
            seconds.append(time.perf_counter() - started)
    return sum(part.nbytes for part in parts) / min(seconds)


class EnergyMeter:
    """What the processor packages have used since it was made, by Linux's RAPL counters."""

    def __init__(self, root: Path = POWERCAP) -> None:
        self._zones: list[tuple[Path, int, int]] = []
        with contextlib.suppress(OSError, ValueError):
            # The other zones are parts of a package, or hold the packages, and would count twice.
            self._zones = [
                (zone, _counter(zone / "energy_uj"), _counter(zone / "max_energy_range_uj"))
                for zone in root.glob("intel-rapl:*")
                if (zone / "name").read_text().startswith("package")
            ]

    def joules(self) -> float | None:
        """The energy used. None where no counter can be read, or none moves, as in most virtual machines."""
        used = sum((_counter(zone / "energy_uj") - start) % (top + 1) for zone, start, top in self._zones)
        return used / 1e6 or None


def _counter(path: Path) -> int:
    return int(path.read_text())


def evict(paths: Sequence[Path]) -> None:
    """Ask the system to drop files from its cache. Only `disk_bytes_read` tells whether it did."""
    for path in paths:
        with contextlib.suppress(OSError):
            system.evict(path, 0, path.stat().st_size)
