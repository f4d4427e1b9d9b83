"""How one file of the zoo is made from its checkpoint or GGUF."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import resources

import msgspec

from faultscope.base.errors import InputError, option
from faultscope.base.files import StrPath, read_text
from faultscope.layout.container.model import sha256_of
from faultscope.layout.quants.labels import LABELS, NEED_IMATRIX, Label, label_by_name
from faultscope.layout.sources import LocalFile
from faultscope.llamacpp.imatrix import read_imatrix

VARIANTS = {
    "requantized": "quantized from the Q8_0 file instead of the unquantized one",
    "imatrix": "quantized with an importance matrix",
    "untied": "with a head of its own, equal to the embedding before quantizing",
    "pure": "every matrix in the label's own type, without llama.cpp's promotions",
    "overrides": "with chosen tensors in other types; by default every ffn_up in Q8_0",
}
UNQUANTIZED = ("F16", "BF16", "F32")

DEFAULT_OVERRIDES = {"blk.*.ffn_up.weight": "Q8_0"}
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
    """Of the importance matrix's text, if one is computed."""
    tensor_type_file: dict[str, str] = {}
    """Regular expressions for tensor names, and their types. They come after the globs."""
    imatrix_sha256: str | None = None
    """Of the importance matrix, if the user brought one."""

    @property
    def has_particulars(self) -> bool:
        """Whether more than the format and the variants is needed to tell it from others."""
        return any((self.tensor_types, self.imatrix_text_sha256, self.tensor_type_file, self.imatrix_sha256))

    @property
    def key(self) -> dict[str, object]:
        """What names its file in the cache. An optional field counts only when set, so stored names hold."""
        optional = ("tensor_type_file", "imatrix_sha256")
        fields = msgspec.structs.asdict(self)
        key = {name: value for name, value in fields.items() if value or name not in optional}
        # Files under the key of version 1 may hold the path of the matrix's text.
        return key | {"version": 2} if self.imatrix_sha256 else key

    @property
    def label(self) -> Label:
        return label_by_name(self.quant)

    def file_name(self, model_name: str) -> str:
        return "-".join((model_name, self.quant, *self.variants)) + ".gguf"


@dataclass(frozen=True)
class Calibration:
    """Where an importance matrix comes from, should one be needed."""

    text: str
    is_users_own: bool
    imatrix: LocalFile | None = None
    """A finished one, which takes the text's place."""
    imatrix_sha256: str | None = None

    @staticmethod
    def of(text: StrPath | None = None, imatrix: StrPath | None = None) -> "Calibration":
        if imatrix is None:
            # No command scores this text, since a file does better on the one that it was fitted to.
            built_in = resources.files("faultscope.zoo") / "calibration.txt"
            passage = built_in.read_text("utf-8") if text is None else read_text(text)
            return Calibration(passage.removesuffix("\n"), text is not None)
        if text is not None:
            raise InputError(f"Give {option('imatrix')} or {option('imatrix_text')}, not both.")
        file = LocalFile.open(imatrix)
        read_imatrix(file.path)
        return Calibration("", True, file, sha256_of(file))


def make_recipe(
    quant: str,
    variant: str | None,
    calibration: Calibration,
    tensor_types: Mapping[str, str] | None = None,
    tensor_type_file: Mapping[str, str] | None = None,
) -> Recipe:
    """Check what was asked for. Tensor types and a calibration of the user's bring their variants along."""
    quant = quant.strip().upper()
    if quant not in QUANTS:
        raise InputError(f"{quant!r} is no format that the zoo builds. The formats are {', '.join(QUANTS)}.")
    asked = {part.strip().lower() for part in (variant or "plain").split("+")} - {"plain"}
    if unknown := asked - VARIANTS.keys():
        raise InputError(f"{min(unknown)!r} is no variant. The variants are plain, {', '.join(VARIANTS)}.")
    if tensor_types or tensor_type_file:
        asked.add("overrides")
    if calibration.is_users_own:
        asked.add("imatrix")
    if quant in UNQUANTIZED and (quantizing := asked & {"imatrix", "pure", "overrides"}):
        raise InputError(
            f"The variant {min(quantizing)} is a way of quantizing, and {quant} is not quantized."
        )
    if "overrides" in asked and not tensor_types and not tensor_type_file:
        tensor_types = DEFAULT_OVERRIDES
    by_glob = {glob: matrix_type(name) for glob, name in (tensor_types or {}).items()}
    by_regex = dict(tensor_type_file or {})
    names = (quant, *by_glob.values(), *by_regex.values())
    weighted = "imatrix" in asked or any(name in NEED_IMATRIX for name in names)
    computed = weighted and calibration.imatrix is None
    return Recipe(
        quant,
        tuple(name for name in VARIANTS if name in asked),
        by_glob,
        hashlib.sha256(calibration.text.encode()).hexdigest() if computed else None,
        by_regex,
        calibration.imatrix_sha256,
    )


def matrix_type(name: str) -> str:
    if name.strip().upper() not in _MATRIX_TYPES:
        raise InputError(f"{name!r} is no type for a matrix. The types are {', '.join(_MATRIX_TYPES)}.")
    return name.strip().upper()
