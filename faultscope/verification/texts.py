"""The stages that need no weights: what the sides make of conversations, and how they split texts."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from faultscope.layout.container.chat_template import TEMPLATE_KEY, Prompt
from faultscope.verification.findings import PromptsDiffer, TokensDiffer
from faultscope.verification.gguf_side import GgufSide
from faultscope.verification.sides import Conversation, TokenSide


class Split(NamedTuple):
    """A text that two sides tokenize differently."""

    text: str
    ours: list[int]
    theirs: list[int]


def compare_prompts(
    conversations: Sequence[Conversation], ours: Sequence[Prompt], theirs: Sequence[Prompt], their_name: str
) -> PromptsDiffer | None:
    """The first conversation that the file and a side spell differently. Both may refuse one."""
    spelt = zip(conversations, ours, theirs, strict=True)
    differing = [(conversation, a, b) for conversation, a, b in spelt if a.text != b.text]
    if not differing:
        return None
    conversation, our_prompt, their_prompt = differing[0]
    return PromptsDiffer(
        stage="template",
        kind="prompt",
        key=TEMPLATE_KEY,
        sides=("the file", their_name),
        n_differing=len(differing),
        n_conversations=len(conversations),
        conversation=conversation.name,
        prompts=(our_prompt.text, their_prompt.text),
        refusals=(our_prompt.refusal, their_prompt.refusal),
    )


def splits(ours: TokenSide, theirs: TokenSide, texts: Sequence[str]) -> Iterator[Split]:
    """Those of the texts that the sides tokenize differently."""
    both = map(Split, texts, ours.tokenize(texts), theirs.tokenize(texts))
    return (split for split in both if split.ours != split.theirs)


def shortest_finding(ours: GgufSide, theirs: TokenSide, split: Split, **facts: Any) -> TokensDiffer:
    """The finding for a text, out of which stretches are cut for as long as the sides still differ."""
    n_cut = len(split.text) // 2
    while n_cut:
        text = split.text
        cuts = dict.fromkeys(text[:start] + text[start + n_cut :] for start in range(0, len(text), n_cut))
        if shorter := next(splits(ours, theirs, list(cuts)), None):
            split = shorter
            n_cut = min(n_cut, len(split.text) // 2)
        else:
            n_cut //= 2
    return replace(split_finding(ours, theirs, split), **facts)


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
    return shortest_finding(ours, theirs, split) if split else None
