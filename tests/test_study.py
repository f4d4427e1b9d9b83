"""The study: its page follows from its data, its data from its design, and its words from its intervals."""

import json

import pytest

import faultscope
from campaigns.study import build, design, findings, measure, stored, tables
from campaigns.study.design import File
from campaigns.study.findings import per_device, per_flip
from tests.support.models import build_model

CAMPAIGNS = pytest.mark.parametrize("campaign", design.CAMPAIGNS, ids=lambda campaign: campaign.name)


def test_the_page_and_the_rates_are_what_the_data_give():
    assert (build.DOCS / "method" / "study.md").read_text("utf-8") == build.page()
    assert (build.HERE / "rates.json").read_text("utf-8") == build.rates()


def test_twenty_files_of_four_families_have_rates_within_a_tenth():
    entries = json.loads((build.HERE / "rates.json").read_text("utf-8"))
    assert len({entry["model"] for entry in entries}) >= 20
    assert {entry["family"] for entry in entries} == {"SmolLM2", "GPT-2", "Pythia", "Granite"}
    for entry in entries:
        assert faultscope.Rate(**entry["hard_rate"]).has_precision(0.1), entry


def test_only_the_designs_campaigns_are_stored_and_each_has_its_own_seed():
    names = {path.name.removesuffix(".jsonl.xz") for path in (stored.DATA / "reports").iterdir()}
    assert names == {campaign.name for campaign in design.CAMPAIGNS}
    assert len({campaign.seed for campaign in design.CAMPAIGNS}) == len(design.CAMPAIGNS)


@CAMPAIGNS
def test_a_campaign_ran_to_its_end_as_designed_and_on_the_stated_processor(campaign):
    report, rows = stored.report(campaign.name), stored.trials(campaign.name)
    assert report.complete and len(rows) == report.trials == campaign.options.get("trials", report.trials)
    if "precision" in campaign.options:
        assert report.hard_rate.has_precision(campaign.options["precision"])
    assert {(row.seed, row.sha256) for row in rows} == {(campaign.seed, report.sha256)}
    assert report.sha256 == stored.report(campaign.file.name).sha256
    (worker,) = report.workers
    assert (worker.baseline.device, worker.baseline.versions["llama_cpp_python"]) == ("AMD EPYC", "0.3.38")
    assert worker.baseline.tokens_scored == campaign.options.get("tokens", design.TOKENS) - 1


@CAMPAIGNS
def test_a_stored_report_agrees_with_its_rows(campaign):
    report = stored.report(campaign.name)
    of_trials = report.evidence.hard_rate_of_trials if report.evidence else report.hard_rate
    rows = stored.trials(campaign.name)
    failures = sum(row.weight for row in rows if row.outcome.hard)
    assert failures / report.population == pytest.approx(of_trials.estimate)
    if report.evidence and report.evidence.census:
        counts = [row.hard_failures for row in stored.evidence(campaign.name) if row.kind == "census"]
        assert sum(counts) == report.evidence.census.hard_failures


@pytest.mark.parametrize("file", design.EXPONENT_TRIALS, ids=lambda file: file.name)
def test_single_trials_alone_find_the_exponent_rate_that_the_census_and_screens_gave(file):
    alone, screened = per_flip(f"{file.name}-exponents"), stored.report(file.name).by_class["scale_exponent"]
    assert alone.has_precision(0.1) and screened.has_precision(0.1)
    assert alone.low < screened.high and screened.low < alone.high


