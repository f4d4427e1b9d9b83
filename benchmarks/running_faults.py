"""A trial in an activation or the cache, against a plain llama.cpp decode and against the reload loop.

The plain decode keeps the model and its context, decodes the whole probe in two batches with the value
changed by hand, and is scored by the engine's own code. Both sides need a clean baseline once for each place
at which the probe is split. "A trial" leaves that out of both; "1,000 trials" adds every split to both.

    python -m benchmarks.running_faults [MODEL] [--trials N] [--threads N]
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from benchmarks.reload_loop import TOKENS, mean_seconds, reload_loop
from faultscope.engine import Probe, Settings, probe_text
from faultscope.engine.client import Engine
from faultscope.engine.metrics.logits import Reference
from faultscope.engine.running.sites import find_sites
from faultscope.faults.running_space import FaultSpace, Narrowing
from faultscope.layout.bitmap import Selection
from faultscope.layout.container import open_model
from faultscope.llamacpp.machine import usable_cores
from faultscope.zoo import build_file
from tests.support.plain_decode import PlainDecoder

CAMPAIGN_TRIALS = 1000
# These take the same time whatever the fault, so a few of each will do.
PLAIN_TRIALS, RELOADS = 8, 24


def plain_trials(resident, faults) -> list[tuple[float, float, float | None]]:
    """For each fault: the seconds of its baseline, those of its trial, and its log-loss."""
    tokens, decoder, results = resident.windows[0].tokens, PlainDecoder(resident.loaded, TOKENS), []
    for fault in faults:
        started = time.perf_counter()
        reference = Reference(decoder.logits(tokens, fault, struck=False), tokens[1:])
        between = time.perf_counter()
        scores = reference.score(decoder.logits(tokens, fault))
        results.append((between - started, time.perf_counter() - between, scores and scores.nll.mean()))
    return results


def side_by_side_s(model: Path, settings: Settings, faults) -> float:
    """Seconds a trial as a campaign runs them: with a single-threaded worker for each thread."""
    probe, single = Probe(text=probe_text(None), tokens=TOKENS), replace(settings, threads=1)
    shares = [faults[first :: settings.threads] for first in range(settings.threads)]
    with ExitStack() as stack, ThreadPoolExecutor(len(shares)) as threads:
        engines = [stack.enter_context(Engine(open_model(model), probe, single)) for _ in shares]

        def run_all():
            list(threads.map(lambda engine, own: [engine.measure(each) for each in own], engines, shares))

        run_all()
        started = time.perf_counter()
        run_all()
        return (time.perf_counter() - started) / len(faults)


def compare(model: Path, settings: Settings, where: str, n_trials: int, reload_s: float) -> None:
    with Engine(open_model(model), Probe(text=probe_text(None), tokens=TOKENS), settings) as engine:
        space = FaultSpace(engine.call(find_sites), where, [TOKENS], Selection(), Narrowing())
        places = np.random.default_rng(0).integers(space.size, size=n_trials).tolist()
        faults = [space.fault_at(place) for place in places]
        engine.measure(faults[0])
        pairs = [(engine.measure(fault), engine.measure(fault)) for fault in faults]
        baseline_s, plain_s, losses = zip(*engine.call(plain_trials, faults[:PLAIN_TRIALS]), strict=True)
    for (_, measured), loss in zip(pairs, losses, strict=False):
        assert (measured.nll is None) == (loss is None) and np.isclose(
            measured.nll or 0, loss or 0, rtol=1e-5
        )
    ours, plain = statistics.fmean(again.seconds for _, again in pairs), statistics.fmean(plain_s)
    n_splits = len({fault.step for fault in faults} - {faults[0].step})
    split_s = sum(first.seconds - again.seconds for first, again in pairs) / n_splits
    splits = TOKENS / CAMPAIGN_TRIALS
    ours_in_all, plain_in_all = ours + splits * split_s, plain + splits * statistics.fmean(baseline_s)
    print(
        f"{where}: a trial takes {1000 * ours:.0f} ms, {plain / ours:.1f} times as fast as a plain decode "
        f"({1000 * plain:.0f} ms) and {reload_s / ours:.1f} times the reload loop "
        f"({1000 * reload_s:.0f} ms)\n"
        f"  recording a split takes {1000 * split_s:.0f} ms; over {CAMPAIGN_TRIALS:,} trials that leaves "
        f"{plain_in_all / ours_in_all:.1f} and {reload_s / ours_in_all:.1f} times"
    )
    shared_s = side_by_side_s(model, settings, faults)
    print(
        f"  on {settings.threads} workers of one thread, as in a campaign: {1000 * shared_s:.0f} ms, "
        f"{reload_s / shared_s:.1f} times the reload loop"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="default: SmolLM2-135M in Q4_0")
    parser.add_argument("--trials", type=int, default=150)
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--gpu-layers", type=int, default=0)
    options = parser.parse_args()
    model = options.model or build_file("smollm2-135m", "Q4_0")
    flips = np.random.default_rng(0).integers(8 * model.stat().st_size, size=(RELOADS, 1)).tolist()
    reload_s = mean_seconds(reload_loop(model, flips, threads=options.threads, gpu_layers=options.gpu_layers))
    print(f"{model.name}, {TOKENS} tokens, {options.threads} threads, {options.trials} uniform draws of each")
    for where in ("activation", "kv"):
        settings = Settings(threads=options.threads, gpu_layers=options.gpu_layers)
        compare(model, settings, where, options.trials, reload_s)


if __name__ == "__main__":
    # Under its own name, so that the worker process can import the functions that it is sent.
    from benchmarks import running_faults as module

    module.main()
