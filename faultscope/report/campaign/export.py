"""A campaign's rows as JSON Lines, JSON or CSV."""

import csv
import json
from collections.abc import Callable, Iterable
from typing import Any, TextIO

import msgspec

from faultscope.campaign.store.reading import FORMULA_STARTS
from faultscope.campaign.store.rows import TrialRow, flattened
from faultscope.report.text import printable

FORMATS = ("jsonl", "csv", "json")


def write_rows(rows: Callable[[], Iterable[msgspec.Struct]], out: TextIO, *, format: str) -> None:
    """Write rows in a format.

    `rows` starts them afresh, since CSV needs a first pass to learn its columns.
    """
    if format == "csv":
        names = dict.fromkeys(name for row in rows() for name in _columns(row))
        names = names or dict.fromkeys(name for name in TrialRow.__struct_fields__ if name != "metrics")
        writer = csv.writer(out, lineterminator="\n")
        writer.writerow(map(spreadsheet_text, names))
        for columns in map(_columns, rows()):
            writer.writerow(_cell(name, columns.get(name)) for name in names)
    elif format == "jsonl":
        out.writelines(f"{_json(row)}\n" for row in rows())
    else:
        numbered = enumerate(rows())
        out.write("[")
        out.writelines(f"{',' if index else ''}\n{_json(row)}" for index, row in numbered)
        out.write("\n]\n")


def _columns(row: msgspec.Struct) -> dict[str, Any]:
    return flattened(row) if isinstance(row, TrialRow) else dict(msgspec.to_builtins(row))


def _json(value: object) -> str:
    text = msgspec.json.encode(value).decode()
    return text if text.isascii() else json.dumps(json.loads(text), separators=(",", ":"))


def _cell(column: str, value: Any) -> Any:
    """A value as a CSV file holds it.

    A metric's text is written as JSON, so that it reads back whole, and a spreadsheet sees no formula.
    """
    if value is None:
        return None
    if isinstance(value, dict) or column.startswith("metrics."):
        return _json(value).replace(";", "\\u003b")
    if isinstance(value, str):
        return spreadsheet_text(value)
    if isinstance(value, list | tuple):
        return spreadsheet_text(" ".join(map(str, value)))
    return str(value).lower() if isinstance(value, bool) else value


def spreadsheet_text(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run, after a separator too."""
    parts = printable(text).split(";")
    return ";".join(f"'{p}" if p.lstrip(' "').startswith(tuple(FORMULA_STARTS)) else p for p in parts)
