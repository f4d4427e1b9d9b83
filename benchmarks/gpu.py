"""Campaigns on a GPU against the reload loop on that GPU. It needs llama.cpp's CUDA build.

The models have Qwen2's shapes and vocabulary size, and random weights. Scoring and storing are included.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks.random_qwen import SHAPES, random_qwen
from benchmarks.reload_loop import TOKENS
from benchmarks.throughput import race, reload_rows
from faultscope.errors import EngineError
from faultscope.llamacpp.machine import require_gpu
from faultscope.llamacpp.process import run_isolated

# Trials and reloads for each shape.
_COUNTS = {"0.5B": (3000, 12), "7B": (1000, 4)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, action="append", help="default: both")
    parser.add_argument("--trials", type=int)
    parser.add_argument(
        "--workers", type=int, nargs="+", default=[], help="also try these numbers of workers"
    )
    options = parser.parse_args()
    try:
        run_isolated(require_gpu)
    except EngineError as error:
        parser.exit(2, f"Not run. {error}\n")
    for name in options.shape or SHAPES:
        trials, reloads = options.trials or _COUNTS[name][0], _COUNTS[name][1]
        with tempfile.TemporaryDirectory() as folder:
            model = random_qwen(Path(folder) / "random.gguf", SHAPES[name])
            raced = race(model, trials, "--gpu-layers=-1")
            device = raced.long.json["models"][0]["workers"][0]["baseline"]["device"]
            size_mb = model.stat().st_size / 1e6
            print(f"Qwen2-{name} shape, random Q4_0 weights, {size_mb:,.0f} MB, {TOKENS} tokens, on {device}")
            reload_s = reload_rows(model, raced.rows, reloads, gpu_layers=-1)
            raced.show("campaign", reload_s, " (target: 60, toward 200)" if name == "0.5B" else "")
            for workers in options.workers:
                other = race(model, trials, "--gpu-layers=-1", f"--workers={workers}")
                other.show(f"--workers {workers}", reload_s, "")
                same = "the same" if other.rows == raced.rows else "DIFFERENT"
                print(f"    {same} rows; largest worker on the host: {other.memory()}")


if __name__ == "__main__":
    main()
