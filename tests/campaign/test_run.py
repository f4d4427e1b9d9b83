"""Campaigns from end to end, with the real llama.cpp."""

import contextlib
import os
import shutil
import signal
import subprocess
from collections import Counter

import msgspec
import numpy as np
import pytest

from faultscope.base.errors import EngineError, InputError, OutputError
from faultscope.campaign.analysis.pooling import estimate_rate
from faultscope.campaign.commands import campaign_export, campaign_plan, campaign_report, campaign_run
from faultscope.campaign.design.strata import BAND_EDGES, draw_up
from faultscope.campaign.run.workers.controls import run_controls
from faultscope.campaign.store.opening import write_store
from faultscope.campaign.store.replay import load_trial, run_models
from faultscope.engine import Continuation, Measurement, Probe, Settings, judge, probe_text
from faultscope.engine.client import Engine
from faultscope.engine.metrics.generation import CleanText, compare, loops
from faultscope.faults import Fault
from faultscope.layout.bitmap import BitMap, Selection, select
from faultscope.layout.container import open_model
from faultscope.layout.inspect import inspect
from faultscope.report.campaign.summary import report_lines
from faultscope.trials.inject import inject
from tests.support.models import build_model

QUICK = ("--tokens", 16, "--threads", 1)


def rows_of(run):
    return list(campaign_export(run))


def unweighted(rows):
    return [msgspec.structs.replace(row, stratum="", population=0, weight=0) for row in rows]


def test_rows_describe_their_bits_and_their_weights_add_up_to_each_class(tiny, unbroken):
    rows, bitmap = rows_of(unbroken), BitMap(open_model(tiny))
    assert len(rows) == len({row.trial_id for row in rows}) == len({row.site for row in rows}) == 400
    weights = Counter()
    for row in rows:
        site = bitmap.locate(*row.bits)
        for name in ("tensor", "role", "field", "bit_class", "rank", "layer", "block"):
            assert getattr(row, name) == getattr(site, name)
        weights[row.bit_class] += row.weight
    assert dict(weights) == pytest.approx({name: n for name, n in inspect(tiny).bits.items() if n})


@pytest.mark.fast
def test_the_report_follows_from_the_rows_alone(unbroken):
    [model], rows = campaign_report(unbroken).models, rows_of(unbroken)
    weighted = np.average([row.outcome.hard for row in rows], weights=[row.weight for row in rows])
    assert model.hard_rate.estimate == pytest.approx(weighted) != 0
    assert sum(rate.estimate for rate in model.outcomes.values()) == pytest.approx(1)
    recall = estimate_rate(rows, lambda r: r.alarms["max_exponent"], lambda r: r.outcome.hard, lambda r: True)
    pairs = [(estimate_rate(rows), model.hard_rate), (recall, model.defences["max_exponent"].recall)]
    for name, rate in model.by_class.items():
        pairs.append((estimate_rate(rows, among=lambda row, name=name: row.bit_class == name), rate))
    for from_rows, reported in pairs:
        assert msgspec.structs.astuple(from_rows) == pytest.approx(msgspec.structs.astuple(reported))
    assert model.defences["seal"].recall.estimate == 1


def test_raising_the_trials_only_appends_whatever_the_workers(tiny, unbroken, quick, tmp_path):
    run, whole = tmp_path / "run.db", rows_of(unbroken)
    [model] = campaign_run(tiny, out=run, trials=13, **quick).models
    assert unweighted(rows_of(run)) == unweighted(whole[:13])
    assert all(rate.estimate is not None and rate.high > 0 for rate in model.by_class.values())
    assert sum(row.weight for row in rows_of(run)) == pytest.approx(8 * tiny.stat().st_size)
    campaign_run(tiny, out=run, trials=400, tokens=16, workers=2)
    assert rows_of(run) == whole
    campaign_run(tiny, out=run, trials=5, **quick)
    assert rows_of(run) == whole


