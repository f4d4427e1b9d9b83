"""Timing llama.cpp as llama-bench does: random tokens, a mapped file, no sampling. Use it inside a worker."""

import ctypes
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass

import msgspec
import numpy as np

from faultscope.base.errors import EngineError, option
from faultscope.base.system import system
from faultscope.layout.sources import LocalFile
from faultscope.llamacpp.bindings import GgmlTensor, ggml, llama
from faultscope.llamacpp.graph import AcceleratorWatch
from faultscope.llamacpp.machine import CPU_DEVICE, accelerators, describe_device, gpu_devices
from faultscope.llamacpp.runtime import Context, LoadedModel
from faultscope.llamacpp.settings import Settings
from faultscope.speed.meters import EnergyMeter, evict

_BATCH_TOKENS = 512
_WARM_UP_TOKENS = 8
_PROFILED_TOKENS = 3
_PRODUCTS = (b"MUL_MAT", b"MUL_MAT_ID")
_IDLE_OPS = (b"VIEW", b"RESHAPE", b"PERMUTE", b"TRANSPOSE")


class Workload(msgspec.Struct, frozen=True, kw_only=True):
    prompt_tokens: int
    decode_tokens: int
    depth: int
    """Tokens already in the KV cache when each timing starts."""

    @property
    def positions(self) -> int:
        return self.depth + max(self.prompt_tokens, self.decode_tokens)


@dataclass(frozen=True)
class Job:
    files: tuple[LocalFile, ...]
    weight_names: frozenset[str]
    settings: Settings
    workload: Workload
    sweep: tuple[int, ...]


@dataclass(frozen=True)
class Load:
    seconds: float
    """Up to the first token's logits, since a mapped file may be read no sooner."""
    disk_bytes: int


@dataclass(frozen=True)
class Round:
    load: Load
    prompt_s: float
    decode_s: float
    decode_joules: float | None
    sweep_s: dict[int, float]
    products_s: dict[str, float]
    """What one decoded token spends on the product with each weight, by its name."""
    other_s: float
    kv_bytes: int


def running_device(job: Job) -> tuple[str, str]:
    """The back end, with any library such as BLAS that takes part in a prompt, and the device's name."""
    watch, n_tokens = AcceleratorWatch(), min(job.workload.prompt_tokens, _BATCH_TOKENS)
    if accelerators():
        with (
            LoadedModel(job.files, job.settings, mapped=True) as model,
            Context(model, n_tokens, on_node=watch.on_node) as context,
        ):
            _feed(context, 0, n_tokens, n_tokens)
    device = gpu_devices()[0] if job.settings.gpu_layers else ggml().backend_dev_by_type(CPU_DEVICE)
    return watch.backend(device), describe_device(device)[1]


def time_cold_load(job: Job) -> Load:
    evict([file.path for file in job.files])
    model, context, load = _load(job)
    with model, context:
        return load


def time_round(job: Job) -> Round:
    """Time one round on a fresh load, so that luck in where the weights land counts as noise."""
    work = job.workload
    model, context, load = _load(job)
    with model:
        with context:
            state, kv_bytes = _state_at_depth(job, context)
            _restore(context, state)
            _feed(context, work.depth, min(_WARM_UP_TOKENS, work.prompt_tokens), _BATCH_TOKENS)
            _restore(context, state)
            prompt_s = _feed(context, work.depth, work.prompt_tokens, _BATCH_TOKENS)
            _restore(context, state)
            meter = EnergyMeter()
            decode_s = _feed(context, work.depth, work.decode_tokens, 1)
            joules = meter.joules()
            sweep_s = {}
            for threads in job.sweep:
                llama().llama_set_n_threads(context.handle, threads, threads)
                _restore(context, state)
                sweep_s[threads] = _feed(context, work.depth, work.decode_tokens, 1)
        products_s, other_s = _profile(job, model, state)
    return Round(load, prompt_s, decode_s, joules, sweep_s, products_s, other_s, kv_bytes)


