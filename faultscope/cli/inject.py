from typing import Any

import click

from faultscope.cli.options import FILE, command, emit, force_option, wants_json
from faultscope.cli.running_options import selector_options, trial_options
from faultscope.faults.models import KINDS, usage
from faultscope.report.inject import SHOWN_SITES, injection_lines
from faultscope.trials import inject as api

_FAULTS = "\b\nFault models:\n" + "\n".join(
    f"  {usage(name):<20}{kind.meaning}" for name, kind in KINDS.items()
)


@command(
    "inject model.gguf --tensor blk.3.ffn_down.weight --block 7 --field d --field-bit 14",
    'inject model.gguf --random 3 --only scale_exponent --generate "The largest planet is"',
    "inject model.gguf --bit 0x2faf081:6 -o faulty.gguf --no-eval",
    "inject model.gguf --fault ber:1e-7 --seed 4",
    "inject model.gguf --at activation --tensor blk.3.ffn_up.weight --position 9 --element 5 --value-bit 30",
    "inject model.gguf --at key --layer 3 --position 2 --step 10 --element 5 --value-bit 14",
    "inject --from run.db --trial 17",
    legend=_FAULTS,
)
@click.argument("model", type=FILE, required=False)
@click.option("--bit", "bits", multiple=True, metavar="ADDR", help="8 * byte + bit, or BYTE:BIT.")
@selector_options
@click.option("--block", multiple=True, metavar="N", help="The site's block, from 0 within the tensor.")
@click.option("--random", type=int, metavar="N", help="Draw N sites.")
@click.option("--seed", type=int, metavar="S", help="For all that is random.  [default: 0]")
@click.option("--position", multiple=True, metavar="P", help="With --at, the token that is struck.")
@click.option("--element", multiple=True, metavar="E", help="With --at, the element of that token's vector.")
@click.option("--value-bit", multiple=True, metavar="B", help="With --at, that element's bit, lowest first.")
@click.option("--step", multiple=True, metavar="S", help="Strike the cache or the weights before token S.")
@click.option("--duration", type=int, metavar="N", help="With --step, mend the weights after N tokens.")
@click.option("--fault", metavar="KIND", help="What happens at each site (see below).  [default: flip]")
@click.option("--from", "run", type=FILE, metavar="RUN", help="Replay a trial of this campaign.")
@click.option("--trial", type=int, metavar="ID", help="The trial to replay, with its probe and settings.")
@click.option(
    "--output", "-o", type=FILE, metavar="COPY", help="Write the faulty copy; for shards, a folder."
)
@force_option
@click.option("--no-eval", "evaluate", flag_value=False, default=True, help="Don't run the model.")
@click.option("--generate", metavar="PROMPT", help="Show the clean and the faulty greedy continuation.")
@click.option("--generate-tokens", type=int, metavar="N", help="Their length.  [default: 32]")
@click.option(
    "--whole-floor", is_flag=True, help="Measure all of the noise floor, even if it decides nothing."
)
@click.option("--item", type=int, metavar="N", help="With --at or --step, the task that is struck, from 0.")
@trial_options
def inject(**options: Any) -> None:
    """Flip bits and measure the drift. MODEL itself is never changed.

    Name a site with --bit, or with --tensor, --block, --field and --field-bit; or narrow the draws of
    --random. These options can be repeated, and take commas and ranges, such as --layer 0-5,9.
    With --from, MODEL may be left out: the campaign knows where it was.
    """
    if not wants_json():
        options["max_sites"] = SHOWN_SITES
    result = api.inject(**options)
    emit(result, injection_lines(result))
