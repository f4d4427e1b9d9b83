from typing import Any

import click

from faultscope.cli.options import (
    FILE,
    emit,
    examples,
    force_option,
    given,
    html_option,
    json_option,
    llama_cpp_option,
)
from faultscope.report.verify import verify_lines
from faultscope.verification import verify as api


@click.command(
    epilog=examples(
        "verify model.gguf --checkpoint hf:HuggingFaceTB/SmolLM2-135M-Instruct",
        "verify model.gguf --checkpoint ./my-model --html verify.html",
    )
)
@click.argument("model", type=FILE)
@click.option("--checkpoint", type=FILE, metavar="DIR|hf:OWNER/REPO", help="What MODEL was converted from.")
@click.option(
    "--tokens",
    type=int,
    metavar="N",
    help="Tokens that both sides compute.  [default: 128, or enough to pass a sliding window]",
)
@click.option("--threads", type=int, metavar="N", help="Threads for each side.  [default: all cores]")
@llama_cpp_option
@html_option
@force_option
@json_option
def verify(model: str, as_json: bool, **options: Any) -> None:
    """Find where a file parts from its checkpoint, another build, a GPU or a server."""
    result = api.verify(model, **given(options))
    emit(result, verify_lines(result), as_json=as_json, found=not result.agrees)
