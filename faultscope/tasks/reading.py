"""From a task file to its tasks. What one row leaves open, such as what a 2 means, the whole file decides."""

import itertools
import json
import re
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from faultscope.base.csv_text import LineError
from faultscope.base.errors import InputError, option
from faultscope.base.files import StrPath, read_text
from faultscope.base.progress import log
from faultscope.tasks.built_in import built_in_tasks
from faultscope.tasks.cells import unpacked
from faultscope.tasks.columns import Row, row_of
from faultscope.tasks.items import DEFAULT_ANSWER_TOKENS, ChoiceTask, PromptTask, Task, TaskSet, final_number
from faultscope.tasks.records import records_of

DEFAULT = "default"
"""In place of a file's name, the built-in tasks."""
MAX_TASKS = 100_000
MAX_CHOICES = 26
MAX_ANSWER_TOKENS = 1 << 10

_WORKED_ANSWER_TOKENS = 256
_BINARY_FORMATS = (".parquet", ".arrow", ".xlsx", ".ods", ".gz", ".zip")
# Five words and the end of a sentence, or twenty words; or a sentence in a script without spaces.
_PROSE = re.compile(r"(\S+\s+){4}.*[.!?]|(\S+\s+){20}|.{10,}\N{IDEOGRAPHIC FULL STOP}", re.DOTALL)

AnswerReader = Callable[[Row, list[str]], int | None]
"""One way to take an answer as the index of a choice."""


def optional_tasks(source: StrPath | None, *, chat: bool) -> TaskSet | None:
    if chat and source is None:
        raise InputError(f"{option('chat')} is a way to put {option('tasks')}, so give those too.")
    return None if source is None else load_tasks(source, chat=chat)


def load_tasks(source: StrPath, *, chat: bool = False) -> TaskSet:
    if source == DEFAULT:
        return TaskSet("the built-in tasks", built_in_tasks(), chat)
    if Path(source).suffix.lower() in _BINARY_FORMATS:
        raise InputError(f"{source} is no text file. Export or unpack it as JSON Lines or CSV.")
    try:
        rows = list(map(row_of, itertools.islice(records_of(read_text(source)), MAX_TASKS + 1)))
        if not 1 <= len(rows) <= MAX_TASKS:
            found = f"more than {MAX_TASKS:,} tasks, which is the limit" if rows else "no task"
            raise InputError(f"{source} holds {found}.")
        items = _tasks(rows)
    except LineError as error:
        raise InputError(f"{source}, {error}") from None
    if chat and any(isinstance(item, ChoiceTask) and item.rest is not None for item in items):
        raise InputError(f"{source} has sentences with a gap, which are no questions. Omit {option('chat')}.")
    if n_unlabelled := len(rows) - len(items):
        log.info("%s: left out %d of %d rows, which have no answer", source, n_unlabelled, len(rows))
    return TaskSet(Path(source).name, items, chat, n_unlabelled)


def _tasks(rows: list[Row]) -> tuple[Task, ...]:
    labelled = [row for row in rows if not _is_unlabelled(row)]
    if not labelled or (len(rows) > 1 and all(str(row.answer) == "-1" for row in rows)):
        raise LineError(
            rows[0].line,
            "its answer is -1 or empty, as is every other. The labels of a test split are often withheld "
            "like this, so give the validation split.",
        )
    _require_no_lost_passage(labelled)
    labelled = _with_yes_and_no(labelled)
    reading = _reading_of_answers(
        [row for row in labelled if row.choices is not None and row.right_index is None]
    )
    return tuple(_open_task(row) if row.choices is None else _choice_task(row, reading) for row in labelled)


def _is_unlabelled(row: Row) -> bool:
    """Whether a row has no answer, which data sets mark with a label of -1 or an empty list."""
    if str(row.answer) not in ("-1", "-1.0"):
        return row.choices is None and _open_answers(row.answer) == []
    return row.answer_column == "label" if row.choices is None else _by_text(row, _choices(row)) is None


def _require_no_lost_passage(rows: list[Row]) -> None:
    """Refuse a column of prose with an unknown name, which could be the passage or give the answer away."""
    with_prose = Counter(
        name
        for row in rows
        for name, value in row.unknown.items()
        if _is_prose(text := _flattened(value)) and text.casefold() not in _prompt(row).casefold()
    )
    for name, count in with_prose.items():
        if count > len(rows) / 2:
            raise LineError(
                next(row.line for row in rows if name in row.unknown),
                f"the column {name!r} holds prose, which may be what the questions are about. "
                "If so, call it `passage`. If not, call it `notes` or remove it.",
            )


