import click

from faultscope.api import check as api
from faultscope.cli.options import FILE, emit, examples, json_option
from faultscope.errors import FormatError
from faultscope.report.check import check_lines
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
