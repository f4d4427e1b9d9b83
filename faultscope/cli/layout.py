import click

from faultscope.api import layout as api
from faultscope.cli.options import FILE, emit, examples, json_option
from faultscope.report.layout import site_lines, summary_lines


@click.command(epilog=examples("inspect model.gguf --tensors", "inspect hf:owner/repo/model.gguf --json"))
@click.argument("model", type=FILE)
@click.option("--tensors", is_flag=True, help="List every tensor.")
@json_option
def inspect(model: str, tensors: bool, as_json: bool) -> None:
    """Show a model's label, real type mix and census of bits.

    Only the header is read, so MODEL may also be a URL.
    """
    summary = api.inspect(model)
    emit(summary, summary_lines(summary, tensors=tensors), as_json=as_json, found=bool(summary.problems))


@click.command(epilog=examples("locate model.gguf --bit 400000014", "locate model.gguf --bit 0x2faf081:6"))
@click.argument("model", type=FILE)
@click.option("--bit", required=True, metavar="ADDR", help="8 * byte + bit, or BYTE:BIT; 0x for hexadecimal.")
@json_option
def locate(model: str, bit: str, as_json: bool) -> None:
    """Say what one bit is and which weights it reaches."""
    site = api.locate(model, bit)
    emit(site, site_lines(site), as_json=as_json)
