import json
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit, logit

from faultscope.campaign.commands import campaign_run
from faultscope.engine import Probe, Settings, judge, probe_text
from faultscope.engine.client import Engine
from faultscope.faults import Fault
from faultscope.layout.bitmap import BitSet, Selection, bit_groups, select
from faultscope.layout.container import open_model
from faultscope.risk import fit, load_coefficients, score_bits
from faultscope.risk.body import FEATURES
from faultscope.risk.coefficients import Examples
from faultscope.risk.predict import predict_risk
from tests.support.models import build_model

VERSION_1 = Path(__file__).parent / "coefficients-v1.json"
QUICK = ("--tokens", 32, "--threads", 1)
RECIPES = [
    {},
    {"arch": "gpt2", "quant": "F16", "head_quant": "F16"},
    {
        "arch": "qwen2",
        "width": 256,
        "ffn": 256,
        "heads": 4,
        "kv_heads": 2,
        "quant": "Q4_K",
        "head_quant": "Q6_K",
    },
    {"arch": "gemma2", "quant": "MXFP4", "head_quant": "Q4_1"},
    {"arch": "gemma3", "kv_heads": 1, "quant": "IQ4_NL"},
    {"arch": "qwen3", "quant": "Q8_0"},
    {"experts": 4, "tied": False, "quant": "Q5_1"},
]


def running(path, tokens=32, windows=1):
    return Engine(
        open_model(path), Probe(text=probe_text(None), tokens=tokens, windows=windows), Settings(threads=1)
    )


def measured(engine, bits):
    outcomes = (
        judge(engine.measure(Fault.of([bit])), clean_nll=engine.baseline.nll, floor_kl=0) for bit in bits
    )
    return np.array([outcome.hard for outcome in outcomes])


def drawn(model, n, **selection):
    bits = BitSet(group.run for group in select(model, Selection(**selection)))
    return bits.draw(n=n, rng=np.random.default_rng(0))


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_scoring_a_whole_group_equals_scoring_its_bits_one_by_one(recipe, tmp_path):
    with running(build_model(tmp_path / "m.gguf", **recipe), windows=2) as engine:
        risks = score_bits(engine)
    exponents = [group for group in bit_groups(engine.model) if group.bit_class.endswith("exponent")]
    in_bulk, one_by_one, differences = 0, 0, [np.zeros(0)]
    for group in (group for group in exponents if group.rank in (0, 3, 4, 7)):
        run, bulk = group.run, risks.probabilities(group)
        starts = np.arange(run.origin, run.end, run.period)
        single = risks.of_bits(np.add.outer(starts, run.positions).ravel())
        if isinstance(bulk, np.ndarray):
            differences.append(np.abs(bulk - single))
        in_bulk, one_by_one = in_bulk + np.mean(bulk) * run.size, one_by_one + single.sum()
    # Rounding gives up to 1e-4. A gate whose outputs nearly all fall is the exception: its rises are found by
    # subtracting two sums, and float32 keeps few digits of that. About one bit of a model is such a case.
    apart = np.concatenate(differences)
    assert np.sum(apart > 1e-3) <= 2 and np.sum(apart > 0.02) == 0
    assert in_bulk == pytest.approx(one_by_one, rel=0.1) and one_by_one > 100


@pytest.mark.parametrize("recipe", RECIPES, ids=str)
def test_the_heads_risk_is_computed_not_guessed(recipe, tmp_path):
    with running(
        build_model(tmp_path / "m.gguf", **recipe | {"tied": recipe.get("arch") == "gemma2"})
    ) as engine:
        bits = drawn(
            engine.model, 400, tensors=(engine.model.head.name,), classes=("scale_exponent", "float_exponent")
        )
        hard, predicted = measured(engine, bits), score_bits(engine).of_bits(bits)
    assert 10 < hard.sum() < 390
    assert np.sum(hard != (predicted > 0.5)) <= 2


@pytest.mark.fast
def test_the_files_rate_is_the_sum_of_its_parts(cli, tiny, tmp_path):
    model = open_model(tiny)
    bits = drawn(model, 3000, classes=("scale_exponent",))
    (tmp_path / "bits").write_text(
        "# chosen\r\n" + "\r\n".join(f"{b // 8:#x}:{b % 8}" for b in bits) + "\r\n\r\n"
    )
    result = cli(
        "risk", tiny, "--bits", tmp_path / "bits", "--html", tmp_path / "r.html", *QUICK, "--json"
    ).json
    census = cli("inspect", tiny, "--json").json["bits"]
    expected = sum(census[name] * rate["estimate"] for name, rate in result["by_class"].items())
    assert result["hard_rate"]["estimate"] == pytest.approx(expected / (8 * model.n_bytes))
    assert result["bits"] == bits
    assert np.mean(result["probabilities"]) == pytest.approx(
        result["by_class"]["scale_exponent"]["estimate"], abs=0.03
    )
    assert sum(cell["risk_share"] for cell in result["by_layer"]) == pytest.approx(1)
    assert result["protection"][1]["risk_removed"] >= 0.9 > 10 * result["protection"][1]["byte_share"]
    assert "prediction" in (tmp_path / "r.html").read_text()
    assert cli("risk", tiny, *QUICK).out.startswith("predicted:")


