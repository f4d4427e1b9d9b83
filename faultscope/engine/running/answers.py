"""Answering tasks, with or without a fault."""

import contextlib
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import msgspec
import numpy as np

from faultscope.engine.continuation import greedy
from faultscope.engine.defence import Defence
from faultscope.engine.metrics.logits import Pass, Reference
from faultscope.engine.resident import Resident
from faultscope.engine.running.items import ChoiceItem, Item, PromptItem, item_of
from faultscope.engine.running.sequence import Logits, Openings, StruckSequence
from faultscope.engine.running.sites import find_sites
from faultscope.engine.running.striker import Striker, striker_on
from faultscope.engine.running.trial import StruckScores, measurement
from faultscope.engine.types import Measurement
from faultscope.faults import Intervention
from faultscope.llamacpp.runtime import LoadedModel

# Contexts come in few sizes, so that items share them.
_SMALLEST_CONTEXT = 256


class ItemAnswer(msgspec.Struct, frozen=True, kw_only=True):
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
    clean: ItemAnswer
    faulty: ItemAnswer
    passes: tuple[Pass, Pass]
    """The clean and the faulty one, along the clean answer."""


class _Ending(NamedTuple):
    """A way to go on, and the logits that predict each of its tokens."""

    tokens: Sequence[int]
    logits: Logits


class _Reply(NamedTuple):
    answer: ItemAnswer
    options: list[_Ending]
    picked: int


@cache
def clean_answer(resident: Resident, index: int, defence: Defence | None) -> ItemAnswer:
    return answer_with(resident, resident.loaded, index, defence)


def answer_with(resident: Resident, loaded: LoadedModel, index: int, defence: Defence | None) -> ItemAnswer:
    """An item's answer from the resident model as it is now, or from a faulty copy."""
    item = item_of(resident, index)
    with _striker_for(resident, item, loaded) as striker:
        return _answer(StruckSequence(striker, defence=defence), item, resident.loaded).answer


@lru_cache(maxsize=1)
def strike_item(resident: Resident, fault: Intervention, defence: Defence | None) -> ItemTrial:
    """Answer the item that a fault strikes. The last trial is kept: its measurement and answers go singly."""
    assert fault.item is not None
    item, faults = item_of(resident, fault.item), fault.upsets
    find_sites(resident).check(fault, len(item.shared) if isinstance(item, ChoiceItem) else item.n_cells - 1)
    openings: Openings = {}
    with _striker_for(resident, item, resident.loaded) as striker:

        def sequence(*, struck: bool) -> StruckSequence:
            return StruckSequence(striker, faults, struck=struck, defence=defence, openings=openings)

        clean = _answer(sequence(struck=False), item, resident.loaded)
        faulty = _answer(struck := sequence(struck=True), item, resident.loaded)
        tokens, clean_logits = clean.options[clean.picked]
        logits = faulty.options[clean.picked].logits
        if isinstance(item, PromptItem) and faulty.options[0].tokens != tokens:
            logits = _follow(sequence(struck=True), item, tokens)
    reference = Reference(clean_logits, tokens)
    scores = None if faulty.answer.failed else reference.score(logits)
    trial = StruckScores(scores, reference.clean.nll, struck.strikes)
    measured = measurement(resident, fault, [trial], "full_pass")
    if max(upset.step for upset in faults) >= faulty.answer.n_positions:
        ended = (
            f"The answer ended after {faulty.answer.n_positions:,} positions, before the fault could strike."
        )
        measured = msgspec.structs.replace(measured, detail=ended)
    along = [[(item.shared if isinstance(item, ChoiceItem) else item.prompt)[-1], *tokens]]
    passes = Pass(along, [clean_logits]), Pass(along, [logits])
    return ItemTrial(measured, clean.answer, faulty.answer, passes)


def _striker_for(
    resident: Resident, item: Item, loaded: LoadedModel
) -> contextlib.AbstractContextManager[Striker]:
    n_tokens = max(_SMALLEST_CONTEXT, 1 << (item.n_cells - 1).bit_length())
    return striker_on(resident, loaded, n_tokens, len(item.endings) if isinstance(item, ChoiceItem) else 1)


def _answer(sequence: StruckSequence, item: Item, vocabulary: LoadedModel) -> _Reply:
    return _choose(sequence, item) if isinstance(item, ChoiceItem) else _generate(sequence, item, vocabulary)


def _choose(sequence: StruckSequence, item: ChoiceItem) -> _Reply:
    first = sequence.feed(item.shared, len(item.shared) - 1)
    later = sequence.branch([ending[:-1] for ending in item.endings])
    options = [
        _Ending(ending, np.concatenate([first, rows]))
        for ending, rows in zip(item.endings, later, strict=True)
    ]
    if not all(np.isfinite(option.logits).all() for option in options):
        answer = ItemAnswer(text="", correct=False, failed=True, n_positions=len(item.shared))
        return _Reply(answer, options, 0)
    losses = [
        Reference(logits[scored], tokens[scored]).clean.nll.mean()
        for (tokens, logits), scored in zip(options, item.scored, strict=True)
    ]
    picked = int(np.argmin(losses))
    text = item.task.choices[picked].strip()
    answer = ItemAnswer(text=text, correct=text == item.task.expected, n_positions=len(item.shared))
    return _Reply(answer, options, picked)


def _generate(sequence: StruckSequence, item: PromptItem, vocabulary: LoadedModel) -> _Reply:
    tokens: list[int] = []
    rows, text, finite = [], "", True
    for step in greedy(sequence.next_logits, item.prompt, item.task.max_tokens, vocabulary):
        tokens.append(step.token)
        rows.append(step.logits)
        finite = step.finite
        if not step.ends:
            text = vocabulary.detokenize(tokens).lstrip()
        if item.one_line and "\n" in text:
            text = text.partition("\n")[0]
            break
    answer = ItemAnswer(
        text=text.strip(),
        correct=finite and item.task.accepts(text),
        failed=not finite,
        n_positions=len(item.prompt) + len(tokens) - 1,
    )
    return _Reply(answer, [_Ending(tokens, np.stack(rows))], 0)


def _follow(sequence: StruckSequence, item: PromptItem, tokens: Sequence[int]) -> Logits:
    """The logits along a given answer, decoded token by token as if it had been generated."""
    first = sequence.feed(item.prompt, len(item.prompt) - 1)
    return np.concatenate([first, *(sequence.feed([token]) for token in tokens[:-1])])
