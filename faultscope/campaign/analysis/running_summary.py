"""The parts of a model's report about faults while running, tasks and the range defence."""

import math
from collections.abc import Callable
from typing import TypeVar

import msgspec
import numpy as np

from faultscope.campaign.design.strata import DesignCell
from faultscope.campaign.store.table import TrialTable
from faultscope.engine import Outcome
from faultscope.engine.metrics import tasks
from faultscope.engine.metrics.correction import CorrectionCost
from faultscope.engine.running.ranges import RANGE
from faultscope.engine.types import COLLAPSE_RATIO
from faultscope.quality.accuracy import exact_interval
from faultscope.stats.estimate import Flags, Floats
from faultscope.stats.interval import NOT_MEASURED, Rate

T = TypeVar("T")

_N_BANDS = 6


class PartRates(msgspec.Struct, frozen=True):
    hard_rate: Rate
    degraded_rate: Rate
    answer_changed_rate: Rate | None


class RunningReport(msgspec.Struct, frozen=True, kw_only=True):
    """Rates over all classes of bits. Each breakdown holds only what was sampled."""

    by_bit: dict[str, PartRates]
    by_role: dict[str, PartRates]
    by_layer: dict[int, PartRates]
    by_position: dict[int, PartRates]
    by_layer_band: dict[str, PartRates]
    by_position_band: dict[str, PartRates]
    """Neighbouring positions together, such as `16-31`, since each alone gets few trials."""


class TasksReport(msgspec.Struct, frozen=True, kw_only=True):
    """Its rates are among the faults with which the model ran."""

    n_tasks: int
    accuracy: Rate
    """Of the clean model."""
    per_item: bool
    """Each fault struck one item. Otherwise it met them all, and counts if any one's answer changed."""
    answer_changed_rate: Rate
    answer_spoiled_rate: Rate
    """A right answer turned wrong."""
    harmless_changed_rate: Rate
    harmless_spoiled_rate: Rate
    """The same for the noise floor's control flips."""


class RangeReport(msgspec.Struct, frozen=True, kw_only=True):
    hard_rate: Rate
    """With the defence on."""
    hard_removed: Rate
    """Of the hard failures without it, the share that are none with it."""
    answer_changed_rate: Rate | None
    changes_removed: Rate | None
    cost: CorrectionCost


def running_report(table: TrialTable) -> RunningReport | None:
    if np.isnan(table.position).all():
        return None
    changed = _column(table, tasks.NAME, "answer_changed")

    def by(key: Floats, cells_with: Callable[[int], Flags]) -> dict[int, PartRates]:
        def rates(event: Flags, among: Flags) -> dict[int, Rate]:
            return table.rates_by(key, event, among, cells_with)

        degraded = rates(table.having(Outcome.DEGRADED), table.everything)
        answers = rates(changed == 1, ~np.isnan(changed))
        return {
            value: PartRates(hard, degraded[value], answers.get(value))
            for value, hard in rates(table.hard, table.everything).items()
        }

    def any_cell(_: int) -> Flags:
        return np.ones(len(table.cells), np.bool_)

    def by_cell(name_of: Callable[[DesignCell], str]) -> dict[str, PartRates]:
        names = list(dict.fromkeys(map(name_of, table.cells)))
        of_cell = np.array([names.index(name_of(cell)) for cell in table.cells], float)
        found = by(of_cell[table.cell], lambda index: of_cell == index)
        return {names[index]: rates for index, rates in found.items()}

    def by_band(key: Floats) -> dict[str, PartRates]:
        last = int(np.nanmax(key, initial=0))
        width = math.ceil((last + 1) / _N_BANDS)
        spans = {band: (band * width, min((band + 1) * width - 1, last)) for band in range(_N_BANDS)}
        names = {band: f"{a}-{b}" if a < b else str(a) for band, (a, b) in spans.items()}
        return {names[band]: rates for band, rates in by(key // width, any_cell).items()}

    return RunningReport(
        by_bit=by_cell(lambda cell: f"{cell.bit_class} {cell.rank}"),
        by_role=by_cell(lambda cell: cell.role or ""),
        by_layer=by(table.layer, table.cells_in_layer),
        by_position=by(table.position, any_cell),
        by_layer_band=by_band(table.layer),
        by_position_band=by_band(table.position),
    )


def tasks_report(table: TrialTable) -> TasksReport | None:
    clean = _calibration(table, tasks.NAME, tasks.CleanAnswers)
    if clean is None:
        return None
    return TasksReport(
        n_tasks=len(clean.answers),
        accuracy=_plain_rate([answer.correct for answer in clean.answers]),
        per_item=table.spec.faults.at != "weights",
        answer_changed_rate=_rate(table, _column(table, tasks.NAME, "answer_changed")),
        answer_spoiled_rate=_rate(table, _column(table, tasks.NAME, "answer_spoiled")),
        harmless_changed_rate=_plain_rate([flip.n_changed > 0 for flip in clean.harmless]),
        harmless_spoiled_rate=_plain_rate([flip.n_spoiled > 0 for flip in clean.harmless]),
    )


def range_report(table: TrialTable) -> RangeReport | None:
    cost = _calibration(table, RANGE, CorrectionCost)
    if cost is None:
        return None
    stored = _column(table, RANGE, "hard") == 1
    rise = table.values.get(RANGE, {}).get("log_ppl_ratio", np.full(len(table), np.nan))
    # A trial stores its verdict at the usual threshold. What failed there without doubling fails at any.
    hard = (rise >= math.log(table.collapse_ratio)) | (stored & ~(rise >= math.log(COLLAPSE_RATIO)))
    changed, still = (_column(table, name, "answer_changed") for name in (tasks.NAME, RANGE))
    has_tasks = cost.answer_changes is not None
    return RangeReport(
        hard_rate=table.sample.rate(hard),
        hard_removed=table.sample.rate(~hard, table.hard, within=table.everything),
        answer_changed_rate=_rate(table, still) if has_tasks else None,
        changes_removed=table.sample.rate(still == 0, changed == 1, within=table.everything)
        if has_tasks
        else None,
        cost=msgspec.structs.replace(cost, answers=[]),
    )


def _plain_rate(events: list[bool]) -> Rate:
    if not events:
        return NOT_MEASURED
    found = exact_interval(sum(events), len(events))
    return Rate(found.estimate, found.low or 0.0, found.high or 1.0, len(events), sum(events))


def _calibration(table: TrialTable, metric: str, shape: type[T]) -> T | None:
    """That of the first kind of worker."""
    for clean in table.calibrations.values():
        if clean.metrics.get(metric) is not None:
            return msgspec.convert(msgspec.to_builtins(clean.metrics[metric]), shape)
    return None


def _column(table: TrialTable, metric: str, event: str) -> Floats:
    return table.events.get(metric, {}).get(event, np.full(len(table), np.nan))


def _rate(table: TrialTable, column: Floats) -> Rate:
    return table.sample.rate(column == 1, ~np.isnan(column))
