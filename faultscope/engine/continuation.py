"""Greedy decoding, and continuing prompts under an intervention. It runs in the worker."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from faultscope.base.errors import InputError
from faultscope.engine.resident import Resident
from faultscope.engine.running.sequence import Logits, StruckSequence
from faultscope.engine.running.sites import find_sites
from faultscope.engine.running.striker import Striker
from faultscope.engine.types import MAX_TOKENS, Continuation
from faultscope.faults import Intervention
from faultscope.llamacpp.runtime import Context, LoadedModel

Decode = Callable[[Sequence[int]], Logits]
"""Decodes the next tokens, and gives the last one's logits."""

TOKEN_PASSES = 0.04
"""About what a generated token costs, in passes over a window."""

_N_LEADERS = 4


class GreedyStep(NamedTuple):
    token: int
    logits: Logits
    finite: bool
    ends: bool
    """The token is no part of the text: it ends generation, or the logits are not finite."""


def greedy(
    decode: Decode, prompt: Sequence[int], n_tokens: int, vocabulary: LoadedModel
) -> Iterator[GreedyStep]:
    """Take the likeliest token again and again, until one ends the text or there are `n_tokens`."""
    batch = prompt
    for _ in range(n_tokens):
        logits = decode(batch)
        token, finite = int(logits.argmax()), bool(np.isfinite(logits).all())
        step = GreedyStep(token, logits, finite, ends=not finite or vocabulary.ends_generation(token))
        yield step
        if step.ends:
            return
        batch = [token]


def continue_prompt(
    resident: Resident, loaded: LoadedModel, fault: Intervention, prompt: str, n_tokens: int, *, struck: bool
) -> Continuation:
    """Continue a prompt on a model that has the fault's part in the file already."""
    tokens, positions = (
        loaded.tokenize(prompt, special=True),
        resident.model.by_name.get("position_embd.weight"),
    )
    limit = min(positions.n_rows if positions else MAX_TOKENS, MAX_TOKENS)
    if not tokens:
        raise InputError("The prompt is empty. Give some text to continue.")
    if len(tokens) + n_tokens > limit:
        raise InputError(
            f"A prompt of {len(tokens):,} tokens and {n_tokens:,} more pass the limit of {limit:,}."
        )
    made, leaders, finite = [], [], True
    with _decoder(resident, loaded, fault, len(tokens) + n_tokens, struck=struck) as decode:
        for step in greedy(decode, tokens, n_tokens, loaded):
            finite = step.finite
            if finite:
                leaders.append(_leaders(step.logits))
            if not step.ends:
                made.append(step.token)
    return Continuation(
        tokens=tuple(made), text=loaded.detokenize(made), non_finite=not finite, leaders=tuple(leaders)
    )


def prompt_length(resident: Resident, prompt: str) -> int:
    return len(resident.loaded.tokenize(prompt, special=True))


@contextlib.contextmanager
def _decoder(
    resident: Resident, loaded: LoadedModel, fault: Intervention, n_tokens: int, *, struck: bool
) -> Iterator[Decode]:
    """Make room for a sequence of `n_tokens`, whose last is never decoded."""
    if fault.upsets:
        find_sites(resident).check(fault, n_tokens - 1)
        with Striker(resident, n_tokens, loaded=loaded) as striker:
            yield StruckSequence(striker, fault.upsets, struck=struck).next_logits
        return
    # With nothing to strike on the way, a context without a callback is quicker.
    position = 0

    def decode(tokens: Sequence[int]) -> Logits:
        nonlocal position
        logits: Logits = context.decode(tokens, position=position, logits_from=len(tokens) - 1)[0]
        position += len(tokens)
        return logits

    with Context(loaded, n_tokens) as context:
        yield decode


def _leaders(logits: Logits) -> tuple[tuple[int, float], ...]:
    """The greedy choice and its runners-up, with their distances from it."""
    best = int(logits.argmax())
    count = min(_N_LEADERS, len(logits))
    others = set(np.argpartition(logits, -count)[-count:].tolist()) - {best}
    gaps = [(token, float(logits[best]) - float(logits[token])) for token in sorted(others)]
    return ((best, 0.0), *sorted(gaps, key=lambda pair: pair[1]))
