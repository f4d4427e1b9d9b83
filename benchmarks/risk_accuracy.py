"""How well risk predicts a family that it was not fitted on: python -m benchmarks.risk_accuracy [--refit]

The measured flips are stored rows, of SmolLM2, GPT-2, Pythia and Granite. `--refit` also rewrites the
coefficients that ship, fitted on all four, and the calibration plot.
"""

import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from benchmarks.risk_flips import STORED
from faultscope import read_rows
from faultscope.engine import Probe, Settings, probe_text
from faultscope.engine.client import Engine
from faultscope.layout.container import open_model
from faultscope.report.html import svg
from faultscope.risk import Coefficients, fit, score_bits
from faultscope.risk.coefficients import Examples
from faultscope.zoo import build_file

ROOT = Path(__file__).parent.parent
# SmolLM2-135M and GPT-2, by `campaign run --only scale_exponent --precision 0.1 --no-screens`. Its strata
# follow the fit of the day, so running it again draws other bits.
STRATIFIED = ROOT / "benchmarks" / "risk_flips_stratified.jsonl.xz"
# The same models, by `campaign run --trials N`. These are fitted on, but hold too few exponents to test on.
ALL_CLASSES = ROOT / "benchmarks" / "risk_flips_all_classes.jsonl.xz"
FAMILIES = {
    "SmolLM2": "smollm2-135m",
    "GPT-2": "gpt2",
    "Pythia": "pythia-70m",
    "Granite": "granite-3.1-1b-a400m",
}
QUANTS = ("F16", "Q8_0", "Q4_K_M", "Q4_0")
BIN_EDGES = (0, 0.02, 0.2, 0.5, 0.8, 0.98, 1.01)


class Flips(NamedTuple):
    """Scale-exponent flips. Each file's weights add up to 1."""

    predicted: np.ndarray
    hard: np.ndarray
    weight: np.ndarray
    in_head: np.ndarray

    def where(self, chosen: np.ndarray) -> "Flips":
        return Flips(*(column[chosen] for column in self))


class Measured(NamedTuple):
    """One file's trials: all that a fit can use, and those that it is tested on."""

    examples: Examples
    tested: Flips
    tested_bits: list[int]

    def predicted_by(self, coefficients: Coefficients) -> Flips:
        """Where the fitted model has no say, in the head or in unread rows, the prediction stays."""
        fitted = dict(zip(self.examples.bits.tolist(), self.examples.predicted(coefficients), strict=True))
        pairs = zip(self.tested_bits, self.tested.predicted, strict=True)
        return self.tested._replace(predicted=np.array([fitted.get(bit, own) for bit, own in pairs]))


def measured_file(name: str, rows: list, tested: list) -> Measured:
    model = open_model(build_file(*name.rsplit("-", 1)))
    with Engine(model, Probe(text=probe_text(None)), Settings()) as engine:
        risks = score_bits(engine)
    bits, weight = [row.site for row in tested], np.array([row.weight for row in tested])
    hard, in_head = np.array([(row.outcome.hard, row.in_head) for row in tested], bool).reshape(-1, 2).T
    examples = risks.examples(name, {row.site: row.outcome.hard for row in rows if not row.outcome.loud})
    return Measured(examples, Flips(risks.of_bits(bits), hard, weight / weight.sum(), in_head), bits)


def measured_files() -> dict[str, Measured]:
    rows, tested = defaultdict(list), defaultdict(list)
    for path in (STRATIFIED, ALL_CLASSES, STORED):
        for row in read_rows(path):
            rows[row.model].append(row)
            if row.bit_class == "scale_exponent" and path != ALL_CLASSES:
                tested[row.model].append(row)
    names = (f"{model}-{quant}" for model in FAMILIES.values() for quant in QUANTS)
    return {name: measured_file(name, rows[name], tested[name]) for name in names if name in rows}


def auc(predicted: np.ndarray, hard: np.ndarray, weight: np.ndarray) -> float:
    level = np.unique(predicted, return_inverse=True)[1]
    failed, survived = np.bincount(level, weight * hard), np.bincount(level, weight * ~hard)
    return float(failed @ (np.cumsum(survived) - survived / 2) / (failed.sum() * survived.sum()))


def main() -> None:
    files, outside_head = measured_files(), {}
    print("targets: AUC at least 0.99, predicted over measured from 0.75 to 1.25 (population-weighted)")
    for family, model in FAMILIES.items():
        fitted = fit([file.examples for name, file in files.items() if not name.startswith(model)])
        parts = []
        for name, file in files.items():
            if name.startswith(model) and file.tested_bits:
                parts.append(file.predicted_by(fitted))
                print(f"  {name}: {summary(parts[-1])}")
        pooled = Flips(*map(np.concatenate, zip(*parts, strict=True)))
        outside_head[family], head = pooled.where(~pooled.in_head), pooled.where(pooled.in_head)
        print(f"{family}, fitted on the other three: {summary(pooled)}")
        print(f"{family}, outside the head alone: {summary(outside_head[family])}")
        n_wrong = np.sum((head.predicted > 0.5) != head.hard)
        print(f"{family}, in the head: {n_wrong} wrong of {len(head.hard):,}")
        print(f"{family}, least prediction of a hard failure: {pooled.predicted[pooled.hard].min():.2g}")
    if "--refit" in sys.argv:
        shipped = msgspec.json.encode(fit([file.examples for file in files.values()]))
        (ROOT / "faultscope" / "risk" / "coefficients.json").write_bytes(msgspec.json.format(shipped) + b"\n")
        plot = svg(lambda figure: draw_calibration(figure, outside_head), width=4.6, height=4)
        (ROOT / "docs" / "figures" / "calibration.svg").write_text(plot)


def summary(flips: Flips) -> str:
    predicted, hard, weight, _ = flips
    ratio = weight @ predicted / (weight @ hard)
    return f"AUC {auc(predicted, hard, weight):.4f}, predicted over measured {ratio:.3f}, {len(hard):,} flips"


def draw_calibration(figure, families) -> None:
    from scipy.stats import binomtest

    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="#b8c0c9", linewidth=1)
    for family, (predicted, hard, *_) in families.items():
        bins = np.digitize(predicted, BIN_EDGES)
        points = []
        for inside in (bins == each for each in np.unique(bins)):
            low, high = binomtest(int(hard[inside].sum()), int(inside.sum())).proportion_ci()
            rate = hard[inside].mean()
            points.append((predicted[inside].mean(), rate, rate - low, high - rate))
        x, y, *errors = np.array(points).T
        axes.errorbar(x, y, errors, fmt="o-", capsize=2, label=family)
    axes.set(xlabel="predicted probability", ylabel="measured share of hard failures")
    axes.legend(loc="upper left")


if __name__ == "__main__":
    main()
