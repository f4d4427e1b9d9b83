"""ggml's type ids, including the retired and the unknown."""

from dataclasses import dataclass
from functools import cache

from faultscope.base.errors import InputError
from faultscope.layout.quants.blocks import LAYOUTS
from faultscope.layout.quants.layout import BlockLayout

# fmt: off
_LIVE = {
    0: "F32", 1: "F16", 2: "Q4_0", 3: "Q4_1", 6: "Q5_0", 7: "Q5_1", 8: "Q8_0", 9: "Q8_1",
    10: "Q2_K", 11: "Q3_K", 12: "Q4_K", 13: "Q5_K", 14: "Q6_K", 15: "Q8_K",
    16: "IQ2_XXS", 17: "IQ2_XS", 18: "IQ3_XXS", 19: "IQ1_S", 20: "IQ4_NL", 21: "IQ3_S", 22: "IQ2_S",
    23: "IQ4_XS", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 29: "IQ1_M", 30: "BF16",
    34: "TQ1_0", 35: "TQ2_0", 39: "MXFP4", 40: "NVFP4", 41: "Q1_0", 42: "Q2_0", 43: "F8_E4M3",
}
# fmt: on
_REMOVED = {4: "Q4_2", 5: "Q4_3", 31: "Q4_0_4_4", 32: "Q4_0_4_8", 33: "Q4_0_8_8"}
# ggml retired these ids and forks took them, so a file's use of one names nothing for sure.
_REUSED = {36, 37, 38}
_GPT_OSS = ("gptoss", "gpt-oss")


@dataclass(frozen=True)
class GgmlType:
    id: int
    name: str

    @property
    def known(self) -> bool:
        """Whether the type has a `layout`."""
        return self.id in _LIVE or self == OLLAMA_MXFP4

    @property
    def layout(self) -> BlockLayout:
        return _layout("OLLAMA_MXFP4" if self == OLLAMA_MXFP4 else self.name)

    @property
    def quantized(self) -> bool:
        return self.known and self.layout.n_weights > 1

    @property
    def why_unknown(self) -> str:
        if self.id in _REMOVED:
            return f"{self.name} (id {self.id}) was removed from llama.cpp, which no longer loads it"
        if self.id in _REUSED:
            return f"type id {self.id} is retired in ggml and reused by forks (BitNet writes I2_S as 36)"
        return f"type id {self.id} is unknown: it comes from a fork, a newer ggml or damage"


@cache
def _layout(name: str) -> BlockLayout:
    return LAYOUTS[name]()


LIVE_TYPES = tuple(GgmlType(type_id, name) for type_id, name in _LIVE.items())
OLLAMA_MXFP4 = GgmlType(4, "MXFP4")
"""Ollama's first gpt-oss files took a retired id, before ggml had one. llama.cpp doesn't load them."""


def type_by_id(type_id: int, architecture: str | None = None) -> GgmlType:
    if type_id == OLLAMA_MXFP4.id and architecture in _GPT_OSS:
        return OLLAMA_MXFP4
    return GgmlType(type_id, _LIVE.get(type_id) or _REMOVED.get(type_id) or f"TYPE_{type_id}")


def type_by_name(name: str) -> GgmlType:
    for ggml_type in LIVE_TYPES:
        if ggml_type.name == name.strip().upper():
            return ggml_type
    raise InputError(f"{name!r} is no ggml type. The types are {', '.join(_LIVE.values())}.")
