"""A model's stored trials as columns, judged as they are read."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import numpy as np
from numpy.typing import NDArray

from faultscope.campaign.records import Calibration, Generated, Target
from faultscope.campaign.stats.estimate import Flags, Floats, Ints, Sample
from faultscope.campaign.stats.sampler import sample_of, stratum_starts
from faultscope.campaign.stats.strata import Cell
from faultscope.campaign.store.database import Store, StoredTrial
from faultscope.engine import Measurement, Outcome, judge
from faultscope.engine.types import COLLAPSE_RATIO

OUTCOMES = tuple(Outcome)

_CODES = {outcome: code for code, outcome in enumerate(OUTCOMES)}


def measurement_of(trial: StoredTrial) -> Measurement:
    return Measurement(
        status=trial.status,
        method=trial.method,
        nll=trial.nll,
        kl_mean=trial.kl_mean,
        top1_changed=trial.top1_changed,
        identical=bool(trial.identical),
        flat=bool(trial.flat),
        retokenized=bool(trial.retokenized),
        detail=trial.detail,
        seconds=trial.seconds,
    )


def generated_of(text: str | None) -> Generated | None:
    return msgspec.json.decode(text, type=Generated) if text else None


def outcome_of(measured: Measurement, clean: Calibration, collapse_ratio: float = COLLAPSE_RATIO) -> Outcome:
    return judge(
        measured,
        clean_nll=clean.baseline.nll,
        floor_kl=clean.noise_floor.kl_mean,
        collapse_ratio=collapse_ratio,
    )


@dataclass(frozen=True, eq=False)
class Table:
    """Each array has an item for each trial. An absent integer is -1, and an absent float NaN."""

    cells: list[Cell]
    starts: list[int]
    calibrations: dict[str, Calibration]
    collapse_ratio: float
    cell: Ints
    layer: Ints
    kind: Ints
    """An index into `calibrations`."""
    outcome: Ints
    """An index into `OUTCOMES`."""
    log_ppl_ratio: Floats
    kl_mean: Floats
    alarms: Ints
    diverged_at: Ints
    """-2 where nothing was generated."""
    broken_text: Ints
    """1 for empty output, plus 2 for output that loops."""
    seconds: Floats

    def __len__(self) -> int:
        return len(self.cell)

    @cached_property
    def sample(self) -> Sample:
        return sample_of(self.cells, self.starts, self.cell)

    def having(self, *outcomes: Outcome) -> Flags:
        return np.array([outcome in outcomes for outcome in OUTCOMES])[self.outcome]

    @cached_property
    def hard(self) -> Flags:
        return self.having(*(outcome for outcome in Outcome if outcome.hard))

    @cached_property
    def loud(self) -> Flags:
        return self.having(*(outcome for outcome in Outcome if outcome.loud))

    def by_cell(self, values: list[Any]) -> NDArray[Any]:
        """From a value for each cell to a value for each trial."""
        return np.array(values)[self.cell]


def read_table(store: Store, target: Target, collapse_ratio: float = COLLAPSE_RATIO) -> Table:
    # Counted first, so that every trial's calibration is there even while a campaign is writing.
    count = store.count(target)
    calibrations = store.calibrations(target)
    kinds = {kind: index for index, kind in enumerate(calibrations)}
    integers = np.empty((count, 5), np.int64)
    floats = np.empty((count, 3))
    texts = np.full((count, 2), (-2, 0))
    cuts = set()
    columns = ["cell", "cut", "ifnull(layer, -1)", "ifnull(alarms, 0)", "kind", "status", "nll", "kl_mean"]
    columns += ["identical", "flat", "retokenized", "seconds", "generated"]
    start = 0
    for page in store.pages(target, count, columns):
        whole: list[tuple[int, ...]] = []
        real = []
        for (
            cell,
            cut,
            layer,
            alarms,
            kind,
            status,
            nll,
            kl,
            identical,
            flat,
            retokenized,
            seconds,
            text,
        ) in page:
            measured = Measurement(
                status=status, nll=nll, kl_mean=kl, identical=identical, flat=flat, retokenized=retokenized
            )
            outcome = outcome_of(measured, calibrations[kind], collapse_ratio)
            if generated := text and generated_of(text):
                diverged_at = -1 if generated.diverged_at is None else generated.diverged_at
                texts[start + len(whole)] = diverged_at, generated.empty + 2 * generated.loops
            whole.append((cell, layer, kinds[kind], _CODES[outcome], alarms))
            real.append((nll, kl, seconds))
            cuts.add(cut)
        integers[start : start + len(page)], floats[start : start + len(page)] = whole, real
        start += len(page)
    cell, layer, kind, outcomes, alarms = integers.T.copy()
    nll, kl_mean, seconds = floats.T.copy()
    clean_nll = np.array([clean.baseline.nll for clean in calibrations.values()])
    return Table(
        cells=store.cells(target),
        starts=stratum_starts(cuts),
        calibrations=calibrations,
        collapse_ratio=collapse_ratio,
        cell=cell,
        layer=layer,
        kind=kind,
        outcome=outcomes,
        log_ppl_ratio=nll - clean_nll[kind],
        kl_mean=kl_mean,
        alarms=alarms,
        diverged_at=texts[:, 0],
        broken_text=texts[:, 1],
        seconds=seconds,
    )
