import click

from faultscope.api import integrity as api
from faultscope.cli.options import FILE, emit, examples, force_option, json_option
from faultscope.errors import FormatError
from faultscope.integrity.geometry import DEFAULT_OVERHEAD_PERCENT
from faultscope.report.integrity import check_lines, repaired_lines, sealed_lines
from faultscope.report.text import counted

_all_option = click.option("--all", "every", is_flag=True, help="List every finding, however many.")


@click.command(
    epilog=examples(
        "check model.gguf",
        "check models/",
        "check model.gguf --against sound.gguf",
        "check model.gguf --seal model.gguf.seal",
    )
)
@click.argument("models", metavar="MODEL...", nargs=-1, required=True, type=FILE)
@click.option("--against", type=FILE, metavar="REF", help="A sound copy: list the bits that differ.")
@click.option("--seal", type=FILE, metavar="FILE", help="The model's seal: find any change since.")
@_all_option
@json_option
def check(models: tuple[str, ...], against: str | None, seal: str | None, every: bool, as_json: bool) -> None:
    """Find damage in models, or in folders of them.

    With no reference this finds broken structure, zeroed pages, and values that are not finite or don't fit
    their neighbours. Exit status: 0 sound, 1 damaged, 2 a file could not be checked.
    """
    result = api.check(models, against=against, seal=seal)
    refused = sum(model.verdict == "refused" for model in result.models)
    emit(result, check_lines(result, every=every), as_json=as_json, found=not result.sound and not refused)
    if refused:
        raise FormatError(f"{counted(refused, 'file')} could not be checked.")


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
