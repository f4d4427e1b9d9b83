"""A worker's memory over 10,000 trials. A probe of four tokens keeps that to a few minutes."""

import tempfile
from pathlib import Path

import numpy as np

from benchmarks.process import timed
from faultscope.zoo import build_file


def main() -> None:
    options = ("--tokens", 4, "--trials", 10_000, "--sampling", "uniform", "--workers", 1, "--threads", 1)
    with tempfile.TemporaryDirectory() as folder:
        model = build_file("smollm2-135m", "Q4_0")
        ran = timed("campaign", "run", model, "--out", Path(folder) / "run.db", "--no-defences", *options)
    largest = np.array([max(sample, default=0) for sample in ran.samples])
    eighths = ", ".join(f"{np.median(part) / 1e6:.0f}" for part in np.array_split(largest, 8))
    print(
        f"median in each eighth of the run: {eighths} MB (target: flat); peak {ran.peak_bytes / 1e6:.0f} MB"
    )


if __name__ == "__main__":
    main()
