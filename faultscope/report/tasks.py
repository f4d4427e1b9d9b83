"""`eval --tasks` in the terminal."""

from faultscope.quality.accuracy import TaskEvaluation
from faultscope.report.evaluate import gate_lines
from faultscope.report.text import Lines, counted, headline, more_line, percent, shortened, table
from faultscope.stats.interval import Interval

_SHOWN_ANSWERS = 5
_SHOWN_CHARACTERS = 44


def task_evaluation_lines(result: TaskEvaluation) -> Lines:
    yield from gate_lines([result])
    yield headline(
        f"{result.model}: accuracy {_with_interval(result.accuracy)}, {result.n_correct:,} of "
        f"{counted(result.n_tasks, 'task')}"
    )
    in_chat = ", in the model's chat template" if result.chat else ""
    yield f"  on {result.tasks}{in_chat}; guessing scores {percent(result.chance, 2)}"
    if result.n_unlabelled:
        yield f"  left out, for having no answer: {counted(result.n_unlabelled, 'row')}"
    if result.accuracy_base and result.answer_changed_rate and result.answer_spoiled_rate:
        yield f"  against {result.base}: accuracy {_with_interval(result.accuracy_base)}"
        yield (
            f"  {_with_interval(result.answer_changed_rate)} of the answers differ, and "
            f"{_with_interval(result.answer_spoiled_rate)} went from right to wrong"
        )
    wrong = [answer for answer in result.answers if not answer.correct]
    if wrong:
        yield ""
        rows = (
            (f"{each.line:,}", _end(each.prompt), _end(each.expected), shown_answer(each.answer))
            for each in wrong[:_SHOWN_ANSWERS]
        )
        yield from table(("line", "prompt", "expected", "wrong answer"), rows, align="rlll")
    yield from more_line(len(wrong) - _SHOWN_ANSWERS, "--json")


def shown_answer(text: str | None) -> str:
    if text is None:
        return "[logits not finite]"
    return shortened(text, _SHOWN_CHARACTERS) or "[nothing]"


def _end(text: str) -> str:
    text = " ".join(text.split())
    return text if len(text) <= _SHOWN_CHARACTERS else f"...{text[3 - _SHOWN_CHARACTERS :]}"


def _with_interval(share: Interval) -> str:
    return f"{percent(share.estimate)} ({percent(share.low)} to {percent(share.high)})"