def test_stratified_and_uniform_intervals_hold_the_rate_of_a_census(tiny, quick, tmp_path):
    options = {"only": "float_exponent", "role": "output_norm", "defences": False, **quick}
    [census] = campaign_run(tiny, out=tmp_path / "census.db", trials=9999, **options).models
    rows = rows_of(tmp_path / "census.db")
    assert len({row.site for row in rows}) == census.trials == 64 * 8
    assert {row.weight for row in rows} == {1}
    truth = np.mean([row.outcome.hard for row in rows])
    assert 0 < truth < 1
    assert (census.hard_rate.low, census.hard_rate.high) == pytest.approx((truth, truth))
    for sampling in ("stratified", "uniform"):
        [model] = campaign_run(tiny, out=tmp_path / sampling, trials=150, sampling=sampling, **options).models
        assert model.hard_rate.low <= truth <= model.hard_rate.high
    assert {row.weight for row in rows_of(tmp_path / "uniform")} == {512 / 150}


def test_a_precision_stops_a_run_at_the_same_trial_after_a_cap_and_a_resume(tiny, quick, tmp_path):
    options = {"only": "scale_exponent", "precision": 0.25, "screens": False, "defences": False, **quick}
    [model] = campaign_run(tiny, out=tmp_path / "a.db", **options).models
    rate = model.by_class["scale_exponent"]
    assert model.precision_reached and model.complete and (rate.high - rate.low) / 2 <= 0.25 * rate.estimate
    assert any("risk:" in row.stratum for row in rows_of(tmp_path / "a.db"))
    [capped] = campaign_run(tiny, out=tmp_path / "b.db", trials=23, **options).models
    assert (capped.trials, capped.precision_reached) == (23, False)
    assert "not reached" in capped.notes[0]
    campaign_run(tiny, out=tmp_path / "b.db", **options | {"workers": 2})
    assert rows_of(tmp_path / "b.db") == rows_of(tmp_path / "a.db")


def test_risk_bands_hold_every_selected_bit_once_and_in_its_scores_band(tiny, monkeypatch):
    monkeypatch.setattr("faultscope.campaign.design.strata._CHUNK_BITS", 50)
    model = open_model(tiny)
    groups = select(model, Selection(classes=("scale_exponent", "padding"), roles=("attn_q", "padding")))

    def score(address):
        return (address * 7919 % 1000 / 1000 + 0.0004) ** 2

    def scores(group):
        return np.array([score(group.run.address(i)) for i in range(group.run.size)], np.float32)

    design = draw_up(model, groups, scores, focused=True, cheap_head=True)
    bands = [cell.band for cell in design.cells for _ in range(cell.population)]
    addresses = list(map(design.addresses(), range(len(bands))))
    assert sorted(addresses) == sorted(g.run.address(i) for g in groups for i in range(g.run.size))
    assert bands == np.digitize([score(address) for address in addresses], BAND_EDGES).tolist()


def test_a_plan_flips_nothing_and_foretells_the_runs_strata(tiny, unbroken, quick, tmp_path):
    [plan] = campaign_plan(tiny, out=tmp_path / "run.db", trials=400, **quick).models
    assert {s.name: s.trials for s in plan.strata} == Counter(row.stratum for row in rows_of(unbroken))
    assert plan.expected_seconds > 0 and {cell.trials for cell in plan.thin_cells} == {0, 1, 2, 3, 4}
    [model] = campaign_report(tmp_path / "run.db", html=tmp_path / "page.html").models
    assert (model.trials, model.complete, model.hard_rate.estimate) == (0, False, None)
    assert campaign_run(tiny, out=tmp_path / "run.db", trials=3, seed=9, **quick).models[0].trials == 3


@pytest.mark.fast
def test_a_stored_trial_replays_to_its_own_measurement(unbroken):
    [model] = run_models(unbroken)
    one_of_each = {row.outcome: row for row in rows_of(unbroken)}
    assert len(one_of_each) >= 5
    with Engine(open_model(model.path), model.probe, model.settings) as engine:
        for row in one_of_each.values():
            measured = engine.measure(load_trial(unbroken, row.trial_id).stored.fault)
            assert measured.nll == row.nll
            assert judge(measured, clean_nll=row.clean_nll, floor_kl=row.floor_kl) == row.outcome


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"tokens": 17}, "probe.tokens was 16"),
        ({"kv_type": "F32"}, "engine.kv_type"),
        ({"only": "payload"}, "faults.only"),
        ({"fault": "burst"}, "faults.model"),
        ({"sampling": "uniform"}, "sampling"),
        ({"risk": True}, "without risk scores"),
        ({"text": __file__}, "probe's text"),
    ],
)
def test_a_changed_spec_is_refused_and_the_file_untouched(tiny, unbroken, quick, change, reason):
    before = unbroken.read_bytes()
    with pytest.raises(OutputError, match=reason):
        campaign_run(tiny, out=unbroken, **{"trials": 500, **quick, **change})
    assert unbroken.read_bytes() == before


