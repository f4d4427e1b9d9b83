from typing import Any

import click

from faultscope import tour as api
from faultscope.cli.options import FILE, command, emit, force_option, llama_cpp_option
from faultscope.report.demo import demo_lines


@command("demo", "demo --out tour")
@click.option(
    "--out", type=FILE, metavar="DIR", help="For the files that it writes.  [default: faultscope-demo]"
)
@llama_cpp_option
@force_option
def demo(**options: Any) -> None:
    """Take a short tour on a real model.

    It asks whether the model is sound, whether it is good, and how fragile it is. The first run downloads
    SmolLM2-135M (270 MB) and builds it in a few formats.
    """
    tour = api.demo(**options)
    emit(tour, demo_lines(tour))
