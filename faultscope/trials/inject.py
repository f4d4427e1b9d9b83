"""Strike a model with one fault, in memory or into a copy, and measure what that does."""

import contextlib
from collections.abc import Iterable
from typing import Any, Literal, TypeVar, Unpack

import msgspec
import numpy as np

from faultscope.base.arguments import as_numbers, checked
from faultscope.base.errors import InputError, option
from faultscope.base.files import StrPath, check_outputs
from faultscope.engine import Probe, Settings
from faultscope.engine.injection import Injection, describe_bits
from faultscope.engine.running.ranges import parse_defence
from faultscope.engine.running.sites import find_sites
from faultscope.engine.types import MAX_TOKENS, make_probe
from faultscope.faults import Fault, Intervention, copy_targets, parse_fault_model, write_copy
from faultscope.faults.running import TimedFault
from faultscope.faults.running_space import Narrowing
from faultscope.layout.bitmap.selectors import Numbers, Selectors, selection_of
from faultscope.layout.container import open_model
from faultscope.llamacpp.settings import uses_flash_attention
from faultscope.tasks import DEFAULT, optional_tasks
from faultscope.trials import inject_sites
from faultscope.trials.inject_sites import MAX_INJECTED_BITS, Request, RunningChoice
from faultscope.trials.injection import n_positions, run_injection
from faultscope.trials.runner import TrialRunner

R = TypeVar("R", Probe, Settings)


