from typing import Any

import click

from faultscope.cli.options import FILE, command, emit, force_option, html_option, llama_cpp_option
from faultscope.report.verify.summary import verify_lines
from faultscope.verification import verify as api


@command(
    "verify model.gguf --checkpoint hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    "verify model.gguf --checkpoint ./my-model --html verify.html",
    "verify model.gguf --runtime ./llama.cpp/build",
    "verify model.gguf --gpu-layers -1",
    "verify model.gguf --server http://localhost:8080 --record healthy.json",
    "verify model.gguf --server http://localhost:8080 --baseline healthy.json",
)
@click.argument("model", type=FILE)
@click.option("--checkpoint", type=FILE, metavar="DIR|hf:OWNER/REPO", help="What MODEL was converted from.")
@click.option("--runtime", type=FILE, metavar="DIR", help="A second build of llama.cpp.")
@click.option("--gpu-layers", type=int, metavar="N", help="Layers on the GPU, -1 for all, against the CPU.")
@click.option(
    "--flash-attention/--no-flash-attention", default=None, help="For a build or a GPU.  [default: on]"
)
@click.option(
    "--server", metavar="URL", help="A llama-server or an Ollama. Its key goes in FAULTSCOPE_API_KEY."
)
@click.option(
    "--server-model", metavar="NAME", help="Which of the server's models.  [default: the one with MODEL]"
)
@click.option("--record", type=FILE, metavar="FILE", help="Write the server's baseline, if it is healthy.")
@click.option("--baseline", type=FILE, metavar="FILE", help="Hold the server against this, and load nothing.")
@click.option(
    "--tokens",
    type=int,
    metavar="N",
    help="Tokens that both sides compute.  [default: 128 or past a sliding window; for a build, 64]",
)
@click.option("--threads", type=int, metavar="N", help="Threads for each side.  [default: all cores]")
@llama_cpp_option
@html_option
@force_option
def verify(model: str, **options: Any) -> None:
    """Find where a file parts from its checkpoint, another build, a GPU or a server."""
    result = api.verify(model, **options)
    emit(result, verify_lines(result), found=not result.agrees)
