"""A short tour on a real model."""

from pathlib import Path

import msgspec

from faultscope.api.campaign import campaign_report, campaign_run
from faultscope.api.diff import diff
from faultscope.api.inject import inject
from faultscope.arguments import checked
from faultscope.campaign.results import CampaignReport
from faultscope.compare.records import Comparison
from faultscope.engine.injection import Injection
from faultscope.files import StrPath, check_output
from faultscope.progress import log
from faultscope.zoo import build_file

_MODEL, _QUANT = "smollm2-135m", "Q4_0"
_PROMPT = "The largest planet in the solar system is"
_LOWEST_MANTISSA_BIT, _TOP_EXPONENT_BIT = 0, 14
_TRIALS = 200


class Demo(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    harmless: Injection
    ruinous: Injection
    diff: Comparison
    campaign: CampaignReport
    html: str
    cached: Injection


@checked
def demo(*, out: StrPath = "faultscope-demo", force: bool = False) -> Demo:
    """Build SmolLM2-135M, flip bits of a scale and of the cache, diff two files, and run a campaign."""
    run, page = Path(out) / "demo.db", Path(out) / "demo.html"
    # A page beside the demo's own results file is the demo's own page.
    replace_page = force or run.exists()
    check_output(page, force=replace_page)
    model = build_file(_MODEL, _QUANT)
    log.info("Flipping two bits of one scale, one at a time.")
    harmless, ruinous = (
        inject(model, tensor="blk.12.ffn_down.weight", block=1033, field="d", field_bit=bit, generate=_PROMPT)
        for bit in (_LOWEST_MANTISSA_BIT, _TOP_EXPONENT_BIT)
    )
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
    log.info("Comparing it with a second %s file, made by way of Q8_0.", _QUANT)
    comparison = diff(
        model, build_file(_MODEL, _QUANT, variant="requantized"), source=build_file(_MODEL, "F16")
    )
    log.info("Running a campaign of %d flips.", _TRIALS)
    campaign_run(model, out=run, trials=_TRIALS, force=force)
    report = campaign_report(run, html=page, force=replace_page)
    return Demo(
        model=str(model),
        harmless=harmless,
        ruinous=ruinous,
        diff=comparison,
        campaign=report,
        html=str(page),
        cached=cached,
    )
