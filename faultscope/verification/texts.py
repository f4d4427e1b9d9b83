"""The stages that need no weights: what the sides make of conversations, and how they split texts."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from faultscope.layout.container.chat_template import TEMPLATE_KEY
from faultscope.verification.findings import PromptsDiffer, TokensDiffer
from faultscope.verification.gguf_side import GgufSide
from faultscope.verification.sides import Conversation, TemplateSide, TokenSide


class Split(NamedTuple):
    """A text that two sides tokenize differently."""

    text: str
    ours: list[int]
    theirs: list[int]


def compare_prompts(
    ours: TemplateSide, theirs: TemplateSide, conversations: Sequence[Conversation]
) -> PromptsDiffer | None:
    """The first conversation that the sides spell differently. One that both refuse is no difference."""
    spelt = zip(conversations, ours.prompts(conversations), theirs.prompts(conversations), strict=True)
    differing = [(conversation, a, b) for conversation, a, b in spelt if a.text != b.text]
    if not differing:
        return None
    conversation, our_prompt, their_prompt = differing[0]
    return PromptsDiffer(
        stage="template",
        kind="prompt",
        key=TEMPLATE_KEY,
        sides=(ours.name, theirs.name),
        n_differing=len(differing),
        n_conversations=len(conversations),
        conversation=conversation.name,
        prompts=(our_prompt.text, their_prompt.text),
        refusals=(our_prompt.refusal, their_prompt.refusal),
    )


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


def split_finding(ours: GgufSide, theirs: TokenSide, split: Split) -> TokensDiffer:
    return TokensDiffer(
        stage="tokens",
        kind="split",
        text=split.text,
        sides=(ours.name, theirs.name),
        tokens=(ours.tokens(split.ours), ours.tokens(split.theirs)),
    )


def first_split(ours: GgufSide, theirs: TokenSide, texts: Sequence[str]) -> TokensDiffer | None:
    """The finding for the first of the texts that the sides tokenize differently, cut as short as can be."""
    split = next(splits(ours, theirs, texts), None)
    return split_finding(ours, theirs, shortest_split(ours, theirs, split)) if split else None
