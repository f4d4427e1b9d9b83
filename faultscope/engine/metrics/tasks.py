"""The task metric: whether a fault changes the answers that the model gives.

A fault in the file meets every item. A fault while running strikes one item, and only that one is run.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, NoReturn

import msgspec

from faultscope.base.errors import EngineError
from faultscope.base.progress import progress_bar
from faultscope.engine.client import Engine
from faultscope.engine.defence import Defence
from faultscope.engine.metrics.base import MeasuredFaults
from faultscope.engine.resident import Resident
from faultscope.engine.runnable import start_timeout_s
from faultscope.engine.running.answers import ItemAnswer, answer_with, clean_answer, strike_item
from faultscope.engine.running.items import check_items
from faultscope.engine.types import MAX_TOKENS, Measurement, Readings, Status
from faultscope.faults import NO_FAULT, Fault, Intervention
from faultscope.llamacpp.runtime import RefusedError
from faultscope.stats.interval import Rate, exact_rate

NAME = "tasks"

_ITEMS_A_CALL = 16
# Enough control flips to show whether rounding alone changes answers, for the price of a few trials.
_WHOLE_SET_CONTROLS = 8
_ONE_ITEM_CONTROLS = 48
_NO_ANSWER = ItemAnswer(text="", correct=False, failed=True, n_positions=0)


class AnswerChanges(msgspec.Struct, frozen=True):
    """How many answers one fault changed, of the items that it met."""

    n_items: int
    n_changed: int
    n_spoiled: int
    """Those that were right and are now wrong."""


class CleanAnswers(msgspec.Struct, frozen=True):
    answers: list[ItemAnswer]
    harmless: list[AnswerChanges]
    """What the noise floor's control flips did, on as many items as a trial's fault meets."""


class AnswerPairs(NamedTuple):
    clean: Sequence[ItemAnswer]
    faulty: Sequence[ItemAnswer]

    @property
    def changes(self) -> AnswerChanges:
        pairs = list(zip(self.clean, self.faulty, strict=True))
        return AnswerChanges(
            n_items=len(pairs),
            n_changed=sum(after.said != before.said for before, after in pairs),
            n_spoiled=sum(before.correct and not after.correct for before, after in pairs),
        )

    @property
    def readings(self) -> Readings:
        changes = self.changes
        return {
            "answer_changed": changes.n_changed > 0,
            "answer_spoiled": changes.n_spoiled > 0,
            "share_changed": changes.n_changed / changes.n_items,
            "accuracy": sum(answer.correct for answer in self.faulty) / changes.n_items,
            "answers": [answer.text for answer in self.faulty],
        }


class TasksReport(msgspec.Struct, frozen=True, kw_only=True):
    """What the faults did to the answers, among those with which the model ran."""

    n_tasks: int
    accuracy: Rate
    """Of the clean model."""
    per_item: bool
    """Each fault struck one item. Otherwise it met them all, and counts if any one's answer changed."""
    answer_changed_rate: Rate
    answer_spoiled_rate: Rate
    """A right answer turned wrong."""
    harmless_changed_rate: Rate
    harmless_spoiled_rate: Rate
    """The same for the noise floor's control flips."""


@dataclass(frozen=True)
class Tasks:
    """The metric of answers, for an engine whose probe has tasks."""

    harmless_on: Literal["one item", "all items"] | None = None
    """What each control flip is run on, to be like the faults. None runs none."""
    name: str = NAME
    field: ClassVar[str] = "tasks"

    def calibrate(self, engine: Engine) -> CleanAnswers:
        clean = sound_answers(engine)
        # Each depth in turn.
        controls = [fault for faults in zip(*engine.controls.values(), strict=True) for fault in faults]
        runs = []
        if self.harmless_on == "one item":
            runs = [(fault, [turn % len(clean)]) for turn, fault in enumerate(controls[:_ONE_ITEM_CONTROLS])]
        elif self.harmless_on:
            runs = [(fault, list(range(len(clean)))) for fault in controls[:_WHOLE_SET_CONTROLS]]
        harmless = [
            AnswerPairs([clean[index] for index in items], list(_answers(engine, fault, items))).changes
            for fault, items in runs
        ]
        return CleanAnswers(clean, harmless)

    def summarize(self, faults: MeasuredFaults) -> TasksReport | None:
        clean = faults.clean(NAME, CleanAnswers)
        if clean is None or not faults.has_one_rate:
            return None
        answers, harmless = clean.answers, clean.harmless
        return TasksReport(
            n_tasks=len(answers),
            accuracy=exact_rate(sum(answer.correct for answer in answers), len(answers)),
            per_item=self.harmless_on == "one item",
            answer_changed_rate=faults.rate(faults.reading(NAME, "answer_changed")),
            answer_spoiled_rate=faults.rate(faults.reading(NAME, "answer_spoiled")),
            harmless_changed_rate=exact_rate(sum(flip.n_changed > 0 for flip in harmless), len(harmless)),
            harmless_spoiled_rate=exact_rate(sum(flip.n_spoiled > 0 for flip in harmless), len(harmless)),
        )

    def measure(
        self, engine: Engine, fault: Intervention, measured: Measurement, clean: CleanAnswers
    ) -> Readings:
        pairs = answer_pairs(engine, fault, clean.answers)
        if pairs is None:
            return {}
        readings = pairs.readings
        if fault.item is not None:
            readings["clean_answer"] = pairs.clean[0].text
        return readings


