import click

from faultscope.api import seal as api
from faultscope.cli.options import FILE, emit, examples, force_option, json_option
from faultscope.integrity.seal.geometry import DEFAULT_OVERHEAD_PERCENT
from faultscope.report.seal import repaired_lines, sealed_lines

_all_option = click.option("--all", "every", is_flag=True, help="List every finding, however many.")


@click.command(epilog=examples("seal model.gguf", "seal model.gguf -o backup/model.seal --overhead 2"))
@click.argument("model", type=FILE)
@click.option("-o", "--output", type=FILE, metavar="FILE", help="The seal.  [default: MODEL.seal]")
@click.option(
    "--overhead",
    default=DEFAULT_OVERHEAD_PERCENT,
    show_default=True,
    metavar="PERCENT",
    help="The seal's size as a share of the model's. It may always take 64 KiB.",
)
@force_option
@json_option
def seal(model: str, output: str | None, overhead: float, force: bool, as_json: bool) -> None:
    """Write a small sidecar that finds and mends later damage.

    It covers every byte of every shard. It guards against accidents, not against someone who can replace it.
    """
    result = api.seal(model, output=output, overhead_percent=overhead, force=force)
    emit(result, sealed_lines(result), as_json=as_json)


@click.command(
    epilog=examples(
        "repair model.gguf --seal model.gguf.seal -o mended.gguf", "repair model.gguf --guess -o guessed.gguf"
    )
)
@click.argument("model", type=FILE)
@click.option("--seal", type=FILE, metavar="FILE", help="The seal made while the model was sound.")
@click.option("--guess", is_flag=True, help="With no seal, undo the likely flips that check finds.")
@click.option("-o", "--output", required=True, type=FILE, metavar="COPY", help="For a shard set, a folder.")
@_all_option
@force_option
@json_option
def repair(
    model: str, seal: str | None, guess: bool, output: str, every: bool, force: bool, as_json: bool
) -> None:
    """Write a mended copy of a model.

    With a seal the copy is proved by SHA-256, or else nothing is written and the exit status is 2. A guess
    proves nothing, and exits with 1 if damage remains in the copy.
    """
    result = api.repair(model, output=output, seal=seal, guess=guess, force=force)
    emit(result, repaired_lines(result, every=every), as_json=as_json, found=bool(result.remaining))
