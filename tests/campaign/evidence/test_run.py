"""Runs to a precision on tiny models, from the command line to the exported rows."""

import csv
import io
import shutil

import msgspec
import pytest

import faultscope
from faultscope.campaign.run.steps import WorkerPasses
from faultscope.campaign.run.workers.worker import CampaignWorker
from faultscope.campaign.store.evidence import Effect
from faultscope.llamacpp.process import run_isolated
from tests.support.every_flip import build_smallest_model, rate_of_every_flip
from tests.support.oracle import SETTINGS

# Codes are five sixths of the bits, and flipping them all is left to `python -m benchmarks.coverage`.
CLASSES = ("scale_exponent", "scale_mantissa", "scale_sign", "float_exponent", "float_mantissa", "float_sign")
OPTIONS = {"tokens": 8, "workers": 1, "threads": 1, "precision": 0.2, "only": CLASSES, "defences": False}


@pytest.fixture(scope="module")
def smallest(tmp_path_factory):
    return build_smallest_model(tmp_path_factory.mktemp("smallest") / "m.gguf")


@pytest.fixture(scope="module")
def finished(smallest):
    """The results file and the report of a run that tests only read."""
    path = smallest.with_name("run.db")
    return path, faultscope.campaign_run(smallest, out=path, **OPTIONS | {"defences": True}).models[0]


def measured(run):
    rows = [(row.site, row.weight, row.outcome, row.ppl_ratio) for row in faultscope.campaign_export(run)]
    return rows, list(faultscope.campaign_evidence(run))


def test_the_interval_covers_the_rate_found_by_flipping_every_bit(smallest, finished):
    n_hard, n_bits = run_isolated(rate_of_every_flip, smallest, OPTIONS["tokens"], CLASSES)
    model = finished[1]
    assert model.population == n_bits and model.complete and model.precision_reached
    assert model.hard_rate.low <= n_hard / n_bits <= model.hard_rate.high
    assert model.evidence.passes < n_bits / 15
    shares = {share.kind: share for share in model.evidence.shares}
    assert set(shares) == {"census", "screens", "single_trials"}
    assert sum(share.bits for share in shares.values()) == n_bits
    assert sum(share.hard_failures for share in shares.values()) == pytest.approx(
        model.hard_rate.estimate * n_bits
    )
    assert model.defences["seal"].recall.low > 0.7 and model.defences["check_tensors"].recall.high < 0.5


@pytest.mark.skipif(not SETTINGS.gpu_layers, reason="needs a GPU")
def test_a_gpu_counts_the_head_and_screens_the_layers_as_the_cpu_does(smallest, finished, tmp_path):
    options = OPTIONS | {"gpu_layers": SETTINGS.gpu_layers}
    model, on_cpu = (
        faultscope.campaign_run(smallest, out=tmp_path / "run.db", **options).models[0],
        finished[1],
    )
    assert model.workers[0].baseline.backend != "CPU" and model.precision_reached
    shares, cpus = ({share.kind: share for share in each.evidence.shares} for each in (model, on_cpu))
    assert set(shares) == {"census", "screens", "single_trials"}
    assert shares["census"].hard_failures == pytest.approx(cpus["census"].hard_failures, rel=0.03)
    assert model.hard_rate.low <= on_cpu.hard_rate.high and on_cpu.hard_rate.low <= model.hard_rate.high


def test_the_exported_rows_are_single_flips_that_sample_every_bit(finished):
    path, model = finished
    rows = list(faultscope.campaign_export(path))
    assert len(rows) == model.trials and {len(row.bits) for row in rows} == {1}
    assert sum(row.weight for row in rows) == pytest.approx(model.population)
    alone = faultscope.estimate_rate(rows)
    assert alone.estimate == pytest.approx(model.evidence.hard_rate_of_trials.estimate)
    assert alone.low < model.hard_rate.low and model.hard_rate.high < alone.high


def test_the_other_evidence_is_exported_apart(finished, cli):
    path, model = finished
    rows = list(
        csv.DictReader(io.StringIO(cli("campaign", "export", path, "--evidence", "--format", "csv").out))
    )
    counted = sum(int(row["hard_failures"]) for row in rows if row["kind"] == "census")
    passes = [row for row in rows if row["kind"] in ("pool", "unpooled", "planting", "scouting")]
    assert counted == model.evidence.census.hard_failures > 0
    assert len(passes) + model.trials == model.evidence.passes
    assert max(int(row["n_bits"]) for row in passes) == model.evidence.screens[0].largest_pool > 1


def test_a_run_that_is_stopped_and_resumed_on_other_workers_ends_the_same(
    smallest, finished, tmp_path, monkeypatch
):
    path = tmp_path / "run.db"
    capped = faultscope.campaign_run(smallest, out=path, trials=70, **OPTIONS).models[0]
    assert capped.complete and not capped.precision_reached and capped.evidence.passes <= 70

    def interrupted(self, sites):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(WorkerPasses, "together", interrupted)
        faultscope.campaign_run(smallest, out=path, **OPTIONS)
    assert not faultscope.campaign_report(path).models[0].complete
    resumed = faultscope.campaign_run(smallest, out=path, **OPTIONS | {"workers": 2}).models[0]
    assert resumed.hard_rate == finished[1].hard_rate and measured(path) == measured(finished[0])


