"""`bench` against llama-bench, and a file against itself.

`python -m benchmarks.bench_vs_llama_bench [LLAMA_BENCH]` takes the program from PATH unless it is named. It
must be built from the llama.cpp inside llama-cpp-python's source: see docs/method/benchmarks.md.
"""

import argparse
import json
import shutil
import statistics
import subprocess
from pathlib import Path

from faultscope.llamacpp.machine import usable_cores
from faultscope.speed.bench import bench
from faultscope.speed.comparison import CONFIDENCE, speed_ratio
from faultscope.speed.records import SpeedRatio
from faultscope.zoo import build_file

PROMPT_TOKENS, DECODE_TOKENS, ROUNDS, PAIRS = 128, 32, 2, 6


def ours(path: Path, threads: int) -> tuple[float, float]:
    tokens = {"prompt_tokens": PROMPT_TOKENS, "decode_tokens": DECODE_TOKENS}
    (model,) = bench(path, rounds=ROUNDS, threads=threads, **tokens).models
    return model.prompt_tokens_per_s, model.decode_tokens_per_s


def theirs(program: str, path: Path, threads: int) -> tuple[float, float]:
    options = {"-m": path, "-p": PROMPT_TOKENS, "-n": DECODE_TOKENS, "-r": ROUNDS, "-t": threads}
    options |= {"-fa": "off", "-ngl": 0, "-o": "json"}
    command = [program, *(str(part) for pair in options.items() for part in pair)]
    prompt, decode = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return statistics.geometric_mean(prompt["samples_ts"]), statistics.geometric_mean(decode["samples_ts"])


def judged(ratio: SpeedRatio) -> str:
    interval = f"{CONFIDENCE:.0%} interval {ratio.low:.3f} to {ratio.high:.3f}"
    return f"ratio {ratio.estimate:.3f} ({interval}): {ratio.verdict} (target: no difference)"


def compare(program: str, path: Path, threads: int) -> None:
    runners = {"ours": lambda: ours(path, threads), "theirs": lambda: theirs(program, path, threads)}
    runs = {name: [] for name in runners}
    for pair in range(PAIRS):
        for name in sorted(runners, reverse=pair % 2 == 1):
            runs[name].append(runners[name]())
    for index, phase in enumerate(("prompt", "decode")):
        speeds = [[run[index] for run in runs[name]] for name in runners]
        rates = [statistics.geometric_mean(samples) for samples in speeds]
        print(f"{path.stem} {phase}: bench {rates[0]:.1f}, llama-bench {rates[1]:.1f} tokens/s")
        print(f"  {judged(speed_ratio(*speeds))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_bench", nargs="?", default="llama-bench")
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    paths = [build_file("smollm2-135m", quant) for quant in ("Q4_0", "Q4_K_M")]
    print(f"Threads: {options.threads}")
    twin = bench([paths[0], paths[0]], threads=options.threads).models[1]
    print(f"{paths[0].stem} against itself")
    print(f"  prompt {judged(twin.prompt_ratio)}\n  decode {judged(twin.decode_ratio)}")
    program = shutil.which(options.llama_bench)
    if program is None:
        parser.error(f"{options.llama_bench} was not found, so nothing was compared with it")
    for path in paths:
        compare(program, path, options.threads)


if __name__ == "__main__":
    main()
