"""What the engine is asked, and what it measures."""

import enum
import math
from importlib import resources
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec

from faultscope.base.errors import InputError, option
from faultscope.base.files import StrPath, read_text
from faultscope.faults.running import Strike
from faultscope.llamacpp.builds import Build
from faultscope.tasks import TaskSet

DEFAULT_TOKENS = 128
MAX_TOKENS = 1 << 13
MAX_WINDOWS = 1 << 10
COLLAPSE_RATIO = 2.0
# exp() of anything larger is no longer a finite JSON number.
_LARGEST_LOG = 709.0

TokenCount = Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]


class Probe(msgspec.Struct, frozen=True, kw_only=True):
    """The first `windows` runs of `tokens` tokens of a text. Each is decoded alone, as one batch."""

    text: str
    tokens: int = DEFAULT_TOKENS
    """Counting BOS, if the vocabulary adds one."""
    windows: int = 1
    allow_short: bool = False
    """A text with fewer tokens is then used whole."""
    tasks: TaskSet | None = None
    """Questions that faults are also judged by."""
    reads_markers: bool = False
    """A marker such as <|im_start|> is then its control token. Stored probes without this spelled it out."""

    def __post_init__(self) -> None:
        if not 2 <= self.tokens <= MAX_TOKENS:
            raise InputError(f"A probe takes 2 to {MAX_TOKENS:,} tokens, not {self.tokens:,}.")
        if not 1 <= self.windows <= MAX_WINDOWS:
            raise InputError(f"A probe takes 1 to {MAX_WINDOWS:,} windows, not {self.windows:,}.")


def probe_text(path: StrPath | None) -> str:
    """A user's text, or the built-in passage. One final newline is dropped, as llama-perplexity does."""
    built_in = resources.files("faultscope.engine") / "passage.txt"
    return (built_in.read_text("utf-8") if path is None else read_text(path)).removesuffix("\n")


def long_passage() -> str:
    """A built-in text of many kinds, which shares nothing with the default probe's."""
    return (resources.files(__package__) / "long_passage.txt").read_text("utf-8").removesuffix("\n")


def make_probe(
    *, text: StrPath | None = None, passage: str | None = None, tokens: int | None = None, windows: int = 1
) -> Probe:
    """From a file, a string or the built-in passage. Without `tokens`, a short text is used whole."""
    if text is not None and passage is not None:
        raise InputError(f"{option('text')} and {option('passage')} both give the probe. Give one.")
    content = probe_text(text) if passage is None else passage.removesuffix("\n")
    if not content or content.isspace():
        raise InputError(
            f"{text or option('passage')} is blank, so there is nothing to score. Give some text."
        )
    return Probe(
        text=content,
        reads_markers=True,
        tokens=DEFAULT_TOKENS if tokens is None else tokens,
        windows=windows,
        allow_short=tokens is None,
    )


class Sharing(NamedTuple):
    """Engines that are given the same one, for one file and the same settings, hold its weights once."""

    repacked: Path | None
    """A `system.memory_file`. Without one, each has its own copy of the weights that llama.cpp repacks."""


class TextUse(msgspec.Struct, frozen=True, kw_only=True):
    """How much of a text was run, from its start."""

    n_tokens: int
    n_characters: int
    """About as many as those tokens spell. It equals `n_characters_total` only if nothing was cut off."""
    n_characters_total: int
    built_in: bool
    markers: Literal["as_tokens", "spelled_out"] | None
    """How markers such as <|im_start|> were read, if that part has any."""

    @property
    def is_cut(self) -> bool:
        """Whether some of a user's text was left out."""
        return self.n_characters < self.n_characters_total and not self.built_in

    @property
    def notes(self) -> list[str]:
        """What someone who gave the text would not expect."""
        notes = []
        if self.is_cut:
            notes.append(
                f"Only the first {self.n_tokens:,} tokens of the text were used: about "
                f"{self.n_characters:,} of its {self.n_characters_total:,} characters."
            )
        if self.markers == "as_tokens":
            notes.append("The text has markers of the model's control tokens, and they were read as those.")
        elif self.markers == "spelled_out":
            notes.append(
                "The text has markers of the model's control tokens. They were spelled out as plain text, as "
                "llama-perplexity does, which is not how a chat gives them to the model."
            )
        return notes


class Baseline(msgspec.Struct, frozen=True, kw_only=True):
    """The clean model on the probe, and what it ran on."""

    nll: float
    """Mean negative log-likelihood of the next tokens, in nats."""
    tokens_scored: int
    logits_sha256: str
    """With lanes, it covers their number and a clean lane's logits too."""
    backend: str
    """The back end that really ran, such as `CPU` or `CUDA`."""
    device: str
    cpu_features: str
    versions: dict[str, str]
    replay: bool
    head_shortcut: bool
    pass_s: float
    """One full pass over every window."""
    vocabulary_size: int
    tokens_used: int
    """How many embedding rows the probe reads."""
    experts: int
    experts_used: int
    """Of the `experts` in all layers together, how many the probe is routed to."""
    notes: list[str]
    lanes: int = 1
    """How many faults share a pass."""
    text_used: TextUse | None = None
    llama_cpp: Build | None = None
    """None in a run that an earlier release stored."""

    @property
    def ppl(self) -> float:
        return saturating_exp(self.nll)


