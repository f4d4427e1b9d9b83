"""A GGUF in F16, BF16 or F32 as what a model is built from. It is only ever read."""

from collections import Counter
from pathlib import Path

from faultscope.base.errors import InputError
from faultscope.layout.container import Model, open_model
from faultscope.layout.container.model import HEAD
from faultscope.layout.container.write import write_model
from faultscope.layout.sources.hub import is_hub_name

# Integers are tables, such as fixed routes to experts, that the quantizer copies.
_EXACT_TYPES = ("F16", "BF16", "F32", "F64", "I8", "I16", "I32", "I64")


def open_unquantized(name: str) -> Model:
    """Open a GGUF that must be unquantized. A remote one is judged by its header before it is downloaded."""
    if is_hub_name(name):
        _require_unquantized(open_model(name, header_only=True))
    model = open_model(name)
    _require_unquantized(model)
    return model


def natively_quantized(model: Model) -> dict[str, str]:
    """Tensors with no more exact form, and their types: gpt-oss's experts were released in MXFP4."""
    if model.architecture != "gpt-oss":
        return {}
    return {tensor.name: "MXFP4" for tensor in model.tensors if tensor.type.name == "MXFP4"}


def _require_unquantized(model: Model) -> None:
    model.require_sound()
    if not model.tensors or not model.architecture:
        raise InputError(f"{model.name} is a GGUF but no model: it has no tensors or no architecture.")
    if model.big_endian:
        raise InputError(f"{model.name} is big-endian, which llama.cpp here can't read. Use the usual file.")
    native = natively_quantized(model)
    types = [tensor.type.name for tensor in model.tensors if tensor.name not in native]
    rounded = Counter(name for name in types if name not in _EXACT_TYPES)
    if rounded:
        raise InputError(
            f"{model.name} is already quantized: {rounded.total():,} of its {len(model.tensors):,} tensors "
            f"are {' or '.join(rounded)}, and quantizing again would add to their error. Build from its F16, "
            "BF16 or F32 file, or from its checkpoint as OWNER/REPO. Other commands take this file as it is."
        )


def write_untied(model: Model, output: Path) -> None:
    """A copy in one file, with an `output.weight` that equals the embedding."""
    if not model.head or not model.head_tied:
        raise InputError(f"{model.name} has no tied head to untie. Leave out that variant.")
    tensors = model.by_name | {HEAD: model.head}
    write_model(output, model, tensors, lambda tensor: model.chunks(tensor.byte_offset, tensor.end))
