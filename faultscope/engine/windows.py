"""From a text to windows of tokens."""

import itertools
import re
from collections.abc import Iterator, Sequence

import msgspec

from faultscope.base.errors import InputError, option
from faultscope.engine.types import Probe, TextUse, long_passage, probe_text
from faultscope.llamacpp.runtime import LoadedModel

# Tokens this far from where a text is cut off don't depend on the cut.
_MARGIN_TOKENS = 64
_MARGIN_CHARACTERS = 256
# llama.cpp's tokenizers take many times their input in memory, so a long text goes to them in pieces.
_PIECE = 1 << 14
_WORD_END = re.compile(r"(?<=\S)\s")


def leading_tokens(model: LoadedModel, text: str, n_tokens: int, reads_markers: bool = True) -> list[int]:
    """The first tokens of a text, which is tokenized only as far as needed."""
    n_characters = 8 * (n_tokens + _MARGIN_TOKENS)
    while True:
        tokens = text_tokens(model, text[:n_characters], reads_markers)
        if n_characters >= len(text) or len(tokens) >= n_tokens + _MARGIN_TOKENS:
            return tokens[:n_tokens]
        n_characters *= 2


def token_stream(model: LoadedModel, text: str, *, reads_markers: bool) -> Iterator[int]:
    """The tokens of a whole text, piece by piece.

    A tokenizer treats the start of its input specially, so each piece is led in by the text before it.
    """
    start = 0
    while start < len(text):
        end = _token_boundary(model, text, start + _PIECE, reads_markers)
        lead_in = text[max(start - _MARGIN_CHARACTERS, 0) : start]
        n_before = len(text_tokens(model, lead_in, reads_markers)) if start else 0
        yield from text_tokens(model, lead_in + text[start:end], reads_markers)[n_before:]
        start = end


def _token_boundary(model: LoadedModel, text: str, earliest: int, reads_markers: bool) -> int:
    """A place where the text that follows changes no token before it. The end of a word is tried first."""
    if earliest + _PIECE >= len(text):
        return len(text)
    word_ends = (match.start() for match in _WORD_END.finditer(text, earliest, earliest + _PIECE))
    for cut in itertools.chain(word_ends, range(earliest, earliest + _MARGIN_CHARACTERS)):
        before, after = text[cut - _MARGIN_CHARACTERS : cut], text[cut : cut + _MARGIN_CHARACTERS]
        alone = text_tokens(model, before, reads_markers)
        if text_tokens(model, before + after, reads_markers)[: len(alone)] == alone:
            return cut
    return len(text)


def text_tokens(model: LoadedModel, text: str, reads_markers: bool) -> list[int]:
    """The tokens of a text, which may itself begin with the BOS that the tokenizer adds."""
    tokens = model.tokenize(text, special=reads_markers)
    return tokens[1:] if tokens[:2] == [model.bos, model.bos] else tokens


def probe_tokens(model: LoadedModel, probe: Probe) -> list[int]:
    """The tokens of all its windows, or as many as its text has."""
    return leading_tokens(model, probe.text, probe.tokens * probe.windows, probe.reads_markers)


def fitted_probe(model: LoadedModel, probe: Probe) -> Probe:
    """The probe with its length settled: that of its text, if the text is short and may be."""
    if not probe.allow_short:
        return probe
    n_tokens = len(probe_tokens(model, probe)) // probe.windows
    return msgspec.structs.replace(probe, tokens=max(n_tokens, 2), allow_short=False)


def token_windows(model: LoadedModel, probe: Probe, *, at_least: int) -> list[list[int]]:
    """The probe's consecutive windows, or as many as its text has."""
    length = probe.tokens
    tokens = probe_tokens(model, probe)
    require_tokens(len(tokens), length, at_least)
    starts = range(0, len(tokens) - length + 1, length)
    return [with_bos(model.bos, tokens[start : start + length]) for start in starts]


def with_bos(bos: int | None, window: list[int]) -> list[int]:
    """A window with BOS in place of its first token, as in llama-perplexity."""
    return window if bos is None else [bos, *window[1:]]


def require_tokens(n_tokens: int, length: int, n_windows: int = 1) -> None:
    if n_tokens < length * n_windows:
        wanted = f"{length:,}" if n_windows == 1 else f"{n_windows:,} windows of {length:,}"
        raise InputError(
            f"The text is too short: it has {n_tokens:,} tokens, and {wanted} are needed. "
            f"Give a longer {option('text')}, or ask for fewer tokens."
        )


def probe_use(model: LoadedModel, probe: Probe) -> TextUse:
    """How much of its text a fitted probe takes."""
    n_tokens = probe.tokens * probe.windows
    tokens = leading_tokens(model, probe.text, n_tokens + 1, probe.reads_markers)
    return text_use(model, probe.text, tokens, n_tokens, reads_markers=probe.reads_markers)


def text_use(
    model: LoadedModel, text: str, tokens: Sequence[int], n_used: int, *, reads_markers: bool
) -> TextUse:
    """How much of a text was used. `tokens` are its first, and go on past `n_used` if it does."""
    n_characters = len(text)
    if len(tokens) > n_used:
        starts = range(0 if model.bos is None else 1, n_used, _PIECE)
        spelled = sum(len(model.detokenize(tokens[at : min(at + _PIECE, n_used)])) for at in starts)
        n_characters = min(spelled, len(text) - 1)
    starts = range(0, n_characters, _PIECE - _MARGIN_CHARACTERS)
    pieces = (text[start : min(start + _PIECE, n_characters)] for start in starts)
    has_markers = any(model.tokenize(piece, special=True) != model.tokenize(piece) for piece in pieces)
    return TextUse(
        n_tokens=n_used,
        n_characters=n_characters,
        n_characters_total=len(text),
        built_in=text in (probe_text(None), long_passage()),
        markers=("as_tokens" if reads_markers else "spelled_out") if has_markers else None,
    )
