"""How one file of the zoo is made from its checkpoint."""

import hashlib
from collections.abc import Mapping

import msgspec

from faultscope.errors import InputError
from faultscope.quants.labels import LABELS, NEED_IMATRIX, Label, label_by_name

VARIANTS = {
    "requantized": "quantized from the Q8_0 file instead of the F16 one",
    "imatrix": "quantized with an importance matrix",
    "untied": "with a head of its own, equal to the embedding before quantizing",
    "pure": "every matrix in the label's own type, without llama.cpp's promotions",
    "overrides": "with chosen tensors in other types; by default every ffn_up in Q8_0",
}
UNQUANTIZED = ("F16", "BF16", "F32")

_DEFAULT_OVERRIDES = {"blk.*.ffn_up.weight": "Q8_0"}
# Labels that files carry but that llama.cpp's quantizer does not make.
_NOT_MADE = ("Q4_0_4_4", "Q4_0_4_8", "Q4_0_8_8", "NVFP4", "F8_E4M3")
QUANTS = tuple(label.name for label in LABELS.values() if label.name not in _NOT_MADE)
_MATRIX_TYPES = sorted({label.base_type for label in LABELS.values() if label.name in QUANTS})


class Recipe(msgspec.Struct, frozen=True):
    quant: str
    variants: tuple[str, ...] = ()
    tensor_types: dict[str, str] = {}
    """Globs of tensor names, and their types. The first that matches holds."""
    imatrix_text_sha256: str | None = None
    """Of the importance matrix's text, if there is one."""

    @property
    def label(self) -> Label:
        return label_by_name(self.quant)

    def file_name(self, model_name: str) -> str:
        return "-".join((model_name, self.quant, *self.variants)) + ".gguf"


def make_recipe(
    quant: str, variant: str | None, *, tensor_types: Mapping[str, str] | None, text: str, own_text: bool
) -> Recipe:
    """Check what was asked for. Tensor types and a text of the user's own bring their variants with them."""
    quant = quant.strip().upper()
    if quant not in QUANTS:
        raise InputError(f"{quant!r} is no format that the zoo builds. The formats are {', '.join(QUANTS)}.")
    asked = {part.strip().lower() for part in (variant or "plain").split("+")} - {"plain"}
    if unknown := asked - VARIANTS.keys():
        raise InputError(f"{min(unknown)!r} is no variant. The variants are plain, {', '.join(VARIANTS)}.")
    asked |= {name for name, given in (("overrides", tensor_types), ("imatrix", own_text)) if given}
    if quant in UNQUANTIZED and (quantizing := asked & {"imatrix", "pure", "overrides"}):
        raise InputError(
            f"The variant {min(quantizing)} is a way of quantizing, and {quant} is not quantized."
        )
    chosen = (tensor_types or _DEFAULT_OVERRIDES) if "overrides" in asked else {}
    types = {pattern: _matrix_type(name) for pattern, name in chosen.items()}
    weighted = "imatrix" in asked or any(name in NEED_IMATRIX for name in (quant, *types.values()))
    return Recipe(
        quant,
        tuple(name for name in VARIANTS if name in asked),
        types,
        hashlib.sha256(text.encode()).hexdigest() if weighted else None,
    )


def _matrix_type(name: str) -> str:
    if name.strip().upper() not in _MATRIX_TYPES:
        raise InputError(f"{name!r} is no type for a matrix. The types are {', '.join(_MATRIX_TYPES)}.")
    return name.strip().upper()
