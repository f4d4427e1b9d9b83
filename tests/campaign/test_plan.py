"""A plan that isn't kept samples what a run works out in full."""

import pytest

from faultscope import campaign_plan, campaign_run
from faultscope.engine.client import Engine


@pytest.fixture
def engines(monkeypatch):
    started, start = [], Engine.start
    monkeypatch.setattr(Engine, "start", lambda engine: (started.append(engine), start(engine)))
    return started


@pytest.mark.parametrize("screens", [True, False])
def test_a_rough_plan_takes_one_load_and_no_trial_and_is_near_the_exact_one(
    tiny, tmp_path, engines, monkeypatch, screens
):
    options = {"precision": 0.2, "tokens": 24, "workers": 2, "screens": screens, "defences": False}
    expected = []
    monkeypatch.setattr(
        "faultscope.campaign.run.plan._thin",
        lambda cells, _: expected.append(sum(cell.population * cell.expected for cell in cells)) or [],
    )
    with monkeypatch.context() as rough_only:
        rough_only.delattr(Engine, "measure")
        (rough,) = campaign_plan(tiny, **options).models
    assert [engine.baseline.replay for engine in engines] == [False]
    (exact,) = campaign_plan(tiny, out=tmp_path / "run.db", **options).models
    assert rough.workers == exact.workers == 2
    assert [(each.name, each.population) for each in rough.classes] == [
        (each.name, each.population) for each in exact.classes
    ]
    assert expected[0] == pytest.approx(expected[1], rel=0.1) and expected[0] != expected[1]
    assert rough.trials == pytest.approx(exact.trials, rel=0.3)


@pytest.mark.parametrize("options", [{"screens": True}, {"screens": False}, {"risk": False}], ids=str)
def test_time_is_left_just_when_a_run_is_not_finished(tiny, tmp_path, options):
    options = {
        "precision": 0.3,
        "tokens": 8,
        "workers": 1,
        "defences": False,
        "only": "scale_exponent",
        **options,
    }
    out = tmp_path / "run.db"
    campaign_run(tiny, out=out, trials=20, **options)
    assert campaign_plan(tiny, out=out, trials=2000, **options).expected_seconds > 0
    assert campaign_run(tiny, out=out, trials=2000, **options).models[0].precision_reached
    assert campaign_plan(tiny, out=out, trials=2000, **options).expected_seconds == 0


@pytest.mark.real
def test_the_rows_that_a_tied_head_looks_up_do_not_keep_the_risk_bands_in_one_stratum(real):
    (plan,) = campaign_plan(real("smollm2-135m", "Q4_0"), precision=0.05, tokens=32).models
    busiest = max(plan.strata, key=lambda stratum: stratum.trials).name
    assert "risk:" in busiest and "|risk:0.95" not in busiest
