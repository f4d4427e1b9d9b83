"""Lanes as campaigns, sessions and replays use them."""

import lzma
from pathlib import Path

import msgspec
import pytest

import faultscope
from faultscope.base.errors import OutputError
from faultscope.campaign.commands import campaign_compare, campaign_export, campaign_run
from faultscope.campaign.run.workers import local
from faultscope.campaign.spec import make_spec
from faultscope.campaign.store.records import RunInfo, WorkerJob
from faultscope.campaign.store.replay import load_trial
from faultscope.engine import Probe, Settings
from faultscope.engine.memory import worker_gpu_bytes
from faultscope.layout.container import open_model
from tests.support.architectures import build_architecture

QUICK = {"tokens": 16, "threads": 1, "defences": False, "layer": (0, 1)}


def rows_of(run):
    return list(campaign_export(run))


@pytest.fixture(scope="module")
def in_lanes(tiny, tmp_path_factory):
    run = tmp_path_factory.mktemp("lanes") / "run.db"
    campaign_run(tiny, out=run, trials=90, lanes=4, workers=1, **QUICK)
    return run


def test_rows_record_their_width_and_depend_on_neither_workers_nor_resuming(tiny, in_lanes, tmp_path):
    run = tmp_path / "run.db"
    campaign_run(tiny, out=run, trials=13, lanes=4, workers=1, **QUICK)
    campaign_run(tiny, out=run, trials=90, workers=2, **QUICK)
    assert rows_of(run) == rows_of(in_lanes)
    assert {row.lanes for row in rows_of(run)} == {4}
    with pytest.raises(OutputError, match="begun with `lanes` at 4"):
        campaign_run(tiny, out=run, trials=99, lanes=8, **QUICK)


def test_a_campaigns_trials_do_run_in_lanes(in_lanes):
    """Only a lane brings a weight fault its own clean baseline."""
    assert all(load_trial(in_lanes, number).stored.measured.clean_nll for number in range(0, 90, 9))


def test_a_new_width_is_for_the_models_that_have_yet_to_run(tiny, tmp_path):
    run, other = tmp_path / "run.db", build_architecture(tmp_path / "other.gguf", "llama")
    campaign_run(tiny, out=run, trials=5, lanes=4, workers=1, **QUICK)
    report = campaign_run([tiny, other], out=run, trials=5, lanes=999, workers=1, **QUICK)
    assert "Set `lanes` to 256" in report.failed[0].error
    campaign_run([tiny, other], out=run, trials=8, lanes=2, workers=1, **QUICK)
    assert [row.lanes for row in rows_of(run)] == [4] * 8 + [2] * 8


def test_a_replay_and_a_session_of_the_same_width_give_a_rows_figures(tiny, in_lanes, cli):
    rows = rows_of(in_lanes)
    row = max(rows, key=lambda row: row.kl_mean or 0)
    replayed = cli("inject", "--from", in_lanes, "--trial", row.trial_id, "--json").json
    assert (replayed["lanes"], replayed["kl_mean"], replayed["outcome"]) == (4, row.kl_mean, row.outcome)
    assert load_trial(in_lanes, row.trial_id).model.settings.lanes == 4
    with faultscope.Session(tiny, tokens=16, threads=1, lanes=4) as session:
        trials = session.measure([row.bits for row in rows])
    assert [(t.lanes, t.nll, t.outcome) for t in trials] == [(4, row.nll, row.outcome) for row in rows]


def test_the_cpu_runs_single_trials_unasked_and_a_comparison_names_the_widths(tiny, in_lanes, tmp_path):
    run = tmp_path / "run.db"
    campaign_run(tiny, out=run, trials=90, workers=1, **QUICK)
    assert {row.lanes for row in rows_of(run)} == {1}
    assert [row.outcome.hard for row in rows_of(run)] == [row.outcome.hard for row in rows_of(in_lanes)]
    [warning] = campaign_compare([run, in_lanes]).warnings
    assert (warning.kind, sorted(warning.models.values())) == ("lanes", ["1", "4"])


@pytest.mark.parametrize("at", ["activation", "kv"])
def test_faults_while_running_take_lanes_too(tiny, tmp_path, cli, at):
    verdicts = []
    for lanes in (1, 3):
        run = tmp_path / f"{lanes}.db"
        options = ("--at", at, "--trials", 40, "--tokens", 16, "--workers", 1, "--lanes", lanes)
        assert cli("campaign", "run", tiny, "--out", run, *options).status == 0
        assert {row.lanes for row in rows_of(run)} == {lanes}
        verdicts.append([(row.running_fault, row.outcome.hard) for row in rows_of(run)])
    assert verdicts[0] == verdicts[1]


def test_a_run_that_was_stored_without_a_width_has_none_even_on_a_gpu():
    spec = make_spec({"models": ["model.gguf"], "engine": {"gpu_layers": -1}}, {})
    stored = msgspec.to_builtins(RunInfo(spec=spec, probe=Probe(text="text"), environment={}))
    assert stored["spec"]["engine"].pop("lanes") is None
    assert msgspec.convert(stored, RunInfo).spec.engine.lanes == 1


def test_a_released_run_refuses_lanes_and_its_rows_say_1(tiny, tmp_path):
    run = tmp_path / "old.db"
    run.write_bytes(lzma.decompress((Path(__file__).parent / "release/40-trials.db.xz").read_bytes()))
    assert {row.lanes for row in rows_of(run)} == {1}
    with pytest.raises(OutputError, match="begun with `lanes` at 1"):
        campaign_run(tiny, out=run, tokens=16, lanes=4)


def test_a_report_says_when_a_model_can_not_take_lanes(tmp_path, cli):
    model, run = build_architecture(tmp_path / "model.gguf", "mamba2"), tmp_path / "run.db"
    options = ("--trials", 5, "--tokens", 16, "--workers", 1, "--lanes", 4, "--layer", 0)
    assert "recurrent state" in " ".join(cli("campaign", "run", model, "--out", run, *options).out.split())
    assert {row.lanes for row in rows_of(run)} == {1}


@pytest.mark.parametrize(
    ("room", "workers"), [([0.5], 1), ([2.5], 2), ([99], 4), ([3, 99], 6), ([0.5, 9], 1)]
)
def test_the_number_of_gpu_workers_follows_from_free_gpu_memory(tiny, monkeypatch, room, workers):
    """`room` is each GPU's free memory, in workers."""
    model, probe, settings = open_model(tiny), Probe(text="text"), Settings(gpu_layers=-1, lanes=None)
    each = worker_gpu_bytes(model, probe, settings)
    monkeypatch.setattr(local, "free_gpu_bytes", lambda _: [int(share * each) for share in room])
    monkeypatch.setattr(local, "usable_cores", lambda: 64)
    monkeypatch.setattr(local, "workers_in_memory", lambda *_, reloading: 1000)
    job = WorkerJob(source="", path="", probe=probe, settings=settings)
    assert local.workers_that_fit(model, job) == workers
