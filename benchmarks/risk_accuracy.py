"""How well risk predicts a family that it was not fitted on: python -m benchmarks.risk_accuracy [--refit]

The measured flips are the study's stored rows. `--refit` also rewrites the coefficients that ship, fitted
on both families.
"""

import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from faultscope.campaign import read_rows
from faultscope.container import open_model
from faultscope.engine import Probe, Settings, probe_text
from faultscope.engine.client import Engine
from faultscope.report.html import svg
from faultscope.risk import fit, score_bits
from faultscope.risk.coefficients import Examples
from faultscope.risk.scores import probability
from faultscope.zoo import build_file

ROOT = Path(__file__).parent.parent
FAMILIES = {"SmolLM2": "smollm2", "GPT-2": "gpt2"}
BIN_EDGES = (0, 0.02, 0.2, 0.5, 0.8, 0.98, 1.01)


class Measured(NamedTuple):
    """One file's trials. The arrays are its scale-exponent flips."""

    examples: Examples
    features: np.ndarray
    in_head: np.ndarray
    computed: np.ndarray
    hard: np.ndarray
    weight: np.ndarray


def measured_files() -> dict[str, Measured]:
    by_file = defaultdict(list)
    for campaign in ("exponents", "files"):
        for row in read_rows(ROOT / "campaigns" / "study" / "data" / f"{campaign}.jsonl.xz"):
            by_file[row.model].append((campaign, row))
    files = {}
    for name, rows in by_file.items():
        model = open_model(build_file(*name.rsplit("-", 1)))
        with Engine(model, Probe(text=probe_text(None)), Settings()) as engine:
            risks = score_bits(engine)
        examples = risks.examples(
            name, {row.site: row.outcome.hard for _, row in rows if not row.outcome.loud}
        )
        tested = [row for campaign, row in rows if campaign == "exponents"]
        bits, weight = [row.site for row in tested], np.array([row.weight for row in tested])
        in_head = np.array([row.in_head for row in tested], bool)
        hard = np.array([row.outcome.hard for row in tested], bool)
        files[name] = Measured(examples, risks.features(bits), in_head, risks.of_bits(bits), hard, weight)
    return files


def auc(predicted: np.ndarray, hard: np.ndarray, weight: np.ndarray) -> float:
    level = np.unique(predicted, return_inverse=True)[1]
    failed, survived = np.bincount(level, weight * hard), np.bincount(level, weight * ~hard)
    return float(failed @ (np.cumsum(survived) - survived / 2) / (failed.sum() * survived.sum()))


def main() -> None:
    files, outside_head = measured_files(), {}
    print("targets: AUC at least 0.98, predicted over measured from 0.75 to 1.25 (population-weighted)")
    for family, prefix in FAMILIES.items():
        fitted = fit([file.examples for name, file in files.items() if not name.startswith(prefix)])
        weights = np.array(list(fitted.weights.values()), np.float32)
        parts = []
        for name, file in files.items():
            if name.startswith(prefix) and len(file.hard):
                predicted = np.where(file.in_head, file.computed, probability(weights @ file.features))
                parts.append((predicted, file.hard, file.weight / file.weight.sum(), file.in_head))
                print(f"  {name}: {summary(*parts[-1][:3])}")
        *pooled, in_head = map(np.concatenate, zip(*parts, strict=True))
        outside_head[family] = [column[~in_head] for column in pooled]
        print(f"{family}, fitted on the other family: {summary(*pooled)}")
        print(f"{family}, outside the head alone: {summary(*outside_head[family])}")
        wrong = np.sum(((pooled[0] > 0.5) != pooled[1]) & in_head)
        print(f"{family}, in the head: {wrong} wrong of {in_head.sum()}")
    plot = svg(lambda figure: draw_calibration(figure, outside_head), width=4.6, height=4)
    (ROOT / "docs" / "figures" / "calibration.svg").write_text(plot)
    if "--refit" in sys.argv:
        shipped = msgspec.json.encode(fit([file.examples for file in files.values()]))
        (ROOT / "faultscope" / "risk" / "coefficients.json").write_bytes(msgspec.json.format(shipped) + b"\n")


def summary(predicted: np.ndarray, hard: np.ndarray, weight: np.ndarray) -> str:
    ratio = weight @ predicted / (weight @ hard)
    return f"AUC {auc(predicted, hard, weight):.4f}, predicted over measured {ratio:.3f}, {len(hard):,} flips"


def draw_calibration(figure, families) -> None:
    from scipy.stats import binomtest

    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="#b8c0c9", linewidth=1)
    for family, (predicted, hard, _) in families.items():
        bins = np.digitize(predicted, BIN_EDGES)
        points = []
        for inside in (bins == each for each in np.unique(bins)):
            low, high = binomtest(int(hard[inside].sum()), int(inside.sum())).proportion_ci()
            rate = hard[inside].mean()
            points.append((predicted[inside].mean(), rate, rate - low, high - rate))
        x, y, *errors = np.array(points).T
        axes.errorbar(x, y, errors, fmt="o-", capsize=2, label=f"{family}, fitted on the other family")
    axes.set(xlabel="predicted probability", ylabel="measured share of hard failures")
    axes.legend(loc="upper left")


if __name__ == "__main__":
    main()