@checked
def inject(
    model: StrPath | None = None,
    *,
    bits: int | str | Iterable[int | str] | None = (),
    block: Numbers = None,
    random: int | None = None,
    seed: int = 0,
    fault: str | None = None,
    at: Literal["weights", "activation", "key", "value", "kv"] | None = None,
    position: Numbers = None,
    element: Numbers = None,
    value_bit: Numbers = None,
    step: Numbers = None,
    duration: int | None = None,
    run: StrPath | None = None,
    trial: int | None = None,
    output: StrPath | None = None,
    force: bool = False,
    evaluate: bool = True,
    max_sites: int = MAX_INJECTED_BITS,
    generate: str | None = None,
    generate_tokens: int = 32,
    tasks: StrPath | None = None,
    chat: bool = False,
    item: int | None = None,
    defend: str | None = None,
    text: StrPath | None = None,
    passage: str | None = None,
    tokens: int | None = None,
    threads: int | None = None,
    gpu_layers: int | None = None,
    kv_type: str | None = None,
    flash_attention: bool | None = None,
    lanes: int | None = None,
    **selectors: Unpack[Selectors],
) -> Injection:
    """Apply a fault, and measure its effect on the probe.

    In the file, the sites are `bits`; or `tensor`, `block`, `field` and `field_bit`; or `random` draws among
    the bits that the selectors leave. With `step`, only the tokens from that position on see the fault, for
    `duration` tokens.

    `at="activation"` takes `tensor`, `position`, `element` and `value_bit`. `at="key"` and `at="value"` take
    `layer`, `position`, `step`, `element` and `value_bit`. With `random`, those narrow the draws.

    A `trial` of a campaign's `run` brings its own fault, probe and settings. Otherwise `fault` is what
    happens at each site, such as `"burst:8"`; by default the bit flips. The result describes the first
    `max_sites` flipped bits.
    """
    if seed < 0 or max_sites < 0:
        raise InputError(f"{option('seed' if seed < 0 else 'max_sites')} can't be negative.")
    if random is not None and random < 1:
        raise InputError(f"{option('random')} needs at least 1 bit, not {random}.")
    if not 1 <= generate_tokens <= MAX_TOKENS:
        raise InputError(
            f"{option('generate_tokens')} must be at least 1 and at most {MAX_TOKENS:,}, "
            f"not {generate_tokens:,}."
        )
    request = Request(
        at=at or "weights",
        kind=parse_fault_model("flip" if fault is None else fault),
        bits=tuple(inject_sites.addresses_of(bits)),
        blocks=tuple(as_numbers(block, "block")),
        selection=selection_of(selectors),
        narrowing=Narrowing(
            positions=tuple(as_numbers(position, "position")),
            steps=tuple(as_numbers(step, "step")),
            elements=tuple(as_numbers(element, "element")),
        ),
        value_bits=tuple(as_numbers(value_bit, "value_bit")),
        duration=duration,
        random=random,
        item=item,
    )
    defence = None if defend is None else parse_defence(defend)
    rng = np.random.default_rng(seed)

    chosen: Intervention | RunningChoice
    floor = None
    if run is not None or trial is not None:
        if fault is not None or at is not None:
            raise InputError(
                f"A trial brings its own fault, so {option('at' if fault is None else 'fault')} can't go "
                f"with {option('run')}."
            )
        request.require_nothing()
        opened, chosen, probe, settings, floor = inject_sites.replayed_trial(model, run, trial)
    elif model is None:
        raise InputError("Name the model to inject into.")
    else:
        opened, probe, settings = open_model(model), make_probe(), Settings()
        chosen = request.fault(opened, rng)
    engine = {
        "gpu_layers": gpu_layers,
        "kv_type": kv_type,
        "flash_attention": flash_attention,
        "lanes": lanes,
    }
    if any(given is not None for given in (text, passage, tokens, *engine.values())):
        floor = None
    probe = _probe(probe, text=text, passage=passage, tokens=tokens, tasks=tasks, chat=chat)
    if kv_type is not None and not settings.flash_attention:
        engine["flash_attention"] = uses_flash_attention(kv_type, flash_attention)
    settings = _with(settings, threads=threads, **engine)
    if at == "value" and settings.value_type != settings.kv_type:
        raise InputError(
            f"llama.cpp keeps values in {settings.kv_type} only with flash attention, so leave that on."
        )
    if not isinstance(chosen, Fault) and (output is not None or not evaluate):
        raise InputError(
            "This fault exists only while the model runs, so it can't go with "
            f"{option('output') if evaluate else option('evaluate')}."
        )
    for name, given in (("generate", generate), ("tasks", tasks), ("defend", defend)):
        if given is not None and not evaluate:
            raise InputError(f"{option(name)} runs the model, so it can't go with {option('evaluate')}.")
    if not isinstance(chosen, Fault) and (chosen.item is None) != (probe.tasks is None):
        raise InputError(
            f"A fault while running strikes one {option('item')} of the {option('tasks')}. Give both."
        )

    inputs = tuple(path for path in (text, run, tasks) if path not in (None, DEFAULT))
    if output is not None:
        check_outputs(copy_targets(opened.sources, output), force=force, inputs=(*opened.paths, *inputs))
    result = Injection(model=opened.name, bits=[], sites=[])
    if evaluate:
        runner = TrialRunner(opened, probe, settings, defences=[defence] if defence else [])
        with contextlib.closing(runner):
            if isinstance(chosen, RunningChoice):
                n_tokens = n_positions(runner.engine, item, generate, generate_tokens)
                chosen = chosen.fault(runner.engine.call(find_sites), n_tokens, rng)
            result = run_injection(runner, chosen, generate, generate_tokens, defence, floor)
    if model is None:
        # The path is the one that the campaign stored, which its user may not want to show.
        result = msgspec.structs.replace(result, model=opened.paths[0].name)
    flipped = Fault.of(chosen.bits) if isinstance(chosen, TimedFault) else chosen
    if isinstance(flipped, Fault):
        sites = describe_bits(opened, flipped, max_sites)
        result = msgspec.structs.replace(result, bits=flipped.bits.tolist(), sites=sites)
        if output is not None:
            files = write_copy(opened, flipped, output, force=force, protect=inputs)
            result = msgspec.structs.replace(result, files=[str(file) for file in files])
    return result


def _probe(
    probe: Probe,
    *,
    text: StrPath | None,
    passage: str | None,
    tokens: int | None,
    tasks: StrPath | None,
    chat: bool,
) -> Probe:
    """A probe with whatever was given in place of its own."""
    given = make_probe(text=text, passage=passage, tokens=tokens)
    return _with(
        probe,
        text=None if text is None and passage is None else given.text,
        tokens=tokens,
        allow_short=None if tokens is None else False,
        tasks=optional_tasks(tasks, chat=chat),
    )


def _with(record: R, **changes: Any) -> R:
    given = {name: value for name, value in changes.items() if value is not None}
    return type(record)(**msgspec.structs.asdict(record) | given)