def test_measuring_stores_campaigns_that_read_back_and_rank_as_compare_ranks_them(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "DATA", tmp_path / "data")
    monkeypatch.setattr(measure, "path_of", lambda file: tmp_path / f"{file.name}.gguf")
    selections = {"top": {"field_bit": 14}, "low": {"field_bit": 10}, "all": {}}
    names = []
    for variant, selection in selections.items():
        file = File("tiny", "Q4_0", variant)
        build_model(measure.path_of(file), seed=len(names))
        options = {"only": "scale_exponent", "trials": 60, "tokens": 16, **selection}
        measure.run(design.Campaign(file, options=options), tmp_path)
        names.append(file.name)
    runs = [tmp_path / f"{name}.db" for name in names]
    assert stored.trials(names[0]) == list(faultscope.campaign_export(runs[0]))
    assert str(tmp_path) not in repr(stored.report(names[0]))
    ranking = faultscope.campaign_compare(runs).ranking
    expected = {model.name.removesuffix(".gguf"): (model.best_rank, model.worst_rank) for model in ranking}
    assert {name: findings.places(name, names, per_device) for name in names} == expected
    assert len(set(expected.values())) > 1


# The page's figures are computed, but its words are not. These fail if new data no longer support them.


@pytest.mark.parametrize("model", design.IN_EVERY_FORMAT)
def test_the_formats_rank_as_the_page_says(model):
    names = [File(model, quant).name for quant in design.FORMATS]
    assert findings.places(f"{model}-Q6_K", names, per_flip) == (1, 1)
    assert findings.places(f"{model}-F16", names, per_flip) == (6, 6)
    if model != "smollm2-135m":
        for quant in ("Q6_K", "IQ4_XS"):
            assert findings.places(f"{model}-{quant}", names, per_device) == (1, 2)


def test_size_and_experts_matter_as_little_as_the_page_says():
    largest = findings.ratio("smollm2-1.7b-Q4_0", "smollm2-135m-Q4_0")
    assert largest.low > 0.75 and largest.high < 1.25
    assert findings.ratio("granite-3.1-1b-a400m-Q4_0", "smollm2-135m-Q4_0").high < 1


def test_the_risk_lies_where_the_page_says():
    for file in design.DISSECTED:
        exponents = findings.class_share(file.name, "scale_exponent")
        if design.FAMILIES[file.model] in ("SmolLM2", "Granite"):
            assert exponents.estimate > 0.98
        else:
            assert exponents.high < 0.9


def _differs(ratio):
    return ratio.low > 1 or ratio.high < 1


def test_only_gpt2s_rate_moves_with_the_probe():
    moved = {
        file.model
        for file in design.PROBED
        for topic in design.PROBES
        if _differs(findings.ratio(f"{file.name}-{topic}", file.name))
    }
    assert moved == {"gpt2"}


def test_same_labelled_files_differ_as_the_page_says():
    moved = set()
    for plain, variants in design.SAME_LABELLED.items():
        moved |= {v.variant for v in variants if _differs(findings.ratio(v.name, plain.name, per_device))}
        assert findings.is_better(File(plain.model, plain.quant, "imatrix")) is True
        assert findings.is_better(File(plain.model, plain.quant, "pure")) is False
        assert all(v.variant in findings.quality(v).model for v in variants)
    assert moved == {"pure", "overrides"}


def test_running_faults_and_their_defence_do_what_the_page_says():
    weights, activations, cache = tables.STRUCK.values()
    for name in (activations, cache):
        assert 2.5 < findings.ratio(name, f"{design.STRUCK.name}-matrices").estimate < 3.5
    for name in (weights, activations, cache):
        assert 0.03 < findings.answers_changed(f"{name}-tasks").estimate < 0.05
        assert stored.report(name).corrections["range"].cost.identical
    assert stored.report(f"{cache}-tasks").corrections["range"].cost.answer_changes.n_changed == 0
    assert findings.rate(activations, findings.HARD.undefended, findings.mantissa_bit).events == 0
    assert findings.removed(activations, findings.HARD).estimate == 1
    assert findings.removed(f"{activations}-tasks", findings.SPOILED).high < 0.929
    top = findings.removed(f"{activations}-tasks", findings.SPOILED, findings.top_exponent_bit)
    assert top.low < 0.929 < top.high
    left = {row.metrics["range"]["outcome"] for row in stored.trials(weights) if row.outcome.hard}
    assert left == {"degraded", "collapsed"}
