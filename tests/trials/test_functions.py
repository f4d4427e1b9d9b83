"""Users' own fault models, metrics and defences."""

import csv
import io
import os
import shutil
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from msgspec.structs import astuple

import faultscope
from faultscope import FunctionError, InputError, OutputError, Session
from faultscope.campaign.run.workers.worker import CampaignWorker

QUICK = {"tokens": 16, "workers": 1, "threads": 1}


def two_apart(model, site, rng):
    return [site, site + 2]


def drift(clean, faulty):
    moved = np.abs(faulty.logits - clean.logits).max()
    return {"largest": moved, "big": not moved < 0.5, "note": f"=1;={len(faulty.tokens)}"}


def odd_address(clean, faulty, bits):
    assert clean.read(bits[0] // 8, 1) != faulty.read(bits[0] // 8, 1)
    return bits[0] % 2 == 1


odd_address.overhead_bytes = 7
FUNCTIONS = {"fault": two_apart, "metrics": [drift], "defences": odd_address}


@pytest.fixture(scope="module")
def run(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("functions") / "run.db"
    faultscope.campaign_run(tiny, out=path, trials=80, layer="0-1", **FUNCTIONS, **QUICK)
    return path


def test_their_results_are_in_rows_and_in_reports_by_weight(run, tiny):
    rows, [model] = list(faultscope.campaign_export(run)), faultscope.campaign_report(run).models
    assert [(row.fault, row.bits, row.alarms["odd_address"]) for row in rows] == [
        ("two_apart", [row.site, row.site + 2], row.site % 2 == 1) for row in rows
    ]
    with Session(tiny, tokens=16, metrics=drift, defences=[odd_address]) as session:
        trials = session.measure([row.site for row in rows[:9]], fault=two_apart)
        moved = np.abs(session.logits(rows[8].bits) - session.logits()).max()
    assert [(t.metrics, t.alarms) for t in trials] == [(row.metrics, row.alarms) for row in rows[:9]]
    assert rows[8].metrics["drift"]["largest"] == moved

    def weighted(name):
        known = [row for row in rows if row.metrics["drift"][name] is not None]
        return np.average([row.metrics["drift"][name] for row in known], weights=[r.weight for r in known])

    big, largest = model.metrics["drift"].events["big"], model.metrics["drift"].values["largest"]
    assert big.low < big.estimate == pytest.approx(weighted("big")) and 0 < big.events < 80
    assert largest.low < largest.estimate == pytest.approx(weighted("largest"))
    from_rows = faultscope.estimate_rate(rows, "metrics.drift.big")
    assert astuple(big) == pytest.approx(astuple(from_rows))
    assert model.defences["odd_address"].overhead_bytes == 7


def test_anyone_can_report_on_the_file_which_holds_no_code(run, cli, tmp_path):
    assert b"two_apart" in run.read_bytes() and b"cloudpickle" not in run.read_bytes()
    assert "drift.big" in cli("campaign", "report", run, "--html", tmp_path / "page.html").out
    assert "drift.largest" in (tmp_path / "page.html").read_text()
    exported = cli("campaign", "export", run, "--format", "csv").out
    assert next(csv.DictReader(io.StringIO(exported)))["metrics.drift.note"] == '"=1\\u003b=16"'
    (tmp_path / "rows.csv").write_text(exported)
    assert faultscope.read_rows(tmp_path / "rows.csv") == list(faultscope.campaign_export(run))


@pytest.mark.parametrize("left_out", FUNCTIONS)
def test_resuming_asks_for_each_function_again(run, tiny, left_out):
    given = {name: function for name, function in FUNCTIONS.items() if name != left_out}
    with pytest.raises(OutputError, match=f"pass the same again as `{left_out}`"):
        faultscope.campaign_run(tiny, out=run, trials=90, layer="0-1", **given, **QUICK)


def raises(*_):
    return 1 / 0


def hangs(*_):
    while True:
        time.sleep(1)


def aborts(*_):
    os.abort()


def misshapen(*_):
    return np.ones((2, 2))


@pytest.mark.parametrize("purpose", ["fault", "metrics", "defences"])
def test_a_broken_function_is_named_and_is_no_outcome(tiny, purpose):
    for function, words in (
        (raises, r"raises raised ZeroDivisionError.*\nTraceback.*\n.*in raises\n +return 1 / 0"),
        (hangs, r"hangs gave no answer in 0.5 s.*\nTraceback.*\n.*in hangs"),
        (aborts, "aborts hung or ended its process.*SIGABRT"),
        (misshapen, r"misshapen returned an array of shape \(2, 2\)"),
    ):
        of_session = {} if purpose == "fault" else {purpose: function}
        with Session(tiny, tokens=4, function_timeout_s=0.5, **of_session) as session:
            with pytest.raises(FunctionError, match=words):
                session.measure([300_000], fault=function if purpose == "fault" else "flip")
            assert np.isfinite(session.logits()).all()


def test_a_run_that_a_function_stopped_resumes_to_the_rows_of_an_unbroken_one(run, tiny, tmp_path):
    rows = list(faultscope.campaign_export(run))
    poison = rows[60].metrics["drift"]["largest"]

    def broken(clean, faulty):
        assert not (poison and np.abs(faulty.logits - clean.logits).max() == poison)
        return drift(clean, faulty)

    broken.__name__ = "drift"
    options = {"out": tmp_path / "run.db", "trials": 80, "layer": "0-1", **FUNCTIONS, **QUICK}
    with pytest.raises(FunctionError, match="The metric drift raised AssertionError"):
        faultscope.campaign_run(tiny, **options | {"metrics": broken})
    stopped = faultscope.campaign_report(tmp_path / "run.db")
    assert not stopped.failed and 0 < stopped.models[0].trials <= 60
    assert faultscope.campaign_run(tiny, **options).models[0].notes == []
    assert list(faultscope.campaign_export(tmp_path / "run.db")) == rows


def test_a_function_typed_into_an_interpreter_runs_on_a_cluster(tiny, tmp_path):
    script = (
        "import faultscope, sys\nlimit = 3\n"
        "report = faultscope.campaign_run(sys.argv[1], out=sys.argv[2], trials=3, tokens=4, layer=0,"
        " workers=1, cluster='local', defences=False,"
        " metrics=lambda clean, faulty: limit + len(clean.tokens))\n"
        "print(report.models[0].metrics['<lambda>'].values['value'].estimate)"
    )
    printed = subprocess.check_output([sys.executable, "-c", script, tiny, tmp_path / "run.db"])
    assert float(printed) == pytest.approx(7)


def test_functions_that_cannot_be_sent_or_told_apart_are_refused(tiny):
    lock = threading.Lock()
    with pytest.raises(InputError, match="can't be sent"):
        Session(tiny, metrics=lambda clean, faulty: lock.locked())
    with pytest.raises(InputError, match="2 metrics are named <lambda>"):
        Session(tiny, metrics=[lambda clean, faulty: 1, lambda clean, faulty: 2])


def edited(purpose, row):
    """The run's function under its old name, with another answer for one row alone."""

    def fault(model, site, rng):
        return [site] if site == row.site else two_apart(model, site, rng)

    def metrics(clean, faulty):
        readings = drift(clean, faulty)
        return readings | {"note": ""} if readings == row.metrics["drift"] else readings

    def defences(clean, faulty, bits):
        return odd_address(clean, faulty, bits) != (bits[0] == row.site)

    fault.__name__, metrics.__name__, defences.__name__ = "two_apart", "drift", "odd_address"
    defences.overhead_bytes = 7
    return {"fault": fault, "metrics": metrics, "defences": defences}[purpose]


@pytest.mark.parametrize("trials", [80, 90])
@pytest.mark.parametrize("purpose", FUNCTIONS)
def test_an_edit_that_changes_a_single_result_is_refused_and_the_file_untouched(run, tiny, purpose, trials):
    before, rows = run.read_bytes(), list(faultscope.campaign_export(run))
    row = next(row for row in rows[41:] if row.metrics["drift"]["largest"])
    functions = FUNCTIONS | {purpose: edited(purpose, row)}
    with pytest.raises(OutputError, match=rf"{functions[purpose].__name__} now .* `force`"):
        faultscope.campaign_run(tiny, out=run, trials=trials, layer="0-1", **functions, **QUICK)
    assert run.read_bytes() == before


def test_unedited_functions_repeat_only_a_few_trials(run, tiny, tmp_path, monkeypatch):
    measured, measure = [], CampaignWorker.measure

    def counting(worker, faults, *rest):
        measured.extend(faults)
        return measure(worker, faults, *rest)

    monkeypatch.setattr(CampaignWorker, "measure", counting)
    faultscope.campaign_run(
        tiny, out=shutil.copy(run, tmp_path), trials=80, layer="0-1", **FUNCTIONS, **QUICK
    )
    assert 0 < len(measured) <= 8


def test_a_defence_is_checked_on_the_failures_that_a_census_found_too(tiny, tmp_path):
    def alarm_at(site):
        return lambda clean, faulty, bits: bits[0] == site

    options = {"out": tmp_path / "run.db", "precision": 0.5, "role": "token_embd", **QUICK}
    faultscope.campaign_run(tiny, defences=alarm_at(-1), **options)
    tried = {row.site for row in faultscope.campaign_export(options["out"])}
    audited = {row.site for row in faultscope.campaign_evidence(options["out"]) if row.kind == "audit"}
    with pytest.raises(OutputError, match="another verdict"):
        faultscope.campaign_run(tiny, defences=alarm_at(min(audited - tried)), **options)


def test_the_digest_follows_code_values_and_helper_modules_but_not_comments(tmp_path):
    def digest(script, helper):
        (tmp_path / "helper.py").write_text("from inner import scale")
        (tmp_path / "inner.py").write_text(f"def scale(x): return {helper}")
        (tmp_path / "script.py").write_text(
            f"import helper, numpy\nfrom faultscope.base.functions import digest_of_functions\n{script}\n"
            "print(digest_of_functions([metric]))"
        )
        return subprocess.check_output([sys.executable, "-B", tmp_path / "script.py"])

    script = "limit = numpy.ones(2)\ndef metric(clean, faulty): return helper.scale(3) > limit"
    first = digest(script, "x")
    assert digest(f"# More trials.\ntrials = 80\n{script}", "x") == first
    for other in ((script.replace("3", "4"), "x"), (script.replace("ones", "zeros"), "x"), (script, "-x")):
        assert digest(*other) != first
