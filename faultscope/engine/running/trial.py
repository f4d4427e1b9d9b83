"""From what a fault did to the sequences that it struck to the trial's measurement."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from faultscope.base.arrays import Floats
from faultscope.engine.metrics.logits import TokenScores, pooled
from faultscope.engine.resident import Resident
from faultscope.engine.running.sequence import hits_in_weights
from faultscope.engine.running.sites import find_sites
from faultscope.engine.types import Measurement, Method
from faultscope.engine.weights import depth_of
from faultscope.faults import Intervention
from faultscope.faults.running import Strike, TimedFault, Upset


class StruckScores(NamedTuple):
    """The scores of one struck sequence, beside a baseline that was decoded in the same batches."""

    scores: TokenScores | None
    clean_nll: Floats
    strikes: Sequence[Strike] = ()


def measurement(
    resident: Resident,
    fault: Intervention,
    struck: Sequence[StruckScores],
    method: Method,
    others: Sequence[TokenScores] = (),
) -> Measurement:
    """Pool the sequences that a fault struck with `others`, the windows that it left alone."""
    strikes = tuple(strike for each in struck for strike in each.strikes)
    clean_nll = [*(each.clean_nll for each in struck), *(other.nll for other in others)]
    return msgspec.structs.replace(
        pooled([*(each.scores for each in struck), *others], method),
        flat=all(each.scores is not None and each.scores.flat for each in struck),
        clean_nll=float(np.concatenate(clean_nll).mean()),
        depth=_depth(resident, fault),
        value_before=strikes[0].value_before if strikes else None,
        value_after=strikes[0].value_after if strikes else None,
        strikes=strikes,
    )


def _depth(resident: Resident, fault: Intervention) -> int | None:
    if fault.upsets:
        return min(_depth_of_upset(resident, upset) for upset in fault.upsets)
    return depth_of(resident.weights.hit_by(fault.in_file) or ())


def _depth_of_upset(resident: Resident, upset: Upset) -> int:
    if isinstance(upset, TimedFault):
        return depth_of(hits_in_weights(resident.weights, upset.bits)) or 0
    sites = find_sites(resident)
    target = sites.target(upset)
    return sites.n_layers if target == sites.products[-1] else target.layer or 0
