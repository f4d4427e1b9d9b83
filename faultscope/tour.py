"""A short tour on a real model: is it sound, is it good, and how fragile is it?"""

from pathlib import Path

import msgspec

from faultscope.base.arguments import checked
from faultscope.base.files import StrPath, check_output, expanded
from faultscope.base.progress import log
from faultscope.campaign.analysis.results import CampaignReport
from faultscope.campaign.commands import campaign_report, campaign_run
from faultscope.compare.diff import diff
from faultscope.compare.records import Comparison
from faultscope.engine.injection import Injection
from faultscope.integrity.check import check
from faultscope.integrity.findings import CheckResult
from faultscope.llamacpp.builds import Build, on_build
from faultscope.quality.evaluate import evaluate
from faultscope.quality.ranking import Ranking
from faultscope.trials.inject import inject
from faultscope.zoo import build_file

_MODEL, _QUANT, _OTHER_QUANT = "smollm2-135m", "Q4_0", "Q4_K_M"
_PROMPT = "The largest planet in the solar system is"
_LOWEST_MANTISSA_BIT, _TOP_EXPONENT_BIT = 0, 14
_PRECISION = 0.1
# The precision takes under half as many. This bounds the time if it is out of reach, as without a census.
_MAX_PASSES = 400


class Demo(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    harmless: Injection
    ruinous: Injection
    diff: Comparison
    """Against a file with the same label that was made by way of Q8_0."""
    campaign: CampaignReport
    html: str
    cached: Injection
    """A fault in the KV cache."""
    check: CheckResult
    """Of a copy that has the ruinous flip."""
    ranking: Ranking
    """The model and another format, against their source."""
    llama_cpp: Build | None = None


@checked
@on_build
def demo(*, out: StrPath = "faultscope-demo", force: bool = False, llama_cpp: StrPath | None = None) -> Demo:
    """Build SmolLM2-135M, and ask whether it is sound, whether it is good, and how fragile it is."""
    folder = expanded(out)
    run, page, damaged = folder / "demo.db", folder / "demo.html", folder / "damaged.gguf"
    # A page beside the demo's own results file is the demo's own page.
    replace_page = force or run.exists()
    check_output(page, force=replace_page)
    model, source = build_file(_MODEL, _QUANT), build_file(_MODEL, "F16")

    log.info("Flipping two bits of one scale, one at a time.")
    harmless, ruinous = (
        inject(model, tensor="blk.12.ffn_down.weight", block=1033, field="d", field_bit=bit, generate=_PROMPT)
        for bit in (_LOWEST_MANTISSA_BIT, _TOP_EXPONENT_BIT)
    )
    log.info("Checking a copy in which the second is flipped.")
    if force or not _is_copy_with(damaged, model, ruinous.bits):
        inject(model, bits=ruinous.bits, output=damaged, evaluate=False, force=force)
    findings = check(damaged)

    log.info("Comparing it with %s, and with a %s file made by way of Q8_0.", _OTHER_QUANT, _QUANT)
    ranking = evaluate([model, build_file(_MODEL, _OTHER_QUANT)], against=source)
    comparison = diff(model, build_file(_MODEL, _QUANT, variant="requantized"), source=source)

    log.info("Flipping one bit of the KV cache while the model generates.")
    cached = inject(
        model,
        at="value",
        layer=12,
        position=2,
        step=7,
        element=5,
        value_bit=_TOP_EXPONENT_BIT,
        generate=_PROMPT,
    )
    log.info("Estimating the whole file's failure rate.")
    campaign_run(model, out=run, precision=_PRECISION, trials=_MAX_PASSES, force=force)
    return Demo(
        model=str(model),
        harmless=harmless,
        ruinous=ruinous,
        diff=comparison,
        campaign=campaign_report(run, html=page, force=replace_page),
        html=str(page),
        cached=cached,
        check=findings,
        ranking=ranking,
    )


def _is_copy_with(path: Path, model: Path, bits: list[int]) -> bool:
    """Whether an earlier tour left its copy there."""
    return path.is_file() and diff(model, path).flipped_bits == bits
