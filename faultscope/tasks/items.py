"""The two kinds of task."""

import re
import unicodedata

import msgspec

DEFAULT_ANSWER_TOKENS = 32

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han put no spaces between words. Hangul appends its particles.
_UNSPACED = "\u0e00-\u109f\u1780-\u17ff\u3000-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
_IN_WORD = rf"[^\W_{_UNSPACED}]"
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3})*(?:\.\d+)?", re.ASCII)


class ChoiceTask(msgspec.Struct, frozen=True, kw_only=True, tag="choice", omit_defaults=True):
    """The model's answer is the choice whose tokens are likeliest after the prompt, on average."""

    line: int
    prompt: str
    choices: tuple[str, ...]
    answer: int
    rest: str | None = None
    """For a choice that fills a gap, as in WinoGrande, the text after it. That text is what is scored."""

    @property
    def question(self) -> str:
        return self.prompt if self.rest is None else f"{self.prompt}_{self.rest}"

    @property
    def expected(self) -> str:
        return self.choices[self.answer].strip()


class PromptTask(msgspec.Struct, frozen=True, kw_only=True, tag="prompt", omit_defaults=True):
    """A task whose answer is the model's greedy continuation of the prompt."""

    line: int
    prompt: str
    answers: tuple[str, ...]
    max_tokens: int = DEFAULT_ANSWER_TOKENS
    worked: bool = False
    """The answer is a number that is worked out, as in GSM8K, so only the one at the end counts."""

    @property
    def question(self) -> str:
        return self.prompt

    @property
    def expected(self) -> str:
        return self.answers[0]

    def accepts(self, text: str) -> bool:
        """Whether a text holds one of the answers as whole words or numbers, in any case and spacing."""
        if self.worked:
            return final_number(text) in self.answers
        return any(re.search(_standing_alone(answer), _plain(text)) for answer in self.answers)


Task = ChoiceTask | PromptTask


class TaskSet(msgspec.Struct, frozen=True):
    name: str
    items: tuple[Task, ...]
    chat: bool = False
    """Each prompt is a user's turn in the model's chat template."""
    n_unlabelled: int = 0
    """How many rows of the file were left out for having no answer."""

    @property
    def questions(self) -> list[Task]:
        """Its items wherever they stand in their file, which is what a resumed campaign must find again."""
        return [msgspec.structs.replace(item, line=0) for item in self.items]


def final_number(text: str) -> str | None:
    """The number after `####`, or else the last one, without separators or trailing zeros."""
    working, mark, result = _plain(text).partition("####")
    numbers = _NUMBER.findall(result)[:1] if mark else _NUMBER.findall(working)
    return re.sub(r",|\.0+$", "", numbers[-1]) if numbers else None


def _plain(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).replace("\N{MINUS SIGN}", "-").casefold().split())


def _standing_alone(answer: str) -> str:
    """A pattern that finds an answer only where it stands by itself.

    5 is not in 15, 2.5, 5,000 or -5. Scripts without spaces between words have no edges to look for.
    """
    answer = _plain(answer)
    before = after = ""
    if re.match(_IN_WORD, answer):
        before = f"(?<!{_IN_WORD})"
    if re.match(_IN_WORD, answer[-1]):
        after = f"(?!{_IN_WORD})"
    if answer[0].isdigit():
        # A dash is a minus sign unless it joins, as in 3-5 or B-5.
        before += rf"(?<!\d[.,])(?<!(?<!{_IN_WORD})-)"
    if answer[-1].isdigit():
        after += r"(?![.,]\d)"
    return before + re.escape(answer) + after
