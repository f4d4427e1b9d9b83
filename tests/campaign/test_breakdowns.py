"""Every figure of a report, worked out again from the exported rows by plain arithmetic."""

import math
from collections import Counter, defaultdict

import numpy as np
import pytest

from faultscope import (
    BitClass,
    FaultSet,
    InputError,
    Outcome,
    Session,
    campaign_export,
    campaign_plan,
    campaign_report,
    campaign_run,
    open_model,
)
from faultscope.campaign.analysis.breakdowns import class_reports
from faultscope.campaign.analysis.estimator import Estimator
from faultscope.campaign.design.strata import DesignCell
from faultscope.campaign.spec import make_spec
from faultscope.campaign.store.table import OUTCOMES, TrialTable


@pytest.fixture(scope="module")
def rows(unbroken):
    return list(campaign_export(unbroken))


@pytest.fixture(scope="module")
def report(unbroken):
    return campaign_report(unbroken).models[0]


def figures(rate):
    assert rate.estimate is None or rate.low <= rate.estimate <= rate.high
    return rate.trials, rate.events, rate.estimate


def by_hand(rows, event=lambda row: row.outcome.hard):
    hits = [row for row in rows if event(row)]
    share = sum(row.weight for row in hits) / sum(row.weight for row in rows) if rows else None
    return len(rows), len(hits), pytest.approx(share)


def grouped(rows, name):
    groups = defaultdict(list)
    for row in rows:
        if getattr(row, name) is not None:
            groups[getattr(row, name)].append(row)
    return groups


def test_each_classs_rates_by_bit_role_and_layer(rows, report):
    assert report.classes.keys() == grouped(rows, "bit_class").keys()
    for name, own in grouped(rows, "bit_class").items():
        found = report.classes[name]
        assert figures(found.hard_rate) == by_hand(own)
        assert figures(found.loud_rate) == by_hand(own, lambda row: row.outcome.loud)
        assert figures(found.degraded_rate) == by_hand(own, lambda row: row.outcome == "degraded")
        if own[0].type is None:
            continue
        for rates, key in ((found.by_bit, "rank"), (found.by_role, "role"), (found.by_layer, "layer")):
            assert {k: figures(r) for k, r in rates.items()} == {
                k: by_hand(g) for k, g in grouped(own, key).items()
            }
        for rates, key in ((found.by_role_and_bit, "rank"), (found.by_role_and_layer, "layer")):
            assert {(role, k): figures(r) for role in rates for k, r in rates[role].items()} == {
                (role, k): by_hand(group)
                for role, part in grouped(own, "role").items()
                for k, group in grouped(part, key).items()
            }
    top, lowest = (report.classes["scale_exponent"].by_bit[rank] for rank in (4, 0))
    assert top.estimate > 0.1 > lowest.estimate


def test_outcomes_and_defences(rows, report):
    for name, rate in report.outcomes.items():
        assert figures(rate) == by_hand(rows, lambda row, name=name: row.outcome == name)
    hard = [row for row in rows if row.outcome.hard]
    harmless = [row for row in rows if row.outcome in ("masked", "benign")]
    assert report.defences.keys() == rows[0].alarms.keys() >= {"check", "seal", "seal_mend"}
    for name, score in report.defences.items():
        assert figures(score.recall) == by_hand(hard, lambda row, name=name: row.alarms[name])
        assert figures(score.harmless_alarms) == by_hand(harmless, lambda row, name=name: row.alarms[name])


def test_drift_is_a_weighted_histogram_of_kl_in_half_decades(rows, report):
    for name, own in grouped(rows, "bit_class").items():
        shares = Counter()
        for row in (row for row in own if row.kl_mean):
            key = min(max(math.floor(2 * math.log10(row.kl_mean)), -20), 6)
            shares[key] += row.weight / report.classes[name].population
        assert report.classes[name].drift == pytest.approx(dict(shares))
    assert len(report.classes["scale_exponent"].drift) > 4


def test_the_worst_faults_begin_with_the_largest_ratio_and_replay(rows, report, cli):
    by_id = {row.trial_id: row for row in rows}
    assert [(w.site, w.tensor, w.outcome, w.ppl_ratio) for w in report.worst] == [
        (row.site, row.tensor, row.outcome, row.ppl_ratio)
        for row in (by_id[w.trial_id] for w in report.worst)
    ]
    ratios = [fault.ppl_ratio for fault in report.worst if fault.ppl_ratio]
    assert len(report.worst) == 10 and ratios == sorted(ratios, reverse=True)
    assert ratios[0] == max(row.ppl_ratio or 0 for row in rows)
    worst = next(fault for fault in report.worst if fault.ppl_ratio)
    assert cli(*worst.command.split()[1:], "--json").json["ppl_ratio"] == ratios[0]


def test_blind_spots_are_the_embedding_rows_of_tokens_that_the_probe_lacks(tiny, report):
    with Session(tiny, tokens=16) as session:
        unused = 320 - len(set(session.tokens))
    blind = report.blind_spots
    assert (blind.embedding_rows, blind.embedding_rows_unused, blind.experts) == (320, unused, 0)


