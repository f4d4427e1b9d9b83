"""Each finding of verify is worded from its facts."""

import json

import pytest

from faultscope.layout.container.vocabulary import Token
from faultscope.report.jsonout import to_json
from faultscope.report.verify.findings import worded_verification
from faultscope.report.verify.summary import verify_page
from faultscope.verification import findings
from faultscope.verification.records import Discrepancy, Verification

pytestmark = pytest.mark.fast

A, B = Token(1, "a"), Token(2, "b")
SIDES = ("the file", "the server")


def result_of(finding, model="m.gguf"):
    return worded_verification(Verification(model=model, against="the GPU", findings=[finding]))


def prompts(kind="prompt", **facts):
    return findings.PromptsDiffer(
        stage="template",
        kind=kind,
        sides=SIDES,
        n_differing=2,
        n_conversations=8,
        conversation="one question",
        prompts=("<a>", None),
        refusals=(None, "it has none"),
        **facts,
    )


def split(kind="split", **facts):
    return findings.TokensDiffer(
        stage="tokens", kind=kind, text="ab", sides=SIDES, tokens=([A, B], []), **facts
    )


def tokens(job, **facts):
    return findings.OtherTokens(stage="tokens", kind="opening", job=job, ours=[A], theirs=[B], **facts)


def tensor(kind, **facts):
    return findings.WrongTensor(stage="weights", kind=kind, tensor="t", sources=("s", "u"), **facts)


def explained(**facts):
    given = {"layers": [0, 1, 2, 5], "in_logits": True, "mismatches": (), "step": None} | facts
    return findings.Explained(stage="layer", kind="key", **given)


def server(kind, software="llama-server b1", **facts):
    return findings.ServerDiffers(
        stage="file", kind=kind, software=software, served="m", by_baseline=True, expected=3, found=4, **facts
    )


def drift(stage="memory", kind="drift", software="llama-server b1", by_baseline=False):
    return findings.ServerDrifts(
        stage=stage,
        kind=kind,
        software=software,
        served="m",
        by_baseline=by_baseline,
        drift=0.5,
        tolerance=0.01,
        prompt="p",
        predictions=({"a": 0.9}, {"": float("nan")}),
    )


BASE = (findings.KeyMismatch("llama.rope.freq_base", None, 1e4),)
WORDS = [
    (Discrepancy(stage="layer", kind="unproved"), "also fails on the tiny model"),
    (Discrepancy(stage="template", kind="added"), "the checkpoint has none"),
    (Discrepancy(stage="template", kind="changed"), "record a new baseline"),
    (prompts(), "--chat-template-file"),
    (prompts(), "the server: no prompt, since it has none"),
    (prompts("rendering"), "of 2 of 8 conversations, first of one question. The templates are alike"),
    (prompts(software="Ollama 0.24"), "TEMPLATE in its Modelfile"),
    (prompts(software="Ollama 0.24", has_markers=True), "has all of the file's markers"),
    (prompts(software="llama-server b1"), "without a template of its own"),
    (split(), "the file: 1 'a' 2 'b' the server: no tokens"),
    (split(key="pre", splitters=(None, "qwen2")), "pre is absent, where qwen2 fits"),
    (split(key="pre", splitters=("gpt-2", "qwen2")), "--override-kv pre=str:qwen2"),
    (split(by_rules=True), "by different rules"),
    (split("merges", n_merges=1200, n_merges_lost=3), "lacks 3 of the checkpoint's 1,200 merges"),
    (split("merges"), "in another order"),
    (split("marker", marker_type="NORMAL"), "types that marker as NORMAL"),
    (tokens("ending"), "ends generation at 2 'b'"),
    (tokens("eos"), "EOS is 1 'a', and the checkpoint's is 2 'b'"),
    (tokens("opening"), "puts 1 'a' before a text, and the checkpoint 2 'b'"),
    (tokens("bos"), "is 1 'a', not 2 'b'"),
    (tokens("id", n_differing=7), "in 7 of their tokens. The first is 1 'a' in the file, and 'b' in"),
    (tensor("scaled", scale=2.0, n_harmless=3), "2 times the checkpoint's s and 1 more. The sides agree"),
    (tensor("coarser", gap=0.1, type="Q8_0"), "more than Q8_0 rounds by"),
    (tensor("damaged", share=0.01, first_row=1200), "in 1% of its weights, first in row 1,200"),
    (tensor("other_tensor", named_source="v"), "and 1 more, not v"),
    (tensor("left_out", named_source="v"), "the checkpoint has v"),
    (explained(mismatches=BASE), "is absent where the checkpoint has 10000. That changes nothing"),
    (explained(mismatches=BASE, error=0.2, error_after=0.001), "llama.rope.freq_base=float:10000.0"),
    (explained(step="paired", error=0.2, error_after=0.001), "layers 0-2, 5 and the logits: put right"),
    (findings.Parting(stage="layer", kind="graph", layers=[3], in_logits=False), "differs in layer 3, but"),
    (
        findings.UntestedWindow(
            stage="layer", kind="window", window=5000, n_tokens=128, n_tokens_needed=5064
        ),
        "`tokens` 5064",
    ),
    (findings.CostlyRounding(stage="logits", kind="rounding", tensor="t", type="Q6_K", kl=0.4), "t (Q6_K)"),
    (server("other_build"), "The baseline is of 3, and the server is now 4."),
    (server("count", text="p"), "makes 3 tokens of 'p', and the server makes 4"),
    (server("other_file", "Ollama 0.24"), "`ollama create`"),
    (drift(), "shows no damage, but"),
    (drift(), "the file: 'a' 0.900 the server: numbers that are not finite"),
    (drift("logits"), "doesn't compute what the file does"),
    (drift(by_baseline=True, software="Ollama 0.24"), "`ollama stop m`"),
    (drift(kind="steady_change"), "The drift of 0.5 is small"),
]


@pytest.mark.parametrize(("finding", "words"), WORDS, ids=[words for _, words in WORDS])
def test_a_finding_is_worded_from_its_facts(finding, words):
    (found,) = result_of(finding).findings
    assert words in " ".join((found.message, *found.details, found.advice or ""))


def test_the_json_has_a_findings_facts_beside_its_message():
    (found,) = json.loads(to_json(result_of(tensor("scaled", scale=2.0))))["findings"]
    assert (found["stage"], found["kind"], found["scale"]) == ("weights", "scaled", 2.0)
    assert found["message"].startswith("t is 2 times")


def test_a_page_names_no_folder_even_in_its_advice():
    path = "/home/some secret/m.gguf"
    result = result_of(findings.DamagedFile(stage="file", kind="damaged", argument=path), path)
    assert "secret" in result.findings[0].advice
    assert "faultscope check" in verify_page(result) and "secret" not in verify_page(result)
