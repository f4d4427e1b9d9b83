"""What the columns of a task file mean, under the names and in the shapes that public data sets give them."""

import itertools
import re
import string
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from faultscope.base.csv_text import LineError
from faultscope.tasks.cells import unpacked

# Names are compared in lower case, with only their letters and digits.
_PASSAGE = re.compile(
    r".*(passage|context|paragraph|article)s?(text)?|ctx|story|premise|document|body|text|support|scenario"
    r"|para|background|situation|abstract|dialogue"
)
_QUESTIONS = (
    "instruction", "prompt", "question", "questionstem", "questiontext", "stem", "query", "problem",
    "goal", "startphrase", "input", "inputs",
)  # fmt: skip
_CHOICES = ("choices", "options", "endings", "mc1targets", "targetscores", "multiplechoicetargets")
_ONE_CHOICE = re.compile(r"(?:choice|option|ending|answer|mcanswer|op|sol)([0-9]{1,2}|[a-z])|([a-z])")
_WRONG_CHOICE = re.compile(r"(distractor|incorrectanswer|wronganswer)(s|\d{1,2})?")
# These say one thing, so a row may have only one of them.
_ANSWERS = ("answer", "answers", "expected", "expectedanswer", "label", "gold", "target")
# Data sets add these beside one another, the most exact first.
_OTHER_ANSWERS = (
    "answerkey", "bestanswer", "correctanswer", "correctanswers", "correctoption", "correctanswernum",
    "correct", "cop", "answerindex", "answeridx", "answernumber", "answersspans", "possibleanswers",
    "finaldecision", "targets",
)  # fmt: skip
# Prose that explains an answer or files an item, and is no part of the question.
_ASIDE = re.compile(
    r"expla|^exp$|rational|reason|solution|answer|^cot|comment|note|remark|feedback|title|subject"
    r"|categor|topic|meta|revis|valid|fact|equation|formula|decomposition"
)
_COPA_QUESTIONS = {"cause": "What was the cause?", "effect": "What was the effect?"}


class Record(NamedTuple):
    """An item as its file has it."""

    line: int
    pairs: list[tuple[str, Any]]
    in_table: bool = False
    """Every value is then a text."""


class Row(NamedTuple):
    """An item's parts, whatever its file calls them."""

    line: int
    parts: dict[str, Any]
    """What the prompt is made of, by column, the passage first."""
    choices: Any
    answer: Any
    answer_column: str | None
    right_index: int | None
    """Set where the row itself says which choice is right, so that nothing is left to infer."""
    first_number: int
    """What the choices count from, if the file's answers leave that open."""
    max_tokens: Any
    unknown: dict[str, Any]
    """The columns that are neither used nor known to be of no use."""
    in_table: bool


def is_header(names: Iterable[str]) -> bool:
    """Whether these columns have something to ask, and its answer."""
    simple = set(map(_simplified, names))
    asks = any(name in (*_QUESTIONS, "sentence") or _PASSAGE.fullmatch(name) for name in simple)
    return asks and bool(simple & {*_ANSWERS, *_OTHER_ANSWERS, "mc1targets", "targetscores"})


def row_of(record: Record) -> Row:
    line = record.line
    given, one_each, first_number = _sorted_columns(record)
    passages = [name for name in given if _PASSAGE.fullmatch(name)]
    parts = {name: given.pop(name) for name in (*passages, "sentence", *_QUESTIONS) if name in given}
    if "premise" in parts and isinstance(asked := parts.get("question"), str):
        parts["question"] = _COPA_QUESTIONS.get(asked, asked)
    _require_one(line, given, _CHOICES[:3], "choices")
    _require_one(line, given, _ANSWERS, "answer")
    answer_column = next((name for name in (*_ANSWERS, *_OTHER_ANSWERS) if name in given), None)
    answer = given.get(answer_column or "")
    choices = next((unpacked(given[name]) for name in _CHOICES if name in given), one_each or None)
    right_index = None
    if wrong := _wrong_choices(given):
        choices = choices or [*wrong, answer]
        right_index = len(wrong) if choices == [*wrong, answer] else None
    else:
        choices, right_index = _labelled(choices, answer)
    unknown = {name: value for name, value in given.items() if not _is_known(name)}
    return Row(
        line=line,
        parts=parts,
        choices=choices,
        answer=answer,
        answer_column=answer_column,
        right_index=right_index,
        first_number=first_number,
        max_tokens=given.get("maxtokens"),
        unknown=unknown,
        in_table=record.in_table,
    )


