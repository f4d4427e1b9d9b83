"""How much of the host's memory a worker needs, estimated from the header."""

from faultscope.bitmap.roles import by_layer
from faultscope.container import Model
from faultscope.engine.types import Probe
from faultscope.llamacpp.settings import Settings

_PROCESS_BYTES = 400 << 20
_FLOAT_BYTES = 4
# The clean logits, the faulty ones and the clean distribution.
_COPIES_OF_LOGITS = 3
# For each layer: the stream at its two cuts, and a key and a value of half the precision.
_STREAMS_PER_LAYER = 3
# llama.cpp pads its cache to a multiple of this many cells.
_CELL_MULTIPLE = 256


def worker_bytes(model: Model, probe: Probe, settings: Settings) -> int:
    """The weights, what grows with the probe's length, and attention, which grows with its square."""
    n_logits = model.head.n_rows if model.head else 0
    stream = (model.hyperparameter("embedding_length") or 0) * (model.hyperparameter("block_count") or 0)
    per_token = _COPIES_OF_LOGITS * n_logits + _STREAMS_PER_LAYER * stream
    n_floats = per_token * probe.tokens * probe.windows + _attention_floats(model, probe, settings)
    return _PROCESS_BYTES + model.n_bytes + _FLOAT_BYTES * n_floats


def _attention_floats(model: Model, probe: Probe, settings: Settings) -> int:
    """One layer's scores for every head, and each mask, of which every window keeps a copy."""
    n_heads = max(by_layer(model, "attention.head_count").values(), default=0)
    if not n_heads:
        return 0
    n_masks = 2 if model.hyperparameter("attention.sliding_window") else 1
    n_scores = 0 if settings.flash_attention or settings.gpu_layers == -1 else n_heads
    n_cells = probe.tokens + -probe.tokens % _CELL_MULTIPLE
    return probe.tokens * n_cells * (n_scores + n_masks * (1 + probe.windows))
