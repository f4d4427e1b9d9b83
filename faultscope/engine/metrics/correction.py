"""Scoring a defence that corrects: each fault is run again under it."""

import time
from dataclasses import dataclass

import msgspec
import numpy as np

from faultscope.engine.client import Engine
from faultscope.engine.defence import Defence
from faultscope.engine.metrics import tasks
from faultscope.engine.metrics.base import MeasuredFaults
from faultscope.engine.metrics.from_passes import PassMetric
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

    margin: float | None = None
    n_products: int = 0
    """Those that go through its `correct`. Without one it costs only memory, and has none of the figures."""
    identical: bool = True
    """No value of the probe's clean pass is corrected."""
    ppl_ratio: float | None = None
    kl_mean: float | None = None
    top1_changed: int | None = None
    time_ratio: float | None = None
    """Of a clean pass with the defence, which runs in llama.cpp's evaluation callback, to one without."""
    overhead_bytes: int = 0
    overhead_share: float = 0.0
    """As the defence declares them."""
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
    """Scores a defence that mends or corrects: by the failures that remain, and by its cost."""

    defence: Defence
    timed: bool = True
    """Whether its cost in time is measured, which takes several passes."""
    metrics: tuple[PassMetric, ...] = ()
    """They are taken under it too, as the readings `METRIC.READING`."""

    @property
    def name(self) -> str:
        return self.defence.name

    @property
    def _in_pass(self) -> Defence | None:
        return self.defence if self.defence.defines("correct") else None

    def calibrate(self, engine: Engine) -> CorrectionCost:
        defence = self.defence
        cost = (
            engine.call(_cost, defence, engine.baseline.nll, self.timed)
            if self._in_pass
            else CorrectionCost()
        )
        cost = msgspec.structs.replace(
            cost, overhead_bytes=defence.overhead_bytes, overhead_share=defence.overhead_share
        )
        if engine.probe.tasks is None:
            return cost
        answers = clean_answers(engine, self._in_pass)
        changes = AnswerPairs(clean_answers(engine), answers).changes
        return msgspec.structs.replace(cost, answers=answers, answer_changes=changes)

    def measure(
        self, engine: Engine, left: Intervention, measured: Measurement, clean: CorrectionCost
    ) -> Readings:
        """Take the readings of the fault that its `mend` left, which has been `measured` undefended."""
        ran = measured.status == "ran"
        defended = engine.measure(left, defence=self._in_pass) if ran and self._in_pass else measured
        floor = engine.floor_for(msgspec.structs.replace(defended, depth=measured.depth))
        floor_kl = floor.kl_at(measured.depth) if floor else 0.0
        outcome = judge(defended, clean_nll=engine.baseline.nll, floor_kl=floor_kl)
        readings: Readings = {
            "outcome": outcome.value,
            "hard": outcome.hard or (ran and outcome.loud),
            "log_ppl_ratio": log_ppl_ratio(defended, engine.baseline.nll),
            "kl_mean": defended.kl_mean,
        }
        if outcome.loud:
            return readings
        if pairs := answer_pairs(engine, left, clean.answers, self._in_pass) if clean.answers else None:
            readings |= pairs.readings
        for metric in self.metrics:
            found = metric.under(self._in_pass, engine, left)
            readings |= {f"{metric.name}.{name}": reading for name, reading in found.items()}
        return readings


def summarize_correction(name: str, faults: MeasuredFaults) -> CorrectionReport | None:
    cost = faults.clean(name, CorrectionCost)
    if cost is None or not faults.has_one_rate:
        return None
    rise, failed = faults.reading(name, "log_ppl_ratio"), faults.reading(name, "hard") == 1
    # A trial stores its verdict at the usual threshold. What failed without a collapse fails at any.
    hard = (rise >= collapse_nats(faults.collapse_ratio)) | (failed & ~(rise >= collapse_nats()))
    changed, still = (faults.reading(each, "answer_changed") for each in (tasks.NAME, name))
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
        time_ratio=_time_ratio(resident, defence) if timed else None,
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
