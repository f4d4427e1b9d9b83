"""How many hard failures `check` finds without a reference, and whether it is silent on clean files.

Flips are drawn uniformly within a class of bits. The check's verdict costs a millisecond, so every flip gets
one; only a sample of the found and of the missed is run through llama.cpp, and weighted by its share.
"""

import argparse
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from faultscope import check
from faultscope.engine import Probe, Settings, judge, probe_text
from faultscope.engine.client import Engine
from faultscope.faults import Fault, write_copy
from faultscope.integrity.defences import Defences
from faultscope.layout.bitmap import BitMap, BitSet, Selection, bits_by_class, select
from faultscope.layout.container import Model, open_model
from faultscope.zoo import build_file

TARGETS = {("smollm2-135m", "Q4_0"): 0.98, ("gpt2", "Q4_K_M"): 0.80, ("pythia-70m", "Q4_0"): 0.98}
CLEAN_FORMATS = ("F16", "Q8_0", "Q6_K", "Q4_K_M", "Q4_0", "IQ4_XS")
OTHER_CLASSES = ("scale_sign", "scale_mantissa", "subscale", "payload", "float_exponent")


class Trial(NamedTuple):
    bit: int
    found: bool
    hard: bool
    weight: float
    """The bits of the file that it stands for."""


def _trials(model: Model, engine: Engine, bit_class: str, *, n_drawn: int, n_run: int) -> list[Trial]:
    bits = BitSet(group.run for group in select(model, Selection(classes=(bit_class,))))
    defences, head = Defences(model), model.head
    strata = defaultdict(list)
    for bit in bits.draw(n=n_drawn, rng=np.random.default_rng(0)):
        strata[head.byte_offset <= bit // 8 < head.end, defences.alarms(Fault.of([bit]))["check"]].append(bit)
    trials = []
    for (in_head, found), drawn in strata.items():
        # A flip in the head is measured in a millisecond. Elsewhere the doubt lies among the missed.
        run = drawn if in_head else drawn[: n_run // 3 if found else n_run]
        for bit in run:
            hard = judge(engine.measure(Fault.of([bit])), clean_nll=engine.baseline.nll, floor_kl=0).hard
            trials.append(Trial(bit, found, hard, bits.size / n_drawn * len(drawn) / len(run)))
    return trials


def _recall(trials: list[Trial]) -> str:
    hard = [trial for trial in trials if trial.hard]
    share = sum(trial.weight for trial in hard if trial.found) / sum(trial.weight for trial in hard)
    return f"{share:.1%} ({sum(trial.found for trial in hard)} of the {len(hard)} that were run)"


def _named_together(model: Model, bits: list[int]) -> str:
    """Put many hard failures in one copy, and count those whose block the real command names."""
    sites = {(site.tensor, site.block) for site in map(BitMap(model).locate, bits)}
    with tempfile.TemporaryDirectory() as folder:
        (copy,) = write_copy(model, Fault.of(bits), Path(folder) / "faulty.gguf")
        findings = check(copy).findings
    named = {(finding.tensor, finding.block) for finding in findings}
    guessed = len({finding.likely_bit for finding in findings} & set(bits))
    return f"{len(named & sites)} of {len(sites)} named, {guessed} with the bit, {len(named - sites)} falsely"


def measure(name: str, quant: str, *, n_run: int) -> None:
    model = open_model(build_file(name, quant))
    with Engine(model, Probe(text=probe_text(None)), Settings(threads=1)) as engine:
        trials = _trials(model, engine, "scale_exponent", n_drawn=25 * n_run, n_run=n_run)
        others = [
            trial
            for bit_class in OTHER_CLASSES
            if bits_by_class(model)[bit_class]
            for trial in _trials(model, engine, bit_class, n_drawn=10 * n_run, n_run=max(n_run // 8, 3))
        ]
    target = f"; target {TARGETS[name, quant]:.0%}" if (name, quant) in TARGETS else ""
    print(f"{name} {quant}")
    print(f"  hard failures found, scale exponents: {_recall(trials)}{target}")
    print(f"  hard failures found, with {', '.join(OTHER_CLASSES)}: {_recall(trials + others)}; no target")
    print(f"  in one file: {_named_together(model, [trial.bit for trial in trials if trial.hard][:400])}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="NAME:QUANT", help="zoo files to measure recall on")
    parser.add_argument("--runs", type=int, default=60, help="missed flips outside the head to run")
    arguments = parser.parse_args()
    for name, quant in [model.split(":") for model in arguments.models] or TARGETS:
        measure(name, quant, n_run=arguments.runs)
    clean = [build_file(name, quant) for name, _ in TARGETS for quant in CLEAN_FORMATS]
    print(f"alarms on {len(clean)} clean files: {len(check(clean).findings)}; target 0")


if __name__ == "__main__":
    main()
