"""What a run does otherwise on a large model. Here a tiny one is declared large."""

import math

import pytest

import faultscope
from faultscope.base.errors import InputError
from faultscope.base.system import system
from faultscope.campaign.design.predictions import GroupBits, predict
from faultscope.campaign.run.workers import local
from faultscope.campaign.store.evidence import QUIET_NATS
from faultscope.engine import Settings
from faultscope.engine.client import Engine
from faultscope.engine.types import make_probe
from faultscope.faults import NO_FAULT, Fault
from faultscope.layout.bitmap import bit_groups
from faultscope.layout.container import model as container, open_model
from faultscope.llamacpp.process import run_isolated
from faultscope.risk.survey import survey
from faultscope.risk.threads import scoring_threads
from faultscope.trials.defences import DefenceWatch, FileChecks
from tests.campaign.evidence.test_run import CLASSES, OPTIONS
from tests.support.every_flip import build_smallest_model, rate_of_every_flip


@pytest.fixture
def all_large(monkeypatch):
    monkeypatch.setattr(container, "LARGE_WEIGHTS", 0)


def top_exponents(model):
    return [Fault.of([8 * each.byte_offset + 14]) for each in model.tensors if each.type.name == "Q4_0"]


def test_the_first_tokens_bound_the_drift_of_a_whole_pass_from_below(tiny):
    model = open_model(tiny)
    with Engine(model, make_probe(tokens=40, windows=2), Settings(threads=1)) as engine:
        drifts = [(fault, engine.measure(fault).kl_mean) for fault in top_exponents(model)]
        loud = [(fault, drift) for fault, drift in drifts if drift and drift > 0.1]
        assert len(loud) > 3
        for fault, drift in loud:
            assert drift / 20 < engine.drift_past(fault, drift / 20) < drift * 0.8
            assert 0.6 * drift < engine.drift_past(fault, 0.6 * drift) < 1.02 * drift
            assert engine.drift_past(fault, drift) is None
        assert engine.drift_past(Fault.of([0]), 0) is None and engine.measure(NO_FAULT).identical


def test_with_plantings_that_stop_early_the_interval_covers_every_flip(tmp_path, all_large):
    path, run = build_smallest_model(tmp_path / "m.gguf"), tmp_path / "run.db"
    (model,) = faultscope.campaign_run(path, out=run, **OPTIONS).models
    n_hard, n_bits = run_isolated(rate_of_every_flip, path, OPTIONS["tokens"], CLASSES)
    assert model.precision_reached and model.hard_rate.low <= n_hard / n_bits <= model.hard_rate.high
    bounded = [row for row in faultscope.campaign_evidence(run) if row.ppl_ratio is None and row.kl_mean]
    assert {(row.kind, row.quiet, row.kl_mean > QUIET_NATS) for row in bounded} == {("planting", False, True)}


def test_a_plan_runs_only_the_first_tokens_but_needs_the_text_for_all(tiny, all_large, monkeypatch):
    probes, start = [], Engine.start
    monkeypatch.setattr(Engine, "start", lambda engine: (probes.append(engine.probe), start(engine)))
    assert faultscope.campaign_plan(tiny, precision=0.2, tokens=100, windows=2).expected_seconds > 0
    assert [(probe.tokens, probe.windows) for probe in probes] == [(32, 1)]
    with pytest.raises(InputError, match="too short"):
        faultscope.campaign_plan(tiny, precision=0.2, passage="word " * 12, tokens=100)


def test_a_plan_counts_the_workers_that_fit_with_the_whole_probe(tiny, all_large, monkeypatch):
    monkeypatch.setattr(local, "workers_that_fit", lambda model, job: 1 if job.probe.tokens == 100 else 2)
    assert faultscope.campaign_plan(tiny, trials=20, tokens=100).models[0].workers == 1


@pytest.mark.parametrize(
    "options",
    [
        {"sweep": [1e-6, 1e-5]},
        {"by": "layer", "precision": 0.3},
        {"precision": 0.3, "only": "metadata"},
        {"precision": 0.3, "tensor": "token_embd.weight", "lanes": 2},
        {"at": "activation", "defend": "range"},
        {"at": "kv", "tasks": "default"},
        {"tasks": "default", "generate": 4, "fault": ["flip", "burst:4"]},
        {"cluster": "local", "workers": 1},
    ],
    ids=str,
)
def test_every_kind_of_run_gets_a_time(tiny, all_large, options):
    plan = faultscope.campaign_plan(tiny, tokens=40, trials=200, **options)
    assert not plan.failed and all(0 < model.expected_seconds < math.inf for model in plan.models)


def pieces_on(resident, large):
    container.LARGE_WEIGHTS = 0 if large else 10**9
    todo = [GroupBits(group, [group.run], may_screen=True) for group in bit_groups(resident.model)]
    return survey(resident).threads, predict(resident, todo, 0, None)


def test_bits_get_the_same_scores_on_several_threads(tiny):
    with Engine(open_model(tiny), make_probe(tokens=16), Settings(threads=3)) as engine:
        (one, alone), (several, shared) = (engine.call(pieces_on, large) for large in (False, True))
    assert (one, several) == (1, 3) and alone == shared


def test_no_more_threads_score_than_have_room_for_a_tensor(tiny, all_large, monkeypatch):
    model = open_model(tiny)
    for n_tensors, threads in ((0, 1), (2, 2), (100, 8)):
        monkeypatch.setattr(system, "free_memory_bytes", lambda n=n_tensors: n * 4 * model.head.n_weights)
        assert scoring_threads(model, Settings(threads=8)) == threads


def test_defences_give_the_same_verdicts_on_several_processes(tiny):
    model = open_model(tiny)
    faults, verdicts = (
        [NO_FAULT, Fault.of([0]), *top_exponents(model), Fault.of([8 * model.n_bytes - 40])],
        [],
    )
    for n_processes in (1, 3):
        watch = DefenceWatch(model, [FileChecks()], n_processes)
        verdicts.append([watch.verdicts(some, {}).result() for some in (faults, faults[2:3], [])])
        watch.close()
    assert verdicts[0] == verdicts[1] and len({str(each.alarms) for each in verdicts[0][0]}) > 2
