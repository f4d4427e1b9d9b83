"""`demo` in the terminal."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from faultscope.base.paths import by_file_name
from faultscope.base.system import system
from faultscope.campaign.analysis.results import CampaignReport
from faultscope.compare.records import Comparison
from faultscope.engine.injection import Injection
from faultscope.integrity.findings import CheckResult
from faultscope.llamacpp.builds import Build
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
    llama_cpp: Build | None,
) -> Lines:
    questions = {
        "1. Is it sound?": {
            "A copy of the model with one flipped bit (faultscope check)": check_lines(check),
        },
        "2. Is it good?": {
            "Two formats against their source (faultscope eval --against)": ranking_lines(
                _short_names(ranking)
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
    yield f"The models are in {folder}, and ran in {llama_cpp}."
    yield f"For the whole report, open {html} or run: faultscope campaign report {system.quote(campaign.run)}"


def _short_names(ranking: Ranking) -> Ranking:
    """The ranking without its models' folders, which would widen its table."""
    return replace(
        ranking,
        models=[by_file_name(each, "model") for each in ranking.models],
        pairs=[by_file_name(pair, "a", "b") for pair in ranking.pairs],
    )


def _without_folder(lines: Iterable[str | Line], folder: Path) -> Lines:
    """The lines without the cache's path, which is longer than the rest of most."""
    for line in lines:
        text, style = line if isinstance(line, Line) else (line, "")
        yield Line(text.replace(f"{folder}/", ""), style)
