"""From what a fault did to one sequence to the trial's measurement."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from faultscope.engine.metrics.logits import Floats, TokenScores, pooled
from faultscope.engine.resident import Resident
from faultscope.engine.running.sequence import hits_in_weights
from faultscope.engine.running.sites import find_sites
from faultscope.engine.types import Measurement, Method
from faultscope.faults.running import RunningFault, SingleFault, Strike, TimedFault, single_faults
from faultscope.layout.bitmap import layer_of


class StruckTrial(NamedTuple):
    scores: TokenScores | None
    clean_nll: Floats
    strikes: Sequence[Strike]
    method: Method


def measurement(
    resident: Resident, fault: RunningFault, trial: StruckTrial, others: Sequence[TokenScores] = ()
) -> Measurement:
    """`others` are the scores of the windows that were not struck."""
    first = trial.strikes[0] if trial.strikes else None
    return msgspec.structs.replace(
        pooled([trial.scores, *others], trial.method),
        flat=trial.scores is not None and trial.scores.flat,
        clean_nll=float(np.concatenate([trial.clean_nll, *(other.nll for other in others)]).mean()),
        depth=min(_depth(resident, each) for each in single_faults(fault)),
        value_before=first.value_before if first else None,
        value_after=first.value_after if first else None,
        strikes=tuple(trial.strikes),
    )


def _depth(resident: Resident, fault: SingleFault) -> int:
    if isinstance(fault, TimedFault):
        hits = hits_in_weights(resident.weights, fault.bits)
        return min((layer_of(weight.tensor.name) or 0 for weight, _ in hits), default=0)
    sites = find_sites(resident)
    target = sites.target(fault)
    return sites.n_layers if target == sites.products[-1] else target.layer or 0
