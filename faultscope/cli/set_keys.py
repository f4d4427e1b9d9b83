import re
from collections.abc import Sequence
from typing import Any

import click

from faultscope.cli.options import FILE, command, emit, force_option
from faultscope.layout import set_keys as api
from faultscope.report.check.fixes import keys_set_lines

_FLAGS = {"true": True, "false": False}


def _number(text: str) -> float:
    return int(text) if text.lstrip("-").isdigit() else float(text)


def _values(context: click.Context, parameter: click.Parameter, settings: Sequence[str]) -> dict[str, float]:
    values: dict[str, float] = {}
    for setting in settings:
        key, _, text = setting.lower().rpartition("=")
        if not key or not re.fullmatch(r"-?[0-9]{1,20}(\.[0-9]+)?(e-?[0-9]{1,2})?|true|false", text):
            raise click.BadParameter(
                f"{setting!r} is not a key, an equals sign, and a number, true or false."
            )
        values[setting.rpartition("=")[0]] = _FLAGS[text] if text in _FLAGS else _number(text)
    return values


@command("set-keys model.gguf tokenizer.ggml.add_eos_token=false -o fixed.gguf", name="set-keys")
@click.argument("model", type=FILE)
@click.argument("keys", metavar="KEY=VALUE...", nargs=-1, required=True, callback=_values)
@click.option("-o", "--output", type=FILE, metavar="FILE", required=True, help="The copy.")
@force_option
def set_keys(**options: Any) -> None:
    """Write a copy with other values for some keys, as `check` advises.

    A value is a number, true or false. A key that is absent is added, and tensors stay as they are.
    """
    result = api.set_keys(**options)
    emit(result, keys_set_lines(result.output, result.keys, result.before))
