"""Strike a model with one fault, in memory or into a copy, and measure what that does."""

import contextlib
from typing import Unpack

import msgspec
import numpy as np

from faultscope.base.arguments import NonNegative, checked, given_among
from faultscope.base.errors import InputError, option
from faultscope.base.files import StrPath, check_outputs
from faultscope.engine.built_in_defences import parse_defence
from faultscope.engine.injection import Injection, describe_bits
from faultscope.engine.options import RunOptions, TrialOptions, trial_probe_of
from faultscope.engine.running.sites import find_sites
from faultscope.engine.types import TokenCount
from faultscope.faults import Intervention, copy_targets, write_copy
from faultscope.faults.copy import require_room_for_copy
from faultscope.layout.container import open_model
from faultscope.llamacpp.builds import on_build
from faultscope.llamacpp.settings import TuningOptions, settings_of
from faultscope.tasks import DEFAULT
from faultscope.trials.inject_sites import MAX_INJECTED_BITS, SiteOptions, SiteRequest
from faultscope.trials.injection import n_positions, run_injection
from faultscope.trials.runner import TrialRunner


class InjectOptions(SiteOptions, TrialOptions, total=False):
    """Where to strike, and how to run the model."""


@checked
@on_build
def inject(
    model: StrPath | None = None,
    *,
    seed: NonNegative = 0,
    run: StrPath | None = None,
    trial: int | None = None,
    output: StrPath | None = None,
    force: bool = False,
    evaluate: bool = True,
    max_sites: NonNegative = MAX_INJECTED_BITS,
    generate: str | None = None,
    generate_tokens: TokenCount = 32,
    defend: str | None = None,
    whole_floor: bool = False,
    **options: Unpack[InjectOptions],
) -> Injection:
    """Apply a fault, and measure its effect on the probe.

    In the file, the sites are `bits`; or `tensor`, `block`, `field` and `field_bit`; or `random` draws among
    the bits that the selectors leave. With `step`, only the tokens from that position on see the fault, for
    `duration` tokens.

    `at="activation"` takes `tensor`, `position`, `element` and `value_bit`. `at="key"` and `at="value"` take
    `layer`, `position`, `step`, `element` and `value_bit`. With `random`, those narrow the draws.

    A `trial` of a campaign's `run` brings its own fault, probe and settings. Otherwise `fault` is what
    happens at each site, such as `"burst:8"`; by default the bit flips. The result describes the first
    `max_sites` flipped bits. Only as much of the noise floor is measured as the outcome depends on, unless
    `whole_floor`.
    """
    request = SiteRequest.of(options)
    defence = None if defend is None else parse_defence(defend)
    rng = np.random.default_rng(seed)

    # One in the activations or the cache is chosen only once the model is loaded.
    fault: Intervention | None = None
    floor = None
    if run is not None or trial is not None:
        from faultscope.campaign.store.replay import load_trial

        for name in ("fault", "at"):
            if options.get(name) is not None:
                raise InputError(
                    f"A trial brings its own fault, so {option(name)} can't go with {option('run')}."
                )
        request.require_nothing()
        if run is None or trial is None:
            raise InputError(f"Replaying a trial needs both {option('run')} and {option('trial')}.")
        loaded = load_trial(run, trial)
        opened, fault, floor = loaded.open_model(model), loaded.stored.fault, loaded.floor_on_this_build()
        probe, settings = (
            trial_probe_of(options, loaded.model.probe),
            settings_of(options, loaded.model.settings),
        )
        if given_among(options, RunOptions, TuningOptions).keys() - {"threads", "llama_cpp"}:
            floor = None
    elif model is None:
        raise InputError("Name the model to inject into.")
    else:
        opened, probe, settings = open_model(model), trial_probe_of(options), settings_of(options)
        if request.at == "weights":
            fault = request.in_weights(opened, rng)
        else:
            request.require_values()
    if request.at == "value" and settings.value_type != settings.kv_type:
        raise InputError(
            f"llama.cpp keeps values in {settings.kv_type} only with flash attention, so leave that on."
        )
    while_running = fault is None or bool(fault.upsets)
    if while_running and (output is not None or not evaluate):
        raise InputError(
            "This fault exists only while the model runs, so it can't go with "
            f"{option('output') if evaluate else option('evaluate')}."
        )
    text, tasks = options.get("text"), options.get("tasks")
    for name, given in (("generate", generate), ("tasks", tasks), ("defend", defend)):
        if given is not None and not evaluate:
            raise InputError(f"{option(name)} runs the model, so it can't go with {option('evaluate')}.")
    item = request.item if fault is None else fault.item
    if while_running and (item is None) != (probe.tasks is None):
        raise InputError(
            f"A fault while running strikes one {option('item')} of the {option('tasks')}. Give both."
        )

    inputs = tuple(path for path in (text, run, tasks) if path not in (None, DEFAULT))
    if output is not None:
        check_outputs(copy_targets(opened.sources, output), force=force, inputs=(*opened.paths, *inputs))
        require_room_for_copy(opened, output)
    result = Injection(model=opened.name, bits=[], sites=[])
    if evaluate:
        runner = TrialRunner(opened, probe, settings, defences=[defence] if defence else [], few_faults=True)
        with contextlib.closing(runner):
            if fault is None:
                n_tokens = n_positions(runner.engine, item, generate, generate_tokens)
                fault = request.in_values(runner.engine.call(find_sites), n_tokens, rng)
            if whole_floor:
                floor = floor or runner.engine.noise_floor()
            result = run_injection(runner, fault, generate, generate_tokens, defence, floor)
    if model is None:
        # The path is the one that the campaign stored, which its user may not want to show.
        result = msgspec.structs.replace(result, model=opened.paths[0].name)
    assert fault is not None
    flipped = fault.flipped
    files = [] if output is None else write_copy(opened, flipped, output, force=force, protect=inputs)
    sites = describe_bits(opened, flipped, max_sites)
    return msgspec.structs.replace(
        result, bits=flipped.bits.tolist(), sites=sites, files=list(map(str, files))
    )
