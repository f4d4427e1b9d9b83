"""What `verify` returns."""

import typing
from typing import Literal

import msgspec

from faultscope.llamacpp.builds import Build

Stage = Literal["file", "template", "tokens", "weights", "memory", "layer", "logits"]
STAGES: tuple[Stage, ...] = typing.get_args(Stage)


class Discrepancy(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One place where the two sides part. A subclass adds the facts of its kind."""

    stage: Stage
    kind: str
    """What sort of difference it is, such as `prompt`, `split` or `other_tensor`."""
    message: str = ""
    """Written from the facts, as `advice` and `details` are."""
    advice: str | None = None
    layer: int | None = None
    tensor: str | None = None
    key: str | None = None
    text: str | None = None
    """The shortest text that is tokenized differently."""
    details: tuple[str, ...] = ()
    """Lines of evidence, to be shown as they are."""


class LayerError(msgspec.Struct, frozen=True, kw_only=True):
    """How far a layer's outputs lie apart when both sides give it one input, relative to what it adds."""

    layer: int
    error: float
    """The median over tokens, in the stretch of the text where that is largest. Not finite after a NaN."""
    tolerance: float

    @property
    def parts(self) -> bool:
        return not self.error <= self.tolerance


class LogitError(msgspec.Struct, frozen=True, kw_only=True):
    """How far the logits lie apart when both sides give the head one input."""

    error: float
    """Relative to the logits' spread."""
    tolerance: float
    kl: float
    """In nats a token."""

    @property
    def parts(self) -> bool:
        return not self.error <= self.tolerance


class Operand(msgspec.Struct, frozen=True, kw_only=True):
    """A tensor of llama.cpp's graph."""

    name: str
    type: str
    shape: tuple[int, ...]
    """In ggml's order: the row length first."""
    is_weight: bool


class Operation(msgspec.Struct, frozen=True, kw_only=True):
    """How far one operation's results lie apart when two runtimes give it one input."""

    op: str
    layer: int | None
    """None after the last layer."""
    n_tokens: int
    backend: str
    result: Operand
    sources: list[Operand]
    error: float
    """Relative to a row's norm. Not finite after a NaN."""
    tolerance: float

    @property
    def parts(self) -> bool:
        return not self.error <= self.tolerance


class ServerDrift(msgspec.Struct, frozen=True, kw_only=True):
    """How far a server's probabilities lie from the file's, or from its baseline's."""

    error: float
    """The mean, over prompts, of the summed squares of the differences of their roots: 0 to 2."""
    tolerance: float
    n_prompts: int
    n_identical: int
    """The prompts whose probabilities are the same to the last digit."""

    @property
    def parts(self) -> bool:
        return not self.error <= self.tolerance


class Verification(msgspec.Struct, kw_only=True):
    """Whether a GGUF and another side compute the same model, and where they part if they don't."""

    model: str
    against: str
    agrees: bool = False
    findings: list[Discrepancy] = []
    """In the order of the stages."""
    warnings: list[Discrepancy] = []
    """Differences that are nobody's mistake, or that change nothing."""
    compared: dict[Stage, str] = {}
    """What each stage looked at."""
    not_compared: dict[Stage, str] = {}
    """Why a stage was left out."""
    layers: list[LayerError] = []
    logits: LogitError | None = None
    operations: list[Operation] = []
    """The first wrong operation of each kernel, in the order in which they ran."""
    drift: ServerDrift | None = None
    llama_cpp: Build | None = None
    """The build that ran the file, if one did."""


def conclude(result: Verification) -> None:
    """Give the verdict once the stages have written what they found, and put that in their order."""
    result.agrees = not result.findings
    for found in (result.findings, result.warnings):
        found.sort(key=lambda each: STAGES.index(each.stage))
    result.compared = {stage: result.compared[stage] for stage in STAGES if stage in result.compared}
