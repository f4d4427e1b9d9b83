"""What a file's bytes show of its history."""

from faultscope.compare.records import Mark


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
