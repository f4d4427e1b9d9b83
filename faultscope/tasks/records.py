"""From a task file's text to records of named values, whichever format it has."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from faultscope.base.csv_text import LineError, csv_records
from faultscope.tasks.columns import Record, is_header

_HELLASWAG_LINES = 6
# A spreadsheet may put a title, or `sep=;`, above the header.
_HEADER_LINES = 20
_DELIMITERS = ",;\t"
# The keys under which a JSON document keeps its items: SQuAD's, BIG-bench's and the hub's.
_NESTS = ("data", "paragraphs", "qas", "examples", "questions", "items", "tasks", "rows", "row")
_JSON_MARKS = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|[{}\n]')


def records_of(text: str) -> Iterator[Record]:
    filled = [(number, line) for number, line in enumerate(text.split("\n"), 1) if line.strip()]
    if len(filled) > 1 and re.fullmatch(r"\s*\d\s*", filled[1][1]):
        return _hellaswag(filled)
    if re.match(r"\s*(\{|\[\s*[]{])", text):
        return _json(text)
    return _table(text, filled) if filled else iter(())


def _hellaswag(lines: list[tuple[int, str]]) -> Iterator[Record]:
    for start in range(0, len(lines), _HELLASWAG_LINES):
        (line, context), *others = lines[start : start + _HELLASWAG_LINES]
        if len(others) < _HELLASWAG_LINES - 1 or not re.fullmatch(r"\s*[0-3]\s*", others[0][1]):
            raise LineError(
                line,
                "a HellaSwag item has six lines: its context, the right ending's number from 0 to 3, "
                "and four endings. This one doesn't.",
            )
        endings = [f" {ending}" for _, ending in others[1:]]
        yield Record(line, [("prompt", context), ("choices", endings), ("answer", int(others[0][1]))])


class _Object(dict[str, Any]):
    """A JSON object that knows the line on which it begins."""

    line: int


def _json(text: str) -> Iterator[Record]:
    """One document, or one after another as in JSON Lines."""
    lines = _object_lines(text)

    def located(pairs: list[tuple[str, Any]]) -> _Object:
        found = _Object(pairs)
        found.line = next(lines)
        return found

    decoder, blank = json.JSONDecoder(object_pairs_hook=located), re.compile(r"\s*")
    start, end, line = 0, 0, 1
    while (gap := blank.match(text, end)) and gap.end() < len(text):
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            document, end = decoder.raw_decode(text, start)
            yield from _nested_records(document, line, {})
        except json.JSONDecodeError as error:
            raise LineError(line, f"this is not JSON ({error.msg}, by line {error.lineno:,}).") from None
        except (ValueError, RecursionError):
            raise LineError(line, "this is not JSON (too deep or too long).") from None


def _object_lines(text: str) -> Iterator[int]:
    """The line on which each object begins, in the order in which they end."""
    line, begun = 1, []
    for mark in _JSON_MARKS.finditer(text):
        if mark[0] == "\n":
            line += 1
        elif mark[0] == "{":
            begun.append(line)
        elif mark[0] == "}":
            yield begun.pop()


def _nested_records(value: Any, line: int, above: dict[str, Any]) -> Iterator[Record]:
    """The items in a JSON value. Each inherits the passage of an object that holds it."""
    if isinstance(value, list):
        for item in value:
            yield from _nested_records(item, line, above)
    elif not isinstance(value, _Object):
        raise LineError(line, f"a task is a JSON object, not {json.dumps(value)[:60]}.")
    elif not is_header(value) and (nest := next(filter(value.get, _NESTS), None)):
        passages = {key: value[key] for key in ("context", "passage", "article") if key in value}
        yield from _nested_records(value[nest], value.line, above | passages)
    elif value and all(isinstance(column, dict) for column in value.values()):
        # pandas writes an object for each column.
        for index in next(iter(value.values())):
            yield Record(value.line, [(name, column.get(index)) for name, column in value.items()])
    else:
        yield Record(value.line, list((above | value).items()))


def _table(text: str, filled: list[tuple[int, str]]) -> Iterator[Record]:
    n_skipped, delimiter, header = _find_header(text, filled)
    for line, cells in csv_records("\n" * n_skipped + _after_lines(text, n_skipped), delimiter):
        if any(cell.strip() for cell in cells[len(header) :]):
            raise LineError(
                line,
                f"it has {len(cells)} cells and the header has {len(header)}. "
                f"Put quotes around text that holds {delimiter!r}.",
            )
        if any(cell.strip() for cell in cells) and cells != header:
            yield Record(line, list(zip(header, map(str.strip, cells), strict=False)), in_table=True)


def _after_lines(text: str, n_lines: int) -> str:
    return "".join(text.split("\n", n_lines)[n_lines:])


def _find_header(text: str, filled: list[tuple[int, str]]) -> tuple[int, str, list[str]]:
    """How many lines come before the data, the delimiter, and the columns' names."""
    first, beginning = filled[0]
    for delimiter in _DELIMITERS:
        cells = _first_cells(_after_lines(text, first - 1), delimiter)
        if _is_mmlu_item(cells):
            return 0, delimiter, ["question", "A", "B", "C", "D", "answer"]
    for (number, line), delimiter in itertools.product(filled[:_HEADER_LINES], _DELIMITERS):
        cells = _first_cells(line, delimiter)
        if is_header(cells):
            return number, delimiter, cells
        if len(cells) == 5 and "_" in cells[1] and cells[4].strip() in ("1", "2"):
            return number - 1, delimiter, ["index", "sentence", "option1", "option2", "answer"]
    raise LineError(
        first,
        "no header names the columns `prompt` and `answer`, and the file is not JSON, MMLU, HellaSwag or "
        f"WinoGrande either. It starts with {beginning[:60]!r}.",
    )


def _is_mmlu_item(cells: list[str]) -> bool:
    """Whether they are a question, four choices and a letter, and neither a header nor led by an id."""
    if len(cells) != 6 or cells[5].strip() not in ("A", "B", "C", "D"):
        return False
    is_id = re.fullmatch(r"[\w-]*\d", cells[0], re.ASCII)
    return not is_id and [cell.strip() for cell in cells[3:]] != ["B", "C", "D"]


def _first_cells(text: str, delimiter: str) -> list[str]:
    try:
        return next(csv_records(text, delimiter))[1]
    except LineError:
        return []
