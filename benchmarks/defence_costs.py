"""The time that three defences take on a clean model: `--check-tensors`, the maximum exponent and `range`.

Each figure is a ratio of medians, whose two sides are timed in turn. The file is in the page cache.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks.reload_loop import TOKENS
from faultscope.engine import Settings
from faultscope.engine.built_in_defences import RangeClamp
from faultscope.engine.client import Engine
from faultscope.engine.metrics.correction import Correction
from faultscope.engine.types import make_probe
from faultscope.integrity.defences import Defences
from faultscope.layout.container import open_model
from faultscope.layout.container.model import sha256_of
from faultscope.layout.sources.local import LocalFile
from faultscope.llamacpp.runtime import LoadedModel
from faultscope.zoo import build_file

_ROUNDS = 9


def medians(*jobs: Callable[[], object]) -> list[float]:
    def seconds(job: Callable[[], object]) -> float:
        started = time.perf_counter()
        job()
        return time.perf_counter() - started

    rounds = [[seconds(job) for job in jobs] for _ in range(_ROUNDS)]
    return [statistics.median(times) for times in zip(*rounds, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="default: SmolLM2-135M in Q4_0")
    path = parser.parse_args().model or build_file("smollm2-135m", "Q4_0")
    model = open_model(path)
    hash_s, load_s, checked_s, scan_s = medians(
        lambda: sha256_of(LocalFile.open(path)),
        lambda: LoadedModel([path], Settings()).close(),
        lambda: LoadedModel([path], Settings(), check_tensors=True).close(),
        lambda: Defences(model)._maximum_exponents,
    )
    print(f"{path.name}: SHA-256 takes {1000 * hash_s:.0f} ms, and a load {1000 * load_s:.0f} ms")
    print(f"  a load with --check-tensors: {checked_s / load_s:.2f} times one without")
    print(f"  a scan for the maximum exponent: {scan_s / hash_s:.2f} times the SHA-256")
    with Engine(model, make_probe(tokens=TOKENS), Settings()) as engine:
        ratios = sorted(Correction(RangeClamp()).calibrate(engine).time_ratio for _ in range(_ROUNDS))
    print(
        f"  a pass over {TOKENS} tokens with the range defence: {statistics.median(ratios):.2f} times one "
        f"without ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    )


if __name__ == "__main__":
    main()
