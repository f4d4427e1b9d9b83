"""Which file runs faster, how sure that is, and which tensors make the difference."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from faultscope.base.errors import EngineError, InputError
from faultscope.base.progress import progress_bar
from faultscope.engine import Settings
from faultscope.engine.memory import require_memory_to_map
from faultscope.engine.runnable import require_loadable, start_timeout_s
from faultscope.layout.bitmap.roles import role_of, streamed_by_tensor, streamed_bytes_per_token
from faultscope.layout.container import Model, Tensor
from faultscope.llamacpp.bindings import versions
from faultscope.llamacpp.machine import usable_cores
from faultscope.llamacpp.process import Worker
from faultscope.speed.meters import memory_bytes_per_s
from faultscope.speed.records import Benchmark, ModelSpeed, RoleGap, SpeedRatio, ThreadsSpeed, TypeTime
from faultscope.speed.timing import (
    Job,
    Load,
    Round,
    Workload,
    running_device,
    time_cold_load,
    time_round,
)

T = TypeVar("T")

CONFIDENCE = 0.99
MARGIN = 0.02

# An interval wider than this could hide a difference that people care about.
_NOISY_SPREAD = 1.25


@dataclass
class _Timings:
    model: Model
    job: Job
    cold_load: Load | None = None
    rounds: list[Round] = field(default_factory=list)

    @property
    def timeout_s(self) -> float:
        work = self.job.workload
        return start_timeout_s(
            self.model, work.positions + 8 * work.decode_tokens * (1 + len(self.job.sweep))
        )

    def decode_speeds(self) -> list[float]:
        return [self.job.workload.decode_tokens / run.decode_s for run in self.rounds]

    def prompt_speeds(self) -> list[float]:
        return [self.job.workload.prompt_tokens / run.prompt_s for run in self.rounds]

    def seconds_in(self, name: str) -> float:
        return statistics.median(run.products_s.get(name, 0.0) for run in self.rounds)

    def matrices(self) -> dict[str, Tensor]:
        """The matrices that a token is multiplied by. A tied embedding goes by the name of the head."""
        used = (tensor for tensor in self.model.tensors if tensor.name in self.rounds[0].products_s)
        return {"output.weight" if tensor is self.model.head else tensor.name: tensor for tensor in used}


def measure_speeds(
    models: Sequence[Model], settings: Settings, workload: Workload, *, rounds: int, sweep: bool
) -> Benchmark:
    if not models:
        raise InputError("Name at least one model to time.")
    for model in models:
        require_loadable(model, workload.positions)
        require_memory_to_map(model, settings)
    threads = settings.threads or usable_cores()
    fewer_threads = tuple(2**power for power in range((threads - 1).bit_length())) if sweep else ()
    files = [
        _Timings(m, Job(m.files, frozenset(m.by_name), settings, workload, fewer_threads)) for m in models
    ]
    # It times llama.cpp as other programs run it.
    with Worker(gives_way=False) as worker:
        _run_rounds(worker, files, rounds)
        bandwidth = worker.call(memory_bytes_per_s, usable_cores())
        backend, device = worker.call(running_device, files[0].job, timeout_s=files[0].timeout_s)
        libraries = worker.call(versions)
    speeds = [_summarize(file, files[0], bandwidth, threads if sweep else None) for file in files]
    return Benchmark(
        models=speeds,
        memory_bytes_per_s=bandwidth,
        workload=workload,
        rounds=rounds,
        confidence=CONFIDENCE,
        margin=MARGIN,
        threads=threads,
        gpu_layers=settings.gpu_layers,
        backend=backend,
        device=device,
        versions=libraries,
        notes=list(_notes(speeds, settings)),
    )


def _run_rounds(worker: Worker, files: list[_Timings], rounds: int) -> None:
    """Every round times every file, in alternating order, so that a machine's drift hits all alike."""
    with progress_bar("timing", total=(rounds + 1) * len(files), unit="run") as bar:
        for file in files:
            file.cold_load = _call(worker, time_cold_load, file)
            bar.update()
        order = list(files)
        for _ in range(rounds):
            order.reverse()
            for file in order:
                file.rounds.append(_call(worker, time_round, file))
                bar.update()


def _call(worker: Worker, timed: Callable[[Job], T], file: _Timings) -> T:
    try:
        return worker.call(timed, file.job, timeout_s=file.timeout_s)
    except EngineError as error:
        raise EngineError(f"{file.model.name} can't be run: {error}") from None


