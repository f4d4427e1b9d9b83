"""What a file's bytes show of its history."""

import msgspec

from faultscope.compare.records import Answer, PlanName, RouteKind, TypeChoice


class Mark(msgspec.Struct, frozen=True):
    """The answer to one question. The subclass says what it rests on."""

    answer: Answer
    tensors: list[str] = []
    """Those that bear the mark."""


class Unread(Mark, frozen=True):
    """Only the header was read."""


class NothingKeepsMark(Mark, frozen=True):
    pass


class TypeNeedsImatrix(Mark, frozen=True, kw_only=True):
    type: str


class NoWeightedType(Mark, frozen=True):
    """No layer has a type that an importance matrix affects."""


class SearchedScales(Mark, frozen=True, kw_only=True):
    n_searched: int
    """The sampled blocks whose scale only a weighted search gives."""
    n_blocks: int


class PlainlyReproduced(Mark, frozen=True):
    """Quantizing the source without an importance matrix gives every sampled tensor."""


class OnlyEmbeddingReproduced(Mark, frozen=True):
    """Plain quantizing gives the embedding, which never takes an importance matrix, but not the layers."""


class OnlyBf16Bits(Mark, frozen=True, kw_only=True):
    types: list[str]


class MoreBitsThanBf16(Mark, frozen=True, kw_only=True):
    n_tensors: int


class SkippedLevels(Mark, frozen=True, kw_only=True):
    most_levels: int
    """The most different values in a run of 32 weights."""


class NoSkippedLevels(Mark, frozen=True, kw_only=True):
    n_tensors: int


class RecipeFit(msgspec.Struct, frozen=True, kw_only=True):
    """A file's types beside those that llama.cpp chooses for its label."""

    nearest: PlanName | None
    label: str | None = None
    failure: str | None = None
    """Why llama.cpp can't say."""
    fallbacks: list[TypeChoice] = []
    departures: list[TypeChoice] = []


class SourceTrace(msgspec.Struct, frozen=True, kw_only=True):
    """How a file's sampled tensors follow from a source model."""

    source: str
    route: RouteKind
    through: list[str]
    tensors: dict[str, str | None]
    n_unrelated: int
    """The tensors that are no rounding of the source's."""
    n_missed: int
    """Those that are one, but that no route reproduces."""
    relative_error: float | None
