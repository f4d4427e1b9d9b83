from typing import Any

import click

from faultscope.api import demo as api
from faultscope.cli.options import FILE, emit, examples, force_option, given, json_option
from faultscope.report.demo import demo_lines


@click.command(epilog=examples("demo", "demo --out tour"))
@click.option("--out", type=FILE, metavar="DIR", help="For its page and results.  [default: faultscope-demo]")
@force_option
@json_option
def demo(as_json: bool, **options: Any) -> None:
    """Take a short tour on a real model.

    The first run downloads SmolLM2-135M (270 MB) and builds it in Q4_0.
    """
    tour = api.demo(**given(options))
    emit(
        tour,
        demo_lines(tour.harmless, tour.ruinous, tour.cached, tour.diff, tour.campaign, tour.html),
        as_json=as_json,
    )
