"""Control flips: the smallest ones, whose drift is the noise floor."""

from collections.abc import Sequence

import numpy as np

from faultscope.bitmap import BitSet, bit_groups
from faultscope.bitmap.roles import LOOKUP_TABLES
from faultscope.container import Model
from faultscope.engine.types import Baseline, Measurement, NoiseFloor, saturating_exp
from faultscope.faults import Fault
from faultscope.quants import BitClass

N_CONTROLS = 20


def control_faults(model: Model) -> list[Fault]:
    """Fixed flips of a scale's lowest mantissa bit outside the head; with no scales, of a weight's."""
    lowest = [
        group
        for group in bit_groups(model)
        if group.rank == 0 and group.tensor and group.tensor is not model.head
        if group.tensor.name not in LOOKUP_TABLES and len(group.tensor.shape) > 1
    ]
    for bit_class in (BitClass.SCALE_MANTISSA, BitClass.FLOAT_MANTISSA):
        bits = BitSet(group.run for group in lowest if group.bit_class is bit_class)
        if bits.size:
            # Evenly spaced rather than drawn, so that no change in a random generator can move them.
            places = (np.arange(N_CONTROLS) + 0.5**0.5) / N_CONTROLS
            return [Fault.of([bits.address(int(place * bits.size))]) for place in places]
    return []


def floor_of(controls: Sequence[Measurement], baseline: Baseline) -> NoiseFloor:
    changes = [abs(saturating_exp(m.nll - baseline.nll) - 1) for m in controls if m.nll is not None]
    return NoiseFloor(
        kl_mean=max((m.kl_mean or 0.0 for m in controls), default=0.0),
        ppl_change=max(changes, default=0.0),
        top1_changed=max((m.top1_changed or 0 for m in controls), default=0),
        controls=len(controls),
    )