def test_a_bad_address_is_named_by_its_line(cli, tiny, tmp_path):
    (tmp_path / "bits").write_text("5\n\n99999999999\n")
    ran = cli("risk", tiny, "--bits", tmp_path / "bits")
    assert ran.status == 2 and "line 3" in ran.err


def test_a_refit_predicts_its_own_campaigns_count(cli, tiny, tmp_path):
    options = {"only": "scale_exponent", "tensor": "blk.*", "tokens": 32, "threads": 1, "workers": 1}
    report = campaign_run(
        tiny, out=tmp_path / "run", trials=1200, sampling="uniform", defences=False, **options
    )
    assert cli("fit-risk", tmp_path / "run", "-o", tmp_path / "fit.json").status == 0
    bits = [
        json.loads(line)["bits"][0] for line in cli("campaign", "export", tmp_path / "run").out.splitlines()
    ]
    refitted = predict_risk(tiny, bits=bits, coefficients=tmp_path / "fit.json", tokens=32, threads=1)
    assert np.mean(refitted.probabilities) == pytest.approx(report.models[0].hard_rate.estimate, abs=0.005)


def test_coefficients_of_version_1_still_decide_the_prediction(tiny, tmp_path):
    stored = json.loads(VERSION_1.read_text())
    loaded = load_coefficients(VERSION_1)
    assert (loaded.format_version, loaded.weights) == (1, stored["weights"])
    stored["weights"]["constant"] += 3
    (tmp_path / "bolder.json").write_text(json.dumps(stored))
    with running(tiny) as engine:
        bits = drawn(engine.model, 500, tensors=("blk.*",), classes=("scale_exponent",))
        plain, bolder = (
            score_bits(engine, coefficients=each).of_bits(bits)
            for each in (loaded, load_coefficients(tmp_path / "bolder.json"))
        )
    doubtful = (plain > 0.05) & (plain < 0.5)
    assert doubtful.sum() > 5
    assert logit(bolder[doubtful]) == pytest.approx(logit(plain[doubtful]) + 3, abs=0.02)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{}", "no risk coefficients"),
        ('{"more": ' + "[" * 200_000 + "]" * 200_000 + "}", "nested too deeply"),
        ('{"format_version": 3, "weights": []}', "Upgrade"),
        (VERSION_1.read_text().replace('"format_version": 1', '"format_version": 2'), "exactly the weights"),
        (VERSION_1.read_text().replace("-0.69", "1e300"), "no risk coefficients"),
    ],
    ids=["empty", "nested", "newer", "short", "huge"],
)
def test_bad_coefficients_are_refused(text, message, cli, tiny, tmp_path):
    (tmp_path / "bad.json").write_text(text)
    ran = cli("risk", tiny, "--coefficients", tmp_path / "bad.json")
    assert ran.status == 2 and message in ran.err


def test_a_fit_recovers_the_floor_that_made_its_failures():
    rng, n = np.random.default_rng(0), 40_000
    features = np.zeros((len(FEATURES), n), np.float32)
    features[0], features[1] = 1, rng.uniform(-12, 4, n)
    hard = (rng.random(n) < expit(1 + 2 * features[1])) | (rng.random(n) < 0.01)
    fitted = fit([Examples("made up", np.arange(n), features, np.ones(n), hard)])
    assert fitted.floor == pytest.approx(0.01, rel=0.2)
    assert (fitted.weights["constant"], fitted.weights["log_move_next"]) == pytest.approx((1, 2), abs=0.15)


@pytest.mark.real
@pytest.mark.parametrize(("name", "quant"), [("smollm2-135m", "Q4_0"), ("gpt2", "Q4_K_M")])
def test_predictions_match_measurements_on_a_real_model(real, name, quant):
    with running(real(name, quant), tokens=32) as engine:
        bits = drawn(engine.model, 120, classes=("scale_exponent",))
        hard, predicted = measured(engine, bits), score_bits(engine).of_bits(bits)
    assert np.mean(predicted[hard, None] > predicted[~hard]) >= 0.98
    assert predicted.sum() == pytest.approx(hard.sum(), rel=0.25)
