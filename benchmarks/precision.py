"""A whole file's rate to a precision, against uniform sampling with reloads; and the cost of `risk`."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.process import timed
from benchmarks.reload_loop import TOKENS, mean_seconds, reload_loop
from benchmarks.throughput import run_campaign
from faultscope.zoo import build_file

RELOADS = 20
RUNS = {
    "smollm2": ("smollm2-135m", "Q4_0", 0.05, "1,000 times sooner, toward 10,000"),
    "gpt2": ("gpt2", "Q4_K_M", 0.1, "under 10 minutes"),
    "pythia": ("pythia-70m", "Q4_K_M", 0.1, "under 10 minutes"),
}


def race(model: Path, precision: float, target: str) -> None:
    faults = np.random.default_rng(0).integers(8 * model.stat().st_size, size=(RELOADS, 1)).tolist()
    reload_s = mean_seconds(reload_loop(model, faults))
    ran, rows = run_campaign(model, "--precision", precision)
    (report,) = ran.json["models"]
    rate, low, high = (report["hard_rate"][key] for key in ("estimate", "low", "high"))
    uniform_trials = 1.96**2 * (1 - rate) / (rate * precision**2)
    print(f"{model.name}, {TOKENS} tokens, the whole file at precision {precision:g} (target: {target})")
    print(f"  reload loop: {1000 * reload_s:.0f} ms a trial, over {RELOADS} uniformly drawn flips")
    print(
        f"  campaign: {rate:.3%} ({low:.3%} to {high:.3%}), precision "
        f"{'reached' if report['precision_reached'] else 'NOT reached'}, in {ran.seconds:.1f} s "
        f"({ran.cpu_seconds:.0f} s of CPU); {report['evidence']['passes']:,} passes, "
        f"{len(rows):,} of them single trials"
    )
    for share in report["evidence"]["shares"]:
        print(
            f"    {share['kind']}: {share['share_of_bits']:.2%} of the bits, "
            f"{share['share_of_failures']:.1%} of the failures"
        )
    for name, score in report["defences"].items():
        print("    recall of {}: {estimate:.1%} ({low:.1%} to {high:.1%})".format(name, **score["recall"]))
    print(
        f"  {uniform_trials * reload_s / ran.seconds:,.0f} times sooner than the {uniform_trials:,.0f} "
        "reloads that uniform sampling needs at this rate"
    )


def cost_of_risk() -> None:
    targets = {"smollm2-135m": "under 30 s and 2,000 MB", "smollm2-360m": "no more seconds a GB"}
    for name, target in targets.items():
        path = build_file(name, "Q4_0")
        ran, size_gb = timed("risk", path), path.stat().st_size / 1e9
        print(
            f"risk {path.name}: {ran.seconds:.1f} s, {ran.seconds / size_gb:.0f} s a GB, "
            f"{ran.total_peak_bytes / 1e6:,.0f} MB (target: {target})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", nargs="?", choices=[*RUNS, "risk"], default="smollm2")
    what = parser.parse_args().what
    if what == "risk":
        cost_of_risk()
    else:
        name, quant, precision, target = RUNS[what]
        race(build_file(name, quant), precision, target)


if __name__ == "__main__":
    main()