def _load(job: Job) -> tuple[LoadedModel, Context, Load]:
    llama()
    positions = job.workload.positions
    read_before, started = system.disk_bytes_read(), time.perf_counter()
    model = LoadedModel(job.files, job.settings, mapped=True)
    context = Context(model, positions, n_batch=min(positions, _BATCH_TOKENS))
    context.decode([0])
    return model, context, Load(time.perf_counter() - started, system.disk_bytes_read() - read_before)


def _feed(context: Context, position: int, n_tokens: int, batch_tokens: int) -> float:
    """Seconds to decode random tokens, which spread over a mixture's experts as a text would."""
    tokens = np.random.default_rng(position).integers(context.model.vocabulary_size, size=n_tokens).tolist()
    started = time.perf_counter()
    for first in range(0, n_tokens, batch_tokens):
        batch = tokens[first : first + batch_tokens]
        context.decode(batch, position=position + first, logits_from=len(batch) - 1)
    return time.perf_counter() - started


_State = ctypes.Array[ctypes.c_uint8]
# Filling a deep cache takes far longer than a round, so it is done once for each model.
_states: dict[Job, tuple[_State, int]] = {}


def _state_at_depth(job: Job, context: Context) -> tuple[_State | None, int]:
    """The sequence at the workload's depth, and its size: llama.cpp's own count, for any kind of cache."""
    if not job.workload.depth:
        return None, 0
    if job not in _states:
        context.clear()
        empty_bytes = llama().llama_state_seq_get_size(context.handle, 0)
        _feed(context, 0, job.workload.depth, _BATCH_TOKENS)
        state = (ctypes.c_uint8 * llama().llama_state_seq_get_size(context.handle, 0))()
        llama().llama_state_seq_get_data(context.handle, state, len(state), 0)
        _states[job] = state, len(state) - empty_bytes
    return _states[job]


def _restore(context: Context, state: _State | None) -> None:
    context.clear()
    if state and not llama().llama_state_seq_set_data(context.handle, state, len(state), 0):
        raise EngineError(f"llama.cpp could not restore its KV cache. Leave out {option('depth')}.")


class _Stopwatch:
    """Has llama.cpp compute its graph a node at a time, and times each node."""

    def __init__(self) -> None:
        self.laps: list[tuple[bytes, bytes, float]] = []
        self._started = 0.0

    def __call__(self, address: int, asked: bool) -> bool:
        if asked:
            self._started = time.perf_counter()
            return True
        seconds = time.perf_counter() - self._started
        node = GgmlTensor.from_address(address)
        op = ggml().op_name(node.op)
        self.laps.append((op, GgmlTensor.from_address(node.src[0]).name if op in _PRODUCTS else b"", seconds))
        return True


def _profile(job: Job, model: LoadedModel, state: _State | None) -> tuple[dict[str, float], float]:
    """The seconds that a token spends on each weight, and on all else."""
    watch = _Stopwatch()
    products_s: dict[str, list[float]] = defaultdict(lambda: [0.0] * _PROFILED_TOKENS)
    other_s = [0.0] * _PROFILED_TOKENS
    with Context(model, job.workload.positions, n_batch=1, on_node=watch) as context:
        for token in range(_PROFILED_TOKENS):
            _restore(context, state)
            watch.laps.clear()
            _feed(context, job.workload.depth, 1, 1)
            # Nodes that compute nothing show what stopping at a node costs.
            overhead_s = statistics.median([s for op, _, s in watch.laps if op in _IDLE_OPS] or [0.0])
            for op, operand, seconds in watch.laps:
                name = operand.decode(errors="backslashreplace")
                if op not in _IDLE_OPS:
                    totals = products_s[name] if name in job.weight_names else other_s
                    totals[token] += max(seconds - overhead_s, 0)
    medians = {name: statistics.median(seconds) for name, seconds in products_s.items()}
    return medians, statistics.median(other_s)
