"""Which tokens of which text a whole file is scored on."""

from dataclasses import dataclass, replace

from faultscope.base.errors import InputError, option
from faultscope.engine.types import Probe
from faultscope.layout.container import Model

MAX_CONTEXT = 1 << 18
LONG_WINDOW_TOKENS = 256
LONG_WINDOWS = 16
_CHUNK_BATCH = 512


@dataclass(frozen=True, kw_only=True)
class Protocol:
    text: str
    length: int
    """Tokens in a window."""
    count: int | None
    """The most windows. None takes all that the text has."""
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

    def within_context_of(self, model: Model) -> "Protocol":
        context = model.hyperparameter("context_length")
        if self.allow_narrow and context and 2 <= context < self.length:
            return replace(self, length=context)
        return self

    @staticmethod
    def of_probe(probe: Probe) -> "Protocol":
        return Protocol(text=probe.text, length=probe.tokens, count=1, allow_short=probe.allow_short)

    @staticmethod
    def of_long_probe(text: str, chunks: int | None = None) -> "Protocol":
        """Every position is scored, which tells files apart at half the cost of llama-perplexity's way."""
        count = _checked_count(chunks) or LONG_WINDOWS
        return Protocol(
            text=text, length=LONG_WINDOW_TOKENS, count=count, allow_short=True, allow_narrow=True
        )

    @staticmethod
    def of_whole_text(text: str, chunks: int | None = None) -> "Protocol":
        """Every token but the first is scored once."""
        return replace(Protocol.of_long_probe(text), count=_checked_count(chunks), gapless=True)

    @staticmethod
    def of_chunks(text: str, ctx: int, chunks: int | None) -> "Protocol":
        """llama-perplexity's: the second half of each chunk is scored, and markers are spelled out."""
        if not 4 <= ctx <= MAX_CONTEXT:
            raise InputError(f"{option('ctx')} must be from 4 to {MAX_CONTEXT:,}, not {ctx:,}.")
        return Protocol(
            text=text,
            length=ctx,
            count=_checked_count(chunks),
            first_scored=ctx // 2,
            max_batch=_CHUNK_BATCH,
            reads_markers=False,
        )


def _checked_count(chunks: int | None) -> int | None:
    if chunks is not None and chunks < 1:
        raise InputError(f"{option('chunks')} must be at least 1, not {chunks}.")
    return chunks
