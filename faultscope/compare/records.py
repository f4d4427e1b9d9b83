"""What a comparison and a provenance report hold. These are the JSON, once report/ has worded them."""

from typing import ClassVar, Literal

import msgspec

from faultscope.layout.bitmap import Site
from faultscope.layout.bitmap.summary import Summary
from faultscope.layout.container import Problem
from faultscope.llamacpp.builds import Build
from faultscope.quality.perplexity import Evaluation
from faultscope.quality.ranking import Ranking
from faultscope.speed.records import Benchmark

WeightsKind = Literal[
    "row_order", "transposed", "shifted", "rescaled", "overflow", "experts", "token_rows", "foreign_shard"
]
"""Each says more exactly than `different_weights` how the weights differ."""

CauseKind = Literal[
    "tokenizer",
    "chat_template",
    WeightsKind,
    "different_weights",
    "bit_flips",
    "head_tying",
    "type_mix",
    "shape_fallback",
    "imatrix",
    "requantized",
    "unexplained",
    "metadata",
    "order_or_alignment",
]
"""In the order of a report: what changes behaviour most comes first."""

Change = Literal[
    "only_a",
    "only_b",
    "reshaped",
    "incomplete",
    "retyped",
    "flipped",
    "rounded",
    "overwritten",
    "different",
    "undecoded",
]
Head = Literal["tied", "copy", "separate"]
RouteKind = Literal["direct", "requantized", "other_weights", "unknown"]
PlanName = Literal["standard", "imatrix", "pure"]
YesOrNo = Literal["yes", "no", "unknown"]
Which = Literal["a", "b"]
Scalar = int | float | bool | str


class Reason(msgspec.Struct, frozen=True):
    """The facts of one cause. Its subclasses, in `faultscope.compare.causes.records`, hold them."""

    kind: ClassVar[CauseKind]


class Cause(msgspec.Struct, frozen=True):
    kind: CauseKind
    message: str
    evidence: Reason
    """The facts that the message words."""


class TensorChange(msgspec.Struct, frozen=True, kw_only=True):
    """A tensor that is not the same in both files. What was not measured is None."""

    name: str
    role: str
    layer: int | None
    change: Change
    type_a: str | None
    type_b: str | None
    shape_a: tuple[int, ...] | None
    shape_b: tuple[int, ...] | None
    bytes_a: int
    bytes_b: int
    blocks: int | None = None
    differing_blocks: int | None = None
    differing_bits: int | None = None
    max_error: float | None = None
    rms_error: float | None = None
    relative_error: float | None = None
    """The norm of the difference over the norm of A's tensor."""
    explained_by: CauseKind | None = None
    """Set if the change is a converter's step, such as `row_order`."""


class ItemChange(msgspec.Struct, frozen=True):
    """One place in an array. A side that is too short has None, and a token's type shows by its name."""

    index: int
    a: Scalar | None
    b: Scalar | None
    token: str | None = None
    """The token's text, in an array of types or scores."""


class ArrayChange(msgspec.Struct, frozen=True):
    length_a: int
    length_b: int
    differing: int
    """Among the places that both have."""
    items: list[ItemChange]
    """The first few hundred."""


class KeyChange(msgspec.Struct, frozen=True, kw_only=True):
    """A metadata key that is not the same in both files. An array shows as its type and length."""

    key: str
    kind: CauseKind
    change: Literal["only_a", "only_b", "changed"]
    a: Scalar | None
    b: Scalar | None
    detail: str | None = None
    text_diff: list[str] = []
    stored_as: tuple[str, str] | None = None
    """The value's type in A and in B, if these differ."""
    array: ArrayChange | None = None
    token_a: str | None = None
    """The text of the token that an id stands for."""
    token_b: str | None = None
    assumed: str | None = None
    """What llama.cpp takes for the file that lacks the key, if it tells."""
    bit: int | None = None
    """The address in B, if the values lie one bit apart and so may also be a flip."""


class Flip(msgspec.Struct, frozen=True):
    """One bit that differs, as the sounder file's header describes it."""

    bit_a: int
    bit_b: int
    site: Site
    value_a: float | int | None
    value_b: float | int | None


