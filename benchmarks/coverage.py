"""How often intervals cover the truth: on simulated files, and on a tiny model with every bit flipped."""

import argparse
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import faultscope
from faultscope.llamacpp.process import run_isolated
from tests.support.every_flip import build_smallest_model, rate_of_every_flip
from tests.support.simulated_file import CASES, coverage

TOKENS = 8


def simulated(n_campaigns: int) -> None:
    print(f"Simulated files, {n_campaigns:,} campaigns each (target: 93% covered)")
    with ProcessPoolExecutor() as processes:
        found = processes.map(coverage, CASES.values(), [n_campaigns] * len(CASES))
        for (name, case), each in zip(CASES.items(), found, strict=True):
            print(
                f"  {name}, precision {case.precision:g}: {each.covered:.1%} covered, "
                f"mean estimate {each.bias:+.1%}, {each.reached:.0%} reached it, "
                f"median {each.passes:,.0f} passes"
            )


def tiny(n_campaigns: int, precision: float) -> None:
    with tempfile.TemporaryDirectory() as folder:
        path = build_smallest_model(Path(folder) / "m.gguf")
        n_hard, n_bits = run_isolated(rate_of_every_flip, path, TOKENS)
        print(
            f"A tiny model: {n_hard:,} of the {n_bits:,} bits of its tensors are hard, {n_hard / n_bits:.3%}"
        )
        options = {"tensor": "*", "precision": precision, "tokens": TOKENS, "workers": 1, "defences": False}
        reports = [
            faultscope.campaign_run(path, out=Path(folder) / f"{seed}.db", seed=seed, **options).models[0]
            for seed in range(n_campaigns)
        ]
    n_covered = sum(each.hard_rate.low <= n_hard / n_bits <= each.hard_rate.high for each in reports)
    mean, passes = (
        sum(each.hard_rate.estimate for each in reports),
        sum(each.evidence.passes for each in reports),
    )
    print(
        f"  {n_covered} of {n_campaigns} runs at precision {precision:g} cover it; mean estimate "
        f"{mean / n_campaigns:.3%}, from {passes / n_campaigns:,.0f} passes"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=("simulated", "tiny"), default="simulated")
    parser.add_argument("--campaigns", type=int, help="default: 200 for each simulated case, 20 on the model")
    options = parser.parse_args()
    if options.what == "simulated":
        simulated(options.campaigns or 200)
    else:
        tiny(options.campaigns or 20, 0.2)


if __name__ == "__main__":
    main()
