"""llama.cpp's graph with the rounding taken out. This runs in a worker.

Just before an operation, each of its weights is pointed at float32 values: the checkpoint's where the
tensor is their rounding, and otherwise its own. Kernels for float32 round no activations either. So what is
left between the sides is the graph, the keys, and the tensors that are not what they should be.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from faultscope.base.arrays import Singles
from faultscope.compare.sample import read_weights, readable
from faultscope.layout.container import Model
from faultscope.llamacpp.bindings import GgmlTensor, ggml
from faultscope.llamacpp.graph import write_bytes
from faultscope.llamacpp.runtime import LoadedModel, Overrides
from faultscope.llamacpp.settings import Settings
from faultscope.llamacpp.watched import WatchedContext, Watcher
from faultscope.verification.checkpoint.origins import EXACT, Origin
from faultscope.verification.gguf_pass import watched_pass
from faultscope.verification.sides import Activations, Stimulus

_VIEWS = (b"VIEW", b"RESHAPE", b"PERMUTE", b"TRANSPOSE")


class LoadPlan(NamedTuple):
    """How llama.cpp is to take the file."""

    origins: Mapping[str, Origin]
    overrides: Overrides


def compute_unrounded(
    model: Model, settings: Settings, plan: LoadPlan, stimulus: Stimulus, fed: Activations | None
) -> Activations:
    plain = msgspec.structs.replace(settings, kv_type="f32", flash_attention=False, repack=False)
    weights = FloatWeights(model, plan.origins)
    watchers = [Watcher(weights.put_in, weights.take_out)]
    n_tokens = n_context = len(stimulus.tokens)
    if stimulus.positions:
        watchers.append(_placing(stimulus.positions))
        # llama.cpp chooses between LongRoPE's two sets of factors by the size of its context.
        if "rope_factors_long.weight" in model.by_name:
            n_context = stimulus.positions[-1] + 1
    with (
        LoadedModel(model.files, plain, mapped=True, overrides=plan.overrides) as loaded,
        WatchedContext(loaded, n_context, n_batch=n_tokens) as context,
    ):
        return watched_pass(context, stimulus, fed, watchers)


def _placing(positions: Sequence[int]) -> Watcher:
    """Give rope these positions, which llama.cpp would refuse in a batch since they have gaps."""

    def place(_: int, address: int) -> bool:
        if ggml().op_desc(address) == b"ROPE":
            given = GgmlTensor.from_address(address).src[1]
            # Rope for images has three positions for each token, and a fourth that stays 0.
            n_copies = min(GgmlTensor.from_address(given).ne[0] // len(positions), 3)
            write_bytes(given, np.tile(np.array(positions, np.int32), n_copies))
        return False

    return Watcher(place, lambda *_: None)


class FloatWeights:
    """Only one operation's weights are in memory at a time."""

    def __init__(self, model: Model, origins: Mapping[str, Origin]) -> None:
        self._model, self._origins = model, origins
        self._replaced: list[tuple[GgmlTensor, int, int, list[int], Singles]] = []

    def put_in(self, _: int, address: int) -> bool:
        if ggml().op_desc(address) in _VIEWS:
            return False
        for source in filter(None, GgmlTensor.from_address(address).src):
            weight = GgmlTensor.from_address(source)
            values = self._values(weight.name.decode(errors="replace"))
            if values is not None:
                self._replaced.append((weight, weight.type, weight.data, weight.nb[:], values))
                weight.type, weight.data = EXACT.id, values.ctypes.data
                weight.nb[:] = np.cumprod([values.itemsize, *weight.ne[:3]]).tolist()
        return bool(self._replaced)

    def take_out(self, *_: int) -> None:
        while self._replaced:
            weight, type_id, data, strides, _values = self._replaced.pop()
            weight.type, weight.data, weight.nb[:] = type_id, data, strides

    def _values(self, name: str) -> Singles | None:
        tensor = self._model.by_name.get(name)
        if tensor is None or not readable(tensor) or tensor.type.name.startswith(("I8", "I16", "I32", "I64")):
            return None
        if origin := self._origins.get(name):
            return origin.rows(tensor.shape[0])
        return None if tensor.type == EXACT else read_weights(self._model, tensor, 0, tensor.n_weights)
