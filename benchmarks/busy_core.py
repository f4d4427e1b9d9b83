"""Commands on all cores, against the same while another program keeps one core busy."""

import statistics
import subprocess
import sys

from benchmarks.process import timed
from faultscope.zoo import build_file

ROUNDS = 3
COMMANDS = {
    "eval --tasks": ("eval", "--tasks", "default"),
    "eval": ("eval", "--tokens", 512),
    "inject": ("inject", "--random", 1, "--only", "payload", "--layer", 0, "--whole-floor"),
}


def beside_a_busy_core(*arguments: object) -> float:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as other:
        try:
            return timed(*arguments).seconds
        finally:
            other.kill()


def main() -> None:
    model = build_file("smollm2-135m", "Q4_0")
    for name, (command, *options) in COMMANDS.items():
        arguments = (command, model, *options)
        rounds = [(timed(*arguments).seconds, beside_a_busy_core(*arguments)) for _ in range(ROUNDS)]
        idle, busy = map(statistics.median, zip(*rounds, strict=True))
        print(f"{name}: {idle:.1f} s and {busy:.1f} s, {busy / idle:.2f} times (target on two cores: 2.2)")


if __name__ == "__main__":
    main()
