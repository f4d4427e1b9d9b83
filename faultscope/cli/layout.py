from itertools import chain
from typing import Any

import click

from faultscope.cli.options import FILE, command, emit, llama_cpp_option
from faultscope.layout import inspect as api
from faultscope.report.layout import site_lines, summary_lines


@command(
    "inspect model.gguf --tensors",
    "inspect hf:owner/repo/model.gguf --json",
    "inspect model.gguf --provenance --source model-F16.gguf",
)
@click.argument("model", type=FILE)
@click.option("--tensors", is_flag=True, help="List every tensor.")
@click.option("--provenance", is_flag=True, help="Also show how the file was made.")
@click.option("--source", type=FILE, metavar="F16", help="With --provenance, try the routes from this model.")
@llama_cpp_option
def inspect(tensors: bool, **options: Any) -> None:
    """Show a model's label, real type mix and classes of bits.

    Only the header is read, so MODEL may also be a URL.
    """
    summary = api.inspect(**options)
    lines = summary_lines(summary, tensors=tensors)
    if options["provenance"]:
        # Plain `inspect` should not pay for importing the comparison.
        from faultscope.report.diff.provenance import provenance_section

        lines = chain(lines, provenance_section(summary.provenance, tensors=tensors))
    emit(summary, lines, found=bool(summary.problems))


@command("locate model.gguf --bit 400000014", "locate model.gguf --bit 0x2faf081:6")
@click.argument("model", type=FILE)
@click.option("--bit", required=True, metavar="ADDR", help="8 * byte + bit, or BYTE:BIT; 0x for hexadecimal.")
def locate(model: str, bit: str) -> None:
    """Say what one bit is and which weights it reaches."""
    site = api.locate(model, bit)
    emit(site, site_lines(site))
