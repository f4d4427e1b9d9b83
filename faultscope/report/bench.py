"""Speeds in a terminal."""

from collections.abc import Callable

from faultscope.report.text import Lines, counted, duration, headline, number, percent, size, table
from faultscope.report.version import ran_on
from faultscope.speed.records import Benchmark, ModelSpeed, SpeedRatio

_GAPS_SHOWN = 8


def bench_lines(result: Benchmark) -> Lines:
    first, *others = result.models
    yield headline(f"{first.name} decodes {number(first.decode_tokens_per_s)} tokens/s")
    for model in others:
        speed = f"{model.name} decodes {number(model.decode_tokens_per_s)} tokens/s"
        yield headline(f"{speed}: {_ratio(model.decode_ratio)}")
    work = result.workload
    device = f" {ran_on(result.backend, result.llama_cpp)}" + (
        f", GPU layers {result.gpu_layers}" if result.gpu_layers else ""
    )
    yield (
        f"  {result.rounds} rounds of {work.prompt_tokens:,} prompt and {work.decode_tokens:,} decoded "
        f"tokens at depth {work.depth:,}, {counted(result.threads, 'thread')}{device}"
        + (f"; intervals are {result.confidence:.0%}" if others else "")
    )
    for model in result.models:
        yield ""
        yield headline(model.name + (f" ({model.label})" if model.label else ""))
        yield from table(("", ""), _facts(model, result), align="ll")
        yield ""
        yield from _time_tables(model)
    for note in result.notes:
        yield ""
        yield f"Note: {note}"


def _ratio(ratio: SpeedRatio | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio.verdict}, x{number(ratio.estimate)} ({number(ratio.low)} to {number(ratio.high)})"


def _measured(value: float | None, show: Callable[[float], str]) -> str:
    return "not measured" if value is None else show(value)


def _facts(model: ModelSpeed, result: Benchmark) -> list[tuple[str, str]]:
    cache = f", of which {size(model.kv_bytes_per_token)} KV cache" if model.kv_bytes_per_token else ""
    share = f", {percent(model.bandwidth_share, 2)} of this machine's {size(result.memory_bytes_per_s)}/s"
    facts = [
        ("prompt", f"{number(model.prompt_tokens_per_s)} tokens/s  {_ratio(model.prompt_ratio)}"),
        ("streamed", f"{size(model.streamed_bytes_per_token)} a token{cache}"),
        ("bandwidth", f"{size(model.effective_bytes_per_s)}/s{share if model.bandwidth_share else ''}"),
        (
            "load",
            f"cold {_measured(model.cold_load_s, duration)}, warm {_measured(model.warm_load_s, duration)}",
        ),
        ("energy", _measured(model.joules_per_token, lambda joules: f"{number(joules)} J a token")),
    ]
    if model.sweep:
        points = (f"{point.threads}: {number(point.decode_tokens_per_s)}" for point in model.sweep)
        facts.append(("by threads", f"{', '.join(points)} tokens/s"))
    return facts


def _time_tables(model: ModelSpeed) -> Lines:
    rows = [
        (
            time.type,
            f"{time.tensors:,}",
            size(time.streamed_bytes),
            number(1e3 * time.seconds_per_token),
            f"{size(time.bytes_per_s)}/s" if time.bytes_per_s else "-",
        )
        for time in model.by_type
    ]
    rows.append(("other work", "", "", number(1e3 * model.other_seconds_per_token), ""))
    yield from table(("type", "matrices", "streamed", "ms a token", "rate"), rows)
    if not model.gaps:
        return
    gaps = [
        (
            gap.role,
            f"{gap.first_type} -> {gap.type}",
            f"{gap.tensors:,}",
            f"{1e3 * gap.extra_seconds_per_token:+.3f}",
        )
        for gap in model.gaps
    ]
    yield ""
    yield from table(
        ("against the first file", "types", "matrices", "ms a token"), gaps[:_GAPS_SHOWN], align="llrr"
    )
    if len(gaps) > _GAPS_SHOWN:
        yield f"  and {counted(len(gaps) - _GAPS_SHOWN, 'smaller gap')}, which --json lists"
