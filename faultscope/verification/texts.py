"""The stages that need no weights: what the sides make of conversations, and how they split texts."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from faultscope.layout.container.chat_template import TEMPLATE_KEY
from faultscope.verification.records import Discrepancy
from faultscope.verification.sides import Conversation, Prompt, TemplateSide, TokenSide

_SHOWN_BEFORE, _SHOWN_AFTER = 30, 50


class Split(NamedTuple):
    """A text that two sides tokenize differently."""

    text: str
    ours: list[int]
    theirs: list[int]


def compare_prompts(
    ours: TemplateSide, theirs: TemplateSide, conversations: Sequence[Conversation]
) -> Discrepancy | None:
    """The first conversation that the sides spell differently. One that both refuse is no difference."""
    spelt = zip(conversations, ours.prompts(conversations), theirs.prompts(conversations), strict=True)
    differing = [(conversation, a, b) for conversation, a, b in spelt if a.text != b.text]
    if not differing:
        return None
    conversation, our_prompt, their_prompt = differing[0]
    n_alike = len(os.path.commonprefix([our_prompt.text or "", their_prompt.text or ""]))  # noqa: RUF071
    return Discrepancy(
        stage="template",
        kind="prompt",
        key=TEMPLATE_KEY,
        message=f"{ours.name.capitalize()} and {theirs.name} make different prompts of {len(differing)} of "
        f"{len(conversations)} conversations, first of {conversation.name}.",
        details=(
            f"{ours.name}: {_excerpt(our_prompt, n_alike)}",
            f"{theirs.name}: {_excerpt(their_prompt, n_alike)}",
        ),
    )


def _excerpt(prompt: Prompt, index: int) -> str:
    if prompt.text is None:
        return f"no prompt, since {prompt.refusal}"
    start, end = max(index - _SHOWN_BEFORE, 0), index + _SHOWN_AFTER
    return f"{'...' if start else ''}{prompt.text[start:end]!r}{'...' if end < len(prompt.text) else ''}"


def splits(ours: TokenSide, theirs: TokenSide, texts: Sequence[str]) -> Iterator[Split]:
    """Those of the texts that the sides tokenize differently."""
    for text, our_tokens, their_tokens in zip(
        texts, ours.tokenize(texts), theirs.tokenize(texts), strict=True
    ):
        if our_tokens != their_tokens:
            yield Split(text, our_tokens, their_tokens)


def shortest_split(ours: TokenSide, theirs: TokenSide, split: Split) -> Split:
    """Cut stretches out of a text for as long as the sides still differ on what is left."""
    n_cut = len(split.text) // 2
    while n_cut:
        text = split.text
        cuts = dict.fromkeys(text[:start] + text[start + n_cut :] for start in range(0, len(text), n_cut))
        if shorter := next(splits(ours, theirs, list(cuts)), None):
            split = shorter
            n_cut = min(n_cut, len(split.text) // 2)
        else:
            n_cut //= 2
    return split


def split_finding(
    ours: TokenSide, theirs: TokenSide, split: Split, piece: Callable[[int], str]
) -> Discrepancy:
    """`piece` gives a token's text."""

    def listed(tokens: list[int]) -> str:
        return " ".join(f"{token} {piece(token)!r}" for token in tokens) or "no tokens"

    return Discrepancy(
        stage="tokens",
        kind="split",
        text=split.text,
        message=f"{ours.name.capitalize()} and {theirs.name} tokenize {split.text!r} differently.",
        details=(f"{ours.name}: {listed(split.ours)}", f"{theirs.name}: {listed(split.theirs)}"),
    )
