"""From a task file's text to rows of named values, whichever format it has."""

import csv
import io
import itertools
import json
import re
import string
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from faultscope.errors import InputError

_SPELLINGS = {
    "prompt": ("prompt", "question", "context", "ctx", "query", "input"),
    "sentence": ("sentence",),
    "choices": ("choices", "options", "endings"),
    "answer": ("answer", "answers", "expected", "expectedanswer", "label", "gold", "target"),
    "max_tokens": ("maxtokens",),
}
_KNOWN_NAMES = frozenset().union(*_SPELLINGS.values())
_ONE_CHOICE = re.compile(r"(?:choice|option|ending|answer)([0-9]{1,2}|[a-z])|([a-z])")
_HELLASWAG_LINES = 6
# A spreadsheet may put a title, or `sep=;`, above the header.
_HEADER_LINES = 20
_DELIMITERS = ",;\t"


class Row(NamedTuple):
    line: int
    values: dict[str, Any]
    """By the names of `_SPELLINGS`. Choices from columns of their own are gathered under `choices`."""
    numbered_from_1: bool = False
    """The choices have columns of their own, and the first is called 1."""


class LineError(InputError):
    def __init__(self, line: int, problem: str) -> None:
        super().__init__(f"line {line:,}: {problem}")


def rows_of(text: str) -> Iterator[Row]:
    lines = text.split("\n")
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if len(filled) > 1 and re.fullmatch(r"\s*\d\s*", filled[1][1]):
        return _hellaswag(filled)
    if filled and filled[0][1].lstrip().startswith(("{", "[")):
        return _json_lines(filled)
    return _table(lines) if filled else iter(())


def _hellaswag(lines: list[tuple[int, str]]) -> Iterator[Row]:
    for start in range(0, len(lines), _HELLASWAG_LINES):
        (line, context), *others = lines[start : start + _HELLASWAG_LINES]
        if len(others) < _HELLASWAG_LINES - 1 or not re.fullmatch(r"\s*[0-3]\s*", others[0][1]):
            raise LineError(
                line,
                "a HellaSwag item has six lines: its context, the right ending's number from 0 to 3, "
                "and four endings. This one doesn't.",
            )
        endings = [f" {ending}" for _, ending in others[1:]]
        yield Row(line, {"prompt": context, "choices": endings, "answer": int(others[0][1])})


def _json_lines(lines: list[tuple[int, str]]) -> Iterator[Row]:
    for line, text in lines:
        try:
            found = json.loads(text)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", "too deep or too long")
            raise LineError(line, f"this is not JSON ({reason}). Write one whole object a line.") from None
        if not isinstance(found, dict):
            raise LineError(
                line, "this is no JSON object. Write one object a line, with no list around them."
            )
        yield _named(line, found.items())


def _table(lines: list[str]) -> Iterator[Row]:
    start, delimiter, header = _find_header(lines)
    reader = csv.reader(io.StringIO("\n".join(lines[start:])), delimiter=delimiter, strict=True)
    line = start + 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise LineError(
                    line,
                    f"it has {len(cells)} cells and the header has {len(header)}. "
                    f"Put quotes around text that holds {delimiter!r}.",
                )
            if any(cell.strip() for cell in cells) and cells != header:
                row = _named(line, ((name, cell.strip()) for name, cell in zip(header, cells, strict=False)))
                if "answer" in row.values and "choices" not in row.values:
                    row.values["answer"] = _answers_in(row.values["answer"])
                yield row
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise LineError(line, f"this is not CSV ({error}). Check its quotes and its length.") from None


def _answers_in(cell: str) -> list[str]:
    """A cell holds one answer, or a JSON list of texts."""
    try:
        return msgspec.json.decode(cell, type=list[str])
    except msgspec.DecodeError:
        return [cell]


def _find_header(lines: list[str]) -> tuple[int, str, list[str]]:
    """The index of the first line of data, the delimiter, and the columns' names."""
    for index, line in enumerate(lines[:_HEADER_LINES]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter), [])
            names = set(map(_simplified, cells))
            asks = names & {*_SPELLINGS["prompt"], *_SPELLINGS["sentence"]}
            if asks and names & set(_SPELLINGS["answer"]):
                return index + 1, delimiter, cells
            if len(cells) == 5 and "_" in cells[1] and cells[4].strip() in ("1", "2"):
                return index, delimiter, ["index", "sentence", "option1", "option2", "answer"]
    first = next(number for number, line in enumerate(lines, 1) if line.strip())
    raise LineError(
        first,
        "no header names the columns `prompt` and `answer`, and the file is not JSON Lines, HellaSwag or "
        f"WinoGrande either. It starts with {lines[first - 1][:60]!r}.",
    )


def _simplified(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


def _named(line: int, pairs: Iterable[tuple[str, Any]]) -> Row:
    given: dict[str, Any] = {}
    columns: dict[str, Any] = {}
    for name, value in pairs:
        simple = _simplified(name)
        if simple not in _KNOWN_NAMES and (match := _ONE_CHOICE.fullmatch(simple)):
            label = match[1] or match[2]
            label = str(int(label)) if label.isdigit() else label
            if label in columns:
                raise LineError(line, f"it has two values for choice {label.upper()}. Keep one.")
            columns[label] = value
        elif simple in given and simple in _KNOWN_NAMES:
            raise LineError(line, f"it has two values called {name!r}. Keep one.")
        elif value not in (None, ""):
            given[simple] = value
    values = {}
    for name, spellings in _SPELLINGS.items():
        found = [spelling for spelling in spellings if spelling in given]
        if len(found) > 1:
            raise LineError(line, f"both `{found[0]}` and `{found[1]}` could be its {name}. Keep one.")
        if found:
            values[name] = given[found[0]]
    labels = _choice_labels(line, columns)
    choices = [columns[label] for label in labels]
    while choices and choices[-1] in (None, ""):
        choices.pop()
    if choices:
        values.setdefault("choices", choices)
    return Row(line, values, numbered_from_1=labels[:1] == ["1"])


def _choice_labels(line: int, found: Collection[str]) -> list[str]:
    """0, 1, ... or 1, 2, ... or A, B, ... A letter far from those, such as an index `i`, is no choice."""
    numbers = sorted(int(label) for label in found if label.isdigit())
    if numbers:
        order = [str(number) for number in range(min(numbers[0], 1), numbers[-1] + 1)]
    else:
        order = list(string.ascii_lowercase)
    labels = list(itertools.takewhile(lambda label: label in found, order))
    left = order[len(labels) :]
    if len(left) > 1 and (numbers or left[1] in found):
        raise LineError(line, f"its choices leave out {left[0].upper()}. Name them without a gap.")
    return labels
