"""Whether llama.cpp can score a model, and how long it may take to start."""

import sys

import numpy as np
from numpy.typing import NDArray

from faultscope.base.errors import InputError
from faultscope.base.system import system
from faultscope.engine.types import Probe
from faultscope.layout.bitmap.summary import non_causal_kind, non_language_kind
from faultscope.layout.container import Model
from faultscope.llamacpp.machine import usable_cores
from faultscope.llamacpp.runtime import Context
from faultscope.llamacpp.settings import Settings

_LOAD_BYTES_PER_S = 6e8
# Weights times tokens, on one core.
_PRODUCTS_PER_S = 4.5e10

_NO_PERPLEXITY = (
    "It has no perplexity, so nothing can be scored. inspect, check, diff and seal still work on it."
)


def require_runnable(model: Model, n_tokens: int) -> None:
    """Refuse, from the header alone, what llama.cpp could not score."""
    require_loadable(model, n_tokens)
    if kind := non_causal_kind(model):
        raise InputError(f"{model.name} is {kind}. {_NO_PERPLEXITY}")


def require_loadable(model: Model, n_tokens: int) -> None:
    """Refuse, from the header alone, what llama.cpp could not decode."""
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


def require_causal(model: Model, context: Context) -> None:
    """Refuse, in the worker, a model that is non-causal although no key says so."""
    if not context.causal:
        raise InputError(
            f"{model.name} is a non-causal model, where each position sees its own answer. {_NO_PERPLEXITY}"
        )


def require_predictions(model: Model, clean_logits: NDArray[np.float32]) -> None:
    """Refuse flat logits, which would give the vocabulary's size as a perplexity and hide every fault."""
    if all(row.min() == row.max() for row in clean_logits):
        raise InputError(
            f"{model.name} gives flat logits even without a fault: every token is equally likely, so it has "
            f"no perplexity. Look for damage with: faultscope check {system.quote(model.name)}"
        )


def expected_start_s(model: Model, probe: Probe, settings: Settings, *, n_passes: int) -> float:
    """About how long a load and some passes take, before any has been timed."""
    n_products = model.n_weights * probe.tokens * probe.windows
    pass_s = 0 if settings.gpu_layers else n_products / _PRODUCTS_PER_S / (settings.threads or usable_cores())
    return model.n_bytes / _LOAD_BYTES_PER_S + n_passes * pass_s


def start_timeout_s(model: Model, n_tokens: int) -> float:
    """How long a load and a pass may take, on a slow disk and one slow core."""
    return 300 + model.n_bytes / 10e6 + model.n_bytes * n_tokens / 1e9
