"""`demo` in the terminal."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from faultscope.base.system import system
from faultscope.campaign.analysis.results import CampaignReport
from faultscope.compare.records import Comparison
from faultscope.engine.injection import Injection
from faultscope.integrity.findings import CheckResult
from faultscope.quality.ranking import Ranking
from faultscope.report.campaign.summary import report_lines
from faultscope.report.check.summary import check_lines
from faultscope.report.diff.summary import verdict_lines
from faultscope.report.evaluate import ranking_lines
from faultscope.report.inject import injection_lines
from faultscope.report.text import Line, Lines


def demo_lines(
    *,
    model: str,
    check: CheckResult,
    ranking: Ranking,
    diff: Comparison,
    harmless: Injection,
    ruinous: Injection,
    cached: Injection,
    campaign: CampaignReport,
    html: str,
) -> Lines:
    questions = {
        "1. Is it sound?": {
            "A copy of the model with one flipped bit (faultscope check)": check_lines(check),
        },
        "2. Is it good?": {
            "Two formats against their source (faultscope eval --against)": ranking_lines(
                _by_file_name(ranking)
            ),
            "Two files with one label (faultscope diff --source)": verdict_lines(diff),
        },
        "3. How fragile is it?": {
            "The lowest bit of one block's scale (faultscope inject)": injection_lines(harmless),
            "The top exponent bit of the same scale": injection_lines(ruinous),
            "One bit of the KV cache (faultscope inject --at value)": injection_lines(cached),
            "The share of all bits whose flip ruins the model (faultscope campaign run --precision)": (
                itertools.takewhile(bool, report_lines(campaign))
            ),
        },
    }
    folder = Path(model).parent
    for question, steps in questions.items():
        yield from (Line(question, "bold cyan"), "")
        for title, lines in steps.items():
            yield Line(title, "cyan")
            yield from _without_folder(lines, folder)
            yield ""
    yield f"The models are in {folder}."
    yield f"For the whole report, open {html} or run: faultscope campaign report {system.quote(campaign.run)}"


def _by_file_name(ranking: Ranking) -> Ranking:
    """Its table is aligned before its lines could be shortened."""
    return replace(
        ranking,
        models=[replace(each, model=Path(each.model).name) for each in ranking.models],
        pairs=[replace(pair, a=Path(pair.a).name, b=Path(pair.b).name) for pair in ranking.pairs],
    )


def _without_folder(lines: Iterable[str | Line], folder: Path) -> Lines:
    """The cache's path is longer than the rest of most lines."""
    for line in lines:
        text, style = line if isinstance(line, Line) else (line, "")
        yield Line(text.replace(f"{folder}/", ""), style)
