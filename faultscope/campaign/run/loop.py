"""One model's run: its design, and then step after step, each stored as it ends."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from faultscope.base.arrays import Ints
from faultscope.base.progress import Progress
from faultscope.campaign.analysis.estimator import Estimator, read_estimator
from faultscope.campaign.analysis.schedule import RunTrials, next_step, pass_limit
from faultscope.campaign.run.flips import effect_of, planted_effect, try_alone
from faultscope.campaign.run.forecast import forecast_passes
from faultscope.campaign.run.model_run import ModelRun
from faultscope.campaign.run.steps import Steps
from faultscope.campaign.run.survey import survey_model
from faultscope.campaign.store.evidence import (
    KINDS,
    SURVEY,
    Abandonment,
    Effect,
    EvidenceRecord,
    Goal,
    LoneFlip,
)
from faultscope.campaign.store.table import read_table
from faultscope.faults import Fault


class _PassProgress(Progress):
    """Shows passes of all kinds, when it is told how many single trials are done."""

    def __init__(self, run: ModelRun, estimator: Estimator) -> None:
        super().__init__(run.target.name, "pass")
        ahead = forecast_passes(estimator.cells, run.spec)
        self._estimator, self._budget = estimator, run.spec.budget
        self._n_expected = ahead.trials + ahead.other_passes

    def show(self, done: int, total: int) -> None:
        n_passes = self._estimator.n_passes - self._estimator.n_trials + done
        super().show(n_passes, min(max(self._n_expected, n_passes + n_passes // 10), self._budget))


class _WorkerPasses:
    def __init__(self, run: ModelRun) -> None:
        self._run, self._pool = run, run.pool

    @cached_property
    def _address(self) -> Callable[[int], int]:
        return self._run.store.design(self._run.target).addresses()

    def sites(self, places: Ints) -> Ints:
        return np.array([self._address(place) for place in places.tolist()], np.int64)

    def together(self, sites: Ints, *, planted: bool = False) -> Callable[[], Effect]:
        stops_early = planted and self._run.spec.has_costly_passes(self._run.model)
        return self._pool.submit(planted_effect if stops_early else effect_of, Fault.of(sites)).result

    def alone(self, site: int) -> Callable[[], LoneFlip]:
        task = self._pool.submit(try_alone, [site])
        return lambda: task.result()[0]


def design_model(run: ModelRun) -> None:
    """Draw up the model's cells, after a survey if it gets screens, unless they are stored already."""
    if not run.designed:
        run.load()
    # A salvaged file may have its design and not its survey.
    if run.spec.uses_screens and not (run.designed and run.store.survey(run.target)):
        with run.drawing_up():
            design, survey = survey_model(run.model, run.spec, run.pool, run.supplied.coefficients)
        run.store.add_evidence(run.target, SURVEY, [survey])
        if not run.designed:
            run.freeze(design)
    run.design()


def run_model(run: ModelRun) -> None:
    """Gather evidence on a model until its rates are precise enough, or its passes are spent."""
    if not run.designed:
        run.start_calibrating()
    design_model(run)
    estimator = read_estimator(run.store, run.target)
    progress = _PassProgress(run, estimator) if estimator.survey else Progress(run.target.name, "trial")
    steps = Steps(estimator.cells, run.spec.seed, _WorkerPasses(run))
    with progress:
        while step := next_step(estimator, run.spec.precision, pass_limit(estimator)):
            if isinstance(step, RunTrials):
                # All at once, since workers idle at the end of each call, and its first batches are small.
                run.run_trials(limit=step.limit, precision=step.precision, progress=progress)
                estimator.set_trials(read_table(run.store, run.target))
                continue
            progress.show(estimator.n_trials, estimator.goal)
            records: list[EvidenceRecord]
            if isinstance(step, Goal | Abandonment):
                records = [step]
            else:
                # A resumed run must first show that its engine is the one that it began with.
                run.calibration()
                records = steps.carry_out(step)
            run.store.add_evidence(run.target, KINDS[type(records[0])], records)
            for record in records:
                estimator.add(record)
