"""What `campaign plan` predicts, against what the run then takes, from the command line to the report.

Options that are not listed go to both commands. Without any, it is the whole file's rate to 10%.
"""

import argparse
import tempfile

from benchmarks.large_model import add_size_options, sized_model
from benchmarks.process import timed
from benchmarks.reload_loop import TOKENS
from benchmarks.throughput import run_campaign


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add_size_options(parser)
    size, options = parser.parse_known_args()
    options = options or ["--precision", "0.1"]
    with tempfile.TemporaryDirectory() as folder:
        model = sized_model(size, folder)
        plan = timed("campaign", "plan", model, "--tokens", TOKENS, *options)
        (planned,) = plan.json["models"]
        print(model.name, *options)
        print(
            f"  plan, in {plan.seconds:.1f} s: {planned['trials']:,} trials "
            f"and {planned['other_passes']:,} other passes in {planned['expected_seconds']:,.1f} s "
            f"on {planned['workers']} workers",
            flush=True,
        )
        ran, rows = run_campaign(model, *options)
    (report,) = ran.json["models"]
    n_other = report["evidence"]["passes"] - len(rows) if report["evidence"] else 0
    print(
        f"  run: {len(rows):,} trials and {n_other:,} other passes in {ran.seconds:,.1f} s "
        f"({ran.cpu_seconds:,.0f} s of CPU), for a rate of "
        + "{estimate:.3%} ({low:.3%} to {high:.3%})".format(**report["hard_rate"])
        + f"\n  predicted over measured: {planned['expected_seconds'] / ran.seconds:.2f} (target: 0.7 to 1.3)"
    )


if __name__ == "__main__":
    main()
