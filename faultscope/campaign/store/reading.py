"""Reading exported rows back, in any of the formats that `campaign export` writes."""

import gzip
import json
import lzma
import re
import zlib
from collections.abc import Callable
from typing import Any

import msgspec

from faultscope.base.arguments import checked
from faultscope.base.csv_text import LineError, csv_records
from faultscope.base.errors import InputError
from faultscope.base.files import StrPath, decoded_text, expanded
from faultscope.campaign.store.rows import ROWS_VERSION, TrialRow, nested
from faultscope.engine.metrics import generation

FORMULA_STARTS = "=+-@\uff1d\uff0b\uff0d\uff20"
"""In CSV, text that starts with one of these gets an apostrophe."""

_UNPACKERS: dict[str, Callable[[bytes], bytes]] = {".gz": gzip.decompress, ".xz": lzma.decompress}
_GUARD = re.compile(rf"""(^|;)'(?=[ "]*[{re.escape(FORMULA_STARTS)}])""")
_VERSION_1_DEFENCES = ("check_tensors", "max_exponent", "check", "seal")
_FRACTIONS = ("weight", "ppl_ratio", "kl_mean", "nll", "clean_nll", "floor_kl", "value_before", "value_after")
_LARGE_COUNTS = ("trial_id", "bits", "site", "block", "population", "seed")
_FLAGS = ("in_head", "identical", "flat", "retokenized", "empty", "loops")
# A spreadsheet writes them in its user's language.
_TRUTH_WORDS = {
    **dict.fromkeys(("true", "wahr", "vrai", "verdadero", "verdadeiro", "vero", "waar", "prawda"), True),
    **dict.fromkeys(("false", "falsch", "faux", "falso", "onwaar", "fałsz"), False),
}


@checked
def read_rows(path: StrPath) -> list[TrialRow]:
    """The rows of an export as JSON Lines, JSON or CSV, which may be compressed as `.gz` or `.xz`."""
    file = expanded(path)
    try:
        data = _UNPACKERS.get(file.suffix.lower(), bytes)(file.read_bytes())
        if data.startswith(b"SQLite format"):
            raise InputError(f"{path} is a results file. `campaign_export` gives its rows.")
        rows = _rows(decoded_text(data, path).lstrip())
    except (OSError, EOFError, ValueError, LineError, RecursionError, zlib.error, lzma.LZMAError) as error:
        raise InputError(
            f"{path} can't be read as the output of `campaign export`: {str(error).rstrip('.')}."
        ) from error
    if any(row.version > ROWS_VERSION for row in rows):
        raise InputError(f"{path} was exported by a later faultscope. Upgrade this one.")
    return rows


def _rows(text: str) -> list[TrialRow]:
    if text.startswith("["):
        return list(map(_row, msgspec.json.decode(text, type=list[dict[str, Any]])))
    if text.startswith("{") or not text:
        return list(map(_row, msgspec.json.Decoder(dict[str, Any]).decode_lines(text)))
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    records = csv_records(text, delimiter)
    names = [name.strip() for name in next(records)[1]]
    if "trial_id" not in names:
        raise ValueError("its first line doesn't name the column trial_id")
    rows = []
    for line, cells in records:
        if any(cell.strip() for cell in cells):
            try:
                rows.append(_csv_row(names, cells))
            except ValueError as error:
                raise LineError(line, str(error)) from None
    if "version" not in names and any(row.alarms for row in rows):
        # Version 1 lists only the defences that fired.
        silent = dict.fromkeys(_VERSION_1_DEFENCES, False)
        rows = [msgspec.structs.replace(row, alarms=silent | row.alarms) for row in rows]
    return rows


def _csv_row(names: list[str], cells: list[str]) -> TrialRow:
    if len(cells) != len(names):
        raise ValueError(f"it has {len(cells)} cells, and the first line {len(names)}")
    columns = dict(zip(names, cells, strict=True))
    # This number is never whole, so it shows the decimal mark that a spreadsheet has written.
    decimal_comma = "," in columns.get("clean_nll", "")
    row = nested({name: _value(name, cell, decimal_comma) for name, cell in columns.items()})
    return _row(row | {"bits": (row.get("bits") or "").split()}, strict=False)


def _row(fields: dict[str, Any], *, strict: bool = True) -> TrialRow:
    """Check a row's fields. Version 1 has no metrics, and three of generation's readings as columns."""
    if "version" not in fields and fields.get("empty") is not None:
        at = msgspec.convert(fields.get("diverged_at"), int | None, strict=strict)
        readings = {
            "diverged": at is not None,
            "diverged_at": at,
            "empty": fields["empty"],
            "loops": fields.get("loops"),
        }
        fields = fields | {"metrics": {generation.NAME: readings}}
    return msgspec.convert(fields, TrialRow, strict=strict)


def _value(column: str, cell: str, decimal_comma: bool) -> Any:
    if not cell:
        return None
    is_reading = column.startswith("metrics.")
    if (is_reading or column.startswith("alarms.") or column in _FLAGS) and cell.lower() in _TRUTH_WORDS:
        return _TRUTH_WORDS[cell.lower()]
    if column in _LARGE_COUNTS and "E+" in cell.upper():
        raise ValueError(f"a spreadsheet has rounded the {column} to {cell}. Export the rows again")
    if decimal_comma and (is_reading or column in _FRACTIONS) and not cell.startswith(('"', "[")):
        cell = cell.replace(",", ".")
    if is_reading or column in ("running_fault", "value_before", "value_after"):
        return json.loads(cell)
    return _GUARD.sub(r"\1", cell)
