"""How much memory a worker needs on the host and on a GPU, estimated from the header."""

from faultscope.engine.lanes.width import lane_width
from faultscope.engine.types import Probe
from faultscope.layout.bitmap.roles import by_layer
from faultscope.layout.container import Model
from faultscope.llamacpp.settings import Settings

_PROCESS_BYTES = 400 << 20
_FLOAT_BYTES = 4
# The clean logits, the faulty ones and the clean distribution.
_COPIES_OF_LOGITS = 3
# For each layer: the stream at its two cuts, and a key and a value of half the precision.
_STREAMS_PER_LAYER = 3
# llama.cpp pads its cache to a multiple of this many cells.
_CELL_MULTIPLE = 256
# CUDA's context, its kernels and cuBLAS's workspace.
_GPU_PROCESS_BYTES = 1 << 30
# llama.cpp's graph, the lanes' tail, and what each of two scorers holds for the window at hand.
_GPU_COPIES_OF_LOGITS = 10
# A lane holds this many tensors of each width at once, with room for idle columns and kernels' own work.
_LANE_STREAMS, _LANE_HIDDEN_LAYERS, _LANE_SCORES = 24, 12, 8


def worker_bytes(model: Model, probe: Probe, settings: Settings) -> int:
    """Estimate a worker's memory: the weights, what grows with the probe, and attention's square."""
    n_logits = model.head.n_rows if model.head else 0
    stream = (model.hyperparameter("embedding_length") or 0) * (model.hyperparameter("block_count") or 0)
    per_token = _COPIES_OF_LOGITS * n_logits + _STREAMS_PER_LAYER * stream
    n_floats = per_token * probe.tokens * probe.windows + _attention_floats(model, probe, settings)
    in_lanes = 0 if settings.gpu_layers else _lanes_bytes(model, probe, settings)
    return _PROCESS_BYTES + model.n_bytes + _FLOAT_BYTES * n_floats + in_lanes


def worker_gpu_bytes(model: Model, probe: Probe, settings: Settings) -> int:
    """Estimate a worker's GPU memory. Weights count twice, since a header fault loads a second copy."""
    n_layers = 1 + (model.hyperparameter("block_count") or 0)
    offloaded = n_layers if settings.gpu_layers == -1 else min(settings.gpu_layers, n_layers)
    n_logits = probe.tokens * (model.head.n_rows if model.head else 0)
    logits_bytes = _FLOAT_BYTES * n_logits * (_GPU_COPIES_OF_LOGITS + 4 * probe.windows)
    weight_bytes = 2 * model.n_bytes * offloaded // n_layers
    return _GPU_PROCESS_BYTES + weight_bytes + logits_bytes + _lanes_bytes(model, probe, settings)


def _lanes_bytes(model: Model, probe: Probe, settings: Settings) -> int:
    """The memory of all lanes. A single trial's graph counts as one lane on a GPU."""
    width = lane_width(model, probe.tokens, settings)
    if width == 1 and not settings.gpu_layers:
        return 0
    stream = model.hyperparameter("embedding_length") or 0
    hidden = max(by_layer(model, "feed_forward_length").values(), default=0)
    heads = by_layer(model, "attention.head_count")
    kv_heads = heads | by_layer(model, "attention.head_count_kv")
    n_cells = probe.tokens + -probe.tokens % _CELL_MULTIPLE
    n_heads = max(heads.values(), default=0)
    per_token = _LANE_STREAMS * stream + _LANE_HIDDEN_LAYERS * hidden + _LANE_SCORES * n_heads * n_cells
    # A key and a value of half the precision.
    cached = n_cells * sum(kv_heads.values()) * stream // max(n_heads, 1)
    return width * _FLOAT_BYTES * (probe.tokens * per_token + cached)


def _attention_floats(model: Model, probe: Probe, settings: Settings) -> int:
    """One layer's scores for every head, and each mask, of which every window keeps a copy."""
    n_heads = max(by_layer(model, "attention.head_count").values(), default=0)
    if not n_heads:
        return 0
    n_masks = 2 if model.hyperparameter("attention.sliding_window") else 1
    n_scores = 0 if settings.flash_attention or settings.gpu_layers == -1 else n_heads
    n_cells = probe.tokens + -probe.tokens % _CELL_MULTIPLE
    return probe.tokens * n_cells * (n_scores + n_masks * (1 + probe.windows))
