"""Greedy continuations."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import InputError
from faultscope.engine.types import MAX_TOKENS, Continuation
from faultscope.llamacpp.runtime import Context, LoadedModel

Decode = Callable[[Sequence[int]], NDArray[np.float32]]
"""Decodes the next tokens, and gives the last one's logits."""
Decoder = Callable[[int], contextlib.AbstractContextManager[Decode]]
"""Makes room for a sequence of that many tokens."""

_N_LEADERS = 4


def continue_prompt(
    model: LoadedModel, prompt: str, n_tokens: int, max_positions: int | None, decoder: Decoder | None = None
) -> Continuation:
    tokens = model.tokenize(prompt, special=True)
    limit = min(max_positions or MAX_TOKENS, MAX_TOKENS)
    if not tokens:
        raise InputError("The prompt is empty. Give some text to continue.")
    if len(tokens) + n_tokens > limit:
        raise InputError(
            f"A prompt of {len(tokens):,} tokens and {n_tokens:,} more pass the limit of {limit:,}."
        )
    made: list[int] = []
    leaders = []
    finite = True
    with (decoder or partial(_plain_decoder, model))(len(tokens) + n_tokens) as decode:
        batch = tokens
        while len(made) < n_tokens:
            logits = decode(batch)
            finite = bool(np.isfinite(logits).all())
            token = int(logits.argmax())
            if finite:
                leaders.append(_leaders(logits))
            if not finite or model.ends_generation(token):
                break
            made.append(token)
            batch = [token]
    return Continuation(
        tokens=tuple(made), text=model.detokenize(made), non_finite=not finite, leaders=tuple(leaders)
    )


@contextlib.contextmanager
def _plain_decoder(model: LoadedModel, n_tokens: int) -> Iterator[Decode]:
    position = 0

    def decode(tokens: Sequence[int]) -> NDArray[np.float32]:
        nonlocal position
        rows = context.decode(tokens, position=position, logits_from=len(tokens) - 1)
        position += len(tokens)
        logits: NDArray[np.float32] = rows[0]
        return logits

    with Context(model, n_tokens) as context:
        yield decode


def _leaders(logits: NDArray[np.float32]) -> tuple[tuple[int, float], ...]:
    """The greedy choice and its runners-up, with their distances from it."""
    best = int(logits.argmax())
    count = min(_N_LEADERS, len(logits))
    others = set(np.argpartition(logits, -count)[-count:].tolist()) - {best}
    gaps = [(token, float(logits[best]) - float(logits[token])) for token in sorted(others)]
    return ((best, 0.0), *sorted(gaps, key=lambda pair: pair[1]))
