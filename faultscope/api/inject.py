"""Flip bits, in memory or into a copy, and measure what that does."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
import numpy as np

from faultscope.bitmap import BitMap, BitSet, Selection, parse_address, select
from faultscope.container import Model, open_model
from faultscope.engine import Probe, Settings, probe_text
from faultscope.engine.client import Engine
from faultscope.engine.injection import Injection, describe_injection, measure_injection
from faultscope.errors import InputError
from faultscope.faults import Fault, copy_targets, parse_fault_model, write_copy
from faultscope.files import StrPath, check_output

T = TypeVar("T")
R = TypeVar("R", Probe, Settings)

MAX_INJECTED_BITS = 1 << 20
"""Every flipped bit is described in the result, which is what limits their number."""


class _Job(NamedTuple):
    model: Model
    fault: Fault
    probe: Probe
    settings: Settings


def inject(
    model: StrPath | None = None,
    *,
    bits: Sequence[int | str] = (),
    tensor: str | None = None,
    block: int | None = None,
    field: str | None = None,
    field_bit: int | None = None,
    random: int | None = None,
    seed: int = 0,
    role: str | None = None,
    layer: int | None = None,
    only: str | None = None,
    fault: str = "flip",
    run: StrPath | None = None,
    trial: int | None = None,
    output: StrPath | None = None,
    force: bool = False,
    evaluate: bool = True,
    generate: str | None = None,
    generate_tokens: int = 32,
    text: StrPath | None = None,
    tokens: int | None = None,
    threads: int | None = None,
    gpu_layers: int | None = None,
) -> Injection:
    """Apply a fault at sites given in one of four ways, and measure its effect on the probe.

    The sites are `bits`; or `tensor`, `block`, `field` and `field_bit`; or `random` draws among the bits that
    `tensor` (a glob), `role`, `layer` and `only` leave; or those of a `trial` of a campaign's `run`, which
    also brings its probe and settings. `fault` is what happens at each site, such as `"burst:8"`.
    """
    kind = parse_fault_model(fault)
    named = (block, field, field_bit) != (None, None, None)
    replayed = run is not None or trial is not None
    if sum((bool(len(bits)), named, random is not None, replayed, not kind.has_site)) != 1:
        raise InputError(
            "Say which bits in exactly one way: --bit ADDR; --tensor NAME --block N --field NAME "
            "--field-bit N; --random N; --from RUN --trial ID; or --fault ber:RATE."
        )
    narrowed = (role, layer, only) != (None, None, None) or (tensor is not None and not named)
    if narrowed and not kind.has_site:
        raise InputError(
            "An error rate strikes the whole file. Leave out --tensor, --role, --layer and --only."
        )
    if narrowed and random is None:
        raise InputError(
            "--role, --layer, --only and a --tensor without --block narrow --random N, so give that too."
        )
    if seed < 0 or generate_tokens < 1:
        raise InputError("--seed can't be negative, and --generate-tokens must be at least 1.")
    if generate is not None and not evaluate:
        raise InputError("--generate runs the model, so it can't go with --no-eval.")

    inputs = tuple(path for path in (text, run) if path is not None)
    if replayed:
        if kind.kind != "flip":
            raise InputError("A trial brings its own fault, so --fault can't go with --from.")
        job = _from_trial(model, run, trial)
    elif model is None:
        raise InputError("Name the model to inject into.")
    else:
        opened = open_model(model)
        rng, bitmap = np.random.default_rng(seed), BitMap(opened)
        if named:
            sites = [_named_site(bitmap, tensor, block, field, field_bit)]
        elif random is not None:
            selection = Selection(_one(tensor), _one(role), _one(layer), _one(only))
            sites = _random_sites(opened, selection, random, rng)
        else:
            sites = _given_sites(bitmap, bits) if kind.has_site else [0]
        struck, n_bits = [], 0
        for site in sites:
            struck.append(kind.strike(opened, site, rng=rng).bits)
            _require_describable(n_bits := n_bits + len(struck[-1]))
        job = _Job(opened, Fault.of(np.concatenate(struck)), Probe(text=probe_text(None)), Settings())
    _require_describable(len(job.fault))
    for target in () if output is None else copy_targets(job.model.sources, output):
        check_output(target, force=force, inputs=(*job.model.paths, *inputs))
    job = job._replace(
        probe=_with(job.probe, text=None if text is None else probe_text(text), tokens=tokens),
        settings=_with(job.settings, threads=threads, gpu_layers=gpu_layers),
    )
    if evaluate:
        with Engine(job.model, job.probe, job.settings) as engine:
            result = measure_injection(engine, job.fault, generate, generate_tokens)
    else:
        result = describe_injection(job.model, job.fault)
    if output is not None:
        files = write_copy(job.model, job.fault, output, force=force, protect=inputs)
        result = msgspec.structs.replace(result, files=[str(file) for file in files])
    return result


def _one(value: T | None) -> tuple[T, ...]:
    return () if value is None else (value,)


def _with(record: R, **changes: Any) -> R:
    return type(record)(
        **msgspec.structs.asdict(record) | {k: v for k, v in changes.items() if v is not None}
    )


def _require_describable(n_bits: int) -> None:
    if n_bits > MAX_INJECTED_BITS:
        raise InputError(
            f"One injection flips at most {MAX_INJECTED_BITS:,} bits, and this asks for {n_bits:,} or more."
        )


def _given_sites(bitmap: BitMap, bits: Sequence[int | str]) -> list[int]:
    sites = [parse_address(bit) for bit in ([bits] if isinstance(bits, str) else bits)]
    seen = set()
    for site in sites:
        bitmap.region_at(site)
        if site in seen:
            raise InputError(
                f"Bit {site} is given twice. A second flip would undo the first, so give it once."
            )
        seen.add(site)
    return sites


def _named_site(
    bitmap: BitMap, tensor: str | None, block: int | None, field: str | None, bit: int | None
) -> int:
    if tensor is None or block is None or field is None or bit is None:
        raise InputError("A named site needs all of --tensor, --block, --field and --field-bit.")
    return bitmap.address(tensor, block, field, bit)


def _random_sites(model: Model, selection: Selection, n: int, rng: np.random.Generator) -> list[int]:
    if n < 1:
        raise InputError(f"--random needs at least 1 bit, not {n}.")
    _require_describable(n)
    return BitSet(group.run for group in select(model, selection)).draw(n=n, rng=rng)


def _from_trial(name: StrPath | None, run: StrPath | None, trial: int | None) -> _Job:
    from faultscope.campaign import load_trial

    if run is None or trial is None:
        raise InputError("Replaying a trial needs both --from RUN and --trial ID.")
    stored = load_trial(run, trial)
    if name is None and not Path(stored.model.path).exists():
        raise InputError(
            f"Trial {trial} was run on {stored.model.name}, which is no longer at {stored.model.path}. "
            "Name that file as MODEL."
        )
    model = open_model(stored.model.path if name is None else name)
    if model.sha256() != stored.model.sha256:
        raise InputError(
            f"Trial {trial} was run on {stored.model.name}, whose SHA-256 is {stored.model.sha256}. "
            f"{model.name} has other bytes. Name that file as MODEL."
        )
    return _Job(model, stored.fault, stored.model.probe, stored.model.settings)
