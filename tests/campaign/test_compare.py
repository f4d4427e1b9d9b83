"""Which file is safer: in simulation against known ratios, and from the command line."""

import csv
import itertools
import json
import shlex
import shutil

import numpy as np
import pytest
from scipy.stats import beta

from faultscope import Rate, campaign_compare, campaign_plan, campaign_report, campaign_run
from faultscope.campaign.design.sampler import draws, sample_of, stratum_starts
from faultscope.campaign.design.strata import DesignCell, with_shares
from faultscope.layout.quants import BitClass
from faultscope.stats.ratio import Influences, ratio_of
from tests.support.models import build_model

CELLS = with_shares(
    [
        DesignCell(bit_class=BitClass.SCALE_EXPONENT, rank=4, population=10**6, expected=0.6),
        DesignCell(bit_class=BitClass.SCALE_EXPONENT, rank=3, population=4 * 10**6, expected=0.05),
    ],
    focused=True,
)
TRUTH = np.array([0.6, 0.05])


def simulated(factors, *, trials, shared, repeats):
    """For each repeat, the rate and the influences of files whose true rates are TRUTH times each factor."""
    rng = np.random.default_rng(0)
    drawn = list(itertools.islice(draws(CELLS, seed=0, stratified=True), trials))
    cell = [draw.cell for draw in drawn]
    sample = sample_of(CELLS, stratum_starts(draw.cut for draw in drawn), cell)
    for _ in range(repeats):
        common, files = rng.random(trials), []
        for index, factor in enumerate(factors):
            # With shared draws, a place that fails in one file mostly fails in the other.
            frailty = np.where(shared & (rng.random(trials) < 0.95), common, rng.random(trials))
            hard = frailty < factor * TRUTH[cell]
            places = np.arange(trials) + (0 if shared else index * trials)
            files.append(
                (sample.rate(hard), Influences(places, sample.influences(hard, np.ones(trials, bool))))
            )
        yield files


def ratios(factor, **options):
    return [
        ratio_of(b, a, covariance=of_a.covariance(of_b))
        for (a, of_a), (b, of_b) in simulated([1, factor], repeats=800, **options)
    ]


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize(("factor", "trials"), [(1, 30), (1, 1000), (1.3, 300), (0.8, 3000), (0.02, 100)])
def test_a_ratios_interval_covers_the_truth(factor, trials, shared):
    found = ratios(factor, trials=trials, shared=shared)
    assert np.mean([ratio.low <= factor <= (ratio.high or np.inf) for ratio in found]) >= 0.93


def test_shared_draws_narrow_the_interval_to_what_the_estimates_vary():
    widths = {}
    for shared in (False, True):
        found = ratios(1.1, trials=3000, shared=shared)
        widths[shared] = np.mean([ratio.high - ratio.low for ratio in found])
        assert widths[shared] < 1.4 * 2 * 1.96 * np.std([ratio.estimate for ratio in found])
    assert widths[True] < 0.6 * widths[False]


def test_among_ten_equal_files_a_stricter_tail_rarely_finds_any_difference():
    def any_differ(files, tail):
        found = (ratio_of(b, a, tail=tail) for (a, _), (b, _) in itertools.combinations(files, 2))
        return any(ratio.low > 1 or ratio.high < 1 for ratio in found)

    repeats = list(simulated([1] * 10, trials=1000, shared=False, repeats=100))
    assert np.mean([any_differ(files, 0.025) for files in repeats]) > 0.3
    assert np.mean([any_differ(files, 0.025 / 45) for files in repeats]) <= 0.05


def test_a_rate_of_zero_bounds_a_ratio_on_one_side():
    none = Rate(0.0, 0.0, beta.ppf(0.975, 1, 1000))
    some = Rate(0.1, beta.ppf(0.025, 100, 901), beta.ppf(0.975, 101, 900))
    down, up = ratio_of(none, some), ratio_of(some, none)
    assert (down.estimate, down.low, down.high) == (0, 0, pytest.approx(0.0375, rel=0.02))
    assert (up.estimate, up.low, up.high) == (None, pytest.approx(1 / down.high), None)


OPTIONS = {"role": "ffn_down,attn_v", "field": "d", "field_bit": 14, "trials": 150, "defences": False}


@pytest.fixture(scope="module")
def run(tiny, quick, tmp_path_factory):
    """The tiny model, a copy of it, and one with eight times the layers."""
    folder = tmp_path_factory.mktemp("compare")
    models = [tiny, shutil.copy(tiny, folder / "copy.gguf"), build_model(folder / "deep.gguf", layers=16)]
    campaign_run(models, out=folder / "run.db", html=folder / "page.html", **OPTIONS, **quick)
    return folder / "run.db"


