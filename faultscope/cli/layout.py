from itertools import chain

import click

from faultscope.cli.options import FILE, emit, examples, json_option, llama_cpp_option
from faultscope.layout import inspect as api
from faultscope.report.diff.provenance import provenance_section
from faultscope.report.layout import site_lines, summary_lines


@click.command(
    epilog=examples(
        "inspect model.gguf --tensors",
        "inspect hf:owner/repo/model.gguf --json",
        "inspect model.gguf --provenance --source model-F16.gguf",
    )
)
@click.argument("model", type=FILE)
@click.option("--tensors", is_flag=True, help="List every tensor.")
@click.option("--provenance", is_flag=True, help="Also show how the file was made.")
@click.option("--source", type=FILE, metavar="F16", help="With --provenance, try the routes from this model.")
@llama_cpp_option
@json_option
def inspect(model: str, tensors: bool, provenance: bool, source: str | None, as_json: bool) -> None:
    """Show a model's label, real type mix and classes of bits.

    Only the header is read, so MODEL may also be a URL.
    """
    summary = api.inspect(model, provenance=provenance, source=source)
    lines = chain(summary_lines(summary, tensors=tensors), provenance_section(summary, tensors=tensors))
    emit(summary, lines, as_json=as_json, found=bool(summary.problems))


@click.command(epilog=examples("locate model.gguf --bit 400000014", "locate model.gguf --bit 0x2faf081:6"))
@click.argument("model", type=FILE)
@click.option("--bit", required=True, metavar="ADDR", help="8 * byte + bit, or BYTE:BIT; 0x for hexadecimal.")
@json_option
def locate(model: str, bit: str, as_json: bool) -> None:
    """Say what one bit is and which weights it reaches."""
    site = api.locate(model, bit)
    emit(site, site_lines(site), as_json=as_json)
