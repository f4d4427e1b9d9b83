"""From an empty virtual environment to a first `inject`, by each route of the README and by a plain install.

`at-hand` needs a llama.cpp on PATH, and is given no compiler. No route has pip's cache, or faultscope's.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from faultscope.zoo import build_file

PROJECT = Path(__file__).resolve().parents[1]
ONLY_LIBLLAMA = f"LLAVA_BUILD=OFF;CMAKE_PROJECT_llama.cpp_INCLUDE={PROJECT}/cmake/only-libllama.cmake"
ROUTES = {
    "at-hand": {"SKBUILD_WHEEL_CMAKE": "false", "CC": "false", "CXX": "false"},
    "compile": {"SKBUILD_CMAKE_DEFINE": ONLY_LIBLLAMA},
    "plain": {},
}
SITE = ("--tensor", "blk.12.ffn_down.weight", "--block", "1033", "--field", "d", "--field-bit", "14")


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def measure(route: str, model: Path, pins: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        programs = Path(folder, "venv", "bin")
        env = os.environ | ROUTES[route] | {"FAULTSCOPE_CACHE": f"{folder}/cache", "PYTHONPATH": ""}
        steps = {
            "venv": [sys.executable, "-m", "venv", programs.parent],
            "pip": [programs / "pip", "install", "--quiet", "--no-cache-dir", PROJECT, *pins],
            "inject": [programs / "faultscope", "inject", model, *SITE],
        }
        for name, command in steps.items():
            started, cpu_before = time.perf_counter(), cpu_seconds()
            subprocess.run(command, env=env, cwd=folder, check=True)
            seconds, cpu = time.perf_counter() - started, cpu_seconds() - cpu_before
            print(f"{route}, {name}: {seconds:.1f} s, {cpu:.1f} CPU s", flush=True)
        subprocess.run([programs / "faultscope", "--version"], env=env, cwd=folder, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--route", action="append", choices=ROUTES, help="only this one")
    parser.add_argument("--release", help="of llama-cpp-python, such as 0.3.17")
    options = parser.parse_args()
    model = build_file("smollm2-135m", "Q4_0")
    for route in options.route or ROUTES:
        measure(route, model, [f"llama-cpp-python=={options.release}"] if options.release else [])


if __name__ == "__main__":
    main()