def speed_ratio(speeds: Sequence[float], first: Sequence[float]) -> SpeedRatio:
    """Student's interval on the logarithms of paired ratios."""
    from scipy.special import stdtrit

    logs = [math.log(speed / base) for speed, base in zip(speeds, first, strict=True)]
    reach = stdtrit(len(logs) - 1, (1 + CONFIDENCE) / 2) * statistics.stdev(logs) / math.sqrt(len(logs))
    estimate, low, high = (math.exp(statistics.fmean(logs) + shift) for shift in (0, -reach, reach))
    if low > 1 + MARGIN:
        return SpeedRatio(estimate, low, high, "faster")
    return SpeedRatio(estimate, low, high, "slower" if high < 1 / (1 + MARGIN) else "no difference")


def _summarize(file: _Timings, first: _Timings, bandwidth: float, swept_to: int | None) -> ModelSpeed:
    """`swept_to` is the number of threads of the main run, if that ends a sweep."""
    model, n_tokens, on_cpu = file.model, file.job.workload.decode_tokens, not file.job.settings.gpu_layers
    decode, prompt = file.decode_speeds(), file.prompt_speeds()
    kv_bytes = file.rounds[0].kv_bytes
    streamed = streamed_bytes_per_token(model) + kv_bytes
    effective = streamed * statistics.geometric_mean(decode)
    # A load counts as cold or warm by what it really took from the disk.
    cold = file.cold_load
    warm = [run.load.seconds for run in file.rounds if run.load.disk_bytes <= 0.1 * model.n_bytes]
    joules = [run.decode_joules / n_tokens for run in file.rounds if run.decode_joules and on_cpu]
    sweep = [
        ThreadsSpeed(
            threads, statistics.geometric_mean(n_tokens / run.sweep_s[threads] for run in file.rounds)
        )
        for threads in file.job.sweep
    ]
    if swept_to:
        sweep.append(ThreadsSpeed(swept_to, statistics.geometric_mean(decode)))
    return ModelSpeed(
        name=model.name,
        label=model.label.name if model.label else None,
        decode_tokens_per_s=statistics.geometric_mean(decode),
        prompt_tokens_per_s=statistics.geometric_mean(prompt),
        decode_samples=decode,
        prompt_samples=prompt,
        decode_ratio=None if file is first else speed_ratio(decode, first.decode_speeds()),
        prompt_ratio=None if file is first else speed_ratio(prompt, first.prompt_speeds()),
        streamed_bytes_per_token=streamed,
        kv_bytes_per_token=kv_bytes,
        effective_bytes_per_s=effective,
        bandwidth_share=effective / bandwidth if on_cpu else None,
        by_type=_by_type(file),
        other_seconds_per_token=statistics.median(run.other_s for run in file.rounds),
        gaps=_gaps(file, first),
        sweep=sweep,
        cold_load_s=cold.seconds if cold and cold.disk_bytes >= 0.9 * model.n_bytes else None,
        warm_load_s=_median(warm),
        joules_per_token=_median(joules),
    )


def _median(values: list[float]) -> float | None:
    return statistics.median(values) if values else None


def _by_type(file: _Timings) -> list[TypeTime]:
    groups = defaultdict(list)
    for tensor in file.matrices().values():
        groups[tensor.type.name].append(tensor)
    times, streamed = [], streamed_by_tensor(file.model)
    for name, tensors in groups.items():
        n_bytes = sum(streamed[tensor.name] for tensor in tensors)
        seconds = sum(file.seconds_in(tensor.name) for tensor in tensors)
        times.append(TypeTime(name, len(tensors), n_bytes, seconds, n_bytes / seconds if seconds else None))
    return sorted(times, key=lambda time: -time.seconds_per_token)


def _gaps(file: _Timings, first: _Timings) -> list[RoleGap]:
    groups = defaultdict(list)
    theirs = first.matrices()
    for name, tensor in file.matrices().items():
        other = theirs.get(name)
        if other and other.shape == tensor.shape and other.type != tensor.type:
            extra_s = file.seconds_in(tensor.name) - first.seconds_in(other.name)
            groups[role_of(name), other.type.name, tensor.type.name].append(extra_s)
    gaps = (RoleGap(*key, len(extras), sum(extras)) for key, extras in groups.items())
    return sorted(gaps, key=lambda gap: -abs(gap.extra_seconds_per_token))


def _notes(speeds: list[ModelSpeed], settings: Settings) -> Iterator[str]:
    ratios = [speed.decode_ratio for speed in speeds if speed.decode_ratio]
    if any(r.verdict == "no difference" and r.high > _NOISY_SPREAD * r.low for r in ratios):
        yield "The runs vary enough to hide a real difference. Use an idle machine, or more rounds."
    if any((speed.bandwidth_share or 0) > 1 for speed in speeds):
        yield "A share above 100% means that much of the model stays in the processor's caches."
    if settings.gpu_layers:
        yield "Bandwidth and energy are measured for the host, so a GPU run has neither a share nor joules."