def test_a_model_is_known_by_its_digest(tiny, unbroken, quick, tmp_path):
    run, moved = shutil.copy(unbroken, tmp_path), shutil.copy(tiny, tmp_path / "moved.gguf")
    assert campaign_run(moved, out=run, trials=401, **quick).models[0].trials == 401
    moved.write_bytes(moved.read_bytes()[:-1] + b"\x01")
    with pytest.raises(OutputError, match=r"tiny\.gguf has changed"):
        campaign_run(moved, out=run, trials=402, **quick)
    with pytest.raises(OutputError, match="none named now has that SHA-256"):
        campaign_run(shutil.copy(moved, tmp_path / "other.gguf"), out=run, trials=402, **quick)
    assert campaign_run(moved, out=run, trials=2, force=True, **quick).models[0].trials == 2


def as_if_calibrated_elsewhere(run, baseline_changes):
    with write_store(run, force=False, inputs=()) as store:
        [target] = store.targets()
        [clean], trials, design = (
            store.calibrations(target).values(),
            list(store.trials(target)),
            store.design(target),
        )
        store.begin(store.info(), [target], afresh=True)
        store.put_target(target, design)
        baseline = msgspec.structs.replace(clean.baseline, **baseline_changes)
        store.add(target, msgspec.structs.replace(clean, kind="other", baseline=baseline))
        store.append(target, [msgspec.structs.replace(trial, kind="other") for trial in trials])


@pytest.mark.parametrize("same_logits", [True, False])
def test_a_cluster_mixes_only_workers_that_give_the_same_logits(same_logits, tiny, unbroken, quick, tmp_path):
    run = shutil.copy(unbroken, tmp_path)
    as_if_calibrated_elsewhere(run, {"device": "Other"} | ({} if same_logits else {"logits_sha256": "0"}))
    refusal = pytest.raises(OutputError, match=r"than one on Other .* results would differ")
    with contextlib.nullcontext() if same_logits else refusal:
        campaign_run(tiny, out=run, trials=410, cluster="local", **quick)
    assert len(rows_of(run)) == (410 if same_logits else 400)


def test_an_engine_that_gives_other_logits_on_the_same_machine_is_refused(tiny, unbroken, quick, tmp_path):
    run = shutil.copy(unbroken, tmp_path)
    as_if_calibrated_elsewhere(run, {"logits_sha256": "0"})
    with pytest.raises(OutputError, match="another engine"):
        campaign_run(tiny, out=run, trials=410, **quick)
    assert len(rows_of(run)) == 400


def test_each_kind_of_worker_is_judged_against_its_own_baseline(tiny, unbroken, quick, tmp_path):
    run, clean_nll = shutil.copy(unbroken, tmp_path), rows_of(unbroken)[0].clean_nll
    as_if_calibrated_elsewhere(run, {"device": "Other", "logits_sha256": "0", "nll": clean_nll - 1})
    [model] = campaign_run(tiny, out=run, trials=450, **quick).models
    assert [worker.trials for worker in model.workers] == [400, 50]
    assert "mixture" in model.notes[0]
    unharmed = [
        row for row in rows_of(run) if row.nll and not row.identical and abs(row.nll - clean_nll) < 0.1
    ]
    assert {(row.trial_id < 400, row.outcome.hard) for row in unharmed} == {(True, True), (False, False)}