def test_a_cluster_gives_the_same_evidence(smallest, finished, tmp_path):
    faultscope.campaign_run(smallest, out=tmp_path / "run.db", cluster="local", **OPTIONS)
    assert measured(tmp_path / "run.db") == measured(finished[0])


def test_runs_that_share_every_draw_compare_as_equal(finished):
    faults = faultscope.open_run(finished[0]).faults()
    ratio = faults.ratio_to(faults)
    rate = finished[1].hard_rate
    assert ratio.estimate == 1 and rate.low / rate.high < ratio.low <= 1 <= ratio.high


def test_another_collapse_ratio_uses_what_can_be_judged_again_and_says_so(finished, cli, tmp_path):
    path, usual = finished
    higher, lower = (faultscope.campaign_report(path, collapse_ratio=ratio).models[0] for ratio in (1e6, 1.3))
    assert higher.complete and lower.complete
    assert (
        0 < higher.hard_rate.estimate < usual.hard_rate.estimate
        and higher.hard_rate.high < 2 * usual.hard_rate.high
    )
    assert [share.kind for share in lower.evidence.shares] == ["single_trials"]
    alone = faultscope.estimate_rate(list(faultscope.campaign_export(path, collapse_ratio=1.3)))
    assert lower.hard_rate.estimate == pytest.approx(alone.estimate)
    assert "were judged again" in cli("campaign", "report", path, "--collapse-ratio", 1e6).out
    page = tmp_path / "page.html"
    assert cli("campaign", "report", path, "--collapse-ratio", 1.3, "--html", page).status == 0
    assert "rest on the single trials" in page.read_text()


def test_a_whole_file_under_a_cap_says_what_each_kind_of_evidence_covers(tiny, tmp_path, cli):
    options = ("--tokens", 8, "--precision", 0.01, "--trials", 160, "--workers", 1, "--no-defences")
    ran = cli("campaign", "run", tiny, "--out", tmp_path / "run.db", *options)
    assert ran.status == 0 and "was not reached" in ran.out
    assert "harmless by construction" in ran.out and "census of the head" in ran.out
    (model,) = faultscope.campaign_report(tmp_path / "run.db").models
    assert 120 <= model.evidence.passes <= 160
    assert sum(share.bits for share in model.evidence.shares) == 8 * tiny.stat().st_size
    assert model.by_class["padding"].high == 0


def test_a_small_population_is_exact(smallest, tmp_path):
    options = OPTIONS | {
        "tensor": ["output_norm.weight", "token_embd.weight"],
        "only": ["float_sign", "scale_exponent"],
    }
    model = faultscope.campaign_run(
        smallest, out=tmp_path / "run.db", **options | {"precision": 1e-6}
    ).models[0]
    assert model.precision_reached and model.evidence.passes < model.population
    assert 0 < model.hard_rate.low == model.hard_rate.estimate == model.hard_rate.high


def test_a_census_that_real_trials_contradict_gives_way_to_single_trials(
    smallest, tmp_path, monkeypatch, cli
):
    honest = CampaignWorker.try_alone

    def harmless(worker, sites):
        return [msgspec.structs.replace(flip, effect=Effect(0.0, 0.0)) for flip in honest(worker, sites)]

    monkeypatch.setattr(CampaignWorker, "try_alone", harmless)
    options = OPTIONS | {"tensor": "token_embd.weight", "only": "scale_exponent"}
    model = faultscope.campaign_run(smallest, out=tmp_path / "run.db", **options).models[0]
    assert model.precision_reached and model.evidence.census is None
    assert [share.kind for share in model.evidence.shares] == ["single_trials"]
    assert "real trials contradicted it" in cli("campaign", "report", tmp_path / "run.db").out


def test_a_plan_predicts_the_passes_and_leaves_a_finished_run_alone(smallest, finished, tmp_path):
    path, model = shutil.copy(finished[0], tmp_path), finished[1]
    (plan,) = faultscope.campaign_plan(smallest, out=path, **OPTIONS | {"defences": True}).models
    assert model.evidence.passes / 3 < plan.trials + plan.other_passes < 3 * model.evidence.passes
    assert measured(path) == measured(finished[0])


def test_without_screens_there_are_single_trials_only(smallest, tmp_path, cli):
    path = tmp_path / "run.db"
    ran = cli(
        "campaign",
        "run",
        smallest,
        "--out",
        path,
        "--tokens",
        8,
        "--precision",
        0.1,
        "--trials",
        20,
        "--no-screens",
        "--json",
    )
    assert ran.json["models"][0]["evidence"] is None and ran.json["models"][0]["trials"] == 20
    refused = cli("campaign", "export", path, "--evidence")
    assert refused.status == 2 and "single trials only" in refused.err
