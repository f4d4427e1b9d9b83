"""Campaigns of faults while running, of tasks, and of the range defence."""

import json

import numpy as np
import pytest

from faultscope.base.errors import InputError, OutputError
from faultscope.campaign.commands import campaign_export, campaign_report, campaign_run
from faultscope.trials.inject import inject
from tests.support.models import build_model

QUICK = {"tokens": 12, "workers": 1, "threads": 1}
TASKS = [{"prompt": f"Box {7**n} is", "choices": ["red", "blue", "green"], "answer": n % 3} for n in range(5)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("f16") / "m.gguf", quant="F16", head_quant="F16")


@pytest.fixture
def tasks(tmp_path):
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, TASKS)))
    return tmp_path / "tasks.jsonl"


def weighted(rows, event):
    return pytest.approx(np.average([event(row) for row in rows], weights=[row.weight for row in rows]))


def test_a_resumed_run_on_a_cluster_gives_the_rows_of_an_unbroken_one(model, tmp_path):
    options = {"at": "kv", "fault": "multi:3", "windows": 2, **QUICK}
    (report,) = campaign_run(model, out=tmp_path / "whole.db", trials=30, **options).models
    campaign_run(model, out=tmp_path / "parts.db", trials=12, **options)
    campaign_run(model, out=tmp_path / "parts.db", trials=30, cluster="local", **options)
    rows = list(campaign_export(tmp_path / "whole.db"))
    assert rows == list(campaign_export(tmp_path / "parts.db"))
    # Two windows, 66 pairs of a position and a step, two layers, and keys and values of 64 halves.
    assert report.population == pytest.approx(sum(row.weight for row in rows)) == 2 * 66 * 2 * 2 * 64 * 16
    assert {row.running_fault.window for row in rows} == {0, 1} and report.defences == {}
    worst = max(rows, key=lambda row: row.kl_mean or 0)
    replayed = inject(run=tmp_path / "whole.db", trial=worst.trial_id)
    assert (replayed.outcome, replayed.kl_mean) == (worst.outcome, worst.kl_mean)
    assert (replayed.strikes[0].value_after, replayed.strikes[0].step) == (worst.value_after, worst.step)


def test_answers_breakdowns_and_the_defence_follow_from_the_rows(cli, model, tasks, tmp_path):
    run = tmp_path / "run.db"
    options = {"at": "activation", "field_bit": "29-30", "tasks": tasks, "defend": "range", **QUICK}
    (report,) = campaign_run(model, out=run, trials=80, html=tmp_path / "run.html", **options).models
    rows = list(campaign_export(run))

    def changed(row, metric="tasks"):
        return row.metrics[metric]["answer_changed"]

    assert all(
        changed(row) or row.metrics["tasks"]["answers"] == [row.metrics["tasks"]["clean_answer"]]
        for row in rows
    )
    assert 0 < report.answer_changed_rate.estimate == weighted(rows, changed)
    assert report.tasks.answer_spoiled_rate.estimate == weighted(
        rows, lambda r: r.metrics["tasks"]["answer_spoiled"]
    )
    assert report.tasks.harmless_changed_rate.estimate == 0 and report.tasks.n_tasks == 5
    breakdowns = report.running
    for key, rates in (
        ("role", breakdowns.by_role),
        ("layer", breakdowns.by_layer),
        ("position", breakdowns.by_position),
    ):
        assert set(rates) == {getattr(row, key) for row in rows} - {None}
        for value, found in rates.items():
            own = [row for row in rows if getattr(row, key) == value]
            assert found.hard_rate.estimate == weighted(own, lambda row: row.outcome.hard)
            assert found.answer_changed_rate.estimate == weighted(own, changed)
    top = [row for row in rows if row.field_bit == 30]
    assert breakdowns.by_bit["float_exponent 7"].answer_changed_rate.estimate == weighted(top, changed)
    defence, hard = report.corrections["range"], [row for row in rows if row.outcome.hard]
    assert 0.5 < defence.hard_removed.estimate == weighted(hard, lambda row: not row.metrics["range"]["hard"])
    assert defence.answer_changed_rate.estimate == weighted(rows, lambda row: changed(row, "range"))
    assert defence.answer_changed_rate.estimate < report.answer_changed_rate.estimate
    assert defence.cost.identical and defence.cost.time_ratio > 0
    assert "range defence" in cli("campaign", "report", run).out
    assert "The range defence" in (tmp_path / "run.html").read_text()
    stricter = campaign_report(run, collapse_ratio=1.001).models[0].corrections["range"]
    assert stricter.hard_rate.estimate > defence.hard_rate.estimate

    row = next(row for row in rows if changed(row))
    tasks.write_text(json.dumps(TASKS[0]))
    (answered,) = inject(run=run, trial=row.trial_id).answers
    assert (answered.item, [answered.faulty or ""]) == (
        row.running_fault.item,
        row.metrics["tasks"]["answers"],
    )
    with pytest.raises(OutputError, match="the tasks have changed"):
        campaign_run(model, out=run, trials=81, **options)


def test_weight_faults_meet_every_task_and_a_tight_range_does_harm(model, tasks, tmp_path):
    options = {"role": "ffn_down", "field_bit": 14, "tasks": tasks, "defend": "range:0.1", "defences": False}
    (report,) = campaign_run(model, out=tmp_path / "run.db", trials=8, **options, **QUICK).models
    assert {len(row.metrics["tasks"]["answers"]) for row in campaign_export(tmp_path / "run.db")} == {5}
    assert report.answer_changed_rate.events and report.running is None
    assert not report.corrections["range"].cost.identical and report.corrections["range"].cost.kl_mean > 0.01


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"at": "cache"}, "must be one of"),
        ({"at": "kv", "fault": "zero-page"}, "takes the fault models"),
        ({"at": "kv", "sweep": 1e-3}, "for faults in the file"),
        ({"at": "kv", "generate": 4}, "for faults in the file"),
        ({"defend": "clamp"}, "takes range"),
        ({"chat": True}, "give those too"),
    ],
)
def test_options_that_do_not_apply_are_refused(tiny, tmp_path, options, words):
    with pytest.raises(InputError, match=words):
        campaign_run(tiny, out=tmp_path / "run.db", **options)


def test_a_campaign_strikes_values_in_the_type_that_was_asked_for(cli, tiny, tmp_path):
    options = ("--at", "value", "--kv-type", "q4_0", "--trials", 8, "--tokens", 8, "--workers", 1)
    assert cli("campaign", "run", tiny, "--out", tmp_path / "run.db", *options).status == 0
    replayed = cli("inject", "--from", tmp_path / "run.db", "--trial", 1, "--json").json
    assert replayed["strikes"][0]["type"] == "Q4_0"
    assert replayed["model"] == tiny.name