def _is_prose(value: Any) -> bool:
    return isinstance(value, str) and bool(_PROSE.match(value))


def _with_yes_and_no(rows: list[Row]) -> list[Row]:
    """Give the choices no and yes to questions whose answers are all true or false, as BoolQ's are."""
    open_rows = [row for row in rows if row.choices is None]
    if all(_truth(row) is not None for row in open_rows):
        return [_as_yes_or_no(row) if row.choices is None else row for row in rows]
    if all(row.answer_column == "label" and re.fullmatch(r"\d", str(row.answer)) for row in open_rows):
        raise LineError(
            open_rows[0].line,
            "its `label` is the number of a class, and the file doesn't name the classes. "
            "List them as `choices`, or call the column `answer` if the number itself is to be said.",
        )
    return rows


def _truth(row: Row) -> bool | None:
    if isinstance(row.answer, bool):
        return row.answer
    if row.parts.keys() == {"passage", "question"}:
        return {"0": False, "1": True, "false": False, "true": True}.get(str(row.answer).lower())
    # A `prompt` is the user's own wording, which may well ask for the word "true".
    spelled = row.in_table and "prompt" not in row.parts
    return {"false": False, "true": True}.get(str(row.answer).lower()) if spelled else None


def _as_yes_or_no(row: Row) -> Row:
    parts = dict(row.parts)
    if isinstance(question := parts.get("question"), str) and question[-1].isalnum():
        parts["question"] = f"{question}?"
    return row._replace(parts=parts, choices=["no", "yes"], right_index=int(bool(_truth(row))))


def _prompt(row: Row) -> str:
    """The passage and the question, a line each. A part that the column `prompt` holds is not repeated."""
    if not row.parts:
        raise LineError(row.line, "it has no `prompt` or `question`.")
    texts = {name: _text(row, _flattened(value), "prompt") for name, value in row.parts.items()}
    whole = texts.get("prompt", "")
    return "\n".join(dict.fromkeys(t for name, t in texts.items() if name == "prompt" or t not in whole))


def _flattened(passage: Any) -> Any:
    """Join a passage that comes as lists of sentences or paragraphs."""
    if isinstance(passage, dict):
        passage = passage.get("sentences", passage.get("contexts", passage))
    if not isinstance(passage, list):
        return passage
    pieces = list(map(_flattened, passage))
    return " ".join(map(str.strip, pieces)) if all(isinstance(each, str) for each in pieces) else passage


def _open_task(row: Row) -> PromptTask:
    prompt = _prompt(row)
    if row.answer is None:
        raise LineError(row.line, "it has no `answer`.")
    answers = tuple(dict.fromkeys(_text(row, answer, "answer") for answer in _open_answers(row.answer)))
    if re.search(r"(^|\s)####[^\n]*$", answers[0]) and (number := final_number(answers[0])):
        n_tokens = _max_tokens(row, _WORKED_ANSWER_TOKENS)
        return PromptTask(line=row.line, prompt=prompt, answers=(number,), max_tokens=n_tokens, worked=True)
    n_tokens = _max_tokens(row, DEFAULT_ANSWER_TOKENS)
    return PromptTask(line=row.line, prompt=prompt, answers=answers, max_tokens=n_tokens)


def _open_answers(answer: Any) -> list[Any]:
    """Every accepted answer, from a list or from the objects of SQuAD, DROP and TriviaQA."""
    match unpacked(answer):
        case {"text": list(texts)} | {"spans": list(texts)}:
            return texts
        case {"value": str(text), "aliases": list(aliases)}:
            return [text, *aliases]
        case list(items) if not isinstance(answer, str) or all(isinstance(i, str | dict) for i in items):
            return [item.get("text") if isinstance(item, dict) else item for item in items]
    # A column of numbers may write 18 as 18.0.
    whole = re.fullmatch(r"(-?\d+)\.0", str(answer))
    return [answer, whole[1]] if whole else [answer]


