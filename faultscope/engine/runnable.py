"""Whether llama.cpp can score a model, and how long it may take to start."""

import sys

from faultscope.bitmap.summary import non_language_kind
from faultscope.container import Model
from faultscope.errors import InputError


def require_runnable(model: Model, n_tokens: int) -> None:
    """Refuse, from the header alone, what llama.cpp could not score."""
    model.require_sound()
    if kind := non_language_kind(model):
        raise InputError(f"{model.name} is {kind}. Only a language model can be run.")
    if model.big_endian != (sys.byteorder == "big"):
        raise InputError(
            f"{model.name} is {'big' if model.big_endian else 'little'}-endian, and llama.cpp runs only "
            "files in this machine's byte order. Convert a copy with gguf-convert-endian."
        )
    positions = model.by_name.get("position_embd.weight")
    if positions and n_tokens > positions.n_rows:
        raise InputError(
            f"{model.name} has only {positions.n_rows:,} positions, so it can't take {n_tokens:,} tokens."
        )


def start_timeout_s(model: Model, n_tokens: int) -> float:
    """Generous enough for a slow disk and one slow core."""
    return 300 + model.n_bytes / 10e6 + model.n_bytes * n_tokens / 1e9