@pytest.mark.parametrize(
    ("by", "column"), [("layer", "layer"), ("role", "role"), ("tensor", "tensor"), ("bit", "rank")]
)
def test_groups_share_the_trials_equally_and_keep_their_weights(tiny, quick, tmp_path, by, column):
    options = {"by": by, "only": "scale_exponent", "layer": "0-1", "trials": 70, "defences": False, **quick}
    [model] = campaign_run(tiny, out=tmp_path / "run.db", **options).models
    groups = grouped(campaign_export(tmp_path / "run.db"), column)
    assert [len(own) for own in groups.values()] == [70 // len(groups)] * len(model.groups)
    for own in groups.values():
        found = model.groups[own[0].group]
        assert figures(found.hard_rate) == by_hand(own)
        assert found.population == pytest.approx(sum(row.weight for row in own))
    assert sum(group.population for group in model.groups.values()) == model.population


def test_each_group_runs_to_the_precision_whatever_the_stops_and_workers(tiny, quick, tmp_path):
    options = {"by": "role", "role": "ffn_down,token_embd", "field": "d", "field_bit": 14, "precision": 0.1}
    options |= {"defences": False, **quick}
    [model] = campaign_run(tiny, out=tmp_path / "a.db", **options).models
    rates = [group.hard_rate for group in model.groups.values()]
    assert model.precision_reached and model.complete and rates[0].trials != rates[1].trials
    assert [(rate.high - rate.low) / 2 <= 0.1 * rate.estimate for rate in rates] == [True, True]
    [capped] = campaign_run(tiny, out=tmp_path / "b.db", trials=23, **options).models
    assert "for role ffn_down, token_embd" in capped.notes[0]
    campaign_run(tiny, out=tmp_path / "b.db", **options | {"workers": 2})
    assert list(campaign_export(tmp_path / "b.db")) == list(campaign_export(tmp_path / "a.db"))
    with pytest.raises(InputError, match="2 groups"):
        campaign_plan(tiny, trials=1, **options)


def test_a_sweep_strikes_only_the_selection_and_scores_each_rate(tiny, quick, tmp_path):
    selectors = {"type": "Q4_0", "only": "scale_exponent"}
    [model] = campaign_run(
        tiny,
        out=tmp_path / "run.db",
        sweep="1e-5,1e-3,0.02",
        trials=36,
        generate=3,
        prompts="ab",
        **selectors,
        **quick,
    ).models
    exposed, rows = set(open_model(tiny).bits(**selectors)), list(campaign_export(tmp_path / "run.db"))
    assert {bit for row in rows for bit in row.bits} <= exposed and model.population == len(exposed)
    for point in model.sweep.points:
        own = grouped(rows, "fault")[f"ber:{point.error_rate}"]
        assert figures(point.generation.diverged) == by_hand(
            own, lambda row: row.metrics["generation"]["diverged"]
        )
        hard = [row for row in own if row.outcome.hard]
        assert figures(point.defences["check"].recall) == by_hand(hard, lambda row: row.alarms["check"])
    assert sum(len(row.bits) for row in own) / len(own) == pytest.approx(0.02 * len(exposed), rel=0.1)
    half = model.sweep.half_failure_rate
    assert 1e-5 < half.low < half.estimate < half.high < 0.02
    assert "diverges beyond the noise floor" in campaign_text(tmp_path / "run.db")


def campaign_text(run):
    from faultscope.report.campaign.summary import report_lines

    return "\n".join(map(str, report_lines(campaign_report(run, html=run.with_suffix(".html")))))


def test_a_roles_interval_allows_for_a_stratum_whose_trials_all_missed_it():
    """Only bit 4 fails, so each role's rate is 20%. The lower bits' one trial fell in the other role."""
    cells = [
        DesignCell(bit_class=BitClass.SCALE_EXPONENT, rank=rank, role=role, population=1000)
        for rank in (4, 3, 2, 1, 0)
        for role in ("attn_q", "ffn_up")
    ]
    trial_cells = np.array([0] * 10 + [1] * 10 + [2])
    outcomes = np.where(trial_cells < 2, OUTCOMES.index(Outcome.COLLAPSED), OUTCOMES.index(Outcome.BENIGN))
    unknown = dict.fromkeys(
        ("site", "layer", "position", "log_ppl_ratio", "kl_mean", "seconds"), np.full(21, np.nan)
    )
    table = TrialTable(
        cells=cells,
        starts=[0, 1, 2],
        cell=trial_cells,
        outcome=outcomes,
        kind=0 * outcomes,
        **{"calibrations": {}, "alarms": {}, "values": {}, "events": {}, **unknown},
        collapse_ratio=2,
        spec=make_spec({"models": ["m.gguf"]}, {}),
    )
    found = class_reports(FaultSet.of(Estimator(table)), table)["scale_exponent"]
    assert found.by_role["ffn_up"].events == 10 and found.by_role["ffn_up"].low < 0.2
    # No other stratum holds its bit 4, so that keeps Clopper and Pearson's limit.
    assert found.by_role_and_bit["ffn_up"][4].low == pytest.approx(0.025**0.1)


def test_a_group_that_never_fails_stops_with_an_upper_bound(tiny, quick, tmp_path):
    options = {"by": "bit", "role": "token_embd", "field": "d", "field_bit": "0,14", "precision": 0.2}
    options |= {"defences": False, **quick}
    [model] = campaign_run(tiny, out=tmp_path / "a.db", **options).models
    safe, fragile = sorted((group.hard_rate for group in model.groups.values()), key=lambda rate: rate.events)
    assert (safe.events, safe.trials) == (0, 100) and 0 < safe.high < 0.05 and fragile.has_precision(0.2)
    assert model.complete and "scale_mantissa 0 was a hard failure" in model.notes[-1]
    campaign_run(tiny, out=tmp_path / "b.db", trials=120, **options)
    for _ in range(2):
        campaign_run(tiny, out=tmp_path / "b.db", **options)
        assert list(campaign_export(tmp_path / "b.db")) == list(campaign_export(tmp_path / "a.db"))