def _simplified(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _is_known(name: str) -> bool:
    return name in (*_CHOICES, *_ANSWERS, *_OTHER_ANSWERS) or bool(
        _WRONG_CHOICE.fullmatch(name) or _ASIDE.search(name)
    )


def _require_one(line: int, given: Collection[str], names: Iterable[str], meaning: str) -> None:
    found = [name for name in names if name in given]
    if len(found) > 1:
        raise LineError(line, f"both `{found[0]}` and `{found[1]}` could be its {meaning}. Keep one.")


def _sorted_columns(record: Record) -> tuple[dict[str, Any], list[Any], int]:
    """The filled columns by name; the choices that have a column each; and what those count from."""
    given: dict[str, Any] = {}
    by_label: dict[str, Any] = {}
    pairs = record.pairs
    # ARC's own files keep the choices inside the question.
    inner = next((value for name, value in pairs if name == "question" and isinstance(value, dict)), None)
    if inner:
        pairs = [*inner.items(), *(pair for pair in pairs if pair[0] != "question")]
    for name, value in pairs:
        simple = _simplified(name)
        if simple not in (*_CHOICES, *_ANSWERS) and (match := _ONE_CHOICE.fullmatch(simple)):
            label = match[1] or match[2]
            label = str(int(label)) if label.isdigit() else label
            if label in by_label:
                raise LineError(record.line, f"it has two values for choice {label.upper()}. Keep one.")
            by_label[label] = value
        elif simple in given and simple in (*_QUESTIONS, *_CHOICES, *_ANSWERS):
            raise LineError(record.line, f"it has two values called {name!r}. Keep one.")
        elif value not in (None, ""):
            given[simple] = value
    labels = _choice_labels(record.line, by_label)
    choices = [by_label[label] for label in labels]
    while choices and choices[-1] in (None, ""):
        choices.pop()
    if labels[:1] == ["1"]:
        # PIQA and COPA number their columns from 1, and yet their labels from 0.
        return given, choices, 0 if given.keys() & {"goal", "premise"} else 1
    is_social_iqa = labels == ["a", "b", "c"] and given.keys() >= {"context", "question", "label"}
    return given, choices, int(is_social_iqa)


def _choice_labels(line: int, found: Collection[str]) -> list[str]:
    """The labels of choices: 0, 1, ... or 1, 2, ... or A, B, ... A far letter, such as `i`, is none."""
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


def _wrong_choices(given: dict[str, Any]) -> list[Any]:
    """The wrong choices. SciQ and GPQA give each a column, and TruthfulQA a list, in CSV with semicolons."""
    wrong: list[Any] = []
    for name, value in given.items():
        if match := _WRONG_CHOICE.fullmatch(name):
            several = unpacked(value) if match[2] == "s" else [value]
            wrong += several if isinstance(several, list) else map(str.strip, str(several).split(";"))
    return [choice for choice in wrong if choice != ""]


def _labelled(choices: Any, answer: Any) -> tuple[Any, int | None]:
    """Choices that bring labels of their own, as plain texts, and the right one if those labels tell."""
    match choices:
        case {"text": list(texts), "label": list(labels)} | {"choices": list(texts), "labels": list(labels)}:
            pairs = list(zip(texts, labels, strict=False))
        case [{"text": _, "label": _}, *_] if all(isinstance(each, dict) for each in choices):
            pairs = [(each.get("text"), each.get("label")) for each in choices]
        case dict() if all(len(key) == 1 for key in choices) and answer is not None:
            pairs = [(text, label) for label, text in choices.items()]
        case dict():
            pairs = list(choices.items())
        case _:
            return choices, None
    pairs = [(text, label) for text, label in pairs if text not in (None, "")]
    if all(label in (0, 1) for _, label in pairs) and not isinstance(answer, int):
        right = [index for index, (_, score) in enumerate(pairs) if score]
    else:
        right = [index for index, (_, label) in enumerate(pairs) if str(label) == str(answer).strip()]
    return [text for text, _ in pairs], right[0] if len(right) == 1 else None
