"""Answering tasks, with or without a fault."""

import contextlib
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import msgspec
import numpy as np

from faultscope.engine.metrics.logits import Reference
from faultscope.engine.resident import Resident
from faultscope.engine.running.items import ChoiceItem, Item, PromptItem, item_of
from faultscope.engine.running.sequence import Logits, Openings, StruckSequence
from faultscope.engine.running.sites import find_sites
from faultscope.engine.running.striker import Limits, Striker
from faultscope.engine.running.trial import StruckTrial, measurement
from faultscope.engine.types import Measurement
from faultscope.faults.running import RunningFault, first_step, single_faults
from faultscope.llamacpp.runtime import LoadedModel

# Contexts come in few sizes, so that items share them.
_SMALLEST_CONTEXT = 256


class Answer(msgspec.Struct, frozen=True, kw_only=True):
    text: str
    """The choice that was picked, or the text that was generated."""
    correct: bool
    failed: bool = False
    """There is no answer: the logits held NaN or infinity, or llama.cpp stopped."""
    n_positions: int
    """How many tokens were decoded in line, each of which a fault can strike."""

    @property
    def said(self) -> str | None:
        return None if self.failed else self.text


class ItemTrial(NamedTuple):
    measured: Measurement
    """Scored on the tokens of the clean answer."""
    clean: Answer
    faulty: Answer


class _Option(NamedTuple):
    """A way to go on, and the logits that predict each of its tokens."""

    tokens: Sequence[int]
    logits: Logits


class _Answered(NamedTuple):
    answer: Answer
    options: list[_Option]
    picked: int


@cache
def clean_answer(resident: Resident, index: int, limits: Limits | None) -> Answer:
    return answer_with(resident, resident.loaded, index, limits)


def answer_with(resident: Resident, loaded: LoadedModel, index: int, limits: Limits | None) -> Answer:
    """An item's answer from the resident model as it is now, or from a faulty copy."""
    item = item_of(resident, index)
    with _striker_for(resident, item, loaded) as striker:
        return _answer(StruckSequence(striker, limits=limits), item, resident.loaded).answer


@lru_cache(maxsize=1)
def strike_item(resident: Resident, fault: RunningFault, limits: Limits | None) -> ItemTrial:
    """The last trial is kept, since its measurement and its answers are asked for one after the other."""
    assert fault.item is not None
    item, faults = item_of(resident, fault.item), single_faults(fault)
    for each in faults:
        find_sites(resident).check(
            each, len(item.shared) if isinstance(item, ChoiceItem) else item.n_cells - 1
        )
    openings: Openings = {}
    with _striker_for(resident, item, resident.loaded) as striker:

        def sequence(*, struck: bool) -> StruckSequence:
            return StruckSequence(striker, faults, struck=struck, limits=limits, openings=openings)

        clean = _answer(sequence(struck=False), item, resident.loaded)
        faulty = _answer(struck := sequence(struck=True), item, resident.loaded)
        tokens, clean_logits = clean.options[clean.picked]
        logits = faulty.options[clean.picked].logits
        if isinstance(item, PromptItem) and faulty.options[0].tokens != tokens:
            logits = _follow(sequence(struck=True), item, tokens)
    reference = Reference(clean_logits, tokens)
    scores = None if faulty.answer.failed else reference.score(logits)
    trial = StruckTrial(scores, reference.clean.nll, struck.strikes, "full_pass")
    measured = measurement(resident, fault, trial)
    if max(map(first_step, faults)) >= faulty.answer.n_positions:
        ended = (
            f"The answer ended after {faulty.answer.n_positions:,} positions, before the fault could strike."
        )
        measured = msgspec.structs.replace(measured, detail=ended)
    return ItemTrial(measured, clean.answer, faulty.answer)


@contextlib.contextmanager
def _striker_for(resident: Resident, item: Item, loaded: LoadedModel) -> Iterator[Striker]:
    n_tokens = max(_SMALLEST_CONTEXT, 1 << (item.n_cells - 1).bit_length())
    n_sequences = len(item.endings) if isinstance(item, ChoiceItem) else 1
    if loaded is resident.loaded:
        yield _resident_striker(resident, n_tokens, n_sequences)
    else:
        with Striker(resident, n_tokens, n_sequences=n_sequences, loaded=loaded) as striker:
            yield striker


@cache
def _resident_striker(resident: Resident, n_tokens: int, n_sequences: int) -> Striker:
    return Striker(resident, n_tokens, n_sequences=n_sequences)


def _answer(sequence: StruckSequence, item: Item, vocabulary: LoadedModel) -> _Answered:
    return _choose(sequence, item) if isinstance(item, ChoiceItem) else _generate(sequence, item, vocabulary)


def _choose(sequence: StruckSequence, item: ChoiceItem) -> _Answered:
    first = sequence.feed(item.shared, len(item.shared) - 1)
    later = sequence.branch([ending[:-1] for ending in item.endings])
    options = [
        _Option(ending, np.concatenate([first, rows]))
        for ending, rows in zip(item.endings, later, strict=True)
    ]
    if not all(np.isfinite(option.logits).all() for option in options):
        answer = Answer(text="", correct=False, failed=True, n_positions=len(item.shared))
        return _Answered(answer, options, 0)
    losses = [
        Reference(logits[scored], tokens[scored]).clean.nll.mean()
        for (tokens, logits), scored in zip(options, item.scored, strict=True)
    ]
    picked = int(np.argmin(losses))
    text = item.task.choices[picked].strip()
    answer = Answer(text=text, correct=text == item.task.expected, n_positions=len(item.shared))
    return _Answered(answer, options, picked)


def _generate(sequence: StruckSequence, item: PromptItem, vocabulary: LoadedModel) -> _Answered:
    tokens: list[int] = []
    rows, batch, text, finite = [], item.prompt, "", True
    while len(tokens) < item.task.max_tokens:
        rows.append(sequence.feed(batch, len(batch) - 1))
        finite = bool(np.isfinite(rows[-1]).all())
        batch = [int(rows[-1].argmax())]
        tokens += batch
        if not finite or vocabulary.ends_generation(batch[0]):
            break
        text = vocabulary.detokenize(tokens).lstrip()
        if item.one_line and "\n" in text:
            text = text.partition("\n")[0]
            break
    answer = Answer(
        text=text.strip(),
        correct=finite and item.task.accepts(text),
        failed=not finite,
        n_positions=len(item.prompt) + len(tokens) - 1,
    )
    return _Answered(answer, [_Option(tokens, np.concatenate(rows))], 0)


def _follow(sequence: StruckSequence, item: PromptItem, tokens: Sequence[int]) -> Logits:
    """The logits along a given answer, decoded token by token as if it had been generated."""
    first = sequence.feed(item.prompt, len(item.prompt) - 1)
    return np.concatenate([first, *(sequence.feed([token]) for token in tokens[:-1])])
