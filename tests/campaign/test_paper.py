"""Several fault models and defences in one campaign, their comparison, and a paper's tables and figures."""

import csv
import json
import shutil
import subprocess

import numpy as np
import pytest

from faultscope import Defence, InputError, OutputError, campaign_run, inject, open_run
from faultscope.campaign.spec import make_spec
from faultscope.report.latex import latex_table
from faultscope.stats.interval import exact_rate
from faultscope.stats.ratio import difference_of
from tests.support.models import build_model

EXPONENTS = {"only": "scale_exponent", "trials": 30}


def pair(model, site, rng):
    return [site, site + 1]


def moved(clean, faulty):
    return {"share": (clean.logits.argmax(axis=1) != faulty.logits.argmax(axis=1)).mean()}


class Perfect(Defence):
    overhead_bytes = 2048

    def mend(self, clean, faulty, bits):
        return []


OWN = {
    "fault": ["flip", "burst:2", pair],
    "metrics": [moved],
    "defences": [Perfect()],
    "defend": ["ecc", "range"],
}


@pytest.fixture(scope="module")
def study(tiny, quick, tmp_path_factory):
    path = tmp_path_factory.mktemp("study") / "study.db"
    campaign_run(tiny, out=path, **OWN, **EXPONENTS, **quick)
    return path


@pytest.fixture(scope="module")
def bursts(tiny, quick, tmp_path_factory):
    path = tmp_path_factory.mktemp("bursts") / "bursts.db"
    campaign_run(tiny, out=path, fault="burst:2", defences=False, **EXPONENTS, **quick)
    return path


def results(rows, fault):
    return [(row.site, row.bits, row.weight, row.kl_mean) for row in rows if row.fault == fault]


def test_each_fault_model_gets_the_trials_of_a_campaign_of_its_own(study, bursts):
    rows = list(open_run(study).rows())
    alone = results(open_run(bursts).rows(), "burst:2")
    assert len(alone) == 30 and results(rows, "burst:2") == results(rows, "pair") == alone
    assert [row[0] for row in results(rows, "flip")] == [row[0] for row in alone]
    with pytest.raises(InputError, match=r"fault models .* flip, burst:2, pair"):
        open_run(study).rate()


@pytest.mark.parametrize("collapse_ratio", [2, 1.01])
def test_rates_and_means_under_a_defence_are_the_weighted_rows(study, collapse_ratio):
    run = open_run(study, collapse_ratio=collapse_ratio)
    rows = [row for row in run.rows() if row.fault == "pair"]
    weights, clamped = [row.weight for row in rows], [row.metrics["range"] for row in rows]
    hard = [each["hard"] or each["log_ppl_ratio"] >= np.log(collapse_ratio) for each in clamped]
    assert run.rate(fault="pair", defence="range").estimate == pytest.approx(
        np.average(hard, weights=weights)
    )
    mean = run.mean("metrics.moved.share", fault="pair", defence="range")
    assert mean.estimate == pytest.approx(
        np.average([each["moved.share"] for each in clamped], weights=weights)
    )
    assert run.rate("masked", fault="pair", defence="Perfect").estimate == 1
    assert run.rate(fault="flip", defence="ecc").events == 0 < run.rate(fault="flip").events


def test_fault_models_and_defences_are_compared_on_any_event_or_value(study, bursts, cli):
    run = open_run(study)
    found = run.compare(on="metrics.moved.share")
    assert len(found.ranking) == 3 * 4 and not [w for w in found.warnings if w.kind != "partial"]
    flip, burst = (run.mean("metrics.moved.share", fault=name).estimate for name in ("flip", "burst:2"))
    assert found.pairs[0].per_flip.estimate == pytest.approx(burst / flip) and found.pairs[0].shared_draws
    assert found.pairs[0].difference.estimate == pytest.approx(burst - flip)
    assert "mean rise in log-loss" in cli("campaign", "compare", study, "--on", "log_ppl_ratio").out
    ran = cli("campaign", "compare", study, bursts, "--on", "metrics.moved.share")
    assert ran.status == 2 and "bursts.db can't be compared" in ran.err


def test_a_differences_interval_covers_the_truth():
    counts = np.random.default_rng(0).binomial(60, [0.3, 0.1], (400, 2))
    found = [difference_of(exact_rate(a, 60), exact_rate(b, 60)) for a, b in counts]
    assert 0.94 <= np.mean([each.low <= 0.2 <= each.high for each in found]) < 1


