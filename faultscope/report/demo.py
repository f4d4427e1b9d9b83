"""`demo` in the terminal."""

from faultscope.campaign.results import CampaignReport
from faultscope.compare.records import Comparison
from faultscope.engine.injection import Injection
from faultscope.report.campaign import report_lines
from faultscope.report.diff import verdict_lines
from faultscope.report.inject import injection_lines
from faultscope.report.text import Line, Lines


def demo_lines(
    harmless: Injection,
    ruinous: Injection,
    cached: Injection,
    comparison: Comparison,
    campaign: CampaignReport,
    page: str,
) -> Lines:
    parts = {
        "1. The lowest bit of one block's scale (faultscope inject)": injection_lines(harmless),
        "2. The top exponent bit of the same scale": injection_lines(ruinous),
        "3. One bit of the KV cache, while the model runs (faultscope inject --at value)": injection_lines(
            cached
        ),
        "4. Two files with one label (faultscope diff --source)": verdict_lines(comparison),
        "5. How exposed is the whole file? (faultscope campaign run)": report_lines(campaign),
    }
    for title, lines in parts.items():
        yield Line(title, "bold cyan")
        yield from lines
        yield ""
    yield f"Open {page} for the campaign's figures."
