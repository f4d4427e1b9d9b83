"""Scoring a defence that corrects: each fault is run again under it."""

import math
import time
from dataclasses import dataclass
from typing import ClassVar

import msgspec
import numpy as np

from faultscope.engine.client import Engine
from faultscope.engine.defence import Defence
from faultscope.engine.metrics import tasks
from faultscope.engine.metrics.base import MeasuredFaults
from faultscope.engine.metrics.logits import pooled
from faultscope.engine.metrics.tasks import AnswerChanges, AnswerPairs, answer_pairs, clean_answers
from faultscope.engine.resident import Resident
from faultscope.engine.running.answers import ItemAnswer
from faultscope.engine.running.probe import defended_references
from faultscope.engine.running.sequence import StruckSequence
from faultscope.engine.running.sites import find_sites
from faultscope.engine.running.striker import probe_striker
from faultscope.engine.types import Measurement, Readings, collapse_nats, judge, log_ppl_ratio, saturating_exp
from faultscope.faults import Intervention
from faultscope.stats.interval import Rate

_TIMINGS = 3


class CorrectionCost(msgspec.Struct, frozen=True, kw_only=True):
    """What the defence does to the clean model."""

    margin: float | None
    n_products: int
    identical: bool
    """No value of the probe's clean pass is corrected."""
    ppl_ratio: float | None
    kl_mean: float | None
    top1_changed: int | None
    time_ratio: float
    """Of a clean pass with the defence, which runs in llama.cpp's evaluation callback, to one without."""
    answers: list[ItemAnswer] = []
    answer_changes: AnswerChanges | None = None


class CorrectionReport(msgspec.Struct, frozen=True, kw_only=True):
    """What the defence leaves of the faults' harm, and its cost."""

    hard_rate: Rate
    """With the defence on."""
    hard_removed: Rate
    """Of the hard failures without it, the share that are none with it."""
    answer_changed_rate: Rate | None
    changes_removed: Rate | None
    cost: CorrectionCost


@dataclass(frozen=True)
class Correction:
    """The metric by which a defence that corrects is scored: the failures that remain, and its cost."""

    defence: Defence
    timed: bool = True
    """Whether its cost in time is measured, which takes several passes."""
    field: ClassVar[str] = "range_defence"

    @property
    def name(self) -> str:
        return self.defence.name

    def calibrate(self, engine: Engine) -> CorrectionCost:
        cost = engine.call(_cost, self.defence, engine.baseline.nll, self.timed)
        if engine.probe.tasks is None:
            return cost
        answers = clean_answers(engine, self.defence)
        changes = AnswerPairs(clean_answers(engine), answers).changes
        return msgspec.structs.replace(cost, answers=answers, answer_changes=changes)

    def measure(
        self, engine: Engine, fault: Intervention, measured: Measurement, clean: CorrectionCost
    ) -> Readings:
        defended = engine.measure(fault, defence=self.defence)
        floor = engine.floor_for(msgspec.structs.replace(defended, depth=measured.depth))
        floor_kl = floor.kl_at(measured.depth) if floor else 0.0
        outcome = judge(defended, clean_nll=engine.baseline.nll, floor_kl=floor_kl)
        rise = log_ppl_ratio(defended, engine.baseline.nll)
        readings: Readings = {
            "outcome": outcome.value,
            "hard": outcome.hard or outcome.loud,
            "log_ppl_ratio": rise,
            "kl_mean": defended.kl_mean,
        }
        pairs = answer_pairs(engine, fault, clean.answers, self.defence) if clean.answers else None
        if pairs:
            readings["answer_changed"] = pairs.changes.n_changed > 0
            readings["answer_spoiled"] = pairs.changes.n_spoiled > 0
            readings["answers"] = [answer.text for answer in pairs.faulty]
        return readings

    def summarize(self, faults: MeasuredFaults) -> CorrectionReport | None:
        cost = faults.clean(self.name, CorrectionCost)
        if cost is None or not faults.has_one_rate:
            return None
        rise, failed = faults.reading(self.name, "log_ppl_ratio"), faults.reading(self.name, "hard") == 1
        # A trial stores its verdict at the usual threshold. What failed without a collapse fails at any.
        hard = (rise >= collapse_nats(faults.collapse_ratio)) | (failed & ~(rise >= collapse_nats()))
        changed, still = (faults.reading(name, "answer_changed") for name in (tasks.NAME, self.name))
        has_tasks = cost.answer_changes is not None
        return CorrectionReport(
            hard_rate=faults.rate(hard),
            hard_removed=faults.rate(~hard, among="hard"),
            answer_changed_rate=faults.rate(still) if has_tasks else None,
            changes_removed=faults.rate(still == 0, among=changed) if has_tasks else None,
            cost=msgspec.structs.replace(cost, answers=[]),
        )


def _cost(resident: Resident, defence: Defence, clean_nll: float, timed: bool) -> CorrectionCost:
    pairs = zip(resident.windows, defended_references(resident, defence), strict=True)
    harm = pooled([window.reference.score(defended.logits) for window, defended in pairs], "full_pass")
    return CorrectionCost(
        margin=defence.parameters.get("margin"),
        n_products=len(find_sites(resident).products),
        identical=harm.identical,
        ppl_ratio=None if harm.nll is None else saturating_exp(harm.nll - clean_nll),
        kl_mean=harm.kl_mean,
        top1_changed=harm.top1_changed,
        time_ratio=_time_ratio(resident, defence) if timed else math.nan,
    )


def _time_ratio(resident: Resident, defence: Defence) -> float:
    """A clean pass's time with the defence over that without: the best of a few of each, taken in turn."""

    def seconds(under: Defence | None) -> float:
        sequence = StruckSequence(probe_striker(resident), defence=under)
        started = time.perf_counter()
        sequence.feed(resident.windows[0].tokens)
        return time.perf_counter() - started

    defended, plain = np.min([(seconds(defence), seconds(None)) for _ in range(_TIMINGS)], axis=0)
    return float(defended / plain)
