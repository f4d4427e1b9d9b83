import contextlib
import random
import re
import string

import pytest

from faultscope.base.errors import InputError
from faultscope.tasks import ChoiceTask, PromptTask, load_tasks

pytestmark = pytest.mark.fast

SKY = ("The sky, by day, is", ("red", "blue", "green"), 1)
SUM = ("2 + 2 =", ("4",))


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8", **options):
        (tmp_path / "tasks").write_bytes(text.encode(encoding))
        return [
            (item.prompt, item.choices, item.answer)
            if isinstance(item, ChoiceTask)
            else (item.prompt, item.answers)
            for item in load_tasks(tmp_path / "tasks", **options).items
        ]

    return read


@pytest.mark.parametrize(
    "text",
    [
        '{"prompt": "The sky, by day, is", "choices": ["red", "blue", "green"], "answer": 1}\n'
        '{"prompt": "2 + 2 =", "answer": 4}\n',
        '\ufeff{"Question": "The sky, by day, is", "Options": ["red", "blue", "green"], "Label": "B"}\r\n\r\n'
        '{"id": 7, "input": "2 + 2 =", "target": ["4"]}',
        'prompt,choices,answer\n"The sky, by day, is",red | blue | green,blue\n2 + 2 =,,4\n',
        'prompt,choices,answer\n"The sky, by day, is","[""red"", ""blue"", ""green""]",1\n2 + 2 =,,4\n',
        "\ufeffPROMPT;A;B;C;D;Answer\r\n;;;;;\r\n"
        "The sky, by day, is;red;blue;green;;b\r\n\r\n2 + 2 =;;;;;4\r\n",
        "sep=;\nMy tasks;;\nAnswer;Prompt;Choice 1;Choice 2;Choice 3;\n"
        "2;The sky, by day, is;red;blue;green;\n4;2 + 2 =\n",
        "i,question,Answer A,Answer B,Answer C,answer,n\n"
        '0,"The sky, by day, is",red,blue,green,B,3\n1,2 + 2 =,,,,"[""4""]",0\n',
        "prompt\tchoice0\tchoice1\tchoice2\texpected\n"
        "The sky, by day, is\tred\tblue\tgreen\t1.0\n2 + 2 =\t\t\t\t4\n",
    ],
)
def test_every_spelling_gives_the_same_tasks(read, text):
    assert read(text) == [SKY, SUM]
    assert read(text.removeprefix("\ufeff"), "utf-16") == [SKY, SUM]


def test_the_whole_file_decides_whether_a_number_is_a_text_or_an_index(read):
    assert [item[2] for item in read("prompt,choices,answer\nOne,2|1|3,1\nNine,9|8|7,9\n")] == [1, 0]
    assert [item[2] for item in read("prompt,choices,answer\nOne,1|2|3,2\nNine,9|8|7,0\n")] == [2, 0]
    assert read('{"prompt": "One", "choices": ["1", "2", "3"], "answer": 2}')[0][2] == 2
    assert read('{"prompt": "One", "choices": [1, 2, 3], "answer": 2}')[0][2] == 1


def test_every_letter_can_be_a_choice(read):
    letters = string.ascii_uppercase
    texts = tuple(f"word {number}" for number in range(26))
    assert read(f"prompt,{','.join(letters)},answer\nWhich?,{','.join(texts)},B\n") == [("Which?", texts, 1)]


def test_a_cell_lists_answers_only_as_json_texts(read):
    cells = 'prompt,answer\nSay,"[""NYC"", ""New York""]"\nSort,"[1, 2]"\n'
    assert read(cells) == [("Say", ("NYC", "New York")), ("Sort", ("[1, 2]",))]


