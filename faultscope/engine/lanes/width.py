"""How many lanes a pass has."""

from faultscope.layout.container import Model
from faultscope.llamacpp.settings import Settings

MAX_LANES = 256
PASSES_PER_BATCH = 16
"""A batch's faults are sorted by layer. With this many passes' worth, few lanes idle for long."""

# A GPU is busy once the residual stream of all the lanes together has about this many values.
_STREAM_VALUES = 1 << 22
_FEWEST_BY_DEFAULT, _MOST_BY_DEFAULT = 4, 64


def power_of_two_within(count: int) -> int:
    return 1 << (count.bit_length() - 1)


def lane_width(model: Model, n_tokens: int, settings: Settings) -> int:
    """The width that was asked for, or else the default, which no amount of free memory changes."""
    if settings.lanes is not None:
        return settings.lanes
    embedding_length = model.hyperparameter("embedding_length")
    if not settings.gpu_layers or not embedding_length:
        return 1
    enough = min(_STREAM_VALUES // (embedding_length * n_tokens), _MOST_BY_DEFAULT)
    return power_of_two_within(enough) if enough >= _FEWEST_BY_DEFAULT else 1