class Mark(msgspec.Struct, frozen=True, kw_only=True):
    """What the bytes show about one question. A subclass has the facts, and `evidence` their words."""

    answer: YesOrNo
    evidence: str = ""
    tensors: list[str] = []
    """Those that bear the mark."""


class TypeChoice(msgspec.Struct, frozen=True):
    tensor: str
    type: str
    expected: str
    row_length: int


class RecipeMatch(msgspec.Struct, frozen=True, kw_only=True):
    """A file's types beside those that llama.cpp chooses for its label."""

    nearest: PlanName | None
    """The way of running the quantizer that explains most types; None if llama.cpp can't say."""
    message: str = ""
    label: str | None = None
    failure: str | None = None
    """Why llama.cpp can't say."""
    fallbacks: list[TypeChoice] = []
    departures: list[TypeChoice] = []
    """From the standard recipe, or from its form with an importance matrix if that is the nearest."""


class RouteFromSource(msgspec.Struct, frozen=True, kw_only=True):
    """How a file's sampled bytes follow from a source model."""

    source: str
    route: RouteKind
    through: list[str]
    message: str = ""
    tensors: dict[str, str | None]
    """For each matrix `direct`, or the type on the way that reproduces its bytes, or None."""
    n_unrelated: int
    """The tensors that are no rounding of the source's."""
    n_missed: int
    """Those that are one, but that no route reproduces."""
    relative_error: float | None


class Provenance(msgspec.Struct, frozen=True, kw_only=True):
    """Where a file came from. `claims` is what its metadata says; the rest is what it shows."""

    claims: dict[str, Scalar]
    head: Head | None
    recipe: RecipeMatch
    imatrix: Mark
    bf16_origin: Mark
    quantized_up: Mark
    route: RouteFromSource | None


class TracedSummary(Summary, frozen=True, kw_only=True):
    provenance: Provenance


class RoleInLayer(msgspec.Struct, frozen=True):
    """The tensors of one role in one layer."""

    role: str
    layer: int | None
    type: str
    bits_per_weight: float


class FileOutline(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    file_bytes: int
    architecture: str | None
    label: str | None
    head: Head | None
    tensor_count: int
    types: dict[str, int]
    bits_per_weight: float | None
    bits_by_role: dict[str, float]
    bits_by_layer: dict[int, float]
    streamed_bytes_per_token: int
    cells: list[RoleInLayer]
    problems: list[Problem]
    provenance: Provenance | None
    """Worked out when types or rounding differ, or when a source is given."""


class Consequence(msgspec.Struct, frozen=True):
    """What `check` finds in one file's header and not in the other's."""

    side: Which
    kind: str
    message: str


class PairEvaluation(Evaluation, frozen=True, kw_only=True):
    """B evaluated against A, and both against their source if one was given."""

    better: Which | None = None
    """The file that drifts less from the source. None for no measurable difference, or without a source."""
    against_source: Ranking | None = None
    """The figures behind `better`. None if they were not measured."""


class Comparison(msgspec.Struct, frozen=True, kw_only=True):
    same: bool
    verdict: str = ""
    layout_only: bool
    causes: list[Cause]
    a: FileOutline
    b: FileOutline
    size_difference: dict[str, int]
    """B's bytes less A's, in parts that add up to the whole difference."""
    closer_to_source: Literal["a", "b", "neither"] | None
    """By the error of sampled weights, which says little of which file is better."""
    identical_tensors: int | None
    tensors: list[TensorChange]
    metadata: list[KeyChange]
    flipped_bits: list[int]
    """Addresses in B."""
    flips: list[Flip]
    """Where each of them lies, if they are few."""
    consequences: list[Consequence] = []
    evaluation: PairEvaluation | None = None
    benchmark: Benchmark | None = None
    notes: list[str] = []
    failed: list[CauseKind] | None = None
    """The kinds of cause that fail the gate. None if there was no gate."""
    llama_cpp: Build | None = None
