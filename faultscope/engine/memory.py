"""How much memory a worker needs on the host and on a GPU, estimated from the header."""

import bisect

import msgspec

from faultscope.base.errors import InputError, option
from faultscope.base.system import system
from faultscope.engine.lanes.width import lane_width
from faultscope.engine.types import Probe
from faultscope.layout.bitmap.roles import by_layer
from faultscope.layout.container import Model
from faultscope.llamacpp.settings import Settings

_PROCESS_BYTES = 400 << 20
_FLOAT_BYTES = 4
# On x86 and Arm alike. Each repacks some more.
_REPACKED = ("Q4_0", "Q4_K", "IQ4_NL", "MXFP4")
_FEWEST_USEFUL_TOKENS = 16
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


def can_share(settings: Settings) -> bool:
    return system.CAN_REMAP and not settings.gpu_layers


def workers_in_memory(
    model: Model, probe: Probe, settings: Settings, n_bytes: int, *, reloading: bool = False
) -> int:
    """How many workers fit in so much memory. If `reloading`, each may load the file a second time."""
    # No processor repacks floats.
    repacked = sum(tensor.n_bytes for tensor in model.tensors if settings.repack and tensor.type.quantized)
    own = repacked if reloading or not system.has_memory_files() else 0
    shared = sum(tensor.n_bytes for tensor in model.tensors) - own if can_share(settings) else 0
    return max(n_bytes - shared, 0) // (worker_bytes(model, probe, settings) - shared)


def require_memory(model: Model, probe: Probe, settings: Settings, *, n_workers: int = 1) -> None:
    """Refuse a job that can't fit, and say what would. The estimate's allowance for a process is left out."""
    if probe.tokens * probe.windows > len(probe.text.encode(errors="replace")) + probe.windows:
        # The text is too short for that, which is the thing to say.
        probe = msgspec.structs.replace(probe, tokens=2, windows=1)
    on_gpu = _offloaded(model.n_bytes, model, settings)
    # Lanes are refused by what they turn out to take.
    settings, free = msgspec.structs.replace(settings, lanes=1), system.obtainable_memory_bytes()
    left_out = _PROCESS_BYTES + on_gpu
    if workers_in_memory(model, probe, settings, free + n_workers * left_out) >= n_workers:
        return

    def needed(n_tokens: int, n_windows: int = 1) -> int:
        shorter = msgspec.structs.replace(probe, tokens=n_tokens, windows=n_windows)
        return worker_bytes(model, shorter, settings) - left_out

    each = needed(probe.tokens, probe.windows)
    n_tokens = 1 + bisect.bisect_right(range(2, probe.tokens + 1), free, key=needed)
    if each <= free:
        advice = f"Set {option('workers')} to {max(workers_in_memory(model, probe, settings, free), 1)}."
    elif n_tokens >= _FEWEST_USEFUL_TOKENS:
        advice = f"One window would fit with {option('tokens')} up to {n_tokens:,}."
    else:
        advice = _smaller_file_advice(max(free - each + model.n_bytes - on_gpu, 0))
    workers = f" for each of {n_workers} workers" if n_workers > 1 else ""
    raise InputError(
        f"{model.name} needs about {each / 1e9:.2f} GB of memory{workers}, and {free / 1e9:.2f} GB is free. "
        + advice
    )


def require_memory_to_map(model: Model, settings: Settings) -> None:
    """Refuse to run a mapped file if the weights that llama.cpp repacks, and so copies, can't fit."""
    repacked = sum(each.n_bytes for each in model.tensors if settings.repack and each.type.name in _REPACKED)
    needed = repacked - _offloaded(repacked, model, settings)
    if needed > (free := system.obtainable_memory_bytes()):
        largest = model.n_bytes * free / needed
        raise InputError(
            f"{model.name} needs about {needed / 1e9:.2f} GB of memory, and {free / 1e9:.2f} GB is free. "
            + _smaller_file_advice(largest)
        )


def _smaller_file_advice(n_bytes: float) -> str:
    return f"Close other programs, or take a smaller quantization: about {n_bytes / 1e9:.2f} GB would fit."


def _offloaded(n_bytes: int, model: Model, settings: Settings) -> int:
    """How many of some bytes of weights lie on the GPU, if they are spread evenly over the layers."""
    n_layers = 1 + (model.hyperparameter("block_count") or 0)
    return n_bytes if settings.gpu_layers == -1 else n_bytes * min(settings.gpu_layers, n_layers) // n_layers


def worker_gpu_bytes(model: Model, probe: Probe, settings: Settings) -> int:
    """Estimate a worker's GPU memory. Weights count twice, since a header fault loads a second copy."""
    n_logits = probe.tokens * (model.head.n_rows if model.head else 0)
    logits_bytes = _FLOAT_BYTES * n_logits * (_GPU_COPIES_OF_LOGITS + 4 * probe.windows)
    weight_bytes = _offloaded(2 * model.n_bytes, model, settings)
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
