"""A real `campaign run --sampling uniform` against the reload loop on its faults, on all cores."""

import argparse
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.process import Timed, timed
from benchmarks.reload_loop import TOKENS, mean_seconds, reload_loop
from faultscope.campaign.results import open_run
from faultscope.campaign.store.rows import TrialRow
from faultscope.engine.types import COLLAPSE_RATIO
from faultscope.zoo import build_file


def run_campaign(model: Path, *options: object) -> tuple[Timed, list[TrialRow]]:
    """From the command line to the printed report, into a new results file."""
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "run.db"
        ran = timed("campaign", "run", model, "--out", results, "--tokens", TOKENS, *options)
        return ran, list(open_run(results).rows())


def reload_rows(
    model: Path, rows: Sequence[TrialRow], count: int, *, gpu_layers: int = 0, threads: int | None = None
) -> float:
    """Time the first rows in the reload loop, and compare verdicts. Returns the seconds a reload takes.

    Hard failures are rare, so a few later ones join the comparison, though not the timing.
    """
    rows = [*rows[:count], *[row for row in rows[count:] if row.outcome.hard][: count // 4]]
    reloads = reload_loop(model, [row.bits for row in rows], gpu_layers=gpu_layers, threads=threads)
    clear = [
        (row, again)
        for row, again in zip(rows, reloads, strict=True)
        if not is_borderline(row.ppl_ratio, again.ppl_ratio)
    ]
    differing = [row.bits for row, again in clear if row.outcome.hard != again.hard]
    seconds = mean_seconds(reloads[:count])
    print(f"  reload loop: {1000 * seconds:,.0f} ms a trial, over {len(reloads[:count])} trials")
    print(
        f"  verdicts: {len(clear) - len(differing)} of {len(clear)} agree (target: all), "
        f"{sum(again.hard for _, again in clear)} of them hard; {len(rows) - len(clear)} near 2 set aside"
        + (f"; these bits differ: {differing}" if differing else "")
    )
    return seconds


def is_borderline(*ppl_ratios: float | None) -> bool:
    return any(ratio and abs(ratio / COLLAPSE_RATIO - 1) <= 0.05 for ratio in ppl_ratios)


class Race(NamedTuple):
    """A short campaign and a long one. Their difference is what the further trials cost."""

    short: Timed
    long: Timed
    n_short: int
    rows: list[TrialRow]

    def show(self, label: str, reload_s: float, target: str) -> None:
        each_s = (self.long.seconds - self.short.seconds) / (len(self.rows) - self.n_short)
        overall_s = self.long.seconds / len(self.rows)
        print(
            f"  {label}: {1000 * each_s:.1f} ms a trial, {reload_s / each_s:.1f} times as fast{target}\n"
            f"    start-up and report take {self.short.seconds - self.n_short * each_s:.1f} s; with them, "
            f"{len(self.rows):,} trials took {self.long.seconds:.1f} s, {reload_s / overall_s:.1f} times"
        )

    def memory(self) -> str:
        largest = np.array([max(sample, default=0) for sample in self.long.samples])
        quarters = ", ".join(f"{np.median(part) / 1e6:,.0f}" for part in np.array_split(largest, 4))
        return f"peak {self.long.peak_bytes / 1e6:,.0f} MB; median in each quarter of the run {quarters} MB"


def race(model: Path, trials: int, *options: object) -> Race:
    n_short = trials // 5
    short, _ = run_campaign(model, "--sampling", "uniform", "--trials", n_short, *options)
    long, rows = run_campaign(model, "--sampling", "uniform", "--trials", trials, *options)
    return Race(short, long, n_short, rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="default: SmolLM2-135M in Q4_0")
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--reloads", type=int, default=60, help="how many of the faults the loop repeats")
    parser.add_argument("--workers", type=int, help="default: the campaign's own choice")
    parser.add_argument("--threads", type=int, help="for both sides; default: all cores")
    options = parser.parse_args()
    model = options.model or build_file("smollm2-135m", "Q4_0")
    size_mb = model.stat().st_size / 1e6
    print(f"{model.name}, {size_mb:,.0f} MB, {TOKENS} tokens, bits drawn uniformly")
    flags = [f"--{name}={value}" for name in ("workers", "threads") if (value := getattr(options, name))]
    raced = race(model, options.trials, *flags)
    reload_s = reload_rows(model, raced.rows, options.reloads, threads=options.threads)
    raced.show("campaign", reload_s, " (target: 4, toward 6)")
    print(f"  largest worker: {raced.memory()} (target: flat, and at most {size_mb + 500:,.0f})")


if __name__ == "__main__":
    main()