@pytest.mark.posix
def test_killing_the_coordinator_or_a_worker_changes_no_row_and_leaves_nothing(
    tiny, background, cli, tmp_path
):
    scratch, run = tmp_path / "scratch", tmp_path / "out" / "run.db"
    scratch.mkdir()
    command = ("campaign", "run", tiny, "--workers", 2, *QUICK)
    for ending in (signal.SIGKILL, signal.SIGINT):
        had = len(rows_of(run)) if run.exists() else 0
        endless = ("faultscope", *command, "--out", run, "--trials", 500_000)
        started = background(*endless, env=os.environ | {"TMPDIR": str(scratch)}, stderr=subprocess.PIPE)
        started.wait_for_rows(run, had + 1)
        if ending == signal.SIGKILL:
            assert "Another campaign" in cli(*command, "--out", run).err
            for worker in started.process.children():
                worker.kill()
            for _ in range(2):
                started.wait_for_rows(run, len(rows_of(run)) + 1)
        started.process.send_signal(ending)
        error = started.process.communicate()[1].decode()
        assert not started.survivors() and "Traceback" not in error
        assert not campaign_report(run).models[0].complete
    assert started.process.returncode == 130 and "resumes" in error
    total = len(rows_of(run)) + 20
    for path in (run, tmp_path / "whole.db"):
        assert cli(*command, "--out", path, "--trials", total).status == 0
    assert rows_of(run) == rows_of(tmp_path / "whole.db")
    assert [*scratch.iterdir(), *run.parent.iterdir()] == [run]


def test_one_bad_model_does_not_stop_the_others(tiny, cli, tmp_path):
    (tmp_path / "a-cut.gguf").write_bytes(tiny.read_bytes()[:-999])
    (tmp_path / "b-alien.gguf").write_bytes(tiny.read_bytes().replace(b"llama", b"llamo"))
    build_model(tmp_path / "c-set.gguf", shard_tensors=8, arch="gpt2")
    command = (
        "campaign",
        "run",
        tmp_path,
        "--out",
        tmp_path / "run.db",
        "--trials",
        20,
        "--workers",
        1,
        *QUICK,
    )
    ran = cli(*command, "--json")
    assert ran.status == 2
    assert [failure["name"] for failure in ran.json["failed"]] == ["a-cut.gguf", "b-alien.gguf"]
    assert [model["trials"] for model in ran.json["models"]] == [20]
    first_ids = [row.trial_id for row in rows_of(tmp_path / "run.db")]
    shutil.copy(tiny, tmp_path / "a-cut.gguf")
    (tmp_path / "b-alien.gguf").unlink()
    assert cli(*command).status == 0
    assert [row.trial_id for row in rows_of(tmp_path / "run.db")] == [*range(20), *first_ids]


def test_a_sweep_rises_from_no_failures_to_all(tiny, quick, tmp_path):
    rates = [1e-8, 1e-5, 1e-2]
    campaign_run(tiny, out=tmp_path / "run.db", sweep=rates, trials=30, **quick)
    [model] = campaign_report(tmp_path / "run.db", html=tmp_path / "page.html").models
    first, _, last = model.sweep.points
    assert (first.failure_rate.estimate, first.ppl_ratio_quartiles, last.failure_rate.estimate) == (
        0,
        [1] * 3,
        1,
    )
    assert rates[0] < model.sweep.half_failure_rate.estimate < rates[-1]
    assert model.hard_rate.estimate is None
    flips = [len(row.bits) for row in rows_of(tmp_path / "run.db") if row.fault == "ber:0.01"]
    assert len(set(flips)) > 1 and np.mean(flips) == pytest.approx(last.expected_flips, rel=0.02)


def test_a_fault_model_strikes_at_each_drawn_site(tiny, quick, tmp_path):
    report = campaign_run(
        tiny, out=tmp_path / "run.db", fault="burst:5", layer=0, trials=40, generate=6, **quick
    )
    rows = rows_of(tmp_path / "run.db")
    assert all(row.bits == list(range(row.site, row.site + 5)) and row.layer == 0 for row in rows)
    diverged = report.models[0].generation.diverged
    assert 0 < diverged.events == sum(row.metrics["generation"]["diverged"] for row in rows) < 40
    texts = {not row.metrics["generation"]["diverged"]: row.metrics["generation"]["texts"] for row in rows}
    assert len(texts[True]) == len(texts[False]) == 3 and texts[True] != texts[False]


