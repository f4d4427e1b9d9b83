"""Trials on a GPU against the reload loop on that GPU, one process on each side. It needs the CUDA build.

Bits are drawn uniformly from the layers. A trial's time includes its scoring and its verdict.
"""

import argparse
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.random_qwen import SHAPES, random_qwen
from benchmarks.reload_loop import TOKENS, mean_seconds, reload_loop
from benchmarks.throughput import is_borderline, run_campaign
from faultscope import Session
from faultscope.base.errors import EngineError
from faultscope.engine.running.sites import find_sites
from faultscope.faults import Fault, Intervention
from faultscope.faults.running_space import FaultSpace, Narrowing
from faultscope.layout.bitmap import BitSet, Selection, select
from faultscope.layout.container import open_model
from faultscope.llamacpp.machine import require_gpu
from faultscope.llamacpp.process import run_isolated
from faultscope.trials.trial import Trial
from faultscope.zoo import build_file


def in_layers(model: Path, count: int, classes: tuple[str, ...] = ()) -> list[Fault]:
    opened = open_model(model)
    layers = tuple(range(opened.hyperparameter("block_count")))
    bits = BitSet(group.run for group in select(opened, Selection(layers=layers, classes=classes)))
    return [Fault.of([bit]) for bit in bits.draw(n=count, rng=np.random.default_rng(0))]


def while_running(session: Session, where: str, count: int) -> list[Intervention]:
    sites = session._runner.engine.call(find_sites)
    space = FaultSpace(sites, where, [TOKENS], Selection(), Narrowing())
    return [space.fault_at(int(place)) for place in np.random.default_rng(0).integers(space.size, size=count)]


def timed_trials(session: Session, faults: Sequence[Intervention]) -> tuple[list[Trial], float]:
    """And the seconds that each took."""
    started = time.perf_counter()
    trials = session.measure(faults)
    return trials, (time.perf_counter() - started) / len(faults)


def opened_session(model: Path, gpu_layers: int, lanes: int | None) -> tuple[Session, float]:
    """And the seconds that it took to load, prove and calibrate."""
    started = time.perf_counter()
    session = Session(model, tokens=TOKENS, gpu_layers=gpu_layers, lanes=lanes)
    assert session.noise_floor.controls
    return session, time.perf_counter() - started


def compare_verdicts(label: str, lanes: Session, single: Session, faults: Sequence[Intervention]) -> None:
    (wide, wide_s), (alone, alone_s) = (timed_trials(session, faults) for session in (lanes, single))
    clear = [
        (ours, theirs)
        for ours, theirs in zip(wide, alone, strict=True)
        if not is_borderline(ours.ppl_ratio, theirs.ppl_ratio)
    ]
    differing = [(ours, theirs) for ours, theirs in clear if ours.outcome.hard != theirs.outcome.hard]
    print(
        f"  {label}: {1000 * wide_s:.2f} ms in a lane, {1000 * alone_s:.2f} ms as a single trial; "
        f"{len(clear) - len(differing):,} of {len(clear):,} verdicts agree (target: all), "
        f"{sum(theirs.outcome.hard for _, theirs in clear):,} of them hard; "
        f"{len(faults) - len(clear)} near 2 set aside"
    )
    for ours, theirs in differing[:10]:
        print(f"    {ours.running_fault or ours.bits}: {ours.ppl_ratio} in a lane, {theirs.ppl_ratio} alone")


def race_campaign(model: Path, options: argparse.Namespace, lanes: int, trial_s: float) -> None:
    """The same trials as a campaign with the default defences. Its start-up is a run of one pass."""
    last = open_model(model).hyperparameter("block_count") - 1
    flags = ("--sampling", "uniform", "--layer", f"0-{last}", "--gpu-layers", options.gpu_layers)
    start_s, whole_s = (
        run_campaign(model, *flags, "--lanes", lanes, "--workers", 1, "--trials", count)[0].seconds
        for count in (lanes, options.trials)
    )
    lanes_s = options.trials * trial_s
    print(
        f"  a campaign on one worker: {whole_s:.1f} s, of which {start_s:.1f} s are start-up; the rest is "
        f"{(whole_s - start_s) / lanes_s:.2f} times the lanes' own {lanes_s:.1f} s (target: 1.3)"
    )


def race(model: Path, options: argparse.Namespace) -> None:
    faults = in_layers(model, options.trials)
    session, start_s = opened_session(model, options.gpu_layers, options.lanes)
    with session:
        baseline = session.baseline
        print(f"{model.name}, {TOKENS} tokens, {baseline.lanes} lanes, on {baseline.device}", *baseline.notes)
        _, trial_s = timed_trials(session, faults)
        race_campaign(model, options, baseline.lanes, trial_s)
        if not options.reloads:
            return
        started = time.perf_counter()
        first = [fault.bits.tolist() for fault in faults[: options.reloads]]
        reloads = reload_loop(model, first, gpu_layers=options.gpu_layers)
        reload_s = mean_seconds(reloads)
        reload_start_s = time.perf_counter() - started - len(reloads) * reload_s
        whole_ratio = (reload_start_s + len(faults) * reload_s) / (start_s + len(faults) * trial_s)
        print(
            f"  a trial: {1000 * trial_s:.2f} ms over {len(faults):,} (target for SmolLM2-135M: 1)\n"
            f"  reload loop: {1000 * reload_s:,.0f} ms over {len(reloads)}\n"
            f"  start-up: {start_s:.1f} s, and the loop's {reload_start_s:.1f} s\n"
            f"  times the loop's rate: {reload_s / trial_s:,.0f}, or {whole_ratio:,.0f} with both start-ups"
        )
        if not options.verdicts:
            return
        single, _ = opened_session(model, options.gpu_layers, 1)
        with single:
            count, fewer = options.verdicts, options.verdicts // 10
            compare_verdicts("any bit of the layers", session, single, in_layers(model, count))
            exponents = in_layers(model, 2 * fewer, ("scale_exponent", "float_exponent"))
            compare_verdicts("exponent bits", session, single, exponents)
            for where in ("activation", "kv"):
                compare_verdicts(where, session, single, while_running(session, where, fewer))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, help="default: SmolLM2-135M in Q4_0")
    parser.add_argument("--shape", choices=SHAPES, help="random Q4_0 weights of this Qwen2's shape instead")
    parser.add_argument("--trials", type=int, default=10_000)
    parser.add_argument("--reloads", type=int, default=20, help="how many of the faults the loop repeats")
    parser.add_argument("--verdicts", type=int, default=0, help="how many to compare with single trials")
    parser.add_argument("--lanes", type=int, help="default: the session's own choice")
    parser.add_argument("--gpu-layers", type=int, default=-1)
    options = parser.parse_args()
    try:
        if options.gpu_layers:
            run_isolated(require_gpu)
    except EngineError as error:
        parser.exit(2, f"Not run. {error}\n")
    with tempfile.TemporaryDirectory() as folder:
        if options.shape:
            race(random_qwen(Path(folder) / f"random-{options.shape}.gguf", SHAPES[options.shape]), options)
        else:
            race(options.model or build_file("smollm2-135m", "Q4_0"), options)


if __name__ == "__main__":
    main()
