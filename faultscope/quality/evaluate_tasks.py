"""A model's accuracy on questions with known answers."""

from faultscope.engine import Probe, Settings, probe_text
from faultscope.engine.client import Engine
from faultscope.engine.metrics.tasks import clean_answers
from faultscope.engine.running.answers import ItemAnswer
from faultscope.layout.container import Model
from faultscope.quality.accuracy import TaskEvaluation, summarize_answers
from faultscope.tasks import TaskSet

# An engine needs a probe, though only its tasks are used here.
_PROBE_TOKENS = 4


def evaluate_tasks(model: Model, base: Model | None, tasks: TaskSet, settings: Settings) -> TaskEvaluation:
    answers, backend = _answers_of(model, tasks, settings)
    against = None if base is None else (base.name, _answers_of(base, tasks, settings)[0])
    return summarize_answers(model.name, tasks, answers, against, backend)


def _answers_of(model: Model, tasks: TaskSet, settings: Settings) -> tuple[list[ItemAnswer], str]:
    probe = Probe(text=probe_text(None), tokens=_PROBE_TOKENS, tasks=tasks, reads_markers=True)
    with Engine(model, probe, settings, few_faults=True) as engine:
        return clean_answers(engine), engine.baseline.backend
