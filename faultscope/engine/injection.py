"""One fault in full: what it hit, and how it moved the model beside the noise floor."""

import msgspec
import numpy as np

from faultscope.bitmap import BitMap, Site
from faultscope.container import Model
from faultscope.engine.client import Engine
from faultscope.engine.types import Continuation, NoiseFloor, Outcome, judge, saturating_exp
from faultscope.faults import Fault


class Hit(Site, frozen=True, kw_only=True):
    """A flipped bit. `value` is its number before the fault."""

    value_after: float | int | None = None
    """None outside blocks. In JSON, a value that is not finite is null too."""


class Generated(msgspec.Struct, frozen=True):
    prompt: str
    clean: Continuation
    faulty: Continuation


class Injection(msgspec.Struct, frozen=True, kw_only=True):
    """What was flipped and, unless evaluation was left out, what came of it."""

    model: str
    bits: list[int]
    sites: list[Hit]
    files: list[str] = []
    outcome: Outcome | None = None
    ppl_clean: float | None = None
    ppl: float | None = None
    ppl_ratio: float | None = None
    kl_mean: float | None = None
    top1_changed: int | None = None
    tokens_scored: int | None = None
    noise_floor: NoiseFloor | None = None
    retokenized: bool = False
    method: str | None = None
    backend: str | None = None
    notes: list[str] = []
    generated: Generated | None = None


def describe_injection(model: Model, fault: Fault) -> Injection:
    bitmap, hits = BitMap(model), []
    for bit in fault.bits.tolist():
        site, tensor = bitmap.locate(bit), bitmap.region_at(bit).tensor
        facts = msgspec.structs.asdict(site)
        if tensor and site.block is not None and site.block < tensor.n_blocks:
            layout = tensor.type.layout
            start = tensor.byte_offset + site.block * layout.n_bytes
            clean = model.read(start, layout.n_bytes)
            order = list(layout.byte_swap) if tensor.big_endian else slice(None)
            number = layout.bits[layout.position(bit - 8 * start, big_endian=tensor.big_endian)].number
            facts["value"] = number.value(np.frombuffer(clean, np.uint8)[order])
            facts["value_after"] = number.value(fault.applied(clean, start)[order])
        hits.append(Hit(**facts))
    return Injection(model=model.name, bits=fault.bits.tolist(), sites=hits)


def measure_injection(engine: Engine, fault: Fault, prompt: str | None, n_tokens: int) -> Injection:
    generated = None
    if prompt is not None:
        clean, faulty = (engine.generate(each, [prompt], n_tokens)[0] for each in (Fault.of([]), fault))
        generated = Generated(prompt, clean, faulty)
    baseline, floor, measured = engine.baseline, engine.noise_floor(), engine.measure(fault)
    nll = measured.nll
    return msgspec.structs.replace(
        describe_injection(engine.model, fault),
        outcome=judge(measured, clean_nll=baseline.nll, floor_kl=floor.kl_mean),
        ppl_clean=baseline.ppl,
        ppl=None if nll is None else saturating_exp(nll),
        ppl_ratio=None if nll is None else saturating_exp(nll - baseline.nll),
        kl_mean=measured.kl_mean,
        top1_changed=measured.top1_changed,
        tokens_scored=baseline.tokens_scored,
        noise_floor=floor,
        retokenized=measured.retokenized,
        method=measured.method,
        backend=baseline.backend,
        notes=[*baseline.notes, *filter(None, [measured.detail])],
        generated=generated,
    )
