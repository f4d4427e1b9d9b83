"""The range defence as a metric: each fault is run again with every product clamped."""

import math
from dataclasses import dataclass

import msgspec

from faultscope.base.errors import InputError, option
from faultscope.engine import server
from faultscope.engine.client import Engine
from faultscope.engine.metrics.logits import pooled
from faultscope.engine.metrics.tasks import AnswerPairs, Changes, answer_pairs, clean_answers
from faultscope.engine.resident import Resident
from faultscope.engine.runnable import start_timeout_s
from faultscope.engine.running import probe
from faultscope.engine.running.answers import Answer
from faultscope.engine.running.ranges import clamped_references, harm_to_clean, learned_limits, time_ratio
from faultscope.engine.running.sequence import StruckSequence
from faultscope.engine.running.striker import Striker
from faultscope.engine.types import MAX_TOKENS, Measurement, Readings, judge, log_ppl_ratio, saturating_exp
from faultscope.faults import AnyFault, Fault
from faultscope.llamacpp.runtime import RefusedError

NAME = "range"
DEFAULT_MARGIN = 2.0


class RangeCost(msgspec.Struct, frozen=True, kw_only=True):
    """What the defence does to the clean model."""

    margin: float
    n_products: int
    identical: bool
    """No value of the probe's clean pass is clamped."""
    ppl_ratio: float | None
    kl_mean: float | None
    top1_changed: int | None
    time_ratio: float
    """Of a clean pass with the clamps, which run in llama.cpp's evaluation callback, to one without."""
    answers: list[Answer] = []
    answer_changes: Changes | None = None


@dataclass(frozen=True)
class RangeDefence:
    margin: float = DEFAULT_MARGIN
    """The limits are this many times the lowest and the highest value that was seen."""
    name: str = NAME

    def __str__(self) -> str:
        return f"{NAME}:{self.margin:g}"

    def calibrate(self, engine: Engine) -> RangeCost:
        cost = engine.call(_cost, self.margin, engine.baseline.nll)
        if engine.probe.tasks is None:
            return cost
        answers = clean_answers(engine, self.margin)
        changes = AnswerPairs(clean_answers(engine), answers).changes
        return msgspec.structs.replace(cost, answers=answers, answer_changes=changes)

    def measure(self, engine: Engine, fault: AnyFault, measured: Measurement, clean: RangeCost) -> Readings:
        defended = engine.survived(
            lambda status, detail: Measurement(status=status, detail=detail),
            _measure_defended,
            fault,
            self.margin,
            # Enough to learn the ranges anew after a restart, and to run the longest item.
            extra_s=start_timeout_s(engine.model, MAX_TOKENS),
        )
        floor_kl = engine.noise_floor().kl_at(measured.depth)
        outcome = judge(defended, clean_nll=engine.baseline.nll, floor_kl=floor_kl)
        rise = log_ppl_ratio(defended, engine.baseline.nll)
        readings: Readings = {
            "outcome": outcome.value,
            "hard": outcome.hard or outcome.loud,
            "log_ppl_ratio": rise,
            "kl_mean": defended.kl_mean,
        }
        pairs = answer_pairs(engine, fault, clean.answers, self.margin) if clean.answers else None
        if pairs:
            readings["answer_changed"] = pairs.changes.n_changed > 0
            readings["answer_spoiled"] = pairs.changes.n_spoiled > 0
            readings["answers"] = [answer.text for answer in pairs.faulty]
        return readings


def parse_defence(text: str) -> RangeDefence:
    """Read `range` or `range:MARGIN`."""
    name, _, given = text.strip().lower().partition(":")
    try:
        margin = float(given or DEFAULT_MARGIN)
    except ValueError:
        margin = math.nan
    if name != NAME or not 0 < margin <= 1e6:
        raise InputError(
            f"{option('defend')} takes range, or range:MARGIN with a margin from above 0 to a million, such "
            f"as range:1.5, not {text!r}."
        )
    return RangeDefence(margin)


def _cost(resident: Resident, margin: float, clean_nll: float) -> RangeCost:
    limits, striker = learned_limits(resident, margin), probe.probe_striker(resident)
    harm = harm_to_clean(resident, clamped_references(resident, striker, limits))
    return RangeCost(
        margin=margin,
        n_products=len(limits),
        identical=harm.identical,
        ppl_ratio=None if harm.nll is None else saturating_exp(harm.nll - clean_nll),
        kl_mean=harm.kl_mean,
        top1_changed=harm.top1_changed,
        time_ratio=time_ratio(resident, striker, limits),
    )


def _measure_defended(resident: Resident, fault: AnyFault, margin: float) -> Measurement:
    limits = learned_limits(resident, margin)
    if not isinstance(fault, Fault):
        return probe.measure(resident, fault, limits)
    references = clamped_references(resident, probe.probe_striker(resident), limits)
    try:
        with (
            server.faulty_model(fault) as loaded,
            Striker(resident, resident.probe.tokens, loaded=loaded) as on,
        ):
            scores = [
                reference.score(StruckSequence(on, limits=limits).feed(window.tokens))
                for window, reference in zip(resident.windows, references, strict=True)
            ]
    except RefusedError as error:
        return Measurement(status="rejected", detail=str(error))
    clean = pooled([reference.clean for reference in references], "unread")
    return msgspec.structs.replace(pooled(scores, "full_pass"), clean_nll=clean.nll)
