"""What `blame` finds. Every KL is KL(source || changed) in nats a token; None if logits are not finite."""

from typing import Literal

import msgspec

from faultscope.engine.types import TextUse
from faultscope.llamacpp.builds import Build
from faultscope.quality.perplexity import Evaluation
from faultscope.stats.interval import Interval


class Drift(msgspec.Struct, frozen=True, kw_only=True):
    kl_mean: float | None
    kl_error: float | None
    """One standard error, allowing for neighbouring tokens being alike."""
    share: float | None
    """Of the whole file's KL."""


class Part(Drift, frozen=True, kw_only=True):
    n_bytes_saved: int
    kl_per_mb: float | None
    """For each million bytes saved. None if none are."""


class TensorBlame(Part, frozen=True, kw_only=True):
    """The source with this one tensor of the model's in it."""

    name: str
    role: str
    layer: int | None
    type: str
    source_type: str


class GroupBlame(Part, frozen=True, kw_only=True):
    """Tensors of one role that were swapped in together, since the budget ran out before they were split."""

    role: str
    names: list[str]


class RoleSum(Part, frozen=True, kw_only=True):
    role: str
    n_tensors: int


class LayerSum(Part, frozen=True, kw_only=True):
    layer: int | None
    """None for the tensors outside the layers."""
    n_tensors: int


class TypeChange(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    before: str
    after: str
    n_bytes_added: int


class PlainMix(msgspec.Struct, frozen=True, kw_only=True):
    """The largest of llama-quantize's own mixes within a size, made with the same importance matrix."""

    label: str
    n_bytes: int
    scores: Evaluation
    beaten: bool
    """Whether the search found a measurably better recipe. If not, this mix is the suggestion."""
    kl_difference: Interval | None
    """The KL of what the search found, less this mix's."""


class Suggestion(msgspec.Struct, frozen=True, kw_only=True):
    path: str
    command: str
    """The llama-quantize command that builds it."""
    label: str
    """That of the plain mix which is nearest in size."""
    n_bytes: int
    size_limit: int
    types: dict[str, str]
    changes: list[TypeChange]
    """From the model's types, the most bytes added first."""
    better: Literal["recipe", "model"] | None
    """On a text that the recipe was not fitted to. None for no measurable difference."""
    recipe: Evaluation
    model: Evaluation
    kl_difference: Interval | None
    """The recipe's KL less the model's."""
    plain: PlainMix | None
    """None if no plain mix is that small."""
    n_runs: int
    """Of the search, which all sizes share."""


class Blame(msgspec.Struct, frozen=True, kw_only=True):
    model: str
    source: str
    n_bytes: int
    kl_mean: float | None
    """Of the whole file, as `eval` gives it."""
    kl_error: float | None
    kl_all_swapped: float | None
    """Of the source with all the model's tensors in it. It is `kl_mean` unless their metadata differ."""
    kl_floor: float
    """About what any change to a layer's weights gives, however small, since later values round otherwise."""
    tensors: list[TensorBlame]
    """Worst first. A tensor that equals the source's, or that nothing reads, is left out."""
    groups: list[GroupBlame]
    by_role: list[RoleSum]
    by_layer: list[LayerSum]
    """Of `tensors` alone, since a group spans layers."""
    remainder: Drift
    """The whole file's KL less that of all tensors and groups. It can be negative."""
    tokens_scored: int
    text_used: TextUse | None = None
    n_runs: int
    backend: str
    suggestion: Suggestion | None = None
    """The first of `suggestions`."""
    suggestions: list[Suggestion] = []
    """One for each size, in the order given."""
    notes: list[str] = []
    llama_cpp: Build | None = None