def test_generation_counts_only_what_the_clean_model_does_not_do():
    varied, looping = tuple(range(16)), (1, 2, 3, 4) + (5, 6, 7) * 4
    assert loops(looping) and loops((9,) * 12) and not loops(varied) and not loops((9,) * 11)
    clean = [Continuation(tokens=varied, text="a"), Continuation(tokens=looping, text=" ")]
    calibrated = CleanText(clean)
    same = compare(calibrated, clean)
    assert (same["diverged_at"], same["empty"], same["loops"], same["texts"]) == (
        None,
        False,
        False,
        ["a", " "],
    )
    broken = compare(calibrated, [Continuation(tokens=(0, 1, *(9,) * 14), text="\n"), clean[1]])
    assert (broken["diverged_at"], broken["empty"], broken["loops"]) == (2, True, True)
    assert compare(calibrated, [Continuation(tokens=varied[:5], text="a"), clean[1]])["diverged_at"] == 5


def test_a_divergence_is_beyond_the_floor_unless_it_only_tips_a_near_tie():
    def choosing(*leaders):
        return [Continuation(tokens=(leaders[0][0],), text="a", leaders=(leaders,))]

    clean = CleanText(choosing((1, 0.0), (2, 0.1), (3, 4.0)), floor_swing=0.5)
    assert compare(clean, choosing((2, 0.0), (1, 0.3)))["beyond_floor"] is False
    assert compare(clean, choosing((2, 0.0), (1, 0.5)))["beyond_floor"] is True
    assert compare(clean, choosing((3, 0.0), (1, 0.1)))["beyond_floor"] is True
    assert compare(clean, choosing((9, 0.0), (1, 0.1)))["beyond_floor"] is True


def test_the_controls_catch_an_engine_that_drifts_or_ignores_faults(tiny, monkeypatch):
    with Engine(open_model(tiny), Probe(text=probe_text(None), tokens=16), Settings(threads=1)) as engine:
        assert run_controls(engine).hard
        measure, counter = engine.measure, iter(range(9))
        monkeypatch.setattr(engine, "measure", lambda fault: measure(Fault.of([])))
        with pytest.raises(EngineError, match="ruinous control"):
            run_controls(engine)
        monkeypatch.setattr(engine, "measure", lambda fault: Measurement(nll=next(counter)))
        with pytest.raises(EngineError, match="determinism"):
            run_controls(engine)


@pytest.mark.real
def test_stratified_and_uniform_estimates_agree_on_a_real_model(real, tmp_path):
    options = {"only": "scale_exponent", "role": "token_embd", "tokens": 16, "defences": False, "workers": 1}
    banded, uniform = (
        campaign_run(real("smollm2-135m", "Q4_0"), out=tmp_path / name, **options, **extra)
        .models[0]
        .hard_rate
        for name, extra in (
            ("a", {"precision": 0.05, "screens": False}),
            ("b", {"sampling": "uniform", "trials": 2000}),
        )
    )
    assert uniform.low < banded.high and banded.low < uniform.high
    assert 5 * banded.trials < uniform.trials and banded.high - banded.low < uniform.high - uniform.low


@pytest.mark.parametrize("mistake", [{"windows": 1000}, {"generate": 8, "prompts": "word " * 9000}])
def test_force_keeps_the_results_when_the_new_campaign_cannot_start(tiny, quick, tmp_path, mistake):
    run = tmp_path / "run.db"
    campaign_run(tiny, out=run, trials=2, defences=False, **quick)
    before = run.read_bytes()
    with pytest.raises(InputError, match=r"too short|pass the limit"):
        campaign_run(tiny, out=run, force=True, **quick, **mistake)
    assert run.read_bytes() == before


def test_a_replay_whose_model_has_moved_asks_for_it(tiny, quick, tmp_path):
    model, run = shutil.copy(tiny, tmp_path / "m.gguf"), tmp_path / "run.db"
    campaign_run(model, out=run, trials=1, defences=False, **quick)
    moved = model.rename(tmp_path / "moved.gguf")
    with pytest.raises(InputError, match="Name that file as `model`"):
        inject(run=run, trial=0, evaluate=False)
    assert inject(moved, run=run, trial=0, evaluate=False).bits == rows_of(run)[0].bits


def test_a_file_that_never_loads_is_not_reported_as_merely_free_of_hard_failures(tiny, quick, tmp_path):
    report = campaign_run(tiny, out=tmp_path / "run.db", fault="ber:0.1", trials=2, defences=False, **quick)
    assert "refused, crashed or hung besides: 100%" in str(list(report_lines(report))[1])
