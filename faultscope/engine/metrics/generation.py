"""Greedy continuations."""

import numpy as np

from faultscope.engine.types import MAX_TOKENS, Continuation
from faultscope.errors import InputError
from faultscope.llamacpp.runtime import Context, LoadedModel


def continue_prompt(
    model: LoadedModel, prompt: str, n_tokens: int, max_positions: int | None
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
    finite = True
    with Context(model, len(tokens) + n_tokens) as context:
        batch, position = tokens, 0
        while len(made) < n_tokens:
            logits = context.decode(batch, position=position, logits_from=len(batch) - 1)[0]
            finite = bool(np.isfinite(logits).all())
            token = int(logits.argmax())
            if not finite or model.ends_generation(token):
                break
            made.append(token)
            batch, position = [token], position + len(batch)
    return Continuation(tokens=tuple(made), text=model.detokenize(made), non_finite=not finite)
