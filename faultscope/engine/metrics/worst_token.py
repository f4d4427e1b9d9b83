"""The one token that a fault hurts most, which a mean over the probe can hide."""

import math

from faultscope.engine.passes import Pass

_SPIKE_NATS = math.log(100)


def worst_token(clean: Pass, faulty: Pass) -> dict[str, float | bool]:
    """The largest rise in a token's log-loss, and whether some token became 100 times less likely."""
    rise = float((faulty.losses - clean.losses).max())
    return {"loss_rise": rise, "spike": math.isnan(rise) or rise >= _SPIKE_NATS}
