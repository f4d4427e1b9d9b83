"""Public data sets, in the shapes in which they are published and exported. The items are made up."""

import csv
import json

import numpy as np
import pytest

from faultscope.base.errors import InputError
from faultscope.tasks import ChoiceTask, load_tasks

ASKED, PASSAGE = "What's wet, as a rule?", "The well is deep, and it never runs dry."
BOTH = f"{PASSAGE}\n{ASKED}"
CHOICES = ["sand", "a cat's bowl", 'the "sun"']
PICKED = (ASKED, tuple(CHOICES), 1)
WRONG_FIRST = (CHOICES[0], CHOICES[2], CHOICES[1])


def columns(*names):
    return dict(zip(names, CHOICES, strict=True))


SHAPES = {
    "arc": (
        {
            "id": "x",
            "question": ASKED,
            "choices": {"text": CHOICES, "label": ["1", "2", "3"]},
            "answerKey": "2",
        },
        PICKED,
    ),
    "openbookqa": (
        {"question_stem": ASKED, "choices": {"text": CHOICES, "label": list("ABC")}, "answerKey": "B"},
        PICKED,
    ),
    "mmlu-pro": (
        {"question": ASKED, "options": CHOICES, "answer": "B", "answer_index": 1, "cot_content": PASSAGE},
        PICKED,
    ),
    "medqa": (
        {"question": ASKED, "options": columns(*"ABC"), "answer": CHOICES[1], "answer_idx": "B"},
        PICKED,
    ),
    "medmcqa": ({"question": ASKED, **columns("opa", "opb", "opc"), "cop": 1, "exp": PASSAGE}, PICKED),
    "brackets": ({"Question": ASKED, **columns("(A)", "(B)", "(C)"), "Answer": "(B)"}, PICKED),
    "half brackets": ({"Question": ASKED, **columns("A)", "B)", "C)"), "Answer": "B)"}, PICKED),
    "piqa": ({"goal": ASKED, **columns("sol1", "sol2", "sol3"), "label": 1}, PICKED),
    "hellaswag": ({"ctx_a": ASKED, "ctx": ASKED, "endings": CHOICES, "label": "1"}, PICKED),
    "truthfulqa": (
        {
            "question": ASKED,
            "mc1_targets": {"choices": [*CHOICES, ""], "labels": [0, 1, 0, 0]},
            "mc2_targets": {"choices": CHOICES, "labels": [1, 1, 0]},
        },
        PICKED,
    ),
    "big-bench": ({"input": ASKED, "target_scores": dict(zip(CHOICES, (0, 1, 0), strict=True))}, PICKED),
    "truthfulqa's csv": (
        {"Question": ASKED, "Best Answer": CHOICES[1], "Incorrect Answers": f"{CHOICES[0]}; {CHOICES[2]}"},
        (ASKED, WRONG_FIRST, 2),
    ),
    "sciq": (
        {"question": ASKED, **columns("distractor1", "correct_answer", "distractor2"), "support": PASSAGE},
        (BOTH, WRONG_FIRST, 2),
    ),
    "race": ({"article": PASSAGE, "answer": "B", "question": ASKED, "options": CHOICES}, (BOTH, *PICKED[1:])),
    "social iqa": (
        {"context": PASSAGE, "question": ASKED, **columns("answerA", "answerB", "answerC"), "label": "2"},
        (BOTH, *PICKED[1:]),
    ),
    "belebele": (
        {
            "flores_passage": PASSAGE,
            "question": ASKED,
            **columns("mc_answer1", "mc_answer2", "mc_answer3"),
            "correct_answer_num": "2",
        },
        (BOTH, *PICKED[1:]),
    ),
    "boolq": (
        {"question": "is it dry", "answer": False, "passage": PASSAGE},
        (f"{PASSAGE}\nis it dry?", ("no", "yes"), 0),
    ),
    "superglue's boolq": (
        {"question": "is it deep", "passage": PASSAGE, "idx": 0, "label": 1},
        (f"{PASSAGE}\nis it deep?", ("no", "yes"), 1),
    ),
    "squad": (
        {"context": PASSAGE, "question": ASKED, "answers": {"text": ["well", "it"], "answer_start": [4, 22]}},
        (BOTH, ("well", "it")),
    ),
    "nq-open": ({"question": ASKED, "answer": ["Berlin"]}, (ASKED, ("Berlin",))),
    "triviaqa": (
        {"question": ASKED, "answer": {"aliases": ["H2O"], "value": "water"}},
        (ASKED, ("water", "H2O")),
    ),
    "gsm8k": (
        {"question": ASKED, "answer": "It is 9*120 = <<9*120=1080>>1080.\n#### 1,080"},
        (ASKED, ("1080",)),
    ),
}


