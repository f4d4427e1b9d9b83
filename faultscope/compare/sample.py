"""Small, repeatable samples of a tensor, and the test of whether two samples round the same weights."""

import math
from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from faultscope.base.arrays import Singles
from faultscope.layout.container import Model, Tensor
from faultscope.layout.quants import GgmlType
from faultscope.llamacpp.codec import can_decode, decode

GROUP = 16
"""No type lets fewer adjacent weights share a scale."""
RUN = 1024
_RUNS = 16
# A few flipped bits don't make a rounded tensor another one.
_MAX_CROSSED = 0.002
_MAX_ROUNDING_ERROR = 0.5
# Two roundings to a 1.6-bit grid differ by this much; unrelated weights differ by 1.4.
_MAX_GRID_ERROR = {"IQ1": 0.9, "IQ2": 0.7, "IQ3": 0.45, "TQ1": 1.0, "TQ2": 1.0, "Q1_": 1.0, "Q2_": 0.9}
BF16_ERROR = 2.0**-8
# A type of n bits a weight rounds Gaussian weights with a relative error of about 2 / 2**n. Tails add to it.
_NOISE_PER_STEP = 6

S = TypeVar("S", bound=np.generic)


class TensorPair(NamedTuple):
    """The tensors of one name in two models."""

    a: Model
    ours: Tensor
    b: Model
    theirs: Tensor

    @property
    def types(self) -> tuple[GgmlType, GgmlType]:
        return self.ours.type, self.theirs.type

    @property
    def decodable(self) -> bool:
        return readable(self.ours) and readable(self.theirs)


def readable(tensor: Tensor) -> bool:
    """Whether all of a tensor is there and ggml can decode it."""
    whole = 0 < tensor.n_bytes == tensor.n_bytes_present
    return whole and can_decode(tensor.type) and tensor.shape[0] % tensor.type.layout.n_weights == 0


def sample_blocks(model: Model, tensor: Tensor) -> NDArray[np.uint8]:
    """Evenly spread runs of blocks. Tensors of one shape give the same weights, whatever their types."""
    if tensor.n_weights <= RUN * _RUNS:
        return model.read_blocks(tensor)
    per_run, n_runs = RUN // tensor.type.layout.n_weights, tensor.n_weights // RUN
    firsts = (i * n_runs // _RUNS * per_run for i in range(_RUNS))
    return np.concatenate([model.read_blocks(tensor, first, per_run) for first in firsts])


def sample_values(model: Model, tensor: Tensor) -> Singles:
    return decode(tensor.type, sample_blocks(model, tensor)).ravel()


def read_weights(model: Model, tensor: Tensor, first: int, count: int) -> Singles:
    """A run of weights, counted through the whole tensor."""
    per_block = tensor.type.layout.n_weights
    first_block, skipped = divmod(first, per_block)
    blocks = model.read_blocks(tensor, first_block, math.ceil((skipped + count) / per_block))
    return decode(tensor.type, blocks).ravel()[skipped : skipped + count]


def in_groups(values: NDArray[S], size: int = GROUP) -> NDArray[S]:
    flat = values.ravel()
    return flat[: flat.size // size * size].reshape(-1, size) if flat.size >= size else flat[None]


def on_grid(ggml_type: GgmlType) -> bool:
    """Whether a type rounds several weights at once, which can swap their order."""
    return ggml_type.name.startswith(("IQ1", "IQ2", "IQ3"))


def rounding_limit(types: tuple[GgmlType, GgmlType]) -> float:
    """A relative error that two roundings of the same weights stay under, by whatever route."""
    return max(_MAX_GRID_ERROR.get(ggml_type.name[:3], _MAX_ROUNDING_ERROR) for ggml_type in types)


def rounding_noise(types: tuple[GgmlType, GgmlType]) -> float:
    """A relative error that they stay under if each was rounded once, after a pass through BF16 at worst."""
    bits_per_weight = (8 * kind.layout.n_bytes / kind.layout.n_weights for kind in types)
    errors = [max(_NOISE_PER_STEP * 2**-n_bits, BF16_ERROR) for n_bits in bits_per_weight]
    return min(math.hypot(*errors), rounding_limit(types))


def relative_gap(ours: Singles, theirs: Singles) -> float:
    """The norm of the difference over the larger of the two norms. NaN if both are zero or one overflows."""
    with np.errstate(all="ignore"):
        return float(np.linalg.norm(ours - theirs) / max(np.linalg.norm(ours), np.linalg.norm(theirs)))


def same_origin(ours: Singles, theirs: Singles, types: tuple[GgmlType, GgmlType]) -> bool:
    """Whether both can be roundings of the same weights.

    Rounding, however often and with whatever importance, never swaps the order of two weights that share a
    scale. Training does, even when it moves them by far less than one step.
    """
    with np.errstate(all="ignore"):
        differing = (in_groups(ours) != in_groups(theirs)).any(axis=1)
        if not differing.any():
            return True
        x, y = (in_groups(values)[differing].astype(np.float64) for values in (ours, theirs))
        errors = np.sqrt(((x - y) ** 2).sum(1) / np.maximum((x * x).sum(1), (y * y).sum(1)))
    if np.count_nonzero(errors <= rounding_limit(types)) < len(errors) / 2:
        return False
    if any(map(on_grid, types)):
        return True
    ranked = np.take_along_axis(y, np.lexsort((y, x)), axis=1)
    return bool((ranked[:, 1:] < ranked[:, :-1]).any(axis=1).mean() <= _MAX_CROSSED)
