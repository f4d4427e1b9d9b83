"""Reading exported rows back, in any of the formats that `campaign export` writes."""

import csv
import gzip
import io
import json
import lzma
import re
import sys
import zlib
from collections.abc import Callable
from typing import Any

import msgspec
import webencodings

from faultscope.arguments import checked
from faultscope.campaign.rows import ROWS_VERSION, TrialRow, nested
from faultscope.errors import InputError
from faultscope.files import StrPath, expanded

FORMULA_STARTS = "=+-@\uff1d\uff0b\uff0d\uff20"
"""In CSV, text that starts with one of these gets an apostrophe."""

_UNPACKERS: dict[str, Callable[[bytes], bytes]] = {".gz": gzip.decompress, ".xz": lzma.decompress}
_GUARD = re.compile(rf"""(^|;)'(?=[ "]*[{re.escape(FORMULA_STARTS)}])""")
_VERSION_1_DEFENCES = ("check_tensors", "max_exponent", "check", "seal")


@checked
def read_rows(path: StrPath) -> list[TrialRow]:
    """The rows of an export as JSON Lines, JSON or CSV, which may be compressed as `.gz` or `.xz`."""
    file = expanded(path)
    try:
        data = _UNPACKERS.get(file.suffix.lower(), bytes)(file.read_bytes())
        if data.startswith(b"SQLite format"):
            raise InputError(f"{path} is a results file. `campaign_export` gives its rows.")
        rows = _rows(webencodings.decode(data, "utf-8", errors="strict")[0].strip())
    except (OSError, EOFError, ValueError, RecursionError, zlib.error, lzma.LZMAError, csv.Error) as error:
        raise InputError(f"{path} can't be read as the output of `campaign export`: {error}.") from error
    if any(row.version > ROWS_VERSION for row in rows):
        raise InputError(f"{path} was exported by a later faultscope. Upgrade this one.")
    return rows


def _rows(text: str) -> list[TrialRow]:
    if text.startswith("["):
        return msgspec.json.decode(text, type=list[TrialRow])
    if text.startswith("{") or not text:
        return msgspec.json.Decoder(TrialRow).decode_lines(text)
    # A dense fault's bits are one long cell.
    csv.field_size_limit(sys.maxsize)
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, strict=True)
    names = [name.strip() for name in next(reader)]
    if "trial_id" not in names:
        raise ValueError("its first line doesn't name the column trial_id")
    rows = []
    for cells in reader:
        if any(cells):
            try:
                rows.append(_csv_row(names, cells))
            except ValueError as error:
                raise ValueError(f"line {reader.line_num}: {error}") from None
    if "version" not in names and any(row.alarms for row in rows):
        # Version 1 lists only the defences that fired.
        silent = dict.fromkeys(_VERSION_1_DEFENCES, False)
        rows = [msgspec.structs.replace(row, alarms=silent | row.alarms) for row in rows]
    return rows


def _csv_row(names: list[str], cells: list[str]) -> TrialRow:
    if len(cells) != len(names):
        raise ValueError(f"it has {len(cells)} cells, and the first line {len(names)}")
    row = nested({name: _value(name, cell) for name, cell in zip(names, cells, strict=True)})
    return msgspec.convert(row | {"bits": (row.get("bits") or "").split()}, TrialRow, strict=False)


def _value(column: str, cell: str) -> Any:
    if not cell:
        return None
    if column.startswith("metrics.") or column in ("running_fault", "value_before", "value_after"):
        return json.loads(cell.lower() if cell in ("TRUE", "FALSE") else cell)
    return _GUARD.sub(r"\1", cell)
