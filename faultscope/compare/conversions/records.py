"""The steps that can be recognized, each in one tensor."""

from typing import ClassVar, Literal

import msgspec

from faultscope.compare.records import CauseKind, Which

SliceState = Literal["zero", "copy", "moved", "other"]


class ConversionStep(msgspec.Struct, frozen=True):
    kind: ClassVar[CauseKind]
    tensor: str


class Permuted(ConversionStep, frozen=True):
    """The same rows in another order or, in a vector, the same values."""

    kind = "row_order"
    within_heads: bool = False
    interleaved: Which | None = None
    """The side whose heads alternate the rows of the two halves that the other keeps apart."""


class Transposed(ConversionStep, frozen=True):
    kind = "transposed"


class Shifted(ConversionStep, frozen=True):
    kind = "shifted"
    offset: float
    """B's values less A's."""


class Rescaled(ConversionStep, frozen=True):
    kind = "rescaled"
    factor: float
    """B's values over A's."""


class Overflowed(ConversionStep, frozen=True):
    """Weights past the range of F16 that one side has lost."""

    kind = "overflow"
    side: Which
    n_infinite: int
    n_clamped: int
    largest: float
    """In the other file."""


class ChangedSlices(ConversionStep, frozen=True):
    """Some parts of a tensor along its last dimension, which are all in one state."""

    indices: list[int]
    state: SliceState
    side: Which | None
    """Where they are zeros or copies."""
    original: int | None
    """The slice of that side which they copy."""


class ChangedExperts(ChangedSlices, frozen=True):
    kind = "experts"


class ChangedTokenRows(ChangedSlices, frozen=True):
    kind = "token_rows"