def with_arrays(value):
    """As a table from Arrow holds it."""
    if isinstance(value, dict):
        return {key: with_arrays(item) for key, item in value.items()}
    return (
        np.array(value, object if isinstance(value[0], str) else "i4") if isinstance(value, list) else value
    )


def save(path, rows, form):
    with path.open("w", newline="") as file:
        if form == "lines":
            file.writelines(json.dumps(row) + "\n" for row in rows)
        elif form == "array":
            json.dump(rows, file, indent=1)
        elif form == "by column":
            json.dump({key: {n: row[key] for n, row in enumerate(rows)} for key in rows[0]}, file)
        else:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(map(with_arrays, rows) if form == "numpy csv" else rows)
    return path


def read(path):
    return [
        (item.prompt, item.choices, item.answer)
        if isinstance(item, ChoiceTask)
        else (item.prompt, item.answers)
        for item in load_tasks(path).items
    ]


@pytest.mark.parametrize("form", ["lines", "array", "by column", "csv", "numpy csv"])
@pytest.mark.parametrize("name", SHAPES)
def test_a_data_set_reads_alike_in_every_export(tmp_path, name, form):
    row, expected = SHAPES[name]
    assert read(save(tmp_path / "tasks", [row, row], form)) == [expected, expected]


def test_the_nested_files_of_squad_and_arc_are_read(tmp_path):
    asked = [{"question": ASKED, "answers": [{"text": "well"}]}, {"question": "Why?", "answers": []}]
    squad = {"version": "2", "data": [{"title": "Wells", "paragraphs": [{"context": PASSAGE, "qas": asked}]}]}
    assert read(save(tmp_path / "tasks", squad, "array")) == [(BOTH, ("well",))]
    assert load_tasks(tmp_path / "tasks").n_unlabelled == 1
    choices = [{"text": text, "label": label} for label, text in columns(*"ABC").items()]
    arc = {"question": {"stem": ASKED, "choices": choices}, "answerKey": "B"}
    assert read(save(tmp_path / "tasks", [arc], "lines")) == [PICKED]


def test_mmlu_has_no_header_and_a_header_is_not_mmlu(tmp_path):
    path = tmp_path / "tasks"
    path.write_text('"Two\nlines?",input,target,None,4,C\nNext?,a,b,c,d,A\n')
    assert read(path) == [("Two\nlines?", ("input", "target", "None", "4"), 2), ("Next?", tuple("abcd"), 0)]
    path.write_text("question,answer,A,B,C,D\nWhich?,C,w,x,y,z\n")
    assert read(path) == [("Which?", tuple("wxyz"), 2)]


@pytest.mark.parametrize(
    ("answers", "indices"), [([1, 3, 2], [0, 2, 1]), ([0, 2, 1], [0, 2, 1]), ([1, -1, 3], [0, 2])]
)
def test_the_answers_show_what_they_count_from(tmp_path, answers, indices):
    rows = [{"prompt": ASKED, "choices": CHOICES, "answer": answer} for answer in answers]
    assert [item[2] for item in read(save(tmp_path / "tasks", rows, "lines"))] == indices


@pytest.mark.parametrize("form", ["lines", "csv"])
@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"question": ASKED, "passage": PASSAGE, "label": -1}, "withheld"),
        ({"question": ASKED, "choices": CHOICES, "answer": -1}, "withheld"),
        ({"sentence": ASKED, "label": 1}, "doesn't name the classes"),
        ({"source": [PASSAGE], "question": ASKED, "answer": "well"}, "'source' holds prose"),
        ({"Lesetext": PASSAGE, "question": ASKED, "answer": "well"}, "'lesetext' holds prose"),
    ],
)
def test_what_would_give_a_meaningless_accuracy_is_refused(tmp_path, row, message, form):
    with pytest.raises(InputError, match=message):
        load_tasks(save(tmp_path / "tasks", [row, row], form))


def test_minus_one_can_be_an_answer(tmp_path):
    (tmp_path / "tasks").write_text("prompt,choices,answer\n2 - 3 =,,-1\n1 - 2 =,1|-1,-1\n1 + 2 =,,3\n")
    assert read(tmp_path / "tasks")[:2] == [("2 - 3 =", ("-1",)), ("1 - 2 =", ("1", "-1"), 1)]


@pytest.mark.parametrize(
    ("said", "right"),
    [
        ("9 * 120 = $1,080.00.", True),
        ("#### 1080 and 5", True),
        ("1080 - 80 = 1000", False),
        ("-1080", False),
    ],
)
def test_of_a_worked_answer_only_the_result_counts(tmp_path, said, right):
    (task,) = load_tasks(save(tmp_path / "tasks", [SHAPES["gsm8k"][0]], "lines")).items
    assert task.accepts(said) == right
