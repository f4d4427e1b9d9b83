"""Which tokens of which text a whole file is scored on."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from faultscope.base.arguments import Count, check_argument
from faultscope.base.errors import InputError, option
from faultscope.engine.options import RunOptions
from faultscope.engine.types import Probe, long_passage, make_probe
from faultscope.layout.container import Model
from faultscope.quality.conversations import Reply, built_in_conversations, replies_in

MAX_CONTEXT = 1 << 18
LONG_WINDOW_TOKENS = 256
LONG_WINDOWS = 16
_CHUNK_BATCH = 512


class ScoringOptions(RunOptions, total=False):
    """For a function that scores whole files. `ctx` is the length of a window in llama-perplexity's way."""

    ctx: Annotated[int, Meta(ge=4, le=MAX_CONTEXT)] | None


@dataclass(frozen=True, kw_only=True)
class Protocol:
    text: str
    length: int
    """Tokens in a window."""
    count: int | None
    """The most windows. None takes all that the text has."""
    n_skipped: int = 0
    """How many of those are passed over at the start."""
    first_scored: int = 0
    """The first position whose prediction counts."""
    max_batch: int = MAX_CONTEXT
    allow_short: bool = False
    """A text of less than one window is then used whole."""
    allow_narrow: bool = False
    """Windows are then cut to the model's context."""
    gapless: bool = False
    """Each window then begins with the last token of the one before, and the last window may be short."""
    reads_markers: bool = True
    replies: tuple[Reply, ...] = ()
    """If the text is conversations, each of these is a window, as long as its prompt and it need."""

    def within_context_of(self, model: Model) -> "Protocol":
        context = model.hyperparameter("context_length")
        if self.allow_narrow and context and 2 <= context < self.length:
            return replace(self, length=context)
        return self

    @staticmethod
    def of(options: ScoringOptions, *, long: bool = False, chat: bool = False) -> "Protocol":
        """A user's text is scored whole, and otherwise the probe, or with `long` the longer built-in text."""
        text, passage = options.get("text"), options.get("passage")
        tokens, windows, ctx = options.get("tokens"), options.get("windows"), options.get("ctx")
        is_own = text is not None or passage is not None
        if (chat or long) and not is_own:
            passage = built_in_conversations() if chat else long_passage()
        probe = make_probe(text=text, passage=passage, tokens=tokens)
        check_argument("windows", windows, Count | None)
        if chat:
            if tokens is not None or ctx is not None:
                name = option("tokens" if ctx is None else "ctx")
                raise InputError(f"{option('chat')} scores whole replies, so leave out {name}.")
            replies = replies_in(probe.text, text_name(options, chat=True))
            return Protocol(text=probe.text, length=2, count=windows, max_batch=_CHUNK_BATCH, replies=replies)
        if tokens is not None and (long or ctx is not None):
            name = option("long" if ctx is None else "ctx")
            raise InputError(f"{name} replaces the probe, so give either {name} or {option('tokens')}.")
        if ctx is not None:
            return Protocol.of_chunks(probe.text, ctx, windows)
        if is_own and tokens is None:
            # Every token but the first is scored once.
            return replace(Protocol.of_long_probe(probe.text), count=windows, gapless=True)
        if long:
            return replace(Protocol.of_long_probe(probe.text), count=windows or LONG_WINDOWS)
        return replace(Protocol.of_probe(probe), count=windows or 1)

    @staticmethod
    def of_probe(probe: Probe) -> "Protocol":
        return Protocol(
            text=probe.text, length=probe.tokens, count=probe.windows, allow_short=probe.allow_short
        )

    @staticmethod
    def of_long_probe(text: str) -> "Protocol":
        """The protocol that scores every position, at half the cost of llama-perplexity's."""
        return Protocol(
            text=text, length=LONG_WINDOW_TOKENS, count=LONG_WINDOWS, allow_short=True, allow_narrow=True
        )

    @staticmethod
    def of_chunks(text: str, ctx: int, count: int | None) -> "Protocol":
        """llama-perplexity's: the second half of each chunk is scored, and markers are spelled out."""
        return Protocol(
            text=text,
            length=ctx,
            count=count,
            first_scored=ctx // 2,
            max_batch=_CHUNK_BATCH,
            reads_markers=False,
        )


def text_name(options: ScoringOptions, *, long: bool = False, chat: bool = False) -> str:
    """What to call the text, without any folder."""
    if (path := options.get("text")) is not None:
        return Path(path).name
    if options.get("passage") is not None:
        return "the given passage"
    return f"the built-in {'conversations' if chat else 'long text' if long else 'passage'}"
