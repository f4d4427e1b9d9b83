"""Where two sides part, as facts. report/verify words them by their record and their `kind`."""

from typing import Literal

import msgspec

from faultscope.layout.container.vocabulary import Token
from faultscope.verification.records import Discrepancy, Operation

ConverterStep = Literal["pairing_left_out", "paired", "shifted", "shift_left_out"]


class PromptsDiffer(Discrepancy, frozen=True, kw_only=True):
    """Each pair has the file's side first."""

    sides: tuple[str, str]
    n_differing: int
    n_conversations: int
    conversation: str
    """The first that differs."""
    prompts: tuple[str | None, str | None]
    refusals: tuple[str | None, str | None]
    software: str | None = None
    """The server's, if the other side is one."""
    has_markers: bool = False
    """Whether Ollama's own template has all of the file's markers."""


class TokensDiffer(Discrepancy, frozen=True, kw_only=True):
    """Two ways of splitting `text`, the file's first, and what is known of the cause."""

    sides: tuple[str, str]
    tokens: tuple[list[Token], list[Token]]
    by_rules: bool = False
    """Whether the vocabularies are known to be alike."""
    splitters: tuple[str | None, str] | None = None
    """The file's pre-tokenizer, and one that fits the checkpoint better."""
    n_merges: int = 0
    n_merges_lost: int = 0
    marker_type: str | None = None
    """The type that keeps llama.cpp from looking for a marker."""


class OtherTokens(Discrepancy, frozen=True, kw_only=True):
    """Tokens that have one job or one id, in the file and in the checkpoint."""

    job: Literal["ending", "eos", "opening", "bos", "id"]
    ours: list[Token]
    theirs: list[Token]
    n_differing: int = 0
    """In the vocabulary, of which these are the first."""


class WrongTensor(Discrepancy, frozen=True, kw_only=True):
    """A tensor that is not the rounding that its name suggests."""

    sources: tuple[str, ...] = ()
    """The checkpoint's tensors that it comes from."""
    named_source: str | None = None
    """The one that its name suggests."""
    type: str | None = None
    scale: float | None = None
    gap: float | None = None
    share: float | None = None
    """Of its weights, those that differ."""
    first_row: int | None = None
    n_harmless: int = 0
    """If the sides agree where it is used: how many tensors are like it in that."""


class KeyMismatch(msgspec.Struct, frozen=True):
    key: str
    stored: int | float | str | None
    expected: int | float | str


class Parting(Discrepancy, frozen=True, kw_only=True):
    """Places whose results lie further apart than rounding explains."""

    layers: list[int]
    in_logits: bool
    error: float | None = None
    """The largest."""
    tolerance: float | None = None


class Explained(Parting, frozen=True, kw_only=True):
    """Wrong keys or a converter's step, and the places that improve when that is put right."""

    mismatches: tuple[KeyMismatch, ...]
    step: ConverterStep | None
    error_after: float | None = None


class UntestedWindow(Discrepancy, frozen=True, kw_only=True):
    window: int
    n_tokens: int
    n_tokens_needed: int


class Unrepeatable(Discrepancy, frozen=True, kw_only=True):
    n_differing: int
    n_numbers: int
    largest_difference: float


class WrongKernel(Discrepancy, frozen=True, kw_only=True):
    operation: Operation
    """The first in which it is wrong."""
    n_wrong: int
    n_runs: int
    architecture: str | None
    label: str | None


class CostlyRounding(Discrepancy, frozen=True, kw_only=True):
    type: str
    kl: float


class DamagedFile(Discrepancy, frozen=True, kw_only=True):
    argument: str
    """The file, as a command takes it."""


class ServerDiffers(Discrepancy, frozen=True, kw_only=True):
    """What a server has, beside what the file or the baseline leads one to expect."""

    software: str
    served: str | None
    by_baseline: bool
    expected: str | int | None = None
    found: str | int | None = None


class ServerDrifts(ServerDiffers, frozen=True, kw_only=True):
    """`prompt` is the one after which the two predictions lie furthest apart."""

    drift: float
    tolerance: float
    prompt: str
    predictions: tuple[dict[str, float], dict[str, float]]
