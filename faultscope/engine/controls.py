"""Control flips: harmless ones, whose drift is the noise floor.

Activations are rounded before each product, so any change at all re-rounds everything after it. The drift of
a harmless flip therefore rises to a plateau that depends on how many layers follow, and hardly on the flip.
"""

import math
from collections.abc import Callable, Collection, Sequence

from faultscope.engine.types import Baseline, Measurement, NoiseFloor, judge, log_ppl_ratio, saturating_exp
from faultscope.faults import Fault
from faultscope.layout.bitmap import BitSet, bit_groups
from faultscope.layout.bitmap.roles import LOOKUP_TABLES
from faultscope.layout.container import Model
from faultscope.layout.quants import BitClass

USUAL_CONTROLS = 20
FLOOR_METHOD_VERSION = 2
"""It is in the key of each cached floor. Raise it whenever the same controls would give another floor."""

_DEPTHS = (0, 1 / 3, 2 / 3, 0.9)
# Where no plateau shows, the largest of this many is passed by 1 fresh flip in 25 on average.
_MOST_AT_A_DEPTH = 24
_PLATEAU_CONTROLS = 4
_PLATEAU_SPREAD = 1.25
_MARGIN_ON_PLATEAU = 1.2
_MARGIN_WITHOUT = 2.0
# Its multiples spread evenly, and no change in a random generator can move them.
_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2

Controls = dict[int, list[Fault]]
"""By layer, ascending."""


def control_faults(model: Model, read: Collection[str]) -> Controls:
    """Fixed flips of one weight's code, or in a layer without codes of its lowest mantissa bit."""
    groups = [
        group
        for group in bit_groups(model)
        if group.tensor and group.tensor is not model.head and group.tensor.name in read
        if group.tensor.name not in LOOKUP_TABLES and len(group.tensor.shape) > 1
        if group.bit_class is BitClass.PAYLOAD
        or (group.bit_class is BitClass.FLOAT_MANTISSA and not group.rank)
    ]
    layers = sorted({group.layer for group in groups if group.layer is not None})
    # The last layer has no plateau, so it takes the floor of an earlier one.
    before_last = layers[:-1] or layers
    controls = {}
    for layer in sorted({before_last[int(depth * len(before_last))] for depth in _DEPTHS if layers}):
        own = [group for group in groups if group.layer == layer]
        bits = BitSet(group.run for group in [g for g in own if g.bit_class is BitClass.PAYLOAD] or own)
        places = ((layer + number + 1) * _GOLDEN_RATIO % 1 for number in range(_MOST_AT_A_DEPTH))
        controls[layer] = [Fault.of([bits.address(int(place * bits.size))]) for place in places]
    return controls


def measure_floor(
    controls: Controls, measure: Callable[[Sequence[Fault]], list[Measurement]], baseline: Baseline
) -> NoiseFloor:
    harmless: list[Measurement] = []
    kl_by_depth: dict[int, float] = {}
    # From the last layer back, since an earlier layer's floor is never the lower one.
    for layer, faults in reversed(controls.items()):
        drifts: list[float] = []
        batches = (faults[first : first + baseline.lanes] for first in range(0, len(faults), baseline.lanes))
        for measured in (each for batch in batches for each in measure(batch)):
            outcome = judge(measured, clean_nll=baseline.nll, floor_kl=0)
            if not (outcome.hard or outcome.loud):
                harmless.append(measured)
                drifts.append(measured.kl_mean or 0.0)
            if _on_plateau(drifts):
                break
        margin = _MARGIN_ON_PLATEAU if _on_plateau(drifts) else _MARGIN_WITHOUT
        kl_by_depth[layer] = max([margin * max(drifts, default=0.0), *kl_by_depth.values()])
    rises = [log_ppl_ratio(measured, baseline.nll) for measured in harmless]
    changes = [abs(saturating_exp(rise) - 1) for rise in rises if rise is not None]
    return NoiseFloor(
        kl_mean=max(kl_by_depth.values(), default=0.0),
        ppl_change=max(changes, default=0.0),
        top1_changed=max((each.top1_changed or 0 for each in harmless), default=0),
        controls=len(harmless),
        kl_by_depth=dict(sorted(kl_by_depth.items())),
    )


def _on_plateau(drifts: Sequence[float]) -> bool:
    largest = sorted(drifts)[-_PLATEAU_CONTROLS:]
    return len(largest) == _PLATEAU_CONTROLS and 0 < largest[-1] <= _PLATEAU_SPREAD * largest[0]
