"""A campaign to a 5% precision against the reloads that uniform sampling needs; and the cost of `risk`."""

import numpy as np

from benchmarks.process import timed
from benchmarks.reload_loop import TOKENS, mean_seconds, reload_loop
from benchmarks.throughput import run_campaign
from faultscope.bitmap import BitSet, Selection, select
from faultscope.container import open_model
from faultscope.zoo import build_file

PRECISION = 0.05
UNIFORM_TRIALS = 5500
RELOADS = 20


def main() -> None:
    model = build_file("smollm2-135m", "Q4_0")
    bits = BitSet(group.run for group in select(open_model(model), Selection(classes=("scale_exponent",))))
    faults = [[bit] for bit in bits.draw(n=RELOADS, rng=np.random.default_rng(0))]
    reload_s = mean_seconds(reload_loop(model, faults))
    ran, rows = run_campaign(model, "--only", "scale_exponent", "--precision", PRECISION)
    (report,) = ran.json["models"]
    rate, low, high = (report["by_class"]["scale_exponent"][key] for key in ("estimate", "low", "high"))
    print(f"{model.name}, {TOKENS} tokens, scale exponents")
    print(f"  reload loop: {1000 * reload_s:.0f} ms a trial, over {RELOADS} trials")
    print(
        f"  campaign: {rate:.2%} ({low:.2%} to {high:.2%}) from {len(rows):,} trials in {ran.seconds:.1f} s, "
        f"precision {'reached' if report['precision_reached'] else 'NOT reached'}"
    )
    print(
        f"  {UNIFORM_TRIALS * reload_s / ran.seconds:.0f} times sooner than {UNIFORM_TRIALS:,} reloads "
        f"(target: 25, toward 100); at this rate uniform sampling needs "
        f"{1.96**2 * (1 - rate) / (rate * PRECISION**2):,.0f}"
    )
    targets = {model: "under 30 s and 2,000 MB", build_file("smollm2-360m", "Q4_0"): "no more seconds a GB"}
    for path, target in targets.items():
        ran, size_gb = timed("risk", path), path.stat().st_size / 1e9
        # The coordinator and its worker hold their memory at the same time.
        peak_bytes = max(ran.peak_bytes, *map(sum, ran.samples))
        print(
            f"risk {path.name}: {ran.seconds:.1f} s, {ran.seconds / size_gb:.0f} s a GB, "
            f"{peak_bytes / 1e6:,.0f} MB (target: {target})"
        )


if __name__ == "__main__":
    main()