def test_it_resumes_only_with_the_same_defence(study, tiny, quick, tmp_path):
    class Idle(Perfect):
        name = "Perfect"

        def mend(self, clean, faulty, bits):
            return bits

    path = shutil.copy(study, tmp_path)
    with pytest.raises(OutputError, match="the defence Perfect now gives other readings"):
        campaign_run(tiny, out=path, **OWN | {"defences": [Idle()]}, **EXPONENTS, **quick)
    report = campaign_run(tiny, out=path, **OWN, **EXPONENTS | {"trials": 32}, **quick)
    assert [model.trials for model in report.models] == [32] * 3


@pytest.mark.parametrize("where", [{"sweep": [2e-5, 2e-4], "only": "scale_exponent"}, {"at": "kv"}])
def test_a_function_strikes_like_a_built_in_model_in_sweeps_and_the_cache(tiny, quick, tmp_path, where):
    path = tmp_path / "run.db"
    for trials in (6, 8):
        campaign_run(tiny, out=path, fault=["burst:2", pair], defend="ecc", trials=trials, **where, **quick)
    run = open_run(path)
    rows = list(run.rows())
    assert [(row.bits, row.kl_mean) for row in rows[:8]] == [(row.bits, row.kl_mean) for row in rows[8:]]
    worst = max(rows[8:], key=lambda row: row.kl_mean or 0)
    assert inject(run=path, trial=worst.trial_id).kl_mean == worst.kl_mean > 0
    assert tmp_path / "figures" / "compare-hard.pdf" in run.write_figures(tmp_path / "figures")
    assert "| ecc |" in run.markdown()
    score, n_bytes = run.report().models[0].defences["ecc"], tiny.stat().st_size
    assert (score.overhead_bytes, score.overhead_share) == ((0, 1 / 8) if "at" in where else (n_bytes / 8, 0))


def test_a_report_across_runs_draws_and_tabulates_them_with_names_as_text(bursts, quick, cli, tmp_path):
    other = build_model(tmp_path / "a_b&[c]$.gguf", layers=3)
    run, figures, markdown, latex = (tmp_path / name for name in ("o.db", "figures", "t.md", "t.tex"))
    campaign_run(other, out=run, fault="burst:2", defences=False, **EXPONENTS, **quick)
    outputs = ("--figures", figures, "--markdown", markdown, "--latex", latex)
    ran = cli("campaign", "report", bursts, run, *outputs, "--json")
    [compared] = json.loads(ran.out)["comparison"]["pairs"]
    with (figures / "compare-per-device.csv").open() as file:
        drawn = {row["series"]: float(row["estimate"]) for row in csv.DictReader(file)}
    assert drawn["per device"] == compared["per_device"]["estimate"] > drawn["per fault"]
    assert r"| a_b\&\[c\]\$.gguf |" in markdown.read_text()
    assert r"& a\_b\&{[}c{]}\$.gguf &" in latex.read_text()
    assert cli("campaign", "report", bursts, "--latex", bursts, "--force").status == 2


def test_a_spec_lists_fault_models_and_an_option_replaces_them():
    def names(listed, **overrides):
        return make_spec({"models": ["m"], "faults": {"model": listed}}, overrides).fault_names

    assert names(["flip", "multi"]) == ("flip", "multi:2,8") and names(["burst"]) == ("burst:8",)
    assert names(["flip", "multi"], **{"faults.model": "stuck1"}) == ("stuck1:1",)
    for listed, words in ((["burst", "burst:8"], "twice"), (["flip", "ber:1e-7"], "among several")):
        with pytest.raises(InputError, match=words):
            names(listed)


def test_no_name_becomes_a_latex_command():
    table = latex_table(["a"], [["\\input{x}%^^5c~--\n"]], align="l", caption="#}")
    assert r"\textbackslash{}input\{x\}\%\textasciicircum{}\textasciicircum{}5c\textasciitilde{}-{}-" in table
    assert r"\caption{\#\}}" in table


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
def test_a_wide_table_with_any_name_compiles_and_fits_the_page(tmp_path):
    name = "".join(map(chr, range(32, 0x180))) + "\u03a9\u6a21\U0001f600"
    table = latex_table(["a", "b"], [["[x]", name]], align="lr", caption="#\u6a21")
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    (tmp_path / "d.tex").write_text(rf"{preamble}{table}\end{{document}}", "utf-8")
    ran = subprocess.run(["pdflatex", "-halt-on-error", "d"], cwd=tmp_path, capture_output=True)
    assert ran.returncode == 0 and b"Overfull" not in ran.stdout, ran.stdout
