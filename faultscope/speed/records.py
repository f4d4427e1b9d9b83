"""What `bench` finds. A figure that could not be measured is None."""

from typing import Literal

import msgspec

from faultscope.llamacpp.builds import Build
from faultscope.speed.timing import Workload
from faultscope.stats.interval import Ratio


class SpeedRatio(Ratio, frozen=True):
    """A file's speed over the first file's, from pairs of runs in the same round."""

    estimate: float
    high: float
    verdict: Literal["faster", "slower", "no difference"]


class TypeTime(msgspec.Struct, frozen=True):
    """What a decoded token spends on the matrices of one type."""

    type: str
    tensors: int
    streamed_bytes: int
    seconds_per_token: float
    bytes_per_s: float | None


class RoleGap(msgspec.Struct, frozen=True):
    """The matrices of one role that have one type in the first file and another in this one."""

    role: str
    first_type: str
    type: str
    tensors: int
    extra_seconds_per_token: float
    """Negative where this file is quicker."""


class ThreadsSpeed(msgspec.Struct, frozen=True):
    threads: int
    decode_tokens_per_s: float


class ModelSpeed(msgspec.Struct, frozen=True, kw_only=True):
    name: str
    label: str | None
    decode_tokens_per_s: float
    """The geometric mean of `decode_samples`, of which there is one a round. Likewise for the prompt."""
    prompt_tokens_per_s: float
    decode_samples: list[float]
    prompt_samples: list[float]
    decode_ratio: SpeedRatio | None
    """None for the first file."""
    prompt_ratio: SpeedRatio | None
    streamed_bytes_per_token: int
    """The weights that a token reads, plus `kv_bytes_per_token`."""
    kv_bytes_per_token: int
    effective_bytes_per_s: float
    bandwidth_share: float | None
    by_type: list[TypeTime]
    other_seconds_per_token: float
    """Attention, norms and whatever else is no product with weights."""
    gaps: list[RoleGap]
    sweep: list[ThreadsSpeed]
    cold_load_s: float | None
    warm_load_s: float | None
    joules_per_token: float | None


class Benchmark(msgspec.Struct, frozen=True, kw_only=True):
    models: list[ModelSpeed]
    memory_bytes_per_s: float
    workload: Workload
    rounds: int
    confidence: float
    margin: float
    """A verdict of faster or slower needs the whole interval to lie further than this from 1."""
    threads: int
    gpu_layers: int
    backend: str
    """Such as `CPU` or `CUDA`."""
    device: str
    versions: dict[str, str]
    notes: list[str]
    llama_cpp: Build | None = None