def test_llama_perplexitys_formats_are_told_by_their_shape(read):
    hellaswag = "[header] How to nap\n2\nrun.\njump.\nlie down.\nshout.\n"
    assert read(2 * hellaswag) == 2 * [
        ("[header] How to nap", (" run.", " jump.", " lie down.", " shout."), 2)
    ]
    rows = '0,"Ann beat Sue, so _ won.",Ann,Sue,1\n1,Al lost to Bo so _ won.,Al,Bo,2'
    expected = [("Ann beat Sue, so ", ("Ann", "Sue"), 0), ("Al lost to Bo so ", ("Al", "Bo"), 1)]
    assert read(rows) == read(f",sentence,option1,option2,answer\n{rows}\n") == expected
    with pytest.raises(InputError, match="no questions"):
        read(rows, chat=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no task"),
        ("prompt,answer\n", "holds no task"),
        ("\nwhat,reply\nWhy?,So\n", "line 2: no header names"),
        ('prompt,answer\n"Two\nlines",a\nOne, two,three\n', "line 4: it has 3 cells and the header has 2"),
        ('prompt,answer\nWhy?,So\n"Open,a\n', "line 3: this is not CSV"),
        ("prompt,answer\nWhy?,\n", "line 2: it has no `answer`"),
        ("prompt,answer,Answer\nWhy?,a,b\n", "line 2: it has two values called 'Answer'"),
        ("prompt,label,answer\nWhy?,So,Thus\n", "line 2: both `answer` and `label`"),
        ("prompt,a,b,answer\nWhy?,x,y,x\nHow?,x,y,z\n", "line 3: the answer 'z' names none of its 2 choices"),
        ("prompt,a,b,c,answer\nWhy?,x,,z,x\n", "line 2: its choice must be some text"),
        ("prompt,a,c,d,answer\nWhy?,x,y,z,C\n", "line 2: its choices leave out B"),
        ("prompt,choice1,choice2,choice7,answer\nWhy?,x,y,z,1\n", "line 2: its choices leave out 3"),
        ("prompt,a,b,Option B,answer\nWhy?,x,y,z,B\n", "line 2: it has two values for choice B"),
        ("prompt,choices,answer\nWhy?,x y,x\n", "line 2: its choices must be 2 to 26 texts"),
        ('{"prompt": "a", "answer": "b"}\n{"prompt": "a",\n', "line 2: this is not JSON"),
        ('[{"prompt": "a", "answer": "b"}, 3]', "line 1: a task is a JSON object"),
        ('[\n {"prompt": "{", "answer": "b"},\n {\n "prompt": "c"}]', "line 3: it has no `answer`"),
        ('{"prompt": ' + 100_000 * "[", "line 1: this is not JSON"),
        ('{"prompt": "a", "choices": ["x", "y"], "answer": 3}', "line 1: the answer 3 names none"),
        ('{"prompt": {}, "answer": "b"}', "line 1: its prompt must be some text"),
        ('{"prompt": "\\ud800", "answer": "b"}', "line 1: its prompt holds half"),
        ('{"prompt": "a", "answer": "b", "max_tokens": 0}', "line 1: max_tokens must be from 1"),
        ("Nap\n2\na\nb\nc\nd\nRun\n1\na\nb\n", "line 7: a HellaSwag item has six lines"),
        ("0,So _ won.,Al,Bo,2\n1,So he won.,Al,Bo,2\n", "line 2: its sentence has no _"),
        ("0,So _ won.,Al,Bo,2\n1,So _ won.,Al,Bo,0\n", "line 2: the answer '0' names none"),
    ],
    ids=lambda value: value[:30],
)
def test_a_mistake_is_named_with_its_line(read, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(text)


@pytest.mark.parametrize(
    ("answer", "text", "accepted"),
    [
        ("New York", "It is  new\nyork.", True),
        ("5", "It is 5.", True),
        ("5", "15, 2.5 or 5,000", False),
        ("cat", "a category", False),
        ("東京", "首都は東京です", True),
        ("5", "-5, or (\N{MINUS SIGN}5)", False),
        ("5", "gate B-5", True),
        ("-5", "It is \N{MINUS SIGN}5.", True),
        ("да", "никогда", False),
        ("да", "Да, конечно", True),
        ("caf", "un café", False),
        ("cafe\N{COMBINING ACUTE ACCENT}", "un café", True),
        ("5", "答案是5个", True),
        ("c++", "Use C++!", True),
    ],
)
def test_an_open_answer_counts_as_whole_words(answer, text, accepted):
    assert PromptTask(line=1, prompt="?", answers=("zzz", answer)).accepts(text) == accepted


def test_a_mutated_file_is_read_or_refused(read):
    samples = [
        'prompt,A,B,choices,answer,max_tokens\n"Sky, is",red,blue,,B,\nOne,,,1|2,1,\nTwo,,,,"[""2""]",5\n',
        '{"prompt": "Sky", "choices": ["red", 2], "answer": 1}\n{"prompt": "Two", "answer": ["2"]}\n',
        '[{"question": {"stem": "Sky", "choices": [{"text": "x", "label": "A"}, {"text": "y", "label": "B"}]'
        '}, "answerKey": "B"}, {"context": "So.", "question": "Two", "answers": {"text": ["2"]}}]',
        "question,choices,answer\nSky,['x' 'y'],['y']\n",
        "Nap\n2\na\nb\nc\nd\n",
        "0,So _ won.,Al,Bo,2\n",
    ]
    pieces = [*'",;|[]{}:_\n\t -019²\x1f', "", "null", "true", "[]", "1e999", "choice", "answer"]
    rng, n_read = random.Random(0), 0
    for _ in range(2000):
        text = list(rng.choice(samples))
        for _ in range(rng.randint(1, 3)):
            start = rng.randrange(len(text))
            text[start : start + rng.choice((0, 1, 3))] = [rng.choice(pieces)]
        with contextlib.suppress(InputError):
            n_read += bool(read("".join(text)))
    assert 100 < n_read < 1900


def test_the_built_in_answers_follow_from_their_prompts():
    items = load_tasks("default").items
    assert len({item.prompt for item in items}) == 24
    for item in items:
        if password := re.match(r"The password is (.*)\.", item.prompt):
            assert item.expected == password[1]
        elif name := re.search(r"(\w+) lives in$", item.prompt):
            assert f"{name[1]} lives in {item.expected}." in item.prompt
        else:
            assert int(item.expected) == int(re.findall(r"\d+", item.prompt)[-1]) + 1
    assert len({item.answer for item in items if isinstance(item, ChoiceTask)}) > 2