def _choice_task(row: Row, reading: AnswerReader) -> ChoiceTask:
    prompt, choices = _prompt(row), _choices(row)
    if row.answer is None and row.right_index is None:
        raise LineError(row.line, "it has no `answer` or `label` that marks one choice as right.")
    answer = reading(row, choices) if row.right_index is None else row.right_index
    if answer is None:
        raise LineError(
            row.line,
            f"the answer {row.answer!r} names none of its {len(choices)} choices, or could name two. "
            "Throughout the file, give the right choice's text, its letter, or its number from 0.",
        )
    if not _has_gap(row):
        return ChoiceTask(line=row.line, prompt=prompt, choices=tuple(choices), answer=answer)
    _, gap, rest = str(row.parts["sentence"]).partition("_")
    if not gap:
        raise LineError(row.line, "its sentence has no _ for the choices to fill.")
    before = prompt.removesuffix(gap + rest)
    return ChoiceTask(line=row.line, prompt=before, choices=tuple(choices), answer=answer, rest=rest)


def _has_gap(row: Row) -> bool:
    """Whether it is WinoGrande's: a sentence that no question follows."""
    return list(row.parts)[-1:] == ["sentence"]


def _text(row: Row, value: Any, name: str) -> str:
    if not isinstance(value, str | int | float) or not str(value).strip():
        raise LineError(row.line, f"its {name} must be some text, not {json.dumps(value)[:60]}.")
    if re.search("[\ud800-\udfff]", str(value)):
        raise LineError(row.line, f"its {name} holds half of a surrogate pair, which is no character.")
    return str(value)


def _choices(row: Row) -> list[str]:
    """An item's choices. In one cell of a table, they are a list or are separated by |."""
    given = [part.strip() for part in row.choices.split("|")] if isinstance(row.choices, str) else row.choices
    if not isinstance(given, list) or not 2 <= len(given) <= MAX_CHOICES:
        raise LineError(
            row.line, f'its choices must be 2 to {MAX_CHOICES} texts, such as ["yes", "no"] or yes|no.'
        )
    return [_text(row, choice, "choice") for choice in given]


def _max_tokens(row: Row, default: int) -> int:
    count = default if row.max_tokens is None else _whole_number(row.max_tokens)
    if count is None or not 1 <= count <= MAX_ANSWER_TOKENS:
        raise LineError(
            row.line, f"max_tokens must be from 1 to {MAX_ANSWER_TOKENS:,}, not {row.max_tokens!r}."
        )
    return count


def _whole_number(value: Any) -> int | None:
    """Read a whole number, which a spreadsheet may write as 2.0 or 2,00."""
    match = re.fullmatch(r"(\d{1,9})(?:[.,]0{1,2})?", str(value).strip(), re.ASCII)
    return int(match[1]) if match else None


def _reading_of_answers(rows: Sequence[Row]) -> AnswerReader:
    """Decide how to read answers such as 2: as a choice's text, or as its number from 0 or from 1."""
    with_choices = [(row, _choices(row)) for row in rows]
    has_zero = any(_whole_number(row.answer) == 0 for row in rows)
    reaches_count = any(_whole_number(row.answer) == len(choices) for row, choices in with_choices)

    def by_number(row: Row, choices: list[str]) -> int | None:
        number = _whole_number(row.answer)
        first = int(_has_gap(row) or (not has_zero and (reaches_count or row.first_number)))
        return number - first if number is not None and 0 <= number - first < len(choices) else None

    def by_any(row: Row, choices: list[str]) -> int | None:
        named = {reading(row, choices) for reading in readings} - {None}
        return named.pop() if len(named) == 1 else None

    readings = (_by_text, _by_letter, by_number)
    fitting = (each for each in readings if all(each(*pair) is not None for pair in with_choices))
    return next(fitting, by_any)


def _by_text(row: Row, choices: list[str]) -> int | None:
    answer = _only_answer(row)
    # A JSON number among choices that are JSON strings is an index.
    if not isinstance(answer, str) and not any(type(each) is type(answer) for each in row.choices):
        return None
    for simplified in (str.strip, lambda text: text.strip().casefold()):
        texts = list(map(simplified, choices))
        if simplified(str(answer)) in texts:
            return texts.index(simplified(str(answer)))
    return None


def _by_letter(row: Row, choices: list[str]) -> int | None:
    """The choice that a letter names. B may be written (B), B) or B."""
    match = re.fullmatch(r"\(?([a-z])[).]?", str(_only_answer(row)).strip().lower())
    index = ord(match[1]) - ord("a") if match else len(choices)
    return index if index < len(choices) else None


def _only_answer(row: Row) -> Any:
    """Unwrap an answer that is a list of one."""
    listed = unpacked(row.answer)
    wrapped = isinstance(listed, list) and len(listed) == 1 and row.answer not in _choices(row)
    return listed[0] if wrapped else row.answer