Status = Literal["ran", "rejected", "crashed", "timeout"]
Method = Literal["unread", "head", "replay", "full_pass", "vocabulary", "reload"]
Reading = bool | int | float | str | list[str] | None
Readings = dict[str, Reading]
"""What a metric records of one trial. True and False are an event, and a number is a value."""


class Measurement(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, gc=False):
    """The raw metrics of one trial. Numbers are None unless it ran and its logits are finite."""

    status: Status = "ran"
    method: Method | None = None
    nll: float | None = None
    kl_mean: float | None = None
    """KL(clean || faulty) in nats, averaged over the scored positions."""
    top1_changed: int | None = None
    identical: bool = False
    flat: bool = False
    """Every token is equally likely everywhere, which is how K-quants often swallow a NaN."""
    retokenized: bool = False
    """The faulty file splits the probe into other tokens. It is scored on the clean ones."""
    detail: str | None = None
    seconds: float = 0.0
    clean_nll: float | None = None
    """Set when the trial has a clean baseline of its own, because it runs in a lane or splits the probe."""
    depth: int | None = None
    """The first layer that the fault can change, which chooses its noise floor."""
    value_before: float | int | None = None
    value_after: float | int | None = None
    """The number that was struck. In JSON, one that is not finite is null."""
    strikes: tuple[Strike, ...] = ()
    """What a fault in an activation or the cache hit."""


class NoiseFloor(msgspec.Struct, frozen=True):
    """How far harmless control flips move each figure."""

    kl_mean: float
    ppl_change: float
    """The largest `abs(ppl_ratio - 1)`."""
    top1_changed: int
    controls: int
    kl_by_depth: dict[int, float] = {}
    """The floor for faults from each of these layers up to the next. A later fault disturbs less."""

    def kl_at(self, depth: int | None) -> float:
        """The drift up to which a fault that first changes that layer is benign."""
        floor = self.kl_mean
        for first_layer, kl in self.kl_by_depth.items():
            if depth is not None and first_layer <= depth:
                floor = kl
        return floor


class Continuation(msgspec.Struct, frozen=True, kw_only=True):
    """A greedy continuation of a prompt."""

    status: Status = "ran"
    tokens: tuple[int, ...] = ()
    text: str = ""
    non_finite: bool = False
    """It stopped at logits that are not finite."""
    leaders: tuple[tuple[tuple[int, float], ...], ...] = ()
    """At each step the likeliest tokens, best first, with how far each one's logit lies below the best."""


class Outcome(enum.StrEnum):
    MASKED = "masked"
    BENIGN = "benign"
    DEGRADED = "degraded"
    COLLAPSED = "collapsed"
    NON_FINITE = "non_finite"
    REJECTED = "rejected"
    CRASHED = "crashed"
    TIMEOUT = "timeout"

    @property
    def hard(self) -> bool:
        """The model ran and is ruined."""
        return self in (Outcome.COLLAPSED, Outcome.NON_FINITE)

    @property
    def loud(self) -> bool:
        """The model didn't run."""
        return self in (Outcome.REJECTED, Outcome.CRASHED, Outcome.TIMEOUT)


def saturating_exp(log_value: float) -> float:
    """A perplexity or a ratio from its logarithm. Ruinous faults pass any float, so it stops at 8e307."""
    return math.exp(min(log_value, _LARGEST_LOG))


def log_ppl_ratio(measured: Measurement, clean_nll: float) -> float | None:
    """The rise in log-loss over the clean pass, or over the trial's own baseline if it has one."""
    if measured.nll is None:
        return None
    return measured.nll - (clean_nll if measured.clean_nll is None else measured.clean_nll)


def collapse_nats(collapse_ratio: float = COLLAPSE_RATIO) -> float:
    """The rise in log-loss from which a model that still runs is a hard failure."""
    return math.log(collapse_ratio)


def judge(
    measured: Measurement, *, clean_nll: float, floor_kl: float, collapse_ratio: float = COLLAPSE_RATIO
) -> Outcome:
    if measured.status != "ran":
        return Outcome(measured.status)
    rise = log_ppl_ratio(measured, clean_nll)
    if rise is None:
        return Outcome.NON_FINITE
    if measured.identical:
        return Outcome.DEGRADED if measured.retokenized else Outcome.MASKED
    if measured.flat or rise >= collapse_nats(collapse_ratio):
        return Outcome.COLLAPSED
    within_floor = measured.kl_mean is not None and measured.kl_mean <= floor_kl
    return Outcome.BENIGN if within_floor and not measured.retokenized else Outcome.DEGRADED
