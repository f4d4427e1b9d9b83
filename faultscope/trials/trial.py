"""A trial once it is judged."""

import msgspec

from faultscope.engine import Baseline, NoiseFloor, Outcome, judge, saturating_exp
from faultscope.engine.types import Readings, log_ppl_ratio
from faultscope.faults import Intervention, RunningFault
from faultscope.faults.running import Strike
from faultscope.trials.runner import Result


class Trial(msgspec.Struct, frozen=True, kw_only=True):
    """One fault and what came of it. Numbers are None unless the model ran and its logits are finite."""

    outcome: Outcome
    ppl_ratio: float | None
    kl_mean: float | None
    """KL(clean || faulty) in nats, averaged over the probe."""
    top1_changed: int | None
    nll: float | None
    clean_nll: float
    floor_kl: float | None
    """The drift up to which a fault at this depth is benign, as far as the noise floor was measured."""
    bits: list[int]
    """The bits of the file that flipped."""
    running_fault: RunningFault | None
    strikes: list[Strike]
    """What a fault in an activation or the cache hit."""
    value_before: float | int | None
    value_after: float | int | None
    """The number that was struck: of several, the first."""
    retokenized: bool
    method: str | None
    detail: str | None
    """llama.cpp's words on a refusal or a crash."""
    metrics: dict[str, Readings]
    alarms: dict[str, bool]
    lanes: int = 1
    """The width that it was run at."""


def judged(
    fault: Intervention, result: Result, baseline: Baseline, floor: NoiseFloor | None, collapse_ratio: float
) -> Trial:
    measured = result.measured
    rise, floor_kl = log_ppl_ratio(measured, baseline.nll), floor.kl_at(measured.depth) if floor else None
    return Trial(
        outcome=judge(
            measured, clean_nll=baseline.nll, floor_kl=floor_kl or 0, collapse_ratio=collapse_ratio
        ),
        ppl_ratio=None if rise is None else saturating_exp(rise),
        kl_mean=measured.kl_mean,
        top1_changed=measured.top1_changed,
        nll=measured.nll,
        clean_nll=baseline.nll if measured.clean_nll is None else measured.clean_nll,
        floor_kl=floor_kl,
        bits=fault.in_file.bits.tolist(),
        running_fault=result.shaped or fault.running,
        strikes=list(measured.strikes),
        value_before=measured.value_before,
        value_after=measured.value_after,
        retokenized=measured.retokenized,
        method=measured.method,
        detail=measured.detail,
        metrics=result.metrics,
        alarms=result.alarms,
        lanes=baseline.lanes,
    )
