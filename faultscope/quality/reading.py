"""How one file reads what is scored: its windows of tokens. Use it only inside a worker."""

import array
import contextlib
import itertools
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

from faultscope.base.errors import InputError, option
from faultscope.engine.types import TextUse
from faultscope.engine.windows import require_tokens, text_tokens, text_use, token_stream
from faultscope.layout.container import Model
from faultscope.layout.container.chat_template import TEMPLATE_KEY, dates, spell
from faultscope.layout.container.jinja.values import TODAY
from faultscope.llamacpp.runtime import LoadedModel
from faultscope.quality.conversations import Reply, built_in_conversations
from faultscope.quality.protocol import Protocol

# A conversation in which each turn says what it is.
_TURNS = {
    "the system turn": "system",
    "an earlier question": "user",
    "an earlier reply": "assistant",
    "the last question": "user",
}


class ScoredWindow(NamedTuple):
    """Tokens that are decoded alone."""

    tokens: Sequence[int]
    n_given: int
    """How many of them only lead in. The rest are predicted, and scored."""

    @property
    def targets(self) -> Sequence[int]:
        return self.tokens[self.n_given :]


class TokenizedText(NamedTuple):
    windows: list[ScoredWindow]
    plain_tokens: Sequence[int]
    """The text's own, without any template. Files can be compared only if these are equal."""
    text_used: TextUse
    prompt_parts: tuple[str, ...] = ()
    """What its template puts in a prompt, whether or not the text has such a conversation."""


class RejectedError(InputError):
    """A file's chat template gives no prompt for a conversation."""


def read_text_windows(loaded: LoadedModel, protocol: Protocol) -> TokenizedText:
    overlap = int(protocol.gapless)
    stream = token_stream(loaded, protocol.text, reads_markers=protocol.reads_markers)
    # One token more than is wanted tells whether the text goes on.
    n_wanted = protocol.count and protocol.count * (protocol.length - overlap) + overlap
    tokens = array.array("i", itertools.islice(stream, n_wanted and min(n_wanted + 1, sys.maxsize)))
    length = max(min(protocol.length, len(tokens)), 2) if protocol.allow_short else protocol.length
    require_tokens(len(tokens), length)
    shortest = 2 if protocol.gapless else length
    starts = range(0, len(tokens) - shortest + 1, length - overlap)[: protocol.count]
    n_used = min(starts[-1] + length, len(tokens))
    used = text_use(loaded, protocol.text, tokens, n_used, reads_markers=protocol.reads_markers)
    parts = [tokens[start : start + length] for start in starts[protocol.n_skipped :]]
    if loaded.bos is not None:
        # As in llama-perplexity, it takes the place of a window's first token.
        for part in parts:
            part[0] = loaded.bos
    return TokenizedText(
        [ScoredWindow(part, protocol.first_scored + 1) for part in parts], tokens[:n_used], used
    )


def read_replies(
    model: Model, loaded: LoadedModel, protocol: Protocol, base: TokenizedText | None
) -> TokenizedText:
    """A window for each reply: the prompt that a server would make for this file, and then the reply.

    A reply keeps the tokens that it has for the `base`, so both predict the same ones whatever their prompts.
    """
    replies, windows = protocol.replies[: protocol.count], []
    for index, reply in enumerate(replies):
        prompt = _spelled(model, loaded, reply, answered=False)
        given = text_tokens(loaded, prompt, reads_markers=True)
        targets = base.windows[index].targets if base else _reply_tokens(model, loaded, reply, prompt, given)
        windows.append(ScoredWindow(array.array("i", [*given, *targets]), len(given)))
    contents = [reply.message["content"] for reply in replies]
    used = TextUse(
        n_tokens=sum(len(window.targets) for window in windows),
        n_characters=sum(map(len, contents)),
        n_characters_total=sum(len(reply.message["content"]) for reply in protocol.replies),
        built_in=protocol.text == built_in_conversations().rstrip(),
        markers=None,
    )
    parts = _prompt_parts(model, loaded)
    if base and (lost := [part for part in base.prompt_parts if part not in parts]):
        raise RejectedError(
            f"The chat template of {model.name} leaves out {' and '.join(lost)}, which the base's keeps."
        )
    return TokenizedText(
        windows, [token for text in contents for token in _following(loaded, text)], used, parts
    )


def _prompt_parts(model: Model, loaded: LoadedModel) -> tuple[str, ...]:
    """Which parts of a conversation reach the prompt. Losing one moves too few tokens for a mean to show."""
    turns = [{"role": role, "content": part} for part, role in _TURNS.items()]
    # Some templates take no system turn.
    for history in (turns, turns[1:]):
        with contextlib.suppress(RejectedError):
            prompt = _spelled(model, loaded, Reply("", history, {}, None), answered=False)
            unprompted = _spelled(model, loaded, Reply("", history[:-1], history[-1], None), answered=True)
            parts = [part for part in _TURNS if part in prompt]
            return tuple(parts if prompt == unprompted else [*parts, "the generation prompt"])
    return ()


def _reply_tokens(
    model: Model, loaded: LoadedModel, reply: Reply, prompt: str, given: list[int]
) -> list[int]:
    """What the model would have to write after its prompt, up to the token that ends its turn."""
    whole, content = _spelled(model, loaded, reply, answered=True), reply.message["content"].strip()
    # Some templates prompt with more than they keep of a finished turn, such as the opening of a thought.
    start = len(prompt) if whole.startswith(prompt) else whole.rfind(content) if content else -1
    if start < 0 or not whole[start:].strip():
        raise RejectedError(f"{reply.where}: the chat template of {model.name} leaves out a reply.")
    # A tokenizer treats the start of its input specially, so the prompt leads in unless the two merge.
    joined = text_tokens(loaded, prompt + whole[start:], reads_markers=True)
    is_clean_cut = joined[: len(given)] == given
    tokens = joined[len(given) :] if is_clean_cut else _following(loaded, whole[start:], special=True)
    ends = [index for index, token in enumerate(tokens) if loaded.ends_generation(token)]
    return tokens[: ends[-1] + 1] if ends else tokens


def _following(loaded: LoadedModel, text: str, *, special: bool = False) -> list[int]:
    """A text's tokens without BOS."""
    return loaded.tokenize(text, special=special)[loaded.bos is not None :]


def _spelled(model: Model, loaded: LoadedModel, reply: Reply, *, answered: bool) -> str:
    """The conversation up to a reply, or with it. The day is fixed, so that figures are the same tomorrow."""
    template = (reply.tools and model.get(f"{TEMPLATE_KEY}.tool_use")) or model.get(TEMPLATE_KEY)
    if not isinstance(template, str):
        raise RejectedError(f"{model.name} has no chat template, which {option('chat')} needs.")
    variables: dict[str, Any] = {
        **dates(TODAY),
        "strftime_now": TODAY.strftime,
        "messages": [*reply.history, reply.message] if answered else reply.history,
        "add_generation_prompt": not answered,
    }
    for name in ("bos_token", "eos_token"):
        token = model.get(f"tokenizer.ggml.{name}_id")
        tokens = [token] if isinstance(token, int) and 0 <= token < loaded.vocabulary_size else []
        variables[name] = loaded.detokenize(tokens)
    if reply.tools:
        variables["tools"] = reply.tools
    text, reason = spell(template, variables)
    if not text:
        raise RejectedError(f"{model.name} rejects {reply.where}: {reason or 'its template writes nothing'}.")
    return text
