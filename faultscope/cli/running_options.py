"""Options for tasks, the range defence and the KV cache, which several commands share."""

import click

from faultscope.cli.options import FILE, together
from faultscope.llamacpp.settings import KV_TYPES

task_options = together(
    click.option(
        "--tasks",
        type=FILE,
        metavar="FILE",
        help="Questions with known answers; `default` is a built-in set.",
    ),
    click.option("--chat", is_flag=True, default=None, help="Put each task in the model's chat template."),
)
defend_option = click.option(
    "--defend", metavar="range[:MARGIN]", help="Run again with every product clamped to its learned range."
)
cache_options = together(
    click.option(
        "--kv-type",
        type=click.Choice(KV_TYPES, case_sensitive=False),
        metavar="TYPE",
        help=f"The KV cache's type: {', '.join(KV_TYPES)}.  [default: f16]",
    ),
    click.option(
        "--flash-attention/--no-flash-attention", default=None, help="[default: on for a quantized --kv-type]"
    ),
)
