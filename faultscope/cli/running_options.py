"""Options for choosing faults and running them, which `inject`, `campaign` and `eval` share."""

import click

from faultscope.cli.options import FILE, Choices, engine_options, probe_options, together
from faultscope.layout.quants import BitClass
from faultscope.llamacpp.settings import KV_TYPES

selector_options = together(
    click.option("--tensor", multiple=True, metavar="GLOB", help="Only these tensors."),
    click.option("--role", multiple=True, metavar="ROLE", help="Only these roles, such as ffn_down."),
    click.option("--layer", multiple=True, metavar="N", help="Only these layers, such as 0-5,9."),
    click.option("--type", multiple=True, metavar="TYPE", help="Only tensors of these types, such as Q6_K."),
    click.option("--field", multiple=True, metavar="NAME", help="Only these fields, such as d or qs."),
    click.option("--field-bit", multiple=True, metavar="N", help="Only these bits of a field, lowest first."),
    click.option("--only", type=Choices(BitClass), multiple=True, metavar="CLASS", help="Only this class."),
    click.option(
        "--at",
        type=click.Choice(["weights", "activation", "key", "value", "kv"], case_sensitive=False),
        help="What is struck. kv is keys and values.  [default: weights]",
    ),
)
task_options = together(
    click.option(
        "--tasks",
        type=FILE,
        metavar="FILE",
        help="Questions with known answers; `default` is a built-in set.",
    ),
    click.option("--chat/--no-chat", default=None, help="Put each task in the model's chat template."),
)
trial_options = together(
    task_options,
    click.option(
        "--defend",
        metavar="ecc|range[:MARGIN]",
        help="Run again under SEC-DED ECC, or a clamp to learned ranges.",
    ),
    probe_options,
    engine_options,
    click.option(
        "--kv-type",
        type=click.Choice(KV_TYPES, case_sensitive=False),
        metavar="TYPE",
        help=f"The KV cache's type: {', '.join(KV_TYPES)}.  [default: f16]",
    ),
    click.option(
        "--flash-attention/--no-flash-attention", default=None, help="[default: on for a quantized --kv-type]"
    ),
    click.option("--repack/--no-repack", default=None, help="Repack weights for the CPU.  [default: on]"),
    click.option(
        "--lanes",
        type=int,
        metavar="N",
        help="Faults in one pass.  [default: 1; more in a campaign on a GPU]",
    ),
)
