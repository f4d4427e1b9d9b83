"""`demo` in the terminal."""

import itertools
from collections.abc import Iterable
from pathlib import Path

from msgspec.structs import replace

from faultscope.base.paths import by_file_name
from faultscope.base.system import system
from faultscope.quality.ranking import Ranking
from faultscope.report.campaign.summary import report_lines
from faultscope.report.check.summary import check_lines
from faultscope.report.diff.summary import verdict_lines
from faultscope.report.evaluate import ranking_lines
from faultscope.report.inject import injection_lines
from faultscope.report.text import Line, Lines
from faultscope.tour import Demo


def demo_lines(tour: Demo) -> Lines:
    questions = {
        "1. Is it sound?": {
            "A copy of the model with one flipped bit (faultscope check)": check_lines(tour.check),
        },
        "2. Is it good?": {
            "Two formats against their source (faultscope eval --against)": ranking_lines(
                _short_names(tour.ranking)
            ),
            "Two files with one label (faultscope diff --source)": verdict_lines(tour.diff),
        },
        "3. How fragile is it?": {
            "The lowest bit of one block's scale (faultscope inject)": injection_lines(tour.harmless),
            "The top exponent bit of the same scale": injection_lines(tour.ruinous),
            "One bit of the KV cache (faultscope inject --at value)": injection_lines(tour.cached),
            "The share of all bits whose flip ruins the model (faultscope campaign run --precision)": (
                itertools.takewhile(bool, report_lines(tour.campaign))
            ),
        },
    }
    folder = Path(tour.model).parent
    for question, steps in questions.items():
        yield from (Line(question, "bold cyan"), "")
        for title, lines in steps.items():
            yield Line(title, "cyan")
            yield from _without_folder(lines, folder)
            yield ""
    yield f"The models are in {folder}, and ran in {tour.llama_cpp}."
    command = system.command_line(["faultscope", "campaign", "report", tour.campaign.run])
    yield f"For the whole report, open {tour.html} or run: {command}"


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
