"""A campaign's rows as JSON Lines, JSON or CSV."""

import csv
import json
from collections.abc import Iterable
from typing import Any, TextIO

import msgspec

from faultscope.campaign import TrialRow
from faultscope.report.text import printable

FORMATS = ("jsonl", "csv", "json")

_FORMULA_STARTS = tuple("=+-@\uff1d\uff0b\uff0d\uff20")


def write_rows(rows: Iterable[TrialRow], out: TextIO, *, format: str) -> None:
    if format == "csv":
        writer = csv.writer(out, lineterminator="\n")
        writer.writerow(TrialRow.__struct_fields__)
        writer.writerows(map(_cell, msgspec.structs.astuple(row)) for row in rows)
    elif format == "jsonl":
        out.writelines(f"{_json(row)}\n" for row in rows)
    else:
        out.write("[")
        out.writelines(f"{',' if index else ''}\n{_json(row)}" for index, row in enumerate(rows))
        out.write("\n]\n")


def _json(row: TrialRow) -> str:
    text = msgspec.json.encode(row).decode()
    return text if text.isascii() else json.dumps(json.loads(text), separators=(",", ":"))


def _cell(value: Any) -> Any:
    """Lists are spaced. Text that a spreadsheet would run gets an apostrophe, after a separator too."""
    if isinstance(value, str):
        first, *rest = printable(value).split(";")
        return ";".join(f"'{p}" if p.lstrip(' "').startswith(_FORMULA_STARTS) else p for p in (first, *rest))
    if isinstance(value, list):
        return " ".join(map(str, value))
    if isinstance(value, dict):
        return " ".join(name for name, alarm in value.items() if alarm)
    return str(value).lower() if isinstance(value, bool) else value
