"""From a text to windows of tokens."""

import msgspec

from faultscope.engine.types import Probe
from faultscope.errors import InputError, option
from faultscope.llamacpp.runtime import LoadedModel

# Tokens this far from where a text is cut off don't depend on the cut.
_MARGIN_TOKENS = 64


def leading_tokens(model: LoadedModel, text: str, n_tokens: int | None) -> list[int]:
    """The first tokens of a text, or all of them. A long text is tokenized only as far as needed."""
    n_characters = len(text) if n_tokens is None else 8 * (n_tokens + _MARGIN_TOKENS)
    while True:
        tokens = model.tokenize(text[:n_characters])
        if n_characters >= len(text) or len(tokens) >= (n_tokens or 0) + _MARGIN_TOKENS:
            return tokens[:n_tokens]
        n_characters *= 2


def fitted_probe(model: LoadedModel, probe: Probe) -> Probe:
    """The probe with its length settled: that of its text, if the text is short and may be."""
    if not probe.allow_short:
        return probe
    n_tokens = len(leading_tokens(model, probe.text, probe.tokens * probe.windows)) // probe.windows
    return msgspec.structs.replace(probe, tokens=max(n_tokens, 2), allow_short=False)


def token_windows(
    model: LoadedModel, text: str, length: int, count: int | None, *, at_least: int
) -> list[list[int]]:
    """Up to `count` consecutive windows. As in llama-perplexity, BOS replaces each one's first token."""
    tokens = leading_tokens(model, text, None if count is None else length * count)
    if len(tokens) < length * at_least:
        wanted = f"{length:,}" if at_least == 1 else f"{at_least:,} windows of {length:,}"
        raise InputError(
            f"The text is too short: it has {len(tokens):,} tokens, and {wanted} are needed. "
            f"Give a longer {option('text')}, or ask for fewer tokens."
        )
    windows = [tokens[start : start + length] for start in range(0, len(tokens) - length + 1, length)]
    return windows if model.bos is None else [[model.bos, *window[1:]] for window in windows]
