"""Each ggml type's block as a table of fields. No I/O."""

from faultscope.layout.quants.layout import Bit, BitClass, BlockLayout, FloatFormat, Number
from faultscope.layout.quants.types import LIVE_TYPES, OLLAMA_MXFP4, GgmlType, type_by_id, type_by_name

__all__ = [
    "LIVE_TYPES",
    "OLLAMA_MXFP4",
    "Bit",
    "BitClass",
    "BlockLayout",
    "FloatFormat",
    "GgmlType",
    "Number",
    "type_by_id",
    "type_by_name",
]
