"""`Session.measure` against a one-worker campaign, on the same faults and with the same threads."""

import argparse
import tempfile
import time
from pathlib import Path

import faultscope
from benchmarks.reload_loop import TOKENS
from faultscope.zoo import build_file


def campaign_seconds(model, run, trials):
    started = time.perf_counter()
    faultscope.campaign_run(
        model, out=run, trials=trials, tokens=TOKENS, sampling="uniform", workers=1, defences=False
    )
    return time.perf_counter() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="default: SmolLM2-135M in Q4_0")
    parser.add_argument("--trials", type=int, default=200)
    options = parser.parse_args()
    model, n_trials = options.model or build_file("smollm2-135m", "Q4_0"), options.trials
    with faultscope.Session(model, tokens=TOKENS) as session, tempfile.TemporaryDirectory() as folder:
        # Both sides then find the noise floor in the cache. A campaign of one trial times its start-up.
        session.measure([[]])
        campaign_seconds(model, Path(folder) / "warm.db", 1)
        start_s = campaign_seconds(model, Path(folder) / "one.db", 1)
        campaign_s = (campaign_seconds(model, Path(folder) / "run.db", n_trials + 1) - start_s) / n_trials
        rows = list(faultscope.campaign_export(Path(folder) / "run.db"))[1:]
        started = time.perf_counter()
        trials = session.measure([row.bits for row in rows])
        session_s = (time.perf_counter() - started) / n_trials
    equal = sum(
        (row.outcome, row.nll, row.kl_mean) == (trial.outcome, trial.nll, trial.kl_mean)
        for row, trial in zip(rows, trials, strict=True)
    )
    print(f"{model.name}, {TOKENS} tokens, {n_trials} bits drawn uniformly, start-up left out on both sides")
    print(f"  campaign: {1000 * campaign_s:.1f} ms a trial; session: {1000 * session_s:.1f} ms")
    print(f"  ratio {session_s / campaign_s:.2f} (target: at most 1.3); {equal} of {n_trials} results equal")


if __name__ == "__main__":
    main()
