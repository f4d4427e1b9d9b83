"""Carrying each tensor's harm over from the built-in probe to text of many kinds.

The probe is plain English from its first word on. Rarer words and code need the early layers far more, and a
window that opens in mid-sentence can hang on one tensor that the probe hardly needs. So whole layers are
swapped in on a second text, and those that do far more harm there are split into their tensors.
"""

import math
from collections.abc import Callable, Mapping
from importlib import resources

from faultscope.attribution.harm import Harm
from faultscope.attribution.search import Group, by_layer, split_worst
from faultscope.engine.types import Probe, make_probe, probe_text

_WINDOW_TOKENS, _WINDOWS = 64, 3
# A run for each layer, and as many again for splitting.
_RUNS_PER_LAYER = 2


def varied_probe(probe: Probe) -> Probe | None:
    """The second text. A user's own needs none, since it is what the recipe is for."""
    if probe.text != probe_text(None):
        return None
    passage = (resources.files(__package__) / "varied_passage.txt").read_text("utf-8")
    return make_probe(passage=passage, tokens=min(probe.tokens, _WINDOW_TOKENS), windows=_WINDOWS)


def carried_over(
    harms: Mapping[Group, Harm], budget: int, measure: Callable[[Group], Harm]
) -> tuple[dict[Group, Harm], int]:
    """Each group's harm on the text that `measure` runs, and the runs that this took."""
    of_tensor = {name: harm.later / len(group) for group, harm in harms.items() for name in group}
    layers = by_layer(name for name, later in of_tensor.items() if 0 < later < math.inf)
    if len(layers) > budget:
        return dict(harms), 0

    def growth(group: Group) -> float:
        return measure(group).later / sum(of_tensor[name] for name in group)

    growths, n_runs = split_worst(layers, min(_RUNS_PER_LAYER * len(layers), budget), growth, float)
    for group, factor in growths.items():
        of_tensor |= {name: of_tensor[name] * factor for name in group}
    return {
        group: harm._replace(later=sum(of_tensor[name] for name in group)) for group, harm in harms.items()
    }, n_runs
