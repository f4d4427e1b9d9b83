"""The checks that a model and a worker pass before any of their trials count."""

from collections.abc import Collection, Iterator

import msgspec

from faultscope.base.errors import EngineError
from faultscope.engine import Outcome, judge
from faultscope.engine.client import Engine
from faultscope.faults import NO_FAULT, Fault
from faultscope.layout.bitmap import BitGroup, bit_groups
from faultscope.layout.container import Model
from faultscope.layout.quants import BitClass

_LAST_NORM = "output_norm.weight"
_RUINED_NUMBERS = 1 << 11


def ruinous_fault(model: Model, read: Collection[str]) -> Fault:
    """Set the exponent bits of the last norm, or else of the head, which makes them NaN or infinite."""
    tensor = model.by_name[_LAST_NORM] if _LAST_NORM in read else model.head
    if tensor is None:
        raise EngineError(f"{model.name} has no output head, so it is no language model.")
    start = tensor.byte_offset
    data = model.read(start, min(tensor.n_bytes, _RUINED_NUMBERS * tensor.type.layout.n_bytes))

    def cleared(group: BitGroup) -> Iterator[int]:
        bits = map(group.run.address, range(min(group.run.size, _RUINED_NUMBERS)))
        return (bit for bit in bits if not data[bit // 8 - start] >> bit % 8 & 1)

    exponents = (BitClass.FLOAT_EXPONENT, BitClass.SCALE_EXPONENT)
    groups = (group for group in bit_groups(model) if group.tensor is tensor and group.bit_class in exponents)
    return Fault.of([bit for group in groups for bit in cleared(group)])


def run_controls(engine: Engine) -> Outcome:
    """A harmless flip must measure the same before and after a ruinous fault, whose outcome is returned."""
    model = engine.model
    harmless = next(reversed(engine.controls.values()), [NO_FAULT])[0]
    ruinous = ruinous_fault(model, engine.tensors_read)
    before, ruined, after = (engine.measure_all([fault])[0] for fault in (harmless, ruinous, harmless))
    if msgspec.structs.replace(before, seconds=after.seconds) != after:
        raise EngineError(
            f"{model.name} failed the determinism check: one fault gave a log-likelihood of {before.nll} and "
            f"then {after.nll}. Try other engine settings."
        )
    outcome = judge(ruined, clean_nll=engine.baseline.nll, floor_kl=0)
    if not (outcome.hard or outcome.loud):
        raise EngineError(
            f"{model.name} failed the ruinous control: with NaN in its last layer it was only {outcome}, so "
            "faults are not reaching it or the probe can't show them."
        )
    return outcome