def test_pairs_give_ratios_per_flip_and_per_device_and_a_verdict(run, cli):
    found, [tiny, _, deep] = cli("campaign", "compare", run, "--json").json, campaign_report(run).models
    same, deeper, _ = found["pairs"]
    assert (same["a"], same["b"], same["per_flip"]["estimate"]) == ("tiny.gguf", "copy.gguf", 1)
    assert same["shared_draws"] and same["safer_per_flip"] is same["safer_per_device"] is None
    per_flip = deep.hard_rate.estimate / tiny.hard_rate.estimate
    assert deeper["per_flip"]["estimate"] == pytest.approx(per_flip)
    assert deeper["per_device"]["estimate"] == pytest.approx(per_flip * deep.population / tiny.population)
    assert deeper["safer_per_device"] == "tiny.gguf" and not found["warnings"]
    assert [(m["name"], m["best_rank"], m["worst_rank"]) for m in found["ranking"]] == [
        ("tiny.gguf", 1, 2),
        ("copy.gguf", 1, 2),
        ("deep.gguf", 3, 3),
    ]
    verdict = "The safest per device is one of tiny.gguf, copy.gguf: there is no measurable difference"
    assert cli("campaign", "compare", run).out.startswith(verdict)
    assert cli("campaign", "report", run).out.startswith(verdict)
    assert verdict in run.with_name("page.html").read_text()


def test_runs_with_other_probes_or_settings_are_compared_with_a_warning(run, tiny, quick, tmp_path):
    other = tmp_path / "other.db"
    campaign_run(
        tiny, out=other, passage="Some other words.", kv_type="f32", **OPTIONS | {"trials": 9}, **quick
    )
    found = campaign_compare([run, other, run])
    assert [warning.kind for warning in found.warnings] == ["probe_text", "kv_type"]
    assert len(found.pairs) == 6 and found.pairs[2].b == f"{other}: tiny.gguf"
    assert campaign_compare(other).pairs == [] and "other words" not in str(found)


def test_a_file_is_not_compared_with_itself(run, tiny, quick, cli, tmp_path):
    campaign_run(tiny, out=tmp_path / "seed.db", seed=1, **OPTIONS | {"trials": 3}, **quick)
    for other in (run, shutil.copy(run, tmp_path / "copy.db"), tmp_path / "seed.db"):
        ran = cli("campaign", "compare", run, other)
        assert ran.status == 2 and "are one file" in ran.err


def test_a_run_on_tasks_is_not_compared_with_one_on_the_probe(run, tiny, quick, cli, tmp_path):
    items = [{"prompt": "ab", "choices": ["c", "d"], "answer": answer} for answer in (0, 1)]
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, items)))
    campaign_plan(tiny, out=tmp_path / "tasks.db", at="kv", tasks=tmp_path / "tasks.jsonl", **quick)
    campaign_plan(run.with_name("deep.gguf"), out=tmp_path / "probe.db", at="kv", **quick)
    ran = cli("campaign", "compare", tmp_path / "probe.db", tmp_path / "tasks.db")
    assert ran.status == 2 and "tasks.db measures hard failures on tasks" in ran.err


def test_a_budget_of_trials_ends_with_a_command_for_a_tight_answer(cli, tiny, tmp_path):
    options = (
        "--tokens",
        16,
        "--role",
        "token_embd,ffn_down",
        "--field-bit",
        14,
        "--field",
        "d",
        "--no-defences",
    )
    advice = cli(
        "campaign", "run", tiny, "--out", tmp_path / "a run.db", "--trials", 9, *options
    ).out.splitlines()[-1]
    [model] = cli(*shlex.split(advice)[1:], "--json").json["models"]
    assert model["precision_reached"] and model["population"] == 640 + 512


def test_figures_are_files_with_their_numbers_and_thin_cells_are_not_shown(run, cli, tmp_path):
    assert cli("campaign", "report", run, "--figures", tmp_path).status == 0
    [model, *_] = campaign_report(run).models
    with (tmp_path / "models.csv").open() as file:
        assert float(next(csv.DictReader(file))["estimate"]) == model.hard_rate.estimate
    with (tmp_path / "3-deep-scale_exponent-by-role-and-layer.csv").open() as file:
        cells = list(csv.DictReader(file))
    assert {(int(cell["trials"]) >= 5, cell["shown"]) for cell in cells} == {(True, "True"), (False, "False")}
    assert (tmp_path / "models.pdf").read_bytes().startswith(b"%PDF") and "<svg" in (
        tmp_path / "models.svg"
    ).read_text()
    assert cli("campaign", "report", run, "--figures", tmp_path).status == 2
