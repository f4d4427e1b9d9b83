"""A few faults cost only the passes that their outcomes depend on, and those outcomes are a campaign's."""

import operator

import pytest

from faultscope import ActivationFault, Session, inject
from faultscope.engine import Settings, server
from faultscope.engine.client import Engine
from faultscope.engine.types import make_probe
from faultscope.faults import Fault
from faultscope.layout.container import open_model
from tests.support.models import build_model

QUICK = {"tokens": 24, "threads": 1}


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return build_model(tmp_path_factory.mktemp("deep") / "deep.gguf", layers=6)


@pytest.fixture(scope="module")
def truth(deep):
    """Flips of every outcome and method, judged by the whole floor with replay proved."""
    with Session(deep, **QUICK) as session:
        bits = [0]
        for only in ("payload", "scale_mantissa", "scale_sign", "scale_exponent", "float_exponent"):
            bits += session.model.bits(only=only).sample(16)
        assert session.noise_floor.controls
        return session.measure(bits)


@pytest.fixture
def passes(monkeypatch, tmp_path):
    """The measurements that engines make, from an empty cache."""
    monkeypatch.setenv("FAULTSCOPE_CACHE", str(tmp_path))
    made, measure = [], Engine.measure

    def noted(*arguments, **options):
        made.append(measure(*arguments, **options))
        return made[-1]

    monkeypatch.setattr(Engine, "measure", noted)
    return made


def test_a_part_of_the_floor_gives_the_outcomes_of_the_whole(deep, truth, passes):
    assert {"benign", "degraded", "rejected"} < {trial.outcome for trial in truth}
    with Session(deep, **QUICK) as session:
        for known in truth:
            n_before = len(passes)
            (trial,) = session.measure([known.bits])
            assert trial.outcome == known.outcome
            if trial.outcome == "degraded":
                assert trial.floor_kl == known.floor_kl
            elif trial.outcome == "benign":
                assert trial.kl_mean <= (trial.floor_kl or 0) <= known.floor_kl
            else:
                assert trial.floor_kl is None and len(passes) == n_before + 1
        n_controls = session.noise_floor.controls
        assert len(passes) == len(truth) + n_controls


def test_a_ruinous_flip_takes_one_pass_and_no_proof(deep, truth, passes):
    ruinous = next(trial for trial in truth if trial.outcome.hard and trial.method == "replay")
    result = inject(deep, bits=ruinous.bits, **QUICK)
    assert (result.outcome, result.kl_mean, result.noise_floor) == (ruinous.outcome, ruinous.kl_mean, None)
    assert [each.method for each in passes] == ["full_pass"]
    passes.clear()
    defended = inject(deep, bits=ruinous.bits, defend="range:1e6", **QUICK).defended
    assert defended["hard"] and len(passes) == 2


def test_the_first_control_that_explains_a_drift_is_the_last(deep, truth, passes):
    harmless = min((each for each in truth if each.kl_mean), key=operator.attrgetter("kl_mean"))
    first = inject(deep, bits=harmless.bits, **QUICK)
    assert first.outcome == "benign" and first.noise_floor.controls == len(passes) - 1
    assert [1.2 * each.kl_mean >= first.kl_mean for each in passes[1:]].index(True) == len(passes) - 2
    whole = inject(deep, bits=harmless.bits, whole_floor=True, **QUICK)
    assert whole.floor_kl == harmless.floor_kl and whole.noise_floor.controls > 3 * first.noise_floor.controls
    passes.clear()
    assert inject(deep, bits=harmless.bits, **QUICK) == first and len(passes) == 1


def test_controls_of_another_version_are_not_taken_from_the_cache(deep, passes, monkeypatch):
    n_controls = inject(deep, bits=[0], whole_floor=True, **QUICK).noise_floor.controls
    monkeypatch.setattr("faultscope.engine.controls.CONTROLS_VERSION", 0)
    inject(deep, bits=[0], whole_floor=True, **QUICK)
    assert len(passes) == 2 * (n_controls + 1)


def test_replay_is_proved_once_it_repays_its_pass_and_changes_no_number(deep, truth):
    in_layers = [trial for trial in truth if trial.method == "replay"][:12]
    in_head = next(trial for trial in truth if trial.method == "head")
    for trials, first, last in ((in_layers, "full_pass", "replay"), ([in_head], "head", "head")):
        with Engine(open_model(deep), make_probe(tokens=24), Settings(threads=1), few_faults=True) as engine:
            assert not engine.baseline.replay and not engine.baseline.notes
            measured = [engine.measure(Fault.of(trial.bits)) for trial in trials]
        assert [(each.nll, each.kl_mean) for each in measured] == [(t.nll, t.kl_mean) for t in trials]
        assert (measured[0].method, measured[-1].method) == (first, last)


def test_a_session_on_a_large_model_proves_replay_only_when_it_repays_or_is_asked(deep, truth, monkeypatch):
    monkeypatch.setattr("faultscope.layout.container.model.LARGE_WEIGHTS", 0)
    ruinous = next(trial for trial in truth if trial.outcome.hard and trial.method == "replay")
    with Session(deep, **QUICK) as session:
        (before,) = session.measure([ruinous.bits])
        assert session.baseline.replay
        (after,) = session.measure([ruinous.bits])
    assert (before.method, after.method) == ("full_pass", "replay")
    assert before.kl_mean == after.kl_mean == ruinous.kl_mean


def test_losses_and_running_faults_come_to_prove_replay_too(deep, truth, monkeypatch):
    running = [ActivationFault("blk.4.ffn_down.weight", position, 7, 27) for position in range(3, 9)]
    in_layers = next(trial.bits for trial in truth if trial.method == "replay")
    with Session(deep, **QUICK) as session:
        proved, losses = session.measure(running), session.losses(in_layers)
    monkeypatch.setattr("faultscope.layout.container.model.LARGE_WEIGHTS", 0)
    with Session(deep, **QUICK) as session:
        trials = session.measure(running)
    assert (trials[0].method, trials[-1].method) == ("full_pass", "replay")
    assert [(each.nll, each.kl_mean) for each in trials] == [(each.nll, each.kl_mean) for each in proved]
    with Engine(open_model(deep), make_probe(tokens=24), Settings(threads=1), few_faults=True) as engine:
        for _ in range(100):
            assert engine.output(server.losses, Fault.of(in_layers)).tolist() == losses.tolist()
        assert engine.call(operator.attrgetter("replays"))
