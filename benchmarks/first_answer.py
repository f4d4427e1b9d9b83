"""The first `inject` and `campaign plan` on a large model, with an empty cache, against the reload loop.

Each side is a whole process. The loop makes two runs, clean and faulty, each with its load.
"""

import argparse
import tempfile

from benchmarks.large_model import add_size_options, sized_model
from benchmarks.process import Timed, timed, timed_python
from benchmarks.reload_loop import TOKENS
from faultscope.layout.container import open_model

# A load and a pass take as long with a flip as without, so the loop is spared its copy of the file.
_LOOP = """
import sys
from benchmarks.reload_loop import TOKENS, score, tokenize
from faultscope.llamacpp.machine import usable_cores
tokens = tokenize(sys.argv[1], TOKENS)
for _ in range(2):
    score(sys.argv[1], tokens, usable_cores(), 0)
"""


def figures(ran: Timed, loop: Timed) -> str:
    return (
        f"{ran.seconds:.1f} s, {ran.seconds / loop.seconds:.2f} times the loop "
        f"({ran.cpu_seconds:.1f} CPU s, {ran.total_peak_bytes / 1e9:.2f} GB)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_size_options(parser)
    parser.add_argument("--harmless", type=int, default=3, help="how many harmless flips to try")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = sized_model(options, folder)
        opened = open_model(model)
        n_weights = sum(tensor.n_weights for tensor in opened.tensors)
        print(f"{n_weights / 1e9:.2f}B weights, {opened.n_bytes / 1e9:.2f} GB, {TOKENS} tokens")
        loop = timed_python("-c", _LOOP, model)
        print(f"the loop's two runs: {figures(loop, loop)}", flush=True)
        norm = ("--tensor", "blk.0.ffn_norm.weight", "--field-bit", 30)
        flips = [("ruinous, target 1", (*norm, "--random", 1))]
        for seed in range(options.harmless):
            codes = ("--tensor", "blk.*", "--only", "payload", "--seed", seed)
            flips.append(("harmless, target 2", (*codes, "--random", 1)))
        for name, sites in flips:
            ran = timed("inject", model, "--tokens", TOKENS, *sites)
            n_controls = (ran.json["noise_floor"] or {}).get("controls", 0)
            found = f"{ran.json['outcome']} in {ran.json['sites'][0]['tensor']}, controls run: {n_controls}"
            print(f"inject ({name}): {figures(ran, loop)}; {found}", flush=True)
        plan = timed("campaign", "plan", model, "--tokens", TOKENS, "--precision", 0.1)
        print(f"campaign plan: {figures(plan, loop)}; it predicts {plan.json['expected_seconds']:.0f} s")


if __name__ == "__main__":
    main()