def answer_pairs(
    engine: Engine, fault: Intervention, clean: Sequence[ItemAnswer], defence: Defence | None = None
) -> AnswerPairs | None:
    """The clean and the faulty answers to the items that a fault meets, or None if it meets only the probe.

    `clean` is needed only for a fault in the file.
    """
    if not fault.upsets:
        return AnswerPairs(clean, list(_answers(engine, fault.in_file, range(len(clean)), defence)))
    if fault.item is None:
        return None
    return engine.survived(lambda *_: None, _struck_answers, fault, defence, extra_s=_extra_s(engine))


def clean_answers(engine: Engine, defence: Defence | None = None) -> list[ItemAnswer]:
    def stopped(_: Status, detail: str) -> NoReturn:
        raise EngineError(f"{engine.model.name} can't read the tasks, or its chat template hangs: {detail}.")

    assert engine.probe.tasks is not None
    engine.survived(stopped, check_items, extra_s=len(engine.probe.tasks.items) / 100)
    return all_answers(engine, NO_FAULT, defence)


def all_answers(engine: Engine, fault: Fault, defence: Defence | None = None) -> list[ItemAnswer]:
    """Answer every item, and show the progress."""
    assert engine.probe.tasks is not None
    n_items, answers = len(engine.probe.tasks.items), []
    with progress_bar("answering", total=n_items, unit="task") as bar:
        for answer in _answers(engine, fault, range(n_items), defence):
            answers.append(answer)
            bar.update()
    return answers


def sound_answers(engine: Engine) -> list[ItemAnswer]:
    """The clean answers, where faults are to be judged by them."""
    assert engine.probe.tasks is not None
    answers = clean_answers(engine)
    for task, answer in zip(engine.probe.tasks.items, answers, strict=True):
        if answer.failed:
            raise EngineError(
                f"Even without a fault, {engine.model.name} gives no finite logits for line {task.line:,} of "
                f"{engine.probe.tasks.name}. Run `faultscope check` on it."
            )
    return answers


def _answers(
    engine: Engine, fault: Fault, items: Sequence[int], defence: Defence | None = None
) -> Iterator[ItemAnswer]:
    def stopped(_: Status, detail: str) -> None:
        """Raise if no fault is to blame, since the answers are then unknown rather than wrong."""
        if not len(fault):
            raise EngineError(f"llama.cpp stopped while {engine.model.name} answered the tasks: {detail}.")

    for start in range(0, len(items), _ITEMS_A_CALL):
        some = items[start : start + _ITEMS_A_CALL]
        answers = engine.survived(stopped, _answer, fault, some, defence, extra_s=_extra_s(engine))
        yield from answers or [_NO_ANSWER] * len(some)


def _extra_s(engine: Engine) -> float:
    return start_timeout_s(engine.model, MAX_TOKENS)


def _answer(
    resident: Resident, fault: Fault, items: Sequence[int], defence: Defence | None
) -> list[ItemAnswer] | None:
    if resident.weights.hit_by(fault) == []:
        return [clean_answer(resident, index, defence) for index in items]
    try:
        with resident.with_fault(fault) as loaded:
            return [answer_with(resident, loaded, index, defence) for index in items]
    except RefusedError:
        return None


def _struck_answers(resident: Resident, fault: Intervention, defence: Defence | None) -> AnswerPairs:
    trial = strike_item(resident, fault, defence)
    return AnswerPairs([trial.clean], [trial.faulty])
