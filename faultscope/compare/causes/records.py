"""The causes, as facts. A record's fields are the `evidence` of the JSON, so they can't be renamed."""

from typing import Literal

from faultscope.compare.conversions.records import ConversionStep
from faultscope.compare.records import CauseKind, PlanName, Reason, Scalar, Which, YesOrNo
from faultscope.layout.container import Problem

HeadRelation = Literal[
    "byte copy", "byte copy of the other file's", "same weights", "other weights", "not compared"
]
ImatrixUse = Literal["in one only", "shown in one", "different ones", "claimed", "types"]


class KeysDiffer(Reason, frozen=True):
    keys: list[str]


class MetadataDiffers(KeysDiffer, frozen=True):
    kind = "metadata"
    hyperparameters: list[str]
    """Those of the keys that change what the model computes."""


class TokenizersDiffer(KeysDiffer, frozen=True):
    kind = "tokenizer"


class TemplatesDiffer(KeysDiffer, frozen=True):
    kind = "chat_template"


class VersionsDiffer(Reason, frozen=True):
    kind = "metadata"
    versions: tuple[int, int]


class Converted(Reason, frozen=True):
    """Steps of one kind."""

    tensors: list[str]
    steps: list[ConversionStep]
    tokens: dict[int, str]
    """By id, the text of the tokens whose rows the steps name."""

    @property
    def kind(self) -> CauseKind:  # type: ignore[override]
        return self.steps[0].kind


class ForeignShards(Reason, frozen=True):
    """Some files of a set differ throughout, and the others don't."""

    kind = "foreign_shard"
    sides: list[Which]
    """Those that are split so."""
    shards: list[int]
    """Counted from 1, as in the files' names."""
    files: list[str]
    tensors: list[str]


class DifferentWeights(Reason, frozen=True):
    kind = "different_weights"
    other_weights: list[str]
    reshaped: list[str]
    unmatched: list[str]
    same_family: bool


class BitFlips(Reason, frozen=True):
    kind = "bit_flips"
    count: int
    tensors: list[str]
    classes: dict[str, int]
    outside_tensors: int
    """How many lie in the header or the padding."""
    header_borrowed_by: Which | None
    """The side that was read through the other's header."""


class HeadTying(Reason, frozen=True):
    kind = "head_tying"
    tied: Which
    head_type: str
    head_bytes: int
    head_and_embedding: HeadRelation
    tied_embedding_type: str
    untied_embedding_type: str | None


class TypeMix(Reason, frozen=True):
    kind = "type_mix"
    tensors: list[str]
    bytes: int
    """B's less A's."""
    labels: list[str]
    recipes: list[PlanName | None]


class ShapeFallback(Reason, frozen=True):
    kind = "shape_fallback"
    tensors: list[str]
    bytes: int


class ImatrixDiffers(Reason, frozen=True):
    kind = "imatrix"
    use: ImatrixUse
    side: Which | None
    """The one that has an importance matrix, unless both do."""
    basis: Literal["bytes", "metadata", "types"]
    bytes_show: list[YesOrNo]
    metadata_claims: list[dict[str, Scalar]]
    tensors: list[str]
    retyped: list[str]


class OtherRoute(Reason, frozen=True):
    kind = "requantized"
    through: list[list[str]]
    basis: Literal["source"] = "source"


class QuantizedUp(Reason, frozen=True):
    kind = "requantized"
    side: Which
    tensors: list[str]
    basis: Literal["bytes"] = "bytes"


class MadeFromOther(Reason, frozen=True):
    kind = "requantized"
    side: Which
    """The one that was made from the other."""
    tensors: list[str]
    basis: Literal["bytes"] = "bytes"


class Damaged(Reason, frozen=True):
    kind = "unexplained"
    side: Which
    problems: list[Problem]


class Overwritten(Reason, frozen=True):
    kind = "unexplained"
    tensors: list[str]
    zeroed: dict[str, str]
    first_rows: dict[str, int]
    """Where the damage starts, in the tensors whose other weights are only rounded differently."""


class Undecoded(Reason, frozen=True):
    kind = "unexplained"
    tensors: list[str]


class RoundedDifferently(Reason, frozen=True):
    kind = "unexplained"
    tensors: list[str]
    suspects: list[str]


class Rearranged(Reason, frozen=True, omit_defaults=True):
    """What is the same in both files is None, and left out of the JSON."""

    kind = "order_or_alignment"
    moved: list[str] | None = None
    alignment: tuple[int, int] | None = None
    shards: tuple[int, int] | None = None
    byte_order: tuple[str, str] | None = None
    keys: list[str] | None = None


class OnlyBytesDiffer(Reason, frozen=True):
    """Every key and every tensor is the same."""

    kind = "order_or_alignment"
    what: Literal["key order", "dimensions", "padding"]
    file_bytes: list[int]
