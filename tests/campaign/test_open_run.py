"""A run as an object, against plain arithmetic on its rows."""

import shutil
from collections import Counter

import numpy as np
import pytest

from faultscope import InputError, SourceError, campaign_run, estimate_rate, open_run


@pytest.fixture(scope="module")
def run(unbroken):
    return open_run(unbroken)


@pytest.fixture(scope="module")
def rows(run):
    return list(run.rows())


def weighted(rows, value):
    return pytest.approx(np.average([value(row) for row in rows], weights=[row.weight for row in rows]))


def test_rates_are_those_of_the_rows_and_of_the_report(run, rows):
    [report] = run.report().models
    assert run.rate() == estimate_rate(rows) == report.hard_rate
    assert run.rate("alarms.check", among="hard") == report.defences["check"].recall
    assert run.rate(bit_class="scale_exponent", rank=4) == report.classes["scale_exponent"].by_bit[4]
    own = [row for row in rows if row.rank in (3, 4) and row.layer == 0]
    assert any(row.outcome.hard for row in own)
    assert run.rate(rank=[3, 4], layer=0).estimate == weighted(own, lambda row: row.outcome.hard)


def test_means_and_quantiles_are_weighted(run, rows):
    known = [row for row in rows if row.kl_mean is not None]
    mean = run.mean("kl_mean")
    assert mean.estimate == weighted(known, lambda row: row.kl_mean) and mean.trials == len(known) < len(rows)
    drift = [np.inf if row.kl_mean is None else row.kl_mean for row in rows]
    shares, weights = [0.3, 0.5, 0.99], [row.weight for row in rows]
    expected = np.quantile(drift, shares, weights=weights, method="inverted_cdf").tolist()
    assert run.faults().quantiles("kl_mean", shares) == expected


def test_a_split_has_every_trial_once_and_agrees_with_narrowing(run, rows):
    parts = run.faults().by("role")
    in_weights = Counter(row.role for row in rows if row.type)
    assert {role: len(parts[role]) for role in in_weights} == in_weights
    assert sum(map(len, parts.values())) == len(rows)
    assert all(part.rate("degraded") == run.rate("degraded", role=role) for role, part in parts.items())


@pytest.mark.parametrize("on", ["hard", "kl_mean"])
def test_a_ratio_divides_events_or_values(run, on):
    top, every = run.faults(bit_class="scale_exponent", rank=4), run.faults(bit_class="scale_exponent")
    ratio = top.ratio_to(every, on)
    assert ratio.estimate == pytest.approx(top.estimate(on).estimate / every.estimate(on).estimate)
    assert ratio.low < ratio.estimate and top.covariance(every, on) > 0


@pytest.mark.parametrize(
    ("ask", "words"),
    [
        (lambda run: run.rate("hardd"), "no 'hardd'. They have hard,"),
        (lambda run: run.rate("kl_mean"), "is a value and no event"),
        (lambda run: run.rate(among="kl_mean"), "is a value and no event"),
        (lambda run: run.rate(colour="red"), "The keys are bit_class,"),
        (lambda run: run.rate(role="attn"), "no role 'attn'. They have: "),
        (lambda run: run.rate(role=[]), "names no value"),
        (lambda run: run.rate(model="other.gguf"), "Name one of the models"),
        (lambda run: run.faults().ratio_to(run.faults(), "log_ppl_ratio"), "is negative"),
        (lambda run: run.compare(open_run(run.path, collapse_ratio=3)), "one `collapse_ratio`"),
    ],
)
def test_a_question_without_an_answer_gets_the_cause(run, ask, words):
    with pytest.raises(InputError, match=words):
        ask(run)


def test_a_run_stays_as_it_was_opened_until_its_file_holds_another(tiny, quick, unbroken, tmp_path):
    path, options = tmp_path / "run.db", {"sweep": [1e-6, 1e-4], "defences": False, **quick}
    campaign_run(tiny, out=path, trials=4, **options)
    run = open_run(path)
    before = list(run.rows())
    campaign_run(tiny, out=path, trials=6, **options)
    assert list(run.rows()) == before and len(open_run(path).faults()) == 6
    # A rate over two error rates would only tell which were chosen.
    assert run.rate("failed").estimate is None and run.rate("failed", error_rate=1e-4).trials == 2
    shutil.copyfile(unbroken, path)
    with pytest.raises(SourceError, match="another run"):
        list(run.rows())
