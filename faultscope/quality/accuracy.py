"""A model's accuracy on questions with known answers."""

import statistics
from collections.abc import Sequence

import msgspec

from faultscope.engine import Probe, Settings, probe_text
from faultscope.engine.client import Engine
from faultscope.engine.metrics.tasks import AnswerPairs, clean_answers
from faultscope.engine.running.answers import ItemAnswer
from faultscope.layout.container import Model
from faultscope.llamacpp.builds import Build
from faultscope.quality.perplexity import Gate
from faultscope.stats.interval import Interval, clopper_pearson
from faultscope.tasks import ChoiceTask, TaskSet

# An engine needs a probe, though only its tasks are used here.
_PROBE_TOKENS = 4


class TaskAnswer(msgspec.Struct, frozen=True, kw_only=True):
    item: int
    line: int
    """Where the item begins in its file."""
    prompt: str
    expected: str
    answer: str | None
    """None if the logits were not finite."""
    correct: bool
    base_answer: str | None = None


class TaskEvaluation(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    tasks: str
    chat: bool
    n_tasks: int
    n_unlabelled: int = 0
    """Rows of the file that were left out for having no answer."""
    n_correct: int
    accuracy: Interval
    chance: float
    """The accuracy of picking choices at random, and getting every open question wrong."""
    base: str | None = None
    accuracy_base: Interval | None = None
    answer_changed_rate: Interval | None = None
    """The share of answers that differ from the base's."""
    answer_spoiled_rate: Interval | None = None
    """The share that the base gets right and the model wrong."""
    gates: list[Gate] = []
    passed: bool = True
    """False if the accuracy is below `min_accuracy`."""
    backend: str
    answers: list[TaskAnswer]
    llama_cpp: Build | None = None


def summarize_answers(
    model: str,
    tasks: TaskSet,
    answers: Sequence[ItemAnswer],
    against: tuple[str, Sequence[ItemAnswer]] | None,
    backend: str,
) -> TaskEvaluation:
    n_tasks, n_correct = len(answers), sum(answer.correct for answer in answers)
    result = TaskEvaluation(
        model=model,
        tasks=tasks.name,
        chat=tasks.chat,
        n_tasks=n_tasks,
        n_unlabelled=tasks.n_unlabelled,
        n_correct=n_correct,
        accuracy=exact_interval(n_correct, n_tasks),
        chance=statistics.fmean(
            1 / len(task.choices) if isinstance(task, ChoiceTask) else 0 for task in tasks.items
        ),
        backend=backend,
        answers=[
            TaskAnswer(
                item=index,
                line=task.line,
                prompt=task.question,
                expected=task.expected,
                answer=answer.said,
                correct=answer.correct,
                base_answer=against[1][index].said if against else None,
            )
            for index, (task, answer) in enumerate(zip(tasks.items, answers, strict=True))
        ],
    )
    if against is None:
        return result
    base, base_answers = against
    changes = AnswerPairs(base_answers, answers).changes
    return msgspec.structs.replace(
        result,
        base=base,
        accuracy_base=exact_interval(sum(answer.correct for answer in base_answers), n_tasks),
        answer_changed_rate=exact_interval(changes.n_changed, n_tasks),
        answer_spoiled_rate=exact_interval(changes.n_spoiled, n_tasks),
    )


def gated_on_accuracy(result: TaskEvaluation, least: float) -> TaskEvaluation:
    accuracy = result.n_correct / result.n_tasks
    gate = Gate(key="accuracy", limit=least, value=accuracy, passed=accuracy >= least)
    return msgspec.structs.replace(result, gates=[gate], passed=gate.passed)


def exact_interval(n_events: int, n_trials: int) -> Interval:
    """Clopper and Pearson's, at 95%."""
    return Interval(n_events / n_trials, *clopper_pearson(n_events, n_trials - n_events))


def evaluate_tasks(model: Model, base: Model | None, tasks: TaskSet, settings: Settings) -> TaskEvaluation:
    answers, backend = _answers_of(model, tasks, settings)
    against = None if base is None else (base.name, _answers_of(base, tasks, settings)[0])
    return summarize_answers(model.name, tasks, answers, against, backend)


def _answers_of(model: Model, tasks: TaskSet, settings: Settings) -> tuple[list[ItemAnswer], str]:
    probe = Probe(text=probe_text(None), tokens=_PROBE_TOKENS, tasks=tasks, reads_markers=True)
    with Engine(model, probe, settings, few_faults=True) as engine:
        return clean_answers(engine), engine.baseline.backend
