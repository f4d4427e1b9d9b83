from typing import Any

import click

from faultscope.cli.options import (
    FILE,
    command,
    emit,
    examples,
    force_option,
    llama_cpp_option,
    threads_option,
)
from faultscope.report.zoo import build_lines, listing_lines
from faultscope.zoo import VARIANTS, commands as api
from faultscope.zoo.manifest import MANIFEST_VARIABLE

_manifest_option = click.option(
    "--manifest", type=FILE, metavar="FILE", help=f"More models, besides those of ${MANIFEST_VARIABLE}."
)


def _pairs(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for value in values:
        pattern, _, type_name = value.rpartition("=")
        if not pattern:
            raise click.BadParameter(f"{value!r} is not GLOB=TYPE, such as '*.ffn_up.weight=Q8_0'.")
        pairs.setdefault(pattern, type_name)
    return pairs


@click.group(epilog=examples("zoo list", "zoo build smollm2-135m --quant Q4_0,Q4_K_M --out models"))
def zoo() -> None:
    """Build real models of known history."""


@command("zoo list", "zoo list --manifest mine.toml --json", name="list", group=zoo)
@_manifest_option
def list_models(**options: Any) -> None:
    """Show the models, formats and variants, and what is cached."""
    listing = api.zoo_list(**options)
    emit(listing, listing_lines(listing))


@command(
    "zoo build smollm2-135m --quant Q4_0,Q4_K_M --out models",
    "zoo build EleutherAI/pythia-160m --quant Q8_0",
    "zoo build model-BF16.gguf --quant Q4_K_M --tensor-type-file recipe.txt --out models",
    "zoo build gpt2 --quant Q4_K_M --variant plain,requantized,imatrix+pure --out models",
    "zoo build gpt2 --quant Q4_0 --tensor-type 'blk.0.*=Q8_0'",
    group=zoo,
)
@click.argument("name")
@click.option("--quant", multiple=True, metavar="LIST", help="Formats, with commas.  [default: Q4_0]")
@click.option(
    "--variant",
    multiple=True,
    metavar="LIST",
    help=f"Of plain, {', '.join(VARIANTS)}. Commas give a file each; + joins them in one.",
)
@click.option("-o", "--out", type=FILE, metavar="DIR", help="Copy the files here from the cache.")
@click.option(
    "--tensor-type",
    "tensor_types",
    multiple=True,
    metavar="GLOB=TYPE",
    callback=_pairs,
    help="Give some tensors another type. Repeatable; the first match holds.",
)
@click.option(
    "--tensor-type-file", type=FILE, metavar="FILE", help="REGEX=TYPE entries, as for llama-quantize."
)
@click.option("--imatrix", type=FILE, metavar="FILE", help="Use this importance matrix from llama-imatrix.")
@click.option(
    "--imatrix-text", type=FILE, metavar="FILE", help="Compute an importance matrix from this text."
)
@llama_cpp_option
@threads_option
@_manifest_option
@force_option
def build(name: str, **options: Any) -> None:
    """Fetch, convert and quantize a model, or take it from the cache.

    NAME is a model that `zoo list` shows, a Hugging Face repository as OWNER/REPO[@REVISION], a checkpoint's
    folder, or a GGUF of any architecture in F16, BF16 or F32.
    """
    built = api.zoo_build(name, **options)
    emit(built, build_lines(built))
