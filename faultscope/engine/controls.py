"""Control flips: harmless ones, whose drift is the noise floor.

Activations are rounded before each product, so any change at all re-rounds everything after it. The drift of
a harmless flip therefore rises to a plateau that depends on how many layers follow, and hardly on the flip.
"""

import contextlib
import hashlib
import math
from collections.abc import Callable, Collection, Iterator, Sequence

import msgspec

from faultscope.base.errors import OutputError
from faultscope.base.files import atomic_output, cache_dir
from faultscope.base.progress import progress_bar
from faultscope.engine.types import Baseline, Measurement, NoiseFloor, judge, log_ppl_ratio, saturating_exp
from faultscope.faults import Fault
from faultscope.layout.bitmap import BitSet, bit_groups
from faultscope.layout.bitmap.roles import LOOKUP_TABLES
from faultscope.layout.container import Model
from faultscope.layout.quants import BitClass

USUAL_CONTROLS = 20
CONTROLS_VERSION = 3
"""It is in the key of the cached controls. Raise it whenever the same flip would measure otherwise."""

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
_ByLayer = dict[int, list[Measurement]]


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


class FloorGauge:
    """Measures the noise floor, or as little of it as a verdict needs. No control is run twice."""

    def __init__(
        self, controls: Controls, measure: Callable[[Sequence[Fault]], list[Measurement]], baseline: Baseline
    ) -> None:
        self._controls, self._measure, self._baseline = controls, measure, baseline
        bits = [fault.bits.tolist() for faults in controls.values() for fault in faults]
        # The clean logits stand for the model, the probe and the engine: they change with any of them.
        key = f"{CONTROLS_VERSION} {baseline.llama_cpp} {baseline.logits_sha256} {bits}"
        self._path = cache_dir() / "noise-floors" / f"{hashlib.sha256(key.encode()).hexdigest()}.json"
        self._measured: _ByLayer = {}
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self._measured = msgspec.json.decode(self._path.read_bytes(), type=_ByLayer)

    def whole(self) -> NoiseFloor:
        return self._gather(list(self._controls), math.inf)

    def deciding(self, measured: Measurement) -> NoiseFloor:
        """The part of the floor by which a drift gets the same verdict as by the whole.

        More controls can only raise a floor, so the first that explains the drift is the last to be run.
        """
        layers = list(self._controls)
        reached = [layer for layer in layers if measured.depth is not None and layer <= measured.depth]
        layers = layers[max(len(reached) - 1, 0) :]
        if measured.method == "head":
            # Nothing is rounded after the head, so its drift is mostly below that of the cheapest control.
            layers.reverse()
        return self._gather(layers, measured.kl_mean or 0.0)

    def _gather(self, layers: Sequence[int], enough_kl: float) -> NoiseFloor:
        """Go through these layers' controls, until they are done or the floor is known to be that high."""
        harmless: _ByLayer = {}
        margins: dict[int, float] = {}
        with progress_bar("noise floor", total=len(layers) * _PLATEAU_CONTROLS, unit="flip") as bar:
            for layer in layers:
                own, margins[layer] = harmless.setdefault(layer, []), _MARGIN_ON_PLATEAU
                for measured in self._harmless_at(layer):
                    own.append(measured)
                    bar.total = sum(max(len(harmless.get(each, ())), _PLATEAU_CONTROLS) for each in layers)
                    bar.update()
                    if _MARGIN_ON_PLATEAU * (measured.kl_mean or 0.0) >= enough_kl:
                        return _floor_of(harmless, margins, self._baseline)
                    if _on_plateau([each.kl_mean or 0.0 for each in own]):
                        break
                else:
                    margins[layer] = _MARGIN_WITHOUT
                if (floor := _floor_of(harmless, margins, self._baseline)).kl_mean >= enough_kl:
                    return floor
        return _floor_of(harmless, margins, self._baseline)

    def _harmless_at(self, layer: int) -> Iterator[Measurement]:
        """A layer's controls in order, each run when it is first asked for. A ruinous one is no control."""
        faults, known = self._controls[layer], self._measured.setdefault(layer, [])
        for index in range(len(faults)):
            if index == len(known):
                known += self._measure(faults[index : index + self._baseline.lanes])
                with contextlib.suppress(OutputError), atomic_output(self._path, force=True) as draft:
                    draft.write_bytes(msgspec.json.encode(self._measured))
            outcome = judge(known[index], clean_nll=self._baseline.nll, floor_kl=0)
            if not (outcome.hard or outcome.loud):
                yield known[index]


def _floor_of(by_layer: _ByLayer, margins: dict[int, float], baseline: Baseline) -> NoiseFloor:
    kl_by_depth: dict[int, float] = {}
    # From the last layer back, since an earlier layer's floor is never the lower one.
    for layer in sorted(by_layer, reverse=True):
        largest = max((each.kl_mean or 0.0 for each in by_layer[layer]), default=0.0)
        kl_by_depth[layer] = max([margins[layer] * largest, *kl_by_depth.values()])
    harmless = [measured for own in by_layer.values() for measured in own]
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
