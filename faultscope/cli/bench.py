from typing import Any

import click

from faultscope.cli.options import FILE, command, emit, engine_options
from faultscope.report.bench import bench_lines
from faultscope.speed import bench as api


@command("bench a.gguf b.gguf", "bench model.gguf --depth 2048 --sweep --json")
@click.argument("models", metavar="MODEL...", type=FILE, nargs=-1, required=True)
@click.option("--rounds", type=int, metavar="N", help="Interleaved runs of each file.  [default: 8]")
@click.option("--prompt-tokens", type=int, metavar="N", help="Tokens in a run's prompt.  [default: 128]")
@click.option("--decode-tokens", type=int, metavar="N", help="Tokens that a run decodes.  [default: 32]")
@click.option("--depth", type=int, metavar="N", help="Tokens already in the KV cache.  [default: 0]")
@click.option("--sweep", is_flag=True, help="Also decode on 1, 2, 4... threads, up to --threads.")
@engine_options
def bench(models: tuple[str, ...], **options: Any) -> None:
    """Time files against the first, and trace a gap in speed to tensors."""
    result = api.bench(models, **options)
    emit(result, bench_lines(result))
