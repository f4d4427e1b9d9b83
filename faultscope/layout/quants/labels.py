"""Labels: the values of `general.file_type`, which record what was asked of the quantizer."""

from dataclasses import dataclass

from faultscope.base.errors import InputError


@dataclass(frozen=True)
class Label:
    id: int
    name: str
    base_type: str
    """The type that most matrices get. It is not always the one in the name."""


# fmt: off
_NAMES = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 7: "Q8_0", 8: "Q5_0", 9: "Q5_1", 10: "Q2_K",
    11: "Q3_K_S", 12: "Q3_K_M", 13: "Q3_K_L", 14: "Q4_K_S", 15: "Q4_K_M", 16: "Q5_K_S", 17: "Q5_K_M",
    18: "Q6_K", 19: "IQ2_XXS", 20: "IQ2_XS", 21: "Q2_K_S", 22: "IQ3_XS", 23: "IQ3_XXS", 24: "IQ1_S",
    25: "IQ4_NL", 26: "IQ3_S", 27: "IQ3_M", 28: "IQ2_S", 29: "IQ2_M", 30: "IQ4_XS", 31: "IQ1_M",
    32: "BF16", 33: "Q4_0_4_4", 34: "Q4_0_4_8", 35: "Q4_0_8_8", 36: "TQ1_0", 37: "TQ2_0",
    38: "MXFP4_MOE", 39: "NVFP4", 40: "Q1_0", 41: "Q2_0", 42: "F8_E4M3",
}
# fmt: on
_BASE_TYPES = {"IQ3_XS": "IQ3_S", "IQ3_M": "IQ3_S", "IQ2_S": "IQ2_XS", "IQ2_M": "IQ2_S", "MXFP4_MOE": "MXFP4"}

LABELS = {
    label_id: Label(label_id, name, name[:4] if "_K_" in name else _BASE_TYPES.get(name, name))
    for label_id, name in _NAMES.items()
}

_FALLBACKS = {
    **dict.fromkeys(("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "IQ4_XS"), "IQ4_NL"),
    **dict.fromkeys(("Q2_K", "Q3_K", "TQ1_0", "TQ2_0", "Q2_0"), "Q4_0"),
    "Q4_K": "Q5_0",
    "Q5_K": "Q5_1",
    "Q6_K": "Q8_0",
}

# Labels and types for which llama.cpp refuses to work without an importance matrix.
NEED_IMATRIX = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ2_M", "IQ3_XXS", "IQ3_XS", "Q2_K_S")


def label_by_name(name: str) -> Label:
    for label in LABELS.values():
        if label.name == name.strip().upper():
            return label
    raise InputError(f"{name!r} is no quant format. The formats are {', '.join(_NAMES.values())}.")


def fallback_type(type_name: str) -> str | None:
    """What llama.cpp's quantizer tries next when a type's block doesn't divide a tensor's rows."""
    return _FALLBACKS.get(type_name)
